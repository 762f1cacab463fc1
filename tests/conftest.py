import pytest

pytest.register_assert_rewrite("rig")

from rig.runs import Rig  # noqa: E402


@pytest.fixture(autouse=True)
def _no_step_summary(monkeypatch):
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path) as made:
        yield made


@pytest.fixture(scope="module")
def shared_rig(tmp_path_factory):
    """For one run that several tests look at."""
    with Rig(tmp_path_factory.mktemp("rig")) as made:
        yield made
