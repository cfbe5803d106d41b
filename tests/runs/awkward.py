"""Data that the first release read otherwise than this one does. It must never change.

format-1/stopped holds what that release wrote for `OPTIONS`, and format-1/awkward its export.
"""

from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
from PIL import Image

_ROUNDS = {"rounds": 4, "checkpoint_every": 2, "engine": "compiled", "clients_per_round": 2}
_TABLE = {"data": "parts/*.csv", "test_data": "parts/test.csv", "label": "y"}
OPTIONS = {
    "awkward table": {**_ROUNDS, **_TABLE, "model": "mlp", "hidden_units": 16},
    "awkward table under estimator": {
        **_TABLE, "backend": "estimator", "steps": 4, "checkpoint_every": 2, "shuffle": False,
        "batch_size": 0, "num_buckets": 3,
    },
    "awkward workbook": {**_ROUNDS, "data": "merged.xlsx", "label": "y"},
    "awkward pictures": {**_ROUNDS, "data": "pictures"},
}  # fmt: skip


def table(rows=40):
    n = np.arange(rows)
    return pd.DataFrame(
        {
            "share": [f"{i}%" for i in n],
            "letter": np.array(["n", "f"])[n // 2 % 2],
            "city": np.array(["Zürich", "Zu\u0308rich", "New\u00a0York"])[n % 3],
            "epoch": 1_700_000_000 + 7 * n,
            "length": np.array(["0:01:30", "2:00:00"])[n // 4 % 2],
            "until": [
                "9999-12-31" if i == 5 else f"2024-01-{1 + i % 28:02d} 06:00:00.5" for i in n
            ],
            "empty": "",
            "same": 5,
            "y": np.array(["u", "v"])[n % 2],
        }
    )


def later_table():
    return table(8).assign(empty=1, same=4)


def write():
    Path("parts").mkdir()
    table()[:30].to_csv("parts/a.csv", index=False)
    table()[30:].to_csv("parts/test.csv", index=False)

    book = openpyxl.Workbook()
    book.active.append(["site", "a", "y"])
    for row in range(2, 22):
        book.active.append([["north", "south"][row // 2 % 2], row / 8, "uv"[row % 2]])
    book.active.merge_cells("A2:A3")
    book.save("merged.xlsx")

    for number in range(12):
        folder = Path("pictures", "uv"[number % 2], ".copies" if number == 11 else "")
        folder.mkdir(parents=True, exist_ok=True)
        pixels = (np.arange(16).reshape(2, 2, 4) * (number + 3) % 256).astype(np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")
