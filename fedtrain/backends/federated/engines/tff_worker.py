"""Owns TFF's worker process.

TFF's own launcher leaves the worker running after exit, waits for it without a deadline and
restarts it for ever, so this starts it and connects through `tff.framework`.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import functools
import logging
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import grpc

from fedtrain.backends.federated.engines import tff_install
from fedtrain.backends.federated.engines._tff import tf, tff
from fedtrain.errors import RunError, first_line
from fedtrain.system import clock, kernels, private_network
from fedtrain.system.processes import Child, free_ports

log = logging.getLogger(__name__)

_START_SECONDS = 60
_PING_SECONDS = 1
_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
]


class _Watchdog(threading.Thread):
    """Stops a worker that has frozen, which makes the calls that wait for it fail.

    A round may take any time, so the calls themselves have no deadline. But a worker that is only
    busy still answers at once that it has no such method as the one that is called here.
    """

    def __init__(self, channel: grpc.Channel, worker: Child, timeout: float) -> None:
        super().__init__(daemon=True)
        self.failure: str | None = None
        self._ping = channel.unary_unary("/fedtrain/Ping")
        self._worker = worker
        self._timeout = timeout
        self._is_closed = threading.Event()

    def run(self) -> None:
        # The silence counts from the first missed answer, since this process may have been paused.
        silent_since = None
        while not self._is_closed.wait(_PING_SECONDS):
            if self._is_answered():
                silent_since = None
            elif silent_since is None:
                silent_since = clock.now()
            elif clock.now() - silent_since > self._timeout:
                self.failure = (
                    f"TFF's worker has been silent for {self._timeout:g} s (--cluster_timeout)."
                )
                return self._worker.stop()

    def _is_answered(self) -> bool:
        try:
            self._ping(b"", timeout=_PING_SECONDS)
        except grpc.RpcError as error:
            return error.code() != grpc.StatusCode.DEADLINE_EXCEEDED
        return True

    def close(self) -> None:
        self._is_closed.set()
        self.join()


class _Stub(tff.framework.RemoteExecutorGrpcStub):
    """Fails where TFF's stub would ask for endless retries."""

    def __init__(self, channel: grpc.Channel, worker: Child, watchdog: _Watchdog) -> None:
        super().__init__(channel)
        self.closed = False
        self._worker, self._watchdog = worker, watchdog
        for name in ("get_executor", "create_value", "create_struct", "create_call", "compute"):
            setattr(self, name, functools.partial(self._call, getattr(self, name)))

    def _call(self, method: Callable[[object], object], request: object) -> object:
        if self.closed:
            raise RunError("TFF's worker has been stopped; stay within the `with` block.")
        try:
            return method(request)
        except (grpc.RpcError, tff.framework.RetryableError) as error:
            time.sleep(0.2)  # A dying process closes its sockets before it can be waited for.
            if self._worker.status is not None:
                failure = self._watchdog.failure or self._worker.exit_report()
                raise RunError(f"{failure} Repeat the command to resume.") from None
            details = error.details() if isinstance(error, grpc.Call) else str(error)
            raise RunError(f"TFF failed: {first_line(Exception(details))}") from error

    def dispose(self, request: object) -> None:
        with contextlib.suppress(grpc.RpcError, tff.framework.RetryableError, ValueError):
            super().dispose(request)  # Finalisers call this, also after the worker has gone.

    def dispose_executor(self, request: object) -> None:
        with contextlib.suppress(ValueError):
            super().dispose_executor(request)


@contextlib.contextmanager
def tff_runtime(onednn: bool, timeout: float, open_ports: bool = False) -> Iterator[None]:
    """Runs this block's TFF computations on a worker that ends with the block or the process."""
    binary = Path(tff.__file__).parent / "data" / "worker_binary"
    [port] = free_ports(1)
    command = [
        str(binary),
        f"--port={port}",
        f"--max_concurrent_computation_calls={kernels.cores()}",
    ]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # Its mode is 0700.
        network = stack.enter_context(private_network.for_servers(tff_install.WORKER, open_ports))
        if network:
            command = network.command(command)
            address = "unix:" + stack.enter_context(network.relay(port, folder))
        else:
            address = f"127.0.0.1:{port}"
            log.info("TFF's worker listens on port %d, without authentication.", port)
        worker = Child(
            "TFF's worker",
            command,
            folder / "worker.log",
            # Small dense steps are fastest on one thread each; convolutions want them all.
            {
                "TF_ENABLE_ONEDNN_OPTS": str(int(onednn)),
                "TF_NUM_INTRAOP_THREADS": str(int(not onednn)),
            },
        )
        stack.callback(worker.stop)
        channel = grpc.insecure_channel(address, _CHANNEL_OPTIONS)
        stack.callback(channel.close)
        watchdog = _Watchdog(channel, worker, timeout)
        stub = _Stub(channel, worker, watchdog)
        stack.callback(setattr, stub, "closed", True)
        _wait_until_ready(channel, worker)
        watchdog.start()
        stack.callback(watchdog.close)
        context = stack.enter_context(contextlib.closing(_Context(stub)))
        stack.enter_context(tff.framework.get_context_stack().install(context))
        yield


def _wait_until_ready(channel: grpc.Channel, worker: Child) -> None:
    ready, deadline = grpc.channel_ready_future(channel), clock.now() + _START_SECONDS
    while not ready.done():
        if worker.status is not None:
            raise RunError(worker.exit_report())
        if clock.now() > deadline:
            raise RunError(
                f"TFF's worker did not answer in {_START_SECONDS} s; use --engine=compiled."
            )
        time.sleep(0.01)


def _compile(computation: tff.Computation) -> tff.Computation:
    """Compiles for the worker. It has no cryptography, so secure sums become range-checked sums."""
    if "secure" in computation.to_building_block().compact_representation():
        computation = tff.backends.test.replace_secure_intrinsics_with_bodies(computation)
    desugared, _ = tff.tensorflow.replace_intrinsics_with_bodies(computation.to_building_block())
    computation = tff.framework.ConcreteComputation(
        computation_proto=desugared.proto, context_stack=tff.framework.get_context_stack()
    )
    return tff.backends.native.transform_to_native_form(
        computation, grappler_config=_grappler_config()
    )


def _grappler_config() -> tf.compat.v1.ConfigProto:
    """Returns TFF's own settings, but without the fusing of operations.

    Grappler runs in this process, and with oneDNN on it forms operations that the worker may lack.
    """
    config = tf.compat.v1.ConfigProto()
    options = config.graph_options.rewrite_options
    options.memory_optimization = options.constant_folding = options.AGGRESSIVE
    options.arithmetic_optimization = options.loop_optimization = options.AGGRESSIVE
    options.function_optimization = options.AGGRESSIVE
    options.remapping = options.OFF
    return config


class _Context(tff.framework.SyncContext):
    """TFF's own synchronous context would leave a thread and its event loop behind for ever."""

    def __init__(self, stub: _Stub) -> None:
        def executor(cardinalities: dict[object, int]) -> tff.framework.RemoteExecutor:
            # Values are freed one by one: TFF's batches of 20 would keep 20 rounds' data alive.
            remote = tff.framework.RemoteExecutor(stub, dispose_batch_size=1)
            remote.set_cardinalities({tff.CLIENTS: 0, **cardinalities})
            return remote

        self._context = tff.framework.AsyncExecutionContext(
            executor_fn=tff.framework.ResourceManagingExecutorFactory(executor),
            compiler_fn=_compile,
            transform_args=tff.tensorflow.transform_args,
            transform_result=tff.tensorflow.transform_result,
        )
        # The caller's thread may already run an event loop, as a notebook's does.
        self._thread = concurrent.futures.ThreadPoolExecutor(1)

    def invoke(self, comp: tff.Computation, arg: object) -> object:
        return self._thread.submit(asyncio.run, self._context.invoke(comp, arg)).result()

    def close(self) -> None:
        self._thread.shutdown(wait=False)
