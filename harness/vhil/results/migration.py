"""Brings the `run.json` of an earlier format up to the present one."""

from vhil.core.records import FORMAT_VERSION, RunInfo


def migrate(info: RunInfo) -> RunInfo:
    if info.format_version < 2:
        # Format 1 listed no suite's tests. It named a suite only if it took all of it.
        info.suite_tests = {
            suite: [test.nodeid for test in info.planned if test.suite == suite]
            for suite in info.required_suites
        }
        by_change = info.selection_reasons or info.nothing_affected
        info.needed_suites = info.required_suites if by_change else info.profile_suites
    info.format_version = FORMAT_VERSION
    return info
