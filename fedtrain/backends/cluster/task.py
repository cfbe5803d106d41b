"""One task's process: how it is started, and what it runs."""

from __future__ import annotations

import contextlib
import logging
import os
import pkgutil
import sys
import threading
import time
import traceback

from fedtrain.backends.cluster import spec
from fedtrain.backends.cluster.job import Job
from fedtrain.backends.cluster.shared_files import Connection, SharedFiles
from fedtrain.errors import Diverged, RunError, UserError
from fedtrain.runs.directory import RunDirectory
from fedtrain.system import kernels, memory, paths, refusals
from fedtrain.system.private_network import PrivateNetwork
from fedtrain.system.processes import Child


def start(
    files: SharedFiles,
    cluster: spec.Cluster,
    task: spec.Task,
    network: PrivateNetwork | None = None,
) -> Child:
    files.run.logs.mkdir(exist_ok=True)
    place = [paths.for_tensorflow(files.run.path), files.attempt]
    environment = {
        "TF_CONFIG": cluster.tf_config(task),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "PYTHONUNBUFFERED": "1",
        "GRPC_FAIL_FAST": "use_caller",  # An inherited "false" would hide a dead task for ever.
        "no_grpc_proxy": ",".join(cluster.hosts),  # gRPC would send even these to `http_proxy`.
    }
    program = f"from {__name__} import main; main()"
    command = [sys.executable, "-c", program, *place, task.type, str(task.number)]
    command = network.command(command) if network else command
    return Child(str(task), command, files.run.logs / f"{task}.log", environment)


def serve(connection: Connection) -> None:
    """Runs a worker or parameter server, which executes whatever its coordinator sends."""
    from fedtrain.bridge import tf

    task, cluster = connection.cluster.task, tf.train.ClusterSpec(connection.cluster.addresses)
    server = tf.distribute.Server(cluster, task.type, task.number, protocol="grpc")
    connection.files.write_status(task, "up")
    print(f"{task} serves on {connection.cluster.addresses[task.type][task.number]}")
    server.join()


class _WarningForwarder(logging.Handler):
    def __init__(self, connection: Connection) -> None:
        super().__init__(logging.WARNING)
        self._connection = connection

    def emit(self, record: logging.LogRecord) -> None:
        self._connection.send("warn", record.getMessage())


def _send_heartbeats(files: SharedFiles, task: spec.Task) -> None:
    while True:
        with contextlib.suppress(OSError):  # The chief removes the attempt's folder as it ends.
            files.write_status(task, "heartbeat", str(time.time()))
        time.sleep(0.5)


def _run(run_dir: str, attempt: str, kind: str, number: str) -> int:
    files, task = SharedFiles(RunDirectory(run_dir), attempt), spec.Task(kind, int(number))
    threading.Thread(target=_send_heartbeats, args=(files, task), daemon=True).start()
    job = Job.read(files.folder, files.run)
    cluster = spec.parse_tf_config() or spec.Cluster({}, (task,))
    connection = Connection(files, cluster, job.config.cluster_timeout)
    logging.getLogger("fedtrain").addHandler(_WarningForwarder(connection))
    kernels.choose_kernels(job.config.model, job.schema.input_shape)
    print(f"{task} started as process {os.getpid()}")
    try:
        # The main process has made the checks of a new run.
        with memory.explaining_exhaustion(), refusals.waived_if(True):
            pkgutil.resolve_name(job.entry)(job, connection)
    except Exception as error:
        traceback.print_exc()
        if isinstance(error, RunError | UserError):
            connection.send("fail", str(error), isinstance(error, Diverged))
        return 1
    return 0


def main() -> None:
    memory.collect_garbage_rarely()
    os._exit(_run(*sys.argv[1:]))  # A TensorFlow server cannot be stopped in any other way.
