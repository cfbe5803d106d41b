"""Nothing depends on what a library does not promise, or on how the user has set it up."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest

import fedtrain
from fedtrain.backends.federated import fast
from fedtrain.bridge import tf
from fedtrain.data.readers import delimited, files
from tests import helpers, user_models
from tests.data.helpers import cells, load, saved
from tests.helpers import assert_close, exported_weights


def python(code, *arguments, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code, *arguments],
        capture_output=True, text=True, timeout=200, env={**os.environ, **environment},
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize("is_large", [False, True])
def test_a_csv_is_read_without_a_warning_wherever_the_temporary_folder_is(monkeypatch, is_large):
    """Warnings are errors in these tests."""
    folder = Path("job=123/it's [1]").absolute()
    folder.mkdir(parents=True)
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("FEDTRAIN_CACHE", str(folder))
    monkeypatch.setattr(files, "are_large", lambda paths: is_large)
    assert cells(load(saved("y,a\nu,1\nv,2\n", "site=north/t.csv"))) == {"a": [1, 2]}


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the copy needs a name")
def test_no_folder_holds_a_copy_of_the_rows_while_they_are_read(monkeypatch):
    """So there is nothing that a SIGKILL could leave behind."""
    Path("tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", "tmp")
    seen, read = [], delimited.read_delimited
    monkeypatch.setattr(
        delimited, "read_delimited", lambda *a: (seen.append(os.listdir("tmp")), read(*a))[1]
    )
    assert cells(load("y a\nu  1\nv  2\n")) == {"a": [1, 2]} and seen == [[]]


@pytest.mark.slow
@pytest.mark.namespace
def test_a_killed_cluster_leaves_no_rows_in_the_run_directory():
    process = helpers.start("--data=iris", "--num_workers=1", "--run_dir=run")
    try:
        helpers.wait_for(lambda: list(Path().glob("run/cluster/*/job.json")))
        assert list(Path().glob("run/cluster/*/*.bin"))
    finally:
        psutil.Process(process.pid).kill()
        process.wait()
    rows = ("*.bin", "job.json")
    helpers.wait_for(lambda: not any(list(Path("run").rglob(name)) for name in rows), 10)


@pytest.mark.parametrize(
    "model", ["cnn", helpers.slow(user_models.conv_batch_norm)], ids=["cnn", "own"]
)
def test_no_setting_of_keras_changes_a_run(train, model):
    """keras.json sets the first three as Keras is imported."""
    x = np.random.default_rng(0).random((30, 6, 6, 2), np.float32)
    options = {"data": (x, np.arange(30) % 2), "model": model, "rounds": 1, "num_clients": 1}
    options |= {"hidden_units": 4} if model == "cnn" else {}
    expected, backend = train(**options), tf.keras.backend
    backend.set_image_data_format("channels_first")
    backend.set_floatx("float64")
    backend.set_epsilon(0.1)
    tf.keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        found = train(**options)
        fedtrain.load_model(found.run_dir).export("keras", "model.keras")
        assert (backend.image_data_format(), backend.floatx()) == ("channels_first", "float64")
    finally:
        backend.set_image_data_format("channels_last")
        backend.set_floatx("float32")
        backend.set_epsilon(1e-7)
        tf.keras.mixed_precision.set_global_policy("float32")
    assert_close(exported_weights(found), exported_weights(expected), atol=0)


@pytest.mark.slow
def test_an_export_that_is_made_beside_a_gpu_runs_on_a_cpu(train, fit, monkeypatch):
    """No GPU is at hand, so Keras 3 is told that there is one, once the training is over."""
    x = np.random.default_rng(0).random((30, 4, 2), np.float32)
    options = {"data": (x, np.arange(30) % 2), "input_shape": "4,2", "model": "lstm", "rounds": 1}

    class PlugIn(fedtrain.Callback):
        def on_record(self, record):
            if rnn := sys.modules.get("keras.src.backend.tensorflow.rnn"):
                monkeypatch.setattr(rnn, "_is_gpu_available", lambda: True)

    result = train(callbacks=[PlugIn()], hidden_units=3, **options)
    assert b"CudnnRNN" not in (result.run_dir / "export/saved_model.pb").read_bytes()


_CACHED = """
from fast.compiling import compiled
from fast.vectors import factor

@compiled()
def times(x):
    return factor * x
"""


@pytest.mark.slow
def test_numbas_cache_follows_every_source_and_may_be_damaged_or_full():
    Path("fast").mkdir()
    shutil.copy(Path(fast.__file__).with_name("compiling.py"), "fast")
    Path("fast/step.py").write_text(_CACHED)
    cache = {"NUMBA_CACHE_DIR": str(Path("cache").absolute()), "PYTHONDONTWRITEBYTECODE": "1"}

    def run(factor, before=""):
        Path("fast/vectors.py").write_text(f"factor = {factor}\n")
        code = "from fast.step import times; print(times(1), len(times.stats.cache_hits))"
        return python(before + code, **cache).split()

    assert [run(2), run(2), run(3)] == [["2", "0"], ["2", "1"], ["3", "0"]]
    for pattern in ("*.nbi", "*.nbc"):
        for path in Path("cache").rglob(pattern):
            path.write_bytes(b"")
        assert [run(3), run(3)] == [["3", "0"], ["3", "1"]]
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (99, 99));"
    assert run(4, full) == ["4", "0"]


_TELEMETRY = """
import os, sys
from fedtrain.data.tables.hub import HubEncoder

class Watcher:
    def find_spec(self, name, *_):
        if name == "onnxruntime":
            print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
            os._exit(0)

sys.meta_path.insert(0, Watcher())
HubEncoder("any/name", "", "mean")
"""


@pytest.mark.slow
def test_onnxruntime_is_told_to_send_no_telemetry_before_it_is_imported():
    assert python(_TELEMETRY, ORT_DISABLE_TELEMETRY="0") == "1"


def test_the_digest_of_data_does_not_depend_on_how_pandas_hashes_zero():
    def digest(zero):
        return load(
            pd.DataFrame({"x": [zero, 1, 2, 3] * 5, "y": [0, 1] * 10})
        ).examples.fingerprint()

    assert digest(-0.0) == digest(0.0) != digest(0.5)
