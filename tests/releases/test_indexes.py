"""Real uv and pip, against indexes on loopback."""

import io
import os
import zipfile

import pytest

from rig.loopback import serving
from vhil.contract import locate
from vhil.core.errors import UsageError
from vhil.releases import between, environment, uv
from vhil.releases.settings import for_uv

INDEXES = {
    "main": "1.0 1.1 1.2 1.3",
    "extra": "1.0 1.2.5",
    "yanked": "1.0! 1.1! 1.2! 1.3! 1.4 1.5+cpu! 1.6! 1.7!",
}


def wheel(version):
    stream, info = io.BytesIO(), f"made_up-{version}.dist-info"
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("made_up/__init__.py", f"__version__ = {version!r}")
        archive.writestr("made_up/_C.so", "large")
        archive.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: made-up\nVersion: {version}\n"
        )
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")
    return stream.getvalue()


def answer(path):
    """An index is named in INDEXES, where `!` marks a yanked release, or for its status."""
    name = path.split("/")[1]
    if name.endswith(".whl"):
        return 200, {}, wheel(name.split("-")[1])
    if name not in INDEXES:
        return int(name), {}, b""
    link = '<a href="/made_up-{}-py3-none-any.whl" {}></a>'
    links = [link.format(v.rstrip("!"), "data-yanked" * ("!" in v)) for v in INDEXES[name].split()]
    return 200, {"Content-Type": "text/html"}, "".join(links).encode()


@pytest.fixture
def configure(tmp_path, monkeypatch):
    """Sets variables in capitals, and writes files by their stem. `@` is the server's address."""
    if not uv.located():
        pytest.skip("needs uv")
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("vhil.releases.settings.ETC", tmp_path / "etc")
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(tmp_path / "etc"))
    files = {"pip": "pip.conf", "uv": "chosen.toml", "project": "pyproject.toml"}
    with serving(answer) as address:

        def configure(**settings):
            for name, text in settings.items():
                if name.isupper():
                    monkeypatch.setenv(name, text.replace("@", f"{address}/"))
                else:
                    (tmp_path / files[name]).write_text(text.replace("@", f"{address}/"))

        configure(PIP_CONFIG_FILE="pip.conf", pip="[global]\nindex-url = @404")
        configure(UV_CONFIG_FILE="chosen.toml", uv="")
        configure(UV_CACHE_DIR="uv", PIP_CACHE_DIR="pip", VHIL_CACHE_DIR="cache")
        configure(PIP_DISABLE_PIP_VERSION_CHECK="1")
        yield configure


@pytest.mark.parametrize(
    ("ends", "releases"),
    [("1.0 1.6", "1.0 1.1 1.2 1.3 1.4 1.5 1.6"), ("1.5 1.4", "1.4 1.5"), ("1.3 1.4", "1.3 1.4")],
)
def test_yanked_releases_are_searched(configure, ends, releases):
    configure(PIP_INDEX_URL="@yanked")

    assert between("made-up", *ends.split()) == releases.split()


@pytest.mark.parametrize(
    "settings",
    [
        {"PIP_INDEX_URL": "@main", "PIP_EXTRA_INDEX_URL": "@extra"},
        {"UV_DEFAULT_INDEX": "@extra", "PIP_EXTRA_INDEX_URL": "@403 @main"},
        {"pip": "[global]\nindex_url = @main\nextra-index-url =\n @404\n @extra"},
    ],
)
def test_pips_indexes_are_pooled(configure, settings):
    configure(**settings)

    assert between("made-up", "1.2", "1.3") == ["1.2", "1.2.5", "1.3"]


def test_an_extra_index_of_uvs_own_is_not_pooled(configure, tmp_path):
    configure(UV_INDEX="@extra", PIP_INDEX_URL="@main", PIP_FIND_LINKS=str(tmp_path))

    assert between("made-up", "1.0", "1.2.5") == ["1.0", "1.2.5"]


@pytest.mark.parametrize(
    "settings",
    [
        {"pip": "[global]\nindex-url = @main"},
        {"pip": "[install]\nindex-url = @main\n[global]\nindex-url = @404\nfind-links = gone"},
        {"pip": "[global]\nindex-url = @main", "uv": "concurrent-downloads = 2"},
        {"PIP_INDEX_URL": "@main"},
        {"PIP_INDEX_URL": "@404", "UV_INDEX_URL": "@main"},
        {"PIP_INDEX_URL": "@404", "uv": "[pip]\nindex-url = '@main'"},
        {"PIP_NO_INDEX": "1", "uv": "[[index]]\nurl = '@main'\ndefault = true"},
    ],
)
def test_the_index_is_uvs_or_else_pips(configure, settings):
    configure(**settings)

    assert between("made-up", "1.0", "1.1") == ["1.0", "1.1"]


def test_pips_folder_of_wheels_can_stand_alone(configure, tmp_path):
    for version in ("1.0", "1.3"):
        (tmp_path / f"made_up-{version}-py3-none-any.whl").write_bytes(wheel(version))
    configure(PIP_INDEX_URL="@main", PIP_NO_INDEX="yes", PIP_FIND_LINKS=".")

    assert between("made-up", "1.0", "1.3") == ["1.0", "1.3"]


@pytest.mark.parametrize("file", ["etc/pip.conf", ".pip/pip.conf", ".config/pip/pip.conf"])
def test_pip_conf_is_found_where_pip_looks(configure, tmp_path, file):
    configure(pip="[global]\nindex-url = @main", PIP_CONFIG_FILE="")
    configure(HOME=str(tmp_path), XDG_CONFIG_HOME="")
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / "pip.conf").rename(tmp_path / file)

    assert for_uv()["UV_DEFAULT_INDEX"].endswith("/main")


def test_a_broken_pip_conf_is_named_and_not_quoted(configure):
    configure(pip="index-url = secret")

    with pytest.raises(UsageError, match=r"pip's settings in pip\.conf") as raised:
        between("made-up", "1.0", "1.1")
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("index", "extra", "status"),
    [
        ("@401", "", 401),
        ("@403", "", 403),
        ("@main", "@403 @401", 401),
        ("@401", "@main", 401),
        ("@extra", "@403", 403),
    ],
)
def test_a_refusal_is_not_taken_for_a_missing_wheel(configure, index, extra, status):
    configure(PIP_INDEX_URL=index, PIP_EXTRA_INDEX_URL=extra)

    with pytest.raises(UsageError, match=rf"refused access \(HTTP {status}\).*credentials"):
        between("made-up", "1.0", "1.1")


@pytest.mark.parametrize("variable", ["PIP_INDEX_URL", "UV_INDEX_URL"])
def test_a_download_that_is_refused_says_so(configure, variable):
    configure(**{variable: "@401"}, PIP_CONFIG_FILE=os.devnull)

    with pytest.raises(UsageError, match=r"refused access \(HTTP 401\)"):
        locate("made-up==1.0")


def test_a_projects_overrides_do_not_change_the_release(configure, monkeypatch, tmp_path):
    (tmp_path / "overrides.txt").write_text("made-up==1.3")
    configure(UV_DEFAULT_INDEX="@main", UV_OVERRIDE=str(tmp_path / "overrides.txt"))
    configure(project="[tool.uv]\noverride-dependencies = ['made-up==1.3']")
    configure(UV_CONFIG_FILE="", XDG_CONFIG_HOME=str(tmp_path))

    found = locate("made-up==1.0")

    assert found.version == "1.0"
    assert (found.folder / "_C.so").read_text() == ""


@pytest.mark.parametrize(
    "ask",
    [
        lambda: locate("made-up==1.0"),
        lambda: between("made-up", "1.0", "1.1"),
        lambda: environment("made-up", "1.0"),
    ],
    ids=["contract", "listing", "environment"],
)
def test_another_release_than_was_asked_for_is_not_kept(configure, tmp_path, ask):
    configure(UV_DEFAULT_INDEX="@main", uv="override-dependencies = ['made-up==1.3']")

    with pytest.raises(UsageError, match=r"uv chose 1\.3 for made-up==1\.[01]\b.*override"):
        ask()
    assert not list(tmp_path.glob("cache/*/*/*"))
