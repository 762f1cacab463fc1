"""Decides which tests run and in what order, and posts that plan for `run.json`."""

import random
import re
from collections.abc import Generator

import pytest

from vhil.child.preload import TRANSFORMERS, preload_for
from vhil.core.errors import UsageError
from vhil.core.records import NO_REASON, PlannedTest, Problem, Shard, plan_hash
from vhil.core.secrets import redact
from vhil.plugin.ids import path_in_id
from vhil.plugin.markers import DEMANDS, read_demands, shared_values
from vhil.plugin.state import Run
from vhil.selection.shards import split

_STACK_FIXTURES = {"on_device": "torch", "models": "transformers"}
_ENGINE_FIXTURES = {"start_engine", "start_server"}
_LEASING_FIXTURES = {*_ENGINE_FIXTURES, "trainer", "on_device", "on_devices"}


def suite_of(item: pytest.Item) -> str:
    return item.path.parent.name


def _fixtures(item: pytest.Item) -> set[str]:
    return set(getattr(item, "fixturenames", ()))


def engine_group(item: pytest.Item) -> str:
    """Tests that may share a child: those of one file that `shares_engine` does not part."""
    if "trainer" in _fixtures(item):
        return item.nodeid
    # An object's address would differ from one worker or shard to the next.
    values = re.sub(r" at 0x[0-9a-f]+", "", str(shared_values(item)))
    return f"{item.nodeid.partition('::')[0]} {values}"


class Planner:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._collection_errors: list[str] = []
        self._collected = False
        self._skipped_files: dict[str, str] = {}

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if report.failed:
            report.longrepr = redact(report.longreprtext)
        elif report.skipped and isinstance(report.longrepr, tuple):
            reason = report.longrepr[2].removeprefix("Skipped").lstrip(": ")
            self._skipped_files[path_in_id(collector.path, collector.config)] = reason or NO_REASON
        return report

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            last_lines = "\n".join(report.longreprtext.splitlines()[-8:])
            self._collection_errors.append(f"cannot collect {report.nodeid}:\n{last_lines}")

    def pytest_collection_modifyitems(self) -> None:
        self._collected = True

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Every plugin has now chosen, unless the collection was cut short."""
        if self._collected:
            self._plan(session.items)
            if not self._run.settings.dealt:
                self.warm_for(session.items)

    def _plan(self, items: list[pytest.Item]) -> None:
        run, problem = self._run, None
        if run.settings.listing:
            tier = self._in_tier(items)
            run.post(planned=[PlannedTest(nodeid=i.nodeid, suite=suite_of(i)) for i in tier])
            return
        try:
            if self._collection_errors:
                raise UsageError("\n".join(self._collection_errors))
            shard = self._select(items)
            if not run.collect_only:
                self._require_stack(items)
        except UsageError as error:
            if run.collect_only:
                raise pytest.UsageError(str(error)) from None
            # Raised in an xdist worker, this would be shown as an internal error.
            shard, problem = Shard(), Problem(message=str(error), exit_code=error.exit_code)
            items.clear()
        # Every xdist worker posts the same.
        if not run.collect_only:
            run.post(
                planned=[self._planned(item) for item in items],
                shard=shard,
                skipped_files=self._skipped_files,
                problems=[problem] if problem else [],
            )

    def warm_for(self, items: list[pytest.Item]) -> None:
        """The warm parents import side by side, while the first tests run."""
        if self._run.collect_only or self._run.settings.cold:
            return
        preloads = set()
        for item in (item for item in items if not self._unmet(item)):
            if _fixtures(item) & _LEASING_FIXTURES:
                preloads.add(preload_for(item.stash[DEMANDS].capabilities))
            if "reference" in _fixtures(item):
                preloads.add(TRANSFORMERS)
        for preload in preloads:
            self._run.supervisor.fork_server.warm(preload)

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if reason := self._unmet(item):
            pytest.skip(reason)

    def _in_tier(self, items: list[pytest.Item]) -> list[pytest.Item]:
        for item in items:
            item.stash[DEMANDS] = read_demands(item)
        nightly = self._run.settings.tier == "nightly"
        return [item for item in items if nightly or not item.stash[DEMANDS].nightly]

    def _select(self, items: list[pytest.Item]) -> Shard:
        settings, tier = self._run.settings, self._in_tier(items)
        if items and not tier:
            option = "--tier" if settings.managed else "--vhil-tier"
            raise UsageError(f"every selected test is nightly. Add {option} nightly.")
        index, count = settings.shard
        groups = {item.nodeid: engine_group(item) for item in tier}
        ours = set(split(list(groups.items()), settings.durations, count)[index - 1])
        self._run.config.hook.pytest_deselected(items=[i for i in items if i.nodeid not in ours])
        order = {group: place for place, group in enumerate(dict.fromkeys(groups.values()))}
        items[:] = sorted(
            (i for i in tier if i.nodeid in ours), key=lambda i: order[groups[i.nodeid]]
        )
        if settings.shuffle is not None:
            random.Random(settings.shuffle).shuffle(items)
        return Shard(index=index, count=count, plan_hash=plan_hash(groups), plan_size=len(groups))

    def _planned(self, item: pytest.Item) -> PlannedTest:
        used = set() if self._unmet(item) else _fixtures(item)
        count = item.stash[DEMANDS].device_count(self._run.usable_devices)
        return PlannedTest(
            nodeid=item.nodeid,
            suite=suite_of(item),
            devices=count if used & _LEASING_FIXTURES else 0,
            group=engine_group(item) if used & _ENGINE_FIXTURES else "",
        )

    def _unmet(self, item: pytest.Item) -> str | None:
        info = self._run.info
        device = self._run.target.profile.device
        return item.stash[DEMANDS].unmet(device, info.capabilities, len(info.devices))

    def _require_stack(self, items: list[pytest.Item]) -> None:
        absent: dict[str, set[str]] = {}
        for item in (item for item in items if not self._unmet(item)):
            needed = {"vllm", "verl"} & set(item.stash[DEMANDS].capabilities)
            needed |= {_STACK_FIXTURES.get(name, "") for name in _fixtures(item)}
            for package in needed - self._run.info.packages.keys() - {""}:
                absent.setdefault(package, set()).add(suite_of(item))
        if absent:
            suites = sorted(set().union(*absent.values()))
            raise UsageError(
                f"this Python has no {', '.join(sorted(absent))}, which {', '.join(suites)} cannot "
                "run without. Install vhil beside the stack under test, or let scripts/vhil build "
                'one. A runner that has no verl says so in its profile: without = ["verl"].'
            )
