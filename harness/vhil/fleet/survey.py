"""Before any test starts: checks each node's versions, and has it describe itself and plan."""

import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import pytest

from vhil.core.errors import ExitCode
from vhil.core.records import Problem, RunInfo
from vhil.core.text import some
from vhil.fleet.cluster import Cluster, RayNode
from vhil.fleet.jobs import SILENCE_SECONDS, Job, TargetNode
from vhil.fleet.messages import Entry, Lost, TaskUpdate
from vhil.fleet.node_runner import plan_only
from vhil.fleet.versions import differences, make_probe
from vhil.process.linux import describe_exit
from vhil.results.completeness import stack_of
from vhil.results.digest import machine_facts
from vhil.selection.shards import share_out

_SILENT = Lost(f"it gave no answer in {SILENCE_SECONDS:g} s")


@dataclass
class _NodeCheck:
    job: Job
    ray_node: RayNode
    info: RunInfo | None = None
    entries: list[Entry] | None = None
    problems: list[Problem] = field(default_factory=list)

    @property
    def offered(self) -> int:
        return int(self.ray_node.resources.get(self.job.resource, 0))

    def fail(self, message: str, exit_code: int = ExitCode.MACHINE) -> None:
        self.problems.append(Problem(message=message, exit_code=exit_code))

    def failed(self, exit_code: int) -> bool:
        return any(problem.exit_code == exit_code for problem in self.problems)


def survey(cluster: Cluster, jobs: Sequence[Job]) -> None:
    """Gives each job its nodes and its plan, or else stops it."""
    ray_nodes = cluster.ray_nodes()
    checks = [
        check
        for job in jobs
        for ray_node in ray_nodes
        if (check := _NodeCheck(job, ray_node)).offered
    ]
    _compare_versions(cluster, checks)
    refused = {check.job.target for check in checks if check.failed(ExitCode.USAGE)}
    _inspect(
        cluster,
        [check for check in checks if not check.problems and check.job.target not in refused],
    )
    for job in jobs:
        if job.finished:
            continue  # Another job of its target has stopped them all.
        if own := [check for check in checks if check.job is job]:
            _conclude(job, own)
        else:
            job.collector.stop(
                f"no node of the cluster offers the resource {job.resource}. Add such a node, "
                "or declare the resource where `ray start` is run."
            )
    for target in dict.fromkeys(job.target for job in jobs):
        if surveyed := [job for job in jobs if job.target == target and job.nodes]:
            _plan(surveyed)


def _plan(jobs: Sequence[Job]) -> None:
    """Makes one plan of a target's jobs, and leaves each only its tests of this shard."""
    info, settings = jobs[0].collector.info, jobs[0].settings
    groups = [{entry.nodeid: entry.group for entry in job.entries} for job in jobs]
    shares, info.shard = share_out(groups, settings.durations, settings.shard)
    for job, share in zip(jobs, shares, strict=True):
        first = next(iter(job.nodes.values()))
        info.planned += [test for test in first.info.planned if test.nodeid in share]
        for node in job.nodes.values():
            node.entries[:] = [entry for entry in node.entries if entry.nodeid in share]
            info.skipped_files |= node.info.skipped_files
        job.entries = first.entries
    jobs[0].collector.save()


def _compare_versions(cluster: Cluster, checks: list[_NodeCheck]) -> None:
    probe = make_probe()
    calls = {
        node_id: cluster.ask(node_id, probe) for node_id in {check.ray_node.id for check in checks}
    }
    ours, answers = probe(), _gather(cluster, calls.values())
    for check in checks:
        theirs = answers[calls[check.ray_node.id]]
        if isinstance(theirs, Lost):
            check.fail(theirs.reason)
        elif unlike := differences(ours, theirs):
            advice = "Install the same on both, in the Python that Ray runs in."
            check.fail(f"it has {', and '.join(unlike)}. {advice}", ExitCode.USAGE)


def _inspect(cluster: Cluster, checks: list[_NodeCheck]) -> None:
    calls = {
        cluster.ask(check.ray_node.id, plan_only, check.job.launch_spec()): check
        for check in checks
    }
    for call, answer in _gather(cluster, calls).items():
        if isinstance(answer, Lost):
            calls[call].fail(answer.reason)
        else:
            _record_plan(calls[call], answer)


def _gather(cluster: Cluster, calls: Collection[Any]) -> dict[Any, Any]:
    answers: dict[Any, Any] = {}
    deadline = time.monotonic() + SILENCE_SECONDS
    while (waiting := set(calls) - answers.keys()) and time.monotonic() < deadline:
        answers |= cluster.answers(waiting, 1.0)
    return {call: answers.get(call, _SILENT) for call in calls}


def _record_plan(check: _NodeCheck, update: TaskUpdate) -> None:
    collector, name = check.job.collector, f"{check.ray_node.name}/survey"
    collector.store_logs(name, update.logs)
    check.entries = update.manifest
    if update.info:
        check.info = RunInfo.model_validate_json(update.info)
        check.problems += check.info.problems
    if not check.problems and (check.entries is None or check.info is None):
        words = collector.log_tail(name)
        if update.status == pytest.ExitCode.USAGE_ERROR:
            check.fail(f"pytest refused to start:\n{words}", ExitCode.USAGE)
        else:
            check.fail(f"pytest {describe_exit(update.status or 0)}:\n{words}")


def _conclude(job: Job, checks: list[_NodeCheck]) -> None:
    collector = job.collector
    if misused := [check for check in checks if check.failed(ExitCode.USAGE)]:
        for message in _complaints(misused):
            collector.problem(message, ExitCode.USAGE)
        collector.stop(collector.info.problems[0].message, ExitCode.USAGE)
        return
    nodes = [
        TargetNode(
            check.ray_node.id, check.ray_node.name, check.offered, check.info, check.entries or []
        )
        for check in checks
        if check.info and not check.problems
    ]
    if not nodes:
        collector.stop("\n".join(["no node can run this target:", *_complaints(checks)]))
        return
    for complaint in _complaints(checks):
        collector.warn(f"left out {complaint}")
    job.nodes, job.entries = {node.id: node for node in nodes}, nodes[0].entries
    job.largest_broken = max(
        (check.offered for check in checks if check.failed(ExitCode.MACHINE)), default=0
    )
    _describe(job, nodes)
    if disagreement := _disagreement(nodes):
        collector.stop(disagreement, ExitCode.USAGE)


def _complaints(checks: list[_NodeCheck]) -> list[str]:
    grouped: dict[str, list[str]] = {}
    for check in checks:
        for problem in check.problems:
            grouped.setdefault(problem.message, []).append(check.ray_node.name)
    return [f"{some(names, 20)}: {message}" for message, names in grouped.items()]


def _describe(job: Job, nodes: list[TargetNode]) -> None:
    collector, infos = job.collector, [node.info for node in nodes]
    info, first = collector.info, infos[0]
    info.packages = first.packages
    described = {node.name for node in info.nodes}  # By another job of this target.
    info.python = _each(each.python for each in infos)
    info.devices = [device for each in infos for device in each.devices]
    info.capabilities = sorted({name for each in infos for name in each.capabilities})
    parts = dict.fromkeys(part for each in infos for part in each.driver)
    info.driver = {part: _each(each.driver.get(part, "") for each in infos) for part in parts}
    for node in nodes:
        collector.add_node(node.name, node.info)
        if node.name in described:
            continue
        facts = ", ".join(f"{name} {value}" for name, value in machine_facts(node.info).items())
        collector.say(f"{node.name} offers {node.offered} {job.resource}: {facts}")
        for warning in node.info.warnings:
            collector.warn(f"{node.name}: {warning}")


def _each(values: Iterable[str]) -> str:
    return ", ".join(sorted(set(values) - {""}))


def _disagreement(nodes: list[TargetNode]) -> str | None:
    stacks = {node.name: stack_of(node.info) for node in nodes}
    unlike = []
    for package in sorted({package for stack in stacks.values() for package in stack}):
        grouped: dict[str, list[str]] = {}
        for name, stack in stacks.items():
            grouped.setdefault(stack.get(package, "absent"), []).append(name)
        if len(grouped) > 1:
            where = (f"{version} on {some(names)}" for version, names in grouped.items())
            unlike.append(f"{package} is {' and '.join(where)}")
    if unlike:
        return f"the nodes have different stacks: {'; '.join(unlike)}. Install one on them all."
    planned = [{entry.nodeid for entry in node.entries} for node in nodes]
    if odd := set().union(*planned) - planned[0].intersection(*planned):
        return (
            f"the nodes collected different tests, such as {some(sorted(odd))}. "
            "Make the tests' ids the same on every machine and in every run."
        )
    return None
