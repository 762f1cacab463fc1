import pytest


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("VHIL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("VHIL_LEASE_DIR", str(tmp_path / "leases"))
