"""What Newton's method needs of a task: the derivatives of a linear model's summed loss."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

_VALUES_PER_BLOCK = 2**18


class Derivatives(NamedTuple):
    """The weighted sum of some rows' negative log likelihoods, and its first two derivatives.

    Attributes:
      scores: gives each row's part of the gradient, from which robust errors follow.
    """

    loss: float
    gradient: np.ndarray
    hessian: np.ndarray
    scores: Callable[[], np.ndarray]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Likelihood(abc.ABC):
    """A regression model. The linear predictor of a row x is x @ coefficients.

    Attributes:
      model: its name, such as "logistic regression".
      ratio: what the exponential of a coefficient is called, if it means anything.
      output: which of the task's outputs is the linear predictor. The others are 0.
      offset, scale: they take the linear predictor to the label's own units.
      estimates_variance: whether the errors' variance comes from the residuals.
      has_baseline_hazard: whether that takes the place of the intercept.
    """

    model: str
    ratio: str = ""
    output: int = 0
    offset: float = 0.0
    scale: float = 1.0
    estimates_variance: bool = False
    has_baseline_hazard: bool = False

    def blocks(self, y: np.ndarray, terms: int) -> Iterator[np.ndarray]:
        """Divides the rows into blocks whose derivatives add up."""
        size = max(1024, _VALUES_PER_BLOCK // terms)
        return (np.arange(start, min(start + size, len(y))) for start in range(0, len(y), size))

    @abc.abstractmethod
    def derivatives(
        self, x: np.ndarray, y: np.ndarray, weights: np.ndarray, coefficients: np.ndarray
    ) -> Derivatives:
        """Takes one block of rows, whose labels `y` are those of `Task.exact_labels`."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class GeneralisedLinear(Likelihood):
    """A model in which each row has a loss of its own.

    Attributes:
      of_rows: takes the labels and the linear predictors, and gives each row's loss with its first
        and second derivative by the predictor.
    """

    of_rows: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray]]

    def derivatives(
        self, x: np.ndarray, y: np.ndarray, weights: np.ndarray, coefficients: np.ndarray
    ) -> Derivatives:
        losses, first, second = (weights * each for each in self.of_rows(y, x @ coefficients))
        scaled = x * np.sqrt(second)[:, None]
        return Derivatives(losses.sum(), first @ x, scaled.T @ scaled, lambda: first[:, None] * x)
