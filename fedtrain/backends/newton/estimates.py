"""Turns the fitted coefficients into estimates with their errors, and into a model's weights."""

from __future__ import annotations

import dataclasses

import numpy as np
import pandas as pd
from scipy import special

from fedtrain.backends.newton import questions
from fedtrain.backends.newton.design import Design, Term
from fedtrain.backends.newton.solver import Point, inverse
from fedtrain.data.schema import Schema
from fedtrain.errors import Unfittable
from fedtrain.federation import histograms, life_tables
from fedtrain.federation.base import Federation
from fedtrain.federation.groups import Groups
from fedtrain.federation.trained_weights import TrainedWeights
from fedtrain.runs.archives import Groups as Arrays

ERRORS = ("none", "model-based", "robust", "clustered by subject")
_MOST_EVENT_TIMES = 2000


@dataclasses.dataclass(frozen=True)
class Fit:
    """A fit that has converged. Its arrays are on the scale of the encoded inputs.

    Attributes:
      means: those of the terms over the training rows.
      errors: the kind of its `covariance`, as a place in `ERRORS`.
      degrees_of_freedom: those of Student's distribution, or infinity for the normal one.
      times, hazards: the baseline hazard of a Cox model.
    """

    coefficients: np.ndarray
    ridge: np.ndarray
    means: np.ndarray
    covariance: np.ndarray
    errors: np.ndarray
    degrees_of_freedom: np.ndarray
    times: np.ndarray
    hazards: np.ndarray

    def as_groups(self) -> Arrays:
        return {name: [np.asarray(value)] for name, value in vars(self).items()}

    @classmethod
    def from_groups(cls, groups: Arrays) -> Fit:
        return cls(*(groups[field.name][0] for field in dataclasses.fields(cls)))


def completed(federation: Federation, design: Design, point: Point, ridge: float) -> Fit:
    """Asks for what the errors and the baseline hazard still need."""
    errors, covariance, freedom = 0, np.full_like(point.hessian, np.nan), np.inf
    if not ridge:
        errors, covariance, freedom = _covariance(federation, design, point)
    times, hazards = np.zeros((2, 0))
    if federation.schema.task.likelihood().has_baseline_hazard:
        times, hazards = _baseline_hazard(federation, design, point)
    arrays = (point.coefficients, ridge, point.means, covariance, errors, freedom, times, hazards)
    return Fit(*map(np.asarray, arrays))


def _covariance(
    federation: Federation, design: Design, point: Point
) -> tuple[int, np.ndarray, float]:
    likelihood, size = federation.schema.task.likelihood(), len(point.coefficients)
    bread, rows = inverse(point.hessian), federation.study.rows["train"]
    if rows <= size:
        raise Unfittable(
            f"{rows} rows are too few for {size} terms; leave some out, or set --ridge."
        )
    # Only a site itself knows whether it has a --subject_column.
    if federation.schema.mean_weight or federation.config.subject_column or not federation.has_rows:
        sums = federation.ask(questions.MultiplyScores(design, point.coefficients))
        sandwich, clusters = bread @ questions.symmetric(sums.products, size) @ bread, sums.subjects
        if sums.clustered and clusters < 2:
            raise Unfittable("Errors that are clustered by subject need two subjects or more.")
        if sums.clustered:  # statsmodels corrects for few clusters in this way, and lifelines not.
            correction = clusters / (clusters - 1) * (rows - 1) / (rows - size)
            return 3, sandwich * (1 if likelihood.has_baseline_hazard else correction), np.inf
        if federation.schema.mean_weight:
            return 2, sandwich, np.inf
    if likelihood.estimates_variance:
        return 1, bread * 2 * point.loss / (rows - size), rows - size
    return 1, bread, np.inf


def _baseline_hazard(
    federation: Federation, design: Design, point: Point
) -> tuple[np.ndarray, np.ndarray]:
    """Returns Breslow's estimate over all clients, for a row with the mean linear predictor."""
    task, centre = federation.schema.task, float(point.means @ point.coefficients)
    spans = life_tables.event_intervals(federation, task.typical_time, Groups(), _MOST_EVENT_TIMES)
    sums = federation.ask(questions.AddUpRisks(design, point.coefficients, centre, *spans))
    last = federation.pooled.times_and_events()[0].max() if federation.has_rows else 0.0
    times = np.unique([histograms.just_below(0.0), 0.0, *spans.lows, *spans.highs, last])
    hazards = np.zeros(len(times) - 1)
    # An interval that holds 0 has been divided there, and its hazard goes to the later piece.
    hazards[times.searchsorted(spans.highs) - 1] = sums.events / np.where(sums.risks, sums.risks, 1)
    return times, hazards


def table(fit: Fit, terms: list[Term], schema: Schema) -> pd.DataFrame:
    """Returns coefficients.csv, in the columns' own units and on the linear predictor's scale."""
    likelihood = schema.task.likelihood()
    is_intercept = np.array([term.kind == "intercept" for term in terms])
    scales = np.array(
        [term.scale * (255 if schema.dtype == "uint8" and term.input >= 0 else 1) for term in terms]
    )
    to_own = np.diag(1 / scales)
    to_own[is_intercept] -= [term.centre / term.scale for term in terms]
    to_own *= likelihood.scale
    estimates = to_own @ fit.coefficients + likelihood.offset * is_intercept
    errors = np.sqrt(((to_own @ fit.covariance) * to_own).sum(axis=1).clip(0))
    freedom = min(float(fit.degrees_of_freedom), 1e10)
    with np.errstate(all="ignore"):  # A perfect fit has errors of 0.
        p_values = 2 * special.stdtr(freedom, -np.abs(estimates / errors))
    reach = special.stdtrit(freedom, 0.975) * errors
    return pd.DataFrame(
        {
            "term": [term.name for term in terms],
            "estimate": estimates,
            "std_error": errors,
            "p_value": p_values,
            "low": estimates - reach,
            "high": estimates + reach,
        }
    )


def curves(estimates: pd.DataFrame, terms: list[Term], schema: Schema) -> dict[str, np.ndarray]:
    """Returns, for each column with steps, some values and their effects relative to the mean's."""
    found = {}
    for column in (column for column in schema.columns if column.steps):
        slope, *heights = estimates.estimate[
            [t.column == column.name and t.kind in ("number", "step") for t in terms]
        ]
        cuts = np.array(column.steps)
        margin = np.ptp(cuts) / len(cuts) or column.scale
        x = np.concatenate([[cuts[0] - margin], np.repeat(cuts, 2), [cuts[-1] + margin]])
        levels = np.append(0, np.cumsum(heights))
        at_the_mean = slope * column.mean + levels[cuts.searchsorted(column.mean)]
        found[column.name] = np.array([x, slope * x + np.repeat(levels, 2) - at_the_mean])
    return found


def as_weights(fit: Fit, design: Design, schema: Schema, step: int) -> TrainedWeights:
    """Returns the fit as the built-in linear model, which has an input for every level.

    All of a category's inputs are 0 for a value that is missing or was never seen. That gets the
    category's term for missing values, or else its average effect, as an unknown client does.
    """
    task, terms = schema.task, design.terms(schema)
    likelihood, values = task.likelihood(), pd.Series(fit.coefficients)
    kinds, names = (np.array([getattr(t, field) for t in terms]) for field in ("kind", "column"))
    inputs, averages = np.array([term.input for term in terms]), values * fit.means
    kernel, start = np.zeros(schema.input_shape), 0
    kernel[inputs[inputs >= 0]] = values[inputs >= 0]
    of_clients = averages[kinds == "client"].sum()
    bias = values[kinds == "intercept"].sum() + of_clients
    bias -= averages.sum() * likelihood.has_baseline_hazard
    for column in schema.columns:
        if column.kind == "category":
            own = names == column.name
            unknown = (
                values[own & (kinds == "missing")] if column.missing else averages[own]
            ).sum()
            kernel[start : start + column.width] -= unknown
            bias += unknown
        start += column.width
    output = np.eye(task.num_outputs)[likelihood.output]
    own_intercepts = {t.value: value for t, value in zip(terms, values) if t.kind == "client"}
    offsets = ((own_intercepts.get(name, 0) - of_clients) * output for name in design.clients)
    weights = (np.outer(kernel, output), bias * output)
    return TrainedWeights(step, *(tuple(map(np.float32, each)) for each in (weights, offsets)))  # type: ignore[arg-type]
