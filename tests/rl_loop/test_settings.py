from importlib.util import find_spec
from pathlib import Path

import pytest

from suites.rl_loop.records import Plan
from suites.rl_loop.settings import AGENT_LOOP, Files, as_overrides, settings
from vhil.devices.cpu.verl_adaptations import TRAINING_OVERRIDES

pytestmark = pytest.mark.skipif(not find_spec("verl"), reason="needs verl's config files")


def compose(plan, *, ranks=1, can_sleep=False):
    """Hydra refuses any key that the installed verl lacks."""
    import hydra

    chosen = settings(plan, Files(Path("/run")), dtype="float32", ranks=ranks, can_sleep=can_sleep)
    folder = Path(find_spec("verl").origin).parent / "trainer" / "config"
    with hydra.initialize_config_dir(str(folder), version_base=None):
        return hydra.compose("ppo_trainer", [*as_overrides(chosen), *TRAINING_OVERRIDES])


@pytest.mark.parametrize("path", ["/a b/c,d=e", "/模型/[1]", "/it's", '/"x"', "/a\\'b\\"])
def test_an_awkward_model_path_arrives_whole(path):
    assert compose(Plan(Path(path))).actor_rollout_ref.model.path == path


def test_engine_arguments_keep_their_types():
    engine = {"block_size": 32, "additional_config": {"mode": "1", "sizes": [1, 2], "on": True}}
    assert compose(Plan(Path("m"), engine)).actor_rollout_ref.rollout.engine_kwargs.vllm == engine


@pytest.mark.parametrize("can_sleep", [False, True])
def test_sleep_is_called_even_where_it_frees_nothing(can_sleep):
    rollout = compose(Plan(Path("m"), sleep=True), can_sleep=can_sleep).actor_rollout_ref.rollout
    assert rollout.free_cache_engine
    assert rollout.enable_sleep_mode == can_sleep


def test_the_tool_files_exist():
    rollout = compose(Plan(Path("m"), tool=True)).actor_rollout_ref.rollout
    assert Path(rollout.multi_turn.function_tool_path).is_file()
    assert find_spec(AGENT_LOOP["_target_"].rpartition(".")[0])


def test_ray_is_private_and_has_a_device_for_each_rank():
    ray = compose(Plan(Path("m")), ranks=2).ray_kwargs.ray_init
    assert (ray.address, ray._node_ip_address, ray.include_dashboard) == (
        "local",
        "127.0.0.1",
        False,
    )
    assert ray.num_gpus == 2
