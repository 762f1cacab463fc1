"""The process that joins the cluster. Ray may hang it or end it, so it is not `vhil run` itself."""

import os
import signal
from multiprocessing.connection import Connection

from vhil.core.errors import ExitCode, MachineFault, VhilError
from vhil.core.secrets import remember
from vhil.core.terminal import screened
from vhil.fleet.address import Address
from vhil.fleet.cluster import Cluster
from vhil.fleet.dispatch import dispatch
from vhil.fleet.survey import survey
from vhil.process.linux import die_with_parent


def main(descriptor: int) -> int:
    """Takes an address, and gives the cluster's resources; takes the jobs, and gives None.

    In place of either answer it may give an error.
    """
    die_with_parent()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.set_inheritable(descriptor, False)
    with screened():
        return _serve(Connection(descriptor))


def _serve(channel: Connection) -> int:
    try:
        cluster = _join(channel.recv())
        try:
            resources = {name for ray_node in cluster.ray_nodes() for name in ray_node.resources}
            channel.send(resources)
            jobs, most_tasks = channel.recv()
            for job in jobs:
                remember(job.settings.model_dump(include={"profile"}))
            survey(cluster, jobs)
            dispatch(cluster, jobs, most_tasks)
        finally:
            cluster.close()  # Ray then ends every task of ours, as it does if we are killed.
    except VhilError as error:
        channel.send(error)
        return error.exit_code
    except ConnectionError as error:
        channel.send(MachineFault(f"lost the connection to the Ray cluster: {error}"))
        return ExitCode.MACHINE
    except (KeyboardInterrupt, EOFError):
        return ExitCode.INTERRUPTED
    channel.send(None)
    return ExitCode.OK


def _join(address: Address) -> Cluster:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Under `uv run`, Ray would upload the current folder, which is about to be the root.
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
    if address.on_loopback:
        # Or Ray swaps the address for this machine's public one.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    # Ray puts its driver's folder on every worker's path.
    os.chdir("/")
    return Cluster(address)
