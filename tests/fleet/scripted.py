"""A cluster in memory, for what is slow or impossible to stage on a real one."""

from dataclasses import dataclass, field, replace

from vhil.core.records import Cause, DeviceRecord, Package, PlannedTest, Problem, Result, RunInfo
from vhil.fleet.cluster import RayNode
from vhil.fleet.collector import ResultCollector
from vhil.fleet.dispatch import dispatch
from vhil.fleet.jobs import Job
from vhil.fleet.messages import Entry, Lost, Placement, SuiteBundle, TaskUpdate
from vhil.fleet.survey import survey
from vhil.profiles.schema import Limits
from vhil.results.folder import encode, read_results
from vhil.results.verdict import judge
from vhil.run.mailbox import Mailbox
from vhil.run.settings import Settings


@dataclass
class Case:
    name: str
    devices: tuple = (1, 1)
    needs: str = ""
    group: str = ""
    does: object = lambda task: "passed"
    """Gives an outcome, `Lost`, or the status with which pytest dies."""


@dataclass
class Machine:
    name: str
    devices: int = 2
    offered: int | None = None
    bad: tuple = ()
    alone: bool = False
    capabilities: tuple = ()
    torch: str = "2.0"
    problem: str = ""
    taken: set = field(default_factory=set)
    """Ray's ids that are not free."""
    alive: bool = True
    starts_tasks: bool = True

    def __post_init__(self):
        self.offered = self.devices if self.offered is None else self.offered


class ScriptedTask:
    def __init__(self, cluster, count, nodes):
        self.cluster, self.count, self.nodes = cluster, count, nodes
        self.machine, self.ids, self.queue, self.status = None, [], [], None
        self.running = False

    def place(self):
        for machine in (m for m in self.cluster.machines if m.alive and m.name in self.nodes):
            free = sorted(set(range(machine.offered)) - machine.taken)
            if not self.machine and len(free) >= self.count:
                self.machine, self.ids = machine, free[: self.count]
                machine.taken |= set(self.ids)
        return self.machine

    def locate(self, resource):
        return Placement(self.machine.name, [] if resource == "CPU" else list(map(str, self.ids)))

    def begin(self, spec):
        if self.count and not self.machine.starts_tasks:
            return Lost("no space left on device")
        self.spec, self.running = spec, bool(self.count)
        self.cluster.begun.append(self)
        self.cluster.peak = max(self.cluster.peak, sum(t.running for t in self.cluster.begun))
        if self.machine.problem:
            return TaskUpdate(info=self._info(), status=1)
        entries = [
            Entry(c.name, c.group or c.name, *c.devices, self._capable(c), "")
            for c in self.cluster.cases
        ]
        return TaskUpdate(manifest=entries, info=self._info())

    def run(self, nodeids):
        self.queue = [case for name in nodeids for case in self.cluster.cases if case.name == name]
        return self.update()

    def finish(self):
        self.status = self.status or 0
        return self.update()

    def update(self):
        if self.status is not None:
            self.running = False
            return TaskUpdate(info=self._info(finished="now"), status=self.status)
        case = self.queue.pop(0)
        most = 1 if self.machine.alone else self.machine.devices
        fits = self._capable(case) and case.devices[0] <= most
        outcome = case.does(self) if fits else "skipped"
        if isinstance(outcome, Lost):
            return outcome
        if isinstance(outcome, int):
            return TaskUpdate(info=self._info(), status=outcome)
        self.status = 1 if outcome == "infra" else self.status
        cause = Cause(kind="machine", line="it went bad") if outcome == "infra" else None
        evidence = {"task": self.cluster.begun.index(self), "devices": self.spec.devices}
        result = Result(
            nodeid=case.name, suite="s", outcome=outcome, cause=cause, evidence=evidence
        )
        return TaskUpdate(results=[encode(result)])

    def _capable(self, case):
        return not case.needs or case.needs in self.machine.capabilities

    def _info(self, **fields):
        machine = self.machine
        devices = [
            DeviceRecord(
                uid=f"d{n}",
                index=n,
                name="X",
                health="bad" if n in machine.bad else "ok",
                alone=machine.alone,
            )
            for n in range(machine.devices)
        ]
        info = RunInfo(
            target="t",
            planned=[PlannedTest(nodeid=case.name, suite="s") for case in self.cluster.cases],
            packages={"torch": Package(version=machine.torch)},
            devices=devices,
            problems=[Problem(message=machine.problem, exit_code=75)] if machine.problem else [],
            **fields,
        )
        return encode(info)


class ScriptedCluster:
    def __init__(self, folder, machines, cases, resource="GPU"):
        self.folder, self.machines, self.cases, self.resource = folder, machines, cases, resource
        self.begun, self.peak = [], 0

    def run(self, most_tasks=None, **limits):
        """Returns the gate's verdict."""
        folder, mailbox = self.folder / "t", Mailbox(self.folder / "mailbox")
        collector = ResultCollector(folder, RunInfo(target="t"), folder / "logs", mailbox)
        settings, bundle = Settings(report_dir=self.folder), SuiteBundle([], [], {}, "/")
        job = Job("t", self.resource, Limits(**limits), settings, bundle, collector)
        survey(self, [job])
        dispatch(self, [job], most_tasks)
        mailbox.deliver(info := RunInfo(target="t"))
        [stored] = runs = [read_results(folder, info)]
        self.results = {result.nodeid: result for result in stored.results}
        assert len(self.results) == len(stored.results), "a test has two results"
        self.outcomes = {name: result.outcome.value for name, result in self.results.items()}
        return judge(runs, gate=True)

    def ray_nodes(self):
        return [
            RayNode(m.name, m.name, {self.resource: m.offered}) for m in self.machines if m.alive
        ]

    def ask(self, node_id, function, spec=None):
        if spec is None:
            return lambda: function()
        task = ScriptedTask(self, 0, [node_id])
        task.place()
        return lambda: replace(task.begin(spec), status=0)

    def request(self, resource, count, node_ids):
        return ScriptedTask(self, count, node_ids)

    def call(self, task, method, *args):
        def answer():
            if not task.place():
                return None
            return getattr(task, method)(*args) if task.machine.alive else Lost("the node died")

        return answer

    def answers(self, calls, seconds):
        return {call: answer for call in list(calls) if (answer := call()) is not None}

    def end(self, task):
        task.running = False
        if task.machine:
            task.machine.taken -= set(task.ids)
