"""The terms of a regression, and its design matrix in float64."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from fedtrain.config import Config
from fedtrain.data import limits
from fedtrain.data.examples import Examples
from fedtrain.data.schema import ARRAY_KEY, Column, Schema
from fedtrain.data.statistics import as_numbers
from fedtrain.data.tables import cells
from fedtrain.errors import UserError, listing, suggestion
from fedtrain.federation.groups import in_order

MISSING = "(missing)"


class Term(NamedTuple):
    """One column of the design matrix.

    Attributes:
      input: which of the model's inputs it is, if it is one.
      value: the level, or the value above which a step is 1.
      centre, scale: the term is (x - centre) / scale, for an x in the data's own units.
    """

    name: str
    kind: Literal["intercept", "client", "number", "step", "level", "missing"]
    column: str = ""
    input: int = -1
    value: str | float = ""
    centre: float = 0.0
    scale: float = 1.0


@dataclasses.dataclass(frozen=True)
class Design:
    """What decides the terms, beside the schema.

    Attributes:
      references: for each category and boolean, the level that has no term.
      clients: those that have intercepts of their own, in the order of their numbers.
      client_column: the name under which they are terms, and have a reference.
    """

    references: dict[str, str]
    clients: tuple[str, ...] = ()
    client_column: str = ""

    @classmethod
    def of(cls, config: Config, schema: Schema, clients: Sequence[str]) -> Design:
        """Refuses the columns and flags that an exact fit cannot honour."""
        _check_inputs(schema)
        levels = {c.name: in_order(c.vocabulary) for c in schema.columns if c.kind == "category"}
        levels |= {c.name: ("false", "true") for c in schema.columns if c.kind == "boolean"}
        name = config.client_column or "client"
        if config.client_effects:
            _check_client_effects(schema, clients, name)
            levels[name] = in_order(clients)
        references = {column: each[0] for column, each in levels.items()}
        references |= dict(_reference(item, levels) for item in config.reference)
        design = cls(references, tuple(clients), name) if config.client_effects else cls(references)
        limits.TERMS.check(len(design.terms(schema)), "The regression")
        return design

    def terms(self, schema: Schema) -> list[Term]:
        found = (
            [] if schema.task.likelihood().has_baseline_hazard else [Term("intercept", "intercept")]
        )
        found += [
            Term(f"{self.client_column}={client}", "client", value=client)
            for client in in_order(self.clients)
            if client != self.references[self.client_column]
        ]
        if not schema.is_table:
            sizes = {each.name: each.size for each in schema.inputs} or {ARRAY_KEY: schema.shape[0]}
            names = [f"{name}[{n}]" for name, size in sizes.items() for n in range(size)]
            return found + [Term(name, "number", input=n) for n, name in enumerate(names)]
        start = 0
        for column in schema.columns:
            found += self._terms_of(column, start)
            start += column.width
        return found

    def _terms_of(self, column: Column, start: int) -> Iterator[Term]:
        name, reference = column.name, self.references.get(column.name)
        if column.kind == "category":
            for level in (each for each in in_order(column.vocabulary) if each != reference):
                place = start + column.vocabulary.index(level)
                yield Term(f"{name}={level}", "level", name, place, level)
            yield from [Term(f"{name}={MISSING}", "missing", name)] * bool(column.missing)
            return
        shown, centre, scale = name, column.mean, column.scale
        if reference == "true":
            shown, centre, scale = f"{name}=false", 1 - centre, -scale
        elif reference:
            shown = f"{name}=true"
        yield Term(shown, "number", name, start, centre=centre, scale=scale)
        if column.has_indicator:
            yield Term(f"{name}={MISSING}", "missing", name, start + 1)
        for place, cut in enumerate(column.steps, start + 1 + column.has_indicator):
            yield Term(f"{name}>{cut:.14g}", "step", name, place, cut)

    def matrix(
        self, schema: Schema, examples: Examples, rows: np.ndarray, clients: np.ndarray
    ) -> Callable[[np.ndarray], np.ndarray]:
        """Returns a function that makes the matrix for a block of places among `rows`.

        So the whole matrix is never in memory. `clients` has the client's number for each row.
        """
        terms, columns = self.terms(schema), {column.name: column for column in schema.columns}
        values = {name: _values(examples.features[name], c) for name, c in columns.items()}

        def of_block(places: np.ndarray) -> np.ndarray:
            x, own = np.empty((len(terms), len(places))), rows[places]
            # Rows that follow each other need not be gathered.
            is_run = len(own) > 0 and bool((np.diff(own) == 1).all())
            at = slice(own[0], own[-1] + 1) if is_run else own
            taken = {name: each[at] for name, each in values.items()}
            for out, term in zip(x, terms, strict=True):
                if term.kind in ("intercept", "client"):
                    out[:] = not term.value or clients[places] == self.clients.index(
                        str(term.value)
                    )
                elif term.column:
                    _fill(out, term, columns[term.column], taken[term.column])
                else:
                    out[:] = examples.features[at, term.input]
                    out /= 255 if schema.dtype == "uint8" else 1
            return x.T

        return of_block


def _values(typed: pd.Series, column: Column) -> np.ndarray:
    """Returns a scalar's numbers, or each row's place in a category's vocabulary, or -1."""
    if column.is_scalar:
        return as_numbers(typed, column.kind)
    places = pd.Index(column.vocabulary).get_indexer(typed.cat.categories).astype(np.int16)
    return places[typed.cat.codes.to_numpy()]


def _fill(out: np.ndarray, term: Term, column: Column, values: np.ndarray) -> None:
    if not column.is_scalar:
        out[:] = values == (column.vocabulary.index(str(term.value)) if term.value else -1)
    elif term.kind == "missing":
        out[:] = np.isnan(values)
    elif term.kind == "step":
        out[:] = np.where(np.isnan(values), column.mean, values) > term.value
    else:
        np.subtract(values, column.mean, out=out)
        out *= 1 / column.scale
        out[np.isnan(out)] = 0


def _check_inputs(schema: Schema) -> None:
    if len(schema.shape) > 1:
        raise UserError(
            f"--backend=newton cannot fit images or other arrays of shape {schema.shape}; use "
            "another backend."
        )
    for each in (each for each in schema.inputs if len(each.shape) > 1 or each.dtype == "uint8"):
        raise UserError(f"--backend=newton cannot fit the input {each}; use another backend.")
    if constant := [c.name for c in schema.columns if c.is_constant]:
        raise UserError(
            f"Column {listing(constant)} is empty or constant in the training rows, or too few of "
            "them differ in it, so it can have no coefficient. Name it in --ignore_columns."
        )
    for column in (c for c in schema.columns if not c.is_scalar and c.kind != "category"):
        found = f"over {limits.VOCABULARY} categories" if column.kind == "hashed" else "free text"
        raise UserError(
            f"--backend=newton cannot fit column {column.name!r}, which holds {found}. Name it in "
            "--ignore_columns, recode it with a --query, or use another backend."
        )


def _check_client_effects(schema: Schema, clients: Sequence[str], name: str) -> None:
    if schema.task.likelihood().has_baseline_hazard:
        raise UserError(
            "--client_effects would be ignored: each client has its own baseline hazard. Remove it."
        )
    if len(clients) < 2:
        raise UserError("--client_effects needs clients; set --client_column or --partition=files.")
    if name in (column.name for column in schema.columns):
        raise UserError(
            f"--client_effects would name its terms as column {name!r} does; rename that."
        )


def _reference(item: str, levels: dict[str, tuple[str, ...]]) -> tuple[str, str]:
    """Splits one COLUMN:LEVEL of --reference. Either of the two may hold a colon."""
    name = max((name for name in levels if item.startswith(f"{name}:")), key=len, default=None)
    if name is None:
        given = item.partition(":")[0]
        raise UserError(
            f"--reference needs COLUMN:LEVEL, and {given!r} is none of the categories "
            f"({listing(levels) or 'there are none'}). Codes need --categorical_columns."
            + suggestion(given, levels)
        )
    level = item.removeprefix(f"{name}:").strip()
    if levels[name] == ("false", "true") and level.lower() in (*cells.TRUE, *cells.FALSE):
        level = str(level.lower() in cells.TRUE).lower()
    if level not in levels[name]:
        raise UserError(f"--reference names {level!r}, but {name!r} has {listing(levels[name])}.")
    return name, level
