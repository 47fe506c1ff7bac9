"""Turn models into ONNX test folders, and compare tensorlift with ONNX Runtime on them."""

import argparse
import copy
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

Inputs = dict[str, np.ndarray]


@dataclass
class Case:
    model: onnx.ModelProto
    calls: Sequence[Inputs]
    tolerance: float | None = None
    """The largest relative L2 error that passes, where it is not `tensorlift check`'s own."""
    expected: Sequence[np.ndarray] | None = None
    """The outputs of the only call, where ONNX Runtime cannot give them."""
    message: str = ""
    """If given, the model is only compiled, and its description or its refusal must say this."""


Recipes = Mapping[str, Callable[[], Case]]


def noise(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def session(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    """ONNX Runtime, computing the graph as it is written."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def operators(model: onnx.ModelProto) -> set[str]:
    return {node.op_type for node in model.graph.node}


def with_outputs(model: onnx.ModelProto, names: list[str]) -> onnx.ModelProto:
    model = copy.deepcopy(model)
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return model


def greedy_calls(decoder: Any, inputs: Inputs, steps: int) -> Iterator[Inputs]:
    """The inputs of each step of greedy decoding. The session gives the logits, then the cache."""
    for _ in range(steps):
        yield inputs
        logits, *cache = decoder.run(None, inputs)
        past = {f"past_{index}": tensor for index, tensor in enumerate(cache)}
        inputs = {**inputs, **past, "input_ids": logits[:, -1:].argmax(-1)}


def as_tensor(output: Any) -> np.ndarray:
    """ZipMap gives one dictionary for each row, where tensorlift gives a matrix."""
    if isinstance(output, list):
        return np.array([list(row.values()) for row in output], np.float32)
    return np.asarray(output)


def single_node(
    operator: str,
    inputs: Sequence[np.ndarray | None],
    *,
    fed: Sequence[int] = (0,),
    outputs: Sequence[int] = (0,),
    domain: str,
    version: int = 1,
    **attributes: Any,
) -> Case:
    """The inputs at the positions `fed` are the model's, and the others are constants.

    Only the outputs at the positions `outputs` are named.
    """
    given = {f"input_{index}": x for index, x in enumerate(inputs) if x is not None}
    call = {name: x for name, x in given.items() if int(name.removeprefix("input_")) in fed}
    node = onnx.helper.make_node(
        operator,
        [f"input_{index}" * (x is not None) for index, x in enumerate(inputs)],
        [f"output_{index}" * (index in outputs) for index in range(max(outputs) + 1)],
        domain=domain,
        **attributes,
    )
    element = onnx.helper.np_dtype_to_tensor_dtype
    graph = onnx.helper.make_graph(
        [node],
        operator,
        [onnx.helper.make_tensor_value_info(n, element(x.dtype), x.shape) for n, x in call.items()],
        [onnx.ValueInfoProto(name=f"output_{index}") for index in outputs],
        [onnx.numpy_helper.from_array(x, name) for name, x in given.items() if name not in call],
    )
    opsets = [onnx.helper.make_opsetid(*pair) for pair in ({domain: version} | {"": 21}).items()]
    return Case(onnx.helper.make_model(graph, ir_version=10, opset_imports=opsets), [call])


def write_data_set(folder: Path, number: int, inputs: Inputs, outputs: Inputs) -> None:
    data = folder / f"test_data_set_{number}"
    data.mkdir(parents=True, exist_ok=True)
    for kind, arrays in ("input", inputs), ("output", outputs):
        for index, (name, array) in enumerate(arrays.items()):
            tensor = onnx.numpy_helper.from_array(array, name)
            onnx.save_tensor(tensor, data / f"{kind}_{index}.pb")


def write(folder: Path, case: Case) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    reference = None if case.expected or case.message else session(case.model)
    names = [port.name for port in case.model.graph.output]
    for number, inputs in enumerate([] if case.message else case.calls):
        results = reference.run(None, inputs) if reference else case.expected or []
        outputs = dict(zip(names, map(as_tensor, results), strict=True))
        write_data_set(folder, number, inputs, outputs)
    (folder / "flags.txt").write_text(f"--tolerance {case.tolerance}" if case.tolerance else "")
    (folder / "message.txt").write_text(case.message)
    # Written last, because it marks the folder as complete.
    onnx.save(case.model, folder / "model.onnx")


def passes(program: str, folder: Path) -> bool:
    if message := (folder / "message.txt").read_text():
        command = [program, "inspect", str(folder / "model.onnx")]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        found = message in result.stdout + result.stderr
        print(f"{folder}: {'ok' if found else f'FAILED: {result}'}", flush=True)
        return found
    command = [
        program,
        "check",
        str(folder),
        "--dynamic",
        *(folder / "flags.txt").read_text().split(),
    ]
    return subprocess.run(command, check=False).returncode == 0


def main(description: str | None, recipes: Recipes) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path, help="where to keep the test folders")
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join(recipes)} (default: all)")
    parser.add_argument("--tensorlift", default="tensorlift", help="the program to check")
    parser.add_argument("--write-only", action="store_true", help="do not run the program")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(recipes):
        parser.error(f"no model is called {', '.join(sorted(unknown))}")
    failed = []
    for name in arguments.names or recipes:
        folder = arguments.folder / name
        if not (folder / "model.onnx").exists():
            write(folder, recipes[name]())
        if not arguments.write_only and not passes(arguments.tensorlift, folder):
            failed.append(name)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")
