"""Small git repositories that pass for checkouts of verl."""

import subprocess


class Checkout:
    def __init__(self, path):
        self.path = path
        path.mkdir()
        self.git("init", "--quiet", "--initial-branch=main")
        self.commits = []

    def git(self, *arguments):
        identity = ("-c", "user.name=A Dev", "-c", "user.email=dev@example.org")
        command = ["git", "-C", self.path, *identity, *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    def commit(self, subject="Change nothing much", **modules):
        """Each keyword is a module of verl with its source, or None to remove it."""
        for name, source in {"__init__": "", **modules}.items():
            file = self.path / "verl" / f"{name}.py"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.unlink() if source is None else file.write_text(source)
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "-m", f"{subject}\n\n{len(self.commits)}")
        self.commits.append(self.git("rev-parse", "HEAD"))
        return self.commits[-1]

    def state(self):
        """Every file and folder, .git included."""
        return {
            path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes())
            for path in [self.path, *self.path.rglob("*")]
        }
