"""Asks ty, through its language server, where the type of an expression is defined.

The protocol is stable, which ty's rule names and messages are not.
"""

import itertools
import json
import os
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse

from ty import find_ty_bin

from vhil.core.errors import UsageError

# A line, from 1, and a column in bytes.
Position = tuple[int, int]
# A file, relative if it is in one of the packages, and a line.
Place = tuple[str, int]

_TYPE_DEFINITION = "textDocument/typeDefinition"
# Few enough to fit in a pipe, so that neither side waits for the other to read.
_BATCH = 100
_DEADLINE_SECONDS = 600
_CONFIG = """
[environment]
python = "env"
python-version = "3.12"
python-platform = "linux"
root = ["."]
"""
_CANARY = "vhil-canary.py"


class TypeServer:
    def __init__(self, process: "subprocess.Popen[bytes]", root: Path) -> None:
        assert process.stdin
        assert process.stdout
        self._input, self._output = process.stdin, process.stdout
        self._root = root
        self._ids = itertools.count()
        client = {
            "processId": os.getpid(),
            "workspaceFolders": [{"uri": root.as_uri(), "name": "contract"}],
            # Offering to pull diagnostics stops ty from computing and pushing them.
            "capabilities": {
                "general": {"positionEncodings": ["utf-8"]},
                "textDocument": {"diagnostic": {}},
            },
            "initializationOptions": {"logLevel": "error"},
        }
        self._request("initialize", [client])
        self._send({"method": "initialized", "params": {}})

    def prove(self, packages: Sequence[str]) -> None:
        """A server that answers nothing would make every package look clean."""
        lines = [
            "class A: ...",
            "a = A()",
            *(f"import {name}" for name in packages),
            "a",
            *packages,
        ]
        self.open(_CANARY, "\n".join(lines))
        expected = [_CANARY, *(f"{name}/__init__.py" for name in packages)]
        asked = [(len(lines) - index, 0) for index in reversed(range(len(expected)))]
        answers = self.type_definitions(_CANARY, asked)
        if [file for places in answers for file, _ in places] != expected:
            raise self._broken("it cannot find the packages or infer the simplest type")

    def open(self, file: str, text: str) -> None:
        """Makes ty read `text` in place of the file."""
        document = {"uri": self._uri(file), "languageId": "python", "version": 1, "text": text}
        self._send({"method": "textDocument/didOpen", "params": {"textDocument": document}})

    def type_definitions(self, file: str, positions: list[Position]) -> list[list[Place]]:
        """For each expression, where each type that it may have is defined."""
        document = {"uri": self._uri(file)}
        questions = [
            {"textDocument": document, "position": {"line": line - 1, "character": column}}
            for line, column in positions
        ]
        return [
            [self._place(location) for location in answer or ()]
            for start in range(0, len(questions), _BATCH)
            for answer in self._request(_TYPE_DEFINITION, questions[start : start + _BATCH])
        ]

    def _place(self, location: Any) -> Place:
        file = unquote(urlparse(location["uri"]).path).removeprefix(f"{self._root}/")
        return file, location["range"]["start"]["line"] + 1

    def _uri(self, file: str) -> str:
        return (self._root / file).as_uri()

    def _send(self, *messages: dict[str, object]) -> None:
        bodies = (json.dumps({"jsonrpc": "2.0", **message}).encode() for message in messages)
        try:
            self._input.writelines(b"Content-Length: %d\r\n\r\n%s" % (len(b), b) for b in bodies)
            self._input.flush()
        except OSError:
            raise self._broken("it ended early") from None

    def _request(self, method: str, questions: Sequence[object]) -> list[Any]:
        ids = [next(self._ids) for _ in questions]
        self._send(
            *(
                {"id": id_, "method": method, "params": q}
                for id_, q in zip(ids, questions, strict=True)
            )
        )
        answers: dict[int, Any] = {}
        while len(answers) < len(ids):
            message = self._receive()
            if "error" in message:
                raise self._broken(message["error"].get("message"))
            if "method" not in message:
                answers[message["id"]] = message["result"]
            elif "id" in message:
                self._send({"id": message["id"], "result": None})
        return [answers[id_] for id_ in ids]

    def _receive(self) -> Any:
        length = 0
        try:
            while header := self._output.readline().strip():
                if header.lower().startswith(b"content-length:"):
                    length = int(header.partition(b":")[2])
            return json.loads(self._output.read(length))
        except ValueError:
            raise self._broken(f"it ended early, or ran past {_DEADLINE_SECONDS} s") from None

    def _broken(self, why: str) -> UsageError:
        said = (self._root / "ty.log").read_text(errors="replace").strip()[-500:]
        return UsageError(
            f"the type checker ty failed, so nothing was checked: {why}. "
            f"Reinstall ty, or try another version of it.\n{said}".strip()
        )


@contextmanager
def type_server(packages: Sequence[Path]) -> Iterator[TypeServer]:
    """A server that sees these packages and the standard library, whatever else is installed."""
    with tempfile.TemporaryDirectory(prefix="vhil-contract-") as folder:
        root = Path(folder).resolve()
        (root / "env/lib/python3.12/site-packages").mkdir(parents=True)
        (root / "ty.toml").write_text(_CONFIG)
        for package in packages:
            (root / package.name).symlink_to(package)
        with (root / "ty.log").open("wb") as log:
            try:
                process = subprocess.Popen(
                    [find_ty_bin(), "server"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    cwd=root,
                    # Nothing of the user's: ty reads PYTHONPATH and settings under HOME.
                    env={"HOME": str(root / "env")},
                )
            except OSError as error:
                raise UsageError(f"cannot start ty: {error}. Run `pip install ty`.") from None
        deadline = threading.Timer(_DEADLINE_SECONDS, process.kill)
        deadline.start()
        with suppress(BrokenPipeError), process:
            try:
                server = TypeServer(process, root)
                server.prove([package.name for package in packages])
                yield server
            finally:
                deadline.cancel()
                process.kill()
