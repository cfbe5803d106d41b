"""Training without the export, the test and the report, which take most of a small run's time."""

import functools

import fedtrain
from fedtrain.backends import load_backend
from fedtrain.backends.federated.backend import FederatedBackend
from fedtrain.backends.federated.plans import Planner, PlanSettings
from fedtrain.federation.local import LocalFederation
from fedtrain.system.secret_draws import SecretDraws


def prepare(config):
    """Returns a run's data, and its config with every default resolved."""
    prepared = LocalFederation.prepared(config)
    return prepared.data, prepared.config


class TrainingOnly(fedtrain.Trainer):
    def _conclude(self, backend, federation, run, history, started):
        return {"engine": backend.config.engine, "step": history[-1]["step"]}


def fit(callbacks=(), **options):
    """Like fedtrain.train. It leaves checkpoints and records, and resumes from them."""
    config = fedtrain.Config.from_options(**options)
    load = functools.partial(load_backend, config.backend)
    return TrainingOnly(config, load, callbacks).fit()


def federation(**options):
    """A federated run's parts, checked and traced but not trained."""
    return FederatedBackend(
        LocalFederation.prepared(fedtrain.Config.from_options(**options))
    ).learner


def planner(**options):
    data, config = prepare(fedtrain.Config.from_options(**options))
    draws = SecretDraws(config.noise_seed)
    return Planner(config.select(PlanSettings), data.clients, draws)


def rows_of_steps(work):
    """For each step of a client's planned work, the rows of the data set in its batch."""
    rows, positions, sizes = work.batches
    return [rows[batch[:size]] for batch, size in zip(positions, sizes)]
