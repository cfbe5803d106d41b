"""Asks each real site how many rows it has in each part, and what is doubtful about them."""

from __future__ import annotations

import dataclasses
from typing import Annotated

import numpy as np
import pandas as pd

from fedtrain.answers import Figures, Form, Stays
from fedtrain.data.examples import Examples
from fedtrain.data.rows import PARTS
from fedtrain.data.tables import data_warnings
from fedtrain.federation.base import ClientWarning, Party, Question
from fedtrain.federation.client import Client

# A site sends only the code of a warning, and at most a column's name.
_WARNINGS = {
    "tested_on_training_rows": "Most test rows of {site} are among its training rows.",
    "validated_on_training_rows": "Most validation rows of {site} are among its training rows.",
    "identifier": "{column!r} looks like an identifier at {site}.",
    "too_few_test_rows": "The test goes without {site}, which has too few rows for it.",
    "too_few_validation_rows": "The validation goes without {site}, which has too few rows for it.",
}


@dataclasses.dataclass(frozen=True)
class OwnSizes:
    """How a site has split its rows.

    Attributes:
      step: for a forecast, the usual time from one row to the next.
      warnings: the code and the column of each.
    """

    rows: Annotated[dict[str, int | None], Figures(over="subjects", is_exact=True)]
    subjects: Annotated[dict[str, int], Stays()]
    has_test_set: Annotated[bool, Form()] = False
    has_weights: Annotated[bool, Form()] = False
    step: Annotated[float, Form()] = 0.0
    warnings: Annotated[tuple[tuple[str, str], ...], Form()] = ()

    def warnings_of(self, site: str) -> list[ClientWarning]:
        return [
            ClientWarning(site, code, column, _WARNINGS[code].format(site=site, column=column))
            for code, column in self.warnings
            if code in _WARNINGS
        ]


@dataclasses.dataclass(frozen=True)
class PartSizes(Question[OwnSizes]):
    purpose = "to split its rows"

    def empty(self, party: Party) -> OwnSizes:
        return OwnSizes({}, {})

    def answer(self, client: Client) -> OwnSizes:
        rows, config = client.rows, client.config
        sizes: dict[str, int | None] = {part: len(rows.part(part)[1]) for part in PARTS}
        warnings = [("identifier", name) for name in data_warnings.identifiers(rows.examples)]
        trained = _row_digests(*rows.part("train"))
        # Where few rows are distinct, held-out ones repeat them by chance.
        are_distinct = len(np.unique(trained)) > 0.9 * len(trained)
        wanted = {"validation": config.validation_fraction > 0, "test": config.test_fraction != 0}
        for part, verb in zip(PARTS[1:], ("validated", "tested"), strict=True):
            if not sizes[part]:
                warnings += [(f"too_few_{part}_rows", "")] * wanted[part]
            elif are_distinct and np.isin(_row_digests(*rows.part(part)), trained).mean() > 0.5:
                warnings.append((f"{verb}_on_training_rows", ""))
        return OwnSizes(
            sizes,
            {part: client.count_subjects(part=part) for part in PARTS},
            rows.test_examples is not rows.examples,
            rows.examples.weights is not None,
            rows.step,
            tuple(warnings),
        )


def _row_digests(examples: Examples, rows: np.ndarray) -> np.ndarray:
    if isinstance(examples.features, pd.DataFrame):
        return pd.util.hash_pandas_object(examples.features.take(rows), index=False).to_numpy()
    return np.array([hash(examples.features[row].tobytes()) for row in rows])
