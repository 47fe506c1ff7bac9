"""Compile ONNX test folders for aarch64, run them from a C host under QEMU, and check the outputs.

It needs the `tensorlift` command, aarch64-linux-gnu-gcc and qemu-aarch64.
"""

import argparse
import io
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from peers import stored, tolerance, worst_error

HOST = Path(__file__).parents[1] / "examples/c/any_model.c"


def compile_library(
    program: str | Path, folder: Path, library: Path, dynamic: bool, *flags: str
) -> None:
    command = [program, "compile", folder, "-o", library, *flags]
    if not dynamic:
        inputs = stored(folder, "input")
        command += [f"--shape={name}={'x'.join(map(str, x.shape))}" for name, x in inputs.items()]
    subprocess.run(command, check=True)


def encode(folder: Path) -> bytes:
    """A test folder's inputs, as the host reads them."""
    inputs = stored(folder, "input").values()
    return b"".join(np.array(x.shape, np.int64).tobytes() + x.tobytes() for x in inputs)


def decode(stream: bytes, folder: Path) -> list[np.ndarray]:
    """What the host wrote, which must have the shapes of the folder's outputs."""
    reply, outputs = io.BytesIO(stream), []
    for expected in stored(folder, "output").values():
        shape = np.frombuffer(reply.read(8 * expected.ndim), np.int64)
        if tuple(shape) != expected.shape:
            raise SystemExit(f"{folder.name}: an output is {shape}, not {expected.shape}")
        outputs.append(np.frombuffer(reply.read(expected.nbytes), expected.dtype))
    return outputs


def emulate(folder: Path, options: argparse.Namespace, temporary: Path) -> list[np.ndarray]:
    library, host = temporary / "model.so", temporary / "host"
    flags = ["--cpu", options.cpu, "--target", "aarch64-unknown-linux-gnu"]
    compile_library("tensorlift", folder, library, options.dynamic, *flags)
    header = library.with_suffix(".h")
    subprocess.run(["aarch64-linux-gnu-gcc", "-include", header, HOST, "-o", host], check=True)
    qemu = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", str(host), str(library)]
    return decode(subprocess.check_output(qemu, input=encode(folder)), folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="as written by workloads.py")
    parser.add_argument("--cpu", default="aarch64", help="or aarch64+dotprod")
    parser.add_argument("--dynamic", action="store_true", help="leave symbolic dims unfixed")
    options = parser.parse_args()
    print("| workload | relative error |\n| --- | ---: |")
    wrong = []
    for folder in options.folders:
        with tempfile.TemporaryDirectory() as temporary:
            error = worst_error(emulate(folder, options, Path(temporary)), folder)
        print(f"| {folder.name} | {error:.1e} |", flush=True)
        if not error < tolerance(folder):
            wrong.append(folder.name)
    if wrong:
        raise SystemExit(f"wrong outputs: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
