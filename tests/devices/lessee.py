"""Takes leases until it is killed. Each is witnessed by a lock that the queue knows nothing of."""

import fcntl
import os
import random
import sys
import time
from pathlib import Path

from vhil.core.device_plugin import Device
from vhil.devices.leases import LeaseQueue
from vhil.process.linux import die_with_parent

DEVICES = [Device(f"dev{index}", index, "card") for index in range(8)]


def lease_forever(folder):
    queue, draw = LeaseQueue(folder / "leases", lambda: DEVICES), random.Random(os.getpid())
    journal = os.open(folder / "journal", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    while True:
        count = draw.randint(1, 8)
        lease = queue.acquire(count, "stress", 200, lambda message: None)
        assert len({device.uid for device in lease.devices}) == count
        witnesses = [(folder / device.uid).open("a") for device in lease.devices]
        for witness in witnesses:
            # A killed holder's files are closed one by one, so only a live one counts.
            try:
                fcntl.flock(witness, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                assert _is_dying(Path(witness.name).read_text()), f"{witness.name} is held twice"
                fcntl.flock(witness, fcntl.LOCK_EX)
            Path(witness.name).write_text(str(os.getpid()))
        os.write(journal, str(count).encode())
        time.sleep(0.001)
        for witness in witnesses:
            witness.close()
        lease.release()


def _is_dying(pid):
    exiting = 0x4
    try:
        return bool(
            int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[6]) & exiting
        )
    except (FileNotFoundError, ProcessLookupError):
        return True


def main(folder, processes, leases):
    """Keeps `processes` lessees going, and kills one at random every few leases."""

    def start():
        if (pid := os.fork()) == 0:
            try:
                die_with_parent()
                lease_forever(folder)
            except BaseException:
                sys.excepthook(*sys.exc_info())
            os._exit(1)
        return pid

    def kill(pid):
        os.kill(pid, 9)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -9, "a lessee failed"

    journal, draw, kills = folder / "journal", random.Random(0), 0
    journal.touch()
    lessees = [start() for _ in range(processes)]
    try:
        while (taken := journal.stat().st_size) < leases:
            if taken > 10 * kills:
                victim = lessees.pop(draw.randrange(processes))
                kill(victim)
                lessees.append(start())
                kills += 1
            time.sleep(0.01)
    finally:
        for pid in lessees:
            os.kill(pid, 9)
    for pid in lessees:
        kill(pid)
    print(kills)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
