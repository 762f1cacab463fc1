import io
import os
from fnmatch import filter as matching
from importlib.util import find_spec
from pathlib import Path

import pytest

from vhil.core.errors import UsageError
from vhil.core.locations import suite_names
from vhil.core.toml import read_toml
from vhil.selection.changed import PATH_MAP, read_changed
from vhil.selection.changed import affected as by_the_map

MAP = read_toml(PATH_MAP)
SUITES = MAP["suites"]
SERVER, SENDER = "vllm/tool_parsers/hermes.py", "verl/workers/rollout/vllm_rollout/utils.py"


def affected(file, suites):
    return by_the_map(read_changed(file), suites)


@pytest.fixture
def select(tmp_path):
    def run(content, suites=SUITES):
        changed = tmp_path / "changed.txt"
        changed.write_bytes(content if isinstance(content, bytes) else content.encode())
        return affected(changed, suites)

    return run


@pytest.mark.parametrize(
    ("path", "runs", "spares"),
    [
        (SERVER, "serving", "moe_gating"),
        (SENDER, "weight_sync", "moe_gating"),
        (SENDER, "rollout", "moe_gating"),
        ("verl/workers/engine/megatron/utils.py", "verl_rollout", "weight_sync"),
        ("vllm/compilation/cuda_graph.py", "graph_parity", "device"),
        ("vllm/lora/layers/base.py", "rollout", "moe_gating"),
        ("vllm/v1/spec_decode/ngram_proposer.py", "dummy_batch", "moe_gating"),
        ("vllm/v1/worker/dp_utils.py", "dummy_batch", "moe_gating"),
        ("vllm_ascend/ops/fused_moe/experts_selector.py", "moe_gating", "device"),
    ],
)
def test_a_mapped_path_narrows_and_says_why(select, path, runs, spares):
    found = select(f"README.md\n{path}\n")

    assert {runs, "api_contract"} <= set(found.suites)
    assert spares not in found.suites
    assert path in found.reasons[1]
    assert runs in found.reasons[1]


@pytest.mark.parametrize(
    "path",
    [
        "vllm/brand_new.py",
        "vllm/v1/worker/gpu_model_runner.py",
        "vllm/docs/generated.py",
        "csrc/moe/topk.cu",
        "CMakeLists.txt",
        "requirements/cuda.txt",
        "docs/../setup.py",
    ],
)
def test_an_unmapped_path_runs_everything(select, path):
    assert select(f"docs/index.md\n{path}").suites == SUITES


def test_docs_alone_affect_nothing(select):
    found = select('README.md\ndocs/a picture.png\n"docs/\\344\\270\\255.md"\n', [*SUITES, "mine"])

    assert found.suites == []
    assert "documentation" in found.reasons[0]


def test_an_empty_list_runs_everything(select):
    assert select("\n").suites == SUITES


def test_a_suite_that_the_map_does_not_know_runs_on_any_source_change(select):
    assert select(SERVER, ["moe_gating", "mine"]).suites == ["mine"]


@pytest.mark.parametrize(
    "content",
    [
        f"docs/a.md\r\n./{SERVER} \r\n\r\n{SENDER}".encode("utf-8-sig"),
        f"docs/a.md\n{SERVER}\n{SENDER}".replace("/", "\\").encode("utf-16"),
        f"docs/a.md\0{SERVER}\0{SENDER}\0",
        f"R100\t{SERVER}\tdocs/a.md\nM\t{SENDER}\n",
        f"docs/Makefile {SERVER} {SENDER}\n",
        f"docs/a.md, {SERVER}\n{SENDER} README.md\n",
    ],
)
def test_lists_as_tools_write_them(select, content):
    assert set(SUITES) - set(select(content).suites) == {"device", "dummy_batch", "moe_gating"}


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-32"])
def test_an_encoding_that_is_not_read_is_named(select, encoding):
    with pytest.raises(UsageError, match="UTF-32, or UTF-16 with no byte-order mark"):
        select(SERVER.encode(encoding))


def test_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(SERVER.encode())))

    assert affected(Path("-"), ["serving", "device"]).suites == ["serving"]


def test_a_missing_file_says_how_to_make_one(tmp_path):
    with pytest.raises(UsageError, match="git diff --no-renames"):
        affected(tmp_path / "absent", SUITES)


def test_the_map_knows_the_suites():
    assert set(suite_names()) <= set(SUITES)
    assert {suite for rule in MAP["rule"] for suite in rule["suites"]} <= set(SUITES)


@pytest.mark.parametrize("package", ["vllm", "verl", "vllm_ascend"])
def test_every_pattern_matches_the_installed_tree(package):
    if not (spec := find_spec(package)):
        pytest.skip(f"{package} is not installed")
    root = Path(spec.origin).parent
    files = [str(path.relative_to(root.parent)) for path in root.rglob("*.py")]
    patterns = [p for rule in MAP["rule"] for p in rule["paths"] if p.startswith(f"{package}/")]

    assert patterns
    assert [pattern for pattern in patterns if not matching(files, pattern)] == []


@pytest.mark.parametrize(
    "joint",
    [r"\n", r"\r\n", r"\0", "%0A", "|", ":", "&", "+", "", " => ", "\x0b", "\u2028", "<br>"],
)
@pytest.mark.parametrize("source", ["vllm/v1/core/sched/scheduler.py", "setup.py"])
def test_a_source_file_is_not_lost_by_being_joined_to_a_document(select, joint, source):
    for pair in (("docs/a.md", source), (source, "README.md")):
        assert select(f"docs/b.md\n{joint.join(pair)}\n").suites == SUITES


@pytest.mark.parametrize(
    "content",
    [
        '["docs/a.md"]',
        "--- a/docs/a.md\n+++ b/docs/a.md\n@@ -1,9 +1,9 @@\n-cut short\n",
        " docs/a.md | 2 +-",
        ".../design/a.md",
        "?? docs/a.md",
        "docs/{a => ../vllm}/b.py",
        "fatal: bad revision README.md",
        "/src/README.md",
        "vllm/../docs/a.md",
        "docs/*",
        "docs/",
        r"Dockerfile\nREADME.md",
        "docs/a.md\ndocs/Makefile setup.py",
        "docs/" + "a" * 5000,
        b"docs/\xff\xfe\x01.md",
    ],
    ids=lambda content: ascii(content)[:40],
)
def test_what_is_not_one_plain_path_runs_everything(select, content):
    assert select(content).suites == SUITES


def test_closed_standard_input_is_refused(monkeypatch):
    monkeypatch.setattr("sys.stdin", None)

    with pytest.raises(UsageError, match="standard input is closed"):
        affected(Path("-"), SUITES)


def test_a_list_that_never_ends_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("vhil.selection.changed.MOST_SECONDS", 0.1)
    os.mkfifo(tmp_path / "fifo")

    with pytest.raises(UsageError, match="limit of 16 MB"):
        affected(Path("/dev/zero"), SUITES)
    with pytest.raises(UsageError, match="did not end"):
        affected(tmp_path / "fifo", SUITES)


def test_a_pipe_is_read_to_its_end():
    reader, writer = os.pipe()
    os.write(writer, b"README.md\n")
    os.close(writer)

    assert affected(Path(f"/dev/fd/{reader}"), SUITES).suites == []
    os.close(reader)
