"""Language modelling: at each position of a text, the label is the token that comes next."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import numpy as np

from fedtrain.answers import Part, Sums
from fedtrain.tasks import intervals
from fedtrain.tasks.base import Task
from fedtrain.tasks.classification import log_softmax, probabilities
from fedtrain.tasks.intervals import Covariances, Interval
from fedtrain.tasks.label_statistics import Labels, LabelStatistics
from fedtrain.tasks.metric_sums import MetricSums
from fedtrain.tasks.metrics import Metrics, finite
from fedtrain.tasks.tokens import PADDING, RESERVED, Tokenizer

if TYPE_CHECKING:
    from fedtrain.bridge import tf


@dataclasses.dataclass(frozen=True)
class NextToken(Task):
    """Predicts each next token. The label is a text, and the input is that text after START.

    There is an output for every id, so that a model can size its embedding by them. Only a token of
    the vocabulary is ever predicted, and so an unknown one counts as wrong.
    """

    name = "next_token"
    title = "next-token prediction"
    label_kind = "text"
    headline = "accuracy"
    higher_is_better = True

    unit: str = "chars"
    length: int = 0
    vocabulary: tuple[str, ...] = ()

    @classmethod
    def fit(cls, labels: LabelStatistics, standardise: bool) -> NextToken:
        """Returns a task without a vocabulary. `reading` adds that of the text column."""
        return cls()

    def reading(self, tokenizer: Tokenizer | None) -> NextToken:
        assert tokenizer is not None
        return NextToken((), tokenizer.unit, tokenizer.length, tokenizer.vocabulary)

    @property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self.unit, self.length, self.vocabulary)

    def can_predict(self, labels: LabelStatistics) -> bool:
        return True

    @property
    def num_outputs(self) -> int:
        return len(RESERVED) + len(self.vocabulary)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.length, self.num_outputs)

    def encode(self, labels: Labels) -> np.ndarray:
        return self._tokenizer.ids(labels, self.length)

    def strata(self, y: np.ndarray) -> np.ndarray:
        return np.zeros(len(y), np.int32)

    def label_spec(self) -> tf.TensorSpec:
        from fedtrain.bridge import tf

        return tf.TensorSpec([None, self.length], tf.int32)

    def position_weights(self, y: tf.Tensor) -> tf.Tensor:
        """Returns weights that make a batch's mean loss the mean over its real tokens."""
        from fedtrain.bridge import tf

        is_real = tf.cast(tf.not_equal(y, PADDING), tf.float32)
        return tf.math.divide_no_nan(is_real, tf.reduce_mean(tf.reduce_sum(is_real, axis=1)))

    def loss(self, y: tf.Tensor, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        from fedtrain.bridge import tf

        losses, gradients = tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(
            features=tf.reshape(outputs, [-1, self.num_outputs]), labels=tf.reshape(y, [-1])
        )
        weights = self.position_weights(y)
        return (
            tf.reduce_sum(tf.reshape(losses, [-1, self.length]) * weights, axis=1),
            tf.reshape(gradients, [-1, *self.output_shape]) * weights[..., None],
        )

    def flipped(self, y: tf.Tensor) -> tf.Tensor:
        from fedtrain.bridge import tf

        return tf.where(y < len(RESERVED), y, self.num_outputs - 1 + len(RESERVED) - y)

    def predicted(self, outputs: np.ndarray) -> np.ndarray:
        return len(RESERVED) + outputs[..., len(RESERVED) :].argmax(axis=-1)

    def slice_sums(self, y: np.ndarray, outputs: np.ndarray) -> NextTokenSums:
        of_labels = np.take_along_axis(log_softmax(outputs), y[..., None], axis=-1)[..., 0]
        losses, parts = (
            -np.where(y == PADDING, 0, of_labels).sum(1),
            self.headline_parts(y, outputs),
        )
        spread = Covariances.of(np.column_stack([losses, parts]))
        return NextTokenSums(np.array([len(y), *parts.sum(axis=0)]), float(losses.sum()), spread)

    def headline_parts(self, y: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        return np.stack([self.predicted(outputs) == y, y != PADDING], axis=1).sum(axis=2)

    def labels_and_predictions(
        self, y: np.ndarray, outputs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        return y[y != PADDING], probabilities(outputs[y != PADDING])

    def constant_output(self, y: np.ndarray, class_weights: np.ndarray) -> np.ndarray:
        return np.log(np.bincount(y[y != PADDING], minlength=self.num_outputs).clip(1e-9))

    def exported(self, inputs: Callable[[], tf.Tensor], outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        """Takes the outputs at each sequence's last token, which are for the one that follows."""
        from fedtrain.bridge import tf

        ends = tf.reduce_sum(tf.cast(tf.not_equal(inputs(), PADDING), tf.int32), axis=1) - 1
        is_last = tf.one_hot(ends, self.length)[..., None]
        return self.exported_outputs(tf.reduce_sum(outputs * is_last, axis=1))

    def prediction_columns(self, outputs: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the likeliest token and its probability, from the export's logits."""
        best = self.predicted(outputs)
        return {
            "prediction": np.array(self.predicted_names, object)[best],
            "probability": probabilities(outputs)[np.arange(len(best)), best],
        }

    def exported_outputs(self, outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        from fedtrain.bridge import tf

        class_id = len(RESERVED) + tf.argmax(outputs[:, len(RESERVED) :], axis=1)
        return {
            "logits": outputs,
            "probabilities": tf.nn.softmax(outputs),
            "class_id": class_id,
            "prediction": tf.gather(self.predicted_names, class_id),
        }

    @property
    def predicted_names(self) -> list[str]:
        return self._tokenizer.names


@dataclasses.dataclass(frozen=True)
class NextTokenSums(MetricSums):
    """A language model's metric sums. The metrics are means over the tokens, without padding.

    Attributes:
      counts: the sequences, the tokens that were predicted, and all tokens.
      spread: how a sequence's summed loss and those two counts vary. The tokens of one sequence
        are not independent, so the intervals count in sequences.
    """

    counts: Annotated[np.ndarray, Sums()]
    loss_sum: Annotated[float, Sums()]
    spread: Annotated[Covariances, Sums()]
    ranking: Annotated[None, Part()] = None

    def merge(self, other: NextTokenSums) -> NextTokenSums:
        spread = self.spread.merge(other.spread)
        return NextTokenSums(self.counts + other.counts, self.loss_sum + other.loss_sum, spread)

    def metrics(self) -> Metrics:
        rows, hits, count = self.counts.tolist()
        with np.errstate(all="ignore"):
            loss = np.float64(self.loss_sum) / count
            return {
                "num_examples": rows,
                "num_tokens": count,
                "loss": finite(loss),
                "accuracy": hits / count if count else None,
                "perplexity": finite(np.exp(loss)),
            }

    def intervals(self, inflation: float = 1.0) -> dict[str, Interval]:
        metrics, rows, error = (
            self.metrics(),
            self.counts[0] / inflation,
            self.spread.error_of_ratio,
        )
        loss = intervals.around(metrics["loss"], error(0, 2, rows), "log")
        found = {
            "loss": loss,
            "accuracy": intervals.around(metrics["accuracy"], error(1, 2, rows), "logit"),
            "perplexity": np.exp(loss).tolist() if loss and loss[1] < 700 else None,
        }
        return intervals.defined(found)
