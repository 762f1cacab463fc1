"""What the target, the profile or the model cannot give is neither a pass nor a regression."""

import errno
import json
from types import SimpleNamespace as Section

import pytest

from vhil.child import settled as settling
from vhil.child.families import FAMILIES
from vhil.core.attach import reinterpreted
from vhil.core.errors import UsageError
from vhil.process.failures import ChildRaised
from vhil.profiles.choose import resolve_target
from vhil.supervisor import Supervisor
from vhil.supervisor.engine import specify
from vhil.supervisor.fit import blaming_the_profile, require_kept
from vhil.supervisor.models import Models

Skipped = pytest.skip.Exception


@pytest.fixture
def set_up(tmp_path, monkeypatch):
    """A supervisor whose `dense` model is a folder with this config."""
    monkeypatch.setenv("VHIL_CACHE_DIR", str(tmp_path / "cache"))
    supervisors = []

    def set_up(profile="", **config):
        (tmp_path / "config.json").write_text(json.dumps(FAMILIES["dense"] | config))
        (tmp_path / "model.safetensors").touch()
        (tmp_path / "tokenizer.json").touch()
        (tmp_path / "p.toml").write_text(f'extends="cpu"\nmodels.dense.path="."\n{profile}')
        supervisors.append(
            supervisor := Supervisor(resolve_target(str(tmp_path / "p.toml")), tmp_path / "logs")
        )
        supervisor.begin("test", 2)
        return supervisor, Models(supervisor, 0).dense()

    yield set_up
    for supervisor in supervisors:
        supervisor.close()


def test_each_model_is_named_once(set_up, tmp_path):
    supervisor, _ = set_up()
    Models(supervisor, 0).dense()

    assert supervisor.trial.record.models == [f"dense, seed 0: {tmp_path} (qwen2, 2 layers)"]


@pytest.mark.parametrize(
    ("config", "options", "reason"),
    [
        ({"num_attention_heads": 9}, {"tensor_parallel": 2}, "9 attention heads"),
        ({"text_config": {"num_attention_heads": 9}}, {"tensor_parallel_size": 2}, "9 attention"),
        ({"num_key_value_heads": 3}, {"tensor_parallel": 2}, "3 KV heads"),
        ({"intermediate_size": 33}, {"tensor_parallel": 2}, "width of 33"),
        ({"num_experts": 1}, {"tensor_parallel": 2}, "1 experts"),
        ({"num_experts": 4, "moe_intermediate_size": 33}, {"data_parallel": 2}, "width of 33"),
        ({}, {"mode": "full"}, "needs graphs"),
        ({}, {"kv_cache_dtype": "fp8_e4m3"}, "needs fp8"),
        ({"quantization_config": {"quant_method": "fp8"}}, {}, "the model needs fp8"),
        ({"quantization_config": {"format": "float-quantized"}}, {}, "the model needs fp8"),
        ({"kv_lora_rank": 512}, {}, "the model needs mla"),
        ({"text_config": {"linear_num_key_heads": 16}}, {}, "take no float32"),
        ({}, {"enable_sleep_mode": True}, "needs sleep"),
    ],
)
def test_what_a_test_cannot_have_is_skipped(set_up, config, options, reason):
    with pytest.raises(Skipped, match=reason):
        specify(*set_up(**config), options)


def test_a_single_kv_head_is_replicated(set_up):
    try:
        specify(*set_up(num_key_value_heads=1), {"tensor_parallel": 2})
    except Skipped as skip:
        pytest.fail(str(skip))


@pytest.mark.parametrize(
    ("profile", "config", "message"),
    [
        ("", {"max_position_embeddings": 512}, "context of 512"),
        ("engine.max_model_len=128", {}, "needs 640"),
        ("engine.max_model_len=8192", {}, "context of 4096"),
        ("engine.enforce_eager=true", {}, "enforce_eager overrules"),
        ("engine.compilation_config.mode=0", {}, "compilation_config overrules"),
        ("engine.tensor_parallel_size=2", {}, "tensor_parallel_size overrules"),
        ("engine.enable_sleep_mode=true", {}, "needs sleep"),
        ("limits.kv_cache_mb=99999999999", {}, "1 TB"),
        ("", {"text_config": 3}, "not a JSON object"),
    ],
)
def test_what_a_profile_cannot_have_is_refused(set_up, profile, config, message):
    with pytest.raises(UsageError, match=message):
        specify(*set_up(profile, **config), {"mode": "compile"})


@pytest.fixture
def settle(set_up, monkeypatch):
    """Judges a worker whose platform always turns async scheduling off."""

    def overrule(config):
        config.scheduler_config.async_scheduling = False

    monkeypatch.setattr(settling, "hook", lambda _: Section(check_and_update_config=overrule))

    def settle(profile="", **options):
        supervisor, model = set_up(profile)
        spec = specify(supervisor, model, options)
        config = Section(
            model_config=Section(enforce_eager=True, dtype="float32"),
            compilation_config=Section(mode=0, cudagraph_mode=None, custom_ops=["all", "+gelu"]),
            scheduler_config=Section(async_scheduling=False, policy="fcfs"),
            cache_config=Section(enable_prefix_caching=False, cache_dtype="fp8_e4m3"),
            lora_config=None,
        )
        require_kept(supervisor, spec, [settling.settled(Section(vllm_config=config), spec.asked)])
        return supervisor.trial.record.facts

    return settle


def test_a_setting_that_the_platform_overrules_is_no_regression(settle):
    with pytest.raises(Skipped, match="async_scheduling to False"):
        settle(async_scheduling=True)
    with pytest.raises(UsageError, match="async_scheduling to False"):
        settle("engine.async_scheduling=true")


@pytest.mark.parametrize(
    "options",
    [
        {"enable_prefix_caching": True},
        {"scheduling_policy": "priority"},
        {"kv_cache_dtype": "bfloat16"},
        {"enable_lora": True},
        {"compilation_config": {"custom_ops": ["+rms_norm"]}},
        {"mode": "compile"},
    ],
    ids=str,
)
def test_any_other_lost_setting_fails(settle, options):
    with pytest.raises(AssertionError, match="rank 0 did not run as"):
        settle(**options)


def test_settings_that_were_kept_pass(settle):
    evidence = settle(
        "engine.compilation_config.mode=3",
        async_scheduling=False,
        kv_cache_dtype="fp8",
        tool_call_parser="hermes",
    )

    assert evidence == {"arguments_not_checked": ["tool_call_parser"]}


@pytest.mark.parametrize(
    ("line", "raised"),
    [
        ("ValueError: Load format `bogus` is not supported", UsageError),
        ("vllm serve: error: argument --load-format: invalid choice", UsageError),
        ("ValueError: 0.1 GiB KV cache is needed", UsageError),
        ("RuntimeError: the kernel broke", ChildRaised),
    ],
)
def test_a_failed_start_is_the_stacks_unless_the_profile_explains_it(
    set_up, tmp_path, monkeypatch, line, raised
):
    supervisor, model = set_up('engine.load_format="bogus"\nlimits.kv_cache_mb=1')
    monkeypatch.setattr(supervisor, "start", lambda *_: Section(run=lambda *_: []))
    (log := tmp_path / "engine.log").write_text(line)
    child = Section(log=log, close=lambda: None)

    with (
        pytest.raises(raised),
        blaming_the_profile(supervisor, specify(supervisor, model, {}), child),
    ):
        raise ChildRaised("it did not start", log)


@pytest.mark.parametrize("cache", ["VHIL_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT"])
def test_a_cache_that_cannot_be_written_is_named(set_up, monkeypatch, cache):
    supervisor, _ = set_up()
    monkeypatch.setenv(cache, "/proc/cache")  # Not even root can write there.

    with pytest.raises(UsageError, match=f"cannot write the cache .* Set {cache}"):
        Models(supervisor, 0).moe()


def test_only_a_read_only_cache_excuses_a_child(monkeypatch):
    monkeypatch.setenv("HOME", "/home/runner")
    inside, outside = (OSError(errno.EROFS, "", path) for path in ("/home/runner/.x", "/usr/x"))

    assert isinstance(reinterpreted(inside), UsageError)
    assert reinterpreted(outside) is outside


@pytest.mark.parametrize(
    ("sizes", "kept"), [([16, 32], True), ([16, 64], True), ([16], False), ([8, 16], False)]
)
def test_a_hybrid_model_keeps_the_block_size_in_one_of_its_groups(sizes, kept):
    groups = [Section(kv_cache_spec=Section(block_size=size)) for size in sizes]
    worker = Section(model_runner=Section(kv_cache_config=Section(kv_cache_groups=groups)))

    assert settling._is_block_size(worker, 32) == kept
