import fcntl
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from rig.runs import PATIENCE, until
from vhil import Device, MachineFault
from vhil.devices.leases import LeaseQueue


@pytest.fixture
def devices():
    return [Device(f"GPU-{index}/a b", index, "card") for index in range(3)]


@pytest.fixture
def queue(tmp_path, devices):
    return LeaseQueue(tmp_path / "leases", lambda: list(devices))


def take(queue, count, seconds=0, purpose="a test"):
    return queue.acquire(count, purpose, seconds, lambda message: None)


def test_a_request_gets_all_of_its_devices_or_none(queue):
    first = take(queue, 2, purpose="the first test")

    with pytest.raises(MachineFault, match=r"GPU-1/a b is held by .* for the first test"):
        take(queue, 2)

    assert [device.index for device in take(queue, 1).devices] == [2]
    first.release()


def test_a_device_that_works_alone_is_never_one_of_several(queue, devices):
    devices[0] = replace(devices[0], alone=True)

    pair, single = take(queue, 2), take(queue, 1)

    assert [device.index for device in (*pair.devices, *single.devices)] == [1, 2, 0]
    pair.release()
    single.release()


def test_small_requests_do_not_starve_a_large_one(queue):
    holder = take(queue, 1)
    with ThreadPoolExecutor() as pool:
        large = pool.submit(take, queue, 3, PATIENCE)
        until(lambda: queue.is_wanted(holder))

        with pytest.raises(MachineFault, match="gave up waiting"):
            take(queue, 1)
        holder.release()

        assert len(large.result().devices) == 3


def test_a_waiter_does_not_hold_up_a_container_with_other_devices(tmp_path, devices):
    ours, theirs = (
        LeaseQueue(tmp_path, lambda: devices[:1]),
        LeaseQueue(tmp_path, lambda: devices[1:]),
    )
    holder = take(theirs, 2)
    with ThreadPoolExecutor() as pool:
        pool.submit(take, theirs, 2, PATIENCE)
        until(lambda: theirs.is_wanted(holder))

        lease = take(ours, 1)

        assert not ours.is_wanted(lease)
        holder.release()


def test_a_device_is_known_by_its_uid_whatever_its_index(tmp_path, devices):
    holder = take(LeaseQueue(tmp_path, lambda: devices[2:]), 1)

    with pytest.raises(MachineFault, match="is held by"):
        take(LeaseQueue(tmp_path, lambda: [replace(devices[2], index=0)]), 1)
    holder.release()


def test_a_child_keeps_a_device_taken_after_its_lessee_has_gone(queue):
    lease = take(queue, 3)
    with lease.user_files[0].open() as child:
        fcntl.flock(child, fcntl.LOCK_SH)
        lease.release()

        with pytest.raises(MachineFault, match="GPU-0/a b is held by"):
            take(queue, 3)

    assert len(take(queue, 3).devices) == 3


def test_a_stranger_who_comes_after_the_survey_is_noticed(tmp_path, devices):
    surveyed = threading.Event()

    def survey():
        busy = surveyed.is_set()
        surveyed.set()
        return [replace(devices[0], in_use=busy)]

    with pytest.raises(MachineFault, match="gave up waiting"):
        take(LeaseQueue(tmp_path, survey), 1)


def test_more_devices_than_are_healthy_is_refused_without_waiting(queue):
    with pytest.raises(MachineFault, match=r"4 device\(s\) are needed, and 3 are healthy"):
        take(queue, 4, PATIENCE)


def test_other_users_can_use_the_folder_whatever_the_umask(tmp_path, queue):
    umask = os.umask(0o077)
    try:
        take(queue, 3).release()
    finally:
        os.umask(umask)

    folder = tmp_path / "leases"
    assert folder.stat().st_mode & 0o777 == 0o777
    assert {file.stat().st_mode & 0o777 for file in folder.iterdir()} == {0o666}


def test_a_folder_that_cannot_be_made_is_named(tmp_path, devices):
    (tmp_path / "file").touch()

    with pytest.raises(MachineFault, match="Set VHIL_LEASE_DIR"):
        take(LeaseQueue(tmp_path / "file" / "leases", lambda: devices), 1)


def test_a_lease_outlasts_the_removal_of_its_lock_file(tmp_path, queue):
    lease = take(queue, 3)
    for lock in (tmp_path / "leases").glob("*.lock"):
        lock.unlink()

    with pytest.raises(MachineFault, match="is held by"):
        take(queue, 1)
    # An earlier vhil makes this check, whatever its filelock has told it.
    with lease.user_files[0].open() as users, pytest.raises(BlockingIOError):
        fcntl.flock(users, fcntl.LOCK_EX | fcntl.LOCK_NB)
    lease.release()


def test_a_lock_file_that_is_replaced_after_it_was_opened_is_not_trusted(
    tmp_path, devices, monkeypatch
):
    path, flock, earlier_vhil = tmp_path / "card.lock", fcntl.flock, []

    def overtaken(descriptor, operation):
        if path.exists() and not earlier_vhil:
            path.unlink()
            earlier_vhil.append(os.open(path, os.O_CREAT))
            flock(earlier_vhil[0], fcntl.LOCK_EX)
        flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", overtaken)

    with pytest.raises(MachineFault, match="is held by"):
        take(LeaseQueue(tmp_path, lambda: [replace(devices[0], uid="card")]), 1)
    os.close(earlier_vhil[0])
