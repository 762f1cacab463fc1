import os
from pathlib import Path

import pytest

from vhil.core.errors import UsageError
from vhil.core.toml import read_toml
from vhil.profiles.loading import find_profile, load_profile

KNOWN = '[[known]]\ntest="a"\nlink="b"\npackage="vllm"\nversions=">0"\ncause='
PAST_A_LIMIT = {
    "arrays": ("engine.x=" + "[" * 2000 + "]" * 2000, "32 levels"),
    "tables": ("engine.x=" + "{a=" * 40 + "1" + "}" * 40, "32 levels"),
    "key": ("a." * 500_000 + "a=1", "32 levels"),
    "quoted key": ("[" + "\"a\" . '#' . " * 200_000 + "a]", "32 levels"),
    "digits": ("limits.log_mb=" + "9" * 5000, "64 bits"),
    "hexadecimal": ("dtype=0x" + "f" * 5000, "64 bits"),
    "list": ("without=[" + '"a",' * 10_001 + "]", "10,000 items"),
    "size": ("#" * (4 << 20), "4 MB"),
    "variable": (f'environment.A="{"a" * 200_000}"', "100,000 bytes"),
    "open string": ('a="' + '\\"' * 500_000, "not valid TOML"),
    "pattern": (f'{KNOWN}"{"(" * 5000}{")" * 5000}"', "known"),
    "repeat": (f'{KNOWN}"a{{{"9" * 30}}}"', "known"),
    "home": ('models.dense.path="~no-such-user/a"', "no home folder"),
    "problems": ("\n".join(f"k{n}=1" for n in range(5000)), "and 4,980 more"),
}


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "p.toml").write_text(f'extends="cpu"\n{text}')
        return load_profile(tmp_path / "p.toml")

    return load


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_a_profile_past_a_limit_is_refused(load, case):
    text, message = PAST_A_LIMIT[case]
    with pytest.raises(UsageError, match=message):
        load(text)


def test_dots_in_strings_and_comments_are_no_keys(load):
    dots = "a." * 100
    text = f"# {dots}\n[engine]\na='{dots}'\nb=\"\\\"{dots}\"\nc='''\n'{dots}'''\nd=[{'1.5,' * 99}]"

    assert load(text).engine["a"] == dots


def test_a_file_that_never_ends_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("vhil.core.toml.MOST_SECONDS", 0.1)
    os.mkfifo(tmp_path / "fifo")

    for path in (Path("/dev/zero"), tmp_path / "fifo"):
        with pytest.raises(UsageError, match="limit"):
            read_toml(path)


def test_a_long_chain_is_refused(tmp_path):
    for step in range(20):
        (tmp_path / f"{step}.toml").write_text(f'extends="{step + 1}.toml"')

    with pytest.raises(UsageError, match="16 profiles"):
        load_profile(tmp_path / "0.toml")


@pytest.mark.parametrize("name", ["a" * 5000, "a\0b", "/dev/zero"], ids=["long", "nul", "device"])
def test_a_name_that_is_no_file_is_refused(name):
    with pytest.raises(UsageError, match="neither"):
        find_profile(name)


@pytest.mark.parametrize(
    "text",
    [
        "environment.A=271828",
        'environment.A=["271828"]',
        'environment="A=271828"',
        'environment."A=271828"="1"',
        'environment."A=271828"=1',
        '[[engine]]\nkey="271828"',
        '[[limits]]\nkey="271828"',
    ],
)
def test_a_mistake_does_not_repeat_a_secret(load, text):
    with pytest.raises(UsageError) as raised:
        load(text)

    assert "271828" not in str(raised.value)
