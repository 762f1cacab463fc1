"""How vhil starts pytest, here or on a node of a cluster."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from vhil.core.locations import ROOT, SUITES

# vhil shows each result and the closing text itself.
TERSE = ("-qq", "--no-header", "--no-summary", "--tb=short")
# Not `-m pytest`, which would put a vLLM or verl checkout in the current folder on the path.
# What a plugin raises must not end Python with 1, which says that a test failed.
_RUN_PYTEST = """import sys; del sys.path[0]; import pytest
try:
    sys.exit(pytest.main())
except (Exception, pytest.skip.Exception, pytest.fail.Exception) as error:
    print(f"vhil: pytest ended with {error!r:.2000}", file=sys.stderr)
    sys.exit(pytest.ExitCode.INTERNAL_ERROR)
"""


def pytest_command(
    settings_file: Path, arguments: Sequence[str], config_file: Path | None
) -> list[str]:
    if config_file:
        # By their entry points' names, or autoloading would register them a second time.
        configuration = ["-c", str(config_file), "-p", "vhil", "-p", "xdist"]
    else:
        configuration = [
            *("-c", str(Path(__file__).with_name("pytest.ini"))),
            f"--rootdir={ROOT}",
            f"--confcutdir={SUITES}",
            *("-p", "vhil.plugin", "-p", "xdist.plugin", "-p", "no:cacheprovider"),
        ]
    return [
        *(sys.executable, "-c", _RUN_PYTEST),
        *configuration,
        f"--vhil-settings={settings_file}",
        *arguments,
    ]


def pytest_environment(inherited: Mapping[str, str], config_file: Path | None) -> dict[str, str]:
    # A surrounding pytest sets the first two for its own tests.
    pytests = ("PYTEST_XDIST_", "PYTEST_CURRENT_TEST") if config_file else ("PYTEST_",)
    dropped = (*pytests, "PYTHONOPTIMIZE")  # That one would strip the assertions.
    environment = {k: v for k, v in inherited.items() if not k.startswith(dropped)}
    return environment if config_file else environment | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
