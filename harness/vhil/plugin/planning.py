"""Decides which tests run and in what order, and posts that plan for `run.json`."""

import random
import re
from collections.abc import Generator, Iterator
from functools import cache

import pytest

from vhil.child.preload import TRANSFORMERS, preload_for
from vhil.core.device_plugin import most_together
from vhil.core.errors import UsageError
from vhil.core.locations import SUITES, suite_names
from vhil.core.records import NO_REASON, PlannedTest, Problem, Shard
from vhil.core.secrets import redact
from vhil.core.text import matches_stars
from vhil.plugin.ids import path_in_id
from vhil.plugin.markers import DEMANDS, read_demands, shared_values
from vhil.plugin.state import Run
from vhil.selection.shards import share_out

_STACK_FIXTURES = {"on_device": "torch", "models": "transformers"}
_ENGINE_FIXTURES = {"start_engine", "start_server"}
_LEASING_FIXTURES = {*_ENGINE_FIXTURES, "trainer", "on_device", "on_devices"}
_built_in_names = cache(suite_names)


def suite_of(item: pytest.Item) -> str:
    name = item.path.parent.name
    is_a_namesake = name in _built_in_names() and not item.path.is_relative_to(SUITES)
    return f"./{name}" if is_a_namesake else name


def _fixtures(item: pytest.Item) -> set[str]:
    return set(getattr(item, "fixturenames", ()))


def engine_group(item: pytest.Item) -> str:
    """Tests that may share a child: those of one file that `shares_engine` does not part."""
    if "trainer" in _fixtures(item) and not item.get_closest_marker("shares_engine"):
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
        self._before_deselection: list[pytest.Item] = []

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._before_deselection.append(item)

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
            self._list(items if run.settings.listing == "selected" else self._before_deselection)
            return
        try:
            self._check_collection(items)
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
        if run.collect_only:
            return
        ours = {item.nodeid: self._planned(item) for item in items}
        problems = [problem] if problem else []
        if not problem and (unused := list(self._unused_entries())):
            run.post(warnings=unused)
        if run.settings.assigned is None:
            skipped = self._skipped_files
            run.post(
                planned=[*ours.values()], shard=shard, skipped_files=skipped, problems=problems
            )
        else:
            run.post(planned=[ours.get(t.nodeid, t) for t in run.plan()], problems=problems)

    def _unused_entries(self) -> Iterator[str]:
        """Of the profile. One can be judged only if all that it could match was collected."""
        run, profile = self._run, self._run.target.profile
        here = run.config.invocation_params.dir
        whole = [
            path_in_id((here / a).resolve(), run.config) for a in run.config.args if "::" not in a
        ]
        is_all = run.info.required_suites == run.info.profile_suites != []
        ids = [item.nodeid for item in self._before_deselection]
        known = [issue for issue in profile.known if issue.affects(run.info.packages)]
        for what, tests in [
            ("known issue", [each.test for each in known]),
            ("quarantine", [each.test for each in profile.quarantine]),
        ]:
            for test in tests:
                folder, _, rest = test.partition("/")
                suite = rest.partition("/")[0]
                if folder == SUITES.name and "*" not in suite and suite not in _built_in_names():
                    was_collected = is_all and not (here / folder / suite).exists()
                elif "*" in test.rpartition("/")[0] or "/" not in test:
                    was_collected = is_all and not run.settings.one_of_several
                else:
                    was_collected = test.startswith(
                        tuple(p + e for p in whole for e in ("/", "::"))
                    )
                was_collected &= test.partition("::")[0] not in self._skipped_files
                if was_collected and not any(matches_stars(test, nodeid) for nodeid in ids):
                    yield f"the {what} for {test} matches no test. Correct it, or remove it."

    def _list(self, items: list[pytest.Item]) -> None:
        try:
            self._check_collection(items)
            planned = [
                PlannedTest(nodeid=item.nodeid, suite=suite_of(item), group=engine_group(item))
                for item in self._affected(self._in_tier(items))
            ]
        except UsageError as error:
            self._run.post(problems=[Problem(message=str(error), exit_code=error.exit_code)])
        else:
            self._run.post(planned=planned, skipped_files=self._skipped_files)

    def _check_collection(self, items: list[pytest.Item]) -> None:
        if self._collection_errors:
            raise UsageError("\n".join(self._collection_errors))
        file = self._run.settings.config_file
        if file and (ours := [item for item in items if item.path.is_relative_to(SUITES)]):
            raise UsageError(
                f"{ours[0].nodeid} is a built-in test, and cannot run under {file}. Name its suite "
                "as an argument of `vhil run`, and keep it out of the other paths and `addopts`."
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

    def _affected(self, items: list[pytest.Item]) -> list[pytest.Item]:
        if self._run.settings.spared is None:
            return items
        spared, is_known = set(self._run.settings.spared), self._run.settings.info is not None
        return [i for i in items if i.nodeid not in spared and not (is_known and self._unmet(i))]

    def _select(self, items: list[pytest.Item]) -> Shard:
        settings, tier = self._run.settings, self._in_tier(items)
        if items and not tier and settings.assigned is None and not settings.one_of_several:
            option = "--tier" if settings.managed else "--vhil-tier"
            raise UsageError(f"every selected test is nightly. Add {option} nightly.")
        place = {nodeid: number for number, nodeid in enumerate(settings.first)}
        tier = sorted(self._affected(tier), key=lambda item: place.get(item.nodeid, len(place)))
        groups = {item.nodeid: engine_group(item) for item in tier}
        [ours], shard = share_out([groups], settings.durations, settings.shard)
        if settings.assigned is not None:
            if odd := sorted(groups.keys() ^ settings.assigned.keys()):
                raise UsageError(
                    f"two collections found different tests, such as {odd[0]}. "
                    "Give parameters a fixed order and id."
                )
            ours = {nodeid for nodeid, runs in settings.assigned.items() if runs}
        self._run.config.hook.pytest_deselected(items=[i for i in items if i.nodeid not in ours])
        order = {group: place for place, group in enumerate(dict.fromkeys(groups.values()))}
        items[:] = sorted(
            (i for i in tier if i.nodeid in ours), key=lambda i: order[groups[i.nodeid]]
        )
        if settings.shuffle is not None:
            random.Random(settings.shuffle).shuffle(items)
        return shard

    def _planned(self, item: pytest.Item) -> PlannedTest:
        used = set() if self._unmet(item) else _fixtures(item)
        usable = [d for d in self._run.info.devices if d.health in ("ok", "degraded")]
        count = item.stash[DEMANDS].device_count(most_together(usable))
        # Reading the stack's source is as slow as starting an engine, and a process does it once.
        shares = used & _ENGINE_FIXTURES or item.get_closest_marker("reads_source")
        return PlannedTest(
            nodeid=item.nodeid,
            suite=suite_of(item),
            devices=count if used & _LEASING_FIXTURES else 0,
            group=engine_group(item) if shares else "",
        )

    def _unmet(self, item: pytest.Item) -> str | None:
        info = self._run.info
        device = self._run.target.profile.device
        return item.stash[DEMANDS].unmet(device, info.capabilities, most_together(info.devices))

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
