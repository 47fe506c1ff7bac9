"""The `onnx.backend` interface. This module needs the `onnx` package."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

import tensorlift


class PreparedModel(base.BackendRep):
    """A compiled model, which takes its inputs by position or by name."""

    def __init__(self, model: tensorlift.Model) -> None:
        self.model = model
        self._inputs = [port.name for port in model.get_inputs()]
        self._outputs = base.namedtupledict("Outputs", [port.name for port in model.get_outputs()])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        return self._outputs(*self.model.run(None, _by_name(self._inputs, inputs)))


class Backend(base.Backend):
    """Keyword arguments of `prepare` and `run_model` go to `tensorlift.compile`."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        if not cls.supports_device(device):
            raise ValueError(f"tensorlift runs on the CPU, not on {device}")
        # ONNX's test runner passes its tolerances here too.
        options = {key: value for key, value in kwargs.items() if key not in ("rtol", "atol")}
        return PreparedModel(tensorlift.compile(model.SerializeToString(), **options))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one operator. Its inputs are constants, so they may be axes or shapes."""
        arrays = _by_name([name for name in node.input if name], inputs)
        constants = [onnx.numpy_helper.from_array(np.asarray(arrays[key]), key) for key in arrays]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        graph = helper.make_graph([node], node.op_type, [], outputs, constants)
        latest = onnx.defs.onnx_opset_version() if node.domain in ("", "ai.onnx") else 1
        opset = helper.make_opsetid(node.domain, kwargs.get("opset_version", latest))
        return cls.prepare(helper.make_model(graph, opset_imports=[opset]), device).run([])


def _by_name(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(arrays) != len(names):
        raise tensorlift.InputError(f"expected the inputs {names}, got {len(arrays)} arrays")
    return dict(zip(names, arrays, strict=True))


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
