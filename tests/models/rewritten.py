"""Check models that ONNX Runtime's quantisers and optimisers have rewritten."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import pytorch
from folders import Case, Inputs, main, operators, with_outputs
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from onnxruntime.quantization import matmul_nbits_quantizer
from onnxruntime.transformers import fusion_options, optimizer

QUANTISED_TOLERANCE = 1e-2
"""A sum that differs in its last bit can move a quantised activation by a whole step."""


def through_files(
    case: Case, rewrite: Callable[[str, str], Any], written: set[str], tolerance: float | None
) -> Case:
    """Rewrites the model. The tools skip what they do not recognise, so `written` must appear."""
    with tempfile.TemporaryDirectory() as folder:
        source, result = (str(Path(folder) / name) for name in ("source.onnx", "result.onnx"))
        onnx.save(case.model, source)
        rewrite(source, result)
        model = onnx.load(result)
    assert written <= operators(model), f"the tool wrote only {sorted(operators(model))}"
    return Case(model, case.calls, tolerance)


def resnet() -> Case:
    return pytorch.FAMILIES["resnet18"](False)


def minilm() -> Case:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    calls = [pytorch.tokens(name, 1, 33), pytorch.tokens(name, 3, 20)]
    return Case(
        onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")),
        [call | {"token_type_ids": 0 * call["input_ids"]} for call in calls],
    )


def minilm_first_attention() -> Case:
    """Each further dynamic quantisation magnifies one differing step several times."""
    case = minilm()
    return Case(
        with_outputs(case.model, ["/encoder/layer.0/attention/output/LayerNorm/Add_1_output_0"]),
        case.calls,
    )


def static_resnet(form: quantization.QuantFormat, written: set[str]) -> Case:
    batches = ({"pixels": pytorch.pictures(batch, 224, 224)} for batch in (1, 3, 4))

    class Calibration(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> Inputs | None:
            return next(batches, None)

    def rewrite(source: str, result: str) -> None:
        quantization.quantize_static(source, result, Calibration(), form, per_channel=True)

    return through_files(resnet(), rewrite, written, QUANTISED_TOLERANCE)


def split_gemms(model: onnx.ModelProto) -> None:
    """The 4-bit quantiser passes over Gemm, so each becomes MatMul and Add."""
    nodes = []
    for node in model.graph.node:
        if node.op_type != "Gemm":
            nodes.append(node)
            continue
        settings = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        assert settings.items() <= {"alpha": 1, "beta": 1, "transA": 0, "transB": 0}.items()
        product = f"{node.name}.product"
        nodes.append(onnx.helper.make_node("MatMul", node.input[:2], [product], node.name))
        nodes.append(onnx.helper.make_node("Add", [product, node.input[2]], node.output))
    del model.graph.node[:]
    model.graph.node.extend(nodes)


def gpt2_in_4_bits(tolerance: float | None, **settings: Any) -> Case:
    def rewrite(source: str, result: str) -> None:
        model = onnx.load(source)
        split_gemms(model)
        quantizer = matmul_nbits_quantizer.MatMulNBitsQuantizer(model, block_size=32, **settings)
        quantizer.process()
        onnx.save(quantizer.model.model, result)
        assert sum(node.op_type == "MatMulNBits" for node in quantizer.model.nodes()) >= 48

    case = pytorch.language_model("openai-community/gpt2", dynamo=False)
    embeddings = {"GatherBlockQuantized"} if "op_types_to_quantize" in settings else set()
    return through_files(case, rewrite, {"MatMulNBits"} | embeddings, tolerance)


def gpt2_at_level_4() -> Case:
    """Only the logits, because ONNX Runtime's 8-bit activations move its own cache by 3e-2."""
    case = gpt2_in_4_bits(QUANTISED_TOLERANCE, is_symmetric=True, accuracy_level=4)
    case.model = with_outputs(case.model, [case.model.graph.output[0].name])
    return case


def fuse_transformer(source: str, result: str, multi_head: bool = False) -> None:
    options = fusion_options.FusionOptions("bert")
    options.use_multi_head_attention = multi_head
    fused = optimizer.optimize_model(source, optimization_options=options, opt_level=0)
    fused.save_model_to_file(result)


def fuse_and_quantise(source: str, result: str) -> None:
    fuse_transformer(source, source)
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(source, result, extra_options=options)


def save_session(source: str, result: str) -> None:
    """What a session makes of a model, short of the layouts that belong to one processor."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = result
    onnxruntime.InferenceSession(source, options)


def quantise_and_save(source: str, result: str) -> None:
    quantization.quantize_dynamic(source, source)
    save_session(source, result)


def rewritten(
    recipe: Callable[[], Case],
    rewrite: Callable[[str, str], Any],
    written: str,
    tolerance: float | None = None,
) -> Callable[[], Case]:
    return lambda: through_files(recipe(), rewrite, set(written.split()), tolerance)


RECIPES: dict[str, Callable[[], Case]] = {
    "resnet_qdq": partial(static_resnet, quantization.QuantFormat.QDQ, {"DequantizeLinear"}),
    "resnet_qlinear": partial(
        static_resnet, quantization.QuantFormat.QOperator, {"QLinearAdd", "QGemm"}
    ),
    "resnet_session": rewritten(resnet, save_session, "FusedConv"),
    "gpt2_4_bits": partial(gpt2_in_4_bits, None, op_types_to_quantize=("MatMul", "Gather")),
    "gpt2_4_bits_level_4": gpt2_at_level_4,
    "minilm_fused": rewritten(
        minilm, fuse_transformer, "Attention EmbedLayerNormalization BiasGelu"
    ),
    "minilm_multi_head": rewritten(
        minilm, partial(fuse_transformer, multi_head=True), "MultiHeadAttention"
    ),
    "minilm_fused_int8": rewritten(
        minilm_first_attention, fuse_and_quantise, "QAttention", QUANTISED_TOLERANCE
    ),
    "minilm_session": rewritten(minilm, save_session, "BiasGelu"),
    "minilm_session_int8": rewritten(
        minilm_first_attention, quantise_and_save, "DynamicQuantizeMatMul", QUANTISED_TOLERANCE
    ),
}

if __name__ == "__main__":
    main(__doc__, RECIPES)
