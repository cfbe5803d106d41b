"""Refuses what cannot work across sites, as early as it can be known."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from fedtrain.config import OPTIONS, Config
from fedtrain.config.common import READING_OPTIONS
from fedtrain.config.scopes import FEDERATED_BACKENDS
from fedtrain.config.sites import SiteSettings
from fedtrain.data import defaults, splits
from fedtrain.data.rows import PARTS, Part
from fedtrain.data.schema import Schema
from fedtrain.errors import UserError
from fedtrain.federation.base import Conflict
from fedtrain.federation.part_sizes import OwnSizes
from fedtrain.migrations import reading
from fedtrain.runs.directory import RunDirectory
from fedtrain.sites.messages import FEWEST_IN_A_SUM
from fedtrain.system.refusals import refuse_in_a_new_run
from fedtrain.tasks import thresholds
from fedtrain.tasks.metrics import BUILT_IN, CUSTOM_LOSS, Selection
from fedtrain.trainer import warm_start_problems

_NEEDS_MIN_SITES = "so serve and every join must allow totals of fewer with --min_sites"
_ONE_CLIENT = "each site is one client"
_REFUSED = {
    **dict.fromkeys(
        {"data", "test_data", "validation_data", *READING_OPTIONS} - {"accept_differences"},
        "each site gives that to join, for its own files",
    ),
    **dict.fromkeys(
        ("synthetic_alpha", "synthetic_beta", "synthetic_iid"), "the sites bring their own rows"
    ),
    **dict.fromkeys(
        ("client_column", "num_clients", "dirichlet_alpha", "shards_per_client"), _ONE_CLIENT
    ),
    "num_workers": "the sites do the training",
    "buffer_size": "asynchronous rounds are only simulated",
    "speed_spread": "the sites have their real speeds",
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
    "engine": (("auto", "sites"), "the rounds run at the sites"),
    "backend": ((*FEDERATED_BACKENDS, "newton"), "it needs the rows in one place"),
}
# These options describe a served run.
SERVED = [name for name in OPTIONS if name not in _REFUSED and name not in ("partition", "engine")]


def check_options(options: Mapping[str, object], command: str = "serve") -> None:
    """Refuses the options that a coordinator cannot give."""
    for name, value in options.items():
        if name in _REFUSED and not (name in _SWITCHES and _is_off(name, value)):
            raise UserError(f"{command} cannot take --{name}: {_REFUSED[name]}. Remove it.")
        if name in _FIXED and OPTIONS[name].checked(name, value) not in _FIXED[name][0]:
            raise UserError(
                f"{command} cannot take --{name}={value}: {_FIXED[name][1]}. Remove it."
            )


def config_from(options: Mapping[str, object]) -> Config:
    check_options(options)
    return for_sites(Config.from_options(**options))


def for_sites(config: Config) -> Config:
    for name in ("baselines", "local_layers", "finetune_epochs"):
        if getattr(config, name) and (config.test_clients or config.split == "clients"):
            raise UserError(f"--{name} needs each tested site to have trained; remove it.")
    if "pooled" in config.baselines:
        raise UserError("serve cannot take --baselines=pooled: the rows stay apart. Use local.")
    if config.select_by and Selection.of(config.select_by).metric not in (*BUILT_IN, CUSTOM_LOSS):
        raise UserError(
            "serve cannot --select_by one of --metrics, whose figures are each site's own."
        )
    engine = "sites" if config.federated else config.engine
    return dataclasses.replace(config, engine=engine, partition="files")


def parts_of(config: Config, sites: Sequence[str]) -> dict[str, Part]:
    """Returns the part that each site is in, as a simulation would hold its clients out."""
    if not (config.test_clients or config.split == "clients"):
        return dict.fromkeys(sites, "train")
    settings = dataclasses.replace(
        config.select(splits.SplitSettings), test_fraction=defaults.test_share(config)
    )
    if config.split != "clients":  # The other sites hold out rows of their own.
        settings = dataclasses.replace(settings, split="rows", validation_share=0)
    found = splits.split(settings, np.arange(len(sites)), clients=pd.Categorical(sites))
    return {sites[number]: part for part in PARTS for number in getattr(found, part)}


def _is_off(name: str, value: object) -> bool:
    return not OPTIONS[name].checked(name, value)


def with_defaults(config: Config, earlier: Schema | None, run: RunDirectory | None) -> Config:
    """Resolves the defaults that need no site. `earlier` is the schema of a --warm_start."""
    config = config.with_defaults(clients_per_round=run and run.stored_setting("clients_per_round"))
    if earlier:
        if not reading.can_be_read_anew(earlier):
            raise UserError(
                f"--warm_start names {config.warm_start}, whose cells are read as an earlier "
                "release did, and sites cannot do that. Train it anew, or continue it with train."
            )
        if any(column.encoder for column in earlier.columns) and not config.text_encoder:
            raise UserError("The --warm_start run has a --text_encoder; give it to serve too.")
        config = defaults.continuing(config, earlier)
    return defaults.with_pinned_encoder(config.resolved())


def check_before_waiting(config: Config, settings: SiteSettings, invited: Sequence[str]) -> None:
    """Makes all the checks of a new study that need nothing but the names of the invited sites."""
    sites = sum(part == "train" for part in parts_of(config, invited).values())
    check_numbers(config, settings, sites, len(invited))
    if not (config.federated and config.purpose == "train"):
        return
    from fedtrain.backends.federated.remote import backend  # That loads TensorFlow.

    refuse_in_a_new_run(*warm_start_problems(config))
    chooses_sites = backend.check_before_waiting(
        config.with_defaults(clients_per_round=sites), sites
    )
    if chooses_sites and not settings.min_sites:
        raise UserError(f"--algorithm chooses the sites of a round itself, {_NEEDS_MIN_SITES}.")


def check_numbers(config: Config, settings: SiteSettings, sites: int, all_sites: int) -> None:
    """Holds the flags against the number of `sites` that train, out of `all_sites`."""
    min_sites, reports = settings.min_sites or all_sites, sites
    if config.federated:
        config = defaults.with_cohort_size(config.with_defaults(clients_per_round=sites), sites)
        count = config.clients_per_round
        reports = count - (config.straggler_policy == "drop") * round(config.stragglers * count)
    if sites < min_sites <= all_sites:
        raise UserError(
            f"With sites held out, {sites} of the {all_sites} train, {_NEEDS_MIN_SITES}={sites}. "
            "The test then shows the totals of the tested sites alone."
        )
    if min_sites > sites:
        raise UserError(f"--min_sites is {min_sites}, but there are {sites} sites; lower it.")
    if settings.secure_aggregation:
        for problem in _against_masks(config, min(min_sites, reports), sites):
            raise UserError(
                f"--secure_aggregation {problem}, or give serve and every join "
                "--secure_aggregation=false, which shows the coordinator each site's own sums."
            )
    if reports < min_sites:
        raise UserError(
            f"Under --clients_per_round and --stragglers, a round has {reports} of the {sites} "
            f"sites, {_NEEDS_MIN_SITES}={reports}."
        )


def _against_masks(config: Config, fewest: int, sites: int) -> Iterator[str]:
    needs = f"needs {FEWEST_IN_A_SUM} sites in each total"
    if sites < FEWEST_IN_A_SUM:
        yield f"{needs}, but there are {sites}; invite more"
    if fewest < FEWEST_IN_A_SUM:
        yield f"{needs}; raise --min_sites and --clients_per_round, lower --stragglers"
    if config.client_effects:
        yield "hides each site's own sums, which --client_effects shows; remove that"
    if config.aggregator != "mean":
        yield "hides the single updates that --aggregator needs; remove that"


def check_parts(config: Config, sizes: Mapping[str, OwnSizes]) -> None:
    """Holds the flags against how the sites have split their rows."""
    weighted = {
        site: "weights w" if own.has_weights else "no weights" for site, own in sizes.items()
    }
    Conflict.check("The rows have", weighted, "give all or none")
    if config.test_fraction and all(own.has_test_set for own in sizes.values()):
        raise UserError("--test_fraction would be ignored: every site has a test set. Remove it.")
    needs_validation = config.early_stopping or thresholds.is_chosen_later(config.threshold)
    if needs_validation and not any(own.rows.get("validation") for own in sizes.values()):
        raise UserError(
            f"--{'early_stopping' if config.early_stopping else 'threshold'} needs a validation, "
            "but no site has --min_count rows for it; raise --validation_fraction."
        )
