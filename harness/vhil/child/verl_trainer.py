"""One rank of verl's own trainer: its `ActorRolloutRefWorker`, with FSDP or FSDP2."""

import asyncio
import contextlib
import os
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import state_dict
from transformers import AutoConfig

from vhil.child.context import confirm_devices, current
from vhil.child.local_ray import local_ray
from vhil.child.loopback import LOOPBACK
from vhil.child.tiny_models import model_class
from vhil.child.trainer import adapter_for, buckets_for, connected
from vhil.child.transport import watching_sender
from vhil.child.verl_config import verl_config
from vhil.core.attach import hook, member
from vhil.core.engine_spec import Sent, Transport
from vhil.core.generation import prompts

Sample = Mapping[str, Sequence[float]]

_TOKENS = "prompts", "responses", "response_mask"
_RANDOM_SAMPLES, _RANDOM_RESPONSE = 4, 8


def become_rank(rank: int, ranks: int, folder: Path) -> None:
    """What Ray tells each of verl's workers. The ranks meet in a file, and need no port."""
    current().worker.select(rank)
    sizes = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "RAY_LOCAL_WORLD_SIZE"), str(ranks))
    os.environ.update(sizes, RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(MASTER_ADDR=LOOPBACK, MASTER_PORT="0")
    os.environ["DIST_INIT_METHOD"] = (folder / "rendezvous").as_uri()


class TrainerRank:
    def __init__(
        self, model: Path, settings: dict[str, Any], rank: int, ranks: int, folder: Path
    ) -> None:
        confirm_devices()
        become_rank(rank, ranks, folder)
        self._for_good = contextlib.ExitStack()
        self._for_good.enter_context(local_ray(folder.name, str(rank)))
        self._model, self._rank, self._steps = model, rank, 0
        self._config = verl_config(model, settings).actor_rollout_ref
        # PEFT draws the adapter.
        torch.manual_seed(0)
        worker_class = hook("verl.workers.engine_workers:ActorRolloutRefWorker")
        self._worker = worker_class(self._config, role="actor_rollout")
        self._worker.init_model()
        self._engine = member(member(self._worker, "actor"), "engine")

    def compute_log_prob(self, samples: Sequence[Sample]) -> list[dict[str, Any]]:
        batch = self._batch(samples, calculate_entropy=True, compute_loss=False)
        output = self._worker.compute_log_prob(batch)
        for_response = hook("verl.workers.utils.padding:response_from_nested")
        columns = {
            name: for_response(output[name], batch["response_mask"]).unbind()
            for name in ("log_probs", "entropy")
        }
        return [
            {name: rows[index].double().numpy() for name, rows in columns.items()}
            for index in range(len(batch))
        ]

    def step(self, samples: Sequence[Sample] | None) -> dict[str, float]:
        self._steps += 1
        samples, actor = samples or self._random_samples(), self._config.actor
        batch = self._batch(
            samples,
            calculate_entropy=actor.entropy_coeff != 0,
            global_batch_size=len(samples),
            mini_batch_size=len(samples),
        )
        metrics = self._worker.update_actor(batch)["metrics"]
        reduced = hook("verl.utils.metric:reduce_metrics")(dict(metrics))
        return {name: float(value) for name, value in reduced.items()}

    def send(
        self,
        engine_folder: Path,
        shape: tuple[int, int],
        transport: Transport | None,
        bucket_mb: int | None,
    ) -> Sent:
        worker = self._worker
        bucket_mb = bucket_mb or buckets_for(self._tensors_sent())
        rollout = member(worker, "rollout").config
        worker.rollout = adapter_for(rollout, engine_folder.name, self._rank, shape, bucket_mb)
        with connected(worker.rollout, engine_folder, transport), watching_sender() as sent:
            asyncio.run(worker.update_weights(global_steps=self._steps))
        sent.adapter = self._config.model.lora_rank > 0 and not self._config.model.lora.merge
        return sent

    def save(self, folder: Path, dtype: str) -> None:
        """By torch, transformers and PEFT, so that nothing of verl's export is in it."""
        with self._engine.eval_mode():
            options = state_dict.StateDictOptions(full_state_dict=True)
            state = state_dict.get_model_state_dict(self._engine.module, options=options)
        if self._rank:
            return
        kind = model_class(AutoConfig.from_pretrained(self._model))
        model = kind.from_pretrained(self._model, dtype=torch.float32)
        if adapters := getattr(self._engine.module, "peft_config", None):
            model = hook("peft:get_peft_model")(model, adapters["default"])
        model.load_state_dict(state)
        model = model.merge_and_unload() if adapters else model
        model.to(getattr(torch, dtype)).save_pretrained(folder)
        for file in self._model.iterdir():
            if "token" in file.name or "template" in file.name:
                (folder / file.name).symlink_to(file)

    def _tensors_sent(self) -> list[Any]:
        with torch.device("meta"):
            config = AutoConfig.from_pretrained(self._model)
            model = model_class(config).from_config(config, dtype=torch.float32)
        # Packed experts are sent one by one.
        return [each[0] if each.ndim == 3 else each for each in model.parameters()]

    def _batch(self, samples: Sequence[Sample], **settings: Any) -> Any:
        """This rank's share, as verl's trainer hands it over."""
        share = len(samples) // self._engine.get_data_parallel_size()
        mine = samples[self._engine.get_data_parallel_rank() * share :][:share]
        columns = {
            name: [torch.tensor(each[name], dtype=_dtype(name)) for each in mine]
            for name in mine[0]
        }
        pairs = zip(columns["prompts"], columns["responses"], strict=True)
        columns["input_ids"] = [*map(torch.cat, pairs)]
        columns["position_ids"] = [torch.arange(len(ids)) for ids in columns["input_ids"]]
        columns["loss_mask"] = columns["response_mask"]
        nested = {
            name: torch.nested.as_nested_tensor(rows, layout=torch.jagged)
            for name, rows in columns.items()
        }
        settings["temperature"] = self._config.rollout.temperature
        return hook("verl.utils.tensordict_utils:get_tensordict")(nested, settings)

    def _random_samples(self) -> list[Sample]:
        ranks, draw = torch.distributed.get_world_size(), random.Random(self._steps)
        samples: list[dict[str, Sequence[float]]] = [
            {
                "prompts": tokens[:-_RANDOM_RESPONSE],
                "responses": tokens[-_RANDOM_RESPONSE:],
                "response_mask": [1] * _RANDOM_RESPONSE,
                "advantages": [draw.gauss(0, 1)] * _RANDOM_RESPONSE,
            }
            for tokens in prompts(_RANDOM_SAMPLES * ranks, 12, self._steps)
        ]
        share = slice(self._rank * _RANDOM_SAMPLES, (self._rank + 1) * _RANDOM_SAMPLES)
        for sample, scored in zip(samples[share], self.compute_log_prob(samples), strict=True):
            sample["old_log_probs"] = sample["ref_log_prob"] = scored["log_probs"]
        return [*samples]


def _dtype(column: str) -> Any:
    return torch.int64 if column in _TOKENS else torch.float32
