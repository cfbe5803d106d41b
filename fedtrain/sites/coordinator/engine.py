"""The `sites` engine: a round's clients are real sites, which may be late or away."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
import zipfile
from collections.abc import Sequence

import numpy as np

from fedtrain.backends.federated.engines.base import RoundResult
from fedtrain.backends.federated.engines.compiled import runner_for
from fedtrain.backends.federated.exchange import Exchange
from fedtrain.backends.federated.messages import BlockResult, Outcome, Totals
from fedtrain.backends.federated.server import ServerState
from fedtrain.errors import RunError
from fedtrain.runs.callbacks import Record
from fedtrain.runs.checkpoints import Checkpoint
from fedtrain.runs.directory import RunDirectory
from fedtrain.runs.recorder import Reporter
from fedtrain.sites import messages
from fedtrain.sites.coordinator.evaluation import counted_round
from fedtrain.sites.coordinator.federation import SitesFederation
from fedtrain.sites.coordinator.reports import DIVERGED, Bounds, Collector, Reports
from fedtrain.sites.coordinator.roster import Roster, Traffic
from fedtrain.tasks.metrics import Metrics

log = logging.getLogger(__name__)

_ATTEMPTS = 3
_MOST_EMPTY_ROUNDS = 10
_COARSE_WEIGHT = 1e-4  # Below this many units, masking rounds a mean by more than 1e-5.


class SitesEngine:
    """Runs rounds.

    Attributes:
      last_round: who was in the last round, as its record has it.
    """

    def __init__(
        self,
        federation: SitesFederation,
        roster: Roster,
        names: Sequence[str],
        run: RunDirectory,
        is_masked: bool,
        last: int,
    ) -> None:
        """`last` is the number of the run's last round."""
        self.last_round: Record = {}
        self._federation, self._roster, self._names, self._run = federation, roster, names, run
        self._is_masked, self._last = is_masked, last
        self._empty_rounds = 0
        server, blocks, setup = federation.server, federation.blocks, federation.setup
        self._specs = specs = (*blocks.totals_spec.update, *blocks.totals_spec.extra)
        self._sizes = sizes = [spec.shape.num_elements() for spec in specs]
        weights, has_own_weights = federation.planner.weights, setup.properties.reports_weight
        # An algorithm's `report` may enlarge the clipped update, except under differential privacy.
        stays_clipped = setup.settings.private or "report" not in setup.properties.overridden
        bounds = Bounds(
            sum(sizes),
            sum(sizes[: len(setup.variables.shared)]),
            setup.settings.update_clip_norm * stays_clipped,
            None if has_own_weights else weights,
        )
        self._collector = Collector(roster, names, bounds, federation.aggregator is not None)
        # An algorithm's own weights may be near 1 or near the sizes, so the unit lies in between.
        self._unit = math.sqrt(weights.max()) if has_own_weights else float(weights.max())
        runner = runner_for(blocks, lanes=1)
        self._update = runner.compile(server.update, server.state_spec, blocks.totals_spec)

    def initial_state(self) -> ServerState:
        return self._federation.server.initial_state

    def train_round(self, state: ServerState, exchange: Exchange) -> RoundResult:
        federation, plan = self._federation, exchange.plan
        self._roster.traffic = traffic = Traffic()
        reports = self._collect(state, exchange)
        diverged = [site for site, fault in reports.faults.items() if fault == DIVERGED]
        self._account_for(reports, exchange, dataclasses.replace(traffic))
        took_part = [work for work in plan.work if work.client in (*reports.counted, *diverged)]
        exchange.plan = dataclasses.replace(plan, work=took_part)
        totals = self._totals(reports, len(diverged))
        for work in (work for work in took_part if work.client in reports.counted):
            exchange.receive(
                [work], BlockResult(totals, self._outcome(reports, work.client, plan.number))
            )
        if federation.privacy:
            federation.privacy.spend()
        state, metrics = self._update(state, exchange.aggregated(totals))
        federation.evaluation.round = plan.number
        return state, {name: float(value) for name, value in metrics.items()}

    def close(self) -> None:
        """The roster outlives the rounds, for the test and the final model."""

    def _collect(self, state: ServerState, exchange: Exchange) -> Reports:
        """A round that brings nothing is tried again with the sites that are there by then."""
        plan, fewest = exchange.plan, messages.FEWEST_IN_A_SUM if self._is_masked else 1
        values, kept = messages.pack((*state.weights, *state.shared)), self._kept_rounds()
        reports = Reports(np.zeros(sum(self._sizes)))
        for attempt in range(1, _ATTEMPTS + 1):
            available = self._roster.available(self._names, fewest)
            questions = {
                work.client: messages.Train(
                    round=plan.number,
                    learning_rate=plan.learning_rate,
                    mu=float(state.mu),
                    straggles=work.straggles,
                    counted=counted_round(exchange.new_states, work.client),
                    keep=sorted(kept[work.client]),
                    unit=self._unit,
                )
                for work in plan.work
                if self._names[work.client] in available and work.client not in reports.faults
            }
            if len(questions) < fewest:
                break
            if self._is_masked:
                self._collector.masked(questions, values, reports, attempt < _ATTEMPTS)
            else:
                self._collector.in_the_clear(questions, values, reports)
            if reports.counted:
                break
        return reports

    def _kept_rounds(self) -> list[set[int]]:
        """For each site, the rounds whose states some checkpoint refers to."""
        federation, kept = self._federation, [set[int]() for _ in self._names]
        # The best model refers to the sites' states only if they hold layers.
        pattern = "*.npz" if federation.local_layers else "step-*.npz"
        for path in self._run.checkpoints.glob(pattern) if federation.sites_keep_states else ():
            with contextlib.closing(federation.client_states()) as states:
                with contextlib.suppress(zipfile.BadZipFile):  # Nothing can resume from that one.
                    Checkpoint(0, {}, path).load_client_states(states)
                for site, rounds in enumerate(kept):
                    rounds.add(counted_round(states, site))
        return kept

    def _account_for(self, reports: Reports, exchange: Exchange, traffic: Traffic) -> None:
        number, planned = exchange.plan.number, [work.client for work in exchange.plan.work]
        for site, fault in sorted(reports.faults.items()):
            log.warning(
                "The update of %s in round %d %s, and is left out.",
                self._names[site],
                number,
                fault,
            )
        self.last_round = {
            "train": dataclasses.asdict(traffic) | self._guard_record(reports, exchange),
            "sites": {
                "reported": [self._names[site] for site in planned if site in reports.counted],
                "left_out": [self._names[site] for site in planned if site not in reports.counted],
            },
        }
        if self._is_masked and reports.counted and reports.weight < _COARSE_WEIGHT * self._unit:
            log.warning(
                "The weights that --algorithm reported in round %d are so small that masking has "
                "rounded the update noticeably; scale them up.",
                number,
            )
        if reports.counted or not planned:
            self._empty_rounds = 0 if reports.counted else self._empty_rounds
            return
        self._empty_rounds += 1
        log.warning("Round %d has too few usable updates, and trains nothing.", number)
        # The loop has its own message for a run in which everyone diverges.
        all_diverged = all(reports.faults.get(site) == DIVERGED for site in planned)
        if self._empty_rounds >= min(_MOST_EMPTY_ROUNDS, self._last) and not all_diverged:
            raise RunError(
                f"{self._empty_rounds} round(s) in a row had too few usable updates, for the "
                "reasons above. The last good checkpoint is kept."
            )

    def _guard_record(self, reports: Reports, exchange: Exchange) -> dict[str, float]:
        counted = list(reports.counted.values())
        if not (self._federation.setup.settings.stability_guard and counted):
            return {}
        factors, examples = zip(*((report.guard_factor, report.examples) for report in counted))
        factor = float(np.average(factors, weights=examples))
        return {"guard_factor": factor, "learning_rate": factor * exchange.plan.learning_rate}

    def _totals(self, reports: Reports, diverged: int) -> Totals:
        flat = np.split(reports.total.astype(np.float32), np.cumsum(self._sizes)[:-1])
        parts = tuple(
            part.reshape(spec.shape) for part, spec in zip(flat, self._specs, strict=True)
        )
        count, sites = len(self._federation.blocks.totals_spec.update), sorted(reports.counted)
        sums = (
            reports.weight,
            self._federation.planner.weights[sites].sum(),
            sum(reports.counted[site].loss for site in sites),
            sum(reports.counted[site].examples for site in sites),
            diverged,
        )
        return Totals(parts[:count], parts[count:], *map(np.float32, sums))

    def _outcome(self, reports: Reports, site: int, number: int) -> Outcome:
        """It gives the aggregator the site's own update, and notes that its state has moved on."""
        weight = np.float32(reports.counted[site].weight)
        update: tuple[np.ndarray, ...] = ()
        if site in reports.singles and weight:
            size = sum(self._sizes[: len(self._federation.blocks.totals_spec.update)])
            update = (reports.singles.pop(site)[None, :size] / weight,)
        kept = (np.array([number], np.int32),) * self._federation.sites_keep_states
        return Outcome(np.array([True]), np.array([weight]), update, kept)


class SitesReporter:
    """Adds to each record who was in the round, and ends a run whose privacy budget is spent."""

    def __init__(
        self, recorder: Reporter, engine: SitesEngine, federation: SitesFederation
    ) -> None:
        self._recorder, self._engine, self._privacy = recorder, engine, federation.privacy

    @property
    def stop_requested(self) -> bool:
        return self._recorder.stop_requested or bool(self._privacy and self._privacy.is_exhausted)

    def record(self, record: Record, validation_follows: bool = False) -> None:
        last = self._engine.last_round
        self._recorder.record({**record, **last, "train": record["train"] | last["train"]})

    def add_validation(self, step: int, metrics: Metrics) -> None:
        self._recorder.add_validation(step, metrics)

    def flush(self) -> None:
        self._recorder.flush()
