"""Where tests go, and what becomes of them when devices, tasks and nodes fail."""

import pytest

from fleet.scripted import Case, Machine, ScriptedCluster
from vhil.fleet import dispatch, survey
from vhil.fleet.messages import Lost


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    monkeypatch.setattr(dispatch, "_LIVENESS_CHECK_SECONDS", 0)
    monkeypatch.setattr(survey, "make_probe", lambda: dict)
    return lambda *args, **options: ScriptedCluster(tmp_path, *args, **options)


def plain(number, **fields):
    return [Case(f"t{n}", **fields) for n in range(number)]


def kill_node(task):
    task.machine.alive = False
    return Lost("the node died")


def test_every_device_is_used_and_each_task_takes_many_tests(fleet):
    cluster = fleet([Machine("a"), Machine("b")], plain(40))

    assert cluster.run().exit_code == 0
    assert len({result.evidence["task"] for result in cluster.results.values()}) == 4


def test_a_group_goes_to_one_task(fleet):
    cluster = fleet([Machine("a")], plain(6, group="engine"))

    cluster.run()

    assert len({result.evidence["task"] for result in cluster.results.values()}) == 1


def test_n_limits_the_tasks_at_work(fleet):
    cluster = fleet([Machine("a", 8)], plain(20))

    assert (cluster.run(most_tasks=3).exit_code, cluster.peak) == (0, 3)


def test_no_more_tasks_work_on_a_node_than_it_has_devices_to_lease(fleet):
    cases = [*plain(9), Case("pair", (2, 2)), Case("pair2", (2, 2))]
    cluster = fleet([Machine("a", 2, offered=64)], cases, resource="CPU")

    assert (cluster.run().exit_code, cluster.peak) == (0, 2)


def test_devices_that_work_alone_take_only_the_tests_of_one_device(fleet):
    cases = [*plain(20), Case("wide", (2, 8)), Case("huge", (4, 4))]
    cluster = fleet([Machine("a", 7, alone=True), Machine("b", 2)], cases)

    assert cluster.run().exit_code == 0
    assert (cluster.results["wide"].node, cluster.outcomes["huge"]) == ("b", "skipped")
    assert "a" in {result.node for result in cluster.results.values()}


def test_a_test_goes_to_a_node_that_would_not_skip_it(fleet):
    machines = [Machine("a", 1), Machine("b", 1, capabilities=("graphs",)), Machine("c", 4)]
    cases = [Case("graphs", needs="graphs"), Case("wide", (2, 8)), Case("mla", needs="mla")]
    cluster = fleet(machines, [*plain(5), *cases, Case("huge", (8, 8))])

    assert cluster.run().exit_code == 0
    graphs, wide = cluster.results["graphs"], cluster.results["wide"]
    assert (graphs.outcome, graphs.node) == ("passed", "b")
    assert (wide.node, wide.evidence["devices"]) == ("c", 4)
    assert (cluster.outcomes["mla"], cluster.outcomes["huge"]) == ("skipped", "skipped")


@pytest.mark.parametrize(
    ("machines", "others"),
    [
        ([Machine("a", 4, offered=2)], 1),
        ([Machine("a", 4, bad=(0,))], 1),
        ([Machine("a", 2), Machine("b", 4, problem="no driver")], 1),
        ([Machine("a", 2)], 0),
    ],
    ids=["not-offered", "unhealthy", "node-broken", "nothing-else-selected"],
)
def test_a_request_that_no_node_can_meet_stops_the_target_at_once(fleet, machines, others):
    cluster = fleet(machines, [*plain(others), Case("four", (4, 4))])

    verdict = cluster.run()

    assert verdict.exit_code == 75
    assert "no node that can run four offers 4 healthy GPU" in verdict.reasons[0]
    assert set(cluster.outcomes.values()) == {"not-run"}


def test_a_broken_node_is_left_out_and_named(fleet):
    verdict = fleet([Machine("a", problem="no driver"), Machine("b")], plain(3)).run()

    assert (verdict.exit_code, verdict.notes) == (0, ["t: left out a: no driver"])


def test_with_only_broken_nodes_the_machine_is_at_fault(fleet):
    verdict = fleet([Machine(name, problem="no driver") for name in "ab"], plain(1)).run()

    assert verdict.exit_code == 75
    assert "a, b: no driver" in verdict.reasons[0]


def test_nodes_with_different_stacks_are_refused(fleet):
    cluster = fleet([Machine("a"), Machine("b", torch="2.1")], plain(2))

    verdict = cluster.run()

    assert (verdict.exit_code, set(cluster.outcomes.values())) == (2, {"not-run"})
    assert "torch is 2.0 on a and 2.1 on b" in verdict.reasons[0]


def test_a_stack_that_changes_during_the_run_fails_the_gate(fleet):
    def upgrade(task):
        task.machine.torch = "2.1"
        return "passed"

    cluster = fleet([Machine("a")], [Case("pair", (2, 2), does=upgrade), *plain(1)])

    verdict = cluster.run()

    assert set(cluster.outcomes.values()) == {"passed"}
    assert verdict.reasons == ["t: its nodes tested different stacks: torch 2.0 and 2.1"]


def test_a_bad_device_that_ray_gives_is_kept_from_tests(fleet):
    def only_healthy(task):
        return "failed" if task.ids == [0] else "passed"

    cluster = fleet([Machine("a", bad=(0,))], plain(4, does=only_healthy))

    assert cluster.run().exit_code == 0
    assert cluster.machines[0].taken == set()


def test_after_a_fault_the_rest_run_on_other_devices(fleet):
    def faulty(task):
        return "infra" if task.ids == [0] else "passed"

    cluster = fleet([Machine("a")], plain(3, group="engine", does=faulty))

    assert cluster.run().exit_code == 0
    attempts = [[a.outcome for a in r.earlier_attempts] for r in cluster.results.values()]
    assert attempts == [["infra"], [], []]


def test_when_every_device_has_met_a_fault_the_run_gives_up(fleet):
    cluster = fleet([Machine("a", 1)], plain(2, does=lambda task: "infra"))

    assert cluster.run().exit_code == 75
    assert cluster.outcomes == {"t0": "infra", "t1": "not-run"}


def test_a_failure_is_not_wiped_out_with_its_node(fleet):
    cases = [
        Case("wrong", group="g", does=lambda t: "failed" if t.machine.name == "a" else "passed"),
        Case("cut", group="g", does=lambda t: kill_node(t) if t.machine.name == "a" else "passed"),
    ]
    cluster = fleet([Machine("a"), Machine("b")], cases)

    assert cluster.run().exit_code == 1
    assert cluster.outcomes == {"wrong": "failed", "cut": "passed"}


def test_a_test_that_kills_its_node_is_not_given_them_all(fleet):
    machines = [Machine(name, 1) for name in "abcde"]
    cluster = fleet(machines, [Case("deadly", group="g", does=kill_node), Case("next", group="g")])

    assert cluster.run().exit_code == 75
    assert cluster.outcomes == {"deadly": "infra", "next": "passed"}
    assert sum(machine.alive for machine in machines) == 2


def test_losing_the_only_node_that_fits_is_not_green(fleet):
    cases = [Case("four", (4, 4), group="g", does=kill_node), Case("more", (4, 4), group="g")]
    cluster = fleet([Machine("a", 2), Machine("b", 4)], [*cases, *plain(1)])

    assert cluster.run().exit_code == 75
    assert cluster.outcomes == {"four": "infra", "more": "not-run", "t0": "passed"}


@pytest.mark.parametrize("status", [-9, 0, 1])
def test_the_death_of_pytest_costs_one_test(fleet, status):
    cases = [Case("fatal", group="g", does=lambda task: status), Case("next", group="g")]
    cluster = fleet([Machine("a", 1)], cases)

    assert cluster.run().exit_code == 1
    assert cluster.outcomes == {"fatal": "failed", "next": "passed"}


def test_a_pytest_that_stops_for_x_stops_the_target(fleet):
    def fail_and_stop(task):
        task.status = 1
        return "failed"

    cluster = fleet([Machine("a", 1)], [Case("wrong", does=fail_and_stop), *plain(2)])

    assert cluster.run().exit_code == 1
    assert cluster.outcomes == {"wrong": "failed", "t0": "not-run", "t1": "not-run"}


def test_a_node_on_which_tasks_do_not_start_is_left_out(fleet):
    cluster = fleet([Machine("a", starts_tasks=False), Machine("b")], plain(1))

    assert (cluster.run().exit_code, cluster.results["t0"].node) == (0, "b")


def test_the_wait_for_a_busy_cluster_has_a_limit(fleet):
    verdict = fleet([Machine("a", taken={0, 1})], plain(1)).run(lease_seconds=0.01)

    assert verdict.exit_code == 75
    assert "Ray had no GPU free" in verdict.reasons[0]
