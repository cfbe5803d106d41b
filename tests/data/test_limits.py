"""Input that is too large or holds code gets a message, in little memory."""

import gzip
import io
import os
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image

import fedtrain
from fedtrain.data import limits
from tests.helpers import ROOT
from tests.runs.test_directory import Bomb


def npy_header(shape):
    header = io.BytesIO()
    form = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, form)
    return header.getvalue()


def write_oversized():
    """Returns each file's name with the words that its refusal must hold."""
    Path("wide.csv").write_text("\n".join([",".join(f"c{i}" for i in range(20_001))] * 2))
    Path("spaced.txt").write_text("\n".join([" ".join(["y", *"1" * 20_000])] * 2))
    Path("classes.csv").write_text("x,y\n" + "".join(f"1,c{i // 5}\n" for i in range(20_000)))
    Path("line.csv.gz").write_bytes(gzip.compress(b"x" * 10**7) * 10)
    Path("deep.jsonl").write_text('{"a":' * 40 + "1" + "}" * 40)
    Path("deeper.json").write_text("[" * 10**6)
    packed = pa.compress(b'{"x": 1}\n' * 2**22, "zstd", asbytes=True)
    Path("swelling.jsonl.zst").write_bytes(packed * 300)
    Path("swelling.csv.zst").write_bytes(packed * 300)
    Path("a-images-idx3-ubyte").write_bytes(struct.pack(">HBB3I", 0, 8, 3, *[10**5] * 3))
    Image.new("1", (9000, 9000)).save("huge.png")
    with zipfile.ZipFile("claims.npz", "w") as archive:
        archive.writestr("x.npy", npy_header((10**7, 10**7)))
    return {
        "wide.csv": "20,000 columns",
        "spaced.txt": "20,000 columns",
        "classes.csv": "2,000 classes",
        "line.csv.gz": "characters in one line",
        "deep.jsonl": "32 levels of nesting",
        "deeper.json": "nested too deeply",
        "swelling.jsonl.zst": "bytes when unpacked",
        "swelling.csv.zst": "bytes when unpacked",
        "a-images-idx3-ubyte": "bytes when unpacked",
        "huge.png": "values in one example",
        "claims.npz": "does not fit in memory",
    }


@pytest.mark.slow
def test_each_limit_refuses_under_a_cap_on_memory():
    causes = write_oversized()
    code = (
        "import resource, sys, fedtrain.main as m;"
        "resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31));"
        "print([m.main(['--label=y', '--data=' + name]) for name in sys.argv[1:]])"
    )
    few_threads = {**os.environ, "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "-W", "error", "-c", code, *causes],
        capture_output=True, text=True, timeout=300, env=few_threads,
    )  # fmt: skip
    assert done.stdout == f"{[2] * len(causes)}\n", done.stderr
    for line, cause in zip(done.stderr.splitlines(), causes.values(), strict=True):
        assert cause in line


@pytest.mark.slow
@pytest.mark.parametrize("name", ["wide.csv", "wide.parquet"])
def test_the_widest_table_is_read_under_a_cap_on_memory(name):
    table = pd.DataFrame(np.full((20, limits.COLUMNS.most), "a")).add_prefix("x")
    table.to_csv(name, index=False) if name.endswith("csv") else table.to_parquet(name)
    code = (
        "import resource, fedtrain.data.readers as r; from fedtrain import Config;"
        "resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31));"
        f"print(r.read({name!r}, Config.from_options().select(r.Reading)).frame.shape)"
    )
    few_threads = {**os.environ, "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=300, env=few_threads
    )
    assert done.stdout == f"{table.shape}\n", done.stderr


def test_the_docs_state_each_limit():
    page = (ROOT / "docs/limits.md").read_text()
    stated = [value.most for value in vars(limits).values() if isinstance(value, limits.Limit)]
    assert len(stated) > 5 and all(f"{most:,}" in page for most in stated)


@pytest.mark.parametrize("name", ["a.npz", "a.npy", "a.pkl", "a.csv"])
def test_pickles_are_never_loaded(name):
    with open(name, "wb") as file:
        if name == "a.npz":
            np.savez(file, x=np.array([Bomb()]), y=[0])
        else:
            np.save(file, np.array([Bomb()]))
    with pytest.raises(fedtrain.UserError):
        fedtrain.train(data=name, label="y")
    assert not os.path.exists("exploded")
