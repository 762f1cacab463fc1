import gzip
import io
import json
import random
import subprocess
import sys

import pytest

from triage.logs import SERVER_UP, engine_error
from vhil.cli.main import main

LOG = SERVER_UP + engine_error("RuntimeError: the flux \x1b]0;title\x07drifted", "Worker_TP1")
FIELDS = {"failed", "kind", "line", "line_number", "rank", "operator", "phase", "blame", "advice"}


@pytest.fixture
def log(tmp_path):
    path = tmp_path / "run.log"
    path.write_text(LOG)
    return path


def as_json(capsys, *args):
    assert main(["triage", "--json", *map(str, args)]) == 0
    return json.loads(capsys.readouterr().out)


def test_people_get_the_cause_first_and_no_escape_codes(log, capsys):
    assert main(["triage", str(log)]) == 0

    report = capsys.readouterr().out
    assert report.startswith("python-error: RuntimeError: the flux drifted\nrank 1, ")
    assert f"{log}:7" in report
    assert "\x1b" not in report


@pytest.mark.parametrize(("text", "kind"), [(LOG, "python-error"), (SERVER_UP, "none")])
def test_a_pipe_gives_every_field(monkeypatch, capsys, text, kind):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))

    result = as_json(capsys, "-")

    assert result.keys() >= FIELDS
    assert result["kind"] == kind


def test_a_folder_is_searched_for_logs_only(tmp_path, capsys):
    (tmp_path / "worker").mkdir()
    (tmp_path / "worker" / "stderr").write_text(LOG)
    (tmp_path / "notes.md").write_text("RuntimeError: CUDA out of memory\n")
    (tmp_path / "core").write_bytes(b"\x7fELF\0\0\nRuntimeError: CUDA out of memory\n")

    assert as_json(capsys, tmp_path)["file"] == str(tmp_path / "worker" / "stderr")


@pytest.mark.parametrize(("name", "words"), [("absent.log", "cannot read"), (".", "no log")])
def test_nothing_to_read_is_bad_usage(tmp_path, capsys, name, words):
    assert main(["triage", str(tmp_path / name)]) == 2
    assert words in capsys.readouterr().err


def test_an_empty_log_is_pointed_out(log, capsys):
    log.write_text("")

    assert main(["triage", str(log)]) == 0
    said = capsys.readouterr()
    assert "is empty" in said.err
    assert "No failure" not in said.out


NOT_TEXT = {
    "noise": random.Random(0).randbytes(2000),
    "program": b"\x7fELF\2\1\1" + b"\0" * 900,
    "document": b"%PDF-1.4\n1 0 obj\n",
    "login page": b"\n<!DOCTYPE html>\n<title>Sign in</title>\n",
    "weights": b'\x10\1\0\0\0\0\0\0{"w":{"dtype":"F32"}}',
    "packed twice": gzip.compress(gzip.compress(LOG.encode())),
}


@pytest.mark.parametrize("data", NOT_TEXT.values(), ids=NOT_TEXT)
def test_what_is_not_text_is_refused_by_name(log, capsys, data):
    log.write_bytes(data)

    assert main(["triage", str(log)]) == 2
    assert f"{log} is not plain text" in capsys.readouterr().err


@pytest.mark.parametrize(
    "data",
    [b"\0" * 99_000 + LOG.encode(), ("显存不足\n" * 99 + LOG).encode("gbk")],
    ids=["NULs", "GBK"],
)
def test_odd_bytes_do_not_stop_a_log_from_being_text(log, capsys, data):
    log.write_bytes(data)

    assert as_json(capsys, log)["failed"]


def test_what_a_folder_holds_besides_logs_is_named(log, tmp_path, capsys):
    log.write_text(SERVER_UP)
    (tmp_path / "events.jsonl").write_text(LOG)
    (tmp_path / "model.pt").write_bytes(b"PK\3\4rest")
    (tmp_path / "outside").symlink_to(tmp_path.parent)
    (tmp_path / "stale").symlink_to("gone")
    (tmp_path / "session").mkdir()
    (tmp_path / "latest").symlink_to("session")
    names = [str(tmp_path / name) for name in ("events.jsonl", "model.pt", "outside", "stale")]

    assert as_json(capsys, tmp_path)["unread"] == names
    assert main(["triage", str(tmp_path)]) == 0
    said = capsys.readouterr()
    assert "No failure found" not in said.out
    assert all(name in said.err for name in names)


@pytest.mark.parametrize(
    ("name", "data"),
    [("old.zip", b"PK\3\4rest"), ("b.log.1", NOT_TEXT["noise"]), ("stderr", LOG.encode("utf-32"))],
    ids=["archive", "binary", "UTF-32"],
)
def test_a_folder_with_an_unread_log_may_fail_but_not_pass(log, tmp_path, capsys, name, data):
    (tmp_path / name).write_bytes(data)

    assert as_json(capsys, tmp_path)["unread"] == [str(tmp_path / name)]
    log.write_text(SERVER_UP)
    assert main(["triage", str(tmp_path)]) == 2
    assert name in capsys.readouterr().err


def test_a_users_signature_comes_first(log, tmp_path, capsys, monkeypatch):
    own = tmp_path / "own.toml"
    own.write_text(
        '[[signature]]\nkind = "hardware-fault"\nphrases = ["FLUX*ted$"]\nadvice = "Call us."\n'
    )

    result = as_json(capsys, log, "--signatures", own)
    monkeypatch.setenv("VHIL_SIGNATURES", str(own))

    assert (result["kind"], result["blame"]) == ("hardware-fault", "machine")
    assert result["advice"] == "Call us."
    assert as_json(capsys, log) == result


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[[signature]]\nkind = "oom"\nphrases = ["x"]', "signature #1 kind: Input should be"),
        ('[[signature]]\nphrases = "x"', "must be a list"),
        ('[[signature]]\nphrases = ["*"]', "every line"),
        ('[[signature]]\nphrases = ["x"]\nadvise = "y"', "advise: unknown key"),
        ("[[signature]", "not valid TOML"),
    ],
)
def test_a_bad_signature_is_explained(log, tmp_path, capsys, text, words):
    (tmp_path / "own.toml").write_text(text)

    assert main(["triage", str(log), "--signatures", str(tmp_path / "own.toml")]) == 2
    assert words in capsys.readouterr().err


def test_importing_triage_loads_nothing_heavy():
    code = "import sys, vhil.triage; print({'numpy', 'pydantic'} & set(sys.modules))"

    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
