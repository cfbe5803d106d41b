"""Refuses what cannot work across sites, before anyone has to wait."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Iterator, Mapping

from fedtrain.config import OPTIONS, Config
from fedtrain.config.common import READING_OPTIONS
from fedtrain.config.scopes import FEDERATED_BACKENDS
from fedtrain.config.sites import SiteSettings
from fedtrain.errors import UserError
from fedtrain.sites.messages import FEWEST_IN_A_SUM
from fedtrain.tasks.metrics import BUILT_IN, CUSTOM_LOSS, Selection

log = logging.getLogger(__name__)

_ONE_CLIENT = "each site is one client"
_REFUSED = {
    **dict.fromkeys(
        ("data", "test_data", "validation_data", *READING_OPTIONS),
        "each site gives that to join, for its own files",
    ),
    **dict.fromkeys(
        ("synthetic_alpha", "synthetic_beta", "synthetic_iid"), "the sites bring their own rows"
    ),
    **dict.fromkeys(
        ("client_column", "num_clients", "dirichlet_alpha", "shards_per_client"), _ONE_CLIENT
    ),
    "test_clients": "every site trains; one that only tests can run evaluate on the export",
    "num_workers": "the sites do the training",
    "noise_seed": "noise that can be repeated protects no site",
    "open_ports": "its one port admits only the invited sites",
    "tff_aggregator": "that needs TensorFlow Federated; see --secure_aggregation",
    "track_dissimilarity": "the sites would have to show their gradients",
}
# Of those, these may be given as false.
_SWITCHES = ("open_ports", "track_dissimilarity")
# These may be given only with the value that they have across sites anyway.
_FIXED = {
    "partition": (("files",), _ONE_CLIENT),
    "split": (("rows", "time"), "each site holds out rows of its own"),
    "engine": (("auto", "sites"), "the rounds run at the sites"),
    "backend": (FEDERATED_BACKENDS, "it needs the rows in one place"),
}
# These options describe a served run.
SERVED = [name for name in OPTIONS if name not in _REFUSED and name not in ("partition", "engine")]


def config_from(options: Mapping[str, object]) -> Config:
    for name, value in options.items():
        if name in _REFUSED and not (name in _SWITCHES and _is_off(name, value)):
            raise UserError(f"serve cannot take --{name}: {_REFUSED[name]}. Remove it.")
        if name in _FIXED and OPTIONS[name].checked(name, value) not in _FIXED[name][0]:
            raise UserError(f"serve cannot take --{name}={value}: {_FIXED[name][1]}. Remove it.")
    config = Config.from_options(**options)
    if "pooled" in config.baselines:
        raise UserError("serve cannot take --baselines=pooled: the rows stay apart. Use local.")
    if config.select_by and Selection.of(config.select_by).metric not in (*BUILT_IN, CUSTOM_LOSS):
        raise UserError(
            "serve cannot --select_by one of --metrics, whose figures are each site's own."
        )
    return dataclasses.replace(config, engine="sites", partition="files")


def _is_off(name: str, value: object) -> bool:
    return not OPTIONS[name].checked(name, value)


def check_numbers(config: Config, settings: SiteSettings, sites: int) -> None:
    """Holds the flags against the number of sites. `config` has its cohort's size settled."""
    if (settings.min_sites or 0) > sites:
        raise UserError(
            f"--min_sites is {settings.min_sites}, but there are {sites} sites; lower it."
        )
    for problem in _against_masks(config, settings, sites) if settings.secure_aggregation else ():
        raise UserError(f"--secure_aggregation {problem}.")


def _against_masks(config: Config, settings: SiteSettings, sites: int) -> Iterator[str]:
    needs = f"needs {FEWEST_IN_A_SUM} sites in each round"
    if sites < FEWEST_IN_A_SUM:
        yield f"{needs}, but there are {sites}; invite more"
    if (settings.min_sites or sites) < FEWEST_IN_A_SUM:
        yield f"{needs}; raise --min_sites"
    if _reports(config) < FEWEST_IN_A_SUM:
        yield f"{needs}; raise --clients_per_round, or lower --stragglers"
    if config.aggregator != "mean":
        yield "hides the single updates that --aggregator needs; remove one of them"
    if config.private and (config.clients_per_round < sites or _reports(config) < sites):
        yield (
            f"{needs}, and differential privacy samples each site on its own; set "
            f"--clients_per_round={sites}, and drop no stragglers"
        )


def _reports(config: Config) -> int:
    count, drops = config.clients_per_round, config.straggler_policy == "drop"
    return count - drops * round(config.stragglers * count)


def warn_of_no_spare_site(config: Config, settings: SiteSettings) -> None:
    if settings.secure_aggregation and _reports(config) == FEWEST_IN_A_SUM:
        log.warning(
            "With three sites in a round, --secure_aggregation cannot go on while one is away."
        )
