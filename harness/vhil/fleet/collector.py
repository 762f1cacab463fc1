"""One target's folder on the driver, into which every task's results and logs go."""

from pathlib import Path
from typing import Any

from vhil.core.errors import ExitCode
from vhil.core.records import Attempt, Node, Outcome, Problem, Result, RunInfo
from vhil.core.text import one_line
from vhil.fleet.messages import PYTEST_LOG, LogPiece
from vhil.results.console import progress_line
from vhil.results.folder import append_result, writing
from vhil.results.merge import settle
from vhil.run.mailbox import Mailbox
from vhil.run.opening import now

_NOTICE = "vhil: "
_LAST_LINES = 8
# What the cluster knows of `run.json`.
_POSTED = (
    *("planned", "shard", "skipped_files", "packages", "python", "devices", "capabilities"),
    *("driver", "nodes", "warnings", "problems", "finished"),
)


class ResultCollector:
    def __init__(self, folder: Path, info: RunInfo, logs: Path, mailbox: Mailbox) -> None:
        self.folder = folder
        self.info = info
        self._logs = logs
        self._mailbox = mailbox
        self._written: set[str] = set()
        self._held: dict[str, Result] = {}

    def save(self) -> None:
        self.post(**{name: getattr(self.info, name) for name in _POSTED})

    def post(self, **fields: Any) -> None:
        self._mailbox.post(**fields)

    def say(self, message: str) -> None:
        print(one_line(f"{_NOTICE}{self.info.target}: {message}"), flush=True)

    def problem(self, message: str, exit_code: int) -> None:
        if (problem := Problem(message=message, exit_code=exit_code)) not in self.info.problems:
            self.info.problems.append(problem)
            self.save()

    def warn(self, message: str) -> None:
        if message not in self.info.warnings:
            self.info.warnings.append(message)
            self.say(message)
            self.save()

    def add_node(self, name: str, seen: RunInfo) -> None:
        """A node whose stack has changed is listed again, which fails the run."""
        node = Node.model_validate({**dict(seen), "name": name})
        if not any((n.name, n.packages) == (name, node.packages) for n in self.info.nodes):
            self.info.nodes.append(node)
            self.save()

    def logs_of(self, task: str) -> Path:
        return self._logs / task

    def store_logs(self, task: str, pieces: list[LogPiece]) -> None:
        for piece in pieces:
            with writing(path := self.logs_of(task) / piece.path):
                path.touch()
                with path.open("r+b") as log:
                    log.truncate(piece.offset)
                    log.seek(piece.offset)
                    log.write(piece.content)
            if piece.path == PYTEST_LOG:
                for line in piece.content.decode(errors="replace").splitlines():
                    if line.startswith(_NOTICE):
                        self.say(f"{task}: {line.removeprefix(_NOTICE)}")

    def log_tail(self, task: str) -> str:
        log = self.logs_of(task) / PYTEST_LOG
        text = log.read_text(errors="replace").strip() if log.exists() else ""
        return "\n".join(text.splitlines()[-_LAST_LINES:])

    def hold(self, result: Result) -> int:
        """Keeps an attempt of a test that the machine cut short. Returns how many it spoiled."""
        earlier = self._held.get(result.nodeid)
        self._held[result.nodeid] = _after(earlier, result)
        held = self._held[result.nodeid]
        return sum(each.outcome is Outcome.INFRA for each in (*held.earlier_attempts, held))

    def settle(self, nodeid: str) -> None:
        """The attempt that is held, if any, stands as the test's result."""
        if nodeid in self._held:
            self.record(self._held.pop(nodeid))

    def record(self, result: Result) -> None:
        if result.nodeid in self._written:
            return
        result = settle(_after(self._held.pop(result.nodeid, None), result))
        append_result(self.folder, result)
        self._written.add(result.nodeid)
        where = f"{self.info.target} at {result.node}: "
        print(progress_line(result, len(self._written), len(self.info.planned), where), flush=True)

    def stop(self, message: str, exit_code: int = ExitCode.MACHINE) -> None:
        self.say(message)
        self.problem(message, exit_code)
        self.finish()

    def finish(self) -> None:
        for nodeid in list(self._held):
            self.settle(nodeid)
        self.info.finished = now()
        self.save()


def _after(earlier: Result | None, result: Result) -> Result:
    if earlier is None:
        return result
    attempts = [*earlier.earlier_attempts, Attempt.model_validate(dict(earlier))]
    return result.model_copy(update={"earlier_attempts": attempts + result.earlier_attempts})
