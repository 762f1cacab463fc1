"""The fixtures. Whatever they start is ended with the test."""

import pkgutil
from collections.abc import Callable
from typing import Any

import pytest

from vhil.checks.record import Record
from vhil.plugin.state import RUN
from vhil.profiles.choose import Target
from vhil.supervisor import Supervisor
from vhil.supervisor.engine import Engine, specify
from vhil.supervisor.models import Model, Models
from vhil.supervisor.reference import ModelReference
from vhil.supervisor.server import Server
from vhil.supervisor.trainer import Trainer
from vhil.supervisor.workloads import Workload, locate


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
    return Models(_supervisor(request), seed)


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
        return Engine(supervisor, specify(supervisor, model, options), request.path.parent)

    return start


@pytest.fixture
def start_server(request: pytest.FixtureRequest) -> Callable[..., Server]:
    """`start_server(model, stock=True, ...)`: `vllm serve`, with `start_engine`'s options."""
    supervisor = _supervisor(request)

    def start(model: Model, **options: Any) -> Server:
        __tracebackhide__ = True
        return Server(
            supervisor, specify(supervisor, model, {"stock": True, **options}), request.path.parent
        )

    return start


@pytest.fixture
def trainer(request: pytest.FixtureRequest) -> Callable[[Model], Trainer]:
    """`trainer(model).sync_to(engine)` sends the model's weights through verl."""
    return lambda model: Trainer(_supervisor(request), model)


@pytest.fixture
def on_device(request: pytest.FixtureRequest) -> Callable[..., Any]:
    """`on_device(workload, *args)` calls a function in a child that has this test's devices."""
    supervisor = _supervisor(request)

    def call(
        workload: Workload,
        *args: Any,
        stock: bool = False,
        timeout: float | None = None,
        **kwargs: Any,
    ) -> Any:
        __tracebackhide__ = True
        function = locate(workload, request.path.parent)
        if not stock:
            return supervisor.run(function, *args, timeout=timeout, **kwargs)
        child = supervisor.start_confirmed("workload", stock=True)
        result = child.call(
            function, *args, timeout=timeout or supervisor.limits.call_seconds, **kwargs
        )
        child.close()
        return result

    return call


@pytest.fixture
def on_devices(request: pytest.FixtureRequest) -> Callable[..., list[Any]]:
    """`on_devices((workload, *args), ...)` makes the calls at once, each in a new child."""
    supervisor = _supervisor(request)

    def call(
        *calls: tuple[Any, ...], expandable_segments: bool = False, stock: bool = False
    ) -> list[Any]:
        __tracebackhide__ = True
        located = [(locate(workload, request.path.parent), *args) for workload, *args in calls]
        if not expandable_segments:
            return supervisor.run_together(located, stock=stock)
        # The allocator reads its settings once, so these children are new interpreters.
        worker = pkgutil.resolve_name(supervisor.target.plugin.worker)
        variables = worker.expandable_segments_environment
        return supervisor.run_together(located, environment=variables, stock=True)

    return call
