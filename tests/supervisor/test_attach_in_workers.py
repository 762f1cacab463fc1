from vhil.core.attach import missing
from vhil.process.failures import ChildRaised
from vhil.supervisor.causes import cause_of
from vhil.triage import triage_files


def test_a_hook_missed_in_one_of_vllms_processes_is_no_verdict(tmp_path):
    refusal = missing("CPUWorker.init_device")
    log = tmp_path / "engine.log"
    log.write_text(
        "(EngineCore pid=7) Traceback (most recent call last):\n"
        '(EngineCore pid=7)   File "vhil/core/attach.py", line 35, in member\n'
        f"(EngineCore pid=7) vhil.core.errors.CannotAttach: {refusal}\n"
        "Traceback (most recent call last):\n"
        '  File "vllm/v1/engine/utils.py", line 9, in wait_for_engine_startup\n'
        "RuntimeError: Engine core initialization failed. See root cause above.\n"
    )
    error = ChildRaised("RuntimeError: Engine core initialization failed.", log)

    cause = cause_of(error, triage_files([log]))

    assert (cause.kind, cause.blame, cause.line) == ("cannot-attach", "setup", str(refusal))
