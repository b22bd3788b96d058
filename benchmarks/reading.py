"""From the stop to a table and to files, for a million events of the op-bound step, beside torch.profiler.

Each measurement has a fresh process, so that its peak memory is its own. `--no-peer` leaves torch.profiler
out, which needs minutes and 5 GB. Linux only.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import Work, op_bound_step, show, spread, torch_profiler

import torch_ext

MILLION = 1_000_000


def memory(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def measure(who: str, wanted: int, folder: str) -> dict[str, float]:
    ours, step = who == "ours", op_bound_step()
    step()
    with torch_ext.profile() as sample:
        step()
    sample.table()
    each = sum(sample.totals()["calls"].to_pylist())  # what both profilers record: we add modules and steps
    steps = round(wanted / each)
    Path("/proc/self/clear_refs").write_text("5")
    before = memory("VmRSS")
    prof = torch_ext.profile() if ours else torch_profiler()
    prof.start()
    for _ in range(steps):
        step()
    used = os.times()
    result = {"stop": seconds(prof.stop)}
    if not ours:  # its export is slower once its table has been built
        result["chrome"] = seconds(lambda: prof.export_chrome_trace(f"{folder}/trace.json"))
    result["table"] = result["stop"] + seconds(prof.table if ours else lambda: prof.key_averages().table())
    result["kernel"] = (os.times().system - used.system) / result["table"]
    result["peak"] = (memory("VmHWM") - before) / (steps * each)
    if ours and wanted == MILLION:
        result["chrome"] = seconds(lambda: prof.export_chrome_trace(f"{folder}/trace.json"))
        result["xspace"] = seconds(lambda: prof.export_xspace(folder))
        prof.save(f"{folder}/saved")
        result["saved"] = os.path.getsize(f"{folder}/saved") / (steps * each)
    return result


def in_fresh_processes(who: str, events: int, count: int) -> dict[str, np.ndarray]:
    command = [sys.executable, __file__, who, str(events)]
    results = [json.loads(subprocess.check_output(command).splitlines()[-1]) for _ in range(count)]
    return {key: np.array([result[key] for result in results]) for key in results[0]}


def main() -> None:
    print("A million events. Brackets hold the range over nine processes.")
    ours = in_fresh_processes("ours", MILLION, 9)
    show("  stop to table", spread(ours["table"]), unit="s")
    show("  the kernel's share of that, in page faults", spread(100 * ours["kernel"]), unit="%")
    show("  peak memory an event", spread(ours["peak"]), 150, unit="bytes")
    show("  saved size an event", spread(ours["saved"]), 16, unit="bytes")
    show("  Chrome export", spread(ours["chrome"]), unit="s")
    show("  XSpace export, against our Chrome export", spread(ours["xspace"] / ours["chrome"]), 1)
    if "--no-peer" not in sys.argv:
        theirs = {key: values[0] for key, values in in_fresh_processes("theirs", MILLION, 1).items()}
        show(
            f"  torch.profiler's stop to table ({theirs['table']:.0f} s)",
            spread(theirs["table"] / ours["table"]),
            at_least=300,
            unit="x",
        )
        show(
            f"  torch.profiler's Chrome export ({theirs['chrome']:.1f} s)",
            spread(theirs["chrome"] / ours["chrome"]),
            at_least=4,
            unit="x",
        )
        show("  torch.profiler's peak memory an event", theirs["peak"], unit="bytes")
    large = in_fresh_processes("ours", 10 * MILLION, 3)
    print("Ten million events, against one million. Three processes.")
    show("  stop to table", spread(large["table"] / np.median(ours["table"])), 11)
    show("  the kernel's share of that, in page faults", spread(100 * large["kernel"]), unit="%")
    show("  peak memory an event", spread(large["peak"] / np.median(ours["peak"])), 1)


if __name__ == "__main__":
    if len(sys.argv) == 3:
        with tempfile.TemporaryDirectory() as scratch:
            print(json.dumps(measure(sys.argv[1], int(sys.argv[2]), scratch)))
    else:
        main()
