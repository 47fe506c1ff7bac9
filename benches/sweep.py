"""Time every operator family beside ONNX Runtime on one thread, and print a Markdown table.

Each family has a small and a large problem, whose sizes are drawn from a seed. Both engines run in
this process, through their Python APIs, and take turns. A wrong output ends the run.
"""

import argparse
import os
import re
import statistics
import tempfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from families import FAMILIES, Constant, Draw, Problem
from onnx import helper, numpy_helper
from peers import Case, median_us, prepare_onnxruntime, prepare_tensorlift, worst_error

OPSETS = {"": 23, "ai.onnx.ml": 3}
SCALES = ["small", "large"]
WORST_ROWS = 10


def model_of(problem: Problem) -> tuple[onnx.ModelProto, list[onnx.TensorProto]]:
    """The model, and its inputs."""
    names: list[str] = []
    inputs: list[onnx.TensorProto] = []
    constants: list[onnx.TensorProto] = []
    for position, operand in enumerate(problem.operands):
        names.append("" if operand is None else f"x{position}")
        if isinstance(operand, Constant):
            constants.append(numpy_helper.from_array(operand.array, names[-1]))
        elif operand is not None:
            inputs.append(numpy_helper.from_array(operand, names[-1]))

    def declared(shape: Sequence[int]) -> list[int | str]:
        return [
            n if n == 1 or axis == problem.fixed_axis else f"n{n}" for axis, n in enumerate(shape)
        ]

    outputs = [f"y{position}" for position in range(problem.outputs)]
    node = helper.make_node(
        problem.operator, names, outputs, domain=problem.domain, **problem.attributes
    )
    ports = [helper.make_tensor_value_info(x.name, x.data_type, declared(x.dims)) for x in inputs]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs]
    graph = helper.make_graph([node], problem.operator, ports, results, constants)
    opsets = [helper.make_opsetid(*opset) for opset in OPSETS.items()]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=11)
    return onnx.shape_inference.infer_shapes(model), inputs


def write_folder(family: str, scale: str, seed: int, parent: Path) -> Path:
    """An ONNX test folder, with ONNX Runtime's outputs as the expected ones."""
    draw = Draw([seed, zlib.crc32(family.encode())], scale == "large")
    model, inputs = model_of(FAMILIES[family](draw))
    folder = parent / f"{family}-{scale}"
    data = folder / "test_data_set_0"
    data.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / "model.onnx")
    for position, tensor in enumerate(inputs):
        onnx.save_tensor(tensor, data / f"input_{position}.pb")
    for position, output in enumerate(prepare_onnxruntime(Case(folder, 1, False))()):
        tensor = numpy_helper.from_array(output, f"y{position}")
        onnx.save_tensor(tensor, data / f"output_{position}.pb")
    return folder


def check_outputs(outputs: Sequence[np.ndarray], folder: Path) -> None:
    error = worst_error(outputs, folder)
    tolerance = {"float16": 1e-3, "float32": 1e-4, "float64": 1e-12}.get(outputs[0].dtype.name, 0)
    if not error <= tolerance:
        raise SystemExit(f"{folder.name}: wrong outputs (relative error {error:.1e})")


def race(folder: Path, options: argparse.Namespace) -> tuple[str, float, float]:
    """The first input's shape, and the best median of tensorlift and of ONNX Runtime."""
    case = Case(folder, 1, options.dynamic)
    calls = [prepare_tensorlift(case), prepare_onnxruntime(case)]
    check_outputs(calls[0](), folder)
    rounds = [[median_us(call, options.seconds) for call in calls] for _ in range(options.rounds)]
    own, peer = np.min(rounds, axis=0)
    return "x".join(map(str, next(iter(case.inputs.values())).shape)), own, peer


def parse_options(parser: argparse.ArgumentParser, pattern: str = "") -> argparse.Namespace:
    """Adds the options that choose problems and time them."""
    add = parser.add_argument
    add("pattern", nargs="?", default=pattern, help="time only the families whose names contain it")
    add("--seed", type=int, default=0)
    add("--dynamic", action="store_true", help="leave the sizes symbolic")
    add("--rounds", type=int, default=3)
    add("--seconds", type=float, default=0.03, help="for each engine in each round")
    add("--keep", type=Path, help="leave the problems in this folder, for `tensorlift bench`")
    options = parser.parse_args()
    options.families = [family for family in FAMILIES if re.search(options.pattern, family)]
    if not options.families:
        parser.error(f"no family's name contains {options.pattern}")
    return options


def main() -> None:
    options = parse_options(argparse.ArgumentParser(description=__doc__))
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    columns = ["input", "tensorlift, us", "onnxruntime, us", "ratio"]
    headings = [f"{scale}: {column}" for scale in SCALES for column in columns]
    print("| family |", " | ".join(headings), "|\n| --- |" + " ---: |" * len(headings))
    ratios: dict[str, float] = {}
    for family in options.families:
        cells = [family]
        for scale in SCALES:
            with tempfile.TemporaryDirectory() as scratch:
                folder = write_folder(family, scale, options.seed, options.keep or Path(scratch))
                shape, own, peer = race(folder, options)
            ratios[folder.name] = peer / own
            cells += [shape, f"{own:,.1f}", f"{peer:,.1f}", f"{peer / own:.2f}x"]
        print("|", " | ".join(cells), "|", flush=True)

    worst = sorted(ratios, key=lambda name: ratios[name])[:WORST_ROWS]
    print("\nWorst:", ", ".join(f"{name} {ratios[name]:.2f}x" for name in worst))
    for scale in SCALES:
        mean = statistics.geometric_mean(r for name, r in ratios.items() if name.endswith(scale))
        print(f"Geometric mean of the {scale} problems: {mean:.2f}x")
    print(f"Geometric mean of all {len(ratios)}: {statistics.geometric_mean(ratios.values()):.2f}x")


if __name__ == "__main__":
    main()
