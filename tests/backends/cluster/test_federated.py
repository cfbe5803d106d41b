import contextlib
import socket
import threading

import numpy as np
import psutil
import pytest

import fedtrain
from tests.helpers import NO_SPLIT, assert_close, clients, task, weights
from tests.tasks.samples import readings


@pytest.mark.slow
def test_workers_give_the_one_process_result_although_one_is_killed(train, caplog):
    class Kill(fedtrain.Callback):
        def on_record(self, record):
            if record["step"] == 3:  # the chief is by now in the middle of a later round
                task("worker", 1).kill()

    options = {
        "backend": "fedprox", "data": "digits", "model": "mlp", "hidden_units": 8, "dropout": 0.1,
        "rounds": 15, "clients_per_round": 6, "stragglers": 0.5, "local_epochs": 2,
    }  # fmt: skip
    before = psutil.Process().children()  # The tests of real sites keep a fork server.
    spread, alone = train(num_workers=2, callbacks=[Kill()], **options), train(**options)
    assert "worker-1 was killed by signal 9" in caplog.text
    assert_close(weights(spread), weights(alone))
    assert [record["step"] for record in spread.history] == list(range(1, 16))
    assert set(psutil.Process().children()) <= set(before)


@pytest.mark.slow
def test_workers_take_the_native_step_and_give_the_plain_result(fit):
    libraries = []

    class Look(fedtrain.Callback):
        def on_record(self, record):
            if record["step"] == 1:
                libraries.extend(each.path for each in task("worker").memory_maps())

    options = {
        "backend": "fedprox", "data": readings(80), "label": "level", "time_column": "when",
        "client_column": "site", "window": 4, "rounds": 3, "eval_every": 1, "weight_decay": 0.1,
        "clip_norm": 1, "faulty_clients": 0.5, "fault": "flip_labels", "learning_rate": 0.03,
    }  # fmt: skip
    spread = fit(num_workers=1, callbacks=[Look()], **options)
    assert any("llvmlite" in path for path in libraries)
    assert_close(weights(spread), weights(fit(fast_paths=False, **options)), atol=2e-6)


@pytest.mark.slow
def test_a_cluster_does_not_go_through_a_proxy(fit, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for name in ("http_proxy", "https_proxy", "grpc_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_grpc_proxy", "example.org")

        def give_up():
            # A task that has connected would wait for the proxy's answer for ever.
            with contextlib.suppress(OSError):
                proxy.accept()
                task("chief").kill()

        threading.Thread(target=give_up, daemon=True).start()
        assert fit(data=clients()[1], num_workers=1, rounds=2).step == 2
        proxy.shutdown(socket.SHUT_RDWR)


@pytest.mark.slow
def test_a_worker_maps_the_data_and_holds_no_copy(fit):
    x = np.zeros((3000, 25_000), np.float32)
    x[:, 0], found = np.arange(len(x)) % 2, []

    class Look(fedtrain.Callback):
        def on_record(self, record):
            maps = task("worker").memory_maps()
            found.extend(each for each in maps if each.path.endswith("/0.bin"))

    data = (x, np.arange(len(x)) % 2, np.arange(len(x)) // 30)
    options = {"rounds": 2, "clients_per_round": 2, "eval_every": 1, **NO_SPLIT}
    fit(data=data, num_workers=1, callbacks=[Look()], **options)
    assert found and all(0 < each.rss < x.nbytes / 4 for each in found)
