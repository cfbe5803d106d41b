"""A Keras model whose variables live in shards on the parameter servers."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence

import numpy as np

from fedtrain.bridge import layers, optimizers, tf
from fedtrain.bridge.installed import keras
from fedtrain.errors import UserError
from fedtrain.migrations import checkpoints

log = logging.getLogger(__name__)


class MatrixPartitioner:
    """Splits the first axis of each kernel among the servers. Vectors are too small to gain."""

    def __init__(self, servers: int) -> None:
        self.servers = servers
        self.unsplit_shapes: set[tuple[int, ...]] = set()

    def __call__(self, shape: tf.TensorShape, dtype: tf.DType, axis: int = 0) -> list[int]:
        is_split = len(shape) > 1 and tuple(shape) not in self.unsplit_shapes
        return [min(self.servers, shape[0]) if is_split else 1] + [1] * (len(shape) - 1)


class ShardedModel:
    """Holds a sharded model. It reads and writes whole arrays, which fit any number of servers."""

    def __init__(
        self,
        new_model: Callable[[], tf.keras.Model],
        optimizer: keras.Optimizer,
        strategy: tf.distribute.Strategy,
        partitioner: MatrixPartitioner,
        whole: tf.keras.Model,
    ) -> None:
        """Builds the model on the servers. `whole` is the same model, made outside the strategy."""
        # Keras would apply a constraint or a regulariser to each shard alone. A partitioner is told
        # only of shapes, so every variable of such a shape stays in one piece.
        partitioner.unsplit_shapes = {tuple(v.shape) for v in layers.unshardable_variables(whole)}
        try:
            self.model = keras.on_servers(new_model, strategy)
        except UserError as error:  # For example, its function sets weights of the whole shape.
            log.warning("The variables are spread but not sharded, because then %s", error)
            partitioner.servers = 1
            self.model = keras.on_servers(new_model, strategy)
        self.optimizer = optimizer
        with strategy.scope():
            optimizers.create_slots(optimizer, self.model.trainable_weights)
        self._weights = _grouped(self.model.weights, layers.variables(whole))
        trainable = keras.trainable_first(whole)[: len(whole.trainable_weights)]
        self._slots = [
            [self.optimizer.get_slot(shard, name) for shard in shards]
            for shards in _grouped(self.model.trainable_weights, trainable)
            for name in sorted(self.optimizer.get_slot_names())
        ]
        self._slots.append([self.optimizer.iterations])
        for variable in self.model.weights:
            print(f"{variable.name} {variable.shape} lives on {variable.device}")

    def read(self) -> dict[str, list[np.ndarray]]:
        return {"weights": _joined(self._weights), "slots": _joined(self._slots)}

    def write(self, groups: dict[str, list[np.ndarray]]) -> None:
        groups = checkpoints.of_parameter_server(groups, len(self._slots))
        for name, variables in (("weights", self._weights), ("slots", self._slots)):
            for shards, value in zip(variables, groups.get(name, ())):
                cuts = np.cumsum([shard.shape[0] for shard in shards[:-1]], dtype=int)
                for shard, part in zip(shards, np.split(value, cuts) if len(cuts) else [value]):
                    shard.assign(part)


def _grouped(
    shards: Sequence[tf.Variable], whole: Sequence[tf.Variable]
) -> list[list[tf.Variable]]:
    """Finds each whole variable's shards. Keras lists them as weights of their own, in order."""
    remaining, groups = iter(shards), []
    for variable in whole:
        group = [next(remaining)]
        while sum(shard.shape.num_elements() for shard in group) < variable.shape.num_elements():
            group.append(next(remaining))
        groups.append(group)
    return groups


def _joined(groups: list[list[tf.Variable]]) -> list[np.ndarray]:
    values = [[shard.numpy() for shard in shards] for shards in groups]
    return [np.concatenate(parts) if len(parts) > 1 else parts[0] for parts in values]
