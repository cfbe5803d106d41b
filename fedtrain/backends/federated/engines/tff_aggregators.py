"""TFF's own aggregation factories, in place of the plain weighted mean."""

from __future__ import annotations

from typing import Any

from fedtrain.backends.federated.diagnostics import COMPRESSED_ABOVE
from fedtrain.backends.federated.engines._tff import tf, tff
from fedtrain.backends.federated.messages import Totals
from fedtrain.errors import UserError
from fedtrain.system import references

_FACTORIES = {
    "compression": lambda: tff.aggregators.MeanFactory(
        tff.aggregators.EncodedSumFactory.quantize_above_threshold(8, COMPRESSED_ABOVE)
    ),
    "secure_sum": lambda: tff.learning.secure_aggregator(zeroing=False, clipping=False),
}


def create(setting: Any, update_type: Any) -> Any:
    """An AggregationProcess whose result is the clients' mean update."""
    factory = setting
    if isinstance(setting, str) and setting not in _FACTORIES and ":" not in setting:
        raise UserError(f"--tff_aggregator must be {', '.join(_FACTORIES)} or FILE.py:FUNCTION.")
    if isinstance(setting, str) or callable(setting):
        factory = (_FACTORIES.get(setting) or references.load(setting, "--tff_aggregator"))()
    if isinstance(factory, tff.aggregators.WeightedAggregationFactory):
        return factory.create(update_type, tff.types.tensorflow_to_type(tf.float32))
    if isinstance(factory, tff.aggregators.UnweightedAggregationFactory):
        return factory.create(update_type)
    raise UserError(
        f"--tff_aggregator gave a {type(factory).__name__}, not an aggregation factory."
    )


def aggregate(process: Any, state: Any, each: Any) -> tuple[Any, Any]:
    """In a federated computation: from each client's Totals to the new state and their sum."""

    def mapped(function: Any, *values: Any) -> Any:
        types = [value.type_signature.member for value in values]
        computation = tff.tensorflow.computation(function, *types)
        return tff.federated_map(computation, values if len(values) > 1 else values[0])

    def own_update(totals: Totals) -> Any:
        return tuple(tf.math.divide_no_nan(part, totals.weight) for part in totals.update)

    def with_mean(totals: Totals, mean: Any) -> Totals:
        return totals._replace(update=tuple(part * totals.weight for part in mean))

    weights = [each.weight] if process.is_weighted else []
    output = process.next(state, mapped(own_update, each), *weights)
    scalars = tff.federated_sum(mapped(lambda totals: totals._replace(update=()), each))
    return output.state, mapped(with_mean, scalars, output.result)
