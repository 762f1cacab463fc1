import subprocess
import sys

import pytest

from devices import lessee
from vhil.devices.leases import LeaseQueue


@pytest.mark.slow
def test_no_device_is_held_twice_or_lost_under_random_kills(tmp_path):
    command = [sys.executable, lessee.__file__, tmp_path, "16", "800"]

    done = subprocess.run(command, capture_output=True, text=True, timeout=900)

    assert (done.returncode, done.stderr) == (0, "")
    assert int(done.stdout) > 15
    assert set((tmp_path / "journal").read_text()) == set("12345678")
    queue = LeaseQueue(tmp_path / "leases", lambda: lessee.DEVICES)
    assert len(queue.acquire(8, "afterwards", 0, print).devices) == 8
    assert not list((tmp_path / "leases").glob("*.ticket"))
