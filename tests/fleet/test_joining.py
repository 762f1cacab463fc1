import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

JOIN = """
from types import SimpleNamespace
from vhil.fleet import driver

def cluster(address):
    from ray._private import ray_constants
    print(ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV)

driver.Cluster = cluster
driver._join(SimpleNamespace(on_loopback=False))
"""


@pytest.mark.skipif(not find_spec("ray"), reason="needs Ray")
def test_ray_does_not_upload_the_drivers_folder_under_uv_run():
    variables = os.environ | {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "1"}

    assert subprocess.check_output([sys.executable, "-c", JOIN], env=variables) == b"False\n"
