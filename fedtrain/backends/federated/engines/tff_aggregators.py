"""--tff_aggregator: other ways than a plain sum for the updates to reach the server, within TFF."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from fedtrain.backends.federated.diagnostics import COMPRESSED_ABOVE
from fedtrain.backends.federated.engines._tff import tf, tff
from fedtrain.backends.federated.messages import Block, Totals
from fedtrain.bridge import Weights
from fedtrain.errors import UserError
from fedtrain.system import mistakes, references

_LEAST_RANGE = 2.0**-20
_Packed = tuple[tuple[tf.Tensor, ...], ...]


class Aggregated(NamedTuple):
    """Values at the server, within a federated computation.

    Attributes:
      clipped: how many clients' values did not fit the aggregator's range.
    """

    state: tff.Value
    totals: tff.Value
    clipped: tff.Value | None = None


class PlainSum:
    """Sums the updates. `each` has every TFF client's `Totals`, and `blocks` its `Block`."""

    def initialize(self) -> tff.Value:
        return tff.federated_value((), tff.SERVER)

    def aggregate(self, state: tff.Value, each: tff.Value, blocks: tff.Value) -> Aggregated:
        return Aggregated(state, tff.federated_sum(each))


class Compression(PlainSum):
    """Sends a large tensor as its minimum, its maximum and a byte for each value.

    Values are rounded up or down at random, so that the mean is unbiased. TFF's own encoder does
    the same, but takes no seed.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def aggregate(self, state: tff.Value, each: tff.Value, blocks: tff.Value) -> Aggregated:
        update = tff.federated_sum(_mapped(_unpacked, _mapped(self._packed, each, blocks)))
        return Aggregated(state, _with_update(each, update))

    def _packed(self, totals: Totals, block: Block) -> _Packed:
        number, client = (tf.cast(v, tf.int64) for v in (block.round, tf.reduce_sum(block.clients)))

        def packed(index: int, values: tf.Tensor) -> tuple[tf.Tensor, ...]:
            if values.shape.num_elements() <= COMPRESSED_ABOVE:
                return (values,)
            low, high = tf.reduce_min(values), tf.reduce_max(values)
            seed = [self._seed * 2**32 + number, client * 2**32 + index]
            levels = 255 * tf.math.divide_no_nan(values - low, high - low)
            rounded = tf.floor(levels + tf.random.stateless_uniform(values.shape, seed))
            return tf.cast(tf.minimum(rounded, 255.0), tf.uint8), low, high

        return tuple(packed(index, values) for index, values in enumerate(totals.update))


def _unpacked(packed: _Packed) -> Weights:
    def values(levels: tf.Tensor, low: tf.Tensor, high: tf.Tensor) -> tf.Tensor:
        return low + (high - low) / 255 * tf.cast(levels, tf.float32)

    return tuple(values(*parts) if len(parts) > 1 else parts[0] for parts in packed)


class SecureSum(PlainSum):
    """TFF's secure sum of 32-bit integers, over a range that fits this round's updates.

    TFF's own factory estimates the range from earlier rounds, and clips whatever lies outside it.
    Here each client first names a power of two above each of its tensors.
    """

    def aggregate(self, state: tff.Value, each: tff.Value, blocks: tff.Value) -> Aggregated:
        def powers_of_two(update: Weights) -> Weights:
            largest = (tf.maximum(tf.reduce_max(tf.abs(part)), _LEAST_RANGE) for part in update)
            return tuple(
                2 ** (1 + tf.floor(tf.math.log(v) / tf.math.log(2.0) + 1e-3)) for v in largest
            )

        high = tff.federated_max(_mapped(powers_of_two, each.update))
        low = _mapped(lambda bounds: tuple(-bound for bound in bounds), high)
        update = tff.aggregators.secure_quantized_sum(each.update, low, high)
        return Aggregated(state, _with_update(each, update))


class OwnFactory(PlainSum):
    """A user's aggregation factory, whose result is the clients' mean update."""

    def __init__(self, factory: object, update_type: tff.Type) -> None:
        if isinstance(factory, tff.aggregators.WeightedAggregationFactory):
            self._process = factory.create(update_type, tff.types.tensorflow_to_type(tf.float32))
        elif isinstance(factory, tff.aggregators.UnweightedAggregationFactory):
            self._process = factory.create(update_type)
        else:
            raise UserError(
                f"--tff_aggregator gave a {type(factory).__name__}, not an aggregation factory."
            )

    def initialize(self) -> tff.Value:
        return self._process.initialize()

    def aggregate(self, state: tff.Value, each: tff.Value, blocks: tff.Value) -> Aggregated:
        def own_update(totals: Totals) -> Weights:
            return tuple(tf.math.divide_no_nan(part, totals.weight) for part in totals.update)

        def as_sum(totals: Totals) -> Totals:
            return totals._replace(update=tuple(part * totals.weight for part in totals.update))

        weights = [each.weight] if self._process.is_weighted else []
        output = self._process.next(state, _mapped(own_update, each), *weights)
        counts = list(_clipped_counts(output.measurements))
        clipped = (
            _mapped(lambda *v: tf.cast(tf.reduce_max(v), tf.float32), *counts) if counts else None
        )
        return Aggregated(output.state, _mapped(as_sum, _with_update(each, output.result)), clipped)


def _clipped_counts(measurements: tff.Value) -> Iterator[tff.Value]:
    """Yields the counts of values that TFF's secure sums have clipped to their range."""
    kind = measurements.type_signature.member
    fields = tff.structure.to_elements(kind) if isinstance(kind, tff.StructType) else []
    for index, (name, _) in enumerate(fields):
        if name in ("secure_upper_clipped_count", "secure_lower_clipped_count"):
            yield measurements[index]
        else:
            yield from _clipped_counts(measurements[index])


def create(setting: object, update_type: tff.Type, seed: int) -> PlainSum:
    if setting is None:
        return PlainSum()
    if isinstance(setting, str) and ":" not in setting:
        if setting not in ("compression", "secure_sum"):
            raise UserError("--tff_aggregator must be compression, secure_sum or FILE.py:FUNCTION.")
        return Compression(seed) if setting == "compression" else SecureSum()
    if isinstance(setting, str) or callable(setting):
        function = references.load(setting, "--tff_aggregator")
        with mistakes.explaining_errors(function, "--tff_aggregator"):
            setting = function()
    return OwnFactory(setting, update_type)


def _mapped(function: Callable[..., object], *values: tff.Value) -> tff.Value:
    """Applies a TensorFlow function to federated values, where they are."""
    types = [value.type_signature.member for value in values]
    if len(values) == 1:
        return tff.federated_map(tff.tensorflow.computation(lambda v: function(v), *types), *values)
    return tff.federated_map(
        tff.tensorflow.computation(lambda v: function(*v), tuple(types)), values
    )


def _with_update(each: tff.Value, update: tff.Value) -> tff.Value:
    """Sums all fields of the totals but the update, and puts `update` in its place."""
    others = tff.federated_sum(_mapped(lambda totals: totals._replace(update=()), each))
    return _mapped(lambda totals, parts: totals._replace(update=tuple(parts)), others, update)
