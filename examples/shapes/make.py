"""Train the example model, and write it beside this script with a sample input and its outputs.

The model tells a ring, a box and a cross apart in noisy 16x16 pictures, which this script draws.
It needs numpy, onnx and torch.
"""

from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper

FOLDER = Path(__file__).parent
CLASSES = ["ring", "box", "cross"]
SIDE = 16


def draw(labels: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """One picture for each label, of random size and position."""
    count = len(labels)
    centre_y, centre_x = random.uniform(6, 9, (2, count, 1, 1))
    radius = random.uniform(3.5, 6, (count, 1, 1))
    y, x = abs(np.arange(SIDE)[:, None] - centre_y), abs(np.arange(SIDE) - centre_x)
    distances = [
        abs(np.hypot(x, y) - radius),
        abs(np.maximum(x, y) - radius),
        np.maximum(np.minimum(x, y), np.maximum(x, y) - radius),
    ]
    ink = np.clip(1.3 - np.choose(labels[:, None, None], distances), 0, 1)
    return (ink + random.normal(0, 0.1, ink.shape))[:, None].astype(np.float32)


class Network(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = torch.nn.Conv2d(1, 8, 3, padding=1)
        self.embed = torch.nn.Linear(8 * 4 * 4, 16)
        self.classify = torch.nn.Linear(16, len(CLASSES))

    def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        features = torch.max_pool2d(self.conv(image).relu(), 4).flatten(1)
        embedding = self.embed(features).tanh()
        return self.classify(embedding).softmax(-1), embedding


def train(random: np.random.Generator) -> Network:
    torch.manual_seed(0)
    network = Network()
    optimiser = torch.optim.Adam(network.parameters(), 5e-3)
    for _ in range(600):
        labels = random.integers(len(CLASSES), size=64)
        probabilities, _ = network(torch.from_numpy(draw(labels, random)))
        optimiser.zero_grad()
        torch.nn.functional.nll_loss(probabilities.log(), torch.from_numpy(labels)).backward()
        optimiser.step()
    return network


def to_onnx(network: Network) -> onnx.ModelProto:
    def port(name: str, *shape: int) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *shape])

    def layer(name: str, source: str) -> list[str]:
        return [source, f"{name}.weight", f"{name}.bias"]

    node = helper.make_node
    nodes = [
        node("Conv", layer("conv", "image"), ["edges"], "conv", pads=[1] * 4),
        node("Relu", ["edges"], ["active"], "relu"),
        node("MaxPool", ["active"], ["pooled"], "pool", kernel_shape=[4, 4], strides=[4, 4]),
        node("Flatten", ["pooled"], ["features"], "flatten"),
        node("Gemm", layer("embed", "features"), ["hidden"], "embed", transB=1),
        node("Tanh", ["hidden"], ["embedding"], "tanh"),
        node("Gemm", layer("classify", "embedding"), ["logits"], "classify", transB=1),
        node("Softmax", ["logits"], ["probabilities"], "softmax"),
    ]
    weights = [numpy_helper.from_array(x.numpy(), name) for name, x in network.state_dict().items()]
    outputs = [port("probabilities", len(CLASSES)), port("embedding", 16)]
    graph = helper.make_graph(nodes, "shapes", [port("image", 1, SIDE, SIDE)], outputs, weights)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)])
    helper.set_model_props(model, {"classes": ",".join(CLASSES)})
    onnx.checker.check_model(model, full_check=True)
    return model


def main() -> None:
    random = np.random.default_rng(0)
    network = train(random).requires_grad_(False)
    onnx.save(to_onnx(network), FOLDER / "model.onnx")

    images = draw(np.arange(len(CLASSES)), random)
    np.save(FOLDER / "images.npy", images)
    probabilities, embedding = (x.numpy() for x in network(torch.from_numpy(images)))
    data = FOLDER / "test_data_set_0"
    data.mkdir(exist_ok=True)
    onnx.save_tensor(numpy_helper.from_array(images, "image"), data / "input_0.pb")
    onnx.save_tensor(numpy_helper.from_array(probabilities, "probabilities"), data / "output_0.pb")
    onnx.save_tensor(numpy_helper.from_array(embedding, "embedding"), data / "output_1.pb")
    print(probabilities.round(3))


if __name__ == "__main__":
    main()
