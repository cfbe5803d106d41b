"""What the workers run: their input, and several training steps per call."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable

from fedtrain.algorithms import stability
from fedtrain.backends import central
from fedtrain.backends.cluster.job import Job, file_of, mapped_in_graph
from fedtrain.backends.parameter_server.sharding import ShardedModel
from fedtrain.bridge import layers, tf
from fedtrain.bridge.installed import keras
from fedtrain.bridge.randomness import FreshDraws
from fedtrain.data.named_inputs import as_the_model_takes
from fedtrain.data.tables.encoding import expand
from fedtrain.errors import UserError
from fedtrain.models import ModelSettings
from fedtrain.models.streaming import StreamingMetrics
from fedtrain.system import references
from fedtrain.tasks.losses import Loss

Outputs = dict[str, tf.Tensor]
EXAMPLES = "examples"  # Under this key, each step's batch size joins what the step returns.
SQUARED_NORM = "fedtrain_squared_norm"  # So does what the stability guard saw of the batch.
_SHUFFLE_BYTES = 2**27


def worker_dataset(job: Job, workers: int) -> tf.data.Dataset:
    """Returns a worker's batches. It reads the job's files itself, so no example is ever sent."""
    config, arrays = job.config, (job.arrays["x"], job.arrays["y"])
    widths = [math.prod(array.shape[1:]) * array.itemsize for array in arrays]
    files = [
        tf.data.FixedLengthRecordDataset(path, width, buffer_size=2**18)
        for path, width in zip(map(file_of, arrays), widths, strict=True)
    ]
    dataset, rows = tf.data.Dataset.zip(tuple(files)), len(arrays[0])
    buffered = max(1, _SHUFFLE_BYTES // sum(widths))
    if rows <= buffered:
        dataset = dataset.cache()
    if config.shuffle:
        # Any seed, the global one included, would give every worker the same batches.
        tf.random.set_seed(None)
        seed = config.seed + job.start + 1 if workers == 1 else None
        dataset = dataset.shuffle(min(rows, buffered), seed)

    all_rows = mapped_in_graph(job.arrays["rows"]) if job.schema.window else None

    def decode(*records: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        x, y = (
            tf.reshape(tf.io.decode_raw(record, array.dtype), [-1, *array.shape[1:]])
            for record, array in zip(records, arrays, strict=True)
        )
        if all_rows is not None:
            x = tf.gather(all_rows, job.schema.rows_of(x))
        return expand(job.schema, x), y

    return dataset.batch(min(config.batch_size or rows, rows)).repeat().map(decode).prefetch(2)


def _default_step(
    loss: Loss,
    model: tf.keras.Model,
    optimizer: keras.Optimizer,
    x: tf.Tensor,
    y: tf.Tensor,
) -> Outputs:
    with tf.GradientTape() as tape:
        losses = loss.per_example(y, tf.cast(model(x, training=True), tf.float32))
        objective = tf.add_n([tf.reduce_mean(loss.weighted(y, losses)), *layers.penalties(model)])
    variables = model.trainable_weights
    optimizer.apply_gradients(zip(tape.gradient(objective, variables), variables, strict=True))
    return {"loss": tf.reduce_mean(losses)}


def _step_function(
    job: Job, strategy: tf.distribute.Strategy, loss: Loss
) -> Callable[..., Outputs]:
    if not job.config.step_fn:
        return functools.partial(_default_step, loss)
    step, task = references.load(job.config.step_fn, "--step_fn"), job.schema.task
    if "metrics" not in inspect.signature(step).parameters:
        return step
    if task.label_kind != "class":
        raise UserError("--step_fn takes `metrics`, which need classes; remove that parameter.")
    with strategy.scope():
        positive = task.scored_classes[0] if task.decided_classes else None
        return functools.partial(step, metrics=StreamingMetrics(task.num_outputs, positive))


def several_steps(
    job: Job, strategy: tf.distribute.Strategy, sharded: ShardedModel, loss: Loss
) -> Callable[..., Outputs]:
    """Returns a function of (iterator, count) that takes steps and concatenates their outputs."""
    step = _step_function(job, strategy, loss)

    def norms(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        return stability.curvatures(job.schema, stability.squared_norms(x), y)

    def on_worker(x: tf.Tensor, y: tf.Tensor) -> Outputs:
        optimizer = sharded.optimizer
        if job.config.stability_guard:
            optimizer = central.guarded(optimizer, norms(x, y))
        if job.config.step_fn and not job.config.select(ModelSettings).is_built_in:
            x = as_the_model_takes(job.schema.inputs, x)
        with layers.drawing_from(sharded.model, FreshDraws()):
            return step(sharded.model, optimizer, x, y)

    def one_step(iterator: tf.data.Iterator) -> Outputs:
        x, y = next(iterator)
        outputs = strategy.run(on_worker, (x, y))
        if not isinstance(outputs, dict) or "loss" not in outputs:
            raise UserError('--step_fn must return a dict with the batch\'s mean "loss".')
        outputs = {**outputs, "loss": tf.reduce_mean(outputs["loss"]), EXAMPLES: tf.shape(y)[0]}
        if job.config.stability_guard:
            outputs[SQUARED_NORM] = tf.reduce_mean(norms(x, y))
        tensors = {name: tf.convert_to_tensor(value) for name, value in outputs.items()}
        return {name: t[None] if t.shape.rank == 0 else t for name, t in tensors.items()}

    @tf.function
    def run(iterator: tf.data.Iterator, count: tf.Tensor) -> Outputs:
        def body(done: tf.Tensor, so_far: Outputs) -> tuple[tf.Tensor, Outputs]:
            outputs = one_step(iterator)
            return done + 1, {name: tf.concat([so_far[name], outputs[name]], 0) for name in so_far}

        first = one_step(iterator)
        shapes = {name: tf.TensorShape([None]) + value.shape[1:] for name, value in first.items()}
        invariants = (tf.TensorShape([]), shapes)
        return tf.while_loop(
            lambda done, _: done < count, body, (1, first), invariants, parallel_iterations=1
        )[1]

    return run
