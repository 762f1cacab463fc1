from collections import deque

from suites.rollout.leaks import holders_of


def of_vllm(name, /, **attributes):
    instance = type(name, (), {"__module__": "vllm.v1.core"})()
    vars(instance).update(attributes)
    return instance


def test_an_ended_request_is_found_in_any_container_and_its_holder_named():
    manager = of_vllm("Manager", cached={"r0-a": 2, "r9-z": 1})
    request = of_vllm("Request", request_id="r1-b")
    scheduler = of_vllm("Scheduler", managers=(manager,), queue=deque([{request}]), name="r")
    manager.owner = scheduler

    assert holders_of({"r0-a", "r1-b"}, scheduler) == {
        "ids in Manager.cached": 1,
        "ids in Request.request_id": 1,
    }


def test_what_the_suite_itself_keeps_is_no_leak():
    class Probe:
        def __init__(self):
            self.seen = ["r0-a"]

    assert holders_of({"r0-a"}, of_vllm("Scheduler", probe=Probe())) == {}
