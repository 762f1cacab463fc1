import json
import sys

import pytest

from vhil.cli.main import main
from vhil.contract import ty

DRIFTED = "from vllm.engine import current\ncurrent().drain()\n"


@pytest.fixture
def contract(tmp_path, provider, write_package, capsys):
    def run(source, *options):
        consumer = write_package(tmp_path / "my checkout #1" / "verl", {"server.py": source})
        sides = ["--consumer", str(consumer.parent), "--provider", str(provider)]
        return main(["contract", *sides, *options]), *capsys.readouterr()

    return run


def test_an_unguarded_finding_fails_with_its_place(contract):
    code, out, _ = contract(DRIFTED)

    assert code == 1
    assert "verl/server.py:2: `vllm.engine.Engine.drain` does not exist" in out


def test_a_guarded_finding_is_listed_and_passes(contract):
    code, out, _ = contract("try:\n    import vllm.new\nexcept ImportError:\n    pass", "--json")

    (finding,) = json.loads(out)["findings"]
    assert code == 0
    assert finding.items() >= {"file": "verl/server.py", "line": 2, "symbol": "vllm.new"}.items()
    assert finding["guarded"] is True
    assert "cannot be imported" in finding["message"]


def test_windows_line_ends_and_a_byte_order_mark_move_nothing(contract):
    _, out, _ = contract("\ufeff" + DRIFTED.replace("\n", "\r\n"))

    assert "verl/server.py:2: `vllm.engine.Engine.drain`" in out


@pytest.mark.parametrize(
    ("source", "complaint"),
    [("import os  # not vllm", "never imports vllm"), ("import vllm\ndef (", "cannot parse")],
)
def test_a_consumer_that_cannot_be_checked_is_an_error(contract, source, complaint):
    code, out, err = contract(source, "--json")

    assert (code, out) == (2, "")
    assert complaint in err


ANSWERS_NOTHING = """
while length := sys.stdin.buffer.readline().partition(b":")[2]:
    message = json.loads(sys.stdin.buffer.read(int(length) + 2))
    if "id" in message:
        body = json.dumps({"id": message["id"], "result": None})
        print(f"Content-Length: {len(body)}\\r\\n\\r\\n{body}", end="", flush=True)
"""


@pytest.mark.parametrize(
    ("script", "complaint"),
    [("sys.exit('panicked')", "ended early"), (ANSWERS_NOTHING, "cannot find the packages")],
    ids=["crashes", "answers-nothing"],
)
def test_a_broken_checker_is_an_error(contract, tmp_path, monkeypatch, script, complaint):
    broken = tmp_path / "ty"
    broken.write_text(f"#!{sys.executable}\nimport json, sys\n{script}")
    broken.chmod(0o755)
    monkeypatch.setattr(ty, "find_ty_bin", lambda: str(broken))

    code, out, err = contract(DRIFTED)

    assert (code, out) == (2, "")
    assert complaint in err
