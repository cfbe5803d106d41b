"""The input_fns. They use a generator: `from_tensor_slices` would put the data in the graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from fedtrain.backends.cluster.job import Job
from fedtrain.bridge import tf
from fedtrain.data.tables.encoding import raw_specs
from fedtrain.system import seeds

_VALUES_PER_CHUNK = 2**19
_MOST_BATCHES_PER_CHUNK = 64


class Inputs:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._specs = raw_specs(job.schema)
        self._texts = {key: np.array(texts, object) for key, texts in job.texts.items()}

    def raw(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        places = self._job.schema.rows_of(rows)
        values = {key: self._job.arrays[f"raw/{key}"][places] for key in self._specs}
        return {key: self._texts[key][v] if key in self._texts else v for key, v in values.items()}

    def training(self, stream: int, replicas: int) -> tf.data.Dataset:
        """Returns an endless dataset of training batches.

        Each task has its own `stream` of them, and the chief's is 0. A stream depends only on the
        seed and the step, so it resumes exactly.
        """
        config, train = self._job.config, self._job.arrays["train"]
        size = -(-(config.batch_size or len(train)) // replicas)

        def batches() -> Iterator[np.ndarray]:
            first, skipped = divmod(self._job.start * replicas, -(-len(train) // size))
            for epoch in itertools.count(first):
                rng = seeds.generator(config.seed, seeds.BATCHES, stream * 2**32 + epoch)
                rows = rng.permutation(train) if config.shuffle else train
                yield from (rows[i : i + size] for i in range(skipped * size, len(rows), size))
                skipped = 0

        return self._dataset(batches, size)

    def validation(self) -> tf.data.Dataset:
        """Returns the validation rows, less those of unseen classes, on which Estimator fails."""
        rows = self._job.arrays["validation"]
        rows = rows[self._job.schema.task.is_known(self._job.arrays["y"][rows])]
        size = self._job.schema.batch_rows
        return self._dataset(lambda: (rows[i : i + size] for i in range(0, len(rows), size)), size)

    def _dataset(self, batches: Callable[[], Iterable[np.ndarray]], size: int) -> tf.data.Dataset:
        """Returns a dataset of the batches. Python passes many at once, and the graph cuts them."""
        y = self._job.arrays["targets"]
        width = sum(spec.shape[1:].num_elements() for spec in self._specs.values())
        together = max(1, min(_MOST_BATCHES_PER_CHUNK, _VALUES_PER_CHUNK // (size * width)))

        def chunks() -> Iterator[tuple[tuple[dict[str, np.ndarray], np.ndarray], np.ndarray]]:
            remaining = iter(batches())
            while chunk := list(itertools.islice(remaining, together)):
                rows = np.concatenate(chunk)
                yield (self.raw(rows), y[rows]), np.cumsum([0, *map(len, chunk)])

        def cut(
            values: tuple[dict[str, tf.Tensor], tf.Tensor], bounds: tf.Tensor
        ) -> tf.data.Dataset:
            pairs = tf.data.Dataset.from_tensor_slices((bounds[:-1], bounds[1:]))
            return pairs.map(lambda a, b: tf.nest.map_structure(lambda v: v[a:b], values))

        labels = tf.TensorSpec([None, *y.shape[1:]], y.dtype)
        signature = ((self._specs, labels), tf.TensorSpec([None], tf.int64))
        dataset = tf.data.Dataset.from_generator(chunks, output_signature=signature)
        return dataset.prefetch(1).flat_map(cut).prefetch(2)
