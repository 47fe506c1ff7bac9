"""Time the same problems from C, Rust, Python and the command line, and print a Markdown table.

The problems are small and large ones of sweep.py. Each path runs one shared object on one thread,
in turns with ONNX Runtime. It needs `cc`, and what this builds:

    cargo build --release -p tensorlift -p tensorlift-runtime --bin tensorlift --example timing
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from emulate import HOST, compile_library, decode, encode
from peers import Case, median_us, prepare_onnxruntime, prepare_shared_object, stored
from sweep import SCALES, check_outputs, parse_options, write_folder

# A product, a convolution, a reduction, a copy, a map, a kernel with two outputs, and a branch.
USUAL = "^(matmul_weights|conv_3x3|softmax_axis2|concat|add_f32|top_5|trees_shallow)$"
WHOLE_PROCESS = "`tensorlift run`, whole process"


def prepare_paths(folder: Path, options: argparse.Namespace) -> dict[str, Callable[[], float]]:
    """For each path, a function that gives the microseconds of one call."""
    command, library, host = options.built / "tensorlift", folder / "model.so", folder / "host"
    compile_library(command, folder, library, options.dynamic)
    header = library.with_suffix(".h")
    subprocess.run(["cc", "-O2", "-include", header, HOST, "-o", host], check=True)
    arguments = [str(library), "--threads=1"]
    for name, array in stored(folder, "input").items():
        np.save(folder / f"{name}.npy", array)
        arguments += [f"--input={name}={folder / name}.npy"]

    def hosted(program: Path) -> float:
        line = [str(program), str(library), str(options.seconds)]
        reply = subprocess.run(line, input=encode(folder), capture_output=True, check=True)
        check_outputs(decode(reply.stdout, folder), folder)
        return float(reply.stderr.split()[0])

    def benched() -> float:
        line = [command, "bench", *arguments, "--json", f"--seconds={options.seconds}"]
        return float(json.loads(subprocess.check_output(line))["compiled"]["median_us"])

    def run() -> float:
        began = time.perf_counter()
        subprocess.run([command, "run", *arguments, "-o", folder / "outputs.npz"], check=True)
        elapsed = time.perf_counter() - began
        check_outputs([*np.load(folder / "outputs.npz").values()], folder)
        return 1e6 * elapsed

    case = Case(folder, 1, options.dynamic)
    own, peer = prepare_shared_object(case), prepare_onnxruntime(case)
    check_outputs(own(), folder)
    return {
        "onnxruntime": lambda: median_us(peer, options.seconds),
        "C": lambda: hosted(host),
        "Rust": lambda: hosted(options.built / "examples/timing"),
        "Python": lambda: median_us(own, options.seconds),
        "`tensorlift bench`": benched,
        WHOLE_PROCESS: run,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--built", type=Path, default="target/release", help="cargo's output")
    options = parse_options(parser, USUAL)
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    ratios: dict[tuple[str, str], list[float]] = {}
    for scale in SCALES:
        for family in options.families:
            with tempfile.TemporaryDirectory() as scratch:
                folder = write_folder(family, scale, options.seed, options.keep or Path(scratch))
                paths = prepare_paths(folder, options)
                rounds = [[path() for path in paths.values()] for _ in range(options.rounds)]
            best = dict(zip(paths, np.min(rounds, axis=0), strict=True))
            if not ratios:
                headings = " | ".join(f"{name}, us" for name in best)
                print("| problem |", headings, "|\n| --- |" + " ---: |" * len(best))
            print("|", folder.name, "|", " | ".join(f"{us:,.2f}" for us in best.values()), "|")
            peer = best.pop("onnxruntime")
            del best[WHOLE_PROCESS]
            for name, microseconds in best.items():
                ratios.setdefault((scale, name), []).append(peer / microseconds)

    print("\nOver ONNX Runtime from Python, as geometric means:\n")
    for (scale, name), each in ratios.items():
        print(
            f"- {name}, {scale}: {statistics.geometric_mean(each):.2f}x, at worst {min(each):.2f}x"
        )


if __name__ == "__main__":
    main()
