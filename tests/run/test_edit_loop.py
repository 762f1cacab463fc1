"""`--watch`, `-s`, `breakpoint()`, and the line of progress on a terminal."""

import os
import pty
import re
import signal
import threading
import time

import pytest

from rig.checkouts import Checkout
from rig.runs import VHIL, until

WATCHING = "watching for edits"
RUN = (*VHIL, "run", "mine", "--target=standin.toml")


class Terminal:
    """Runs vhil where someone sits."""

    def __init__(self, rig, *options):
        rig.environment.pop("CI", None)
        self._ours, theirs = pty.openpty()
        self.run, self.text = rig.start(*RUN, "--report-dir={out}", *options, terminal=theirs), ""
        os.close(theirs)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        try:
            while True:
                self.text += os.read(self._ours, 1 << 16).decode(errors="replace")
        except OSError:
            os.close(self._ours)

    def type(self, line):
        os.write(self._ours, f"{line}\n".encode())

    def ended(self, code):
        assert self.run.code == code, self.text
        self._reader.join()
        return self.text


def add_workload(rig, source):
    with (rig.root / "mine" / "workloads.py").open("a") as file:
        file.write(source)


def test_watch_runs_failures_first_and_never_stale_code(rig):
    verl = Checkout(rig.root / "verl-checkout")
    verl.commit(sync="VALUE = 1\n")
    rig.environment["PYTHONPATH"] += f":{verl.path}"
    suite = """
        def test_a(on_device): on_device("pid")
        def test_b(on_device): assert on_device("value") == {}
    """
    rig.suite(suite.format(1))
    add_workload(rig, "def value():\n    from verl.sync import VALUE\n    return VALUE + 0\n")
    watch = rig.start(*RUN, "--watch")

    def result_of(run):
        until(lambda: watch.text.count(WATCHING) >= run or watch.process.poll() is not None)
        return re.findall(r"\] (\w+) .*::test_(\w)", watch.text.split(WATCHING)[run - 1])

    def edit(file, old, new):
        """Of the same size and time, which Python's own cache does not notice."""
        before = file.stat()
        file.write_text(file.read_text().replace(old, new))
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))

    assert result_of(1) == [("passed", "a"), ("passed", "b")]
    edit(verl.path / "verl" / "sync.py", "1", "2")
    assert result_of(2) == [("passed", "a"), ("failed", "b")]
    edit(rig.root / "mine" / "test_it.py", "== 1", "== 2")
    assert result_of(3) == [("passed", "b"), ("passed", "a")]
    edit(rig.root / "mine" / "workloads.py", "VALUE + 0", "VALUE + 1")
    assert ("failed", "b") in result_of(4)
    watch.process.send_signal(signal.SIGINT)
    assert "Traceback" not in watch.ended(130).text.rpartition(WATCHING)[2]
    until(lambda: not rig.processes())


def test_an_edit_stops_the_run_that_it_outdates(rig):
    rig.suite("def test_it(on_device): on_device('meet', 'began', 'never')")
    watch = rig.start(*RUN, "--watch")
    until(rig.flag("began").exists)
    (rig.root / "mine" / "test_it.py").write_text("def test_it(on_device): on_device('pid')")
    until(lambda: "[1/1] passed" in watch.text or watch.process.poll() is not None)
    watch.process.terminate()
    watch.ended(143)


def test_a_childs_output_is_shown_while_it_runs_and_without_secrets(rig):
    rig.environment["HF_TOKEN"] = secret = "hf_" + "a1B2" * 8
    rig.suite("""
        def test_it(on_device):
            on_device("say", "hello " + os.environ["HF_TOKEN"])
            on_device("wait_for", "seen")
    """)
    run = rig.run("mine", "-s")
    until(lambda: "] hello" in run.text or run.process.poll() is not None)
    rig.flag("seen").touch()
    assert secret not in run.ended(0).text


STOPPING = "def stop(answer):\n    breakpoint()\n    return answer\n"


def test_a_breakpoint_gets_the_terminal_and_outlasts_the_deadline(rig):
    rig.profile("[limits]\ncall_seconds = 2\n")
    rig.suite("def test_it(on_device): assert on_device('stop', 41) == 42")
    add_workload(rig, STOPPING)
    terminal = Terminal(rig)
    until(lambda: "(Pdb)" in terminal.text or terminal.run.process.poll() is not None)
    time.sleep(3)
    for line in ("p answer * 1000", "answer += 1", "continue"):
        terminal.type(line)
    assert "41000" in terminal.ended(0)


def test_a_breakpoint_with_nobody_there_fails_its_test(rig):
    rig.suite("def test_it(on_device): on_device('stop', 1)")
    add_workload(rig, STOPPING)
    assert rig.run().ended(1).outcomes == {"it": "failed"}


@pytest.mark.parametrize("options", [[], ["-v"]])
def test_a_terminal_gets_one_live_line_and_each_failure_as_it_happens(rig, options):
    rig.profile("""
        [[known]]
        test = "*::test_known"
        cause = "an old fault"
        link = "https://example.org/1"
        package = "torch"
        versions = ">=2"
    """)
    rig.suite("""
        def test_good(on_device): on_device("pid")
        def test_known(on_device): on_device("fail", "an old fault")
        def test_bad(on_device): on_device("fail", "a new fault")
        def test_last(on_device): on_device("wait_for", "seen")
    """)
    terminal = Terminal(rig, *options)
    live = "a new fault" if options else r"\[3/4\] about \d+:\d\d left"
    until(lambda: re.search(live, terminal.text) or terminal.run.process.poll() is not None)
    meanwhile = terminal.text
    rig.flag("seen").touch()
    text = terminal.ended(1)
    assert "a new fault" in meanwhile
    assert re.search(r"log: \S+\.log", text)
    assert ("test_good" in text, "test_known" in text) == (bool(options), bool(options))
