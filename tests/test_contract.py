"""What every backend promises."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from sklearn import metrics as sk
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fedtrain
from fedtrain.cli import flags
from tests import helpers

BACKENDS = {
    "fedavg": {"backend": "fedavg", "engine": "compiled"},
    "fedprox": {"backend": "fedprox", "engine": "tff"},
    "estimator": {"backend": "estimator"},
    "parameter_server": {"backend": "parameter_server", "num_workers": 1},
}


@pytest.fixture(params=["fedavg", *map(helpers.slow, ["fedprox", "estimator", "parameter_server"])])
def backend(request):
    """Options for a run of some length, counted in tens of rounds or hundreds of steps."""
    options = BACKENDS[request.param]
    name, unit = ("rounds", 10) if request.param.startswith("fed") else ("steps", 100)
    return lambda length: {**options, name: length * unit, "eval_every": unit}


SERVE = """
import json, sys, tensorflow as tf
model = tf.saved_model.load(sys.argv[1])
raw = model.signatures["serving_default"](
    size_cm=tf.constant([61.0, 40.0]), colour=tf.constant(["grün", "mauve"]),
    noise=tf.constant([0.5, float("nan")]))
example = tf.train.Example()
example.features.feature["size (cm)"].float_list.value.append(40.0)
example.features.feature["colour"].bytes_list.value.append(b"mauve")
parsed = model.signatures["examples"](examples=tf.constant([example.SerializeToString()]))
assert "fedtrain" not in sys.modules
print(json.dumps([out["probabilities"].numpy().tolist() for out in (raw, parsed)]))
"""


@pytest.mark.charts
def test_classification_from_a_file_to_a_served_model(backend, frame, tmp_path):
    frame[:200].to_csv("train.csv", index=False)
    frame[200:].to_csv("test.csv", index=False)
    options = {"data": "train.csv", "test_data": "test.csv", "label": "y", "client_column": "site"}
    result = fedtrain.train(run_dir="run", **options, **backend(3))

    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert (summary["format_version"], summary["classes"]) == (1, ["no", "yes"])
    assert summary["test"] == result.test
    assert [column["name"] for column in summary["data"]["columns"]] == list(frame.columns[:3])
    assert json.loads(json.dumps(result.to_dict()))["history"] == helpers.records("run")
    assert result.history[-1]["step"] == summary["step"] == 3 * backend(1)["eval_every"]
    assert result.history[-1]["train"]["loss"] < result.history[0]["train"]["loss"]
    assert result.history[-1]["validation"]["num_examples"] == 20
    curves = EventAccumulator("run/tensorboard").Reload().Scalars("train/loss")
    assert [point.step for point in curves] == [record["step"] for record in result.history]

    shutil.move("run", "moved")
    model, test = fedtrain.load_model("moved"), frame[200:]
    predicted = model.predict(test.drop(columns=["y", "site"]).iloc[:, ::-1].assign(extra=1))
    assert list(predicted) == ["prediction", "probability_no", "probability_yes"]
    assert predicted.index.equals(test.index)
    assert result.test["accuracy"] == sk.accuracy_score(test.y, predicted.prediction) > 0.9
    assert result.test["f1"] == pytest.approx(
        sk.f1_score(test.y, predicted.prediction, pos_label="yes")
    )
    assert result.test["auc"] == pytest.approx(sk.roc_auc_score(test.y, predicted.probability_yes))
    assert result.test["loss"] == pytest.approx(sk.log_loss(test.y, predicted.probability_yes))
    assert model.evaluate("test.csv") == result.test

    served = subprocess.run(
        [sys.executable, "-c", SERVE, "moved/export"], capture_output=True, text=True, timeout=120
    )
    assert served.returncode == 0, served.stderr
    raw, parsed = json.loads(served.stdout)
    rows = frame[:2].assign(
        **{"size (cm)": [61, 40], "colour": ["grün", "mauve"], "noise": [0.5, None]}
    )
    np.testing.assert_allclose(raw, model.predict(rows).iloc[:, 1:], atol=1e-6)
    np.testing.assert_allclose(parsed[0], raw[1], atol=1e-6)

    repeated = flags.parse(["--flagfile=moved/flags.txt"]).options
    assert fedtrain.train(run_dir="moved", **repeated).history == result.history
    longer = fedtrain.train(run_dir="moved", **options, **backend(4))
    assert longer.history[: len(result.history)] == result.history
    assert longer.step == longer.history[-1]["step"] == 4 * backend(1)["eval_every"]
    with pytest.raises(fedtrain.UserError, match="--learning_rate was .* and is now 0.3"):
        fedtrain.train(run_dir="moved", learning_rate=0.3, **options, **backend(5))


@pytest.mark.charts
def test_regression_reports_the_labels_own_units(backend, frame):
    frame["y"] = 1000 + 30 * frame["size (cm)"] + 200 * (frame["colour"] == "red") + 0.5
    result = fedtrain.train(
        data=frame[:200], test_data=frame[200:], label="y", model="wide_deep", hidden_units=8,
        **backend(3),
    )  # fmt: skip
    truth, predicted = frame.y[200:], fedtrain.load_model(result.run_dir).predict(frame[200:])
    assert list(predicted) == ["prediction"]
    assert result.test["rmse"] == pytest.approx(sk.root_mean_squared_error(truth, predicted))
    assert result.test["r2"] == pytest.approx(sk.r2_score(truth, predicted))
    assert result.test["r2"] > 0.9
    assert 1000 < result.history[0]["train"]["loss"] < 3 * frame.y.var()


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        {"model": "cnn", "hidden_units": 16, "dropout": 0.1},
        {"model": f"{helpers.MODELS}:nested_batch_norm"},
    ],
    ids=["cnn", "own"],
)
def test_images(backend, model):
    rng = np.random.default_rng(0)
    y = np.arange(200) % 2
    x = rng.integers(90, 110, (200, 6, 5), np.uint8)
    x[y == 1, :3] += 100
    result = fedtrain.train(data=(x, y), **model, **backend(2))
    assert result.summary["data"]["input_shape"] == [6, 5, 1]
    assert result.test["accuracy"] > 0.9
    assert (fedtrain.load_model(result.run_dir).predict(x).prediction == y).mean() > 0.9
