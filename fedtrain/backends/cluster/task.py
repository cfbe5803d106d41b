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
from fedtrain.backends.cluster.shared_files import Board, Link
from fedtrain.errors import RunError, UserError
from fedtrain.runs.directory import RunDirectory
from fedtrain.system import kernels, memory, paths
from fedtrain.system.processes import Child


def start(board: Board, cluster: spec.Cluster, task: spec.Task) -> Child:
    board.run.logs.mkdir(exist_ok=True)
    place = [paths.for_tensorflow(board.run.path), board.attempt]
    environment = {
        "TF_CONFIG": cluster.tf_config(task),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "PYTHONUNBUFFERED": "1",
        "GRPC_FAIL_FAST": "use_caller",  # An inherited "false" would hide a dead task for ever.
        "no_grpc_proxy": ",".join(cluster.hosts),  # gRPC would send even these to `http_proxy`.
    }
    program = f"from {__name__} import main; main()"
    command = [sys.executable, "-c", program, *place, task.type, str(task.number)]
    return Child(str(task), command, board.run.logs / f"{task}.log", environment)


def serve(link: Link) -> None:
    """A worker or parameter server that runs whatever its coordinator sends."""
    from fedtrain.bridge import tf

    task, cluster = link.cluster.task, tf.train.ClusterSpec(link.cluster.addresses)
    server = tf.distribute.Server(cluster, task.type, task.number, protocol="grpc")
    link.board.mark(task, "up")
    print(f"{task} serves on {link.cluster.addresses[task.type][task.number]}")
    server.join()


class _Forward(logging.Handler):
    def __init__(self, link: Link) -> None:
        super().__init__(logging.WARNING)
        self._link = link

    def emit(self, record: logging.LogRecord) -> None:
        self._link.send("warn", record.getMessage())


def _beat(board: Board, task: spec.Task) -> None:
    while True:
        with contextlib.suppress(OSError):  # The chief removes the attempt's folder as it ends.
            board.mark(task, "pulse", str(time.time()))
        time.sleep(0.5)


def _run(run_dir: str, attempt: str, kind: str, number: str) -> int:
    board, task = Board(RunDirectory(run_dir), attempt), spec.Task(kind, int(number))
    threading.Thread(target=_beat, args=(board, task), daemon=True).start()
    job = Job.read(board.folder, board.run)
    cluster = spec.Cluster((spec.parse_tf_config() or spec.CHIEF_ALONE).addresses, (task,))
    link = Link(board, cluster, job.config.cluster_timeout)
    logging.getLogger("fedtrain").addHandler(_Forward(link))
    kernels.choose_kernels(job.config.model, job.schema.input_shape)
    print(f"{task} started as process {os.getpid()}")
    try:
        with memory.explaining_exhaustion():
            pkgutil.resolve_name(job.entry)(job, link)
    except Exception as error:
        traceback.print_exc()
        if isinstance(error, RunError | UserError):
            link.send("fail", str(error))
        return 1
    return 0


def main() -> None:
    os._exit(_run(*sys.argv[1:]))  # A TensorFlow server cannot be stopped in any other way.
