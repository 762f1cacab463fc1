"""Times `vhil gate` on 20,000 results. Run it as `python tests/results/benchmark.py`."""

import subprocess
import sys
import tempfile
import time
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
