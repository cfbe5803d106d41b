"""Independent random streams, each a function of a seed, a purpose and a position.

Nothing random carries state from one round to the next, so a resumed run needs to save none.
"""

from __future__ import annotations

import numpy as np

SYNTHETIC, SPLIT, PARTITION, COHORT, CLIENT, BATCHES, FAULTS, HELD_OUT, RIDGE, SPEEDS = range(10)


def generator(seed: int, purpose: int, position: int = 0) -> np.random.Generator:
    return np.random.default_rng([seed, purpose, position])


class ClientStreams:
    """Gives each (round, client) a random stream. Moving a counter beats making a generator."""

    def __init__(self, seed: int) -> None:
        self._bits = np.random.Philox(key=[seed, CLIENT])
        self._start = self._bits.state
        self._generator = np.random.Generator(self._bits)

    def at(self, round_number: int, client: int) -> np.random.Generator:
        """Returns the generator of a round and a client. It is valid until the next call."""
        self._start["state"]["counter"][2:] = round_number, client
        self._bits.state = self._start
        return self._generator
