"""Which releases the configured indexes offer this machine."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from vhil.core.errors import UsageError
from vhil.releases import settings, uv
from vhil.releases.running import distribution_name, parse_version


def between(package: str, good: str, bad: str) -> list[str]:
    """Ascending, with both ends, yanked or not. One with no wheel for this machine is not listed.

    Pre-releases count only if an end is one, or for vllm-ascend, whose releases mostly are.
    """
    name = distribution_name(package)
    low, high = sorted(Version(parse_version(end).public) for end in (good, bad))
    early = low.is_prerelease or high.is_prerelease or name == "vllm-ascend"
    try:
        refusal = _refusal(name, low)
        # A 403 may mean no more than that an index served from a bucket lacks the name.
        if refusal and refusal.status == 401:
            raise refusal
        found = sorted(set(_releases(name, low, high, early)))
        if missing := {low, high} - set(found):
            raise refusal or UsageError(
                f"the index has no wheel of {name} {min(missing)} for this machine. "
                "Check the version, and the index settings of pip or uv."
            )
    except uv.CannotInstall as error:
        raise UsageError(f"cannot read the package index: {error}") from None
    return list(map(str, found))


def _releases(name: str, low: Version, high: Version, early: bool) -> Iterator[Version]:
    """uv lists nothing, so it is asked for one release after another."""
    span = SpecifierSet(f">={low},<={high}", prereleases=early)
    seen: set[Version] = set()
    # uv takes a yanked release only under an exact pin, but names those that it passed over.
    named = {low, high}
    while True:
        pinned = min(named - seen, default=None)
        rest = span & ",".join(f"!={version}" for version in seen)
        try:
            found = _lowest(name, SpecifierSet(f"=={pinned}") if pinned else rest, early)
        except uv.NoSolution as error:
            named |= set(span.filter(_yanked(str(error))))
            if not pinned and named <= seen:
                return
        else:
            seen.add(found)
            yield found
        if pinned:
            seen.add(pinned)


def _yanked(complaint: str) -> Iterator[Version]:
    """Or next to one that is: only a pin will tell."""
    for word in re.findall(r"[<=>](\d[\w.!+]*)", complaint) if "yanked" in complaint else ():
        with suppress(InvalidVersion):
            yield Version(word.rstrip(".+"))


def _refusal(name: str, version: Version) -> uv.Refused | None:
    """Of indexes that it pools, uv passes over one that refuses, so each is put first in turn."""
    lent = settings.for_uv()
    refusals = []
    for extra in [*lent.get("UV_INDEX", "").split(), ""] if "UV_INDEX_STRATEGY" in lent else ():
        first = {"UV_INDEX": extra, "UV_FIND_LINKS": "", "UV_INDEX_STRATEGY": "first-index"}
        try:
            _lowest(name, SpecifierSet(f"=={version}"), True, first)
        except uv.NoSolution:
            continue
        except uv.Refused as refusal:
            refusals.append(refusal)
    return min(refusals, key=lambda refusal: refusal.status, default=None)


def _lowest(
    name: str, wanted: SpecifierSet, early: bool, variables: Mapping[str, str] | None = None
) -> Version:
    options = ("--no-deps", "--resolution=lowest", "--only-binary=:all:")
    prereleases = f"--prerelease={'allow' if early else 'disallow'}"
    pins = uv.resolve([f"{name}{wanted}"], *options, prereleases, variables=variables)
    return Version(uv.as_asked(name, wanted, [pin.partition("==")[2] for pin in pins]).public)
