"""A warm start takes over all that it should, and nothing twice."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import fedtrain
from tests.helpers import NO_SPLIT, assert_close, clients, exported_weights, slow, weights

PRIVATE = {"noise_multiplier": 1, "update_clip_norm": 0.1}


@pytest.mark.slow
@pytest.mark.parametrize(
    "label, second",
    [
        ("site", {"rounds": 1}),
        ("y", {"backend": "estimator", "steps": 1}),
        ("price", {"rounds": 1}),
        slow("site", {"backend": "parameter_server", "num_workers": 1, "steps": 1}),
    ],
    ids=["more classes", "as many classes", "numbers", "parameter server"],
)
def test_other_labels_keep_the_body_under_a_new_head(train, frame, label, second, caplog):
    model = {"model": "mlp", "hidden_units": 8}
    first = train(data=frame.drop(columns="site"), label="y", rounds=5, **model)
    other = frame.replace("no", "maybe").assign(price=np.arange(300) / 7)
    options = {"data": other, "label": label, "learning_rate": 1e-9, **model, **second}
    warm = train(warm_start=first.run_dir, **options)
    unused = {"y", "site", "price"} - {label}
    fresh = train(
        ignore_columns=unused,
        **{**options, "num_workers": None, "steps": None, "backend": "fedavg", "rounds": 1},
    )
    assert_close(exported_weights(warm), exported_weights(first)[:2] + exported_weights(fresh)[2:])
    assert warm.summary["classes"] == fresh.summary["classes"]
    assert "its body is kept, under a new head" in caplog.text


@pytest.mark.slow
def test_the_weights_of_crosses_are_kept_or_the_start_is_refused(train, frame):
    frame["y"] = (frame.colour == "red") ^ (frame.site == "north")
    options = {"data": frame, "label": "y"}
    crossed = {"backend": "estimator", "crosses": "colour:site", **options}
    first = train(steps=100, **crossed)
    warm = train(steps=1, learning_rate=1e-9, warm_start=first.run_dir, **crossed)
    assert warm.test["loss"] == pytest.approx(first.test["loss"])
    with pytest.raises(fedtrain.UserError, match="weights for --crosses"):
        train(warm_start=first.run_dir, rounds=1, **options)
    with pytest.raises(fedtrain.UserError, match="other feature columns"):
        train(warm_start=first.run_dir, backend="estimator", steps=1, **options)


def test_a_private_run_never_takes_over_spent_budget_or_noise_in_silence(train, fit):
    """Every client straggles and is dropped, so the weights are nothing but the noise."""
    options = {
        "data": clients(features=2000)[1],
        "stragglers": 1,
        "rounds": 1,
        **PRIVATE,
        **NO_SPLIT,
    }
    first = train(**options)
    shutil.copytree(first.run_dir / "export", "alone")
    for source in (first.run_dir, "alone"):
        with pytest.raises(fedtrain.UserError, match="already spent a privacy budget"):
            fit(warm_start=source, **options)

    # An export of the first release, apart from its run, does not say how it was trained.
    notes = Path("alone/assets.extra/fedtrain.json")
    notes.write_text(
        json.dumps({"format_version": 1, "schema": json.loads(notes.read_text())["schema"]})
    )
    noise, both = weights(first)[0].ravel(), weights(fit(warm_start="alone", **options))[0].ravel()
    assert abs(np.corrcoef(noise, both - noise)[0, 1]) < 0.1
