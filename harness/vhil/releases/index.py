"""Which releases the configured index offers this machine."""

from packaging.version import Version

from vhil.core.errors import UsageError
from vhil.releases import uv
from vhil.releases.running import distribution_name, parse_version


def between(package: str, good: str, bad: str) -> list[str]:
    """Ascending, with both ends. A release with no wheel for this machine is not listed.

    Pre-releases count only if an end is one, or for vllm-ascend, whose releases mostly are.
    """
    name = distribution_name(package)
    low, high = sorted(Version(parse_version(end).public) for end in (good, bad))
    early = low.is_prerelease or high.is_prerelease or name == "vllm-ascend"
    for end in (low, high):
        if _lowest(f"{name}=={end}", early) is None:
            raise UsageError(
                f"the index has no wheel of {name} {end} for this machine. Check the version, "
                "and uv's index settings (UV_DEFAULT_INDEX)."
            )
    # uv lists nothing, so it is asked for one release after another.
    found = [low]
    while following := _lowest(f"{name}>={found[-1]},!={found[-1]},<={high}", early):
        found.append(following)
    return list(map(str, found))


def _lowest(requirement: str, early: bool) -> Version | None:
    options = ("--no-deps", "--resolution=lowest", "--only-binary=:all:")
    try:
        [pin] = uv.resolve(
            [requirement], *options, f"--prerelease={'allow' if early else 'disallow'}"
        )
    except uv.NoSolution:
        return None
    except uv.CannotInstall as error:
        raise UsageError(f"cannot read the package index. uv said: {error}") from None
    return Version(Version(pin.partition("==")[2]).public)
