"""A run resumes from a folder in which something is missing, out of reach, or too new."""

import os
from pathlib import Path

from tests.helpers import assert_close, clients, exported_weights

RUN = {"data": clients((20, 30))[1], "checkpoint_every": 2, "eval_every": 1, "run_dir": "run"}


def test_the_best_model_is_rolled_back_with_the_checkpoint(train):
    options = {**RUN, "early_stopping": 9}
    expected = exported_weights(train(rounds=4, **options))
    assert train(rounds=8, **options).summary["exported_step"] == 8
    os.remove("run/summary.json")
    for step in (6, 8):
        Path(f"run/checkpoints/step-{step:08d}.npz").write_bytes(b"")
    resumed = train(rounds=4, **options)
    assert resumed.summary["exported_step"] == 4
    assert_close(exported_weights(resumed), expected, atol=0)


def test_only_the_best_models_that_a_checkpoint_needs_are_kept(fit, caplog):
    fit(rounds=9, early_stopping=9, **RUN)
    best = sorted(path.name for path in Path("run/checkpoints").glob("best*"))
    assert best == ["best-00000004.npz", "best-00000006.npz", "best-00000008.npz", "best.npz"]
    fit(rounds=10, early_stopping=9, **RUN)
    assert "missing" not in caplog.text
    for path in Path("run/checkpoints").glob("best*"):
        path.unlink()
    fit(rounds=11, early_stopping=9, **RUN)
    assert "The best model so far, of round 10, is missing" in caplog.text
