import shutil
import sqlite3

import numpy as np
import pandas as pd
import pytest

import fedtrain
from fedtrain.bridge import tf
from fedtrain.data import spill
from fedtrain.data.tables import sentences

ENCODER = "encoder [v2]"
ODD = ["très\u00a0bien, café", "", "  GOOD  ", "日本語 😀", "x " * 1000]


@pytest.fixture
def reviews():
    rng = np.random.default_rng(0)
    filler = rng.choice(["the", "film", "was", "à", "quite", "long", "and", "so"], (200, 6))
    texts = [" ".join([*words, ["bad", "good!"][i % 2]]) for i, words in enumerate(filler)]
    return pd.DataFrame({"text": texts + ODD, "y": [0, 1] * 100 + [1, 0, 1, 0, 0]})


def served(result, texts):
    model = tf.saved_model.load(str(result.run_dir / "export"))
    return model.signatures["serving_default"](text=tf.constant(texts))["probabilities"].numpy()


@pytest.mark.parametrize("options", [{"rounds": 20}, {"backend": "estimator", "steps": 200}])
def test_prose_is_found_learnt_and_survives_the_export(train, reviews, options):
    result = train(data=reviews, label="y", **options)
    assert result.summary["data"]["columns"][0]["kind"] == "text"
    assert result.test["accuracy"] > 0.9
    predicted = fedtrain.load_model(result.run_dir).predict(pd.DataFrame({"text": ODD}))
    np.testing.assert_allclose(served(result, ODD), predicted.iloc[:, 1:], atol=1e-6)
    assert predicted.prediction[2] == 1


class Counts(tf.Module):
    def __init__(self):
        self.scale = tf.Variable(2.0)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def __call__(self, texts):
        found = [tf.strings.regex_full_match(texts, f".*{word}.*") for word in ("good", "bad", "é")]
        return self.scale * tf.cast(tf.stack(found, axis=1), tf.float32)


@pytest.mark.parametrize("options", [{"rounds": 10}, {"backend": "estimator", "steps": 100}])
def test_a_saved_model_encoder_is_cached_and_exported(train, reviews, options):
    tf.saved_model.save(Counts(), ENCODER)
    result = train(data=reviews, label="y", text_encoder=ENCODER, **options)
    assert result.test["accuracy"] > 0.9

    [path] = spill.cache_folder().iterdir()
    with sqlite3.connect(path) as cache:
        cache.execute("UPDATE vectors SET vector = ?", [np.full(3, 7, np.float32).tobytes()])
    assert sentences.embed(ENCODER, [reviews.text[0], "good café"]).tolist() == [
        [7] * 3,
        [2, 0, 2],
    ]

    shutil.rmtree(ENCODER)
    assert served(result, ["so good", "so bad"]).argmax(axis=1).tolist() == [1, 0]
    assert fedtrain.load_model(result.run_dir).evaluate(reviews)["accuracy"] > 0.9


@pytest.mark.slow
def test_a_hugging_face_encoder(train, reviews):
    name = "Xenova/all-MiniLM-L6-v2"
    try:
        vectors = sentences.embed(
            name, ["A dog runs.", "The puppy is running.", "Tax law changed."]
        )
    except fedtrain.UserError as error:
        if "cannot fetch" not in str(error):
            raise
        pytest.skip("Hugging Face cannot be reached")
    assert vectors.shape == (3, 384)
    assert vectors[0] @ vectors[1] > 0.6 > 0.2 > vectors[0] @ vectors[2]
    result = train(data=reviews, label="y", text_encoder=name, rounds=20)
    new = pd.DataFrame({"text": ["the film was great!", "the film was awful"]})
    assert fedtrain.load_model(result.run_dir).predict(new).prediction.tolist() == [1, 0]
