import shutil
from types import SimpleNamespace

import pytest
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from vhil.core.device_plugin import Device
from vhil.core.records import Package
from vhil.core.toml import read_toml
from vhil.doctor import host
from vhil.doctor.quick import device_checks
from vhil.doctor.versions import TABLE, version_checks

MB, GB = 2**20, 2**30
GOOD, BAD = Device("a", 0, "card"), Device("b", 1, "card", "bad", ("on fire",))
ASCEND = {
    "vllm_ascend": "0.24.0rc1",
    "vllm": "0.24.0+empty",
    "torch": "2.10.0+cpu",
    "torch_npu": "2.10.0.post2",
}


@pytest.mark.parametrize(
    ("devices", "statuses"), [([GOOD, BAD], ["ok", "warn"]), ([BAD], ["fail"])]
)
def test_a_bad_card_fails_only_a_machine_with_no_other(devices, statuses):
    checks = device_checks(devices)
    assert [check.status for check in checks] == statuses
    assert "b is bad (on fire)" in checks[-1].detail


@pytest.mark.parametrize(
    ("installed", "toolkit", "status", "named"),
    [
        (ASCEND, "9.0.1", "ok", "vllm 0.24.0+empty"),
        (ASCEND, "8.3.RC1", "warn", "toolkit 9.0.1, but this is toolkit 8.3.RC1"),
        (ASCEND, "7.0.T10", "warn", "7.0.T10"),
        (ASCEND, None, "unknown", "toolkit not found"),
        (ASCEND | {"torch_npu": "2.10.0"}, "9.0.1", "warn", "torch_npu 2.10.0.post2"),
        (ASCEND | {"vllm": "0.1.dev1+gabc"}, "9.0.1", "unknown", "0.1.dev1+gabc"),
        (ASCEND | {"vllm_ascend": "0.29.0rc1"}, "9.0.1", "unknown", "not in vhil's table"),
        ({"verl": "0.8.0", "vllm": "0.20.2"}, None, "ok", "0.20.2"),
        ({"verl": "0.8.0", "vllm": "0.19.0"}, None, "unknown", "0.19.0"),
        ({"verl": "0.9.1", "vllm": "0.11.0"}, None, "warn", "vllm 0.24.0 or"),
        ({"verl": "0.9.1", "vllm": "unknown"}, None, "unknown", "vllm unknown"),
        ({"verl": "0.9.1", "vllm": "99.0"}, None, "unknown", "99.0"),
        ({"verl": "unknown"}, None, "unknown", "not in vhil's table"),
    ],
)
def test_versions_against_the_table(installed, toolkit, status, named):
    packages = {name: Package(version=version) for name, version in installed.items()}
    checks = version_checks(packages, {"toolkit": toolkit} if toolkit else {})
    assert checks[0].status == status
    assert named in checks[0].detail
    assert bool(checks[0].advice) == (status != "ok")


def test_every_entry_of_the_table_is_a_version_or_a_range():
    rows = [row for releases in read_toml(TABLE).values() for row in releases.items()]
    assert rows
    for release, row in rows:
        untried = row.pop("untried", {}).values()
        for entry in (release, *untried, *(entry for known in row.values() for entry in known)):
            assert SpecifierSet(entry) if entry[0] in "<>" else Version(entry)


@pytest.mark.parametrize(("free", "status"), [(MB, "fail"), (200 * MB, "warn"), (9 * GB, "ok")])
def test_space(monkeypatch, free, status):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free))
    assert (host.shared_memory().status, host.disk().status) == (status, status)


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": f"{GB}", "memory.stat": f"anon {GB - MB}\nfile 5"},
        {"jobs/memory.max": f"{MB}", "jobs/7/memory.max": "max"},
        {"memory/memory.limit_in_bytes": f"{GB}", "memory/memory.stat": f"total_rss {GB - MB}"},
    ],
)
def test_a_memory_limit_counts(machine, monkeypatch, tmp_path, files):
    for name, text in {"own": "0::/jobs/7\n", **files}.items():
        machine.write(tmp_path / name, text)
    monkeypatch.setattr(host, "CGROUP", tmp_path)
    monkeypatch.setattr(host, "OWN_CGROUP", tmp_path / "own")
    check = host.host_memory()
    assert (check.status, check.detail[:9]) == ("fail", "1 MB free")


@pytest.mark.parametrize(
    ("root", "mount", "status"),
    [
        ("ext4", None, "ok"),
        ("overlay", None, "warn"),
        ("overlay", ("/", "tmpfs"), "warn"),
        ("overlay", ("/pods/1/volumes/kubernetes.io~empty-dir/x", "ext4"), "warn"),
        ("overlay", ("/var/vhil", "ext4"), "ok"),
        ("overlay", ("/lock/vhil", "tmpfs"), "ok"),
    ],
)
def test_a_lease_folder_private_to_a_container(monkeypatch, tmp_path, root, mount, status):
    lines = [f"1 0 0:1 / / rw - {root} none rw", f"2 1 0:2 /x {tmp_path}/my rw - ext4 /dev/a rw"]
    if mount:
        lines.append(rf"3 1 0:3 {mount[0]} {tmp_path}/my\040locks rw shared:1 - {mount[1]} x rw")
    (tmp_path / "mounts").write_text("\n".join(lines))
    monkeypatch.setattr(host, "MOUNTS", tmp_path / "mounts")
    monkeypatch.setattr(host, "CONTAINER_MARKERS", ())
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.delenv("container", raising=False)
    monkeypatch.setenv("VHIL_LEASE_DIR", str(tmp_path / "my locks" / "leases"))
    assert host.lease_folder(shared=True).status == status
    assert host.lease_folder(shared=False).status == "ok"


@pytest.mark.parametrize(("mode", "status"), [(0o777, "ok"), (0o1777, "warn")])
def test_a_sticky_lease_folder(monkeypatch, tmp_path, mode, status):
    monkeypatch.setattr(host, "_in_container", lambda: False)
    monkeypatch.setenv("VHIL_LEASE_DIR", str(tmp_path))
    tmp_path.chmod(mode)
    assert host.lease_folder(shared=True).status == status


def test_a_lease_folder_that_cannot_be_made(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("VHIL_LEASE_DIR", str(tmp_path / "file" / "leases"))
    check = host.lease_folder(shared=True)
    assert check.status == "fail"
    assert "VHIL_LEASE_DIR" in check.advice
