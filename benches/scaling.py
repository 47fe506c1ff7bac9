"""Compare the compiler's time and peak memory on a model with those on one ten times as large.

Each figure is the lowest of a few runs of `tensorlift compile`. Time is CPU time over all threads.
"""

import argparse
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import onnx
from large_graph import Graph, generate
from onnx import TensorProto, helper


def finished(graph: Graph, outputs: list[str], width: int) -> onnx.ModelProto:
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", width])]
    results = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
    body = helper.make_graph(graph.nodes, "scaled", inputs, results, graph.weights)
    return helper.make_model(body, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def chain(nodes: int) -> onnx.ModelProto:
    """Maps, each of which reads the one before."""
    graph, x = Graph(), "x"
    while len(graph.nodes) < nodes:
        x = graph.add("Tanh", graph.add("Add", graph.add("Mul", x, graph.weight(16, depth=1)), "x"))
    return finished(graph, [x], 16)


def fan(nodes: int) -> onnx.ModelProto:
    """Layers that read one input, and are all alive until they are joined. No two share code."""
    graph = Graph()
    heads = [graph.add("Relu", graph.linear("x", 16, 16)) for _ in range(nodes // 3)]
    return finished(graph, [graph.add("Concat", *heads, axis=1)], 16)


def skips(nodes: int) -> onnx.ModelProto:
    """A stack of layers whose second half reads the first in reverse, as a U-Net does."""
    graph, kept = Graph(), ["x"]
    for _ in range(nodes // 6):
        kept.append(graph.add("Relu", graph.linear(kept[-1], 16, 16)))
    x = kept.pop()
    for earlier in reversed(kept):
        x = graph.add("Add", graph.linear(x, 16, 16), earlier)
    return finished(graph, [x], 16)


def weights(megabytes: int) -> onnx.ModelProto:
    """Ten layers, whatever their size."""
    graph, x, width = Graph(), "x", round((megabytes * 1e6 / 40) ** 0.5)
    for _ in range(10):
        x = graph.add("Relu", graph.linear(x, width, width))
    return finished(graph, [x], width)


FAMILIES: dict[str, tuple[Callable[[int], onnx.ModelProto], int, str]] = {
    "chain": (chain, 10_000, "nodes"),
    "fan": (fan, 1000, "nodes"),
    "skips": (skips, 10_000, "nodes"),
    "blocks": (generate, 6000, "nodes"),
    "weights": (weights, 40, "MB"),
}


def measure(command: str, path: Path) -> tuple[float, float]:
    """Seconds of CPU, and megabytes at the peak."""
    # A child of this large process would start with its peak, so GNU time starts the compiler.
    arguments = [command, "compile", str(path), "-o", str(path.with_suffix(".so"))]
    timed = subprocess.run(
        ["time", "--format", "%U %S %M", *arguments], check=True, capture_output=True, text=True
    )
    user, system, kilobytes = map(float, timed.stderr.split()[-3:])
    return user + system, kilobytes / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(FAMILIES), help=", ".join(FAMILIES))
    parser.add_argument("--command", default="tensorlift", help="the tensorlift to time")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="a folder in which to leave and find the models")
    arguments = parser.parse_args()
    print("| Model | Size | Seconds | At 10x | Growth | Peak MB | At 10x | Growth |")
    print("| --- | --- |" + " ---: |" * 6)
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.families:
            make, size, unit = FAMILIES[name]
            figures = []
            for scaled in (size, 10 * size):
                path = Path(arguments.keep or scratch) / f"{name}_{scaled}.onnx"
                if not path.exists():
                    onnx.save(make(scaled), path)
                runs = [measure(arguments.command, path) for _ in range(arguments.rounds)]
                figures.append([min(column) for column in zip(*runs, strict=True)])
            (seconds, peak), (long, high) = figures
            print(
                f"| {name} | {size:,} {unit} | {seconds:.2f} | {long:.2f} | {long / seconds:.1f}x "
                f"| {peak:.0f} | {high:.0f} | {high / peak:.1f}x |",
                flush=True,
            )


if __name__ == "__main__":
    main()
