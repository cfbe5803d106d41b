"""The settings that say how files are read and their columns are typed."""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass(frozen=True)
class SyntheticSettings:
    """How the built-in synthetic set is drawn."""

    seed: int
    data_seed: int | None
    partition: str | None
    num_clients: int | None
    synthetic_alpha: float
    synthetic_beta: float
    synthetic_iid: bool


@dataclasses.dataclass(frozen=True)
class Reading:
    """Each field is the option of that name."""

    label: str | None
    task: str
    label_map: tuple[str, ...]
    client_column: str | None
    ignore_columns: tuple[str, ...]
    column_names: tuple[str, ...]
    categorical_columns: tuple[str, ...]
    text_columns: tuple[str, ...]
    text_encoder: str | None
    encoding: str
    decimal: str
    date_order: str
    sheet: str | None
    input_shape: tuple[int, ...]
    synthetic: SyntheticSettings
