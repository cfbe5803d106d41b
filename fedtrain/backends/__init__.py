"""The backends, by name. Each is imported only when it is used."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Sequence

from fedtrain.backends.cluster import spec
from fedtrain.backends.cluster.member import MemberTrainer
from fedtrain.config import Config
from fedtrain.config.scopes import FEDERATED_BACKENDS
from fedtrain.errors import UserError
from fedtrain.runs.callbacks import Callback
from fedtrain.system import stacks
from fedtrain.trainer import Backend, Trainer

BACKENDS = {
    "fedavg": "fedtrain.backends.federated.backend:FederatedBackend",
    "fedprox": "fedtrain.backends.federated.backend:FederatedBackend",
    "estimator": "fedtrain.backends.estimator.backend:EstimatorBackend",
    "parameter_server": "fedtrain.backends.parameter_server.backend:ParameterServerBackend",
    "newton": "fedtrain.backends.newton.backend:NewtonBackend",
}


def load_backend(name: str, across_sites: bool = False) -> type[Backend]:
    if across_sites and name in FEDERATED_BACKENDS:
        return pkgutil.resolve_name("fedtrain.backends.federated.remote.backend:RemoteBackend")
    if name == "estimator" and not stacks.IS_PINNED:
        raise UserError(stacks.needs_pinned("--backend=estimator", "--backend=parameter_server"))
    return pkgutil.resolve_name(BACKENDS[name])


def create_trainer(config: Config, callbacks: Sequence[Callback] = ()) -> Trainer:
    """Returns a Trainer for `config.backend`. Nothing is read or written before its `fit`."""
    load = functools.partial(load_backend, config.backend)
    role = spec.from_environment(config)
    if role and role.task != spec.CHIEF:
        return MemberTrainer(config, load, role)
    return Trainer(config, load, callbacks)
