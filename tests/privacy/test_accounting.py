"""Epsilon, held against dp-accounting's own accountant."""

import itertools

import dp_accounting
import pytest

from fedtrain.privacy import accounting
from fedtrain.privacy.accounting import Release
from fedtrain.privacy.budget import Budget, BudgetSettings
from tests.privacy.reference import composed

TRAINING = [
    Release("profile", "train", 9.0, delta=1e-8),
    Release("training", "train", 1.1, 0.01, 300),
]
TEST = [Release("evaluation", "test", 5.0)]
VALIDATION = [Release("evaluation", "validation", 12.0)] * 3


def test_a_row_spends_only_in_its_own_part():
    each = [composed(part) for part in (TRAINING, TEST, VALIDATION)]
    assert accounting.epsilon(TRAINING + TEST + VALIDATION, 1e-5) == pytest.approx(
        max(each), rel=2e-3
    )
    assert accounting.epsilon(VALIDATION + TEST, 1e-5) == pytest.approx(each[1], rel=2e-3)
    assert accounting.epsilon([], 1e-5) == 0 and accounting.epsilon(TRAINING, 1e-9) == float("inf")


def test_over_several_studies_a_row_may_be_in_the_worst_part_of_each():
    other = [[Release("training", "train", 0.8, 0.002, 500)], [Release("evaluation", "test", 4.0)]]
    studies = [[TRAINING, TEST], other]
    worst = max(composed(first + second) for first, second in itertools.product(*studies))
    ours = accounting.total_epsilon([sum(parts, []) for parts in studies], 1e-5)
    assert worst <= ours < 1.15 * worst < composed(sum(sum(studies, []), []))


@pytest.mark.parametrize("epsilon, rows", [(0.2, 30_000), (3, 900), (50, 200), (2000, 200)])
def test_a_plan_spends_just_under_its_target(epsilon, rows):
    settings = BudgetSettings("train", epsilon, None, 1e-5, 0.2, None, 100, 1, None, 10)
    plan = Budget(settings, rows).planned(["train", "test"], 10)
    for part in ("train", "test"):
        releases = [release for release in plan if release.rows == part]
        assert 0.99 * epsilon < accounting.epsilon(releases, 1e-5) <= epsilon
        assert epsilon > 10 or 0.99 * epsilon < composed(releases) <= epsilon


def test_very_little_noise_is_bounded_by_the_renyi_accountant():
    step = dp_accounting.PoissonSampledDpEvent(0.01, dp_accounting.GaussianDpEvent(0.25))
    accountant = dp_accounting.rdp.RdpAccountant([2, 3]).compose(step, 10)
    ours = accounting.epsilon([Release("training", "train", 0.25, 0.01, 10)], 1e-5)
    assert ours == pytest.approx(accountant.get_epsilon(1e-5))
