"""Addresses, bundles and logs, with no cluster."""

import socket
import subprocess
import sys

import pytest

from vhil.cli.main import main
from vhil.core.errors import UsageError
from vhil.core.locations import SUITES
from vhil.core.records import RunInfo
from vhil.fleet import folder_tail
from vhil.fleet import suite_bundle as bundle
from vhil.fleet.address import parse_address
from vhil.fleet.collector import ResultCollector
from vhil.fleet.node_runner import in_order
from vhil.fleet.versions import differences
from vhil.results.folder import read_target


@pytest.mark.parametrize(
    "text", ["", "local", "head", "head:x", "head:99999", "http://head:8265", "me@head:1", "a..b:1"]
)
def test_what_is_not_an_existing_clusters_address_is_refused(text):
    with pytest.raises(UsageError, match="--ray takes HOST:PORT"):
        parse_address(text)


@pytest.mark.parametrize("form", ["127.0.0.1:{}", "ray://127.0.0.1:{}"])
def test_an_unreachable_cluster_is_on_record_as_the_machines_fault(form, tmp_path, capsys):
    pytest.importorskip("ray")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = form.format(closed.getsockname()[1])
        code = main(["run", "--target", "cuda", "--ray", address, "--report-dir", str(tmp_path)])

    assert code == 75
    output = capsys.readouterr().out
    assert f"cannot reach a Ray cluster at {address}: Connection refused" in output
    assert "weight_sync" not in output
    assert read_target(tmp_path / "cuda").info.packages == {}


def test_auto_is_the_address_in_the_environment(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "ray://head:10001")

    assert parse_address("auto") == parse_address("ray://head:10001")


def test_only_the_driver_imports_ray():
    code = (
        "import sys, vhil.cli.run, vhil.fleet.command, vhil.fleet.feed; exit('ray' in sys.modules)"
    )

    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_ids_ascend_as_numbers():
    assert in_order({"10", "2", "9", "0"}) == ["0", "2", "9", "10"]


def test_each_version_that_differs_is_named():
    ours = {"Python": "3.11", "Ray": "2.61.0", "vhil": "0.1.0"}

    assert differences(ours, {"Python": "3.11", "Ray": "2.50.0"}) == [
        "Ray 2.50.0 where this machine has 2.61.0",
        "no vhil where this machine has 0.1.0",
    ]


def test_a_bundle_holds_the_suite_and_no_secret_or_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sent = ["conftest.py", "mine/data/a.json", "mine/test_it.py"]
    for name in [*sent, "other.py", "mine/.env", "mine/.git/config", "mine/env/pyvenv.cfg"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "mine" / "loop").symlink_to(tmp_path / "mine")

    packed = bundle.pack([f"{tmp_path}/mine/test_it.py::test_a[x//y]", str(SUITES / "device")], [])
    folder, paths = bundle.unpack(packed, tmp_path / "node")

    assert sorted(file.read_text() for file in folder.rglob("*") if file.is_file()) == sent
    assert paths == [f"{folder}/mine/test_it.py::test_a[x//y]", str(SUITES / "device")]


def test_a_bundle_holds_what_its_configuration_file_calls_for(tmp_path):
    sent = ["p/pytest.ini", "p/src/lib.py", "p/tests/__init__.py", "p/tests/hil/test_it.py"]
    for name in [*sent, "conftest.py", "p/other.py"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    paths, file = [f"{tmp_path}/p/tests/hil"], tmp_path / "p" / "pytest.ini"
    file.write_text("[pytest]\npythonpath = src absent")

    assert sorted(bundle.pack(paths, [], file).files) == [str(tmp_path / name) for name in sent]

    file.write_text(f"[pytest]\npythonpath = {tmp_path}/p/src")
    with pytest.raises(UsageError, match=r"cannot send the `pythonpath` entry .*relative"):
        bundle.pack(paths, [], file)


def test_a_suite_that_is_too_large_is_refused(tmp_path):
    with (tmp_path / "weights").open("wb") as file:
        file.truncate(33 << 20)

    with pytest.raises(UsageError, match=r"too large to send.*weights"):
        bundle.pack([str(tmp_path)], [])


def test_logs_arrive_whole_in_pieces_and_when_rewritten(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_tail, "_MOST_BYTES_AT_ONCE", 7)
    log = tmp_path / "node" / "logs" / "test" / "engine.log"
    log.parent.mkdir(parents=True)
    tail, here = folder_tail.RunFolderTail(tmp_path / "node"), tmp_path / "here"
    collector = ResultCollector(here, RunInfo(target="t"), here / "logs", mailbox=None)

    for content in (b"", b"a first line\n", b"a first line\n\xff and more", b"anew"):
        log.write_bytes(content)
        caught_up = False
        while not caught_up:
            pieces, caught_up = tail.logs()
            collector.store_logs("a/1", pieces)
        assert (tmp_path / "here/logs/a/1/test/engine.log").read_bytes() == content


def test_half_a_result_waits_for_its_end(tmp_path):
    tail, journal = folder_tail.RunFolderTail(tmp_path), tmp_path / "results.jsonl"

    journal.write_bytes(b"one\ntw")
    assert tail.results() == [b"one"]
    journal.write_bytes(b"one\ntwo\n")
    assert tail.results() == [b"two"]
