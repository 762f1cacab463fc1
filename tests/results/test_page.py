import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from results.building import result, write_hostile_run, write_run
from vhil.core.records import Attempt, Cause, ErrorCurve, Measurement

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")


def browse(out, dark=False):
    shutil.copy(Path(__file__).with_name("probe.html"), out)
    command = [
        CHROMIUM,
        *["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"],
        *["--disable-background-networking", "--disable-component-update"],
        *["--no-sandbox"] * (os.geteuid() == 0),
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--allow-file-access-from-files",
        f"--user-data-dir={out.parent / 'browser'}",
        f"--blink-settings=preferredColorScheme={0 if dark else 1}",
        "--dump-dom",
        (out / "probe.html").as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, check=True, timeout=300).stdout.decode()
    return json.loads(html.unescape(re.search(r'<pre id="found">(.*?)</pre>', dom, re.S)[1]))


@pytest.mark.parametrize("dark", [False, True])
def test_it_reads_well_in_light_and_dark_by_keyboard_and_on_a_phone(tmp_path, gate, dark):
    then, now = (result("c", measurements={"error": Measurement(value=n)}) for n in (0.001, 0.5))
    write_run(tmp_path / "old", [result(), then])
    mismatch = result(
        outcome="failed",
        rerun="vhil run weight_sync",
        curve=ErrorCurve(label="prompt 0", errors=[1e-4, 0.5], limits=[0.01, 0.01]),
        measurements={"error": Measurement(value=0.5)},
        evidence={"transport": "shared memory"},
    )
    hung = Attempt(outcome="failed", cause=Cause(kind="hang", line="rank 1 hung"))
    others = [result(o, o, suite="device") for o in ("infra", "known", "skipped", "not-run")]
    write_run(tmp_path / "now", [mismatch, result("b", earlier_attempts=[hung]), now, *others])

    page = browse(gate("now", "--baseline", "old").out, dark)

    assert page["heading"].endswith("Failed, 2026-01-09, 3 got worse")
    assert (page["paper"] < 0.5) == dark
    assert page["contrast"] >= 4.5
    assert (page["outOfReach"], page["deadAnchors"], page["spills"]) == (0, 0, False)
    assert (page["plots"], page["rowsAfterClick"]) == (2, 4)
    for words in ("vhil run weight_sync", "shared memory", "rank 1 hung", "1 flaky", "worse"):
        assert words in page["text"]


def test_log_text_stays_text_and_links_stay_in_the_folder(tmp_path, gate):
    write_hostile_run(tmp_path / "run")
    write_hostile_run(tmp_path / "old")

    page = browse(gate("run", "--baseline", "old").out)

    assert not {"img", "script", "b"} & set(page["tags"])
    assert "</pre><script>alert(2)</script>]]>&amp;" in page["text"]
    assert "{{ 7*7 }}" in page["text"]
    assert "\x1b" not in page["text"]
    links = [urlsplit(link) for link in page["links"]]
    assert {link.scheme for link in links} == {"file"}
    assert {Path(unquote(link.path)).suffix for link in links} == {".html", ".log"}
    assert all(Path(unquote(link.path)).is_file() for link in links)


def test_twenty_thousand_results_are_all_there_and_folded_away(tmp_path, gate):
    results = [
        result(f"test[{n}]", "passed" if n % 10 else "failed", f"suite{n % 8}", kind=f"k{n % 700}")
        for n in range(20_000)
    ]
    write_run(tmp_path / "run", results)

    page = browse(gate("run").out)

    assert (page["rows"], page["rowsAfterClick"]) == (20_000, 2_500)
    assert page["shownAtFirst"] < 5_000
