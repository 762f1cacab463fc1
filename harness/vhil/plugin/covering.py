"""With `--coverage`, keeps the lines that each test ran. In each process that runs tests."""

from collections.abc import Generator, Sequence

import pytest

from vhil.core.engine_spec import EngineSpec
from vhil.core.errors import VhilError
from vhil.core.records import Outcome, Result
from vhil.plugin.attempts import RESULT_ATTRIBUTE
from vhil.plugin.markers import DEMANDS
from vhil.plugin.state import Run
from vhil.selection.coverage_record import RecordedTest


class Covering:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._item: pytest.Item | None = None

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._item = item

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        item, encoded = self._item, getattr(report, RESULT_ATTRIBUTE, None)
        if not (item and encoded and item.nodeid == report.nodeid):
            return
        result, supervisor = Result.model_validate_json(encoded), self._run.supervisor
        # One that failed or skipped may have more to run, so it is left unknown.
        if supervisor.fork_server.lines and result.outcome in (Outcome.PASSED, Outcome.KNOWN):
            test = RecordedTest(
                nodeid=item.nodeid,
                suite=result.suite,
                seconds=result.seconds,
                nightly=item.stash[DEMANDS].nightly,
                configuration=_configuration(supervisor.trial.specs),
                reads_source=item.get_closest_marker("reads_source") is not None,
            )
            supervisor.fork_server.lines.end_test(test)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self) -> Generator[None]:
        """Before an xdist worker says that it has finished."""
        if self._item and (lines := self._run.supervisor.fork_server.lines):
            try:
                lines.write_into(self._run.folder)
            except VhilError as error:
                self._run.stop(error)
        return (yield)


def _configuration(specs: Sequence[EngineSpec]) -> str:
    if not specs:
        return "no engine"
    spec = specs[-1]
    traits = {
        "tp": spec.tensor_parallel > 1,
        "dp": spec.data_parallel > 1,
        "pp": spec.stages > 1,
        "ep": spec.overrides.get("enable_expert_parallel"),
        "speculation": spec.overrides.get("speculative_config"),
        "lora": spec.overrides.get("enable_lora"),
        "verl": spec.verl,
    }
    return " ".join([spec.mode, *(name for name, has in traits.items() if has)])
