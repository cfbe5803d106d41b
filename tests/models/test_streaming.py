import numpy as np
import pytest
from sklearn import metrics as sk

from fedtrain import StreamingMetrics
from fedtrain.bridge import tf

LABELS = [1] * 3 + [0] + [1] * 2 + [0] * 19
PREDICTIONS = [1] * 3 + [1] + [0] * 2 + [0] * 19


def check(values, updates):
    scores = [float(values[name]) for name in ("accuracy", "precision", "recall", "f1")]
    assert scores == pytest.approx([0.88, 0.75, 0.6, 2 / 3])
    assert [int(values[name][1]) / updates for name in ("tp", "fp", "fn", "tn")] == [3, 1, 2, 19]


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "function"])
def test_a_read_includes_the_update(wrap):
    metrics = StreamingMetrics()
    both = wrap(lambda a, b: (metrics.update(a, b), metrics.result()))
    for updates in range(1, 50):
        for values in both(tf.constant(LABELS), tf.constant(PREDICTIONS)):
            check(values, updates)


@pytest.mark.parametrize("fed", [False, True], ids=["constants", "placeholders"])
def test_a_read_includes_the_update_in_a_v1_graph(fed):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        data = (LABELS, PREDICTIONS)
        inputs = [v1.placeholder(tf.int32, [None]) if fed else tf.constant(d) for d in data]
        metrics = StreamingMetrics()
        update, result = metrics.update(*inputs), metrics.result()
        session.run(v1.local_variables_initializer())
        for updates in range(1, 300):
            check(session.run(update, dict(zip(inputs, data)) if fed else None), updates)
            check(session.run(result), updates)


def test_nothing_seen_gives_zero():
    metrics = StreamingMetrics()
    assert float(metrics.update([0], [0])["precision"]) == 0
    metrics.reset()
    assert not any(np.any(value) for value in metrics.result().values())


def test_the_macro_mean_equals_scikit_learn():
    labels, predictions = np.random.default_rng(0).integers(0, 4, (2, 90))
    metrics = StreamingMetrics(5)
    metrics.update(labels[:7], predictions[:7])
    values = metrics.update(labels[7:], predictions[7:])
    expected = sk.precision_recall_fscore_support(labels, predictions, average="macro")[:3]
    assert [float(values[name]) for name in ("precision", "recall", "f1")] == pytest.approx(
        expected
    )
