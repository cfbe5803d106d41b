"""Segmentation, reconstruction and several inputs, against plain Keras and scikit-learn."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn import metrics

import fedtrain
from fedtrain import models
from fedtrain.bridge import layers
from fedtrain.main import main
from fedtrain.system.quiet import import_onnxruntime
from fedtrain.tasks.segmentation import Segmentation
from tests import user_models
from tests.helpers import NO_SPLIT, assert_close, blobs, exported_weights, slow, two_inputs
from tests.training import prepare
from tests.user_models import tf

ONE_STEP = {"optimizer": "sgd", "learning_rate": 0.1, "batch_size": 0, "shuffle": False, **NO_SPLIT}
FEDERATED = {"num_clients": 1, "rounds": 1}
BACKENDS = [
    FEDERATED,
    slow({**FEDERATED, "engine": "tff"}),
    slow({"backend": "estimator", "steps": 1}),
    slow({"backend": "parameter_server", "steps": 1, "num_workers": 1}),
]
CROSS_ENTROPY = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def first_model(**options):
    data, config = prepare(fedtrain.Config.from_options(**options))
    return models.build_model(config.select(models.ModelSettings), data.schema)


def after_a_keras_step(model, x, y, loss):
    model.compile(tf.keras.optimizers.SGD(0.1), loss)
    model.train_on_batch(x, y)
    return layers.get_weights(model)


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
def test_a_step_of_a_unet_equals_plain_keras(train, backend):
    x, y = blobs(6, size=(9, 6))
    options = {"data": (x, 255 * y), "model": "unet", "hidden_units": "3,4", **ONE_STEP}
    result, model = train(**options, **backend), first_model(**options)
    assert_close(exported_weights(result), after_a_keras_step(model, x / 255, y, CROSS_ENTROPY))
    predicted = fedtrain.load_model(result.run_dir).predict(x)
    masks = 255 * np.argmax(model(x / 255), axis=-1)
    assert (np.stack(predicted.prediction) == masks).all()
    assert_close(predicted.share_255, (masks == 255).mean(axis=(1, 2)))


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
def test_a_step_of_a_model_of_two_inputs_equals_plain_keras(train, backend):
    x, y = two_inputs(12)
    np.savez("d.npz", y=y, **{f"x_{name}": values for name, values in x.items()})
    options = {"data": "d.npz", "model": user_models.scan_and_vitals, **ONE_STEP}
    result, model = train(**options, **backend), first_model(**options).inner
    scaled = [x["vital signs"], x["scan"] / 255]
    assert_close(exported_weights(result), after_a_keras_step(model, scaled, y, CROSS_ENTROPY))
    expected = tf.nn.softmax(model(scaled))[:, 1]
    assert_close(fedtrain.load_model(result.run_dir).predict(x).probability_1, expected)
    served = tf.saved_model.load(str(result.run_dir / "export")).signatures["serving_default"]
    assert_close(
        served(scan=x["scan"], vital_signs=x["vital signs"])["probabilities"][:, 1], expected
    )


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
def test_a_step_of_an_autoencoder_on_a_table_equals_plain_keras(train, backend):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"a": rng.normal(50, 9, 20), "b": rng.random(20), "c": ["u", "v"] * 10})
    numbers = (table[["a", "b"]] - table[["a", "b"]].mean()) / table[["a", "b"]].std(ddof=0)
    x = np.column_stack([numbers, table.c == "u", table.c == "v"]).astype(np.float32)
    options = {"data": table, "task": "reconstruction", "hidden_units": "5,2", **ONE_STEP}
    result, model = train(**options, **backend), first_model(**options)
    assert_close(exported_weights(result), after_a_keras_step(model, x, x, "mse"))
    errors, trained = np.square(model(x) - x).mean(axis=1), fedtrain.load_model(result.run_dir)
    assert_close([trained.predict(table).error], [errors])
    assert trained.evaluate(table)["rmse"] == pytest.approx(np.sqrt(errors.mean()), 1e-5)


@pytest.mark.parametrize("classes", [2, 5])
def test_dice_and_iou_equal_scikit_learn_over_the_labelled_positions(classes):
    rng, task = np.random.default_rng(classes), Segmentation(tuple(range(classes)), (4, 3))
    y = rng.integers(-1, min(classes, 4), (40, 4, 3))  # Of five classes, the last never occurs.
    outputs = rng.normal(size=(*y.shape, classes)) + 1.5 * (y[..., None] == np.arange(classes))
    outputs[..., 4:] -= 20
    found = task.slice_sums(y[:15], outputs[:15]).merge(task.slice_sums(y[15:], outputs[15:]))

    def by_scikit_learn(rows):
        pair = y[rows][y[rows] >= 0], outputs[rows].argmax(-1)[y[rows] >= 0]
        average = "binary" if classes == 2 else "macro"
        scores = (f(*pair, average=average) for f in (metrics.f1_score, metrics.jaccard_score))
        return [*scores, metrics.accuracy_score(*pair)]

    names = ("dice", "iou", "accuracy")
    assert [found.metrics()[name] for name in names] == pytest.approx(by_scikit_learn(slice(None)))
    by_group = task.headline_by_group(y, outputs, pd.Categorical(np.arange(40) < 15))
    assert by_group[True] == pytest.approx(by_scikit_learn(slice(15))[0])
    resampled = np.array([by_scikit_learn(rng.integers(0, 40, 40)) for _ in range(150)])
    widths = [np.ptp(found.intervals()[name]) for name in names]
    assert widths == pytest.approx(3.92 * resampled.std(axis=0), rel=0.2)


def test_the_loss_leaves_out_unlabelled_positions_and_has_its_own_gradient():
    task, rng = Segmentation((0, 7, 9), (5,)), np.random.default_rng(0)
    y = task.encode(np.array([[0, 7, -1, 9, 8], [9, 9, 0, 0, 7]], np.int16))
    outputs = tf.constant(rng.normal(size=(2, 5, 3)), tf.float32)
    with tf.GradientTape() as tape:
        tape.watch(outputs)
        expected = [
            CROSS_ENTROPY(np.arange(3), tf.gather(outputs[0], [0, 1, 3])),
            CROSS_ENTROPY(y[1], outputs[1]),
        ]
    assert_close(task.loss(tf.constant(y), outputs), [expected, tape.gradient(expected, outputs)])
    scores = task.score(y, outputs.numpy())
    assert scores["loss"] == pytest.approx(np.mean(expected))
    assert scores["accuracy"] == (np.argmax(outputs, -1) == y).sum() / 9


def manifest(x, y, save=lambda mask, name: Image.fromarray(mask).save(name), ending="png"):
    for number, (image, mask) in enumerate(zip(x, y)):
        Image.fromarray(image[..., 0]).save(f"{number}.png")
        save(mask, f"{number}-mask.{ending}")
    rows = {
        "image": [f"{n}.png" for n in range(len(x))],
        "mask": [f"{n}-mask.{ending}" for n in range(len(x))],
    }
    pd.DataFrame(rows).to_csv("list.csv", index=False)
    return {"data": "list.csv", "label": "mask", "task": "segmentation"}


def with_a_palette(mask, name):
    image = Image.fromarray(mask).convert("P")
    image.putpalette([0, 0, 0, 200, 30, 30])
    image.save(name)


def typed(**options):
    return prepare(fedtrain.Config.from_options(**options))[0]


SAVED = {
    "grey": lambda mask, name: Image.fromarray(255 * mask).save(name),
    "bits": lambda mask, name: Image.fromarray(mask > 0).save(name),
    "rgba": lambda mask, name: Image.fromarray(255 * mask).convert("RGBA").save(name),
    "16 bits": lambda mask, name: Image.fromarray(mask.astype(np.uint16)).save(name),
    "palette": with_a_palette,
}


@pytest.mark.parametrize("form", [*SAVED, "npy", "one-hot", "channel", "floats"])
def test_masks_as_users_save_them_give_the_same_labels(form):
    x, y = blobs(10)
    arrays = {"one-hot": np.eye(2)[y], "channel": y[..., None], "floats": y.astype(float)}
    if form in arrays:
        options = {"data": (x, arrays[form]), "task": "segmentation"}
    elif form == "npy":
        options = manifest(x, y, lambda mask, name: np.save(name, mask), "npy")
    else:
        options = manifest(x, y, SAVED[form])
    data = typed(**options)
    assert (data.y == y).all() and (data.x == x).all()


def test_masks_are_resized_with_their_images_and_a_value_can_be_left_out():
    x, y = blobs(10)
    doubled = (
        np.repeat(np.repeat(each, 2, 1), 2, 2)
        for each in (x, y + 254 * (np.arange(12) == 0) * (y == 0).astype(np.uint8))
    )
    data = typed(
        **manifest(*(each.astype(np.uint8) for each in doubled)),
        input_shape="12,12,1",
        label_map="254:-1",
    )
    assert (data.y == np.where((np.arange(12) == 0) & (y == 0), -1, y.astype(int))).all()


def soft_edges():
    x, y = blobs(30)
    return x, np.where(np.arange(12) == 0, x[..., 0], 255 * y)


def coloured(mask, name):
    Image.fromarray(np.stack([255 * mask, 0 * mask, 0 * mask], -1)).save(name)


def small_unet(shape, outputs):
    return tf.keras.Sequential([tf.keras.layers.Conv2D(outputs, 3, padding="same")])


def embeds_bytes(shapes, outputs):
    given = {name: tf.keras.Input(shape, name=name) for name, shape in shapes.items()}
    parts = [tf.keras.layers.Embedding(256, 2)(given["scan"]), given["vital signs"]]
    flat = tf.keras.layers.Concatenate()([tf.keras.layers.Flatten()(each) for each in parts])
    return tf.keras.Model(given, tf.keras.layers.Dense(outputs)(flat))


X, Y = two_inputs(20)
MASKS = {"data": blobs(10), "task": "segmentation"}
MISTAKES = {
    "blurs the classes": lambda: manifest(*blobs(10), ending="jpg"),
    "has colours": lambda: manifest(*blobs(10), coloured),
    "but its image": lambda: manifest(blobs(10)[0], blobs(10, size=(8, 8))[1]),
    "after smooth resizing": lambda: MASKS | {"data": soft_edges()},
    "holds 0.5": lambda: MASKS | {"data": (blobs(10)[0], blobs(10)[1] / 2)},
    "needs a mask for each": lambda: MASKS | {"data": "digits"},
    "as large as the examples": lambda: MASKS | {"data": (blobs(10)[0], blobs(10, size=(8, 8))[1])},
    "use --model=unet or your own": lambda: MASKS | {"model": "cnn"},
    "Weigh the positions": lambda: MASKS | {"class_weights": "balanced"},
    "set --task=segmentation, ": lambda: {"data": blobs(10), "model": small_unet},
    "each position, set --task=segmentation": lambda: {"data": "digits", "model": small_unet},
    "--task=reconstruction needs none": lambda: {"data": blobs(10)[0]},
    "could copy its 4 input": lambda: {"data": "iris", "task": "reconstruction", "hidden_units": 4},
    "has no label. Remove --label": lambda: {
        "data": "iris",
        "task": "reconstruction",
        "label": "species",
    },
    "but the data has one": lambda: {
        "data": "digits",
        "model": lambda *_: user_models.scan_and_vitals(
            {"scan": (6, 6, 1), "vital signs": (3,)}, 2
        ),
    },
    "Make an Input for each": lambda: {
        "data": (X | {"more": Y}, Y),
        "model": user_models.scan_and_vitals,
    },
    "'scan' has 20, 'vital signs' has 5": lambda: {"data": (X | {"vital signs": Y[:5]}, Y)},
    "cnn takes one input": lambda: {"data": (X, Y), "model": "cnn"},
    "takes it for tokens": lambda: {"data": (X, Y), "model": embeds_bytes},
    "but the data has the inputs scan .*; give": lambda: {
        "data": (X, Y),
        "test_data": ({"scan": X["scan"]}, Y),
    },
    "'vital signs' has values of about": lambda: {
        "data": (X, Y),
        "test_data": (X | {"vital signs": 100 * X["vital signs"]}, Y),
    },
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_mistake_is_named_before_training(train, cause):
    with pytest.raises(fedtrain.UserError, match=cause):
        train(run_dir="run", **MISTAKES[cause]())
    assert not Path("run").exists()


@pytest.mark.slow
@pytest.mark.charts
def test_the_defaults_segment_and_the_report_and_the_command_give_the_masks(capsys):
    x, y = blobs(200)
    manifest(x, y)
    flags = ["--data=list.csv", "--label=mask", "--task=segmentation", "--engine=compiled"]
    assert main([*flags, "--rounds=15", "--num_clients=2", "--run_dir=run"]) == 0
    assert json.loads(Path("run/summary.json").read_text())["test"]["dice"] > 0.9
    report = Path("run/report.html").read_text()
    assert "Test images with their masks" in report and "<th>IoU</th>" in report
    for name in ("masks.npy", "shares.csv"):
        assert main(["predict", "--run_dir=run", "--data=list.csv", f"--output={name}"]) == 0
    masks = np.load("masks.npy")
    assert_close([pd.read_csv("shares.csv").share_1], [masks.mean(axis=(1, 2))])
    scores = fedtrain.evaluate("run", data="list.csv", output="scores")
    assert scores["dice"] == pytest.approx(metrics.f1_score(y.ravel(), masks.ravel()))


@pytest.mark.slow
@pytest.mark.charts
def test_the_default_autoencoder_tells_unusual_rows_from_those_it_was_trained_on(train):
    from sklearn.datasets import load_digits

    images, digit = load_digits().images / 16, load_digits().target
    result = train(data=images[digit == 0][:130], task="reconstruction", num_clients=2, rounds=40)
    others = np.setdiff1d(np.arange(len(images)), np.flatnonzero(digit == 0)[:130])
    errors = fedtrain.load_model(result.run_dir).predict(images[others]).error
    assert metrics.roc_auc_score(digit[others] != 0, errors) > 0.98
    assert "from the least error to the most" in (result.run_dir / "report.html").read_text()


def soft_dice(y, outputs):
    found, true = tf.nn.softmax(outputs)[..., 1], tf.cast(y, tf.float32)
    return 1 - 2 * tf.reduce_sum(found * true, (1, 2)) / tf.reduce_sum(found + true, (1, 2))


@pytest.mark.slow
def test_a_loss_for_each_example_and_row_weights_equal_plain_keras(train):
    (x, y), copies = blobs(4), np.array([1, 3, 2, 1])
    options = {"model": "unet", "hidden_units": 3, "loss": soft_dice, **ONE_STEP, **FEDERATED}
    result = train(data={"x": x, "y": y, "w": copies}, **options)
    repeated = (np.repeat(each, copies, axis=0) for each in (x / 255, y))
    expected = after_a_keras_step(first_model(data=(x, y), **options), *repeated, soft_dice)
    assert_close(exported_weights(result), expected)


class ReadsTheVitals(fedtrain.Algorithm):
    def init_client(self, weights):
        return tf.zeros(3)

    def step_state(self, weights, client):
        return tf.reduce_mean(client.batch.x["vital signs"], axis=0)

    def report(self, update, client):
        return fedtrain.Report(update, logs={"first": client.state[0]})


@pytest.mark.slow
def test_an_algorithm_gets_the_inputs_by_name(fit):
    result = fit(data=(X, Y), algorithm=ReadsTheVitals(), **ONE_STEP, **FEDERATED)
    assert result.history[0]["train"]["first"] == pytest.approx(X["vital signs"][:, 0].mean(), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"data": (X, Y), "model": user_models.scan_and_vitals},
        {"data": (X, Y), "model": "mlp", "hidden_units": 3},
        {"data": blobs(10), "model": "unet", "hidden_units": "2,2"},
        {"data": "iris", "model": "autoencoder"},
    ],
    ids=lambda options: getattr(options["model"], "__name__", options["model"]),
)
def test_each_format_agrees_with_the_saved_model_and_a_warm_start_goes_on(train, options):
    first = train(rounds=1, num_clients=2, **options)
    model = fedtrain.load_model(first.run_dir)
    import_onnxruntime()
    for kind in (
        "keras",
        "tflite",
        "onnx",
    ):  # Each is held against the SavedModel as it is written.
        assert model.export(kind, f"model.{kind}").stat().st_size
    again = train(rounds=1, num_clients=2, warm_start=first.run_dir, learning_rate=1e-9, **options)
    assert again.test["loss"] == pytest.approx(first.test["loss"], 1e-5)
