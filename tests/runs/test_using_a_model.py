import csv
import io

import numpy as np
import pandas as pd
import pytest

import fedtrain
from fedtrain.runs import spreadsheet
from fedtrain.serving.exported import read_weights
from tests.helpers import assert_close, slow


def test_predict_takes_what_it_is_given(train, frame):
    frame["zip"] = np.where(frame.y == "yes", 8001, 3000)
    model = fedtrain.load_model(
        train(data=frame, label="y", categorical_columns="zip", rounds=5).run_dir
    )
    rows = frame[1:4].assign(colour=["mauve", None, "NA"], noise=None)
    rows.assign(zip=rows.zip.astype(float)).to_csv("new.csv", index=False)
    assert_close(
        model.predict("new.csv").probability_yes,
        model.predict(rows.assign(colour="")).probability_yes,
    )
    assert model.predict(frame[:0]).shape == (0, 3)
    with pytest.raises(fedtrain.UserError, match="no column 'colour'"):
        model.predict(frame.drop(columns="colour"))
    with pytest.raises(fedtrain.UserError, match="row 1: 'big' in column 'noise' is no number"):
        model.predict(frame.assign(noise="big"))
    with pytest.raises(fedtrain.UserError, match="trained on a table"):
        model.predict(np.zeros((2, 3)))


def test_a_headerless_run_predicts_with_or_without_label_or_header(train, frame):
    frame.to_csv("t.data", index=False, header=False)
    result = train(data="t.data", column_names=list(frame), label="y", rounds=2)
    model = fedtrain.load_model(result.run_dir)
    frame.drop(columns="y").to_csv("unlabelled.data", index=False, header=False)
    frame.iloc[:, ::-1].to_csv("headed.csv", index=False)
    for source in ("t.data", "unlabelled.data", "headed.csv"):
        assert model.predict(source).equals(model.predict(frame))


@pytest.mark.slow
@pytest.mark.parametrize("second", [{"rounds": 1}, {"backend": "estimator", "steps": 1}])
def test_warm_start_takes_the_weights_and_the_encoding(train, frame, second):
    model = {"label": "y", "model": "mlp", "hidden_units": 8}
    first = train(data=frame, rounds=10, **model)
    subset = frame[frame.colour != "blue"]
    warm = train(data=subset, warm_start=first.run_dir, learning_rate=1e-9, **model, **second)
    before, after = (
        fedtrain.load_model(r.run_dir).predict(frame).probability_yes for r in (first, warm)
    )
    assert_close(after, before)
    with pytest.raises(fedtrain.UserError, match="use the same model"):
        train(data=frame, label="y", warm_start=first.run_dir, **second)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options, target",
    [
        ({"eval_every": 2}, "rounds"),
        ({"backend": "estimator", "eval_every": 5}, "steps"),
        slow({"backend": "parameter_server", "num_workers": 1, "eval_every": 5}, "steps"),
    ],
)
def test_early_stopping_exports_the_best_model(train, options, target):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 40))
    options = {
        "data": (x, x[:, 0] + rng.normal(size=100) > 0),
        "validation_fraction": 0.4,
        "shuffle": False,
        **options,
    }
    result = train(early_stopping=3, run_dir="run", **options, **{target: 1000})
    losses = {r["step"]: r["validation"]["loss"] for r in result.history if "validation" in r}
    best = min(losses, key=losses.get)
    assert result.summary["stopped_early"]
    assert (result.summary["exported_step"], result.step) == (
        best,
        best + 3 * options["eval_every"],
    )
    assert_close(
        read_weights("run")["weights"],
        read_weights(train(**options, **{target: best}).run_dir)["weights"],
    )
    assert train(early_stopping=3, run_dir="run", **options, **{target: 2000}).step == result.step


def test_text_cannot_become_a_formula_and_negative_numbers_stay_numbers():
    frame = pd.DataFrame({"=a": ["=1+1", "@x", "-2", "-2+3", " +cmd", "a,b"], "n": [-1.5] * 6})
    rows = list(csv.reader(io.StringIO("".join(spreadsheet.csv_pieces([frame])))))
    assert [row[0] for row in rows] == ["'=a", "'=1+1", "'@x", "-2", "'-2+3", "' +cmd", "a,b"]
    assert rows[1][1] == "-1.5"
