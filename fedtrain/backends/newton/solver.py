"""Newton's method on the clients' summed loss, and the reasons why it may have no solution."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import linalg

from fedtrain.backends.newton import questions
from fedtrain.backends.newton.design import Design
from fedtrain.backends.newton.questions import Share
from fedtrain.errors import RunError, Unfittable, listing
from fedtrain.federation.base import Federation

# The fit has converged once the next step is worth less than this much log likelihood. That step is
# shorter than a ten-thousandth of a standard error.
_TOLERANCE = 1e-9
_ROUGHLY = 0.1  # That will do for the fits between which --ridge=auto chooses.
# Under separation the loss goes flat, so steps stay long by the first Hessian and gain nothing.
_LONG_STEP, _FLAT_STEPS = 1e-3, 3
_COLLINEAR, _MOST_HALVINGS = 1e-11, 40
_MOST_STEPS_FOR_A_PENALTY, _PENALTIES = 50, 10.0 ** np.arange(4, -2.1, -0.5)


class Point(NamedTuple):
    """The totals at some coefficients, without the penalty. `means` are those of the terms."""

    coefficients: np.ndarray
    loss: float
    gradient: np.ndarray
    hessian: np.ndarray
    means: np.ndarray
    weight: float


class Step(NamedTuple):
    point: Point
    has_converged: bool


@dataclasses.dataclass
class Solver:
    federation: Federation
    design: Design
    share: Share = "all"

    def __post_init__(self) -> None:
        self.terms = self.design.terms(self.federation.schema)
        self.is_penalised = np.array([t.kind not in ("intercept", "client") for t in self.terms])
        self._unit = self.federation.schema.mean_weight or 1.0

    def at(self, coefficients: np.ndarray) -> Point:
        question = questions.Differentiate(
            self.design, coefficients, share=self.share, is_masked=self.federation.is_masked
        )
        sums = self.federation.ask(question)
        hessian = questions.symmetric(sums.hessian, len(coefficients))
        means = sums.terms / (sums.weight or 1)
        return Point(coefficients, sums.loss, sums.gradient, hessian, means, sums.weight)

    def steps(self, point: Point, ridge: float, first_hessian: np.ndarray) -> Iterator[Step]:
        """Yields the point after each step, until one has converged.

        Raises:
          Unfittable: some coefficients grow without end.
        """
        penalty, flat_steps, step = ridge * self.is_penalised, 0, point.coefficients

        def objective(point: Point) -> float:
            return float(point.loss + penalty @ point.coefficients**2 / 2)

        while True:
            gradient = point.gradient + penalty * point.coefficients
            try:
                step = inverse(point.hessian + np.diag(penalty)) @ gradient
            except linalg.LinAlgError:
                raise self._separation(step, first_hessian) from None
            is_flat = step @ gradient < _TOLERANCE * self._unit
            is_close_enough = self.share != "all" and step @ gradient < _ROUGHLY * self._unit
            if is_close_enough or (
                is_flat and step @ first_hessian @ step < _LONG_STEP * self._unit
            ):
                yield Step(point._replace(coefficients=point.coefficients - step), True)
                return
            if (flat_steps := (flat_steps + 1) * is_flat) == _FLAT_STEPS:
                raise self._separation(step, first_hessian)
            allowed = objective(point) + 1e-12 * (abs(point.loss) + point.weight)
            tried = (self.at(point.coefficients - step / 2**n) for n in range(_MOST_HALVINGS))
            better = next((each for each in tried if objective(each) <= allowed), None)
            if better is None:
                raise RunError("The fit does not converge: no step lowers its loss. Try a --ridge.")
            point = better
            yield Step(point, False)

    def refuse_collinear_terms(self, hessian: np.ndarray, ridge: float) -> None:
        hessian = hessian + np.diag(ridge * self.is_penalised)
        is_involved = (diagonal := hessian.diagonal()) <= _COLLINEAR**1.2 * diagonal.max()
        if not is_involved.any():
            values, vectors = np.linalg.eigh(hessian / np.sqrt(np.outer(diagonal, diagonal)))
            is_involved = np.linalg.norm(vectors[:, values < _COLLINEAR], axis=1) > 1e-3
        if is_involved.any():
            raise Unfittable(
                f"The fit is not unique, because of collinearity in {self._named(is_involved)}: a "
                "term follows from the others, or never differs between the rows that are "
                "compared. Leave a column out with --ignore_columns, or set --ridge."
            )

    def _separation(self, step: np.ndarray, first_hessian: np.ndarray) -> Unfittable:
        lengths = np.abs(step) * np.sqrt(first_hessian.diagonal())
        is_named = np.array([term.kind != "intercept" for term in self.terms])
        is_growing = is_named & (lengths >= 0.01 * lengths[is_named].max())
        return Unfittable(
            f"The fit has no finite solution, because of separation in {self._named(is_growing)}: "
            "for some rows the outcome follows from these terms for certain. Merge levels with a "
            "--query, leave a column out with --ignore_columns, or set --ridge."
        )

    def _named(self, is_marked: np.ndarray) -> str:
        marked = (term for term, is_so in zip(self.terms, is_marked) if is_so)
        return listing(term.name for term in marked if term.kind != "intercept")


def inverse(hessian: np.ndarray) -> np.ndarray:
    """Inverts a positive definite matrix. Scaling it first keeps terms of all sizes accurate."""
    if not (hessian.diagonal() > 0).all():
        raise linalg.LinAlgError("a term has no information")
    scales = np.outer(*[hessian.diagonal() ** -0.5] * 2)
    return scales * linalg.cho_solve(linalg.cho_factor(hessian * scales), np.eye(len(hessian)))


def best_ridge(federation: Federation, design: Design) -> float:
    """Returns the penalty with the lowest loss on a tenth of the rows, when fitted on the others.

    It goes from strong penalties to weak ones, and stops once two in a row have been worse.
    """
    solver, unit = Solver(federation, design, "fitted"), federation.schema.mean_weight or 1.0

    def held_out(coefficients: np.ndarray) -> questions.HeldOutSums:
        is_masked = federation.is_masked
        return federation.ask(
            questions.HeldOutLoss(design, coefficients, share="held_out", is_masked=is_masked)
        )

    # All rows less nine tenths would give the other tenth away, so its size is checked first.
    if not held_out(zeros := np.zeros(len(solver.terms))).loss:
        raise Unfittable("A tenth of the rows is too little for --ridge=auto; give a number.")
    first = point = solver.at(zeros)
    solver.refuse_collinear_terms(first.hessian, unit * _PENALTIES[-1])
    losses: list[float] = []
    for ridge in unit * _PENALTIES:
        for count, step in enumerate(solver.steps(point, ridge, first.hessian)):
            if count > _MOST_STEPS_FOR_A_PENALTY:
                raise RunError(
                    f"The fit with --ridge={ridge:g} does not converge; set a higher one."
                )
            point = point if step.has_converged else step.point
        losses.append(held_out(step.point.coefficients).loss)
        if len(losses) - np.argmin(losses) > 2:
            break
    return float(f"{unit * _PENALTIES[np.argmin(losses)]:.3g}")
