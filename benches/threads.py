"""Time ONNX test folders on one thread and on several, and print a Markdown table.

It first checks that outputs are the same, bit for bit, on 1, 2, 3 and 8 threads, and from 8 threads
that call one model at once.
"""

import argparse
import statistics
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from peers import Call, Case, prepare_tensorlift


def bits(call: Call) -> list[bytes]:
    return [output.tobytes() for output in call()]


def median_microseconds(call: Call, seconds: float) -> float:
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or len(samples) < 3:
        samples.append(timeit.timeit(call, number=1))
    return statistics.median(samples) * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="as written by workloads.py")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.3, help="for each count in each round")
    options = parser.parse_args()
    print(f"| workload | 1 thread, us | {options.threads} threads, us | gain |")
    print("| --- |" + " ---: |" * 3)
    for folder in options.folders:
        counts = {1, 2, 3, 8, options.threads}
        calls = {count: prepare_tensorlift(Case(folder, count, dynamic=False)) for count in counts}
        with ThreadPoolExecutor(8) as callers:
            results = [*map(bits, calls.values()), *callers.map(bits, [calls[2]] * 8)]
        if any(result != results[0] for result in results):
            raise SystemExit(f"{folder.name}: the outputs depend on the threads")

        rounds = [
            [median_microseconds(calls[count], options.seconds) for count in (1, options.threads)]
            for _ in range(options.rounds)
        ]
        alone, together = map(min, zip(*rounds, strict=True))
        print(
            f"| {folder.name} | {alone:,.1f} | {together:,.1f} | {alone / together:.2f}x |",
            flush=True,
        )


if __name__ == "__main__":
    main()
