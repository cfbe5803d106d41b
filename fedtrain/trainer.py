"""The one Trainer: what every backend does around its own loop, in a simulation or across sites."""

from __future__ import annotations

import abc
import contextlib
import logging
import math
import shlex
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from fedtrain import conclusion
from fedtrain.config import Config
from fedtrain.errors import Interrupted, RunError, Unfittable, UserError, first_line
from fedtrain.federation import preparation
from fedtrain.federation.base import Federation
from fedtrain.federation.evaluation import Model
from fedtrain.federation.local import LocalFederation
from fedtrain.federation.private.evaluation import Evaluations, check_scoring
from fedtrain.migrations import reading
from fedtrain.reports import notices
from fedtrain.reports.findings import FittedRegression, describe
from fedtrain.runs import divergence, identity, keras_compatibility, noise_key, resuming, storage
from fedtrain.runs.callbacks import Callback, Record, RunInfo
from fedtrain.runs.checkpoints import Checkpoint, Checkpoints
from fedtrain.runs.directory import RunDirectory
from fedtrain.runs.early_stopping import Stopping
from fedtrain.runs.recorder import Recorder
from fedtrain.runs.result import Result
from fedtrain.serving import damage, warm_start
from fedtrain.system import memory, references, refusals
from fedtrain.system.signals import StopSignals
from fedtrain.tasks import Task
from fedtrain.tasks.metrics import Metrics
from fedtrain.tasks.scoring import Scoring, ScoringSettings

if TYPE_CHECKING:
    from fedtrain.models.checks import ModelChecks
    from fedtrain.serving.export import Servable

log = logging.getLogger(__name__)

# A run keeps these defaults as it first found them.
STORED_DEFAULTS = (
    "horizon", "stability_guard", "text_revision", "text_pooling", "sampling_rate", "profile_share",
)  # fmt: skip


class Backend(abc.ABC):
    """What differs between backends. Its constructor may refuse a run, but writes nothing.

    Attributes:
      config: the configuration, with every default resolved.
      checks: what was found out about the model.
      export_holds: what the export has in place of --local_layers.
      algorithm_name: a federated run's algorithm with its arguments, as in `FedDyn(alpha=0.1)`.
      compile_seconds: this attempt's time for building the model, tracing and compiling.
    """

    config: Config
    checks: ModelChecks
    export_holds = "the weighted mean of the clients' own layers"
    compile_seconds = 0.0
    algorithm_name: str | None = None

    @abc.abstractmethod
    def __init__(self, federation: Federation) -> None: ...

    @abc.abstractmethod
    def train(
        self, run: RunDirectory, start: int, recorder: Recorder, signals: StopSignals
    ) -> None:
        """Goes from the checkpoint of step `start`, or from nothing, to a checkpoint of the last.

        That is `config.target_step`, unless the recorder asks to stop before.
        """

    @abc.abstractmethod
    def trained_model(self, run: RunDirectory, checkpoint: Checkpoint) -> tuple[Servable, Model]:
        """Returns the model that a checkpoint holds, for the export and for the clients to test."""

    def trained_task(self, task: Task, checkpoint: Checkpoint) -> Task:
        """Returns the task with what training has added to it, such as a baseline hazard."""
        return task

    def regression(self, checkpoint: Checkpoint) -> FittedRegression | None:
        """Returns the coefficients with their errors, if the backend estimates any."""
        return None

    def problems(self) -> Iterable[str]:
        """Yields a message for each combination of options under which a guarantee would fail."""
        return ()

    def open_noise(self, run: RunDirectory) -> None:  # noqa: B027
        """Loads or stores the key of a private simulation's noise."""

    def privacy_spent(self, run: RunDirectory, step: int) -> Metrics:
        """Returns the privacy figures after a step, where its record does not have them all."""
        return {}

    def hand_over(self, run: RunDirectory, checkpoint: Checkpoint) -> None:  # noqa: B027
        """Gives the final model to the clients that keep one of their own."""


def warm_start_problems(config: Config) -> Iterable[str]:
    if not config.warm_start:
        return ()
    is_estimator, has_columns = config.backend == "estimator", config.feature_columns is not None
    return warm_start.problems(config.warm_start, config.private, is_estimator, has_columns)


class Trainer:
    """Runs one configuration from its data to its run directory. `create_trainer` makes one."""

    def __init__(
        self,
        config: Config,
        load_backend: Callable[[], type[Backend]],
        callbacks: Sequence[Callback] = (),
        federation: Federation | None = None,
    ) -> None:
        """Without a `federation`, the rows are those of --data, in this process."""
        self.config = config
        self._load_backend = load_backend
        self._callbacks = tuple(callbacks)
        self._federation = federation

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
        federation, config = self._federation or LocalFederation(), self.config
        with contextlib.ExitStack() as contexts:
            if run and run.manifest.exists():
                manifest = run.stored_identity()
                defaults = {name: manifest["settings"].get(name) for name in STORED_DEFAULTS}
                config = reading.options_of_run(config.with_defaults(**defaults), manifest)
                contexts.enter_context(reading.for_run(manifest))
                contexts.enter_context(refusals.waived_if(True))
            contexts.enter_context(federation.connected())
            result = self._fit(config, federation, run)
        return result

    def _fit(self, config: Config, federation: Federation, run: RunDirectory | None) -> Result:
        started = time.perf_counter()
        preparation.prepare(federation, config, run)
        config = federation.config
        this_run = identity.identity(config, federation.study.fingerprint)
        finished = _finished(run, config, this_run) if run else None
        if run and finished and not federation.awaits_model(run):
            return finished

        backend = self._checked_backend(federation, run)
        run = run or RunDirectory.new(config.backend)
        manifest = {
            **this_run,
            "probe": backend.checks.reference_outputs,
            **federation.study.stored,
        }
        with StopSignals() as signals, run.claimed(manifest), explaining_failures(run, self.config):
            if not finished:
                try:
                    history = self._train(backend, federation, run, signals)
                except Unfittable:  # Like any refusal, it leaves the folder free for other flags.
                    run.clear()
                    raise
                summary = self._conclude(backend, federation, run, history, started)
            if federation.awaits_model(run):
                backend.hand_over(run, conclusion.checkpoint_to_export(run, config))
        if finished:
            return finished
        result = Result(run.path, summary, history)
        for callback in self._callbacks:
            callback.on_end(result)
        return result

    def _checked_backend(self, federation: Federation, run: RunDirectory | None) -> Backend:
        """Builds the model, and refuses whatever would fail or mislead once training has begun."""
        config, task = federation.config, federation.schema.task
        refusals.refuse_in_a_new_run(*warm_start_problems(config))
        with memory.collecting_rarely():
            kind = self._load_backend()
            started = time.perf_counter()
            backend = kind(federation)
        backend.compile_seconds = time.perf_counter() - started
        refusals.refuse_in_a_new_run(*backend.checks.problems, *backend.problems())
        if run and run.manifest.exists():
            keras_compatibility.check(
                run.stored_identity()["probe"], backend.checks.reference_outputs, run.path
            )
        if config.protects_rows:
            check_scoring(task, config.select_by)
        scoring = Scoring(task, config.select(ScoringSettings))
        if federation.has_rows and not config.protects_rows:
            scoring.try_out(federation.data.y[federation.data.validation], config.select_by)
            scoring.try_out(federation.data.test_y)
        else:  # Each site tries the user's functions on its own labels.
            scoring.try_out(task.no_rows()[0], config.select_by)
        return backend

    def _train(
        self, backend: Backend, federation: Federation, run: RunDirectory, signals: StopSignals
    ) -> list[Record]:
        """Trains on from the latest checkpoint, and returns all the run's records."""
        config, start = backend.config, Checkpoints(run.checkpoints).latest().step
        if start > config.target_step:
            raise UserError(
                f"{run.path} is already at {config.step_name} {start}; ask for at least as many."
            )

        def advice() -> str:
            if federation.has_rows and not config.protects_rows:
                return divergence.advice_for_rows(config, federation.data)
            # The rows are not here, but a standardised input has a mean square of 1 at most.
            return divergence.advice(config, math.prod(federation.schema.input_shape))

        # Real sites count a repeated round in a ledger, and a stored key gives it the same noise.
        needs_key = config.private and federation.has_rows and run.has_secret_noise
        may_repeat, stopping = not needs_key or run.noise_key.exists(), config.select(Stopping)
        resuming.roll_back(run, start, config.step_name, stopping, may_repeat)
        if config.protects_rows:
            Evaluations(run).roll_back(start)
        if config.private:
            backend.open_noise(run)
        options = federation.command_options(identity.portable_options(config))
        storage.write_text(run.flags, identity.flagfile(options))
        run.summary.unlink(missing_ok=True)  # It would describe another model than the next export.
        recorder = Recorder(run, start, self._callbacks, stopping, config.record_confusion_matrix)
        with contextlib.closing(recorder):
            info = RunInfo(config, run.path, start, describe(federation.schema, federation.study))
            for callback in self._callbacks:
                callback.on_start(info)
            if start < config.target_step and not recorder.stop_requested:
                with divergence.advising(advice):
                    backend.train(run, start, recorder, signals)
            if not config.protects_rows:  # There the test needs noise too.
                noise_key.delete(run)
            recorder.announce_pending()
        backend.compile_seconds += recorder.compile_seconds
        divergence.warn_if_any_diverged(recorder.history, advice)
        return recorder.history

    def _conclude(
        self,
        backend: Backend,
        federation: Federation,
        run: RunDirectory,
        history: list[Record],
        started: float,
    ) -> Metrics:
        return conclusion.conclude(backend, federation, run, history, started)


def _finished(run: RunDirectory, config: Config, this_run: dict[str, object]) -> Result | None:
    """Returns the result of the run in this folder if that has finished. Refuses another run."""
    run.check_same_run(this_run)
    if not (summary := damage.summary_if_whole(run, config.target_step)):
        return None
    log.info("%s has finished, at %s %d.", run.path, config.step_name, summary["step"])
    history = resuming.history_of_finished(run, summary["step"], config.step_name)
    if config.private and not run.has_secret_noise:
        log.warning(notices.UNPROTECTED)
    return Result(run.path, summary, history)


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
