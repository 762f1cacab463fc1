"""The commits of a checkout, searched by `git bisect` in a clone."""

import contextlib
import os
import sys
from collections.abc import Iterator, Set
from pathlib import Path

from vhil.bisect import building
from vhil.bisect.git import GitError, clone, git, own_variables
from vhil.bisect.history import Span, Stack, Unusable
from vhil.core.errors import UsageError
from vhil.core.packages import CHECKOUTS
from vhil.core.records import Package
from vhil.releases.workspace import discard, renew
from vhil.results.folder import writing


def resolve(checkout: Path, name: str) -> str | None:
    try:
        found = git(checkout, "rev-parse", "--verify", "--quiet", "--end-of-options", name)
        return git(checkout, "rev-parse", "--verify", "--end-of-options", f"{found}^{{commit}}")
    except GitError:
        return None


class Commits:
    noun = "commit"

    def __init__(self, repo: Path, good: str, bad: str, build: str | None, test: Path) -> None:
        try:
            self._checkout = checkout = Path(git(repo, "rev-parse", "--show-toplevel"))
        except GitError as error:
            raise UsageError(
                f"{repo.absolute()} is not a git checkout ({error}). "
                "Name one with --repo, or bisect releases with --package."
            ) from None
        self.module = self._find_module()
        self.package = self.module.replace("_", "-")
        self.good, self.bad = map(self._commit, (good, bad))
        try:
            self._start = git(checkout, "merge-base", self.good, self.bad)
        except GitError:
            raise UsageError(
                f"{good} and {bad} share no history in {checkout}. "
                "If that is a shallow clone, run `git fetch --unshallow` there."
            ) from None
        self._build = build
        self._holds_test = test.is_relative_to(checkout)

    @contextlib.contextmanager
    def cloned(self, workspace: Path) -> Iterator[None]:
        """Anew each time, since a kill can leave git's lock files and half a build."""
        self._tree, self._environment = workspace / self.package, workspace / "environment"
        with writing(workspace):
            renew(workspace)
        try:
            clone(self._checkout, self._tree, self._start)
            yield
        finally:
            discard(workspace)

    def start(self) -> str:
        return self._start

    def span(self, old: Set[str], new: str) -> Span:
        listed = self._git(
            "rev-list", "--topo-order", "--boundary", new, "--not", *sorted(old)
        ).split()
        return Span(
            suspects=tuple(line for line in listed if line[0] != "-"),
            before=tuple(line[1:] for line in listed if line[0] == "-"),
        )

    def choose(self, span: Span, new: str, skipped: Set[str]) -> str:
        # `git bisect skip` jumps at random, which wastes runs.
        if len(skipped) > 1:
            return span.amid_the_untried(new, skipped)
        if skipped:
            return self._evenest(span, new, skipped)
        self._git("bisect", "start", "--no-checkout", new, *span.before, "--")
        return self._git("rev-parse", "BISECT_HEAD")

    def _evenest(self, span: Span, new: str, skipped: Set[str]) -> str:
        """Of git's best choices, that which halves the commits that can be tested."""

        def imbalance(point: str) -> int:
            reached = set(self._git("rev-list", point, "--not", *span.before).split())
            return abs(2 * len(reached - skipped) - len(span.suspects) + len(skipped))

        ranked = self._git("rev-list", "--bisect-all", new, "--not", *span.before).splitlines()
        untried = [point for line in ranked if (point := line.split()[0]) not in {new, *skipped}]
        return min(untried[:3], key=imbalance)

    def transplant(self, point: str, onto: str) -> str | None:
        try:
            self._check_out(onto)
            self._git("cherry-pick", "--no-commit", point)
            tree = self._git("write-tree")
        except GitError:
            return None
        # Written by hand, with no date, so that it has the same name after a restart.
        nobody = "vhil <vhil@localhost> 0 +0000"
        draft = self._tree / ".git" / "transplant"
        draft.write_text(
            f"tree {tree}\nparent {onto}\nauthor {nobody}\ncommitter {nobody}\n\n{point} alone\n"
        )
        return self._git("hash-object", "-t", "commit", "-w", str(draft))

    def prepare(self, point: str, folder: Path) -> Stack:
        try:
            self._check_out(point)
        except GitError as error:
            raise Unusable(str(error)) from None
        if not (self._tree / self.module / "__init__.py").exists():
            raise Unusable(f"this commit has no {self.module}/__init__.py")
        python, variables = Path(sys.executable), own_variables()
        search_path = filter(None, [str(self._tree), variables.get("PYTHONPATH")])
        variables["PYTHONPATH"] = os.pathsep.join(search_path)
        if self._build:
            python, variables = building.overlay(self._environment, variables)
            building.build(self._build, self._tree, variables, folder / "build.log")
        building.compile_changed(self._tree / self.module)
        if self._holds_test:
            variables["PYTHONDONTWRITEBYTECODE"] = "1"
        # A build may put a commit of its own on top, such as a fix for something else.
        return Stack(python, variables, self._git("rev-parse", "HEAD"))

    def identify(self, package: Package) -> str | None:
        return package.commit

    def label(self, point: str) -> str:
        return point[:10]

    def describe(self, point: str) -> str:
        form = "--format=commit %H%nAuthor: %an%nDate:   %ai%n%n    %s"
        return self._git("show", "--no-color", "--stat=100,70,20", form, point, "--")

    def _git(self, *arguments: str) -> str:
        # Had a build removed .git, git would go on to reset a repository that holds the cache.
        return git(self._tree, *arguments, upwards=False)

    def _check_out(self, point: str) -> None:
        """Nothing that an earlier build made is left to stand in for this commit's."""
        self._git("checkout", "--quiet", "--force", "--detach", point, "--")
        self._git("clean", "--quiet", "-ffdx", "--exclude=__pycache__")
        building.drop_orphaned_bytecode(self._tree)

    def _commit(self, name: str) -> str:
        if commit := resolve(self._checkout, name):
            return commit
        raise UsageError(
            f"{self._checkout} has no commit {name!r}. Fetch it first; or give --package for "
            "releases, or a run folder as each of --good and --bad."
        )

    def _find_module(self) -> str:
        for module in CHECKOUTS:
            if git(self._checkout, "ls-files", "--", f"{module}/__init__.py"):
                return module
        raise UsageError(
            f"{self._checkout} is not a checkout of verl, vLLM or vllm-ascend. "
            "Name one with --repo, or bisect releases with --package."
        )
