from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import fedtrain
from fedtrain.data import spill
from tests.helpers import NO_SPLIT, assert_close, is_mapped, weights
from tests.training import prepare


def load(data, **options):
    return prepare(fedtrain.Config.from_options(data=data, **NO_SPLIT, **options))[0]


def manifest(examples):
    Path("set/clips").mkdir(parents=True)
    for i, example in enumerate(examples):
        np.save(f"set/clips/{i}.npy", example)
    rows = [(f"clips/{i}.npy", "uv"[i % 2], f"p{i // 2 % 2}") for i in range(len(examples))]
    pd.DataFrame(rows, columns=["file", "y", "who"]).to_csv("set/list.csv", index=False)
    return {"data": "set/list.csv", "label": "y", "client_column": "who"}


def test_spectrograms_reach_the_model_with_one_channel(train):
    from fedtrain.bridge import tf

    examples = np.random.default_rng(0).normal(size=(4, 1, 257, 1001))
    options, shapes = manifest(examples), []

    def one_cell(input_shape, num_outputs):
        inputs = tf.keras.Input(input_shape)
        shapes.append(input_shape)
        return tf.keras.Model(inputs, tf.keras.layers.Dense(num_outputs)(inputs[:, 200, 900]))

    result = train(model=one_cell, rounds=1, **options, **NO_SPLIT)
    assert shapes == [(257, 1001, 1)]
    kernel, bias = weights(result)
    logits = examples[:, 0, 200, 900, None] @ kernel + bias
    expected = 1 / (1 + np.exp(logits[:, 0] - logits[:, 1]))
    model = fedtrain.load_model(result.run_dir)
    for source in ("set/list.csv", "set/clips", examples):
        assert_close(model.predict(source).probability_v, expected)
    assert_close(model.predict("set/clips/2.npy").probability_v, expected[2:3])

    np.save("set/clips/3.npy", np.zeros((1, 1001, 257)))
    with pytest.raises(fedtrain.UserError, match=r"3.npy holds float32 of shape \(1001, 257, 1\)"):
        load(**options)
    Path("set/clips/3.npy").unlink()
    with pytest.raises(fedtrain.UserError, match="line 5 names .*3.npy, which does not exist"):
        load(**options)


def test_large_sets_are_mapped_from_disk_and_train_alike(train, monkeypatch):
    options = manifest(np.random.default_rng(0).normal(size=(20, 4, 3)))
    in_memory = weights(train(rounds=2, **options))
    monkeypatch.setattr(spill, "MOST_BYTES_IN_MEMORY", 100)
    assert is_mapped(load(**options).x)
    assert_close(weights(train(rounds=2, **options)), in_memory, atol=0)


def test_class_folders_of_images(caplog):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 3, 5, 3), np.uint8)
    pixels[0] = pixels[0, ..., :1]
    for i, name in enumerate(["train/cat/a", "train/cat/deep/b", "train/dog/c", "test/dog/d"]):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[i]).convert("L" if i == 0 else "RGBA").save(f"{name}.png")
    Path("train/dog/notes.txt").write_text("not an image")
    data = load(".")
    assert (data.x == pixels[:3]).all() and (data.test_examples.features == pixels[3:]).all()
    assert (data.schema.task.classes, data.y.tolist()) == (("cat", "dog"), [0, 0, 1])
    assert "notes.txt" in caplog.text
    Path("train/dog/c.png").write_text("broken")
    with pytest.raises(fedtrain.UserError, match="Cannot read .*c.png"):
        load(".")
