"""Times `vhil gate` on 20,000 results, and on a history of 90 nights."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from datetime import date, timedelta
from pathlib import Path
from statistics import median

from building import result, shard, write_run


def write_runs(top, failing_every):
    for target in ("cpu", "cpu-bf16"):
        results = [
            result(
                f"test[{n}]",
                "passed" if n % failing_every else "failed",
                f"suite{n % 8}",
                line=f"position {n} is wrong",
                rerun=f"vhil run 'test[{n}]' --target {target}",
                evidence={"transport": "ipc", "buckets": n},
                measurements={"error": {"value": n * 1e-9, "limit": 1e-3}},
            )
            for n in range(10_000)
        ]
        for index in range(4):
            write_run(
                top / str(index), results[index::4], target, shard=shard(index + 1, 4, results)
            )


for failing_every in (100, 1):
    with tempfile.TemporaryDirectory() as scratch:
        write_runs(Path(scratch, "runs"), failing_every)
        seconds = []
        for _ in range(3):
            start = time.perf_counter()
            command = [sys.executable, "-m", "vhil", "gate", "runs"]
            done = subprocess.run(command, cwd=scratch, stdout=subprocess.DEVNULL)
            seconds.append(time.perf_counter() - start)
            assert done.returncode == 1
        megabytes = Path(scratch, "reports/gate/index.html").stat().st_size / 1e6
        print(f"1 in {failing_every} failing: {median(seconds):.1f} s, page {megabytes:.1f} MB")


def write_history(top):
    draw = random.Random(0)
    levels = {"start": ("time", "s", 3), "sync": ("time", "s", 0.2), "error": ("error", "", 1e-5)}
    levels |= dict.fromkeys(["host", "host_peak", "device", "device_peak"], ("memory", "MB", 900))
    for night in range(90):
        results = [
            result(
                f"test[{n}]",
                "failed" if n % 200 == 1 and draw.random() < 0.2 else "passed",
                f"suite{n % 8}",
                rerun=f"vhil run 'test[{n}]' --target cpu",
                evidence={"engine": "new", "transport": "ipc", "positions": 128},
                models=["moe, seed 0: tiny (qwen3_moe, 2 layers)"],
                measurements={
                    name: {
                        "value": level
                        * draw.lognormvariate(0, 0.01 if kind == "memory" else 0.06)
                        * (2 if n % 100 == 0 and night > 60 else 1),
                        "kind": kind,
                        "unit": unit,
                    }
                    for name, (kind, unit, level) in levels.items()
                },
            )
            for n in range(2000)
        ]
        write_run(top / str(night), results, started=str(date(2026, 1, 1) + timedelta(night)))


with tempfile.TemporaryDirectory() as scratch:
    write_history(Path(scratch, "nights"))
    command = [sys.executable, "-m", "vhil", "gate", "nights/89", "--baseline", "nights"]
    start = time.perf_counter()
    gate = subprocess.Popen(command, cwd=scratch, stdout=subprocess.DEVNULL)
    megabytes = os.wait4(gate.pid, 0)[2].ru_maxrss / 1024
    seconds = time.perf_counter() - start
    changes = json.loads(Path(scratch, "reports/gate/verdict.json").read_text())["changes"]
    print(f"90 nights of 2,000 tests: {seconds:.1f} s, {megabytes:.0f} MB, {len(changes)} changes")
