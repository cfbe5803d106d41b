"""Draws the batches of many clients in one call, with the very numbers that NumPy would draw.

It repeats NumPy's Philox generator (Salmon et al., 2011) and its shuffle, as `ClientStreams` and
`draw_batches` use them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import cast

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature

from fedtrain.backends.federated.fast.compiling import compiled
from fedtrain.backends.federated.plans import PlanSettings
from fedtrain.data.clients import Batches, Clients
from fedtrain.system import seeds

_MULTIPLIERS = np.uint64(0xD2E7470EE14C6C93), np.uint64(0xCA5A826395121157)
_KEY_STEPS = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xBB67AE8584CAA73B)
_ROUNDS, _NUMBERS_PER_COUNT = 10, 8


def shuffled_epochs(
    settings: PlanSettings, clients: Clients, batch_size: int, number: int, cohort: list[int]
) -> list[Batches]:
    """Returns each client's batches for all the --local_epochs of round `number`."""
    chosen = np.array(cohort, np.int64)
    firsts, ends = clients.starts[chosen], clients.starts[chosen + 1]
    steps = settings.local_epochs * -((firsts - ends) // batch_size)
    bounds = [0, *steps.cumsum().tolist()]
    positions = np.empty((bounds[-1], batch_size), np.intp)
    sizes, words = np.empty(bounds[-1], np.int32), np.empty(4, np.uint64)
    stream = np.uint64(settings.seed), np.uint64(seeds.CLIENT), np.uint64(number)
    _draw(stream, chosen, ends - firsts, settings.local_epochs, positions, sizes, words)
    places = zip(firsts.tolist(), ends.tolist(), bounds, bounds[1:], strict=False)
    return [Batches(clients.rows[a:b], positions[c:d], sizes[c:d]) for a, b, c, d in places]


@compiled()
def _draw(
    stream: tuple[np.uint64, np.uint64, np.uint64],
    clients: np.ndarray,
    counts: np.ndarray,
    epochs: int,
    positions: np.ndarray,
    sizes: np.ndarray,
    words: np.ndarray,
) -> None:
    """Fills `positions` and `sizes`. `words` takes the generator's output for one counter."""
    batch_size, flat, numbers = positions.shape[1], positions.reshape(-1), words.view(np.uint32)
    step = 0
    for index in range(len(clients)):
        count, drawn = counts[index], 0
        steps = -(-count // batch_size)
        for _ in range(epochs):
            order = flat[step * batch_size : (step + steps) * batch_size]
            for place in range(count):
                order[place] = place
            last, mask = count - 1, 2**32 - 1
            while last > 0:
                while mask // 2 >= last:
                    mask //= 2
                if drawn % _NUMBERS_PER_COUNT == 0:
                    _philox(stream, clients[index], 1 + drawn // _NUMBERS_PER_COUNT, words)
                other, drawn = numbers[drawn % _NUMBERS_PER_COUNT] & mask, drawn + 1
                # A number that is too large is rejected. It swaps nothing, which spares a branch.
                is_taken, other = other <= last, min(other, last)
                order[last], order[other] = order[other], order[last]
                last -= is_taken
            for place in range(count, len(order)):
                order[place] = order[count - 1]
            for batch in range(steps):
                sizes[step + batch] = min(batch_size, count - batch * batch_size)
            step += steps


@compiled()
def _philox(
    stream: tuple[np.uint64, np.uint64, np.uint64], client: int, counter: int, words: np.ndarray
) -> None:
    first_key, second_key, round_number = stream
    a, b, c, d = np.uint64(counter), np.uint64(0), round_number, np.uint64(client)
    for _ in range(_ROUNDS):
        a, b, c, d = (
            _high_half(_MULTIPLIERS[1], c) ^ b ^ first_key, _MULTIPLIERS[1] * c,
            _high_half(_MULTIPLIERS[0], a) ^ d ^ second_key, _MULTIPLIERS[0] * a,
        )  # fmt: skip
        first_key, second_key = first_key + _KEY_STEPS[0], second_key + _KEY_STEPS[1]
    words[0], words[1], words[2], words[3] = a, b, c, d


@cast(Callable[[object], Callable[..., np.uint64]], extending.intrinsic)
def _high_half(_: Context, a: types.Integer, b: types.Integer) -> tuple[Signature, object]:
    """Returns the upper 64 bits of a product. `vectors.py` explains such functions."""

    def write(
        context: BaseContext, code: ir.IRBuilder, _: Signature, values: list[ir.Value]
    ) -> ir.Value:
        wide = ir.IntType(128)
        product = code.mul(*(code.zext(value, wide) for value in values))
        return code.trunc(code.lshr(product, wide(64)), ir.IntType(64))

    return types.uint64(types.uint64, types.uint64), write
