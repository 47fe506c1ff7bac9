"""Time the way from a file to its first result, beside ONNX Runtime, and print a Markdown table.

Each measurement is a new process on one thread, with the library imported and the file in the page
cache. Memory is how far the peak resident size rises from there.
"""

import argparse
import importlib
import multiprocessing
import re
import statistics
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from peers import Case, prepare_onnxruntime, tolerance, worst_error

import tensorlift


def peak_megabytes() -> float:
    [kilobytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) / 1024


def measure(case: Case, library: Path | None) -> tuple[float, float]:
    """Milliseconds and megabytes, for the shared object or, without one, for ONNX Runtime."""
    importlib.import_module("onnxruntime")
    # This makes the present size the peak.
    Path("/proc/self/clear_refs").write_text("5")
    resident, began = peak_megabytes(), time.perf_counter()
    if library:
        model = tensorlift.load(library, threads=1)
        outputs: Sequence[Any] = model.run(None, case.inputs)
    else:
        call = prepare_onnxruntime(case)
        outputs = call()
    figures = (time.perf_counter() - began) * 1e3, peak_megabytes() - resident
    if not worst_error(outputs, case.path.parent) < tolerance(case.path.parent):
        raise ValueError("wrong outputs")
    return figures


def medians(case: Case, library: Path | None, rounds: int) -> list[float]:
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        samples = [pool.submit(measure, case, library).result() for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="as written by workloads.py")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print(
        "| workload | tensorlift, ms | onnxruntime, ms | gain | tensorlift, MB | onnxruntime, MB |"
    )
    print("| --- |" + " ---: |" * 5)
    for folder in options.folders:
        case = Case(folder, threads=1, dynamic=False)
        with tempfile.TemporaryDirectory() as temporary:
            library = Path(temporary, "model.so")
            tensorlift.compile(case.path, shapes=case.shapes).save(library)
            ours, our_memory = medians(case, library, options.rounds)
        theirs, their_memory = medians(case, None, options.rounds)
        times = f"{ours:.2f} | {theirs:.2f} | {theirs / ours:.1f}x"
        print(f"| {folder.name} | {times} | {our_memory:.1f} | {their_memory:.1f} |", flush=True)


if __name__ == "__main__":
    main()
