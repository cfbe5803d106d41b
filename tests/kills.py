"""Sends SIGKILL at chosen and random moments, and checks what the same command then makes.

    python -m tests.kills [--seed=0]

That is 50 kills in ten runs. test_faults.py keeps a few of them.
"""

import argparse
import collections
import json
import random
import tempfile
import time
from pathlib import Path

from tests import helpers

MODEL = ["--data=digits", "--model=mlp", "--dropout=0.1", "--checkpoint_every=7"]
FEDERATED = [*MODEL, "--stragglers=0.3", "--clients_per_round=5", "--rounds=150"]
CENTRAL = [*MODEL[:3], "--checkpoint_every=100", "--eval_every=100", "--steps=2000"]
RUNS = {
    "fedprox, compiled": ["--backend=fedprox", "--engine=compiled", *FEDERATED],
    "fedavg, SCAFFOLD": ["--algorithm=scaffold", "--server_optimizer=yogi", *FEDERATED],
    "fedavg, private": ["--engine=compiled", "--update_clip_norm=1", "--target_epsilon=50",
                        "--noise_seed=0", *FEDERATED],
    "fedprox, tff": ["--backend=fedprox", "--engine=tff", "--adaptive_mu", *FEDERATED],
    "fedavg, tff": ["--engine=tff", "--server_optimizer=adam", *FEDERATED],
    "fedavg, 2 workers": ["--num_workers=2", *FEDERATED],
    "estimator": ["--backend=estimator", *CENTRAL],
    "estimator, cluster": ["--backend=estimator", "--num_workers=1", *CENTRAL],
    "parameter_server": ["--backend=parameter_server", "--num_workers=1", *CENTRAL],
    "parameter_server, 2 ps": ["--backend=parameter_server", "--num_ps=2", *CENTRAL],
}  # fmt: skip
PARTIAL = {"checkpoint": "checkpoints/.step-*.partial", "export": ".export.partial/*"}


def kill_once(flags, run, moment, rng):
    """Returns the moment that was really hit: a write may end just before the signal arrives."""
    done = len(helpers.records(run))
    process = helpers.start(*flags, f"--run_dir={run}", log=run.with_suffix(".log"))
    try:
        if moment == "start":
            time.sleep(rng.uniform(0.5, 6))
        elif moment == "training":
            helpers.wait_for(lambda: len(helpers.records(run)) > done or process.poll() is not None)
            time.sleep(rng.uniform(0, 0.3))
        elif moment == "checkpoint":  # a write is over sooner than the children can be listed
            helpers.wait_for(lambda: len(helpers.records(run)) > done or process.poll() is not None)
        assert process.poll() is None, run.with_suffix(".log").read_text()
        family = helpers.family(process)
        while moment in PARTIAL and not any(run.glob(PARTIAL[moment])):
            assert process.poll() is None, run.with_suffix(".log").read_text()
            time.sleep(0.0002)
    finally:
        process.kill()
        process.wait()
    helpers.wait_for(lambda: helpers.all_gone(family), 30)
    return moment if moment not in PARTIAL or any(run.glob(PARTIAL[moment])) else "training"


def trial(flags, moments, folder, rng):
    """Kills one run at each moment, lets it finish and checks it. Returns the moments hit."""
    run, unbroken = folder / "killed", folder / "unbroken"
    hit = [kill_once(flags, run, moment, rng) for moment in moments]
    done = helpers.cli(*flags, f"--run_dir={run}", "--json")
    assert done.returncode == 0, done.stderr
    assert "damaged" not in done.stderr and not list(run.rglob("*.partial"))
    summary, steps = json.loads(done.stdout), [line["step"] for line in helpers.records(run)]
    if summary["engine"]:
        expected = json.loads(helpers.cli(*flags, f"--run_dir={unbroken}", "--json").stdout)
        helpers.assert_close(helpers.weights(run), helpers.weights(unbroken), atol=0)
        assert steps == list(range(1, expected["step"] + 1))
        assert summary["test"] == expected["test"]
    else:
        assert steps == sorted(set(steps))
        assert steps[-1] == summary["step"] == summary["options"]["steps"]
        assert summary["test"]["accuracy"] > 0.9
    return hit


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="a part of a run's name")
    args = parser.parse_args()
    rng, total = random.Random(args.seed), collections.Counter()
    for name in (name for name in RUNS if args.only in name):
        moments = [*rng.sample(["start", "training", "training", "checkpoint"], 4), "export"]
        with tempfile.TemporaryDirectory() as folder:
            hit = trial(RUNS[name], moments, Path(folder), rng)
        print(f"{name:24} recovered from kills in: {', '.join(hit)}", flush=True)
        total.update(hit)
    print(f"{total.total()} kills: {dict(total)}")


if __name__ == "__main__":
    main()
