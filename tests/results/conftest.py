from types import SimpleNamespace

import pytest

from vhil.cli.main import main


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)


@pytest.fixture
def gate(tmp_path, capsys):
    def run(*arguments):
        code = main(["gate", *map(str, arguments)])
        printed = capsys.readouterr()
        return SimpleNamespace(
            code=code, text=printed.out, error=printed.err, out=tmp_path / "reports" / "gate"
        )

    return run
