import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from results.building import nodeid, result, write_info, write_run
from vhil.core.errors import MachineFault, UsageError
from vhil.core.records import Outcome, RunInfo
from vhil.results.folder import append_result, read_target, writing
from vhil.results.search import read_runs


def test_what_is_written_is_read(tmp_path):
    info, failed = RunInfo(target="cpu", host="héte"), result(outcome="failed", line="a\u2028b\nc")
    write_info(tmp_path / "cpu", info)
    append_result(tmp_path / "cpu", failed)

    (run,) = read_runs(tmp_path)

    assert (run.info, run.results, run.cut_off) == (info, [failed], False)


def test_odd_evidence_is_stored_as_strict_json(tmp_path):
    folder = write_run(tmp_path, [])
    evidence = {"nan": float("nan"), "ranks": {0: np.arange(2)}, "path": folder, "byte": "\udc80"}

    append_result(folder, result(evidence=evidence))

    assert json.loads((folder / "results.jsonl").read_text())["evidence"] == {
        "nan": None,
        "ranks": {"0": [0, 1]},
        "path": str(folder),
        "byte": "?",
    }


def test_writers_do_not_interleave(tmp_path):
    folder = write_run(tmp_path, [])
    results = [result(f"test_{n}", "failed", line="x" * 100_000) for n in range(40)]

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda each: append_result(folder, each), results))

    assert {r.nodeid for r in read_target(folder).results} == {r.nodeid for r in results}


def test_a_write_that_runs_out_of_room_leaves_the_files_whole(tmp_path):
    folder = write_run(tmp_path, [result()])
    before = {path: path.read_bytes() for path in folder.iterdir()}
    script = """
import pathlib, resource, sys, pytest
from vhil.core.errors import VhilError
from vhil.core import records
from vhil.results import folder
target, big = pathlib.Path(sys.argv[1]), "x" * 9000
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
with pytest.raises(VhilError):
    folder.append_result(target, records.Result(nodeid=big, suite="s", outcome="passed"))
with pytest.raises(VhilError):
    folder.write_file(target / "run.json", folder.encode(records.RunInfo(target=big)))
"""
    subprocess.run([sys.executable, "-B", "-c", script, folder], check=True)

    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_full_disk_is_the_machines_fault(tmp_path):
    with pytest.raises(MachineFault, match="No space"), writing(tmp_path / "file"):
        raise OSError(28, "No space left on device")


def test_a_journal_cut_at_any_byte_gives_no_false_pass(tmp_path):
    folder = write_run(tmp_path, [result("test_a"), result("test_b")])
    whole = (folder / "results.jsonl").read_bytes()
    first = whole.index(b"\n")

    for size in range(first, len(whole) - 1):
        (folder / "results.jsonl").write_bytes(whole[:size])
        run = read_target(folder)
        assert [(r.nodeid, r.outcome) for r in run.results] == [
            (nodeid("test_a"), Outcome.PASSED),
            (nodeid("test_b"), Outcome.NOT_RUN),
        ]
        assert run.cut_off == (size > first + 1)


def test_runs_are_found_at_depth_and_once(tmp_path):
    folder = write_run(tmp_path / "job" / "reports" / "run-1", [result()])
    (tmp_path / "job" / "reports" / "latest").symlink_to("run-1")
    (tmp_path / "job" / "loop").symlink_to(tmp_path)

    assert [run.folder.resolve() for run in read_runs(tmp_path)] == [folder]
    assert [run.folder for run in read_runs(folder)] == [folder]


def test_runs_under_a_run_s_folder_are_found_too(tmp_path):
    below = write_run(tmp_path / "run-1", [result(outcome="failed")])
    folder = write_run(tmp_path, [result()])

    assert [run.folder for run in read_runs(tmp_path)] == [folder, below]


def test_fields_from_a_later_vhil_of_the_same_format_are_ignored(tmp_path):
    folder = write_run(tmp_path, [result()])
    for name in ("run.json", "results.jsonl"):
        fields = json.loads((folder / name).read_text())
        (folder / name).write_text(json.dumps(fields | {"new": 1}) + "\r\n", encoding="utf-8-sig")

    assert read_target(folder).results == [result()]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.json", None, r"cannot read .*run\.json"),
        ("run.json", b"", r"run\.json is corrupt"),
        ("run.json", b"\xff\xfe\x00", r"run\.json is corrupt"),
        ("run.json", b"[1]", "not written by vhil"),
        ("run.json", b'{"target": "cpu"}', "not written by vhil"),
        ("run.json", b'{"format_version": 1}', "corrupt: target"),
        ("run.json", b'{"format_version": 99, "target": []}', "format 99, newer .* Upgrade vhil"),
        ("results.jsonl", b"{oops\n{}\n", "corrupt at line 1"),
        ("results.jsonl", b"<html>Not found</html>", "corrupt at line 1"),
        ("results.jsonl", b'{"nodeid": "a", "suite": "s", "outcome": "ok"}', "line 1: outcome"),
    ],
)
def test_a_damaged_folder_gets_a_clear_error(tmp_path, name, content, message):
    path = write_run(tmp_path, [result()]) / name
    path.unlink()
    if content is not None:
        path.write_bytes(content)

    with pytest.raises(UsageError, match=message):
        read_runs(tmp_path)
