import itertools
import json
import shutil
import sqlite3

import numpy as np
import pandas as pd
import pytest

import fedtrain
from fedtrain.bridge import tf
from fedtrain.data import spill
from fedtrain.data.tables import sentences
from fedtrain.data.tables.encoding import expand
from tests.data.helpers import later, load
from tests.helpers import slow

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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Publishes a tiny model in a Hugging Face cache of its own, which is then used offline."""
    import tokenizers
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    sentences._from_hub.cache_clear()
    commits = itertools.count(1)

    def publish(name, vectors=None, **settings):
        repository, commit = (
            tmp_path / "hub" / f"models--{name.replace('/', '--')}",
            f"{next(commits):040x}",
        )
        snapshot = repository / "snapshots" / commit
        (snapshot / "1_Pooling").mkdir(parents=True)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(commit)
        for file, content in settings.items():
            path = {"pooling": "1_Pooling/config.json", "config": "config.json"}[file]
            (snapshot / path).write_text(json.dumps(content))
        if vectors is not None:
            tokenizer = tokenizers.Tokenizer(
                tokenizers.models.WordLevel({"?": 0, "good": 1, "bad": 2}, "?")
            )
            tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
            tokenizer.save(str(snapshot / "tokenizer.json"))
            (snapshot / "model.onnx").write_bytes(lookup_model(vectors))
        sentences._from_hub.cache_clear()
        return commit

    yield publish
    sentences._from_hub.cache_clear()


def lookup_model(vectors):
    """An ONNX file that gives each token its row of `vectors`, in protobuf's wire format."""

    def message(*fields):
        def varint(n):
            return bytes([n]) if n < 128 else bytes([n % 128 + 128]) + varint(n // 128)

        return b"".join(
            varint(number * 8) + varint(value)
            if isinstance(value, int)
            else varint(number * 8 + 2) + varint(len(value)) + value
            for number, value in fields
        )

    def port(name, element_type):
        return message((1, name), (2, message((1, message((1, element_type))))))

    values = np.array(vectors, "<f4")
    table = message(*((1, n) for n in values.shape), (2, 1), (8, b"table"), (9, values.tobytes()))
    node = message((1, b"table"), (1, b"input_ids"), (2, b"tokens"), (4, b"Gather"))
    graph = message(
        (1, node), (2, b"lookup"), (5, table), (11, port(b"input_ids", 7)), (12, port(b"tokens", 1))
    )
    return message((1, 8), (7, graph), (8, message((2, 13))))


VECTORS = [[9, 9], [3, 0], [-1, 4]]


@pytest.mark.parametrize(
    "mode, expected",
    [
        ("cls_token", [3, 0]),
        ("mean_tokens", [2, 4]),
        ("max_tokens", [3, 4]),
        ("lasttoken", [-1, 4]),
    ],
)
def test_a_converted_model_pools_as_its_origin_does(hub, mode, expected):
    hub("maker/model", pooling={f"pooling_mode_{mode}": True, "include_prompt": True})
    hub("port/model", VECTORS, config={"_name_or_path": "maker/model"})
    vectors = sentences.embed("port/model", ["good bad", "a longer text that pads the first"])
    np.testing.assert_allclose(vectors[0], expected / np.linalg.norm(expected), atol=1e-6)


def test_an_unknown_pooling_is_told_and_another_one_has_its_own_cache(hub, caplog):
    hub("port/model", VECTORS)
    mean = sentences.embed("port/model", ["good bad"])
    assert "their mean is taken; see --text_pooling" in caplog.text
    assert (
        sentences.embed("port/model", ["good bad"], pooling="first").tolist()
        == [[1, 0]]
        != mean.tolist()
    )


@pytest.mark.slow
def test_a_run_keeps_to_the_revision_that_it_began_with(hub, train, reviews):
    first = hub("port/model", VECTORS, pooling={"pooling_mode_max_tokens": True})
    options = {"data": reviews, "label": "y", "text_encoder": "port/model", "run_dir": "run"}
    result = train(rounds=2, **options)
    before = fedtrain.load_model("run").predict(reviews)
    assert (
        f"--text_revision={first}\n--text_pooling=max" in (result.run_dir / "flags.txt").read_text()
    )

    hub("port/model", VECTORS[::-1], pooling={"pooling_mode_cls_token": True})
    pd.testing.assert_frame_equal(fedtrain.load_model("run").predict(reviews), before)
    assert train(rounds=3, **options).step == 3


def with_deciding_word(place):
    filler = " ".join(f"w{chr(97 + n % 26)}{chr(97 + n // 26 % 26)}" for n in range(place - 1))
    return [f"{filler} {word}" for word in ("good", "bad")]


@pytest.mark.parametrize("options", [{"rounds": 20}, slow({"backend": "estimator", "steps": 200})])
def test_every_word_counts_however_late_it_comes(train, options):
    table = pd.DataFrame({"text": with_deciding_word(300) * 40, "y": [1, 0] * 40})
    result = train(data=table, label="y", text_columns="text", **options)
    assert result.test["auc"] == 1
    good, bad = served(result, with_deciding_word(3000))[:, 1]
    assert good > bad


@pytest.mark.parametrize("seed", range(2))
def test_a_text_becomes_the_set_of_its_words_hashes(seed):
    rng = np.random.default_rng(seed)
    words = ["".join(rng.choice(list("abcdefgh"), 5)) for _ in range(2000)]
    texts = [[*rng.choice(words, size)] for size in (1, 0, 30, 900, 5)]
    columns = {"a": list(map(" ".join, texts)), "n": range(5), "b": "one word", "y": list("uvuvu")}
    data = load(pd.DataFrame(columns), text_columns="a,b")
    found = expand(data.schema, tf.constant(data.x)).numpy()
    for row, text in zip(found, texts, strict=True):
        buckets = tf.strings.to_hash_bucket_fast(tf.constant(text, tf.string), 8192)
        assert set(np.flatnonzero(row[:8192])) == set(buckets.numpy())
    assert found[:, 8193:].sum(axis=1).tolist() == [2] * 5


@pytest.mark.parametrize(
    "options, room",
    [({"model": "gru"}, "49 words (--sequence_length)"), ({"text_encoder": "a/b"}, "256 tokens")],
    ids=["sequence", "encoder"],
)
def test_texts_that_a_model_cuts_are_counted_in_training_and_later(hub, caplog, options, room):
    hub("a/b", VECTORS, pooling={"pooling_mode_max_tokens": True})
    table = pd.DataFrame({"text": ["good", "bad", "bad " * 300], "y": [1, 0, 0]})
    trained = load(table, text_columns="text", **options)
    later(trained, table[1:])
    for count in (3, 2):
        cut = f"Of 1 of the {count} texts in column 'text', the model reads only the first {room}"
        assert cut in caplog.text
