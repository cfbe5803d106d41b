"""Audits privacy per row: how well can an attacker tell whether one planted row was used?

Training, the statistics and the test are each run many times, with the row and with a blank in its
place. The attacker knows all other rows, sees all that the client sends, and guesses. How often it
is right gives a lower bound on epsilon (Jagielski et al., 2020), with 95% confidence. The same is
done with less noise than there should be, to show that the audit would notice.
"""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Callable

import common
import numpy as np
import pandas as pd
from scipy import stats

import fedtrain
from fedtrain.backends.federated.backend import FederatedBackend
from fedtrain.backends.federated.exchange import Exchange
from fedtrain.federation.evaluation import Model
from fedtrain.federation.local import LocalFederation
from fedtrain.federation.private import profile
from fedtrain.federation.private.evaluation import NoisyEvaluation
from fedtrain.federation.private.measures import AddUpWithNoise
from fedtrain.federation.private.noisy_question import simulated_accounts
from fedtrain.privacy import accounting
from fedtrain.runs.directory import RunDirectory
from fedtrain.system.secret_draws import SecretDraws

EPSILON, DELTA, ROWS = 2.0, 1e-5, 600
OPTIONS = {"privacy_unit": "row", "target_epsilon": EPSILON, "num_clients": 1, "rounds": 2}
OPTIONS |= {"validation_fraction": 0, "profile_share": 0.5}
# This takes whether the row is there and the source of the noise, and gives the attacker's score.
Trial = Callable[[bool, SecretDraws], float]


class ScaledDraws(SecretDraws):
    """Has only a share of the noise."""

    def __init__(self, seed: int, share: float) -> None:
        super().__init__(seed)
        self.share = share

    def normal(self, *arguments: object) -> np.ndarray:
        return self.share * super().normal(*arguments)

    def many_normal(self, *arguments: object) -> np.ndarray:
        return np.float32(self.share) * super().many_normal(*arguments)


def prepared(**options: object) -> LocalFederation:
    return LocalFederation.prepared(fedtrain.Config.from_options(**OPTIONS, **options))


def table(is_planted: bool) -> pd.DataFrame:
    """The planted row has an extreme number and a category of its own. The blank has no label."""
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(
        {"x": rng.normal(50, 9, ROWS), "ward": "east", "y": rng.choice([*"ab"], ROWS)}
    )
    rows.loc[0] = [1e6, "rare", "a" if is_planted else None]
    return rows


def training() -> tuple[Trial, float]:
    """The planted row alone has the last input, and the score is how far that weight has moved."""
    x, worlds = np.random.default_rng(0).normal(size=(ROWS, 3)) * [1, 1, 0], {}
    x[0] = [0, 0, 100]
    for is_planted in (False, True):
        y = np.append(1 if is_planted else 2, np.arange(1, ROWS) % 2)
        steps = {"sampling_rate": 0.5, "learning_rate": 1e-4, "test_fraction": 0, "classes": "0,1"}
        backend = FederatedBackend(prepared(data=(x, y), **steps))
        worlds[is_planted] = backend.learner, backend.engine()

    def trial(is_planted: bool, draws: SecretDraws) -> float:
        learner, engine = worlds[is_planted]
        learner.secret_draws.key, learner.secret_draws.many_normal = draws.key, draws.many_normal
        state = engine.initial_state()
        for number in (1, 2):
            exchange = Exchange(learner, learner.planner.plan(number), learner.client_states())
            state, _ = engine.train_round(state, exchange)
        return state.weights[0][2] @ [-1, 1]

    return trial, accounting.epsilon([worlds[True][0].planner.budget(0).training(4)], DELTA)


def by_likelihood(worlds: dict[bool, LocalFederation], ask: Callable[..., object]) -> Trial:
    """Scores all the answers by their likelihood ratio, which no other attack can beat."""

    def trial(is_planted: bool, draws: SecretDraws) -> float:
        federation, scores = worlds[is_planted], []
        simulated_accounts(federation).draws = draws

        def collect(question: object, clients: None = None) -> object:
            found = LocalFederation.collect(federation, question)
            if not isinstance(question, AddUpWithNoise):
                scores.append(1e9 * ("rare" in found.total.categories["ward"]))
                return found
            exact = (question.noisy_answer(w.pooled, ScaledDraws(0, 0)) for w in worlds.values())
            without, present = (each.values[0].astype(float) for each in exact)
            sizes = [measure.size(federation) for measure in question.measures]
            offset = found.total.values[0] - (without + present) / 2
            scores.append(offset * (present - without) @ np.repeat(question.shares, sizes))
            return found

        federation.collect = collect
        ask(federation)
        return sum(scores)

    return trial


def statistics() -> tuple[Trial, float]:
    worlds = {
        each: prepared(data=table(each), label="y", test_fraction=0) for each in (False, True)
    }
    types = LocalFederation().type_rows(worlds[True].config, None)[0]
    for federation in worlds.values():  # That would open new accounts, with other noise.
        federation.agree_on_budget = lambda config: None
    [budget] = simulated_accounts(worlds[True]).budgets("train")
    stated = accounting.epsilon([budget.statistics("train", names_values=True)], DELTA)
    return by_likelihood(worlds, lambda own: profile.statistics(own, types, ["x", "ward"])), stated


class SurelyWrong(Model):
    """Is wrong about the planted row alone, and as sure of it as can be."""

    round = 1

    def outputs(self, client: object, part: str) -> np.ndarray:
        return np.outer(client.numbers("x", part) > 1e3, [0, 50]).astype(np.float32)


def evaluation() -> tuple[Trial, float]:
    options = {"data": table(True)[1:], "label": "y", "accept_differences": "x"}
    worlds = {each: prepared(**options, test_data=table(each)) for each in (False, True)}

    def test(federation: LocalFederation) -> None:
        with tempfile.TemporaryDirectory() as folder:
            scored = NoisyEvaluation(federation, SurelyWrong(), RunDirectory(folder))
            scored.results("test", federation.schema.task)

    [budget] = simulated_accounts(worlds[True]).budgets("test")
    return by_likelihood(worlds, test), accounting.epsilon([budget.statistics("test")], DELTA)


def lower_bound(without: np.ndarray, present: np.ndarray) -> float:
    """Chooses a threshold on half the runs, and bounds epsilon by the guesses on the other half."""

    def bounds(without: np.ndarray, present: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        false, true = ((each[:, None] > thresholds).sum(axis=0) for each in (without, present))
        most_false = stats.beta.ppf(0.975, false + 1, np.maximum(len(without) - false, 1e-9))
        least_true = stats.beta.ppf(0.025, np.maximum(true, 1e-9), len(present) - true + 1)
        return np.log(np.maximum(least_true - DELTA, 1e-9) / most_false)

    thresholds = np.quantile(without[::2], np.linspace(0.5, 1, 101)) + 1e-12
    best = thresholds[bounds(without[::2], present[::2], thresholds).argmax()]
    return max(0.0, bounds(without[1::2], present[1::2], np.array([best]))[0])


def main() -> None:
    args = common.arguments("privacy-audit", __doc__)
    logging.getLogger("fedtrain").setLevel(logging.ERROR)
    runs = 120 if args.quick else 2000
    shares = {"its noise": 1, "no noise": 0} | ({} if args.quick else {"a quarter of it": 0.25})
    for stage in (training, statistics, evaluation):
        trial, stated = stage()
        print(f"{stage.__name__}: the stated epsilon is {stated:.2f}")
        for name, share in shares.items():
            without, present = (
                np.array([trial(each, ScaledDraws(2 * n + each, share)) for n in range(runs)])
                for each in (False, True)
            )
            print(f"{stage.__name__} with {name}: at least {lower_bound(without, present):.2f}")


if __name__ == "__main__":
    main()
