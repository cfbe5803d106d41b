"""Options of the exact regressions."""

from __future__ import annotations

import dataclasses

from fedtrain.config.options import boolean, names, number, option, text
from fedtrain.config.scopes import NEWTON


def penalty(value: object) -> float | str:
    try:
        if value == "auto" or (strength := number(value)) >= 0:
            return "auto" if value == "auto" else strength
    except ValueError:
        pass
    raise ValueError("auto, or a number that is 0 or more")


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class NewtonSettings:
    """Exact regression"""

    missing: str = option(
        "omit", text,
        "Leave out the rows that lack a feature, or keep them and give each such feature a term "
        "for its being missing.",
        choices=("omit", "indicator"), scopes=(NEWTON,),
    )  # fmt: skip
    reference: tuple[str, ...] = option(
        (), names,
        "The level with which a category's others are compared, as COLUMN:LEVEL,COLUMN:LEVEL. "
        "Default: the first in sorted order.",
        scopes=(NEWTON,),
    )  # fmt: skip
    client_effects: bool = option(
        False, boolean, "Give each client an intercept of its own.", scopes=(NEWTON,)
    )
    ridge: float | str = option(
        0.0, penalty,
        "Adds half this multiple of the squared coefficients of the encoded inputs to the summed "
        "loss. auto chooses it on a tenth of the rows, and then fits all.",
        scopes=(NEWTON,),
    )  # fmt: skip
