"""Calls git, and makes the clone that a bisection works in."""

import os
import shutil
import subprocess
from pathlib import Path

from vhil.core.errors import UsageError
from vhil.core.secrets import redact
from vhil.results.folder import writing

# Set inside a hook, these would point git, or a build, at the user's own repository.
_REDIRECTING = {
    *("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX"),
    *("GIT_OBJECT_DIRECTORY", "GIT_ALTERNATE_OBJECT_DIRECTORIES"),
}
_SETTINGS = {
    "core.hooksPath": os.devnull,
    "core.fsmonitor": "false",
    "commit.gpgSign": "false",
    "log.showSignature": "false",
    "gc.auto": "0",
    "user.name": "vhil",
    "user.email": "vhil@localhost",
}


class GitError(UsageError):
    pass


def own_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _REDIRECTING}


def git(folder: Path, *arguments: str, upwards: bool = True) -> str:
    settings = [word for pair in _SETTINGS.items() for word in ("-c", "=".join(pair))]
    settings += [] if upwards else ["--git-dir=.git", "--work-tree=."]
    try:
        done = subprocess.run(
            ["git", "-C", str(folder), *settings, *arguments],
            env=own_variables() | {"GIT_TERMINAL_PROMPT": "0"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="surrogateescape",
            check=False,
        )
    except FileNotFoundError:
        raise UsageError("bisecting commits needs git, which is not on PATH. Install it.") from None
    if done.returncode:
        raise GitError(f"git {arguments[0]} said: {redact(' '.join(done.stderr.split()))}")
    return done.stdout.rstrip("\n")


def clone(checkout: Path, folder: Path, head: str) -> None:
    """By copying, which takes in the commits of no branch, and shallow and partial clones too.

    A work tree would be entered in the user's .git, and git touches objects that it borrows.
    """
    hashes = git(checkout, "rev-parse", "--show-object-format")
    with writing(folder / ".git"):
        git(folder, "init", "--quiet", "--template=", f"--object-format={hashes}")
        objects, shallow = (
            checkout / git(checkout, "rev-parse", "--git-path", name)
            for name in ("objects", "shallow")
        )
        shutil.copytree(objects, folder / ".git" / "objects", dirs_exist_ok=True)
        if shallow.exists():
            shutil.copy(shallow, folder / ".git")
    # Submodules and a partial clone's missing files come from the remotes.
    for entry in git(checkout, "config", "--local", "--null", "--list").split("\0"):
        if entry.startswith("remote."):
            name, _, value = entry.partition("\n")
            git(folder, "config", "--add", name, value)
    # A build takes its version from the tags.
    tags = git(checkout, "for-each-ref", "--format=%(objectname) %(refname)", "refs/tags")
    with writing(folder / ".git" / "packed-refs"):
        (folder / ".git" / "packed-refs").write_bytes(os.fsencode(tags and f"{tags}\n"))
    git(folder, "update-ref", "--no-deref", "HEAD", head)
