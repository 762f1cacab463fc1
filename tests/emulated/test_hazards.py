"""The emulation keeps a device's hazards. Each case runs apart, since this process has no torch."""

import importlib.util
import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
CASES = Path(__file__).with_name("hazards.py")
NAMES = [
    line[9:].partition("(")[0] for line in CASES.read_text().splitlines() if "def case_" in line
]


@pytest.fixture(scope="module")
def endings():
    ran = subprocess.run([sys.executable, CASES], capture_output=True, text=True, check=True)
    return dict(line.split() for line in ran.stdout.splitlines()), ran.stderr


@pytest.mark.parametrize("name", NAMES)
def test_hazard(endings, name):
    codes, errors = endings

    assert int(codes[name]) == (-signal.SIGSEGV if name.endswith("_faults") else 0), errors
