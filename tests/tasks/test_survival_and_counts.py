"""Times to an event and counts under the SGD backends, against lifelines and scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import fedtrain
from fedtrain import UserError
from fedtrain.bridge import tf
from fedtrain.tasks.counts import EventCounts
from fedtrain.tasks.survival import Survival
from tests.studies.cohort import cohort, options_for, reference_fit, references

BACKENDS = [
    {"backend": "fedprox", "rounds": 30},
    *(
        pytest.param(options, marks=pytest.mark.slow)
        for options in (
            {
                "backend": "fedavg",
                "engine": "tff",
                "rounds": 30,
                "model": "mlp",
                "hidden_units": 16,
            },
            {"backend": "estimator", "steps": 500},
            {"backend": "parameter_server", "steps": 500, "num_workers": 1},
        )
    ),
]


def concordance(times, risks, events, clients):
    """Pools lifelines' counts of pairs over the clients."""
    references()
    from lifelines.utils.concordance import _concordance_summary_statistics as counted

    each = (
        counted(times[own], -risks[own], events[own])
        for own in (clients == c for c in set(clients))
    )
    right, tied, pairs = np.sum(list(each), axis=0)
    return (right + tied / 2) / pairs


@pytest.mark.parametrize("seed", range(4))
def test_the_c_index_equals_lifelines_over_pairs_within_a_client(seed):
    rng = np.random.default_rng(seed)
    times, events, clients = (
        rng.integers(8, size=90),
        rng.random(90) < 0.6,
        rng.integers(1 + seed, size=90),
    )
    outputs = rng.normal(-times / 5, 1).round(seed)[:, None]
    found = Survival(is_cox=True).score(np.column_stack([times, events, clients]), outputs)
    assert found["c_index"] == pytest.approx(concordance(times, outputs[:, 0], events, clients))


def test_the_intervals_cover_the_truth():
    rng = np.random.default_rng(0)

    def sums(rows):
        x, years = rng.normal(size=(rows, 1)), rng.uniform(1, 3, rows)
        lived = rng.exponential(np.exp(-x[:, 0]))
        y = np.column_stack([np.minimum(lived, years), lived < years, np.arange(rows) % 2])
        counts = np.column_stack([rng.poisson(years * np.exp(x[:, 0] / 2)), years])
        return Survival(is_cox=True).metric_sums(y, x), EventCounts().metric_sums(counts, x / 2)

    truths, names = [each.metrics() for each in sums(30_000)], ("c_index", "deviance")
    covered = [
        [
            s.intervals()[n][0] < t[n] < s.intervals()[n][1]
            for s, t, n in zip(sums(120), truths, names)
        ]
        for _ in range(120)
    ]
    assert (np.mean(covered, axis=0) > 0.89).all() and (np.mean(covered, axis=0) < 0.995).all()


def test_each_loss_has_its_gradient_and_is_that_of_the_metrics():
    rng = np.random.default_rng(0)
    survival = Survival((), (0.0, 1.0, 3.0, 4.0), (0.2, 0.5, 0.1))
    times = np.column_stack([[0, 0, 1, 1, 2.5, 2.5, 4, 9, 9], np.arange(9) % 2, np.zeros(9)])
    counts = np.column_stack([rng.poisson(3, 9), rng.uniform(1, 2, 9)])
    for task, y in ((survival, times), (EventCounts((), 2.0, 3.0), counts)):
        outputs = tf.constant(rng.normal(0, 0.5, (9, task.num_outputs)), tf.float32)
        with tf.GradientTape() as tape:
            tape.watch(outputs)
            losses, gradients = task.loss(tf.constant(y, tf.float32), outputs)
        np.testing.assert_allclose(gradients, tape.gradient(losses, outputs), atol=1e-6)
        loss = task.score(task.encode(y), outputs.numpy())["loss"]
        assert np.mean(losses) * task.loss_scale == pytest.approx(loss, rel=1e-5)
    # An event in the second interval has survived the first, and a censored row part of it too.
    expected = [0.2 + 0.75 * 0.5, 0.2 - np.log(1 - np.exp(-0.5))]
    losses = survival.loss(tf.constant(times[4:6], tf.float32), tf.zeros((2, 3)))[0]
    np.testing.assert_allclose(losses, expected, rtol=1e-6)


def training_options(model, options):
    test = cohort(1000, 1).dropna().reset_index(drop=True)
    data = {"data": cohort(2000), "test_data": test, "client_column": "site"}
    return test, options_for(model) | data | options


@pytest.mark.parametrize("options", BACKENDS, ids=str)
def test_survival_comes_close_to_cox(train, options):
    test, options = training_options("cox", options)
    result = train(**options)
    found = fedtrain.load_model(result.run_dir).predict(test, at_times="6,24")
    assert list(found) == ["risk", "survival_6", "survival_24"]
    outcomes = (test.months.to_numpy(), test.died.to_numpy(), test.site.to_numpy())
    ours = concordance(outcomes[0], found.risk.to_numpy(), *outcomes[1:])
    assert result.test["c_index"] == pytest.approx(ours)

    fit = reference_fit("cox", options["data"].drop(columns="site"))
    scaled = test.assign(platelets=test.platelets / 1e11, troponin=test.troponin * 1e5)
    risks = fit.predict_partial_hazard(scaled).to_numpy()
    assert ours > concordance(outcomes[0], risks, *outcomes[1:]) - 0.02
    gaps = found.iloc[:, 1:] - fit.predict_survival_function(scaled, [6, 24]).T.to_numpy()
    assert gaps.abs().mean().max() < 0.05


@pytest.mark.parametrize("options", BACKENDS, ids=str)
def test_counts_come_close_to_the_poisson_regression(train, options):
    test, options = training_options("poisson", options)
    result, scaled = (
        train(**options),
        test.assign(platelets=test.platelets / 1e11, troponin=test.troponin * 1e5),
    )
    model = fedtrain.load_model(result.run_dir)
    found = model.predict(test)
    np.testing.assert_allclose(found.prediction, found.rate * test.years)
    assert list(model.predict(test.drop(columns="years"))) == ["rate"]
    deviance = metrics.mean_poisson_deviance(test.falls, found.prediction)
    assert result.test["deviance"] == pytest.approx(deviance, rel=1e-5)
    best = reference_fit("poisson", options["data"]).predict(scaled, exposure=test.years)
    assert deviance < 1.1 * metrics.mean_poisson_deviance(test.falls, best)


def test_large_and_skewed_counts_do_not_diverge(train):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=600), "people": rng.lognormal(9, 2, 600)})
    frame["cases"] = rng.poisson(frame.people * np.exp(1.5 * frame.x - 4))
    result = train(data=frame, label="cases", exposure_column="people", rounds=60)
    rates = fedtrain.load_model(result.run_dir).predict(frame).rate
    assert np.polyfit(frame.x, np.log(rates), 1)[0] == pytest.approx(1.5, abs=0.25)


@pytest.mark.parametrize(
    "event, value", [(["no", "Yes"], None), ([1, 2], 2.0), (["lost", "Died"], "died")]
)
def test_events_are_read_as_people_write_them(fit, event, value):
    frame, options = cohort(), options_for("cox") | {"backend": "fedavg", "rounds": 1}
    coded = frame.assign(died=np.array(event)[frame.died])
    plain, other = fit(data=frame, **options), fit(data=coded, event_value=value, **options)
    assert plain.history[0]["train"] == other.history[0]["train"]


@pytest.mark.parametrize(
    "change, options, message",
    [
        ({"died": lambda f: f.died + 1}, {}, "holds '1', '2'.*--event_value=2"),
        ({}, {"event_value": "dead"}, "--event_value is 'dead', but 'died' holds"),
        ({"died": 0}, {}, "have no events"),
        ({"months": lambda f: f.months - 5}, {}, r"row \d+ has the time -"),
        ({"months": "2024-03-01"}, {}, "holds dates. A --query can"),
        ({}, {"event_column": None, "task": "survival"}, "needs --event_column"),
        ({}, {"event_column": "months"}, "--label and --event_column both name"),
        ({}, {"task": "regression"}, "--event_column would be ignored"),
        ({}, {"label_map": "1:2"}, "--label_map would be ignored"),
        ({}, {"label": "pressure", "event_column": None, "task": "counts"}, "needs whole numbers"),
        (
            {"years": 0},
            {"label": "falls", "event_column": None, "exposure_column": "years"},
            "exposure 0",
        ),
    ],
)
def test_bad_labels_are_refused(change, options, message):
    with pytest.raises(UserError, match=message):
        fedtrain.train(
            data=cohort().assign(**change), **{"label": "months", "event_column": "died"} | options
        )
