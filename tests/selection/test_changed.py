import io
from fnmatch import filter as matching
from importlib.util import find_spec
from pathlib import Path

import pytest

from vhil.errors import UsageError
from vhil.locations import suite_names
from vhil.selection.changed import PATH_MAP, affected
from vhil.toml import read_toml

MAP = read_toml(PATH_MAP)
SUITES = MAP["suites"]
SERVER, SENDER = "vllm/tool_parsers/hermes.py", "verl/workers/rollout/vllm_rollout/utils.py"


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
        (SENDER, "weight_sync", "graph_parity"),
        ("vllm/compilation/cuda_graph.py", "graph_parity", "device"),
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
    assert select(content).suites == ["api_contract", "rl_loop", "serving", "weight_sync"]


def test_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(SERVER.encode())))

    assert affected(Path("-"), ["serving", "device"]).suites == ["serving"]


def test_a_missing_file_says_how_to_make_one(tmp_path):
    with pytest.raises(UsageError, match="git diff --name-only"):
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
