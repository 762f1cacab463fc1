"""Where the user's packages come from: uv's settings, and pip's where uv has none."""

import configparser
import os
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

from vhil.core.errors import UsageError
from vhil.core.locations import expanded
from vhil.core.toml import read_toml

ETC = Path("/etc")
_SOURCES = {"index-url", "extra-index-url", "find-links", "no-index"}
_UV_VARIABLES = {
    "UV_DEFAULT_INDEX": "index-url",
    "UV_INDEX_URL": "index-url",
    "UV_INDEX": "extra-index-url",
    "UV_EXTRA_INDEX_URL": "extra-index-url",
    "UV_FIND_LINKS": "find-links",
    "UV_INDEX_STRATEGY": "index-strategy",
}
_FOR_PIPS = {
    "index-url": "UV_DEFAULT_INDEX",
    "extra-index-url": "UV_INDEX",
    "find-links": "UV_FIND_LINKS",
    "trusted-host": "UV_INSECURE_HOST",
    "cert": "SSL_CERT_FILE",
    "client-cert": "SSL_CLIENT_CERT",
    "proxy": "ALL_PROXY",
}
_TRUE = ("1", "y", "yes", "t", "true", "on")


def uv_has_a_source() -> bool:
    return bool(_uvs() & _SOURCES)


def pip_has_no_index() -> bool:
    """Unless uv has been told where to look."""
    return _pips().get("no-index", "").lower() in _TRUE and not uv_has_a_source()


def for_uv() -> dict[str, str]:
    """The variables that uv needs on top of this process's, to run in another folder."""
    uvs = _uvs()
    lent = {name: value for name, value in _pips().items() if name not in uvs}
    if "no-index" in uvs:
        lent = {name: value for name, value in lent.items() if name not in _SOURCES}
    for name in lent.keys() & {"cert", "client-cert"}:
        lent[name] = _absolute(lent[name])
    places = map(_absolute, lent.get("find-links", "").split())
    # pip passes over a folder that is not there, where uv would stop.
    lent["find-links"] = ",".join(
        place for place in places if "://" in place or Path(place).exists()
    )
    variables = {
        variable: " ".join(lent[name].split())
        for name, variable in _FOR_PIPS.items()
        if lent.get(name) and not os.environ.get(variable)
    }
    # pip pools its sources. uv stops at the first that has the name, which keeps a public package
    # from standing in for a private one, so that stays for an extra index given to uv itself.
    pooled = variables.keys() & {"UV_INDEX", "UV_FIND_LINKS"}
    if pooled and not uvs & {"extra-index-url", "index-strategy"}:
        variables["UV_INDEX_STRATEGY"] = "unsafe-best-match"
    for variable in filter(os.environ.get, ("UV_CONFIG_FILE", "UV_CACHE_DIR", "UV_FIND_LINKS")):
        variables[variable] = ",".join(map(_absolute, os.environ[variable].split(",")))
    return variables


def _absolute(place: str) -> str:
    if place.startswith("file://"):
        return unquote(urlsplit(place).path)
    return place if "://" in place else str(expanded(place).absolute())


def _uvs() -> set[str]:
    """The names of the settings that uv has been given, as pip calls them."""
    names = {name for variable, name in _UV_VARIABLES.items() if os.environ.get(variable)}
    if chosen := os.environ.get("UV_CONFIG_FILE"):
        files = [Path(chosen)]
    elif os.environ.get("UV_NO_CONFIG", "").lower() in _TRUE:
        files = []
    else:
        files = [folder / "uv" / "uv.toml" for folder in (*_system_folders(), ETC, _user_folder())]
    for table in (read_toml(file) for file in files if os.access(file, os.R_OK)):
        try:
            names |= {name for name, value in {**table, **table.get("pip", {})}.items() if value}
            for index in table.get("index", ()):
                if not index.get("explicit"):
                    names.add("index-url" if index.get("default") else "extra-index-url")
        except (AttributeError, TypeError):
            continue  # uv says what is wrong with the file.
    return names


def _pips() -> dict[str, str]:
    """Read here, since an environment made by uv has no pip to ask."""
    chosen = os.environ.get("PIP_CONFIG_FILE")
    files = [*(folder / "pip" for folder in _system_folders()), ETC]
    if not (chosen and Path(chosen).exists()):
        files += [_home() / ".pip", _user_folder() / "pip"]
    files = [folder / "pip.conf" for folder in (*files, Path(sys.prefix))]
    files += [Path(chosen)] if chosen else []
    sections: dict[str, dict[str, str]] = {"global": {}, "install": {}}
    for file in files if chosen != os.devnull else ():
        parser = configparser.RawConfigParser()
        try:
            parser.read(file)
        except (configparser.Error, UnicodeDecodeError) as error:
            # Not the error's text, which would quote a line that may hold a password.
            raise UsageError(
                f"cannot read pip's settings in {file} ({type(error).__name__}). Correct the file."
            ) from None
        for name in filter(parser.has_section, sections):
            sections[name] |= {_option(key): value for key, value in parser.items(name)}
    inherited = {_option(k[4:]): v for k, v in os.environ.items() if k.startswith("PIP_")}
    return {k: v for layer in (*sections.values(), inherited) for k, v in layer.items() if v}


def _option(name: str) -> str:
    return name.lower().replace("_", "-").removeprefix("--")


def _system_folders() -> list[Path]:
    listed = os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg"
    return list(map(Path, listed.split(os.pathsep)))


def _user_folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or _home() / ".config")


def _home() -> Path:
    try:
        return Path.home()
    except RuntimeError:  # A container's user may have none.
        return Path(os.devnull)
