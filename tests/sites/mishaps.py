"""What befalls a process of a test. Each function runs in that process, before its command."""

import dataclasses
import functools
import json
import os
import signal
from pathlib import Path

import numpy as np

from fedtrain.backends.federated.remote.client import ClientLearner
from fedtrain.runs.recorder import Recorder
from fedtrain.sites import wire
from fedtrain.sites.coordinator import connections
from fedtrain.sites.coordinator.totals import Collector
from fedtrain.sites.flower import link, server


def mishap(function):
    """Calling the result with the arguments gives a `change` for a command of the fleet."""

    @functools.wraps(function)
    def with_arguments(*arguments):
        return functools.partial(_befall, function.__name__, arguments)

    return with_arguments


def _befall(name, arguments):
    globals()[name].__wrapped__(*arguments)


def _after_training(then):
    train = ClientLearner.train
    ClientLearner.train = lambda self, question: then(question.number, train(self, question))


@mishap
def site_gets(number, in_round):
    """The signal comes when the round's state is on disk, but its report has not left."""

    def then(round_number, sums):
        if round_number == in_round:
            os.kill(os.getpid(), number)
        return sums

    _after_training(then)


@mishap
def site_waits_for(file, in_round):
    """It makes `file` with the ending .reached, and goes on once `file` itself is there."""
    from tests.helpers import wait_for

    def then(round_number, sums):
        if round_number == in_round:
            Path(f"{file}.reached").touch()
            wait_for(Path(file).exists)
        return sums

    _after_training(then)


@mishap
def site_spoils_its_updates():
    """Its gate would stop a wrong shape, so that is changed afterwards."""
    to_bytes, now = wire.Vector.to_bytes, {}

    def then(round_number, sums):
        now["round"] = round_number
        spoilt = {
            2: {"values": sums.values * np.float32("nan")},
            3: {"values": sums.values * np.float32(1000)},
            5: {"weight": 1e6},
        }
        return dataclasses.replace(sums, **spoilt.get(round_number, {}))

    def spoilt_bytes(vector):
        whole = to_bytes(vector)
        return {1: whole[:-4], 4: bytes(2**22)}.get(now.pop("round", None), whole)

    _after_training(then)
    wire.Vector.to_bytes = spoilt_bytes


@mishap
def site_keeps_its_updates_in(file):
    def then(round_number, sums):
        with open(file, "ab") as kept:
            kept.write(sums.values.tobytes())
        return sums

    _after_training(then)


@mishap
def coordinator_is_killed(in_round):
    """The round has been aggregated, but it is in no record and no checkpoint."""
    record = Recorder.record

    def dying(self, line, **others):
        if line["step"] == in_round:
            os.kill(os.getpid(), signal.SIGKILL)
        record(self, line, **others)

    Recorder.record = dying


@mishap
def coordinator_keeps_requests_in(file):
    """That is every byte that a site has sent, as it is once TLS has been taken off."""
    handle = server._Admission.once_authenticated

    async def listening(self, request, proceed):
        with open(file, "ab") as kept:
            kept.write(request.state.protobuf_request.SerializeToString())
        return await handle(self, request, proceed)

    def keeping_masked_updates(self, *arguments):
        for site, (part, masked) in stage(self, *arguments):
            if self.question.kind == "report":
                with open("masked", "ab") as kept:
                    kept.write(masked)
            yield site, (part, masked)

    stage = Collector._masking_stage
    Collector._masking_stage = keeping_masked_updates
    server._Admission.once_authenticated = listening


@mishap
def coordinator_keeps_messages_in(file):
    """Each line has a site's name and its message, or "total" and a sum that has been opened."""
    understood, fields = connections._understood, wire.Vector.fields

    def keep(source, content):
        def plain(value):
            return value.tolist() if isinstance(value, np.ndarray) else vars(value)

        with open(file, "a") as kept:
            print(json.dumps([source, content], default=plain), file=kept)

    def message(event):
        keep(event.site, json.loads(event.payload.text))
        return understood(event)

    def total(vector, like):
        found = fields(vector, like)
        keep("total", {".".join(path): v for path, v in found.items() if path != ("values",)})
        return found

    connections._understood, wire.Vector.fields = message, total


@mishap
def requests_time_out_after(seconds):
    link._REQUEST_SECONDS = seconds
