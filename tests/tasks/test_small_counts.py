"""What a run across sites stores of a table that has a count of a few patients."""

import dataclasses

import numpy as np
import pytest

from fedtrain.tasks import Classification, Multilabel
from fedtrain.tasks.scoring import Scoring, ScoringSettings


def results_of(tp, fp, fn, tn, task=Classification((0, 1), 1)):  # noqa: B008
    y, guess = (np.repeat(cells, [tp, fp, fn, tn]) for cells in ([1, 0, 1, 0], [1, 1, 0, 0]))
    outputs = np.float32(np.column_stack([1 - 2 * guess, 2 * guess - 1]))
    y = np.float32(np.column_stack([1 - y, y])) if isinstance(task, Multilabel) else np.int32(y)
    results = Scoring(task, ScoringSettings(None, None)).results(y, outputs)
    return dataclasses.replace(results, subjects_in_cells=results.sums.cells())


def test_a_table_without_a_small_count_is_exact():
    results = results_of(41, 13, 0, 52)
    assert results.metrics(True, min_count=5) == results.metrics(True)


@pytest.mark.parametrize("task", [Classification((0, 1), 1), Multilabel((0, 1))], ids=str)
def test_tables_that_differ_in_a_small_count_give_the_same_counts_and_shares(task):
    def stored(results):
        metrics = results.metrics(True, min_count=5)
        names = ("confusion_matrix", "per_class", "precision", "recall", "f1", "accuracy")
        shares = [metrics["intervals"].get(name) for name in names]
        return {name: metrics.get(name) for name in names} | {"intervals": shares}

    first, *others = (stored(results_of(42 - fn, 14 - fn, fn, 49 + fn, task)) for fn in (2, 3))
    assert others == [first]
    assert first["per_class"]["1"]["fn"] is None and first["per_class"]["1"]["tp"] == 40
    assert first["per_class"]["1"]["recall"] == pytest.approx(40 / 42.5)


def test_an_accuracy_does_not_count_a_few_mistakes():
    shown = {results_of(50, n, 0, 50 - n).metrics(min_count=5)["accuracy"] for n in range(1, 5)}
    assert shown == {0.975}


def test_many_rows_of_one_patient_are_a_small_count_too():
    results = results_of(41, 13, 8, 52)
    results = dataclasses.replace(
        results, subjects_in_cells=np.minimum(results.sums.cells(), [[9, 9], [1, 9], [0, 0]])
    )
    assert results.metrics(min_count=5)["confusion_matrix"] == [[50, 15], [10, 40]]


def test_a_sites_own_figures_rest_on_its_rarer_class_and_its_smallest_cell():
    behind = results_of(21, 2, 0, 0).sums.fewest_rows_behind()
    assert (behind["accuracy"], behind["auc"]) == (2, 2)
    behind = results_of(21, 2, 6, 20).sums.fewest_rows_behind()
    assert (behind["accuracy"], behind["precision"], behind["recall"]) == (22, 2, 2)
