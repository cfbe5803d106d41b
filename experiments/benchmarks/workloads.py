"""The federated workloads, written to files that every contender reads."""

from __future__ import annotations

import dataclasses
import json
import os
from pathlib import Path
from unittest import mock

import numpy as np

from fedtrain import Config
from fedtrain.backends.federated.plans import Planner, PlanSettings
from fedtrain.federation.local import LocalFederation
from fedtrain.system.secret_draws import SecretDraws


@dataclasses.dataclass(frozen=True)
class Workload:
    model: str
    clients: int
    clients_per_round: int
    epochs: int
    batch: int
    rate: float
    rounds: int
    mu: float = 0.0
    synthetic: bool = False

    @property
    def flops_per_example(self) -> int:
        """Of the plain algorithm: each layer's product and two gradients, the first layer's one."""
        products = {
            "linear": [(60 if self.synthetic else 784) * 10],
            "mlp": [784 * 200, 200 * 200, 200 * 10],
            "cnn": [28 * 28 * 25 * 32, 14 * 14 * 25 * 32 * 64, 7 * 7 * 64 * 512, 512 * 10],
            "lstm": [0, 80 * (8 + 256) * 1024, 80 * (256 + 256) * 1024, 256 * 10],
        }[self.model]
        return 2 * (3 * sum(products) - products[0])


WORKLOADS = {
    "synthetic": Workload("linear", 30, 10, 20, 10, 0.01, rounds=20, mu=1.0, synthetic=True),
    "mlp": Workload("mlp", 100, 10, 1, 10, 0.05, rounds=20),
    "many": Workload("linear", 1000, 100, 1, 10, 0.03, rounds=20),
    "cnn": Workload("cnn", 100, 5, 1, 20, 0.05, rounds=5),
    "lstm": Workload("lstm", 40, 4, 1, 10, 0.8, rounds=5),
}


def _source(workload: Workload, fashion_mnist: str) -> dict[str, object]:
    if workload.model != "lstm":
        return {} if workload.synthetic else {"data": fashion_mnist, "partition": "iid"}
    # Each client has 50 rows of 80 random tokens, so there is nothing to learn.
    rng = np.random.default_rng(0)
    train, test = (
        (rng.integers(0, 80, (rows, 80)), rng.integers(0, 10, rows))
        for rows in (50 * workload.clients, 100)
    )
    return {"data": train, "test_data": test, "partition": "iid"}


# Preparing the data chooses TensorFlow's kernels through the environment. That is undone
# afterwards, so that each contender makes its own choice.
@mock.patch.dict(os.environ)
def write(workload: Workload, fashion_mnist: str, folder: Path) -> None:
    """Every contender gets the same clients, and the same cohort in each round."""
    prepared = LocalFederation.prepared(
        Config.from_options(
            num_clients=workload.clients,
            clients_per_round=workload.clients_per_round,
            validation_fraction=0,
            **_source(workload, fashion_mnist),
        )
    )
    data, config = prepared.data, prepared.config
    planner = Planner(config.select(PlanSettings), data.clients, SecretDraws(None))
    rows, test = data.clients.rows, data.test_examples
    cohorts = [
        [work.client for work in planner.plan(number).work]
        for number in range(1, workload.rounds + 1)
    ]
    folder.mkdir(parents=True, exist_ok=True)
    owners = np.repeat(np.arange(workload.clients), data.clients.sizes)
    np.savez(folder / "train.npz", x=data.x[rows], y=data.y[rows], client=owners)
    labels = data.schema.task.encode(test.labels)
    np.savez(folder / "test.npz", x=test.features[data.test], y=labels[data.test])
    each = workload.epochs * workload.flops_per_example
    flops = [each * int(data.clients.sizes[cohort].sum()) for cohort in cohorts]
    description = {**dataclasses.asdict(workload), "cohorts": cohorts, "flops": flops}
    (folder / "workload.json").write_text(json.dumps(description))
