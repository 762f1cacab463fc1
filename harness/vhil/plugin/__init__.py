"""The pytest layer. Until it is activated it adds its options and nothing else."""

import gc
from collections.abc import Callable, Generator

import pytest

AUTO_WORKERS = pytest.StashKey[bool]()
RECORDED = pytest.StashKey[Callable[[], None]]()
"""Set once plain pytest has opened a run. It is called if pytest fails."""
ONLY_SHOWING = ("collectonly", "help", "markers", "showfixtures", "show_fixtures_per_test")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("vhil", "hardware-in-the-loop suites")
    target_help = "a target's name, a profile's path, or `auto`; turns vhil on"
    group.addoption("--vhil-target", metavar="TARGET", help=target_help)
    group.addoption("--vhil-tier", choices=("premerge", "nightly"), help="default: premerge")
    group.addoption("--vhil-report-dir", metavar="DIR", help="default: reports/<run-id>")
    group.addoption("--vhil-settings", metavar="FILE", help="set by `vhil run`")
    parser.addini("vhil_target", target_help, default="")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A wrong flag or a broken conftest.py ends pytest before it is configured."""
    given = vars(early_config.known_args_namespace)
    wanted = given["vhil_target"] or given["vhil_report_dir"] or early_config.getini("vhil_target")

    def retract_unless_recorded() -> None:
        if RECORDED not in early_config.stash and not hasattr(early_config, "workerinput"):
            from vhil.run.folders import retract

            retract(given["vhil_report_dir"])

    if wanted and not any(map(given.get, ("vhil_settings", "version", *ONLY_SHOWING))):
        early_config.add_cleanup(retract_unless_recorded)


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, int, int]:
    """pytest can still fail after its session, as it does for an unraisable exception."""
    status = int(pytest.ExitCode.INTERNAL_ERROR)
    try:
        status = yield
        return status
    finally:
        if status and RECORDED in config.stash:
            config.stash[RECORDED]()


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> None:
    """Only notes `-n auto`: the devices are not known yet."""
    config.stash[AUTO_WORKERS] = True


def pytest_configure(config: pytest.Config) -> None:
    options = (config.getoption(f"vhil_{name}") for name in ("target", "settings"))
    if any(options) or config.getini("vhil_target"):
        activate(config)


def activate(config: pytest.Config) -> None:
    from vhil.core.garbage import no_collection

    with no_collection():
        from vhil.plugin.activation import register_features

        gc.freeze()  # What there is so far lasts to the end.
    register_features(config)
