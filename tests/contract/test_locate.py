import os
import sys
import zipfile

import pytest

from vhil.contract import locate
from vhil.core.errors import UsageError


@pytest.fixture
def index(tmp_path, monkeypatch):
    """A folder of wheels that stands as the only index."""
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "index"))
    return tmp_path / "index"


def test_a_name_is_what_python_would_import_and_is_not_run(tmp_path, monkeypatch, write_package):
    for folder, version in (("second", "2.0"), ("first", "1.0")):
        files = {"__init__.py": "raise SystemExit", "_version.py": f"__version__ = v = '{version}'"}
        write_package(tmp_path / folder / "made_up", files)
        monkeypatch.syspath_prepend(tmp_path / folder)

    found = locate("made-up")

    assert (found.folder, found.version) == (tmp_path / "first" / "made_up", "1.0")
    assert "made_up" not in sys.modules


@pytest.mark.parametrize(
    ("source", "record", "version"),
    [("__version__ = '1.0'", "made_up", "1.0"), ("", "Made_Up", "1.0+cpu"), ("", "other", None)],
)
def test_a_version_is_the_sources_or_else_the_records(
    tmp_path, write_package, source, record, version
):
    package = write_package(tmp_path / "made_up", {"__init__.py": source})
    (tmp_path / f"{record}-1.0+cpu.dist-info").mkdir()
    (tmp_path / f"{record}-1.0+cpu.dist-info" / "METADATA").write_text("Version: 1.0+cpu\n")

    assert locate(str(package)).version == version


@pytest.mark.parametrize("inside", ["made_up", "src/made_up"])
def test_a_folder_is_the_package_or_its_checkout(tmp_path, write_package, inside):
    package = write_package(tmp_path / "checkout" / inside, {})
    write_package(tmp_path / "checkout" / "tests", {})

    assert locate(str(tmp_path / "checkout")).folder == package
    assert locate(f"{package}/").folder == package


def test_a_folder_of_several_packages_needs_a_choice(tmp_path, write_package):
    write_package(tmp_path / "one", {})
    two = write_package(tmp_path / "two", {})

    assert locate(str(tmp_path), "two").folder == two
    with pytest.raises(UsageError, match=r"holds 2 packages \(one, two\)"):
        locate(str(tmp_path))


def test_a_wheel_is_unpacked_again_when_it_changes(tmp_path, write_wheel):
    for text in ("a = 1", "a = 2"):
        wheel = write_wheel(tmp_path, "made_up", "1.0", {"m.py": text, "_C.abi3.so": "large"})

        found = locate(str(wheel))

        assert found.version == "1.0"
        assert (found.folder / "m.py").read_text() == text
        assert (found.folder / "_C.abi3.so").read_text() == ""


def test_a_wheel_writes_nothing_outside_its_entry(tmp_path, write_wheel):
    wheel = write_wheel(tmp_path, "made_up", "1.0", {})
    with zipfile.ZipFile(wheel, "a") as archive:
        archive.writestr("../../../stray.py", "")
        archive.writestr("../../../stray.so", "")

    entry = locate(str(wheel)).folder.parent

    assert all(path.is_relative_to(entry) for path in tmp_path.rglob("stray.*"))


@pytest.mark.parametrize("tag", ["py3-none-any", "cp311-cp311-manylinux_2_43_x86_64"])
@pytest.mark.slow
def test_a_version_is_downloaded_once_from_the_users_index(index, write_wheel, tag):
    wheel = write_wheel(index, "made_up", "1.0", {}, tag)

    found = locate("made-up==1.0")
    wheel.unlink()

    assert str(found) == "made_up 1.0"
    assert locate("Made_Up == 1.0") == found


@pytest.mark.slow
def test_a_source_release_is_never_built(index, tmp_path):
    index.mkdir()
    with zipfile.ZipFile(index / "made_up-1.0.zip", "w") as archive:
        archive.writestr("made_up-1.0/setup.py", f"open({str(tmp_path / 'ran')!r}, 'w')")

    with pytest.raises(UsageError, match="cannot download a wheel of made-up==1"):
        locate("made_up==1.0")

    assert not (tmp_path / "ran").exists()
    assert not list((tmp_path / "cache" / "contract").iterdir())


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ("not-installed-here", "is not installed"),
        ("vllm>=0.9", "does not name one version"),
        ("vllm==0.9.*", "does not name one version"),
        ("no/such/folder", "there is no file or folder"),
        ("absent-1.0-py3-none-any.whl", "there is no file or folder"),
        ("--index-url=x", "there is no file or folder"),
        ("", "there is no file or folder"),
        ("x" * 5000 + "/", "there is no file or folder"),
        ("~no-such-user/vllm", "there is no file or folder"),
        (".", "holds no Python package"),
        ("cut.whl", "cannot read cut.whl as a wheel"),
    ],
    ids=lambda text: text[:30],
)
def test_bad_input_is_explained(tmp_path, monkeypatch, given, complaint):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cut.whl").write_text("PK")

    with pytest.raises(UsageError, match=complaint):
        locate(given)
