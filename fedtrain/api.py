"""The functions that scripts call."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fedtrain.backends import create_trainer, load_backend
from fedtrain.backends.cluster import spec
from fedtrain.config import OPTIONS, Config, sites
from fedtrain.config.options import text
from fedtrain.errors import RunError, UserError, first_line, suggestion
from fedtrain.federation.base import Federation
from fedtrain.federation.local import LocalFederation
from fedtrain.reports.comparison import Comparison, compare
from fedtrain.reports.description_page import Description
from fedtrain.runs import notebook, storage, sweeps
from fedtrain.runs.callbacks import Callback
from fedtrain.runs.directory import RunDirectory
from fedtrain.runs.result import Result
from fedtrain.serving.requests import as_table
from fedtrain.shipping.model import Predictor
from fedtrain.sites import require_flower
from fedtrain.system import kernels, memory, references, reuse
from fedtrain.system.refusals import refuse_in_a_new_run
from fedtrain.tasks.metrics import Metrics
from fedtrain.trainer import Trainer, warm_start_problems

if TYPE_CHECKING:
    from fedtrain.backends.federated.engines.tff_engine import TffEngine

log = logging.getLogger(__name__)


def train(*, callbacks: Sequence[Callback] = (), **options: object) -> Result:
    """Trains one model. The options are the flags, by name.

    `data` and `test_data` may also be a DataFrame, a structured array, `(x, y)` or
    `(x, y, client)`, and `model` a function `(input_shape, num_outputs) -> tf.keras.Model`.
    """
    return create_trainer(Config.from_options(**options), notebook.with_progress(callbacks)).fit()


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
    grid: sweeps.Grid | Sequence[sweeps.Options] = (),
    *,
    settings: sweeps.Settings = (),
    callbacks: Sequence[Callback] = (),
    **options: object,
) -> Comparison:
    """Trains each setting at each combination of `grid`'s values.

    Finished runs are not repeated, and unfinished ones resume. A run that fails is listed in the
    result's `failures`; if all fail, the first error is raised.

    Args:
      grid: the values of each option that varies. A list in its place is taken for `settings`.
      settings: dicts of options, each with an optional `name`; or a dict of them by name.
      callbacks: they get the events of every run.
      **options: what all runs share, as far as it applies and their setting does not differ.
        `run_dir` is the folder of the whole sweep. With `federation` in place of `data`, each run
        is served to its sites.
    """
    if not isinstance(grid, Mapping):
        if grid and settings:
            raise UserError("sweep got two lists of settings; the grid must be a dict.")
        settings = list(grid) or settings
        grid = {}
    if spec.parse_tf_config():
        raise UserError("A sweep cannot run under TF_CONFIG; unset it, and use --num_workers.")
    run_dir = options.pop("run_dir", None)
    at_sites, options = _data_or_sites("sweep", options, OPTIONS)
    runs = sweeps.runs_by_folder(grid, settings, options)
    configs = {name: run.config for name, run in runs.items()}
    if at_sites:
        from fedtrain.sites.coordinator import request

        for config, _, varied in runs.values():
            request.check_options({n: getattr(config, n) for n in varied}, "sweep --federation")
        configs = {name: request.for_sites(config) for name, config in configs.items()}
    folder = (RunDirectory(text(run_dir)) if run_dir else RunDirectory.new("sweep")).path
    errors: dict[Path, Exception] = {}
    with reuse.sharing():
        for number, (name, config) in enumerate(configs.items(), 1):
            log.info("Run %d of %d: %s", number, len(configs), folder / name)
            try:
                placed = dataclasses.replace(config, run_dir=str(folder / name))
                shown = notebook.with_progress(callbacks, name)
                if at_sites:
                    _served(placed, at_sites, shown, has_successor=number < len(configs))
                else:
                    create_trainer(placed, shown).fit()
                if setting := runs[name].setting:
                    storage.write_text(RunDirectory(folder / name).setting, setting)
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

    return _served(request.config_from(of_run), settings, notebook.with_progress(callbacks))


def _federation(settings: sites.SiteSettings | None, has_successor: bool = False) -> Federation:
    if settings is None:
        return LocalFederation()
    from fedtrain.sites.coordinator.federation import SitesFederation

    return SitesFederation(settings, has_successor)


def _served(
    config: Config,
    settings: sites.SiteSettings,
    callbacks: Sequence[Callback],
    has_successor: bool = False,
) -> Result:
    kernels.choose_kernels(config.model, ())
    backend = load_backend(config.backend, across_sites=True)  # That loads TensorFlow.
    return Trainer(config, lambda: backend, callbacks, _federation(settings, has_successor)).fit()


@memory.explaining_exhaustion()
def describe(*, group_by: str | None = None, **options: object) -> Description:
    """Describes the columns of `data`, or of the sites of `federation`, and writes `run_dir`.

    The options are the flags of the command, by name.
    """
    from fedtrain.studies import describing

    settings, own = _data_or_sites("describe", options, ("data", *sites.DESCRIBE_OPTIONS), True)
    asked = {name: value for name, value in own.items() if name != "run_dir"}
    asked |= {"group_by": group_by, "federation": settings and settings.federation}
    return describing.describe(describing.config_from(own, group_by), _federation(settings), asked)


@memory.explaining_exhaustion()
def evaluate(
    run_dir: str | os.PathLike[str],
    *,
    group_by: str | None = None,
    output: str | os.PathLike[str] | None = None,
    model: str | Callable[..., object] | None = None,
    **options: object,
) -> Metrics:
    """Scores a run's model on all the rows of `data`, or of the sites of `federation`.

    Args:
      run_dir: the run, or its export.
      group_by: a column for each of whose values the result has metrics too, under `groups`.
      output: a folder for summary.json, clients.csv and report.html.
      model: across sites, the run's --model if that was an object or its file has moved.
      **options: the other flags of the command.
    """
    from fedtrain.studies import evaluating

    settings, own = _data_or_sites("evaluate", options, ("data", *sites.EVALUATE_OPTIONS), True)
    trained = load_model(run_dir, model)
    if settings:
        config = evaluating.config_for_sites(trained, own)
    elif model is not None:
        raise UserError("--model would be ignored: with --data the export itself runs. Remove it.")
    else:
        config = trained.config_for({**own, "data": as_table(own["data"], trained.schema)})
    config = dataclasses.replace(config, purpose="evaluate", group_by=group_by)
    folder = None if output is None else Path(output).expanduser()
    return evaluating.evaluate(trained, config, _federation(settings), folder)


def _data_or_sites(
    command: str, options: Mapping[str, object], of_a_run: Collection[str], needs_one: bool = False
) -> tuple[sites.SiteSettings | None, dict[str, object]]:
    """Returns the settings of the sites, if there is a `federation`, and the other options."""
    if options.get("federation") is not None:
        settings, others = _for_sites(command, options, sites.SERVE_OPTIONS, of_a_run, ())
        from fedtrain.sites.coordinator import request

        request.check_options(others, f"{command} --federation")
        return settings, others
    given = {name: value for name, value in options.items() if value is not None}
    if needs_one and "data" not in given:
        raise UserError(f"{command} needs --data or --federation.")
    _check_names(command, given, of_a_run, sites.SERVE_OPTIONS)
    return None, given


@memory.explaining_exhaustion()
def join(**options: object) -> Path:
    """Takes part in a served run with this site's `data`. Returns the latest model's folder."""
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
    _check_names(command, others, of_a_run, own)
    return settings, others


def _check_names(
    command: str, given: Iterable[str], taken: Collection[str], of_sites: Collection[str]
) -> None:
    for name in (name for name in given if name not in taken):
        if name in OPTIONS or name in sites.SITE_OPTIONS:
            where = " without --federation" * (name in of_sites)
            raise UserError(f"--{name} would be ignored by {command}{where}. Remove it.")
        raise UserError(f"Unknown option {name!r}.{suggestion(name, [*of_sites, *taken])}")
