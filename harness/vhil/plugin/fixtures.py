"""The fixtures. Whatever they start is ended with the test."""

from collections.abc import Callable
from typing import Any

import pytest

from vhil.checks.record import Record
from vhil.plugin.state import RUN
from vhil.profiles.choose import Target
from vhil.supervisor import Supervisor
from vhil.supervisor.causes import cause_of, read_logs
from vhil.supervisor.engine import Engine, specify
from vhil.supervisor.models import Model, Models
from vhil.supervisor.reference import ModelReference
from vhil.supervisor.server import Server
from vhil.supervisor.trainer import Trainer, VerlTrainer
from vhil.supervisor.workloads import OnDevice, OnDevices


def _supervisor(request: pytest.FixtureRequest) -> Supervisor:
    return request.config.stash[RUN].supervisor


@pytest.fixture
def target(request: pytest.FixtureRequest) -> Target:
    """The target: its `name`, `dtype`, `capabilities` and `profile`."""
    return request.config.stash[RUN].target


@pytest.fixture
def device_count(request: pytest.FixtureRequest) -> int:
    """How many devices this test has."""
    return _supervisor(request).trial.device_count


@pytest.fixture
def seed(request: pytest.FixtureRequest) -> int:
    """The run's `--seed`, for tests that draw their own inputs."""
    return request.config.stash[RUN].settings.seed


@pytest.fixture
def record(request: pytest.FixtureRequest) -> Record:
    """Keeps `evidence(...)` and `measure(...)` with the test's result."""
    return _supervisor(request).trial.record


@pytest.fixture
def models(request: pytest.FixtureRequest, seed: int) -> Models:
    """Models by role: `models.dense()`, `models.moe(seed=1)`, `models.get("tied")`."""
    return Models(_supervisor(request), seed, request.path.parent)


@pytest.fixture
def reference(request: pytest.FixtureRequest) -> Callable[[Model], ModelReference]:
    """`reference(model)`, for `assert_matches`."""
    return lambda model: ModelReference(_supervisor(request), model)


@pytest.fixture
def start_engine(request: pytest.FixtureRequest) -> Callable[..., Engine]:
    """`start_engine(model, tensor_parallel=1, data_parallel=1, mode="eager", stock=False, ...)`."""
    supervisor = _supervisor(request)

    def start(model: Model, **options: Any) -> Engine:
        __tracebackhide__ = True
        options = {"verl": "trainer" in request.fixturenames, **options}
        return Engine(
            supervisor,
            specify(supervisor, model, options, request.path.parent),
            request.path.parent,
        )

    return start


@pytest.fixture
def start_server(request: pytest.FixtureRequest) -> Callable[..., Server]:
    """`start_server(model, stock=True, ...)`: `vllm serve`, with `start_engine`'s options."""
    supervisor = _supervisor(request)

    def start(model: Model, **options: Any) -> Server:
        __tracebackhide__ = True
        return Server(
            supervisor,
            specify(supervisor, model, {"stock": True, **options}, request.path.parent),
            request.path.parent,
        )

    return start


@pytest.fixture
def trainer(request: pytest.FixtureRequest) -> Callable[..., Trainer]:
    """`trainer(model).sync_to(engine)` sends weights. With `verl_config`, it is verl's own."""
    supervisor = _supervisor(request)

    def start(model: Model, verl_config: dict[str, Any] | None = None) -> Trainer:
        __tracebackhide__ = True
        if verl_config is None:
            return Trainer(supervisor, model)
        return VerlTrainer(supervisor, model, verl_config)

    return start


@pytest.fixture
def on_device(request: pytest.FixtureRequest) -> OnDevice:
    """`on_device(workload, *args)` calls a function in a child that has this test's devices."""
    return OnDevice(_supervisor(request), request.path.parent)


@pytest.fixture
def on_devices(request: pytest.FixtureRequest) -> OnDevices:
    """`on_devices((workload, *args), ...)` makes the calls at once, each in a new child."""
    return OnDevices(_supervisor(request), request.path.parent)


@pytest.fixture
def has_known_issue(request: pytest.FixtureRequest) -> Callable[[str], bool]:
    """Whether the profile lists a known issue for this test id, in the installed releases."""
    run = request.config.stash[RUN]
    issues = [issue for issue in run.target.profile.known if issue.affects(run.info.packages)]
    return lambda nodeid: any(issue.lists(nodeid) for issue in issues)


@pytest.fixture
def first_cause(request: pytest.FixtureRequest) -> Callable[[BaseException], str]:
    """The line that reports would give for this error, which for a dead engine is from its log."""
    return lambda error: cause_of(error, read_logs(error, _supervisor(request).trial)).line
