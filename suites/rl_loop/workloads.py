"""Runs `python -m verl.trainer.main_ppo`, and reads what it wrote."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from vhil import child_context
from vhil.workload import hand_down, note_runner, noted_runner

from . import checkpoints, events, isolation, task
from .records import Plan, Rollout, Run, Step
from .settings import AGENT_LOOP, Files, as_overrides, settings

_HOOKS = (isolation.confine, events.watch_engine, note_runner)


def train(plan: Plan) -> Run:
    """Trains on all the leased devices, with the working directory as the run's folder."""
    files, context = Files(Path.cwd()), child_context()
    files.agent_loops.write_text(json.dumps([AGENT_LOOP]))
    task.write_prompts(files.prompts, plan.steps * plan.prompts_per_step)
    chosen = settings(
        plan,
        files,
        dtype=context.dtype,
        ranks=len(context.devices),
        can_sleep="sleep" in context.capabilities,
    )
    overrides = [*as_overrides(chosen), *context.worker.training_overrides()]
    for hook in _HOOKS:
        hand_down(hook)
    environment = {
        **os.environ,
        **isolation.environment(files.folder),
        events.EVENTS_VARIABLE: str(files.events),
        "VERL_FILE_LOGGER_PATH": str(files.metrics),
        "HYDRA_FULL_ERROR": "1",
        "RAY_DEDUP_LOGS": "0",
        # verl's workers each need variables of their own, so none of Ray's idle ones would serve.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        # An exiting Ray worker kills its children and doesn't reap them, which the supervisor
        # would take for a crash. The supervisor ends them itself.
        "RAY_kill_child_processes_on_worker_exit": "0",
        "RAY_process_group_cleanup_enabled": "0",
    }
    subprocess.run(
        [sys.executable, "-m", "verl.trainer.main_ppo", *overrides], env=environment, check=True
    )
    steps = [_read_step(plan, files, line["step"], line["data"]) for line in _lines(files.metrics)]
    return Run(plan, steps, _lines(files.events), noted_runner())


def _read_step(plan: Plan, files: Files, number: int, metrics: dict[str, Any]) -> Step:
    rollouts = [
        Rollout(line["input"], line["output"], line["score"])
        for line in _lines(files.rollouts / f"{number}.jsonl")
    ]
    update = checkpoints.compare(
        files.checkpoint(number - 1) if number > 1 else plan.model,
        files.checkpoint(number),
        [rollout.prompt for rollout in rollouts],
        plan.response_tokens,
    )
    return Step(number, metrics, rollouts, update)


def _lines(path: Path) -> list[dict[str, Any]]:
    if not path.exists():
        return []
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]
