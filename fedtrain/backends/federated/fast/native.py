"""Trains a block with `dense_sgd`. What an algorithm adds around the steps stays in TensorFlow.

Before the steps that is the slopes and offsets of its `gradients`, and after them its `report`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fedtrain.algorithms.base import SteppingClient
from fedtrain.backends.federated.blocks import BlockTraining
from fedtrain.backends.federated.client import Assignment, LocalModel, LocalTraining, Setup
from fedtrain.backends.federated.fast import workers
from fedtrain.backends.federated.fast.recurrent import covered_layers
from fedtrain.backends.federated.messages import Block, BlockResult, Broadcast
from fedtrain.backends.federated.passes import blank_batch
from fedtrain.bridge import Weights, tf
from fedtrain.bridge.chains import DenseLayer, dense_chain
from fedtrain.bridge.graphs import InlineRunner, loop

if TYPE_CHECKING:
    from fedtrain.backends.federated.fast.native_steps import Trained

# In larger steps the overhead no longer counts, and TensorFlow's products can use several cores.
_MOST_PRODUCTS_PER_STEP = 2**26

# These list all that the native step supports. A run with any other setting, choice, method or kind
# of column takes its steps in TensorFlow, so add one here only once the native step honours it.
_SETTINGS = {
    "seed", "clip_norm", "stability_guard", "weight_decay", "proximal", "protects_clients",
    "update_clip_norm", "faulty_clients", "fault_scale",
}  # fmt: skip
_CHOICES: dict[str, set[object]] = {
    "optimizer": {"sgd"},
    "fault": {"scale_update", "flip_labels"},
    "protects_rows": {False},
}
_METHODS = {"init_server", "init_client", "sample", "gradients", "report", "advance", "personal"}
_COLUMN_KINDS = {"number", "boolean", "date", "category", "hashed", "text", "embedding"}


class _Terms(NamedTuple):
    """The terms of an affine rule, for each client of a block and each shared weight."""

    slopes: tf.Tensor
    offsets: Weights


def covered_chain(setup: Setup, rows_per_step: int) -> list[DenseLayer] | None:
    """Returns the model's layers if `dense_sgd` supports everything about this run's steps."""
    schema, properties = setup.schema, setup.properties
    is_covered = (
        all(
            name in _SETTINGS or value in _CHOICES.get(name, ())
            for name, value in vars(setup.settings).items()
        )
        and properties.overridden <= _METHODS
        and properties.is_affine
        and {column.kind for column in schema.columns} <= _COLUMN_KINDS
        and setup.loss.custom is None
        and not covered_layers(setup.network.model)  # This spares the trace of a recurrent model.
        and rows_per_step * setup.network.model.count_params() <= _MOST_PRODUCTS_PER_STEP
    )
    chain = dense_chain(setup.network, schema.input_shape) if is_covered else None
    if chain is None:
        return None
    from fedtrain.backends.federated.fast import dense_sgd  # Other runs need not import Numba.

    return chain if schema.task.name in dense_sgd.TASKS else None


class NativeBlocks(BlockTraining):
    fast_paths = frozenset({"native"})
    reads_in_place = True

    def __init__(
        self, setup: Setup, chain: list[DenseLayer], batch_size: int | None, each_update: bool
    ) -> None:
        from fedtrain.backends.federated.fast.native_steps import NativeSettings, NativeSteps

        super().__init__(LocalTraining(setup), batch_size, each_update)
        settings = setup.settings
        own = NativeSettings(
            chain,
            [spec.shape.as_list() for spec in self._weights],
            setup.loss.class_weights.tolist(),
            setup.loss.has_row_weights,
            settings.stability_guard,
            settings.clip_norm,
            settings.weight_decay,
            settings.proximal,
            flips_labels=settings.fault == "flip_labels",
        )
        self._steps = NativeSteps(own, setup.schema)
        self._has_terms = "gradients" in setup.properties.overridden
        # Otherwise the plain sum of the updates is all that is needed, and `dense_sgd` forms that.
        self._reports_each = bool(
            self.has_outcomes
            or "report" in setup.properties.overridden
            or settings.update_clip_norm
            or (settings.faulty_clients and settings.fault == "scale_update")
        )

    @property
    def only_sums(self) -> bool:
        """Whether a block needs one copy of the weights, and gives one sum of updates."""
        return not (self._has_terms or self._reports_each)

    def _train(self, broadcast: Broadcast, block: Block) -> BlockResult:
        return workers.on_a_worker(self._steps.settings, broadcast, block)

    @functools.cached_property
    def bytes_per_client(self) -> int:
        copies = 2 * (self._has_terms + self._reports_each)
        return super().bytes_per_client + copies * 4 * self._steps.layout.size

    @functools.cached_property
    def _terms_graph(self) -> Callable[..., _Terms]:
        return self.setup.network.pure(self._affine_terms, self.broadcast_spec, self.block_spec)

    @functools.cached_property
    def _reports_graph(self) -> Callable[..., BlockResult]:
        return self.setup.network.pure(self._reports_of, *self._reports_specs)

    @property
    def _reports_specs(self) -> tuple[object, ...]:
        stacked = tuple(tf.TensorSpec([None, *spec.shape]) for spec in self._weights)
        return self.broadcast_spec, self.block_spec, stacked, *[tf.TensorSpec([None])] * 2

    def prepare(self) -> None:
        if self._reports_each:
            self._reports_graph  # noqa: B018
        self._load_machine_code()

    def _load_machine_code(self) -> None:
        """Trains a block without clients, so that no round has to wait for the compiler."""
        from fedtrain.backends.federated.fast import compiling

        def empty(spec: tf.TensorSpec) -> np.ndarray:
            return np.zeros([size or 0 for size in spec.shape], spec.dtype.name)

        broadcast, block = tf.nest.map_structure(empty, (self.broadcast_spec, self.block_spec))
        with compiling.logging_compilation():
            self._steps_of(broadcast, block, None)

    def on_arrays(self, runner: InlineRunner) -> Callable[[Broadcast, Block], BlockResult]:
        if self.only_sums:
            return lambda broadcast, block: BlockResult(self._steps.totals(broadcast, block), ())
        terms_of = reports_of = None
        if self._has_terms:
            terms_of = runner.compile(self._terms_graph, self.broadcast_spec, self.block_spec)
        if self._reports_each:
            reports_of = runner.compile(self._reports_graph, *self._reports_specs)

        def train(broadcast: Broadcast, block: Block) -> BlockResult:
            for_graphs = self._for_graphs(block)
            terms = terms_of(broadcast, for_graphs) if terms_of else None
            trained = self._steps_of(broadcast, block, terms)
            if reports_of is None:
                return BlockResult(trained.totals(block), ())
            return reports_of(
                broadcast, for_graphs, trained.weights, trained.losses, trained.examples
            )

        return train

    def _steps_of(self, broadcast: Broadcast, block: Block, terms: _Terms | None) -> Trained:
        """Trains clients that may have layers and terms of their own."""
        setup, layout = self.setup, self._steps.layout
        count, variables = len(block.clients), setup.variables
        own_layers = block.kept[len(setup.properties.state) :]
        weights = variables.local.replaced(broadcast.weights, own_layers)
        slopes, offsets = np.zeros((count, len(weights))), None
        slopes[:, variables.shared.indices] = broadcast.mu * setup.settings.proximal
        if terms:
            slopes[:, variables.shared.indices] += terms.slopes
            offsets = layout.packed(
                variables.shared.replaced((0.0,) * len(weights), terms.offsets), count
            )
        starts = layout.packed(weights, count if own_layers else 1)
        return self._steps.train(block, starts, slopes, offsets, self._reports_each)

    def _for_graphs(self, block: Block) -> Block:
        """Returns the block with only those examples that the algorithm's own passes need."""
        rows = block.all_rows if self.needs_all_rows else np.zeros(0, np.int32)
        return block._replace(
            x=self.setup.schema.take(block.x, rows),
            y=block.y[rows],
            batches=block.batches[:0],
            all_rows=np.arange(len(rows)) if self.needs_all_rows else (),
        )

    def _affine_terms(self, broadcast: Broadcast, block: Block) -> _Terms:
        """Returns the slopes and offsets of the algorithm's `gradients` for each client.

        The offset is its result at the global weights for a gradient of zero, and the slope is its
        derivative there.
        """
        start = self.setup.variables.shared.of(broadcast.weights)

        def one_client(index: tf.Tensor, stacks: list[tf.TensorArray]) -> list[tf.TensorArray]:
            assignment = self._assignment(broadcast, block, index)
            seen = vars(self.client.as_algorithm_sees(assignment, 0))
            client = SteppingClient(**seen, batch=blank_batch(self.setup))
            shifts, zeros = tf.zeros(len(start)), tuple(map(tf.zeros_like, start))
            with tf.GradientTape() as tape:
                tape.watch(shifts)
                weights = tuple(w + shift for w, shift in zip(start, tf.unstack(shifts)))
                offsets = self.setup.algorithm.gradients(zeros, weights, client)
                firsts = [tf.reshape(offset, [-1])[:1] for offset in offsets]
            slopes = tape.gradient(firsts, shifts, unconnected_gradients="zero")
            return [stack.write(index, v) for stack, v in zip(stacks, (slopes, *offsets))]

        count, shapes = tf.size(block.clients), [[len(start)], *(w.shape for w in start)]
        stacks = [tf.TensorArray(tf.float32, count, element_shape=shape) for shape in shapes]
        slopes, *offsets = (stack.stack() for stack in loop(0, count, one_client, stacks))
        return _Terms(slopes, tuple(offsets))

    def _reports_of(
        self,
        broadcast: Broadcast,
        block: Block,
        weights: Weights,
        losses: tf.Tensor,
        examples: tf.Tensor,
    ) -> BlockResult:
        def trained(_: Assignment, index: tf.Tensor) -> LocalModel:
            return LocalModel(tuple(w[index] for w in weights), (), losses[index], examples[index])

        return self._reports(broadcast, block, trained)
