"""The releases of a package, each in a cached environment."""

from collections.abc import Set
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version

from vhil import releases
from vhil.bisect.history import Span, Stack, Unusable
from vhil.core.errors import UsageError
from vhil.core.packages import installed_distributions, release_of
from vhil.core.records import Package
from vhil.releases.running import distribution_name, module_name, parse_version


class Releases:
    noun = "release"

    def __init__(self, package: str, good: str | None, bad: str | None) -> None:
        self._distribution = distribution_name(package)
        self.package: str = canonicalize_name(package)
        self.module = module_name(self._distribution)
        ends = [Version(parse_version(end or self._installed()).public) for end in (good, bad)]
        self._points = releases.between(self.package, *map(str, ends))
        # As the index spells them: 0.25 is 0.25.0.
        first, last = self._points[0], self._points[-1]
        self.good, self.bad = (first, last) if ends[0] < ends[1] else (last, first)

    def start(self) -> str:
        return self._points[0]

    def span(self, old: Set[str], new: str) -> Span:
        last_old = max(map(self._points.index, old))
        suspects = self._points[last_old + 1 : self._points.index(new) + 1]
        return Span(tuple(suspects), (self._points[last_old],))

    def choose(self, span: Span, new: str, skipped: Set[str]) -> str:
        if len(skipped) > 1:
            return span.amid_the_untried(new, skipped)
        untried = [point for point in span.suspects[:-1] if point not in skipped]
        return untried[len(untried) // 2]

    def transplant(self, point: str, onto: str) -> None:
        return None

    def prepare(self, point: str, folder: Path) -> Stack:
        try:
            python = releases.environment(self.package, point)
        except releases.CannotInstall as error:
            raise Unusable(str(error)) from None
        return Stack(python, releases.variables(python), point, releases.left_out(python))

    def identify(self, package: Package) -> str | None:
        return release_of(package.version)

    def label(self, point: str) -> str:
        return point

    def describe(self, point: str) -> str:
        renamed = self._distribution != self.package
        return f"Installed as {self._distribution}=={point}" if renamed else ""

    def _installed(self) -> str:
        if found := installed_distributions().get(self._distribution):
            return found.version
        raise UsageError(f"{self.package} is not installed here. Give both --good and --bad.")
