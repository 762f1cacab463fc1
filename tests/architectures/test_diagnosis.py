"""A mismatch in any test gets its module, on a real engine in bfloat16."""

import subprocess
import sys

import pytest

from vhil.results.folder import read_target

WORKLOADS = """
def scale(worker, name, factor):
    module = worker.get_model().get_submodule(name)
    module.register_forward_hook(lambda module, args, result: result * factor)

def move_an_edge(worker):
    layer = worker.get_model().model.layers[0]
    layer.input_layernorm.register_forward_hook(lambda module, args, result: result * 2)
    layer.self_attn.qkv_proj.register_forward_pre_hook(lambda module, args: (args[0] / 2,))
"""
TESTS = """
from vhil import assert_matches, assert_modules_match, prompts

def test_own_engine(start_engine, models, reference):
    engine = start_engine(models.dense())
    engine.on_ranks("scale", "model.layers.1.mlp", 1.5)
    assert_matches(engine.generate(prompts(1)), reference(models.dense()))

def test_engine_gone(start_engine, models, reference):
    engine = start_engine(models.dense())
    engine.on_ranks("scale", "model.layers.1.mlp", 1.5)
    outputs = engine.generate(prompts(1))
    engine.close()
    assert_matches(outputs, reference(models.dense()))

def test_moved_edge(start_engine, models, reference):
    engine = start_engine(models.dense())
    engine.on_ranks("move_an_edge")
    engine.on_ranks("scale", "model.layers.1.self_attn", 1.02)
    assert_modules_match(engine.record_modules(prompts(1)[0]), reference(models.dense()))
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("diagnosis")
    (folder / "suite").mkdir()
    (folder / "suite" / "workloads.py").write_text(WORKLOADS)
    (folder / "suite" / "test_it.py").write_text(TESTS)
    command = ["-m", "vhil", "run", "suite", "--target=cpu-bf16", "--report-dir=out"]
    subprocess.run([sys.executable, *command], cwd=folder, capture_output=True, timeout=600)
    return folder / "out"


@pytest.mark.slow
def test_each_mismatch_is_placed(run):
    own, gone, moved = (
        next(each for each in read_target(run / "cpu-bf16").results if name in each.nodeid)
        for name in ("own_engine", "engine_gone", "moved_edge")
    )

    assert own.cause.line.startswith("the engine differs from the reference at position 0")
    assert (own.cause.module, own.cause.rank, own.cause.phase) == (
        "model.layers.1.mlp",
        0,
        "prefill",
    )
    assert "first model.layers.1.mlp" in (run / "index.html").read_text()

    assert gone.cause.module is None
    assert "Every module agrees with the reference in a new eager engine" in gone.cause.advice

    assert moved.cause.module == "model.layers.1.self_attn"
    assert moved.cause.line.endswith("Every other module agrees")
    assert "model.layers.0.input_layernorm" in moved.evidence["modules_not_matched"]
