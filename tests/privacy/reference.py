"""An independent composition of releases, and a table to train on."""

import collections

import dp_accounting
import numpy as np
import pandas as pd

ROW = {"privacy_unit": "row", "target_epsilon": 2}


def composed(releases, delta=1e-5):
    """Composes releases about one row with dp-accounting's accountant at its own defaults."""
    steps, accountant = collections.Counter(), dp_accounting.pld.PLDAccountant()
    for release in releases:
        steps[release.noise_multiplier, release.sampling_rate] += release.steps
    for (noise, rate), count in steps.items():
        event = dp_accounting.GaussianDpEvent(noise)
        accountant.compose(
            dp_accounting.PoissonSampledDpEvent(rate, event) if rate < 1 else event, count
        )
    return accountant.get_epsilon(delta - sum(release.delta for release in releases))


def patients(rows=4000, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": rng.normal(60, 12, rows).round(),
            "dose": rng.lognormal(-9, 0.5, rows),
            "change": rng.normal(0, 3000, rows).round(1),
            "ward": rng.choice(["heart", "lung", "skin"], rows),
            "smoker": rng.choice(["yes", "no"], rows, p=[0.3, 0.7]),
            "site": rng.choice(["east", "north", "south"], rows),
        }
    )
    score = (frame.age - 60) / 8 + frame.change / 3000 + (frame.ward == "heart") - 0.5
    frame["y"] = np.where(score > rng.logistic(size=rows), "ill", "well")
    frame.loc[::4, "dose"] = np.nan
    return frame
