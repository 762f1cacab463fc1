"""Logs as people save them, several at once, and very big ones."""

import bz2
import gzip
import importlib
import io
import json
import lzma
import tarfile
import tracemalloc
from dataclasses import replace

import pytest
from xopen import xopen

from triage.logs import (
    ENGINE_DEAD,
    SERVER_UP,
    STEPS,
    engine_error,
    prefixed,
    ray_failure,
    traceback,
)
from vhil.core.errors import UsageError
from vhil.triage import lines, scan, triage_files, triage_text

ERROR = "KeyError: 'größe'"
LOG = SERVER_UP + engine_error(ERROR, "Worker_TP1")
LINE_NUMBER = 7


def written(tmp_path, data, name="run.log"):
    path = tmp_path / name
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return path


def compressed(text, form):
    packed = io.BytesIO()
    with xopen(packed, "wt", threads=0, format=form) as file:
        file.write(text)
    return packed.getvalue()


SAVED = {
    "crlf": LOG.replace("\n", "\r\n"),
    "cr": LOG.replace("\n", "\r"),
    "bom": LOG.encode("utf-8-sig"),
    "utf-16": LOG.encode("utf-16"),
    "utf-16, big end first": f"\ufeff{LOG}".encode("utf-16-be"),
    "utf-16 with a stray byte": LOG.encode("utf-16") + b"\n",
    "rotated in place": b"\0" * 500 + LOG.encode(),
    "invalid bytes": b"\xff\x80" + LOG.encode(),
    "gzip": gzip.compress(LOG.encode()),
    "gzip of utf-16": gzip.compress(LOG.encode("utf-16")),
    "bzip2": bz2.compress(LOG.encode(), 1),
    "xz": lzma.compress(LOG.encode()),
    "colours": LOG.replace("(Worker", "\x1b[1;36m(Worker").replace("=5)", "=5)\x1b[0m"),
    "progress bars": prefixed(" 10%|#  | 1/10\r", LOG),
    "github": prefixed("2025-03-01T10:00:00.1234567Z ", LOG),
    "gitlab": prefixed("2025-03-01T10:00:00.123456Z 01O ", LOG),
    "buildkite": prefixed("\x1b_bk;t=1740000000000\x07", LOG),
    "compose": prefixed("vllm-1  | ", LOG),
    "journal": prefixed("Mar 01 10:00:00 node vllm[77]: ", LOG),
    "docker": "".join(
        json.dumps({"log": line}, separators=",:") + "\n" for line in LOG.split("\n")
    ),
    "no indents": LOG.replace("   ", " ").replace("  ", " "),
    "cut off": LOG[: LOG.index(ERROR) + len(ERROR)],
}


@pytest.mark.parametrize("data", SAVED.values(), ids=SAVED)
def test_however_it_was_saved(tmp_path, data):
    triage = triage_files([written(tmp_path, data)])

    assert (triage.message, triage.line_number, triage.rank) == (ERROR, LINE_NUMBER, 1)


VIEWERS = {
    "cat -n": "{n:>6}\t",
    "less -N": "{n:>7} ",
    "grep -n": "{n}:",
    "grep -rn": "logs/run.log:{n}:",
    "an editor": "{n}: ",
    "bat": "{n:>4} │ ",
    "a quotation": "> ",
    "a code block": "    ",
    "a diff": "+",
    "stern": "vllm-7d9f8-x2k4q server ",
    "a notebook": "{n}.5s\t{n}\t",
    "a browser": "Sat, 01 Mar 2025 10:00:{n:02} GMT ",
    "a cloud console": "INFO 2025-03-01T10:00:{n:02}Z [container: vllm] ",
    "journalctl": "2025-03-01T10:00:{n:02}+0000 node vllm[77]: ",
    "a launcher": "(worker1, rank=1, pid=9, ip=192.0.2.1) ",
}
PLAIN = {
    "engine": LOG,
    "trainer": STEPS + ray_failure("widgets.Overheated: too hot"),
    "healthy": traceback("ImportError: no kernels")
    + STEPS
    + "Exception ignored in: <f>\n"
    + traceback("TypeError: no"),
}


@pytest.mark.parametrize("viewer", VIEWERS.values(), ids=VIEWERS)
@pytest.mark.parametrize("log", PLAIN.values(), ids=PLAIN)
def test_a_viewers_prefix_changes_nothing_but_the_quoted_line(viewer, log):
    copied = "".join(viewer.format(n=n) + line for n, line in enumerate(log.splitlines(True), 1))

    assert replace(triage_text(copied), line=None) == replace(triage_text(log), line=None)


def test_a_json_record_gives_its_level_and_its_traceback():
    record = {"time": 1, "level": "warning", "message": "no luck", "exc_info": traceback(ERROR)}

    assert not triage_text(json.dumps(record)).failed
    assert triage_text(json.dumps(record | {"level": "error"})).message == ERROR


@pytest.mark.parametrize("name", ["run", "run.log.gz", "run.log.zst"])
@pytest.mark.parametrize("form", [None, "gz", "bz2", "xz", "zst"])
def test_content_decides_not_the_name_and_no_program_starts(tmp_path, monkeypatch, name, form):
    path = written(tmp_path, compressed(LOG, form) if form else LOG, name)
    monkeypatch.delattr("subprocess.Popen")

    assert triage_files([path]).message == ERROR


@pytest.mark.parametrize("form", ["gz", "bz2", "xz", "zst"])
def test_an_archive_cut_off_anywhere_is_refused(tmp_path, form):
    whole = compressed(SERVER_UP, form)

    for size in range(len(whole)):
        with pytest.raises(UsageError, match="cut off"):
            triage_files([written(tmp_path, whole[:size], f"run.log.{form}")])


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
def test_an_encoding_that_is_not_read_is_named(tmp_path, encoding):
    path = written(tmp_path, LOG.encode(encoding), "stderr")

    with pytest.raises(UsageError, match="UTF-32, or UTF-16 with no byte-order mark"):
        triage_files([path])


def test_an_offset_counts_bytes_even_invalid_ones(tmp_path):
    earlier = b"\xe9" * 500 + engine_error("ValueError: an earlier test's").encode()
    path = written(tmp_path, earlier + LOG.encode())

    assert triage_files([path], {path: len(earlier)}).message == ERROR


def test_an_offset_hides_what_came_before_but_keeps_line_numbers(tmp_path):
    earlier = engine_error("ValueError: an earlier test's")
    path = written(tmp_path, earlier + LOG)

    triage = triage_files([path], {path: len(earlier)})

    assert (triage.message, triage.line_number) == (ERROR, earlier.count("\n") + LINE_NUMBER)
    assert not triage_files([path], {path: 10**9}).failed


def test_the_file_with_the_cause_outranks_the_one_with_the_wrapper(tmp_path):
    paths = [written(tmp_path, ENGINE_DEAD, "a.log"), written(tmp_path, LOG, "b.log")]

    assert triage_files(paths).file == str(paths[1])


def test_standard_output_can_show_that_the_run_outlived_standard_error(tmp_path):
    errors = written(tmp_path, traceback("ImportError: no kernels"), "job.err")
    output = written(tmp_path, STEPS + "Final validation metrics: {}\n", "job.out")

    assert triage_files([errors]).failed
    assert not triage_files([errors, output]).failed


def test_errors_in_a_vendors_own_log_do_not_condemn_a_run_that_works(tmp_path):
    vendors = written(tmp_path, "[ERROR] DRV(9,python3):2025-03-01-10:00:00.1 no\n", "plog-9.log")
    ours, output = written(tmp_path, "ERROR: no\n", "job.err"), written(tmp_path, STEPS, "job.out")

    assert triage_files([vendors]).failed
    assert not triage_files([vendors, output]).failed
    assert triage_files([ours, output]).failed


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"PK\x03\x04rest", "Unpack"),
        (gzip.compress(tarfile.TarInfo("run.log").tobuf()), "Unpack"),
        (b"\x1f\x8bnot gzip at all", "damaged"),
        (SAVED["gzip"][:10] + b"\xff" * 99, "damaged"),
        (SAVED["bzip2"][:10] + b"\xff" * 99, "damaged"),
        (SAVED["xz"][:10] + b"\xff" * 99, "damaged"),
    ],
    ids=["zip", "tar", "gzip header", "gzip", "bzip2", "xz"],
)
def test_what_cannot_be_read_is_never_called_healthy(tmp_path, data, words):
    with pytest.raises(UsageError, match=words):
        triage_files([written(tmp_path, data)])


@pytest.mark.parametrize(
    "cause", [engine_error(ERROR), "run.sh: line 3: 9 Killed  python\n", "x: error: argument -n\n"]
)
def test_a_cause_in_the_middle_of_a_big_log_is_found_by_reading_little(monkeypatch, cause):
    parsed = []
    monkeypatch.setattr(scan, "parse", lambda *line: parsed.append(1) or lines.parse(*line))
    idle = 'INFO:     127.0.0.1:5000 - "GET /health HTTP/1.1" 200 OK' + " " * 500 + "\n"

    triage = triage_text(idle * 15_000 + cause + idle * 15_000)

    assert triage.line_number - 15_000 == triage_text(cause).line_number
    assert len(parsed) < 5_000


def test_a_cause_is_kept_through_a_flood_of_later_errors():
    flood = "".join(f"ERROR: request {n} has no engine\nOSError: gone\n" for n in range(1500))

    assert triage_text(flood + LOG + flood).message == ERROR


def test_one_huge_line_is_read_in_little_memory(tmp_path):
    path = written(tmp_path, b"x" * 20_000_000 + b" RuntimeError: CUDA out of memory.")
    importlib.import_module("numpy")  # Its own memory is not the point.
    tracemalloc.start()

    triage = triage_files([path])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert (triage.kind, triage.line_number) == ("device-oom", 1)
    assert "CUDA out of memory" in triage.line
    assert peak < 15_000_000
