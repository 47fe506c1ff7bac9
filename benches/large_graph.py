"""Time the compiler on a large generated model with symbolic and data-dependent sizes.

The model is a stack of attention and convolution blocks of varying width, spelled out as exporters
do. Every few blocks it drops tokens by their values, which makes the length a new unknown. The
compiled model is checked against ONNX Runtime at two sizes.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import ArrayLike
from onnx import TensorProto, helper, numpy_helper

HEADS = 4
WIDTHS = (32, 48, 64, 40, 96)
BLOCKS_PER_STAGE = 4


class Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []
        self.rng = np.random.default_rng(0)

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        output = f"{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def stored(self, values: ArrayLike, dtype: type = np.float32) -> str:
        name = f"weight_{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def integers(self, *values: int) -> str:
        return self.stored(values, np.int64)

    def weight(self, *shape: int, depth: int) -> str:
        return self.stored(self.rng.normal(0, 0.3 / np.sqrt(depth), shape))

    def linear(self, x: str, width: int, outputs: int) -> str:
        product = self.add("MatMul", x, self.weight(width, outputs, depth=width))
        return self.add("Add", product, self.weight(outputs, depth=width))

    def extent(self, x: str, axis: int) -> str:
        picked = self.add("Gather", self.add("Shape", x), self.stored(axis, np.int64))
        return self.add("Unsqueeze", picked, self.integers(0))

    def reshaped(self, x: str, *trailing: int) -> str:
        parts = self.extent(x, 0), self.extent(x, 1), self.integers(*trailing)
        return self.add("Reshape", x, self.add("Concat", *parts, axis=0))

    def normalised(self, x: str, width: int) -> str:
        centred = self.add("Sub", x, self.add("ReduceMean", x, axes=[-1]))
        variance = self.add("ReduceMean", self.add("Pow", centred, self.stored(2)), axes=[-1])
        deviation = self.add("Sqrt", self.add("Add", variance, self.stored(1e-5)))
        scale = self.stored(self.rng.uniform(0.9, 1.1, width))
        scaled = self.add("Mul", self.add("Div", centred, deviation), scale)
        return self.add("Add", scaled, self.weight(width, depth=width))

    def block(self, x: str, width: int) -> str:
        query, key, value = (
            self.add(
                "Transpose", self.reshaped(self.linear(x, width, width), HEADS, -1), perm=order
            )
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        mixed = self.add("MatMul", self.add("Softmax", self.add("MatMul", query, key)), value)
        joined = self.reshaped(self.add("Transpose", mixed, perm=[0, 2, 1, 3]), width)
        x = self.normalised(self.add("Add", x, self.linear(joined, width, width)), width)
        taps = self.weight(2 * width, width, 3, depth=3 * width)
        wide = self.add("Conv", self.add("Transpose", x, perm=[0, 2, 1]), taps, pads=[1, 1])
        active = self.add("Transpose", self.add("Mul", wide, self.add("Erf", wide)), perm=[0, 2, 1])
        return self.normalised(self.add("Add", x, self.linear(active, 2 * width, width)), width)

    def pruned(self, x: str, lives: str, stage: int) -> tuple[str, str]:
        alive = self.add("NonZero", self.add("Greater", lives, self.stored(stage)))
        kept = self.add("Squeeze", alive, self.integers(0))
        return self.add("Gather", x, kept, axis=1), self.add("Gather", lives, kept)


def generate(nodes: int) -> onnx.ModelProto:
    graph, x, lives, stage = Graph(), "x", "lives", 0
    while len(graph.nodes) < nodes:
        width, following = (WIDTHS[(stage + step) % len(WIDTHS)] for step in (0, 1))
        for _ in range(BLOCKS_PER_STAGE):
            x = graph.block(x, width)
        x, lives = graph.pruned(graph.linear(x, width, following), lives, stage)
        stage += 1
    inputs = [
        helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", "length", WIDTHS[0]]),
        helper.make_tensor_value_info("lives", TensorProto.FLOAT, ["length"]),
    ]
    outputs = [helper.make_tensor_value_info(x, TensorProto.FLOAT, None)]
    body = helper.make_graph(graph.nodes, "large", inputs, outputs, graph.weights)
    return helper.make_model(body, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def write_folder(model: onnx.ModelProto, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / "model.onnx")
    stages = sum(node.op_type == "NonZero" for node in model.graph.node)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session, rng = onnxruntime.InferenceSession(folder / "model.onnx", options), Graph().rng
    for number, (batch, length) in enumerate([(1, 9), (3, 40)]):
        x = rng.normal(size=(batch, length, WIDTHS[0])).astype(np.float32)
        lives = rng.permutation(np.linspace(0, 2 * stages, length, dtype=np.float32))
        [y] = session.run(None, {"x": x, "lives": lives})
        data = folder / f"test_data_set_{number}"
        data.mkdir(exist_ok=True)
        for name, array in (("input_0", x), ("input_1", lives), ("output_0", y)):
            onnx.save_tensor(numpy_helper.from_array(array), data / f"{name}.pb")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=6000, help="the least number of nodes")
    parser.add_argument("--command", default="tensorlift", help="the tensorlift to time")
    parser.add_argument("--keep", type=Path, help="where to leave the model as a test folder")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, model = arguments.keep or Path(scratch), generate(arguments.nodes)
        write_folder(model, folder)
        command = [arguments.command, "compile", folder / "model.onnx", "-o", f"{scratch}/large.so"]
        began = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        print(f"{len(model.graph.node)} nodes compile in {time.perf_counter() - began:.2f} s")
        subprocess.run([arguments.command, "check", folder, "--dynamic"], check=True)


if __name__ == "__main__":
    main()
