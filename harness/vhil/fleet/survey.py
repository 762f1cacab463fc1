"""Before any test starts: checks each node's versions, and has it describe itself and plan."""

import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import pytest

from vhil.core.errors import ExitCode
from vhil.core.records import Problem, RunInfo
from vhil.core.text import some
from vhil.fleet.cluster import Cluster, Member
from vhil.fleet.jobs import SILENCE_SECONDS, Job, Site
from vhil.fleet.messages import Entry, Lost, TaskUpdate
from vhil.fleet.node_runner import plan_only
from vhil.fleet.versions import differences, make_probe
from vhil.process.linux import describe_exit
from vhil.results.completeness import stack_of
from vhil.results.digest import machine_facts
from vhil.selection.shards import share_out

_SILENT = Lost(f"it gave no answer in {SILENCE_SECONDS:g} s")


@dataclass
class _Visit:
    job: Job
    member: Member
    info: RunInfo | None = None
    entries: list[Entry] | None = None
    problems: list[Problem] = field(default_factory=list)

    @property
    def offered(self) -> int:
        return int(self.member.resources.get(self.job.resource, 0))

    def fail(self, message: str, exit_code: int = ExitCode.MACHINE) -> None:
        self.problems.append(Problem(message=message, exit_code=exit_code))

    def failed(self, exit_code: int) -> bool:
        return any(problem.exit_code == exit_code for problem in self.problems)


def survey(cluster: Cluster, jobs: Sequence[Job]) -> None:
    """Gives each job its sites and its plan, or else stops it."""
    members = cluster.members()
    visits = [v for job in jobs for member in members if (v := _Visit(job, member)).offered]
    _compare_versions(cluster, visits)
    refused = {visit.job.target for visit in visits if visit.failed(ExitCode.USAGE)}
    _inspect(cluster, [v for v in visits if not v.problems and v.job.target not in refused])
    for job in jobs:
        if job.finished:
            continue  # Another job of its target has stopped them all.
        if own := [visit for visit in visits if visit.job is job]:
            _conclude(job, own)
        else:
            job.collector.stop(
                f"no node of the cluster offers the resource {job.resource}. Add such a node, "
                "or declare the resource where `ray start` is run."
            )
    for target in dict.fromkeys(job.target for job in jobs):
        if surveyed := [job for job in jobs if job.target == target and job.sites]:
            _plan(surveyed)


def _plan(jobs: Sequence[Job]) -> None:
    """Makes one plan of a target's jobs, and leaves each only its tests of this shard."""
    info, settings = jobs[0].collector.info, jobs[0].settings
    groups = [{entry.nodeid: entry.group for entry in job.entries} for job in jobs]
    shares, info.shard = share_out(groups, settings.durations, settings.shard)
    for job, share in zip(jobs, shares, strict=True):
        first = next(iter(job.sites.values()))
        info.planned += [test for test in first.info.planned if test.nodeid in share]
        for site in job.sites.values():
            site.entries[:] = [entry for entry in site.entries if entry.nodeid in share]
            info.skipped_files |= site.info.skipped_files
        job.entries = first.entries
    jobs[0].collector.save()


def _compare_versions(cluster: Cluster, visits: list[_Visit]) -> None:
    probe = make_probe()
    calls = {node: cluster.ask(node, probe) for node in {visit.member.id for visit in visits}}
    ours, answers = probe(), _gather(cluster, calls.values())
    for visit in visits:
        theirs = answers[calls[visit.member.id]]
        if isinstance(theirs, Lost):
            visit.fail(theirs.reason)
        elif unlike := differences(ours, theirs):
            advice = "Install the same on both, in the Python that Ray runs in."
            visit.fail(f"it has {', and '.join(unlike)}. {advice}", ExitCode.USAGE)


def _inspect(cluster: Cluster, visits: list[_Visit]) -> None:
    calls = {cluster.ask(v.member.id, plan_only, v.job.order()): v for v in visits}
    for call, answer in _gather(cluster, calls).items():
        if isinstance(answer, Lost):
            calls[call].fail(answer.reason)
        else:
            _hear(calls[call], answer)


def _gather(cluster: Cluster, calls: Collection[Any]) -> dict[Any, Any]:
    answers: dict[Any, Any] = {}
    deadline = time.monotonic() + SILENCE_SECONDS
    while (waiting := set(calls) - answers.keys()) and time.monotonic() < deadline:
        answers |= cluster.answers(waiting, 1.0)
    return {call: answers.get(call, _SILENT) for call in calls}


def _hear(visit: _Visit, update: TaskUpdate) -> None:
    collector, name = visit.job.collector, f"{visit.member.name}/survey"
    collector.store_logs(name, update.logs)
    visit.entries = update.manifest
    if update.info:
        visit.info = RunInfo.model_validate_json(update.info)
        visit.problems += visit.info.problems
    if not visit.problems and (visit.entries is None or visit.info is None):
        words = collector.last_words(name)
        if update.status == pytest.ExitCode.USAGE_ERROR:
            visit.fail(f"pytest refused to start:\n{words}", ExitCode.USAGE)
        else:
            visit.fail(f"pytest {describe_exit(update.status or 0)}:\n{words}")


def _conclude(job: Job, visits: list[_Visit]) -> None:
    collector = job.collector
    if misused := [visit for visit in visits if visit.failed(ExitCode.USAGE)]:
        for message in _complaints(misused):
            collector.problem(message, ExitCode.USAGE)
        collector.stop(collector.info.problems[0].message, ExitCode.USAGE)
        return
    sites = [
        Site(visit.member.id, visit.member.name, visit.offered, visit.info, visit.entries or [])
        for visit in visits
        if visit.info and not visit.problems
    ]
    if not sites:
        collector.stop("\n".join(["no node can run this target:", *_complaints(visits)]))
        return
    for complaint in _complaints(visits):
        collector.warn(f"left out {complaint}")
    job.sites, job.entries = {site.id: site for site in sites}, sites[0].entries
    job.largest_broken = max((v.offered for v in visits if v.failed(ExitCode.MACHINE)), default=0)
    _describe(job, sites)
    if disagreement := _disagreement(sites):
        collector.stop(disagreement, ExitCode.USAGE)


def _complaints(visits: list[_Visit]) -> list[str]:
    nodes: dict[str, list[str]] = {}
    for visit in visits:
        for problem in visit.problems:
            nodes.setdefault(problem.message, []).append(visit.member.name)
    return [f"{some(names, 20)}: {message}" for message, names in nodes.items()]


def _describe(job: Job, sites: list[Site]) -> None:
    collector, infos = job.collector, [site.info for site in sites]
    info, first = collector.info, infos[0]
    info.packages = first.packages
    described = {node.name for node in info.nodes}  # By another job of this target.
    info.python = _each(each.python for each in infos)
    info.devices = [device for each in infos for device in each.devices]
    info.capabilities = sorted({name for each in infos for name in each.capabilities})
    parts = dict.fromkeys(part for each in infos for part in each.driver)
    info.driver = {part: _each(each.driver.get(part, "") for each in infos) for part in parts}
    for site in sites:
        collector.add_node(site.name, site.info)
        if site.name in described:
            continue
        facts = ", ".join(f"{name} {value}" for name, value in machine_facts(site.info).items())
        collector.say(f"{site.name} offers {site.offered} {job.resource}: {facts}")
        for warning in site.info.warnings:
            collector.warn(f"{site.name}: {warning}")


def _each(values: Iterable[str]) -> str:
    return ", ".join(sorted(set(values) - {""}))


def _disagreement(sites: list[Site]) -> str | None:
    stacks = {site.name: stack_of(site.info) for site in sites}
    unlike = []
    for package in sorted({package for stack in stacks.values() for package in stack}):
        nodes: dict[str, list[str]] = {}
        for name, stack in stacks.items():
            nodes.setdefault(stack.get(package, "absent"), []).append(name)
        if len(nodes) > 1:
            where = (f"{version} on {some(names)}" for version, names in nodes.items())
            unlike.append(f"{package} is {' and '.join(where)}")
    if unlike:
        return f"the nodes have different stacks: {'; '.join(unlike)}. Install one on them all."
    planned = [{entry.nodeid for entry in site.entries} for site in sites]
    if odd := set().union(*planned) - planned[0].intersection(*planned):
        return (
            f"the nodes collected different tests, such as {some(sorted(odd))}. "
            "Make the tests' ids the same on every machine and in every run."
        )
    return None
