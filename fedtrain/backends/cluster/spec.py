"""Describes a cluster's tasks, from TF_CONFIG or the flags, and which this process starts."""

from __future__ import annotations

import dataclasses
import itertools
import json
import os
from pathlib import Path
from typing import NamedTuple

from fedtrain.config import Config
from fedtrain.errors import UserError, listing
from fedtrain.system import memory, paths, private_network
from fedtrain.system.processes import free_ports

_LEAST_BYTES_PER_TASK = 10**8  # Importing TensorFlow takes more than this.

LOCAL_TASKS = private_network.Servers(
    "A cluster on this machine",
    "Train in one process, with another --backend than parameter_server and no --num_workers",
)


class Task(NamedTuple):
    type: str
    number: int

    def __str__(self) -> str:
        return f"{self.type}-{self.number}"


CHIEF, EVALUATOR = Task("chief", 0), Task("evaluator", 0)


@dataclasses.dataclass(frozen=True)
class Cluster:
    """The tasks of a run, and those among them that this process starts.

    Attributes:
      addresses: TF_CONFIG's "cluster", without the evaluator.
      is_local: whether all its servers run on this machine, so that no other needs to reach them.
    """

    addresses: dict[str, list[str]]
    started_here: tuple[Task, ...]
    is_local: bool = False

    @property
    def task(self) -> Task:
        return self.started_here[0]

    @property
    def servers(self) -> list[Task]:
        """The workers and parameter servers."""
        counts = {kind: len(self.addresses.get(kind, ())) for kind in ("ps", "worker")}
        return [Task(kind, number) for kind, count in counts.items() for number in range(count)]

    @property
    def hosts(self) -> list[str]:
        addresses = itertools.chain(*self.addresses.values())
        return sorted({address.rpartition(":")[0].strip("[]") for address in addresses})

    def tf_config(self, task: Task) -> str:
        role = {"cluster": self.addresses, "task": {"type": task.type, "index": task.number}}
        return json.dumps(role if self.addresses else {})


def on_this_machine(config: Config, evaluator: bool) -> Cluster:
    """Returns the cluster that --num_workers and --num_ps ask for, or else the chief alone."""
    workers, ps = config.num_workers or 0, config.num_ps or 0
    if not workers:
        return Cluster({}, (CHIEF,))
    addresses = [f"127.0.0.1:{port}" for port in free_ports(1 + workers + ps)]
    jobs = {
        "chief": addresses[:1],
        "worker": addresses[1 : 1 + workers],
        "ps": addresses[1 + workers :],
    }
    jobs = {kind: hosts for kind, hosts in jobs.items() if hosts}
    return Cluster(jobs, (CHIEF, *Cluster(jobs, ()).servers, *[EVALUATOR] * evaluator), True)


def check_local_ports(config: Config) -> None:
    """Refuses a cluster on this machine whose ports could not be kept private."""
    private_network.check(LOCAL_TASKS, config.open_ports)


def parse_tf_config() -> Cluster | None:
    """Returns the cluster in TF_CONFIG with this process's role, or None if there is none."""
    try:
        content = json.loads(os.environ.get("TF_CONFIG") or "{}")
        if "sparseCluster" in content:
            raise UserError(
                "TF_CONFIG has a sparseCluster, but each task must know all the others. Give the "
                "whole cluster; in Kubeflow, set enableDynamicWorker to false."
            )
        if not content.get("cluster"):
            return None
        jobs = {kind: list(hosts) for kind, hosts in content["cluster"].items() if hosts}
        task = Task(content["task"]["type"], int(content["task"].get("index", 0)))
        if not all(host.rpartition(":")[2].isdigit() for hosts in jobs.values() for host in hosts):
            raise ValueError("an address lacks its port")
    except UserError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"TF_CONFIG is malformed ({error}); it must be JSON like "
            '{"cluster": {"chief": ["HOST:PORT"], "worker": [...], "ps": [...]}, '
            '"task": {"type": "worker", "index": 0}}.'
        ) from None
    jobs.pop("evaluator", None)
    if unknown := sorted(set(jobs) - {"chief", "master", "worker", "ps"}):
        raise UserError(
            f"TF_CONFIG's cluster has {listing(unknown)}; use chief (or master), worker, ps and "
            "evaluator."
        )
    if task != EVALUATOR and not 0 <= task.number < len(jobs.get(task.type, ())):
        raise UserError(f"TF_CONFIG names the task {task}, which its cluster does not have.")
    return _with_a_chief(jobs, task)


def _with_a_chief(jobs: dict[str, list[str]], task: Task) -> Cluster:
    """Takes as chief the `chief`, an older scheduler's `master`, or else the first worker."""
    chiefs = jobs.pop("chief", []) + jobs.pop("master", [])
    if not chiefs and "worker" in jobs:
        chiefs = [jobs["worker"].pop(0)]
        if task.type == "worker":
            task = Task("worker", task.number - 1) if task.number else CHIEF
    if len(chiefs) != 1:
        raise UserError("TF_CONFIG's cluster must list one chief or master, or else workers.")
    jobs = {kind: hosts for kind, hosts in {"chief": chiefs, **jobs}.items() if hosts}
    return Cluster(jobs, (CHIEF if task.type == "master" else task,))


def from_environment(config: Config) -> Cluster | None:
    """Returns the cluster in TF_CONFIG or None, and refuses flags that do not fit it."""
    cluster = parse_tf_config()
    if cluster is None:
        count = (config.num_workers or 0) + (config.num_ps or 0)
        remedy = "lower --num_workers or --num_ps"
        memory.check_fits(count * _LEAST_BYTES_PER_TASK, f"{count:,} tasks", remedy)
        return None
    if config.is_exact_fit:
        raise UserError("--backend=newton runs in one process; unset TF_CONFIG.")
    if not config.run_dir:
        raise UserError("With TF_CONFIG, set --run_dir to a folder that all the tasks share.")
    # A link to the folder would exist on one machine only, and the servers write its checkpoints.
    if config.backend == "estimator" and paths.looks_like_a_glob(Path(config.run_dir).expanduser()):
        raise UserError(
            "Estimator reads *, ?, [ and \\ in a path as a pattern. With TF_CONFIG, give --run_dir "
            "an absolute path without them; a symbolic link will do."
        )
    if config.mirrored:
        raise UserError("--mirrored would be ignored with TF_CONFIG. Remove it.")
    for kind, needed in (("worker", config.backend != "estimator"), ("ps", not config.federated)):
        if needed and kind not in cluster.addresses:
            raise UserError(
                f"TF_CONFIG's cluster needs a {kind} beside its chief for --backend="
                f"{config.backend}. Without a chief or master, the first worker is the chief."
            )
    for name, kind in (("num_workers", "worker"), ("num_ps", "ps")):
        if getattr(config, name) not in (None, len(cluster.addresses.get(kind, ()))):
            raise UserError(f"--{name} disagrees with TF_CONFIG. Remove it.")
    return cluster
