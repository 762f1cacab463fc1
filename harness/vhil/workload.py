"""The public API for code that runs in a child: workloads and faults."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vhil.child.digests import digest
    from vhil.child.local_ray import LocalActor, local_ray
    from vhil.child.loopback import confine_stores
    from vhil.child.model_runner import model_of, note_runner, noted_runner
    from vhil.child.replays import count_replays
    from vhil.child.routers import moe_entries
    from vhil.child.trainer import make_adapter
    from vhil.child.transport import watching_sender
    from vhil.child.verl_config import verl_config
    from vhil.child.verl_launch import launch_servers, server_manager
    from vhil.child.verl_trainer import become_rank
    from vhil.core.attach import around, hook, member, missing
    from vhil.faults.declaration import fault
    from vhil.faults.patching import device_workers, on_each_worker, replacing, witness, wrapped
    from vhil.process.hooks import after_import
    from vhil.process.startup import hand_down
else:

    def __getattr__(name: str) -> object:
        from vhil.core.exports import exported

        return exported(__name__, name)


__all__ = [
    "LocalActor",
    "after_import",
    "around",
    "become_rank",
    "confine_stores",
    "count_replays",
    "device_workers",
    "digest",
    "fault",
    "hand_down",
    "hook",
    "launch_servers",
    "local_ray",
    "make_adapter",
    "member",
    "missing",
    "model_of",
    "moe_entries",
    "note_runner",
    "noted_runner",
    "on_each_worker",
    "replacing",
    "server_manager",
    "verl_config",
    "watching_sender",
    "witness",
    "wrapped",
]
