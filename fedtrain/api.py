"""The functions that scripts call."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fedtrain.backends import create_trainer
from fedtrain.backends.cluster import spec
from fedtrain.config import OPTIONS, Config, sites
from fedtrain.config.options import text
from fedtrain.errors import RunError, UserError, first_line, suggestion
from fedtrain.federation.local import LocalFederation
from fedtrain.reports.comparison import Comparison, compare
from fedtrain.runs import sweeps
from fedtrain.runs.callbacks import Callback
from fedtrain.runs.directory import RunDirectory
from fedtrain.runs.result import Result
from fedtrain.shipping.model import Predictor
from fedtrain.sites import require_flower
from fedtrain.system import kernels, memory, references, reuse
from fedtrain.system.refusals import refuse_in_a_new_run
from fedtrain.trainer import Trainer, warm_start_problems

if TYPE_CHECKING:
    from fedtrain.backends.federated.engines.tff_engine import TffEngine

log = logging.getLogger(__name__)


def train(*, callbacks: Sequence[Callback] = (), **options: object) -> Result:
    """Trains one model. The options are the flags, by name.

    `data` and `test_data` may also be a DataFrame, a structured array, `(x, y)` or
    `(x, y, client)`, and `model` a function `(input_shape, num_outputs) -> tf.keras.Model`.
    """
    return create_trainer(Config.from_options(**options), callbacks).fit()


def load_model(
    run_dir: str | os.PathLike[str], model: str | Callable[..., object] | None = None
) -> Predictor:
    """Opens a finished run's model, which has `predict`, `evaluate`, `encode` and `export`.

    `keras_model` and `export` need `model` if the run's was a Python object, or its file has moved.
    """
    return Predictor(os.fspath(run_dir), model)


@contextlib.contextmanager
def learning_process(**options: object) -> Iterator[TffEngine]:
    """Yields a run's TFF LearningProcess, for a loop of your own. Nothing is written to disk.

        with fedtrain.learning_process(backend="fedprox") as federation:
            state = federation.process.initialize()
            for number in range(1, 11):
                state = federation.process.next(state, federation.client_data(number)).state
            print(federation.evaluate(state)["accuracy"])

    TFF's worker runs for as long as the block does.
    """
    if options.setdefault("engine", "tff") != "tff":
        raise UserError("A LearningProcess runs on engine='tff'; remove engine.")
    prepared = LocalFederation.prepared(Config.from_options(**options))
    data, config = prepared.data, prepared.config
    from fedtrain.backends.federated import compatibility
    from fedtrain.backends.federated.engines.tff_engine import Computations, TffEngine, TffSettings
    from fedtrain.backends.federated.learner import FederatedData, Learner

    refuse_in_a_new_run(*warm_start_problems(config))
    learner = Learner(config, data.schema, FederatedData.of(data))
    refuse_in_a_new_run(*learner.check_model(data).problems)
    learner.check()
    refuse_in_a_new_run(*compatibility.problems(learner.combination, learner.setup))
    if learner.blocks.has_outcomes:
        raise UserError(
            "A LearningProcess has no place for clients' states or for a NumPy --aggregator; use "
            "fedtrain.train with engine='tff' for this --algorithm, --local_layers or --aggregator."
        )
    computations = Computations(learner, config.select(TffSettings))
    with contextlib.closing(TffEngine(learner, computations)) as engine:
        yield engine


def sweep(
    grid: Mapping[str, Iterable[object]], *, callbacks: Sequence[Callback] = (), **options: object
) -> Comparison:
    """Trains each combination of `grid`'s values, with those of the options that apply to it.

    `run_dir` is the folder of the whole sweep. Finished runs are not repeated, and unfinished ones
    resume. A run that fails is listed in the result's `failures`; if all fail, the first error is
    raised.
    """
    if spec.parse_tf_config():
        raise UserError("A sweep cannot run under TF_CONFIG; unset it, and use --num_workers.")
    run_dir = options.pop("run_dir", None)
    configs = sweeps.configs_by_folder(
        grid, {name: value for name, value in options.items() if value is not None}
    )
    folder = (RunDirectory(text(run_dir)) if run_dir else RunDirectory.new("sweep")).path
    errors: dict[Path, Exception] = {}
    with reuse.sharing():
        for number, (name, config) in enumerate(configs.items(), 1):
            log.info("Run %d of %d: %s", number, len(configs), folder / name)
            try:
                placed = dataclasses.replace(config, run_dir=str(folder / name))
                create_trainer(placed, callbacks).fit()
            except KeyboardInterrupt as stop:
                stop.args = (f"Interrupted. Repeat the sweep with --run_dir={folder} to resume.",)
                raise
            except Exception as error:
                errors[folder / name] = error
                log.warning("%s failed: %s", name, _message(error))
    if len(errors) == len(configs):
        if not run_dir:
            with contextlib.suppress(OSError):  # This removes the folder only if it is empty.
                folder.rmdir()
        raise next(iter(errors.values()))

    comparison = compare(folder / name for name in configs if folder / name not in errors)
    if len(comparison.runs) > 1 and "validation_loss" not in comparison.table:
        log.warning("The runs have no validation split, so they are not ranked.")
    comparison.failures.update({path: _message(error) for path, error in errors.items()})
    comparison.save(folder)
    return comparison


def _message(error: Exception) -> str:
    is_ours = isinstance(error, UserError | RunError)
    return str(error) if is_ours else f"{type(error).__name__}: {first_line(error)}"


def invite(**options: object) -> dict[str, Path]:
    """Makes or changes a federation, and returns the invitation file of each of `sites`.

    The options are `federation`, `address`, `sites`, `revoke` and `renew`. Each file holds a
    secret key.
    """
    settings, _ = _for_sites("invite", options, sites.INVITE_OPTIONS, (), ("federation",))
    from fedtrain.sites.invitations import FederationFolder

    folder = FederationFolder(settings.federation)
    return folder.invite(settings.address, settings.sites, settings.revoke, settings.renew)


def serve(*, callbacks: Sequence[Callback] = (), **options: object) -> Result:
    """Like `train`, but the clients are the sites of `federation`, each of which calls `join`."""
    settings, of_run = _for_sites("serve", options, sites.SERVE_OPTIONS, OPTIONS, ("federation",))
    from fedtrain.sites.coordinator import request
    from fedtrain.sites.coordinator.federation import SitesFederation

    config = request.config_from(of_run)
    kernels.choose_kernels(config.model, ())
    from fedtrain.backends.federated.remote.backend import RemoteBackend  # That loads TensorFlow.

    return Trainer(config, lambda: RemoteBackend, callbacks, SitesFederation(settings)).fit()


@memory.explaining_exhaustion()
def join(**options: object) -> Path:
    """Takes part in a served run with this site's `data`. Returns the folder of the final model."""
    own, required = sites.SITES_OWN_OPTIONS, ("invitation", "data")
    settings, of_site = _for_sites("join", options, sites.JOIN_OPTIONS, own, required)
    from fedtrain.sites.site import run

    return run.join(settings, of_site)


def _for_sites(
    command: str,
    options: Mapping[str, object],
    own: Collection[str],
    of_a_run: Collection[str],
    required: Collection[str],
) -> tuple[sites.SiteSettings, dict[str, object]]:
    require_flower(command)
    references.refuse_while_loading()
    for name in (name for name in required if options.get(name) is None):
        raise UserError(f"{command} needs --{name}.")
    settings, others = sites.set_apart(options, own)
    for name in (name for name in others if name not in of_a_run):
        if name in OPTIONS or name in sites.SITE_OPTIONS:
            raise UserError(f"--{name} would be ignored by {command}. Remove it.")
        raise UserError(f"Unknown option {name!r}.{suggestion(name, [*own, *of_a_run])}")
    return settings, others
