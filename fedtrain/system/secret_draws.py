"""Random numbers that nobody can repeat without a key, for differential privacy.

NumPy's and TensorFlow's generators are not made to keep secrets. These numbers are the output of
SHAKE-256 for the key, a purpose and a round, so a resumed run needs nothing but the key. A step of
DP-SGD needs a number for every weight, so there SHAKE-256 only keys the faster AES.
"""

from __future__ import annotations

import hashlib
import math
import secrets
from typing import TYPE_CHECKING

import numpy as np
from scipy import special

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers import CipherContext

KEY_BYTES = 32
_PAIRS_AT_ONCE = 2**14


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

    def _stream(self, purpose: str, round_number: int) -> CipherContext:
        """Returns AES-256 in counter mode, which turns zeros into random bytes."""
        from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

        key = hashlib.shake_256(self.key + f"AES {purpose} {round_number}".encode()).digest(32)
        return Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()

    def seed(self, purpose: str, round_number: int) -> np.int64:
        """Returns a number of 56 bits."""
        return np.int64(int.from_bytes(self._stream(purpose, round_number).update(bytes(7))))

    def many_normal(self, purpose: str, round_number: int, count: int) -> np.ndarray:
        """Returns `count` standard normal float32 values, by the method of Box and Muller.

        Each radius comes from 62 bits, so the tails reach beyond nine standard deviations. The work
        is done in pieces that stay in the processor's cache.
        """
        stream, pieces = self._stream(purpose, round_number), -(-count // (2 * _PAIRS_AT_ONCE))
        pairs = -(-count // (2 * pieces))
        zeros, values = bytes(12 * pairs), np.empty((pieces, 2, pairs), np.float32)
        random_bytes, uniform = (
            np.empty(12 * pairs + 16, np.uint8),
            np.empty((3, pairs), np.float32),
        )
        words, (radii, low, angles) = random_bytes[:-16].view("<i4").reshape(3, pairs), uniform
        for piece in values:
            stream.update_into(zeros, random_bytes.data)
            words &= 0x7FFFFFFF  # Signed integers are the faster ones to convert.
            uniform[:] = words
            low += np.float32(0.5)
            low *= np.float32(2**-31)
            radii += low
            radii *= np.float32(2**-31)
            np.log(radii, out=radii)
            radii *= np.float32(-2)
            np.sqrt(radii, out=radii)
            angles *= np.float32(2 * math.pi * 2**-31)
            np.cos(angles, out=piece[0])
            np.sin(angles, out=piece[1])
            piece *= radii
        return values.ravel()[:count]

    def poisson_sample(
        self, purpose: str, round_number: int, population: int, rate: float
    ) -> np.ndarray:
        """Returns those of the numbers below `population` that are drawn, each with chance `rate`.

        It draws the gaps between them, so the time follows the size of the sample.
        """
        if rate == 1:
            return np.arange(population)
        found = np.full(1, -1)
        while found[-1] < population:
            count = math.ceil(1.1 * rate * population) + 16
            chances = self.uniform(f"{purpose} from {found[-1]}", round_number, count)
            gaps = np.log(chances) / math.log1p(-rate)
            found = np.append(found, found[-1] + np.cumsum(gaps.astype(np.int64) + 1))
        return found[1:][found[1:] < population]
