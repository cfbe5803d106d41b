"""Asks each real site how many rows it has in each part, and what is doubtful about them."""

from __future__ import annotations

import dataclasses
from typing import Annotated

from fedtrain.answers import Figures, Form, Stays
from fedtrain.data import defaults
from fedtrain.data.frequencies import Frequency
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
      mean_weights: the mean weight of the training rows, by which the site's updates count.
      frequency: for a forecast, how often the rows come. Otherwise its step is 0.
      warnings: the code and the column of each.
    """

    rows: Annotated[dict[str, int | None], Figures(over="subjects", is_exact=True)]
    subjects: Annotated[dict[str, int], Stays()]
    mean_weights: Annotated[dict[str, float | None], Figures(over="subjects")]
    has_test_set: Annotated[bool, Form()] = False
    has_weights: Annotated[bool, Form()] = False
    frequency: Annotated[Frequency, Form()] = Frequency()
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
        return OwnSizes({}, {}, {})

    def answer(self, client: Client) -> OwnSizes:
        rows, config = client.rows, client.config
        sizes: dict[str, int | None] = {part: len(rows.part(part)[1]) for part in PARTS}
        warnings = [("identifier", name) for name in data_warnings.identifiers(rows.examples)]
        repeating = rows.parts_that_repeat_training(part for part in PARTS[1:] if sizes[part])
        weights = rows.examples.copies(rows.split.train)
        wanted = {
            "validation": config.validation_fraction > 0,
            "test": bool(defaults.test_share(config)),
        }
        if client.is_held_out or config.split == "clients":
            wanted, repeating = dict.fromkeys(wanted, False), []
            sizes["train"] = 0 if client.is_held_out else sizes["train"]
        for part, verb in zip(PARTS[1:], ("validated", "tested"), strict=True):
            if not sizes[part]:
                warnings += [(f"too_few_{part}_rows", "")] * wanted[part]
            elif part in repeating:
                warnings.append((f"{verb}_on_training_rows", ""))
        return OwnSizes(
            sizes,
            {part: client.count_subjects(part=part) for part in PARTS},
            {} if weights is None else {"train": float(weights.mean())},
            rows.test_examples is not rows.examples,
            rows.examples.weights is not None,
            rows.frequency or Frequency(),
            tuple(warnings),
        )
