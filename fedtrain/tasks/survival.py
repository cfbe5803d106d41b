"""The time to an event, with censoring: hazards of intervals, Cox's model, and concordance."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

import numpy as np
import pandas as pd

from fedtrain.answers import Part, Stays, Sums
from fedtrain.errors import UserError
from fedtrain.tasks import intervals, small_counts
from fedtrain.tasks.base import Task
from fedtrain.tasks.intervals import Covariances, Interval
from fedtrain.tasks.label_statistics import Labels, LabelStatistics
from fedtrain.tasks.likelihood import Derivatives, Likelihood
from fedtrain.tasks.metric_sums import MetricSums, NamedArrays
from fedtrain.tasks.metrics import Metrics, finite
from fedtrain.tasks.noisy_scoring import NoisyScoring, OfSurvival

if TYPE_CHECKING:
    from fedtrain.bridge import tf

TIME, EVENT, CLIENT = range(3)  # These are the columns of a label.


@dataclasses.dataclass(frozen=True)
class Survival(Task):
    """Predicts the chance of being free of the event at each time.

    Under the SGD backends the model has an output for each interval, which is added to the log odds
    of the event in it (Gensheimer and Narasimhan, 2019). Under Cox's model it has one output, the
    logarithm of the factor on every interval's hazard.

    Attributes:
      times: the edges of the intervals. Each interval includes its end.
      hazards: the hazard that accumulates in each interval if the outputs are 0.
      names: the label and the --event_column.
    """

    name = "survival"
    title = "survival"
    label_kind = "numbers"
    headline = "c_index"
    higher_is_better = True
    second_column = "event_column"
    quantile_levels = tuple(np.arange(1, 11) / 10)
    unbounded_labels = slice(TIME, EVENT)

    times: tuple[float, ...] = ()
    hazards: tuple[float, ...] = ()
    is_cox: bool = False
    names: tuple[str, ...] = ()

    @classmethod
    def completed_labels(
        cls, labels: np.ndarray, clients: np.ndarray, locate: Callable[[int], str]
    ) -> np.ndarray:
        if labels.shape[1] < 2:
            raise UserError("--task=survival needs --event_column, or a y of times and events.")
        times, events = labels.T
        for row in np.flatnonzero(times < 0)[:1]:
            raise UserError(f"{locate(row)} has the time {times[row]:g}; it must be 0 or more.")
        for row in np.flatnonzero(np.abs(events * (events - 1)) > 0)[:1]:
            raise UserError(f"{locate(row)} has the event {events[row]:g}; it must be 0 or 1.")
        return np.column_stack([labels, np.where(np.isnan(times), np.nan, clients)])

    @classmethod
    def fit(cls, labels: LabelStatistics, standardise: bool) -> Survival:
        """Starts from the one constant hazard that fits the training rows best."""
        time, events = labels.moments.mean[:CLIENT]
        if not (events and time):
            raise UserError(
                "The training rows have no events after the time 0, or too few; check --label, "
                "--event_column and --event_value."
            )
        times = (0.0, *([end for end in labels.quantiles if end > 0] or [float(time)]))
        return cls((), times, tuple((np.diff(times) * events / time).tolist()), False, labels.names)

    def for_exact_fit(self) -> Survival:
        return dataclasses.replace(self, is_cox=True)

    def likelihood(self) -> Likelihood:
        return Cox(model="Cox regression", ratio="hazard ratio", has_baseline_hazard=True)

    @property
    def typical_time(self) -> float:
        return self.times[-1]

    def with_baseline_hazard(self, times: Sequence[float], hazards: Sequence[float]) -> Survival:
        return dataclasses.replace(self, times=tuple(times), hazards=tuple(hazards))

    def can_predict(self, labels: LabelStatistics) -> bool:
        return np.shape(labels.moments.mean) == (3,) and not self.is_cox

    def has_the_outputs_of(self, other: Task) -> bool:
        return self == other

    @property
    def label_names(self) -> tuple[str, ...]:
        return self.names

    @property
    def num_outputs(self) -> int:
        return 1 if self.is_cox else len(self.hazards)

    def encode(self, labels: Labels) -> np.ndarray:
        return labels.astype(np.float32)

    def exact_labels(self, labels: Labels) -> np.ndarray:
        return labels

    def label_spec(self) -> tf.TensorSpec:
        from fedtrain.bridge import tf

        return tf.TensorSpec([None, 3])

    @property
    def _base_log_odds(self) -> np.ndarray:
        hazards = np.array(self.hazards)
        return (hazards + np.log(-np.expm1(-hazards))).astype(np.float32)

    def _edges(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the intervals' starts and ends, and the times after which an event is in each."""
        times = np.array(self.times, np.float32)
        return times[:-1], times[1:], np.append(np.float32(-1), times[1:-1])

    def loss(self, y: tf.Tensor, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """A row that is censored within an interval counts as having survived that share of it."""
        from fedtrain.bridge import tf

        (starts, ends, after), time = self._edges(), y[:, TIME, None]
        failed = y[:, EVENT, None] * tf.cast((time > after) & (time <= ends), tf.float32)
        survived = (1 - failed) * tf.clip_by_value((time - starts) / (ends - starts), 0, 1)
        log_odds = outputs + self._base_log_odds
        losses = (failed + survived) * tf.nn.softplus(log_odds) - failed * log_odds
        return tf.reduce_sum(losses, axis=1), (failed + survived) * tf.sigmoid(log_odds) - failed

    def _summed_loss(self, y: np.ndarray, outputs: np.ndarray) -> float:
        if self.is_cox:
            cox, x, ones = self.likelihood(), outputs.astype(np.float64), np.ones(len(y))
            each = (cox.derivatives(x[b], y[b], ones[b], np.ones(1)) for b in cox.blocks(y, 1))
            return sum(block.loss for block in each)
        return self.interval_losses(y, outputs).sum()

    def interval_losses(self, y: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """Returns each row's `loss`, in double precision."""
        (starts, ends, after), time = self._edges(), y[:, TIME, None]
        failed = y[:, EVENT, None] * ((time > after) & (time <= ends))
        survived = (1 - failed) * np.clip((time - starts) / (ends - starts), 0, 1)
        log_odds = outputs.astype(np.float64) + self._base_log_odds
        return ((failed + survived) * np.logaddexp(0, log_odds) - failed * log_odds).sum(axis=1)

    def noisy_scoring(self) -> NoisyScoring:
        return OfSurvival(self)

    def flipped(self, y: tf.Tensor) -> tf.Tensor:
        return y * [1.0, -1.0, 1.0] + [0.0, 1.0, 0.0]

    def _survival_at(self, outputs: np.ndarray, times: Sequence[float]) -> np.ndarray:
        """Returns each row's chance of having had no event by each of the times."""
        edges, outputs = np.array(self.times), outputs.astype(np.float64)
        shares = np.clip(np.subtract.outer(times, edges[:-1]), 0, np.diff(edges)) / np.diff(edges)
        if self.is_cox:
            return np.exp(-np.exp(outputs) * (shares @ self.hazards))
        return np.exp(-np.logaddexp(0, outputs + self._base_log_odds) @ shares.T)

    def _risks(self, outputs: np.ndarray) -> np.ndarray:
        """Returns Cox's hazard ratio, or else the mean chance of an event by each of the times."""
        with np.errstate(all="ignore"):
            if self.is_cox:
                return np.exp(outputs[:, 0].astype(np.float64))
            return 1 - self._survival_at(outputs, self.times[1:]).mean(axis=1)

    def slices(self, rows: int) -> Iterator[slice]:
        """All rows are scored at once, since each is compared with the others of its client."""
        return iter([slice(0, rows)])

    def slice_sums(self, y: np.ndarray, outputs: np.ndarray) -> SurvivalSums:
        pairs, events = self.headline_parts(y, outputs), int(y[:, EVENT].sum(dtype=np.float64))
        with np.errstate(all="ignore"):
            sums = np.append(self._summed_loss(y, outputs), pairs.sum(axis=0))
        return SurvivalSums(self, np.array([events, len(y) - events]), sums, Covariances.of(pairs))

    def headline_parts(self, y: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        return _pairs(y, self._risks(outputs))

    def labels_and_predictions(
        self, y: np.ndarray, outputs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        return y[:, :CLIENT].astype(np.float64), self._risks(outputs)

    def constant_output(self, y: np.ndarray, class_weights: np.ndarray) -> np.ndarray:
        return np.zeros(self.num_outputs)

    def prediction_columns(self, outputs: np.ndarray) -> NamedArrays:
        return {"risk": self._risks(outputs)}

    def further_columns(
        self, outputs: np.ndarray, at_times: Sequence[float], exposure: np.ndarray | None
    ) -> NamedArrays:
        if at_times and max(at_times) > self.times[-1]:
            raise UserError(
                f"--at_times has {max(at_times):g}, but the model knows the hazard only up to "
                f"{self.times[-1]:g}, where its training data runs out."
            )
        with np.errstate(over="ignore", invalid="ignore"):
            chances = self._survival_at(outputs, at_times).T
        return {f"survival_{time:.15g}": each for time, each in zip(at_times, chances)}

    def exported_outputs(self, outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        from fedtrain.bridge import tf

        if self.is_cox:
            return {"logits": outputs, "risk": tf.exp(outputs[:, 0])}
        survival = tf.exp(-tf.cumsum(tf.nn.softplus(outputs + self._base_log_odds), axis=1))
        return {"logits": outputs, "risk": 1 - tf.reduce_mean(survival, 1), "survival": survival}


@dataclasses.dataclass(frozen=True)
class SurvivalSums(MetricSums):
    """The metric sums of a survival model.

    Attributes:
      outcomes: the rows that ended in the event, and the censored ones.
      sums: the loss, and the sums of both columns of `_pairs`.
      spread: the covariances of those two columns.
      rounded_to: the k of `small_counts`.
    """

    task: Annotated[Survival, Stays()]
    outcomes: Annotated[np.ndarray, Sums()]
    sums: Annotated[np.ndarray, Sums()]
    spread: Annotated[Covariances, Sums()]
    ranking: Annotated[None, Part()] = None
    rounded_to: Annotated[int, Stays()] = 1

    def merge(self, other: SurvivalSums) -> SurvivalSums:
        sums, spread = self.sums + other.sums, self.spread.merge(other.spread)
        return SurvivalSums(self.task, self.outcomes + other.outcomes, sums, spread)

    def cells(self) -> np.ndarray:
        return self.outcomes

    def rounded(self, min_count: int) -> SurvivalSums:
        return dataclasses.replace(self, rounded_to=min_count)

    def fewest_rows_behind(self) -> dict[str, int]:
        return {"c_index": int(self.outcomes[0]), "num_events": int(self.outcomes.min())}

    def metrics(self) -> Metrics:
        rows, (loss, concordant, comparable) = int(self.outcomes.sum()), self.sums
        return {
            "num_examples": rows,
            "num_events": small_counts.shown(self.outcomes, self.rounded_to)[0],
            "loss": finite(loss / rows) if rows else None,
            "c_index": finite(concordant / comparable) if comparable else None,
        }

    def intervals(self, inflation: float = 1.0) -> dict[str, Interval]:
        # Each pair has two rows, which doubles a row's influence on the ratio.
        error = 2 * self.spread.error_of_ratio(0, 1, self.outcomes.sum() / inflation)
        found = intervals.around(self.metrics()["c_index"], error, "logit")
        return intervals.defined({"c_index": found})


def _pairs(y: np.ndarray, risks: np.ndarray) -> np.ndarray:
    """Returns for each row its concordant pairs and its comparable ones (Harrell, 1982).

    Two rows of one client are comparable if one had the event while the other was still at risk.
    They are concordant if the former has the higher risk, and a tie counts half.
    """
    if np.isnan(risks).any():
        return np.full((len(y), 2), np.nan)
    is_event, clients = y[:, EVENT] == 1, y[:, CLIENT].astype(np.int64)
    turns = 2 * np.unique(y[:, TIME], return_inverse=True)[1] + ~is_event
    ranks, everyone = np.unique(risks, return_inverse=True)[1], np.ones(len(y), bool)

    def counted(ranks: np.ndarray) -> np.ndarray:
        """Counts the earlier events of a higher rank, and for an event the later lower rows."""
        earlier = _earlier_and_higher(clients, turns, ranks, is_event)
        later = _earlier_and_higher(clients, -turns, ranks.max(initial=0) - ranks, everyone)
        return earlier + is_event * later

    comparable = counted(turns.max(initial=0) - turns)
    concordant, discordant = counted(ranks), counted(ranks.max(initial=0) - ranks)
    return np.column_stack([(comparable + concordant - discordant) / 2, comparable])


def _earlier_and_higher(
    clients: np.ndarray, turns: np.ndarray, ranks: np.ndarray, is_counted: np.ndarray
) -> np.ndarray:
    """For each row, counts the marked ones of its client with an earlier turn and a higher rank.

    A higher rank has a 1 at the first bit at which two ranks differ, so each bit takes one pass.
    """
    order = np.lexsort((ranks, turns))  # Within one turn, no row comes after a higher one.
    clients, ranks, is_counted = clients[order], ranks[order], is_counted[order]
    counts, bits = np.zeros(len(order), np.int64), int(ranks.max(initial=0)).bit_length()
    for bit in range(bits):
        has_bit = (ranks >> bit & 1).astype(bool)
        alike = clients << bits | ranks >> bit + 1
        so_far = pd.Series(has_bit & is_counted, dtype=np.int64).groupby(alike, sort=False).cumsum()
        counts[order] += so_far.to_numpy() * ~has_bit
    return counts


class Cox(Likelihood):
    """Cox's partial likelihood with Efron's ties. Each client has a baseline hazard of its own.

    The d events of one time leave the risk set gradually: the l-th of them is compared with the
    rows at risk less l / d of each of the d.
    """

    def blocks(self, y: np.ndarray, terms: int) -> Iterator[np.ndarray]:
        order = np.lexsort((y[:, TIME], y[:, CLIENT]))
        clients = np.split(order, 1 + np.flatnonzero(np.diff(y[order, CLIENT])))
        return (rows for rows in clients if y[rows, EVENT].any())

    def derivatives(
        self, x: np.ndarray, y: np.ndarray, weights: np.ndarray, coefficients: np.ndarray
    ) -> Derivatives:
        """Takes one client's rows in order of time."""
        _, starts, at = np.unique(y[:, TIME], return_index=True, return_inverse=True)
        is_event, x = y[:, EVENT] == 1, x - x.mean(axis=0)
        predictors = x @ coefficients
        predictors -= predictors.max()
        risks, event_at = weights * np.exp(predictors), at[is_event]
        ties = np.bincount(event_at)[event_at]
        gone = (np.arange(len(event_at)) - event_at.searchsorted(event_at)) / ties

        def by_time(of_events: np.ndarray) -> np.ndarray:
            sums = np.zeros((len(starts), *of_events.shape[1:]))
            sums[np.unique(event_at)] = np.add.reduceat(of_events, np.flatnonzero(gone == 0))
            return sums

        def over_risk_sets(values: np.ndarray) -> np.ndarray:
            """Returns for each event the sum of the values of the rows that it is compared with."""
            at_risk = np.cumsum(values[::-1], axis=0)[::-1][starts[event_at]]
            return at_risk - gone[:, None] * by_time(values[is_event])[event_at]

        def while_at_risk(values: np.ndarray) -> np.ndarray:
            """Returns for each row the sum of the values of the events that it is compared with."""
            own_time = by_time(gone[:, None] * values)[at] * is_event[:, None]
            return np.cumsum(by_time(values), axis=0)[at] - own_time

        mean_weights = by_time(weights[is_event])[event_at] / ties
        totals = over_risk_sets(risks[:, None])
        means, jumps = over_risk_sets(risks[:, None] * x) / totals, mean_weights[:, None] / totals
        expected, observed = risks * while_at_risk(jumps)[:, 0], weights * is_event

        def scores() -> np.ndarray:
            found = (expected - observed)[:, None] * x - risks[:, None] * while_at_risk(
                jumps * means
            )
            found[is_event] += observed[is_event, None] * by_time(means / ties[:, None])[event_at]
            return found

        return Derivatives(
            mean_weights @ np.log(totals[:, 0]) - observed @ predictors,
            (expected - observed) @ x,
            (x.T * expected) @ x - (means.T * mean_weights) @ means,
            scores,
        )
