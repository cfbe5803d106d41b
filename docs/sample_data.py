"""Writes the files that the manual's examples use into samples/, mostly from scikit-learn."""

import json
import struct
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from sklearn.datasets import load_digits, load_wine


def place(name: str) -> Path:
    path = Path("samples", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


wine = load_wine(as_frame=True).frame.iloc[:, [0, 6, 9, 12, 13]].sample(frac=1, random_state=0)
wine.columns = ["alcohol", "flavanoids", "colour", "proline", "grape"]
wine["grape"] = wine.grape.map(dict(enumerate("ABC")))
wine["cellar"] = np.resize(["north", "south", "east"], len(wine))
wine.to_csv(place("wine.csv"), index=False)
wine.to_csv(place("wine.tsv.gz"), index=False, sep="\t")
wine.to_csv(place("wine.data"), index=False, header=False)
wine.to_parquet(place("wine.parquet"), index=False)
wine.to_excel(place("wine.xlsx"), index=False)
wine.to_stata(place("wine.dta"), write_index=False)
wine.to_json(place("wine.jsonl"), orient="records", lines=True)
np.save(
    place("wine.npy"), wine.to_records(index=False, column_dtypes={"grape": "U1", "cellar": "U5"})
)
for name, rows in wine.groupby("cellar"):
    rows.drop(columns="cellar").to_csv(place(f"cellars/{name}.csv"), index=False)
notes = np.where(wine.colour > 5, "a deep, dark wine", "a pale and light wine")
wine.assign(note=notes).to_csv(place("notes.csv"), index=False)
tags = wine.assign(strong=wine.alcohol > 13, dark=wine.colour > 5)
tags.drop(columns=["alcohol", "colour"]).to_csv(place("tags.csv"), index=False)

hours, inflow = (
    pd.date_range("2024-01-01", periods=200, freq="h"),
    np.random.default_rng(0).random(400),
)
tanks = pd.DataFrame({"tank": np.repeat(["upper", "lower"], 200), "time": np.tile(hours, 2)})
level = pd.Series(inflow).ewm(alpha=0.2).mean().shift(fill_value=0.5)
tanks.assign(inflow=inflow.round(3), level=level.round(3)).to_csv(place("tanks.csv"), index=False)

digits = load_digits()
x, y = (digits.images[:300] * 15).astype(np.uint8), digits.target[:300].astype(np.uint8)
writer = np.arange(len(y)) % 7
np.savez(place("digits.npz"), x=x, y=y, client=writer)
files = [f"pictures/{label}/{index}.png" for index, label in enumerate(y)]
for file, picture in zip(files, x):
    Image.fromarray(picture).save(place(file))
pd.DataFrame({"file": files, "digit": y, "writer": writer}).to_csv(place("list.csv"), index=False)
masks = [f"masks/{index}.png" for index in range(len(x))]
for file, picture in zip(masks, x):
    Image.fromarray(picture > 120).save(place(file))
pd.DataFrame({"file": files, "mask": masks}).to_csv(place("strokes.csv"), index=False)
for name, values in (("images-idx3", x), ("labels-idx1", y)):
    header = struct.pack(f">HBB{values.ndim}I", 0, 8, values.ndim, *values.shape)
    place(f"idx/train-{name}-ubyte").write_bytes(header + values.tobytes())
users = {
    f"w{k}": {"x": (x[writer == k] / 255).reshape(-1, 64).tolist(), "y": y[writer == k].tolist()}
    for k in range(7)
}
place("leaf/train/all.json").write_text(json.dumps({"users": list(users), "user_data": users}))

rng = np.random.default_rng(0)
trial = pd.DataFrame({"clinic": rng.choice(["north", "south", "east"], 300)})
trial["age"], trial["marker"] = rng.integers(35, 85, 300), rng.lognormal(1, 0.6, 300).round(1)
trial["arm"], trial["years"] = rng.choice(["drug", "placebo"], 300), rng.integers(1, 5, 300)
risk = (trial.age - 60) / 25 + trial.marker / 5 - 0.7 * (trial.arm == "drug")
lived = rng.exponential(40 * np.exp(-risk))
trial["months"], trial["died"] = (
    np.ceil(np.minimum(lived, 12 * trial.years)),
    lived < 12 * trial.years,
)
trial["relapse"] = rng.logistic(size=300) < risk - 0.5
trial["falls"] = rng.poisson(trial.years * np.exp(risk - 1))
trial.to_csv(place("trial.csv"), index=False)
trial[["clinic", "age", "marker", "arm", "relapse"]].sample(
    6000, replace=True, random_state=0
).to_csv(place("registry.csv"), index=False)
