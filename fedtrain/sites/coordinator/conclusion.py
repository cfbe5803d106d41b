"""The end of a served run: the export, the test at the sites, the report, and the handover."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import time
from collections.abc import Iterable, Iterator

import pandas as pd

from fedtrain.bridge import Arrays
from fedtrain.config import Config
from fedtrain.errors import RunError
from fedtrain.reports import notices
from fedtrain.reports.findings import Findings
from fedtrain.reports.run_page import write_report
from fedtrain.reports.summary import summarise
from fedtrain.runs import spreadsheet, storage
from fedtrain.runs.callbacks import Record
from fedtrain.runs.checkpoints import Checkpoints
from fedtrain.runs.client_states import ClientStates
from fedtrain.runs.crossing import Probe
from fedtrain.runs.directory import RunDirectory
from fedtrain.runs.early_stopping import BestModel, Stopping
from fedtrain.serving import exported
from fedtrain.serving.export import Servable, write_export
from fedtrain.serving.testing import warn_of_weak_results
from fedtrain.sites import messages
from fedtrain.sites.coordinator import evaluation
from fedtrain.sites.coordinator.agreement import Agreement
from fedtrain.sites.coordinator.evaluation import Tested
from fedtrain.sites.coordinator.federation import SitesFederation
from fedtrain.sites.coordinator.roster import Roster
from fedtrain.tasks import thresholds
from fedtrain.tasks.metrics import Metrics
from fedtrain.trainer import export_notes, matrix_of, records_lack_matrix

log = logging.getLogger(__name__)


def undelivered(run: RunDirectory, agreement: Agreement, invited: Iterable[str]) -> list[str]:
    """The sites of a finished run that have not confirmed that they have its model."""
    have = storage.read_json(run.delivered).get("sites", []) if run.delivered.exists() else []
    return sorted(set(agreement.sites) & set(invited) - set(have))


class Conclusion:
    def __init__(
        self,
        run: RunDirectory,
        config: Config,
        agreement: Agreement,
        federation: SitesFederation,
        roster: Roster,
    ) -> None:
        self._run, self._config, self._agreement = run, config, agreement
        self._federation, self._roster = federation, roster

    @contextlib.contextmanager
    def _chosen(self) -> Iterator[tuple[int, Arrays, ClientStates]]:
        """The round of the model to export, its weights, and where the sites' own layers are."""
        folder = self._run.checkpoints
        chosen = (
            BestModel(folder, self._config.select(Stopping)).read() or Checkpoints(folder).latest()
        )
        with contextlib.closing(self._federation.client_states()) as states:
            if self._federation.local_layers:
                chosen.load_client_states(states)
            yield chosen.step, tuple(chosen.groups["weights"]), states

    def write(
        self, options: dict[str, object], history: list[Record], probe: Probe, started: float
    ) -> Metrics:
        """The summary comes last, and marks the run as finished."""
        run, config, federation = self._run, self._config, self._federation
        schema, local = federation.schema, tuple(layer.name for layer in federation.local_layers)
        holds = "their first values, and each site's export its own"
        notes = export_notes(config, probe, local, holds)
        run.delivered.unlink(missing_ok=True)
        with self._chosen() as (step, weights, states):
            federation.evaluation.round, validation, matrix = step, None, {}
            if thresholds.is_chosen_later(config.threshold):
                validation = self._choose_thresholds(weights, states)
                schema = dataclasses.replace(schema, task=federation.evaluation.task)
            elif records_lack_matrix(config) and any("validation" in each for each in history):
                matrix = matrix_of(federation.evaluation.on("validation", weights, states).metrics)
            federation.network.set_weights(weights)
            servable = Servable.of_keras(federation.network.model, schema)
            write_export(run.export, servable, schema, notes)
            tested = federation.evaluation.on("test", weights, states)
        self._warn_of_what_the_test_lacks(tested)
        warn_of_weak_results(schema.task, tested.metrics)

        clients, spread = None, None
        run.clients.unlink(missing_ok=True)
        if tested.by_site:
            clients, spread = evaluation.by_client(
                tested, schema.task, config.finetune_epochs > 0, bool(config.baselines)
            )
            own = pd.DataFrame([results.answer.metrics for results in tested.by_site.values()])
            spreadsheet.write_csv(run.clients, pd.concat([clients, own], axis=1))
        findings = Findings(
            schema.task, self._agreement.describe(), tested.metrics, clients, spread, tested.tally
        )
        last = Checkpoints(run.checkpoints).steps()[-1]
        summary = summarise(config, run, options, history, last, step, findings)
        summary |= {
            "local_layers": notes.local_layers,
            "sites": self._by_site(tested, history),
            "approximate": tested.tally.uncertainties(),
            "validation": validation or (summary["validation"] and summary["validation"] | matrix),
        }
        if federation.privacy:  # Its ledger also counts the rounds that a crash undid.
            summary["privacy"] = {**federation.privacy.record(last), "protected": True}
        summary["timings"]["last_attempt_seconds"] = time.perf_counter() - started
        write_report(
            run, summary, history, findings, notices.announced(config, run, summary, history)
        )
        storage.write_json(run.summary, summary)
        return storage.read_json(run.summary)

    def _choose_thresholds(self, weights: Arrays, states: ClientStates) -> Metrics:
        """Gives them to the evaluation's task, and returns the validation's metrics by them."""
        asking, rule = self._federation.evaluation, str(self._config.threshold)
        found = asking.on("validation", weights, states)
        if not found.by_site:
            raise RunError(
                "No site has sent the validation that --threshold needs. Repeat the command."
            )
        asking.task = thresholds.chosen(asking.task, rule, found.tally)
        return asking.on("validation", weights, states).metrics

    def _warn_of_what_the_test_lacks(self, tested: Tested) -> None:
        members = self._agreement.sites
        if absent := [s for s in members if members[s].rows["test"] and s not in tested.by_site]:
            log.warning(
                "The test figures go without %s. To test again, delete summary.json and repeat "
                "the command.",
                ", ".join(absent),
            )

    def _by_site(self, tested: Tested, history: list[Record]) -> dict[str, Metrics]:
        def test_of(site: str) -> Metrics | None:
            if site not in tested.by_site:
                return None
            answer, tally, _ = tested.by_site[site]
            figures = {n: v for n, v in tally.metrics().items() if not isinstance(v, dict | list)}
            return answer.metrics | figures | {"auc_within": tally.uncertainty()}

        return {
            site: {
                "rows": member.rows,
                "rounds": sum(site in record["sites"]["reported"] for record in history),
                "test": test_of(site),
            }
            for site, member in self._agreement.sites.items()
        }

    def deliver(self) -> None:
        """Hands the final weights to each site that lacks them, which ends that site's process."""
        run, agreement, roster = self._run, self._agreement, self._roster
        lacking = undelivered(run, agreement, roster.invited)
        have = [site for site in agreement.sites if site in roster.invited and site not in lacking]
        private = (
            bool(exported.read_notes(run.path).private)
            if run.export.exists()
            else self._config.private
        )
        task = (
            exported.read_schema(run.export).task
            if run.export.exists()
            else self._federation.schema.task
        )
        with self._chosen() as (_, weights, states):
            values, available = messages.pack(weights), roster.available(lacking, 0)
            questions = {
                site: messages.End(
                    counted=evaluation.counted_round(states, number),
                    private=private,
                    thresholds=task.thresholds_in_use,
                ).parcel(values)
                for number, site in enumerate(agreement.sites)
                if site in available
            }
        for site, reply in roster.ask(questions, 0, "to take the final model"):
            if isinstance(reply.answer, messages.Done):
                have.append(site)
                storage.write_json(run.delivered, {"sites": sorted(have)})
        if lacking := undelivered(run, agreement, roster.invited):
            log.warning(
                "The final model has not reached %s. Repeat the command when it has joined again.",
                ", ".join(lacking),
            )
