"""What an exact fit asks of a client. Importing this does not load TensorFlow."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Annotated, Literal

import numpy as np

from fedtrain.answers import Counts, Stays, Sums
from fedtrain.backends.newton.design import Design
from fedtrain.conclusion import export_notes
from fedtrain.data.rows import Part
from fedtrain.federation.base import Done, Instruction, Party, Question
from fedtrain.federation.client import Client
from fedtrain.federation.life_tables import Intervals
from fedtrain.federation.trained_weights import TrainedWeights
from fedtrain.system import seeds

ROWS_PER_TERM = 3  # A Hessian of fewer rows would give them away.
OWN_INTERCEPTS = ("intercept",)
_HELD_OUT_SHARE = 10

# --ridge=auto fits on nine tenths of the training rows, and checks on the other tenth.
Share = Literal["all", "fitted", "held_out"]


@dataclasses.dataclass(frozen=True)
class AtCoefficients:
    """What the questions about a fit share.

    Attributes:
      is_masked: without masks, a site whose tenth has too few subjects holds none out.
    """

    design: Design
    coefficients: np.ndarray
    share: Share = dataclasses.field(default="all", kw_only=True)
    is_masked: bool = dataclasses.field(default=False, kw_only=True)
    kind = "report"

    @property
    def counts_key(self) -> str:
        return f"{type(self).__name__} of {self.share}"

    def places(self, client: Client) -> np.ndarray:
        """Returns the places of the rows that count, among the client's training rows."""
        if self.share == "all":
            return np.arange(len(client.rows.split.train))
        names, subjects = np.unique(client.subjects(), return_inverse=True)
        count = len(names) // _HELD_OUT_SHARE
        order = seeds.generator(client.config.data_seed, seeds.RIDGE).permutation(len(names))
        is_held_out = order[subjects] < count * (self.is_masked or count >= client.min_count)
        return np.flatnonzero(is_held_out == (self.share == "held_out"))

    def blocks(
        self, client: Client
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]]:
        """Yields the places, the design matrix, the labels and the weights of a block at a time."""
        (examples, rows), task = client.rows.part("train"), client.schema.task
        places, clients = self.places(client), client_numbers(client, self.design)
        y = task.exact_labels(examples.labels)[rows[places]]
        matrix = self.design.matrix(client.schema, examples, rows, clients)
        for block in task.likelihood().blocks(y, len(self.coefficients)):
            own = places[block]
            weights = np.ones(len(own)) if examples.weights is None else examples.weights[rows[own]]
            yield own, matrix(own), y[block], weights


def client_numbers(client: Client, design: Design, part: Part = "train") -> np.ndarray:
    """Returns the number of each row's client among those with an intercept, or -1."""
    if not design.clients:
        return np.zeros(0, int)
    named = client.named_clients(part)
    if not len(named.categories):  # A real site is one client.
        return np.full(len(named), getattr(client, "number", -1))
    return named.set_categories(design.clients).codes


def _upper_half(matrix: np.ndarray) -> np.ndarray:
    return matrix[np.triu_indices(len(matrix))]


def symmetric(upper_half: np.ndarray, size: int) -> np.ndarray:
    matrix = np.zeros((size, size))
    matrix[np.triu_indices(size)] = upper_half
    return matrix + np.triu(matrix, 1).T


@dataclasses.dataclass(frozen=True)
class NewtonSums:
    """A client's part of a Newton step.

    Attributes:
      fewest_rows: the rows that a Hessian of so many terms needs.
      weight: that of the rows that have a part in the loss.
      terms: the weighted sum of each term over those.
      hessian: its upper half.
    """

    subjects: Annotated[np.ndarray, Counts()]
    rows: Annotated[np.ndarray, Counts(at_least="fewest_rows")]
    fewest_rows: Annotated[int, Stays()]
    weight: Annotated[float, Sums(over="subjects")]
    terms: Annotated[np.ndarray, Sums(over="subjects")]
    loss: Annotated[float, Sums(over="subjects")]
    gradient: Annotated[np.ndarray, Sums(over="subjects")]
    hessian: Annotated[np.ndarray, Sums(over="subjects")]


@dataclasses.dataclass(frozen=True)
class Differentiate(AtCoefficients, Question[NewtonSums]):
    purpose = "to add up its gradient and Hessian"

    def empty(self, party: Party) -> NewtonSums:
        size, none = len(self.coefficients), np.array(0)
        half, needed = np.zeros(size * (size + 1) // 2), ROWS_PER_TERM * size
        return NewtonSums(none, none, needed, 0.0, np.zeros(size), 0.0, np.zeros(size), half)

    def answer(self, client: Client) -> NewtonSums:
        size, likelihood = len(self.coefficients), client.schema.task.likelihood()
        weight, loss, (terms, gradient), hessian = (
            0.0,
            0.0,
            np.zeros((2, size)),
            np.zeros((size, size)),
        )
        with np.errstate(all="ignore"):  # A step that overshoots is taken back.
            for _, x, y, weights in self.blocks(client):
                found = likelihood.derivatives(x, y, weights, self.coefficients)
                weight, terms, loss = weight + weights.sum(), terms + weights @ x, loss + found.loss
                gradient, hessian = gradient + found.gradient, hessian + found.hessian
        places = self.places(client)
        return NewtonSums(
            np.array(client.count_subjects(places)), np.array(len(places)), ROWS_PER_TERM * size,
            float(weight), terms, float(loss), gradient, _upper_half(hessian),
        )  # fmt: skip


@dataclasses.dataclass(frozen=True)
class HeldOutSums:
    subjects: Annotated[np.ndarray, Counts()]
    loss: Annotated[float, Sums(over="subjects")]


@dataclasses.dataclass(frozen=True)
class HeldOutLoss(AtCoefficients, Question[HeldOutSums]):
    purpose = "to score a tenth of its rows"

    def empty(self, party: Party) -> HeldOutSums:
        return HeldOutSums(np.array(0), 0.0)

    def answer(self, client: Client) -> HeldOutSums:
        likelihood = client.schema.task.likelihood()
        losses = (
            likelihood.derivatives((x @ self.coefficients)[:, None], y, weights, np.ones(1)).loss
            for _, x, y, weights in self.blocks(client)
        )
        return HeldOutSums(np.array(client.count_subjects(self.places(client))), float(sum(losses)))


@dataclasses.dataclass(frozen=True)
class ScoreSums:
    """The upper half of the sum of each subject's gradient times itself: the sandwich's filling.

    Attributes:
      clustered: the subjects, if a --subject_column names them.
    """

    subjects: Annotated[np.ndarray, Counts()]
    clustered: Annotated[np.ndarray, Counts()]
    rows: Annotated[np.ndarray, Counts(at_least="fewest_rows")]
    fewest_rows: Annotated[int, Stays()]
    products: Annotated[np.ndarray, Sums(over="subjects")]


@dataclasses.dataclass(frozen=True)
class MultiplyScores(AtCoefficients, Question[ScoreSums]):
    purpose = "to add up what robust errors need"

    def empty(self, party: Party) -> ScoreSums:
        size, none = len(self.coefficients), np.array(0)
        return ScoreSums(none, none, none, ROWS_PER_TERM * size, np.zeros(size * (size + 1) // 2))

    def answer(self, client: Client) -> ScoreSums:
        size, likelihood = len(self.coefficients), client.schema.task.likelihood()
        names, subjects = np.unique(client.subjects(), return_inverse=True)
        products, by_subject = (
            np.zeros((size, size)),
            np.zeros((len(names) * client.has_subjects, size)),
        )
        for places, x, y, weights in self.blocks(client):
            scores = likelihood.derivatives(x, y, weights, self.coefficients).scores()
            if client.has_subjects:
                np.add.at(by_subject, subjects[places], scores)
            else:
                products += scores.T @ scores
        each, clustered, rows = (np.array(len(n)) for n in (names, by_subject, subjects))
        products = _upper_half(products + by_subject.T @ by_subject)
        return ScoreSums(each, clustered, rows, ROWS_PER_TERM * size, products)


@dataclasses.dataclass(frozen=True)
class RiskSums:
    """For each interval of time, the weight of its events and the hazard ratios at risk in it."""

    subjects: Annotated[np.ndarray, Counts()]
    events: Annotated[np.ndarray, Sums(over="subjects")]
    risks: Annotated[np.ndarray, Sums(over="subjects")]


@dataclasses.dataclass(frozen=True)
class AddUpRisks(AtCoefficients, Question[RiskSums]):
    """Asks for the sums of Breslow's baseline hazard.

    A row that ends within an interval counts half in it.

    Attributes:
      centre: the linear predictor whose hazard the baseline is.
    """

    centre: float
    lows: np.ndarray
    highs: np.ndarray
    purpose = "to add up its baseline hazard"

    def empty(self, party: Party) -> RiskSums:
        return RiskSums(np.zeros(len(self.lows), int), *np.zeros((2, len(self.lows))))

    def answer(self, client: Client) -> RiskSums:
        (examples, rows), (times, is_event) = client.rows.part("train"), client.times_and_events()
        matrix = self.design.matrix(client.schema, examples, rows, np.zeros(0))
        blocks = np.array_split(np.arange(len(rows)), 1 + len(rows) // 2**14)
        predictors = np.concatenate([matrix(block) @ self.coefficients for block in blocks])
        weights = np.ones(len(rows)) if examples.weights is None else examples.weights[rows]
        spans = Intervals(self.lows, self.highs)
        entering, leaving, _ = spans.sums(times, weights * np.exp(predictors - self.centre))
        subjects = spans.sums(times, client.first_rows("train").astype(int))[0]
        return RiskSums(subjects, spans.sums(times, weights * is_event)[2], entering - leaving / 2)


@dataclasses.dataclass(frozen=True)
class ExportFit(Instruction):
    """Hands the fit over, with what its task has learnt since. Each site makes its own export."""

    model: TrainedWeights
    thresholds: tuple[float, ...]
    times: tuple[float, ...]
    hazards: tuple[float, ...]
    purpose = "to take the final model"
    ends_study = True

    def answer(self, client: Client) -> Done:
        task = client.schema.task.with_baseline_hazard(self.times, self.hazards)
        task = task.with_thresholds(self.thresholds) if self.thresholds else task
        schema = dataclasses.replace(client.schema, task=task)
        servable = self.model.of(client).servable(client.config, schema)
        from fedtrain.models.checks import of_no_users_model
        from fedtrain.serving.export import write_export

        own = OWN_INTERCEPTS * bool(self.model.offsets and not client.is_held_out)
        notes = export_notes(
            client.config, of_no_users_model().reference_outputs, own, "this site's own"
        )
        write_export(client.folder / "export", servable, schema, notes)
        return Done()
