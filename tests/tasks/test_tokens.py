"""Next-token prediction, and text classification by the sequence models."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import special

import fedtrain
from fedtrain import models
from fedtrain.bridge import tf
from fedtrain.data.tables.encoding import Encoder
from fedtrain.models import inspection
from tests.helpers import MODELS, NO_SPLIT, assert_close, exported_weights, slow, weights
from tests.tasks.samples import LANGUAGE, OTHER_BACKENDS, sentences, verses
from tests.training import prepare

BIGRAMS = {"model": f"{MODELS}:bigrams", "task": "next_token", "text_columns": "text"}
FULL_STEP = {"batch_size": 0, "optimizer": "sgd", "learning_rate": 2, **NO_SPLIT}


def prepared(**options):
    return prepare(fedtrain.Config.from_options(**{"model": "lstm", **options}))[0]


@pytest.mark.parametrize("backend", [{"backend": "fedavg"}, *OTHER_BACKENDS], ids=str)
def test_a_step_is_the_mean_over_the_real_tokens(train, backend):
    texts, table = ["abca", "b", "cab ab"], np.zeros((7, 7))
    pairs = [pair for text in texts for pair in zip("^" + text, text)]
    ids = {"^": 2, " ": 3, "a": 4, "b": 5, "c": 6}
    for before, following in pairs:
        table[ids[before]] -= 2 * (1 / 7 - np.eye(7)[ids[following]]) / len(pairs)
    frame = pd.DataFrame({"text": texts})
    length = {"rounds": 1, "num_clients": 1} if backend["backend"] == "fedavg" else {"steps": 1}
    run = train(
        data=frame, test_data=frame, sequence_length=9, **BIGRAMS, **FULL_STEP, **backend | length
    )
    assert_close(exported_weights(run), [table])
    assert run.history[0]["train"]["loss"] == pytest.approx(np.log(7))
    chances = special.softmax(table, axis=1)
    assert run.test["loss"] == pytest.approx(
        -np.mean([np.log(chances[ids[a], ids[b]]) for a, b in pairs])
    )
    assert run.test["num_tokens"] == 11

    # The space at a prompt's end counts, and of a long prompt the end is read.
    predicted = fedtrain.load_model(run.run_dir).predict(["a", "ab ", "c" * 20 + "a"])
    assert list(predicted.prediction) == ["b", "a", "b"]
    np.testing.assert_allclose(predicted.probability, chances[[4, 3, 4], [5, 4, 5]], rtol=1e-5)


def own_cross_entropy(labels, outputs):
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, outputs)


@pytest.mark.slow
def test_padding_changes_nothing_under_a_users_loss_either(fit):
    options = {"data": verses(20), "rounds": 2, "num_clients": 2, **BIGRAMS}
    short, long = (
        fit(sequence_length=30, **options),
        fit(sequence_length=45, loss=own_cross_entropy, **options),
    )
    assert_close(weights(short), weights(long))
    validation = long.history[-1]["validation"]
    assert validation["custom_loss"] == pytest.approx(short.history[-1]["validation"]["loss"])


@pytest.mark.parametrize("model", ["lstm", slow("gru"), slow("transformer")])
def test_the_models_learn_a_language_at_their_defaults(train, model):
    run = train(
        data=verses(), client_column="site", model=model, hidden_units=16, rounds=25, **LANGUAGE
    )
    assert run.test["accuracy"] > 0.88 and run.test["perplexity"] < 1.6
    model = fedtrain.load_model(run.run_dir)
    assert list(model.predict(["abc", "cdeab" * 5 + "cde"]).prediction) == ["d", "a"]
    assert model.encode(["ab"]).tolist() == [[2, 3, 4, *[0] * 9]]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["lstm", "gru", "transformer"])
def test_the_models_classify_by_the_order_of_words(train, model):
    run = train(
        data=sentences(), label="y", client_column="site", model=model, rounds=8, sequence_length=8
    )
    assert run.test["accuracy"] == 1 and run.summary["options"]["tokens"] == "words"
    predicted = fedtrain.load_model(run.run_dir).predict(
        pd.Series(["The DOG cat.", "cat dog.", None])
    )
    assert list(predicted.prediction[:2]) == ["chases", "flees"] and predicted.notna().all(
        axis=None
    )


@pytest.mark.parametrize("backend", OTHER_BACKENDS[2:], ids=str)
@pytest.mark.parametrize("model", ["lstm", "transformer"])
def test_the_central_backends_learn_text(train, backend, model):
    frame = sentences().drop(columns="site")
    run = train(data=frame, label="y", model=model, sequence_length=8, **backend | {"steps": 150})
    assert run.test["accuracy"] == 1


@pytest.mark.parametrize("model", ["lstm", "transformer"])
def test_the_models_see_neither_padding_nor_later_tokens(model):
    def built(**options):
        data, config = prepare(fedtrain.Config.from_options(model=model, hidden_units=8, **options))
        return models.build_model(config.select(models.ModelSettings), data.schema), data

    language, data = built(data=verses(), **LANGUAGE)
    assert not inspection.looks_ahead(language, data.schema)
    frame = sentences().drop(columns="site")
    (short, few), (long, many) = (built(data=frame, label="y", sequence_length=n) for n in (8, 20))
    np.testing.assert_allclose(short(few.x[:20]), long(many.x[:20]), atol=1e-5)


def test_a_model_that_sees_its_labels_is_refused(fit):
    def both_ways(shape, outputs):
        layers = tf.keras.layers
        return tf.keras.Sequential(
            [layers.Embedding(outputs, 4), layers.Conv1D(outputs, 3, padding="same")]
        )

    with pytest.raises(fedtrain.UserError, match="depend on later tokens"):
        fit(data=verses(), model=both_ways, **LANGUAGE)


@pytest.mark.parametrize("unit", ["chars", "words"])
@pytest.mark.parametrize("task", ["next_token", "classification"])
def test_the_export_cuts_texts_as_training_does(unit, task):
    texts = [
        "Don\u2019t go, O'Neil!",
        "ΟΔΟΣ İstanbul ß",
        "今日は 晴れ 123a",
        "a\tb\nc\x0bd 😀",
        "x " * 30,
        "é.",
    ]
    frame = pd.DataFrame({"text": texts * 2, "y": [0, 1] * 6})
    label = {"label": "y"} if task == "classification" else {}
    schema = prepared(
        data=frame,
        task=task,
        text_columns="text",
        tokens=unit,
        sequence_length=16,
        **label,
        **NO_SPLIT,
    ).schema
    later = [*texts, "", "never seen"]
    in_graph = Encoder(schema).stored({"text": tf.constant(later)})
    np.testing.assert_array_equal(in_graph, schema.tokenizer.sequences(later, task == "next_token"))
    assert unit == "chars" or {"don't", "o'neil", "今", "123"} <= set(schema.tokenizer.vocabulary)


def test_a_long_text_is_cut_into_pieces_and_the_vocabulary_is_trainings():
    frame = pd.DataFrame({"text": ["abcdefg", "", "ab"], "other": [1, 2, 3]})
    test = pd.DataFrame({"text": ["az"]})
    data = prepared(
        data=frame, test_data=test, validation_fraction=0, **LANGUAGE | {"sequence_length": 4}
    )
    assert data.y.tolist() == [[3, 4, 5, 6], [7, 8, 9, 0], [3, 4, 0, 0]]
    assert data.x.tolist() == [[2, 3, 4, 5], [2, 7, 8, 9], [2, 3, 4, 0]]
    assert data.test_y.tolist() == [[3, 1, 0, 0]]


def write_leaf(path, users):
    content = {"users": list(users), "num_samples": [len(u["y"]) for u in users.values()]}
    with open(path, "w") as file:
        json.dump({**content, "user_data": users}, file)


def test_leafs_shakespeare_is_joined_into_the_text_that_it_was_cut_from():
    plays = {"KING": "To be, or not to be? That is it", "FOOL": "A horse! My kingdom for one"}
    write_leaf("plays.json", {
        name: {"x": [text[i : i + 8] for i in range(len(text) - 8)], "y": list(text[8:])}
        for name, text in plays.items()
    })  # fmt: skip
    data = prepared(data="plays.json", **NO_SPLIT)
    assert data.schema.task.name == "next_token"
    assert dict(zip(data.examples.clients, data.examples.labels)) == plays
    last_only = prepared(data="plays.json", task="classification", tokens="chars", **NO_SPLIT)
    assert len(last_only.y) == 42 and {"space", "question mark"} <= set(
        last_only.schema.task.classes
    )


@pytest.mark.parametrize("model, kind", [("lstm", "tokens"), ("linear", "text")])
def test_leafs_sent140(model, kind):
    def tweet(user, text):
        return ["1467810369", "Mon Apr 06 22:19:45 PDT 2009", "NO_QUERY", user, text]

    write_leaf(
        "tweets.json",
        {u: {"x": [tweet(u, "so good"), tweet(u, "so bad")], "y": [1, 0]} for u in "ab"},
    )
    data = prepared(data="tweets.json", model=model, **NO_SPLIT)
    assert [column.kind for column in data.schema.columns] == [kind]
    assert list(data.clients.names) == ["a", "b"] and data.y.tolist() == [1, 0, 1, 0]


@pytest.mark.slow
def test_a_language_model_warm_starts_a_classifier(train, fit):
    frame, sizes = sentences(60), {"model": "gru", "hidden_units": 8, "client_column": "site"}
    first = train(data=frame, tokens="words", rounds=1, **LANGUAGE, **sizes)
    second = fit(
        data=frame, label="y", warm_start=first.run_dir, rounds=1, learning_rate=1e-9, **sizes
    )
    assert_close(weights(second)[:-2], weights(first)[:-2])
    assert weights(second)[-1].shape == (2,)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"task": "next_token"}, "as --text_columns"),
        ({**LANGUAGE, "label": "y"}, "--label would be ignored"),
        ({**LANGUAGE, "model": "mlp"}, "cannot read tokens"),
        ({**LANGUAGE, "partition": "dirichlet"}, "deals by label"),
        ({**LANGUAGE, "threshold": 0.5}, "--threshold needs two classes"),
        ({"label": "y", "text_columns": "text"}, "leave 'site' out"),
        (
            {"label": "y", "model": "mlp", "sequence_length": 5},
            "--sequence_length would be ignored",
        ),
        ({"data": "iris"}, "needs a sequence"),
        ({"data": "synthetic", "tokens": "words"}, "--tokens would be ignored"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(fedtrain.UserError, match=message):
        prepared(**{"data": sentences(40), **options})
