"""Random numbers that nobody can repeat without a key, for differential privacy.

NumPy's and TensorFlow's generators are not made to keep secrets. These numbers are the output of
SHAKE-256 for the key, a purpose and a round, so a resumed run needs nothing but the key.
"""

from __future__ import annotations

import hashlib
import secrets

import numpy as np
from scipy import special

KEY_BYTES = 32


class SecretDraws:
    """Draws from a new secret key, or from the key that --noise_seed stands for."""

    def __init__(self, noise_seed: int | None = None) -> None:
        self.is_secret = noise_seed is None
        self.key = (
            secrets.token_bytes(KEY_BYTES) if noise_seed is None else noise_seed.to_bytes(KEY_BYTES)
        )

    def uniform(self, purpose: str, round_number: int, count: int) -> np.ndarray:
        """Returns `count` values between 0 and 1, neither of which is ever drawn."""
        stream = hashlib.shake_256(self.key + f"{purpose} {round_number}".encode())
        bits = np.frombuffer(stream.digest(8 * count), "<u8") >> np.uint64(12)
        return (bits + 0.5) / 2**52

    def normal(self, purpose: str, round_number: int, count: int) -> np.ndarray:
        """Returns `count` standard normal values, by the inverse of their distribution function."""
        return special.ndtri(self.uniform(purpose, round_number, count))
