"""The one Trainer: what every backend does before and after its own loop."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import functools
import logging
import shlex
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fedtrain.config import Config, scopes
from fedtrain.data.dataset import Dataset, prepare
from fedtrain.data.schema import Schema
from fedtrain.errors import Interrupted, RunError, UserError, first_line
from fedtrain.reports import notices
from fedtrain.reports.findings import Findings
from fedtrain.reports.run_page import begin_report, write_report
from fedtrain.reports.summary import summarise
from fedtrain.runs import crossing, divergence, identity, migrations, noise_key, resuming, storage
from fedtrain.runs.callbacks import Callback, Record, RunInfo
from fedtrain.runs.checkpoints import Checkpoint, Checkpoints
from fedtrain.runs.directory import RunDirectory
from fedtrain.runs.early_stopping import BestModel, Stopping
from fedtrain.runs.recorder import Recorder
from fedtrain.runs.result import Result
from fedtrain.serving import damage, exported, warm_start
from fedtrain.serving.testing import ClientOutputs, Testing
from fedtrain.system import kernels, memory, references, refusals
from fedtrain.system.signals import StopSignals
from fedtrain.tasks import thresholds
from fedtrain.tasks.metrics import Metrics
from fedtrain.tasks.scoring import Scoring, ScoringSettings

if TYPE_CHECKING:
    from fedtrain.models.vetting import Vetting
    from fedtrain.serving.export import Servable

log = logging.getLogger(__name__)

# A run keeps these defaults as it first found them.
LASTING = ("horizon", "stability_guard", "text_revision", "text_pooling")


class Backend(abc.ABC):
    """What differs between backends. Its constructor may refuse a run, but writes nothing.

    Attributes:
      config: the configuration, with every default settled.
      vetting: what was found out about the model.
    """

    config: Config
    vetting: Vetting

    @abc.abstractmethod
    def __init__(self, config: Config, data: Dataset) -> None: ...

    @abc.abstractmethod
    def train(
        self, run: RunDirectory, start: int, recorder: Recorder, signals: StopSignals
    ) -> None:
        """Goes from the checkpoint of step `start`, or from nothing, to a checkpoint of the last.

        That is `config.target_step`, unless the recorder asks to stop before.
        """

    @abc.abstractmethod
    def servable(self, checkpoint: Checkpoint) -> Servable:
        """The model that a checkpoint holds."""

    def lapses(self) -> Iterable[str]:
        """A message for each combination of options under which a guarantee would not hold."""
        return ()

    def client_outputs(self, checkpoint: Checkpoint) -> ClientOutputs:
        """The test outputs of the clients' own models, where they have any."""
        return ClientOutputs()

    def baselines(self) -> dict[str, pd.Series]:
        """Trains each of --baselines, and gives its headline metric for each client."""
        return {}


def load_data(config: Config, of_format_1: bool = False) -> tuple[Dataset, Config]:
    """Returns the data, and `config` with the data's defaults settled.

    TensorFlow is not loaded, unless a user's model must be asked how it takes uint8 values.
    """
    if config.warm_start:
        folder = exported.find(config.warm_start)
        data, config = prepare(config, exported.read_schema(folder), of_format_1)
        data = dataclasses.replace(data, fingerprint=data.fingerprint + exported.digest(folder))
    else:
        data, config = prepare(config, None, of_format_1)
    kernels.choose_kernels(config.model, data.schema.input_shape)
    return dataclasses.replace(data, schema=with_byte_scaling(data.schema, config)), config


def with_byte_scaling(schema: Schema, config: Config) -> Schema:
    """Settles whether uint8 examples are pixels or tokens."""
    if schema.dtype != "uint8":
        return schema
    return dataclasses.replace(schema, scales_bytes=not _takes_tokens(config, schema))


def _takes_tokens(config: Config, schema: Schema) -> bool:
    if config.model in scopes.MODELS or config.feature_columns is not None:
        return False
    from fedtrain.models import ModelSettings, inspection, new_model

    return inspection.takes_tokens(new_model(config.select(ModelSettings), schema), schema.shape)


def warm_start_lapses(config: Config) -> Iterable[str]:
    if not config.warm_start:
        return ()
    is_estimator, has_columns = config.backend == "estimator", config.feature_columns is not None
    return warm_start.lapses(config.warm_start, config.private, is_estimator, has_columns)


class Trainer:
    """Runs one configuration from its data to its run directory. `create_trainer` makes one."""

    def __init__(
        self,
        config: Config,
        load_backend: Callable[[], type[Backend]],
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self.config = config
        self._load_backend = load_backend
        self._callbacks = tuple(callbacks)

    @memory.explaining_exhaustion()
    def fit(self) -> Result:
        """Trains, or resumes, or returns the result of a run that had finished.

        Raises:
          UserError: bad input, found before anything was written.
          RunError: the run failed under way.
          KeyboardInterrupt: Ctrl-C or SIGTERM arrived; the same call resumes.
        """
        references.refuse_while_loading()
        run = RunDirectory(self.config.run_dir) if self.config.run_dir else None
        with refusals.waived_if(run is not None and run.is_of_earlier_release):
            return self._fit(run)

    def _fit(self, run: RunDirectory | None) -> Result:
        started = time.perf_counter()
        config = self.config.with_defaults(**{n: run.stored_setting(n) for n in LASTING if run})
        of_format_1 = run is not None and run.is_of_format_1
        if of_format_1 and not config.federated:  # Its sweeps left --partition out of such runs.
            config = dataclasses.replace(config, partition=None)
        if run and of_format_1:  # It clipped on a table by default.
            config = config.with_defaults(clip_norm=run.stored_setting("clip_norm"))
        data, config = load_data(config, of_format_1)
        if run and run.is_of_earlier_release:
            data = migrations.data_to_continue(data, run.stored_identity()["data"])
        this_run = identity.identity(config, data.fingerprint, of_format_1)
        if run:
            run.check_same_run(this_run)
            if summary := damage.summary_if_whole(run, config.target_step):
                log.info("%s has finished, at %s %d.", run.path, config.step_name, summary["step"])
                history = resuming.history_of_finished(run, summary["step"], config.step_name)
                if config.private and not run.has_secret_noise:
                    log.warning(notices.UNPROTECTED)
                return Result(run.path, summary, history)

        refusals.refuse_in_a_new_run(*warm_start_lapses(config))
        backend = self._load_backend()(config, data)
        refusals.refuse_in_a_new_run(*backend.vetting.lapses, *backend.lapses())
        probe = backend.vetting.probe
        if run and run.manifest.exists():
            crossing.check(run.stored_identity().get("probe"), probe, run.path)
        scoring = Scoring(data.schema.task, config.select(ScoringSettings))
        scoring.try_out(data.y[data.validation], config.select_by)
        scoring.try_out(data.test_y)
        run = run or RunDirectory.new(config.backend)
        with (
            StopSignals() as signals,
            run.claimed({**this_run, "probe": probe}),
            explaining_failures(run, self.config),
        ):
            train = functools.partial(backend.train, run, signals=signals)
            options = identity.portable_options(backend.config)
            advice = functools.partial(divergence.advice_for_rows, config, data)
            history = go_on(
                run, backend.config, options, data.describe(), self._callbacks, train, advice
            )
            summary = self._conclude(backend, data, run, history, started)
        result = Result(run.path, summary, history)
        for callback in self._callbacks:
            callback.on_end(result)
        return result

    def _conclude(
        self,
        backend: Backend,
        data: Dataset,
        run: RunDirectory,
        history: list[Record],
        started: float,
    ) -> dict[str, Any]:
        """Exports, tests and reports. The summary comes last, and marks the run as finished."""
        from fedtrain.serving.export import write_export

        config, last = backend.config, Checkpoints(run.checkpoints).latest()
        begin_report(history, data, config.step_name)
        chosen = BestModel(run.checkpoints, config.select(Stopping)).read() or last
        by_client = backend.client_outputs(chosen)
        servable, validation = backend.servable(chosen), None
        chooses, matrix = thresholds.is_chosen_later(config.threshold), {}
        if chooses or (records_lack_matrix(config) and len(data.validation)):
            outputs = by_client.validation
            outputs = servable.outputs(data, data.validation) if outputs is None else outputs
            if chooses:
                data, validation = _with_chosen_thresholds(data, outputs, config)
            else:
                matrix = matrix_of(data.schema.task.score(data.y[data.validation], outputs))
        holds = "the weighted mean of the clients' own layers"
        notes = export_notes(config, backend.vetting.probe, servable.local_layers, holds)
        write_export(run.export, servable, data.schema, notes)
        scoring = Scoring(data.schema.task, config.select(ScoringSettings))
        tested = Testing(run, data, scoring, by_client._replace(baselines=backend.baselines()))
        findings, options = Findings.of(data, tested), identity.portable_options(config)
        summary = summarise(config, run, options, history, last.step, chosen.step, findings)
        summary["local_layers"] = notes.local_layers
        summary["validation"] = validation or (
            summary["validation"] and summary["validation"] | matrix
        )
        summary["timings"]["last_attempt_seconds"] = time.perf_counter() - started
        write_report(
            run, summary, history, findings, notices.announced(config, run, summary, history)
        )
        storage.write_json(run.summary, summary)
        return storage.read_json(run.summary)


def records_lack_matrix(config: Config) -> bool:
    return config.task == "classification" and not config.record_confusion_matrix


def matrix_of(metrics: Metrics) -> Metrics:
    return {name: value for name, value in metrics.items() if name == "confusion_matrix"}


def _with_chosen_thresholds(
    data: Dataset, outputs: np.ndarray, config: Config
) -> tuple[Dataset, Metrics]:
    """Takes the outputs for the validation rows, and also gives their metrics by the thresholds."""
    task, y = data.schema.task, data.y[data.validation]
    task = thresholds.chosen(task, str(config.threshold), task.tally_all(y, outputs))
    data = dataclasses.replace(data, schema=dataclasses.replace(data.schema, task=task))
    return data, Scoring(task, config.select(ScoringSettings)).score(y, outputs)


def go_on(
    run: RunDirectory,
    config: Config,
    options: dict[str, object],
    description: dict[str, object],
    callbacks: Sequence[Callback],
    train: Callable[[int, Recorder], None],
    advice: divergence.Advice,
) -> list[Record]:
    """Calls `train` with the step of the latest checkpoint, and returns all the run's records.

    `options` go into flags.txt, and the `description` of the data goes to the callbacks.
    `advice` names a lower learning rate, in case training diverges.
    """
    start = Checkpoints(run.checkpoints).latest().step
    if start > config.target_step:
        raise UserError(
            f"{run.path} is already at {config.step_name} {start}; ask for at least as many."
        )
    # Real sites count a repeated round in their ledger, and a stored key gives it the same noise.
    needs_key = config.private and config.engine != "sites" and run.has_secret_noise
    may_repeat = not needs_key or run.noise_key.exists()
    resuming.roll_back(run, start, config.step_name, config.select(Stopping), may_repeat)
    storage.write_text(run.flags, identity.flagfile(options))
    run.summary.unlink(missing_ok=True)  # It would describe another model than the next export.
    recorder = Recorder(
        run, start, callbacks, config.select(Stopping), config.record_confusion_matrix
    )
    with contextlib.closing(recorder):
        for callback in callbacks:
            callback.on_start(RunInfo(config, run.path, start, description))
        if start < config.target_step and not recorder.stop_requested:
            with divergence.advising(advice):
                train(start, recorder)
        noise_key.delete(run)
        recorder.announce_pending()
    divergence.warn_if_any_diverged(recorder.history, advice)
    return recorder.history


def export_notes(
    config: Config, probe: crossing.Probe, local_layers: tuple[str, ...], export_holds: str
) -> exported.Notes:
    inherited = exported.read_notes(config.warm_start).private if config.warm_start else False
    local = {"names": local_layers, "export_holds": export_holds}
    has_columns = config.feature_columns is not None
    options = identity.portable_options(config)
    model = {name: options[name] for name in exported.MODEL_OPTIONS if name in options}
    return exported.Notes(
        config.private or inherited, has_columns, local if local_layers else None, probe, model
    )


@contextlib.contextmanager
def explaining_failures(run: RunDirectory, config: Config) -> Iterator[None]:
    from fedtrain.bridge import tf

    where = "" if config.run_dir else f" with --run_dir={shlex.quote(str(run.path))}"
    resume = f"Repeat the command{where} to resume from the last checkpoint."
    try:
        yield
    except Interrupted as stop:
        raise Interrupted(stop.signal_number, f"Interrupted. {resume}") from None
    except (OSError, tf.errors.OpError) as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else None
        cause = cause or first_line(Exception(getattr(error, "message", error)))
        raise RunError(f"The run in {run.path} failed: {cause}. {resume}") from error
