"""Generated tables for each kind of task."""

import numpy as np
import pandas as pd

from fedtrain import answers
from fedtrain.federation import score_bins
from fedtrain.tasks.calibration import slope_and_intercept
from tests.helpers import slow

# Each backend that is not the quick one, with flags that make it a short run.
OTHER_BACKENDS = [
    slow({"backend": "fedavg", "engine": "tff", "rounds": 2}),
    slow({"backend": "fedavg", "num_workers": 1, "rounds": 2}),
    slow({"backend": "estimator", "steps": 20}),
    slow({"backend": "parameter_server", "steps": 20, "num_workers": 1}),
]


def tagged(rows=400, seed=0):
    """Three binary labels, two numeric ones on other scales, and a weight."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(rows, 3)).round(3), columns=["u", "v", "noise"])
    frame["kind"] = rng.choice(["p", "q"], rows)
    frame["calm"] = (frame.u > 0).astype(int)
    frame["loud"] = np.where(frame.v + (frame.kind == "p") > 0.5, "yes", "no")
    frame["rare"] = (frame.u + frame.v + rng.normal(size=rows) > 2).astype(int)
    frame["height"] = (170 + 10 * frame.u).round(2)
    frame["price"] = (1e6 + 1e5 * frame.v + 1e4 * rng.normal(size=rows)).round(1)
    frame["w"] = rng.integers(0, 4, rows)
    frame["site"] = rng.choice(["east", "north", "west"], rows)
    return frame


def only(frame, *labels):
    return frame[["u", "v", "noise", "kind", *labels]]


def readings(hours=200, sites=("a", "b"), seed=0, noise=0.05):
    """Hourly rows in which `level` follows the `push` of the hour before."""
    rng, parts = np.random.default_rng(seed), []
    for site in sites:
        push, level = rng.normal(size=hours), np.zeros(hours)
        for hour in range(1, hours):
            level[hour] = 0.8 * level[hour - 1] + push[hour - 1] + noise * rng.normal()
        when = pd.date_range("2024-01-29", periods=hours, freq="h").strftime("%Y-%m-%d %H:%M")
        columns = {"when": when, "site": site, "push": push.round(3)}
        parts.append(pd.DataFrame({**columns, "level": (50 + 10 * level).round(3)}))
    return pd.concat(parts, ignore_index=True)


FORECAST = {"label": "level", "time_column": "when", "client_column": "site", "window": 4}


def sentences(rows=240, seed=0):
    """Whether `dog` comes before `cat` is the label, so a bag of words cannot tell it."""
    rng, texts, labels = np.random.default_rng(seed), [], []
    for _ in range(rows):
        label = rng.choice(["chases", "flees"])
        pair = ["dog", "cat"] if label == "chases" else ["cat", "dog"]
        texts.append(" ".join([*rng.choice(["the", "big", "old"], rng.integers(3)), *pair]) + ".")
        labels.append(label)
    return pd.DataFrame({"text": texts, "y": labels, "site": rng.choice(["a", "b"], rows)})


def verses(rows=80, seed=0):
    """Runs of the cycle abcde, in which every character but the first is certain."""
    rng = np.random.default_rng(seed)
    texts = [("abcde" * 9)[rng.integers(5) :][: rng.integers(3, 30)] for _ in range(rows)]
    return pd.DataFrame({"text": texts, "site": rng.choice(["a", "b"], rows)})


LANGUAGE = {"task": "next_token", "text_columns": "text", "sequence_length": 12}


def total_in_bins(parts, min_count=None):
    """Adds up the metric sums of several sites by what they declare, as a coordinator would.

    Without a `min_count`, the bins are so fine that hardly any holds two scores.
    """

    def in_bins(part, bins):
        scores = part.ranking
        rows = len(scores.parts[0](0)[0]) if scores else 0
        return part.for_a_total(bins, np.ones(rows, bool), keeps_spread=True)

    def count(bins):
        return sum(in_bins(part, bins).ranking.subjects for part in parts)

    ranking = parts[0].ranking
    bins = (np.arange(2**18) / 2**18,) * ranking.columns if ranking else ()
    if ranking and min_count:
        bins = score_bins.find(count, ranking.columns, (), min_count)
    sent = [list(answers.fields(in_bins(part, bins), over=("subjects",))) for part in parts]
    total = {}
    for fields in zip(*sent):
        first, values = fields[0], [field.value for field in fields]
        if isinstance(first.value, answers.Summable):
            total[first.path] = first.value.from_sums(sum(value.to_sums() for value in values))
        elif not isinstance(first.rule, answers.Stays):
            total[first.path] = sum(values)
    sums = answers.replaced(in_bins(parts[0], bins), total)
    if not sums.can_be_recalibrated(1):
        return sums
    each = [part.ranking.recalibration_sums() for part in parts]
    return sums.recalibrated(slope_and_intercept(lambda at: sum(own(at) for own in each)))
