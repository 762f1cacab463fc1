import socket
import tempfile
from types import SimpleNamespace

import pytest

from suites.rl_loop import isolation
from vhil.child import loopback
from vhil.core.errors import CannotAttach
from vhil.process.startup import HOOKS_VARIABLE


@pytest.fixture
def patches(monkeypatch):
    found = {}
    monkeypatch.setenv(HOOKS_VARIABLE, "")
    for module in (isolation, loopback):
        monkeypatch.setattr(
            module, "after_import", lambda name: lambda patch: found.update({name: patch})
        )
    isolation.confine()
    return found


def test_a_ray_whose_api_server_cannot_be_stopped_is_refused(patches):
    with pytest.raises(CannotAttach, match="start_api_server"):
        patches["ray._private.node"](SimpleNamespace(Node=object))


def test_only_the_serving_store_gets_a_loopback_listener(patches):
    rendezvous = SimpleNamespace(TCPStore=dict)
    patches["torch.distributed.rendezvous"](rendezvous)

    client = rendezvous.TCPStore(host_name="127.0.0.1", port=0, is_master=False)
    server = rendezvous.TCPStore(host_name="127.0.0.1", port=0, is_master=True)

    assert "master_listen_fd" not in client
    with socket.socket(fileno=server["master_listen_fd"]) as listener:
        assert listener.getsockname()[0] == "127.0.0.1"


def test_both_ends_of_a_sync_meet_in_the_runs_folder(patches, monkeypatch, tmp_path):
    class End:
        def __init__(self, zmq_handle):
            self.zmq_handle = zmq_handle

    sender, receiver = (type(name, (End,), {}) for name in ("Sender", "Receiver"))
    transfer = SimpleNamespace(BucketedWeightSender=sender, BucketedWeightReceiver=receiver)
    patches["verl.workers.rollout.vllm_rollout.bucketed_weight_transfer"](transfer)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    handle = "ipc:///tmp/job-1-rank-0.sock"
    assert sender(zmq_handle=handle).zmq_handle == f"ipc://{tmp_path}/job-1-rank-0.sock"
    assert receiver(handle).zmq_handle == f"ipc://{tmp_path}/job-1-rank-0.sock"
