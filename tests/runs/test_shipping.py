"""--keep_columns, and `export` against the SavedModel in each format's own runtime."""

import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import fedtrain
from fedtrain.bridge import tf
from fedtrain.main import main
from fedtrain.shipping import onnx_graph
from tests.helpers import MODELS, ROOT, clients, slow
from tests.tasks.samples import FORECAST, LANGUAGE, only, readings, sentences, tagged, verses


def saved_outputs(run, given):
    saved = tf.saved_model.load(str(run.run_dir / "export"))
    outputs = saved.signatures["serving_default"](**{k: tf.constant(v) for k, v in given.items()})
    return {name: values.numpy() for name, values in outputs.items()}


def assert_onnx_agrees(run, given):
    session = onnxruntime.InferenceSession(
        fedtrain.load_model(run.run_dir).export("onnx", "m.onnx")
    )
    expected = saved_outputs(run, given)
    assert {each.name for each in session.get_inputs()} == set(given)
    assert {each.name for each in session.get_outputs()} == set(expected)
    for (name, wanted), found in zip(expected.items(), session.run(list(expected), given)):
        if wanted.dtype == object:
            assert [text.decode() for text in wanted] == list(found)
        else:
            np.testing.assert_allclose(found, wanted, atol=1e-5, rtol=1e-6, err_msg=name)


def columns_of(frame):
    is_number = pd.api.types.is_numeric_dtype
    return {
        name: column.to_numpy("f4") if is_number(column) else column.fillna("").to_numpy(object)
        for name, column in frame.items()
    }


def test_onnx_takes_the_raw_columns(train, frame):
    frame = frame.rename(columns={"size (cm)": "size"})
    frame = frame.assign(member=["yes", "no", None] * 100, fixed=3.0, code=["1", "2", "x"] * 100)
    run = train(data=frame, label="y", model="mlp", rounds=3, threshold=0.3, missing_values="-99")
    later = frame.drop(columns="y")
    later.loc[:3, "colour"] = ["never seen", " red", "gru\u0308n", "NA"]
    later.loc[:2, ["member", "code"]] = [["TRUE", "1.0"], ["0", "2"], ["maybe", "3"]]
    later.loc[:2, ["size", "fixed"]] = [[-99, 7], [np.inf, np.nan], [np.nan, 3]]
    assert_onnx_agrees(run, columns_of(later))


def test_onnx_of_constant_empty_and_finely_spaced_columns(train, frame):
    frame = frame[["noise", "y"]].assign(
        partly=[2.0, np.nan, 2.0] * 100, empty=np.nan, only="a", sure=["yes", None] * 150,
        seconds=1.7e9 + 128.0 * np.arange(300),
    )  # fmt: skip
    run = train(data=frame, label="y", model="mlp", rounds=3)
    later = frame.drop(columns="y")
    later.loc[:2, ["partly", "empty", "seconds"]] = [[5, 1, np.nan], [-np.inf, 2, 0], [2, 3, 1e9]]
    later.loc[:2, ["only", "sure"]] = [["b", "no"], ["", "yes"], ["a", "maybe"]]
    assert_onnx_agrees(run, columns_of(later))


@pytest.mark.parametrize("label", ["calm,loud", slow("height,price")])
def test_onnx_of_several_labels(train, label):
    run = train(data=only(tagged(), *label.split(",")), label=label, rounds=2)
    assert_onnx_agrees(run, columns_of(only(tagged(seed=1))))


@pytest.mark.parametrize("model", [slow(name) for name in ("linear", "lstm", "gru", "transformer")])
def test_onnx_of_a_forecast(train, model):
    run = train(data=readings(60), rounds=2, model=model, **FORECAST)
    later = readings(20, seed=1)[["push", "level"]]
    later.loc[[3, 6, 7], "level"] = np.nan
    assert_onnx_agrees(run, {name: v.reshape(10, 4) for name, v in columns_of(later).items()})


@pytest.mark.slow
def test_pictures_in_every_format(train):
    x = np.random.default_rng(0).integers(256, size=(40, 8, 8, 1), dtype=np.uint8)
    run = train(data=(x, np.arange(40) % 3), model="cnn", hidden_units=8, rounds=1)
    assert_onnx_agrees(run, {"x": x})
    assert_keras_and_tflite_agree(run, x, saved_outputs(run, {"x": x})["probabilities"])


def assert_keras_and_tflite_agree(run, data, probabilities):
    model = fedtrain.load_model(run.run_dir)
    x = model.encode(data)
    opened = tf.keras.models.load_model(model.export("keras", "m.keras"))
    np.testing.assert_allclose(opened(x), model.keras_model(x), atol=1e-6)
    runner = tf.lite.Interpreter(str(model.export("tflite", "m.tflite"))).get_signature_runner()
    found = np.concatenate([runner(x=row[None])["probabilities"] for row in x])
    np.testing.assert_allclose(found, probabilities, atol=1e-5)
    return opened(x)


@pytest.mark.slow
@pytest.mark.filterwarnings(r"ignore:\s*Warning. tf.lite.Interpreter")  # The test opens the file.
def test_keras_and_tflite_take_what_encode_gives(train, frame):
    frame = frame.assign(day=pd.date_range("2020-01-01", periods=300).strftime("%Y-%m-%d"))
    run = train(data=frame, label="y", model="mlp", dropout=0.2, rounds=2, calendar=True)
    expected = fedtrain.load_model(run.run_dir).predict(frame).iloc[:, 1:]
    logits = assert_keras_and_tflite_agree(run, frame, expected)
    np.testing.assert_allclose(tf.nn.softmax(logits), expected, atol=1e-5)
    with pytest.raises(fedtrain.UserError, match="encoding of column 'day'"):
        fedtrain.load_model(run.run_dir).export("onnx", "m.onnx")


@pytest.mark.parametrize("model", [slow(name) for name in ("lstm", "gru", "transformer")])
@pytest.mark.parametrize("options", [LANGUAGE, {"label": "y"}], ids=["next_token", "classes"])
def test_keras_and_tflite_of_the_sequence_models(train, model, options):
    frame = sentences(40) if "label" in options else verses(40)
    run = train(data=frame, client_column="site", model=model, hidden_units=8, rounds=1, **options)
    expected = saved_outputs(run, {"text": frame.text.to_numpy(object)})["probabilities"]
    assert_keras_and_tflite_agree(run, frame, expected)


def test_a_file_that_disagrees_is_not_written(train, monkeypatch):
    run, encoded = train(data="iris", rounds=2), onnx_graph._encoded
    monkeypatch.setattr(onnx_graph, "_encoded", lambda *given: encoded(*given) * 1.001)
    Path("m.onnx").write_text("earlier")
    with pytest.raises(fedtrain.RunError, match="unlike the SavedModel"):
        fedtrain.load_model(run.run_dir).export("onnx", "m.onnx")
    assert Path("m.onnx").read_text() == "earlier"


def test_a_users_model_is_built_again_and_checked(train):
    def of(activation):
        dense = tf.keras.layers.Dense
        return lambda shape, outputs: tf.keras.Sequential([dense(4, activation), dense(outputs)])

    run = train(data=clients()[1], model=of("tanh"), rounds=1)
    with pytest.raises(fedtrain.UserError, match="give it again as --model"):
        fedtrain.load_model(run.run_dir).export("keras", "m.keras")
    with pytest.raises(fedtrain.RunError, match="unlike the SavedModel"):
        fedtrain.load_model(run.run_dir, of("relu")).export("keras", "m.keras")
    assert fedtrain.load_model(run.run_dir, of("tanh")).keras_model.layers[0].units == 4


@pytest.mark.slow
def test_the_central_backends_models(train, frame):
    run = train(data=frame, label="y", backend="parameter_server", steps=5, num_workers=1)
    assert fedtrain.load_model(run.run_dir).export("onnx", "a.onnx").exists()
    run = train(
        data=frame, label="y", backend="estimator", steps=5, model=f"{MODELS}:flat_from_zero"
    )
    assert fedtrain.load_model(run.run_dir).export("onnx", "b.onnx").exists()
    run = train(data=frame, label="y", backend="estimator", steps=5, model="wide_deep")
    with pytest.raises(fedtrain.UserError, match="more than a Keras model"):
        fedtrain.load_model(run.run_dir).export("tflite", "m.tflite")


def test_the_command_exports_a_run_of_the_first_release(capsys):
    shutil.copytree(ROOT / "tests/runs/format-1/fedprox", "old")
    assert main(["export", "--run_dir=old", "--format=tflite", "--output=out/m.tflite"]) == 0
    assert capsys.readouterr().out == "Wrote out/m.tflite, which agrees with the SavedModel.\n"
    for flags, message in (
        (["--format=pickle", "--output=m"], "must be one of keras, onnx, tflite"),
        (["--format=keras", "--output=m.h5"], "ends in .keras"),
        (["--format=onnx", "--output=old/export/saved_model.pb"], "outside the export"),
    ):
        assert main(["export", "--run_dir=old", *flags]) == 2 and message in capsys.readouterr().err


def test_kept_columns_stay_as_they_are_spelt(train, capsys):
    run = train(data=tagged(60)[["u", "calm"]], label="calm", rounds=1)
    Path("new.csv").write_text("id;u;note;prediction\n007;1,50;=1+1;a\n1e3;NA;;b\n")
    flags = ["predict", f"--run_dir={run.run_dir}", "--data=new.csv"]
    assert main([*flags, "--keep_columns=id,note,u"]) == 0
    header, first, second = capsys.readouterr().out.splitlines()
    assert header.startswith("id,note,u,prediction,")
    assert first.startswith('007,\'=1+1,"1,50",') and second.startswith("1e3,,NA,")
    for kept, message in (("idd", "no column 'idd' (--keep_columns)"), ("prediction", "rename it")):
        assert main([*flags, f"--keep_columns={kept}"]) == 2 and message in capsys.readouterr().err
    frame = pd.DataFrame({"u": [0.5, 2], "id": [2**60 + 1, 5]}, index=["p", "q"])
    assert fedtrain.load_model(run.run_dir).predict(frame, ["id"]).id.equals(frame.id)


class Digamma(tf.keras.layers.Layer):
    def call(self, x):
        return tf.math.digamma(x * x + 1)


def trained_with(train, layer):
    def model(shape, outputs):
        dense = tf.keras.layers.Dense
        return tf.keras.Sequential([dense(4), layer(), dense(outputs)])

    return fedtrain.load_model(train(data=clients()[1], model=model, rounds=1).run_dir, model)


def test_gelu_goes_into_onnx(train):
    """It is not slow, so that it runs under Keras 3 too, whose gelu takes another operation."""
    model, x = trained_with(train, lambda: tf.keras.layers.Activation("gelu")), clients()[1][0]
    session = onnxruntime.InferenceSession(model.export("onnx", "model.onnx"))
    [logits] = session.run(["logits"], {"x": x})
    np.testing.assert_allclose(logits, model.keras_model(x), atol=1e-5)


@pytest.mark.slow
def test_a_layer_that_a_format_cannot_hold_is_named(train):
    model = trained_with(train, lambda: Digamma(name="odd"))
    for format in ("onnx", "tflite"):
        with pytest.raises(fedtrain.RunError, match="operation Digamma of its layer 'odd'"):
            model.export(format, f"model.{format}")
    model = trained_with(train, lambda: tf.keras.layers.Lambda(lambda x: 2 * x, name="twice"))
    with pytest.raises(fedtrain.UserError, match="refuses to load a Python lambda.*'twice'"):
        model.export("keras", "model.keras")
    assert not list(Path().glob("model.*"))
