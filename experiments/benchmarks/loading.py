"""Seconds and peak memory of whole commands on large inputs.

    python experiments/benchmarks/loading.py

It trains on and predicts a CSV and a Parquet file of 20 mixed columns at each of --megabytes,
predicts and evaluates 1,000 classes, exports 2,000 columns, and reads wide files and many small
ones. The memory of a command is what is not mapped from a file. Needs Linux, and five times the
largest size free on the disk.
"""

from __future__ import annotations

import argparse
import itertools
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv, parquet

import fedtrain
from fedtrain.serving import export

READERS = {
    "fedtrain": "readers.read(sys.argv[1], Config.from_options().select(readers.Reading))",
    "pandas": "pd.concat(map(pd.read_csv, Path(sys.argv[1]).iterdir()))",
}
READING = """
import contextlib, sys, time, pandas as pd
from pathlib import Path
from fedtrain import Config, UserError
from fedtrain.data import readers
started = time.process_time()
with contextlib.suppress(UserError):
    {call}
peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
print(f"{{time.process_time() - started:6.2f}} s of CPU, {{peak * 1024 / 1e9:5.2f}} GB")
"""


def mixed_rows(rng: np.random.Generator, rows: int) -> pd.DataFrame:
    table = pd.DataFrame({f"x{i}": rng.normal(size=rows).round(4) for i in range(8)})
    table.loc[::20, "x0"] = np.nan
    for i in range(3):
        table[f"n{i}"] = rng.integers(0, 1000, rows)
    for i, count in enumerate([3, 5, 10, 50, 200, 100_000]):
        table[f"c{i}"] = np.array([f"v{k}" for k in range(count)], object)[
            rng.integers(0, count, rows)
        ]
    days = np.datetime_as_string(np.datetime64("2020-01-01") + np.arange(1500)).astype(object)
    table["day"], table["flag"] = days[rng.integers(0, 1500, rows)], rng.random(rows) < 0.5
    table["y"] = table.x1 + (table.c0 == "v1") + rng.logistic(size=rows) > 0
    return table


def write_parquet(path: Path, megabytes: int) -> None:
    """Writes it unpacked, so that it has about as many rows as a CSV of its size."""
    rng = np.random.default_rng(0)
    parts = (pa.Table.from_pandas(mixed_rows(rng, 100_000)) for _ in itertools.count())
    unpacked = {"compression": "none", "use_dictionary": False}
    with parquet.ParquetWriter(path, next(parts).schema, **unpacked) as writer:
        while path.stat().st_size < megabytes * 1e6:
            writer.write(next(parts))


def write_csv(path: Path, megabytes: int) -> None:
    rng = np.random.default_rng(0)
    with path.open("wb") as file:
        while file.tell() < megabytes * 1e6:
            options = csv.WriteOptions(include_header=not file.tell(), quoting_style="none")
            csv.write_csv(pa.Table.from_pandas(mixed_rows(rng, 100_000)), file, options)


def measure(name: str, *flags: str) -> None:
    command, started, peak = [sys.executable, "-m", "fedtrain.main", *flags], time.monotonic(), 0
    before = sum(os.times()[2:4])
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max(peak, sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status))))
            time.sleep(0.02)
    if process.returncode:
        sys.exit(f"{name} failed.")
    seconds, of_cores = time.monotonic() - started, sum(os.times()[2:4]) - before
    figures = f"{seconds:6.1f} s, {of_cores:6.1f} s of CPU, {peak * 1024 / 1e9:5.2f} GB"
    print(f"{name:28} {figures}", flush=True)


def long_table(folder: Path, megabytes: int, kind: str) -> None:
    path = folder / f"table.{kind}"
    (write_csv if kind == "csv" else write_parquet)(path, megabytes)
    flags = f"--data={path}", f"--run_dir={folder}/{kind}-{megabytes}"
    training = "--backend=fedprox", "--engine=compiled", "--label=y", "--rounds=1"
    measure(f"train, {kind}, {megabytes:,} MB", *training, *flags)
    measure(f"predict, {kind}, {megabytes:,} MB", "predict", *flags, f"--output={folder}/out.csv")
    with (folder / "out.csv").open("rb") as file:
        print(f"{sum(1 for _ in file) - 1:,} rows", flush=True)
    path.unlink()


def reading(folder: Path) -> None:
    """Times the reading alone, beside pandas. Each has a process of its own, for its peak."""
    rng = np.random.default_rng(0)
    shapes = {f"{n:,} columns": [(20, n)] for n in (10_000, 20_000, 20_001)}
    for name, files in (shapes | {"1,000 files": [(10, 6)] * 1000}).items():
        (folder / name).mkdir()
        for number, shape in enumerate(files):
            table = pd.DataFrame(rng.normal(size=shape).round(3)).add_prefix("x")
            table.to_csv(folder / name / f"{number}.csv", index=False)
        for reader, call in READERS.items():
            command = [sys.executable, "-c", READING.format(call=call), folder / name]
            printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
            print(f"{f'{reader}, {name}':28} {printed}", end="", flush=True)


def many_classes(folder: Path) -> None:
    rng, y = np.random.default_rng(0), np.arange(50_000) % 1000
    x = rng.normal(size=(1000, 32))[y] + rng.normal(size=(len(y), 32))
    np.savez(folder / "classes.npz", x=x, y=y)
    flags = f"--data={folder}/classes.npz", f"--run_dir={folder}/classes"
    training = "--engine=compiled", "--task=classification"
    measure("train, 1,000 classes", *training, "--rounds=2", *flags)
    measure("predict, 1,000 classes", "predict", *flags, f"--output={folder}/predictions.csv")
    measure("evaluate, 1,000 classes", "evaluate", *flags)


def wide_table(folder: Path) -> None:
    def timed(*arguments: object) -> None:
        started = time.monotonic()
        write_export(*arguments)
        print(f"{'export, 2,000 columns':28} {time.monotonic() - started:6.1f} s", flush=True)

    rng, write_export, export.write_export = np.random.default_rng(0), export.write_export, timed
    table = pd.DataFrame(rng.normal(size=(500, 2000))).add_prefix("x")
    for name in table.columns[::10]:
        table[name] = rng.choice(["low", "middle", "high"], 500)
    table["y"], started = table.x1 > 0, time.monotonic()
    fedtrain.train(data=table, label="y", engine="compiled", rounds=2, run_dir=folder / "wide")
    print(f"{'the whole of that run':28} {time.monotonic() - started:6.1f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="*", default=[4000])
    parser.add_argument("--cases", default="csv,parquet,classes,wide,reading")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=".") as name:
        for megabytes, kind in itertools.product(args.megabytes, ("csv", "parquet")):
            if kind in args.cases:
                long_table(Path(name), megabytes, kind)
        if "reading" in args.cases:
            reading(Path(name))
        if "classes" in args.cases:
            many_classes(Path(name))
        if "wide" in args.cases:
            wide_table(Path(name))


if __name__ == "__main__":
    main()
