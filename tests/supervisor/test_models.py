"""The models that vhil makes, through a real child."""

import json
import shutil
import struct

import numpy as np
import pytest

from rig.loopback import serving
from vhil.core.errors import MachineFault, UsageError
from vhil.core.generation import Generation
from vhil.profiles.choose import resolve_target
from vhil.profiles.schema import ModelSource
from vhil.supervisor import Supervisor
from vhil.supervisor.models import Models
from vhil.supervisor.reference import ModelReference

COMMIT = "a" * 40
REFUSALS = {
    "expired": (401, "Invalid credentials in Authorization header"),
    "forbidden": (403, "This token lacks a scope"),
    "disabled": (403, "Access to this resource is disabled."),
    "busy": (429, "Slow down"),
    "down": (503, "Back soon"),
}


def hub(path):
    """Each model is named for how it is refused, or for the suffix of its weights."""
    name = path.partition("/org/")[2].partition("/")[0]
    if name not in ("bin", "safetensors"):
        status, message = REFUSALS.get(name, (404, ""))
        return status, {"X-Error-Message": message}, b""
    files = ["config.json", "tokenizer.json", f"model.{name}"]
    if "/resolve/" in path:
        return 200, {"X-Repo-Commit": COMMIT, "ETag": path.rpartition("/")[2]}, b"{}"
    tree = [{"type": "file", "path": file, "size": 2, "oid": file} for file in files]
    model = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": file} for file in files]}
    return 200, {}, json.dumps(tree if "/tree/" in path else model).encode()


@pytest.fixture(scope="module")
def supervisor(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    with pytest.MonkeyPatch.context() as patch, serving(hub) as address:
        patch.setenv("HF_ENDPOINT", address)
        patch.setenv("HF_HOME", str(folder / "hub"))
        for name in ("HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN"):
            patch.delenv(name, raising=False)
        patch.setenv("VHIL_CACHE_DIR", str(folder / "cache"))
        supervisor = Supervisor(resolve_target("cpu-bf16"), folder / "logs")
        yield supervisor
        supervisor.close()


@pytest.fixture
def models_from(supervisor, monkeypatch):
    def models(**source):
        roles = supervisor.target.profile.models
        monkeypatch.setitem(vars(roles), "dense", ModelSource(**source))
        return Models(supervisor, 0)

    return models


def tensors(model):
    raw = (model.path / "model.safetensors").read_bytes()
    [length] = struct.unpack("<Q", raw[:8])
    header, data = json.loads(raw[8 : 8 + length]), raw[8 + length :]
    header.pop("__metadata__", None)
    return {name: data[slice(*entry["data_offsets"])] for name, entry in header.items()}


def assert_no_tensor_in_common(first, second):
    ours, theirs = tensors(first), tensors(second)
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if ours[name] == theirs[name]] == []


@pytest.mark.parametrize("role", ["dense", "tied", "moe", "shared_experts", "ernie"])
def test_two_seeds_share_no_tensor(supervisor, role):
    models = Models(supervisor, 0)

    assert_no_tensor_in_common(models.get(role), models.get(role, seed=1))


@pytest.mark.parametrize("role", ["mla", "sparse_attention"])
def test_the_reference_runs_the_models_that_only_accelerators_serve(supervisor, role):
    ids = np.tile(np.arange(8), (3, 1))
    generation = Generation(list(range(20, 40)), [1, 2, 3], ids, np.zeros(ids.shape), 3)

    [expected] = ModelReference(supervisor, Models(supervisor, 0).get(role)).expect([generation])

    assert (expected.logprobs <= expected.best[:, None]).all()
    assert 1e-4 < np.abs(expected.rounding).max() < 0.5


def test_a_folder_is_used_as_it_is_and_moved_for_another_seed(supervisor, models_from):
    original = Models(supervisor, 0).moe()
    models = models_from(path=str(original.path))

    assert models.dense().path == original.path
    assert_no_tensor_in_common(original, models.dense(seed=1))


def test_a_config_is_cut_and_keeps_an_moe_layer(supervisor, models_from):
    original = Models(supervisor, 0).get("shared_experts")

    cut = models_from(path=str(original.path), layers=1).dense()

    assert "model.layers.0.mlp.experts.0.up_proj.weight" in tensors(cut)
    assert not any("layers.1." in name for name in tensors(cut))
    assert (cut.path / "tokenizer.json").exists()


def test_a_folder_without_a_model_is_named(models_from, tmp_path):
    with pytest.raises(UsageError, match=r"has no config\.json"):
        models_from(path=str(tmp_path)).dense()


@pytest.mark.parametrize(
    ("files", "lacking"),
    [
        ("tokenizer.json", r"\*\.safetensors"),
        ("model.safetensors", r"tokenizer\.json"),
        ("model.safetensors vocab.json", r"merges\.txt"),
        ("tokenizer.json model-1-of-2.safetensors", r"model\.safetensors\.index\.json"),
        ("tokenizer.json model-1-of-2.safetensors model.safetensors.index.json", "model-2-of-2"),
        ("tokenizer.json model.safetensors", r"preprocessor_config\.json"),
    ],
)
def test_a_file_that_a_folder_lacks_is_named(models_from, tmp_path, files, lacking):
    shards = {name: f"model-{name}-of-2.safetensors" for name in "12"}
    for name in files.split():
        (tmp_path / name).write_text(json.dumps({"weight_map": shards}))
    (tmp_path / "config.json").write_text(json.dumps({"vision_config": {"depth": 2}}))

    with pytest.raises(UsageError, match=f"has no {lacking}"):
        models_from(path=str(tmp_path)).dense()


@pytest.mark.parametrize(("name", "refusal"), REFUSALS.items(), ids=list(REFUSALS))
def test_the_hubs_refusal_is_quoted_and_only_an_outage_is_the_machines(models_from, name, refusal):
    status, message = refusal
    kind, advice = (UsageError, "HF_TOKEN") if status in (401, 403) else (MachineFault, "without")

    with pytest.raises(kind, match=f"HTTP {status} {message}.*{advice}"):
        models_from(hub=f"org/{name}").dense()


def test_a_model_on_the_hub_needs_safetensors(models_from):
    assert (models_from(hub="org/safetensors").dense().path / "model.safetensors").is_file()
    with pytest.raises(UsageError, match=r"org/bin on the hub has no \*\.safetensors"):
        models_from(hub="org/bin").dense()


def test_a_config_alone_is_shrunk_to_each_kind_of_layer(models_from, tmp_path):
    kinds = ["sliding_attention"] * 2 + ["full_attention"]
    config = {"model_type": "gemma3_text", "num_hidden_layers": 27, "layer_types": kinds * 9}
    (tmp_path / "config.json").write_text(json.dumps(config))

    model = models_from(path=str(tmp_path), shrink=True).dense()

    assert json.loads((model.path / "config.json").read_text())["layer_types"] == kinds
    assert (model.path / "model.safetensors").stat().st_size < 20e6


def test_a_cut_model_stays_in_block_fp8(supervisor, models_from, tmp_path, monkeypatch):
    monkeypatch.setitem(vars(supervisor.target), "capabilities", {"bfloat16", "block_fp8"})
    stated = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
    shutil.copytree(Models(supervisor, 0).dense().path, tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": stated}))

    cut = models_from(path=str(tmp_path), layers=1).dense()

    kept = json.loads((cut.path / "config.json").read_text())["quantization_config"]
    assert stated.items() <= kept.items()
    name = "model.layers.0.mlp.up_proj.weight"
    assert f"{name}_scale_inv" in tensors(cut)
    assert len(tensors(cut)[name]) == config["hidden_size"] * config["intermediate_size"]
