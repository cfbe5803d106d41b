"""`serve` from its flags to its run directory, in the order in which a Trainer does that."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Sequence

import numpy as np

from fedtrain import trainer
from fedtrain.backends.federated import compatibility
from fedtrain.backends.federated.loop import LoopSettings, RoundLoop
from fedtrain.config import Config
from fedtrain.config.sites import SERVE_OPTIONS, SiteSettings
from fedtrain.data import dataset, defaults
from fedtrain.data.schema import Schema
from fedtrain.errors import RunError, UserError
from fedtrain.runs import divergence, identity, resuming
from fedtrain.runs.callbacks import Callback
from fedtrain.runs.directory import RunDirectory
from fedtrain.runs.recorder import Recorder, read_history
from fedtrain.runs.result import Result
from fedtrain.serving import damage, exported
from fedtrain.sites import messages
from fedtrain.sites.coordinator import agreement as agreeing
from fedtrain.sites.coordinator import request
from fedtrain.sites.coordinator.agreement import Agreement
from fedtrain.sites.coordinator.conclusion import Conclusion, undelivered
from fedtrain.sites.coordinator.engine import SitesEngine, SitesReporter
from fedtrain.sites.coordinator.evaluation import Evaluation
from fedtrain.sites.coordinator.federation import MadeUpRows, SitesFederation, try_out
from fedtrain.sites.coordinator.roster import Roster
from fedtrain.sites.flower.server import serving
from fedtrain.sites.invitations import Address, FederationFolder
from fedtrain.sites.terms import digests_of, terms_of
from fedtrain.system import refusals
from fedtrain.system.signals import StopSignals

log = logging.getLogger(__name__)


def serve(config: Config, settings: SiteSettings, callbacks: Sequence[Callback]) -> Result:
    run = RunDirectory(config.run_dir) if config.run_dir else None
    with refusals.waived_if(run is not None and run.is_of_earlier_release):
        return _serve(config, settings, callbacks, run)


def _serve(
    config: Config, settings: SiteSettings, callbacks: Sequence[Callback], run: RunDirectory | None
) -> Result:
    folder = FederationFolder(settings.federation)
    register = folder.register()
    address = Address.parse(settings.listen, "--listen") if settings.listen else register.address
    if not register.invited:
        raise UserError(f"No site of {folder.path} is invited; add some with `fedtrain invite`.")
    config, earlier = _with_lasting_defaults(config, run)
    agreement = Agreement.stored_in(run) if run else None
    if run:
        run.check_same_run(_identity(config, agreement) if agreement else {})
    if run and agreement:
        if agreement.secure_aggregation != settings.secure_aggregation:
            raise UserError(
                f"{run.path} holds a run {'with' if agreement.secure_aggregation else 'without'} "
                "--secure_aggregation. Keep to that to resume, or choose a new --run_dir."
            )
        finished = _finished(run, config)
        if finished and not undelivered(run, agreement, register.invited.values()):
            return finished

    sites = len(agreement.sites) if agreement else len(register.invited)
    with_cohort = dataset.with_cohort_size(config, sites)
    request.check_numbers(with_cohort, settings, sites)
    refusals.refuse_in_a_new_run(*trainer.warm_start_lapses(config))
    if not agreement:
        try_out(with_cohort, sites)
    request.warn_of_no_spare_site(with_cohort, settings)
    with StopSignals() as signals, serving(folder, address) as mailroom:
        log.info("Listening on %s.", address)
        roster = Roster(mailroom, folder, settings)
        with roster.telling_of_errors():
            agreement = agreement or agreeing.reach(roster, config, settings, earlier)
            return _Coordinator(config, settings, agreement, roster).run(run, callbacks, signals)


def _with_lasting_defaults(
    config: Config, run: RunDirectory | None
) -> tuple[Config, Schema | None]:
    """Also returns the schema of a --warm_start."""
    config = config.with_defaults(**{n: run.stored_setting(n) for n in trainer.LASTING if run})
    earlier = None
    if config.warm_start:
        earlier = exported.read_schema(exported.find(config.warm_start))
        if earlier.is_of_format_1:
            raise UserError(
                f"--warm_start names {config.warm_start}, whose cells are read as the first "
                "release did, and sites cannot do that. Train it anew, or continue it with train."
            )
        if any(column.encoder for column in earlier.columns) and not config.text_encoder:
            raise UserError("The --warm_start run has a --text_encoder; give it to serve too.")
        config = defaults.continuing(config, earlier)
    return dataset.with_settled_encoder(config.resolved()), earlier


def _identity(config: Config, agreement: Agreement) -> dict[str, object]:
    fingerprint = agreement.fingerprint + digests_of(config).get("text_encoder", "")
    if config.warm_start:
        fingerprint += exported.digest(exported.find(config.warm_start))
    return identity.identity(agreement.settle(config), fingerprint, of_format_1=False)


def _finished(run: RunDirectory, config: Config) -> Result | None:
    if not (summary := damage.summary_if_whole(run, config.rounds)):
        return None
    log.info("%s has finished, at round %d.", run.path, summary["step"])
    return Result(run.path, summary, resuming.history_of_finished(run, summary["step"], "round"))


class _Coordinator:
    """Making one builds and checks the model, and writes nothing."""

    def __init__(
        self, config: Config, settings: SiteSettings, agreement: Agreement, roster: Roster
    ) -> None:
        self._started = time.perf_counter()
        self._config = config = agreement.settle(config)
        self._settings, self._agreement, self._roster = settings, agreement, roster
        schema, counts = agreement.to_schema(), agreement.class_counts
        labels = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
        class_weights = schema.task.class_weights(config.class_weights, labels)
        self._federation = federation = SitesFederation(
            config, schema, agreement.sizes("train"), class_weights
        )
        vetting = federation.vet(MadeUpRows(schema))
        self._probe = vetting.probe
        federation.evaluation = Evaluation(roster, agreement, config.loss is not None)
        self._greet()  # The sites build their models meanwhile.
        federation.check()
        lapses = compatibility.lapses(federation.combination, federation.setup)
        refusals.refuse_in_a_new_run(*vetting.lapses, *lapses)

    def _greet(self) -> None:
        agreement, federation = self._agreement, self._federation
        terms, names = terms_of(self._config, agreement.secure_aggregation), list(agreement.sites)
        first_weights = messages.pack(federation.network.get_weights())

        is_of_earlier_release = refusals.are_waived()  # Another thread may make the greetings.

        def setup(site: str) -> messages.Parcel:
            return messages.Setup(
                terms=terms,
                typing=agreement.typing,
                run_id=agreement.run_id,
                digest=agreement.sites[site].digest,
                encoding=agreement.encoding,
                class_weights=federation.data.class_weights.tolist(),
                probe=self._probe["outputs"],
                number=names.index(site),
                population=len(names),
                is_of_earlier_release=is_of_earlier_release,
            ).parcel(first_weights)

        self._roster.greet_with(
            agreeing.for_members(names, setup),
            lambda site, answer: site in names and isinstance(answer, messages.Done),
        )

    def run(
        self, run: RunDirectory | None, callbacks: Sequence[Callback], signals: StopSignals
    ) -> Result:
        config, agreement = self._config, self._agreement
        run = run or RunDirectory.new(config.backend)
        manifest = {
            **_identity(config, agreement),
            "probe": self._probe,
            "agreement": agreement.model_dump(mode="json"),
        }
        with run.claimed(manifest), trainer.explaining_failures(run, config):
            conclusion = Conclusion(run, config, agreement, self._federation, self._roster)
            if result := _finished(run, config):
                conclusion.deliver()
                return result
            if privacy := self._federation.privacy:
                steps = [record["step"] for record in read_history(run.metrics)]
                privacy.keep_ledger(run.privacy, max(steps, default=0))
            self._roster.gather(agreement.sites, self._settings.min_sites)
            options = self._options()
            history = trainer.go_on(
                run, config, options, agreement.describe(), callbacks,
                lambda start, recorder: self._train(run, start, recorder, signals),
                # The rows are not here, but a standardised input has a mean square of 1 at most.
                lambda: divergence.advice(config, math.prod(self._federation.schema.input_shape)),
            )  # fmt: skip
            summary = conclusion.write(options, history, self._probe, self._started)
            conclusion.deliver()
        result = Result(run.path, summary, history)
        for callback in callbacks:
            callback.on_end(result)
        return result

    def _options(self) -> dict[str, object]:
        """What repeats this run. None of it is a secret: the keys stay in their folder."""
        options = identity.portable_options(self._config)
        own = {name: getattr(self._settings, name) for name in SERVE_OPTIONS}
        own["federation"] = str(FederationFolder(own["federation"]).path.absolute())
        served = {name: value for name, value in options.items() if name in request.SERVED}
        return served | {name: value for name, value in own.items() if value is not None}

    def _train(
        self, run: RunDirectory, start: int, recorder: Recorder, signals: StopSignals
    ) -> None:
        config, federation, agreement = self._config, self._federation, self._agreement
        engine = SitesEngine(
            federation, self._roster, list(agreement.sites), run, agreement.secure_aggregation,
            config.rounds,
        )  # fmt: skip
        reporter = SitesReporter(recorder, engine, federation)
        loop = RoundLoop(federation, engine, config.select(LoopSettings), run, start, reporter)
        loop.run(signals.held)
        reached = recorder.history[-1]["step"] if recorder.history else start
        if federation.privacy and federation.privacy.is_exhausted and reached < config.rounds:
            problem = (
                f"--target_epsilon is spent after round {reached}, because the rounds that a crash "
                "undid have spent some of it too."
            )
            if not reached:
                raise RunError(f"{problem} No checkpoint was saved, so there is no model.")
            log.warning("%s The run ends here.", problem)
