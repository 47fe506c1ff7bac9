"""The operator families that sweep.py times. Each makes a small or a large problem from a seed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike


@dataclass
class Constant:
    """An operand that is stored in the model. Any other is an input."""

    array: np.ndarray


def integers(*values: int) -> Constant:
    return Constant(np.array(values, np.int64))


@dataclass
class Problem:
    """One operator with its operands, of which `None` is one left out."""

    operator: str
    operands: Sequence[np.ndarray | Constant | None]
    attributes: dict[str, Any] = field(default_factory=dict)
    outputs: int = 1
    domain: str = ""
    # The axis of channels or features, which is never symbolic.
    fixed_axis: int | None = None


class Draw:
    """The source of one problem's sizes and data."""

    def __init__(self, seed: Sequence[int], large: bool) -> None:
        self.random, self.large = np.random.default_rng(seed), large

    def size(self, small: float, large: float) -> int:
        """Within a factor of 1.4 of one of the two, and seldom a round number."""
        return max(2, round((large if self.large else small) * 2 ** self.random.uniform(-0.5, 0.5)))

    def shape(self, rank: int) -> list[int]:
        """Some thousand elements, or about a million."""
        return [self.size(3e3 ** (1 / rank), 1e6 ** (1 / rank)) for _ in range(rank)]

    def image(self, rank: int, channels: int) -> list[int]:
        positions = [self.size(200 ** (1 / rank), 3e3 ** (1 / rank)) for _ in range(rank)]
        return [1, channels, *positions]

    def data(self, shape: Sequence[int], dtype: DTypeLike = "f4") -> np.ndarray:
        kind = np.dtype(dtype).kind
        if kind == "f":
            return self.random.standard_normal(shape).astype(dtype)
        return self.random.integers(0, 2 if kind == "b" else 100, shape).astype(dtype)

    def indices(self, shape: Sequence[int], below: int) -> np.ndarray:
        return self.random.integers(0, below, shape)


Family = Callable[[Draw], Problem]
FAMILIES: dict[str, Family] = {}


def add(name: str, family: Callable[..., Problem], *settings: Any, **named: Any) -> None:
    FAMILIES[name] = partial(family, *settings, **named)


def product(
    sizes: str, draw: Draw, constant: bool = False, dtype: str = "f4", **flips: int
) -> Problem:
    """`sizes` has a letter for any batch, the rows, the depth and the columns."""
    scales = {"1": None, "t": (4, 6), "s": (8, 32), "m": (30, 300), "l": (100, 2000)}
    *batch, m, k, n = (draw.size(*scale) if (scale := scales[size]) else 1 for size in sizes)
    a = draw.data([*batch, k, m] if flips.get("transA") else [*batch, m, k], dtype)
    shape = [*batch, n, k] if flips.get("transB") else [*batch, k, n]
    b = draw.data(shape, "i1" if dtype == "u1" else dtype)
    operator = "MatMulInteger" if dtype == "u1" else "Gemm" if flips else "MatMul"
    return Problem(operator, [a, Constant(b) if constant else b], flips)


add("matmul", product, "mmm")
add("matmul_weights", product, "mmm", constant=True)
add("matmul_transposed_left", product, "mmm", transA=1)
add("matmul_transposed_right", product, "mmm", transB=1)
add("matmul_one_row", product, "1ll")
add("matmul_one_row_weights", product, "1ll", constant=True)
add("matmul_one_column", product, "ll1")
add("matmul_few_rows", product, "tlm")
add("matmul_few_rows_transposed", product, "tlm", transB=1)
add("matmul_few_columns", product, "lmt")
add("matmul_shallow", product, "mtm")
add("matmul_deep", product, "tlt")
add("matmul_batched", product, "ssss")
add("matmul_batched_tiny", product, "lttt")
add("matmul_f64", product, "mmm", dtype="f8")
add("matmul_i32", product, "mmm", dtype="i4")
add("matmul_u8", product, "mmm", constant=True, dtype="u1")


def convolution(
    rank: int,
    taps: int,
    draw: Draw,
    stride: int = 1,
    dilation: int = 1,
    groups: int | None = 1,
    channels: int | None = None,
    outputs: int | None = None,
    operator: str = "Conv",
) -> Problem:
    """Without `groups`, each channel is one."""
    if groups is None:
        groups, inputs, outputs = draw.size(16, 96), 1, 1
    else:
        drawn = [draw.size(16 / groups, 64 / groups) for _ in range(2)]
        inputs, outputs = channels or drawn[0], outputs or drawn[1]
    pair = [outputs * groups, inputs] if operator == "Conv" else [inputs * groups, outputs]
    weights, bias = draw.data(pair + [taps] * rank), draw.data([outputs * groups])
    attributes = {
        "strides": [stride] * rank,
        "dilations": [dilation] * rank,
        "pads": [(taps - 1) // 2 * dilation] * 2 * rank,
        "group": groups,
    }
    image = draw.data(draw.image(rank, inputs * groups))
    return Problem(operator, [image, Constant(weights), Constant(bias)], attributes, fixed_axis=1)


add("conv_1x1", convolution, 2, 1)
add("conv_3x3", convolution, 2, 3)
add("conv_5x5", convolution, 2, 5)
add("conv_colour", convolution, 2, 7, stride=2, channels=3)
add("conv_strided", convolution, 2, 3, stride=2)
add("conv_dilated", convolution, 2, 3, dilation=2)
add("conv_grouped", convolution, 2, 3, groups=4)
add("conv_depthwise", convolution, 2, 3, groups=None)
add("conv_depthwise_strided", convolution, 2, 5, groups=None, stride=2)
add("conv_transposed", convolution, 2, 4, stride=2, operator="ConvTranspose")
add("conv_1d", convolution, 1, 5)
add("conv_1d_transposed", convolution, 1, 8, stride=4, operator="ConvTranspose")
add("conv_few_outputs", convolution, 2, 3, outputs=3)
add("conv_3d", convolution, 3, 3)


def pool(operator: str, rank: int, taps: int, stride: int, draw: Draw) -> Problem:
    image = draw.data(draw.image(rank, draw.size(16, 96)))
    attributes = {
        "kernel_shape": [taps] * rank,
        "strides": [stride] * rank,
        "pads": [(taps - 1) // 2] * 2 * rank,
    }
    return Problem(operator, [image], attributes if taps else {}, fixed_axis=1)


add("pool_max_2x2", pool, "MaxPool", 2, 2, 2)
add("pool_max_3x3", pool, "MaxPool", 2, 3, 2)
add("pool_max_1d", pool, "MaxPool", 1, 3, 1)
add("pool_max_3d", pool, "MaxPool", 3, 2, 2)
add("pool_average_3x3", pool, "AveragePool", 2, 3, 1)
add("pool_global", pool, "GlobalAveragePool", 2, 0, 0)


def along(
    operator: str, draw: Draw, *operands: Constant, dtype: str = "f4", **attributes: Any
) -> Problem:
    data = draw.data(draw.shape(3), dtype)
    return Problem(operator, [data, *operands], attributes, 2 if operator == "TopK" else 1)


def with_operands(name: str, operator: str, *operands: Constant, **named: Any) -> None:
    FAMILIES[name] = lambda draw: along(operator, draw, *operands, **named)


def rows(
    operator: str, length: tuple[int, int], draw: Draw, keep: int | None = None, axis: int = 1
) -> Problem:
    """A matrix whose rows have about this length. A sort keeps the best `keep`, or all."""
    columns = draw.size(*length)
    data = draw.data([draw.size(3e3 / columns, 5e5 / columns), columns])
    if operator == "TopK":
        return Problem(operator, [data, integers(keep or columns)], outputs=2)
    if operator == "LayerNormalization":
        return Problem(operator, [data, *(Constant(draw.data([columns])) for _ in range(2))])
    if operator.startswith("Reduce"):
        return Problem(operator, [data, integers(axis)])
    if operator == "CumSum":
        return Problem(operator, [data, Constant(np.array(axis))])
    return Problem(operator, [data], {"axis": axis})


for axis in range(3):
    with_operands(f"sum_axis{axis}", "ReduceSum", integers(axis))
    with_operands(f"max_axis{axis}", "ReduceMax", integers(axis))
    with_operands(f"arg_max_axis{axis}", "ArgMax", axis=axis)
    with_operands(f"softmax_axis{axis}", "Softmax", axis=axis)
    with_operands(f"scan_axis{axis}", "CumSum", Constant(np.array(axis)))
with_operands("mean_outer_axes", "ReduceMean", integers(0, 2))
with_operands("norm_all", "ReduceL2")
with_operands("max_all", "ReduceMax")
with_operands("log_sum_exp", "ReduceLogSumExp", integers(2))
with_operands("log_softmax", "LogSoftmax")
with_operands("scan_reversed", "CumSum", Constant(np.array(2)), reverse=1, exclusive=1)
with_operands("scan_i64", "CumSum", Constant(np.array(2)), dtype="i8")
with_operands("top_3_axis1", "TopK", integers(3), axis=1)
add("sum_short_rows", rows, "ReduceSum", (4, 4))
add("sum_few_columns", rows, "ReduceSum", (5, 10), axis=0)
add("sum_many_columns", rows, "ReduceSum", (300, 1000), axis=0)
add("arg_max_short_rows", rows, "ArgMax", (10, 10))
add("arg_max_few_columns", rows, "ArgMax", (5, 10), axis=0)
add("scan_long_rows", rows, "CumSum", (1000, 200000))
add("scan_many_columns", rows, "CumSum", (300, 1000), axis=0)
add("softmax_short_rows", rows, "Softmax", (4, 4))
add("softmax_long_rows", rows, "Softmax", (1000, 50000))
add("arg_max_long_rows", rows, "ArgMax", (1000, 50000))
add("layer_norm", rows, "LayerNormalization", (64, 768))
add("top_1", rows, "TopK", (100, 1000), keep=1)
add("top_5", rows, "TopK", (100, 1000), keep=5)
add("top_50", rows, "TopK", (1000, 50000), keep=50)
add("sort_short_rows", rows, "TopK", (8, 8))
add("sort", rows, "TopK", (300, 10000))


def transpose(order: list[int], draw: Draw, dtype: str = "f4", last: int = 0) -> Problem:
    shape = draw.shape(len(order))
    if last:
        shape = [*draw.shape(len(order) - 1), last]
    fixed_axis = len(order) - 1 if last else None
    return Problem("Transpose", [draw.data(shape, dtype)], {"perm": order}, fixed_axis=fixed_axis)


add("transpose_matrix", transpose, [1, 0])
add("transpose_channels_last", transpose, [0, 2, 3, 1])
add("transpose_channels_first", transpose, [0, 3, 1, 2])
add("transpose_heads", transpose, [0, 2, 1, 3])
add("transpose_reversed", transpose, [2, 1, 0])
add("transpose_colours", transpose, [2, 0, 1], last=3)
add("transpose_colours_u8", transpose, [2, 0, 1], last=3, dtype="u1")
add("transpose_pairs", transpose, [1, 0, 2], last=2)
add("transpose_u8", transpose, [1, 0], dtype="u1")
add("transpose_f64", transpose, [1, 0], dtype="f8")
with_operands("slice_strided", "Slice", *(integers(n) for n in (1, 1000, 2, 2)))
with_operands("pad", "Pad", integers(0, 1, 2, 0, 1, 2))
with_operands("pad_reflect", "Pad", integers(0, 1, 2, 0, 1, 2), mode="reflect")
with_operands("tile", "Tile", integers(1, 2, 2))


def on_image(operator: str, channels: int, draw: Draw, **attributes: Any) -> Problem:
    """The number of channels is a multiple of `channels`."""
    shape = draw.image(2, channels * draw.size(16 / channels, 96 / channels))
    count = {"InstanceNormalization": 2, "BatchNormalization": 4}.get(operator, 0)
    parameters = [Constant(abs(draw.data(shape[1:2]))) for _ in range(count)]
    return Problem(operator, [draw.data(shape), *parameters], attributes, fixed_axis=1)


def interleave(draw: Draw) -> Problem:
    return Problem("Transpose", [draw.data([3, *draw.shape(2)])], {"perm": [1, 2, 0]}, fixed_axis=0)


add("instance_norm", on_image, "InstanceNormalization", 1)
add("batch_norm", on_image, "BatchNormalization", 1)
add("depth_to_space", on_image, "DepthToSpace", 4, blocksize=2, mode="CRD")
add("transpose_planes", interleave)


def concat(dtype: str, draw: Draw, last: int = 0) -> Problem:
    shape = [draw.size(1e3, 3e5), last] if last else draw.shape(2)
    return Problem("Concat", [draw.data(shape, dtype) for _ in range(2)], {"axis": 1})


def gather(operator: str, axis: int, draw: Draw) -> Problem:
    shape = draw.shape(2)
    if operator == "GatherND":
        pairs = draw.indices([math.prod(shape) // 4, 2], min(shape))
        return Problem(operator, [draw.data(shape), pairs], fixed_axis=1)
    indices = draw.indices(shape[:1] if operator == "Gather" else shape, shape[axis])
    return Problem(operator, [draw.data(shape), indices], {"axis": axis})


def scatter(operator: str, axis: int, draw: Draw, reduction: str = "none") -> Problem:
    data = draw.data(draw.shape(2))
    if operator == "ScatterND":
        indices = draw.random.permutation(len(data))[: len(data) // 2, None]
        return Problem(
            operator, [data, indices, draw.data([len(indices), data.shape[1]])], fixed_axis=1
        )
    indices = draw.data(data.shape).argsort(axis)
    attributes = {"axis": axis, "reduction": reduction}
    return Problem(operator, [data, indices, draw.data(data.shape)], attributes)


add("concat", concat, "f4")
add("concat_short_rows", concat, "f4", last=2)
add("concat_u8", concat, "u1")
add("gather_rows", gather, "Gather", 0)
add("gather_columns", gather, "Gather", 1)
add("gather_elements_axis0", gather, "GatherElements", 0)
add("gather_elements_axis1", gather, "GatherElements", 1)
add("gather_points", gather, "GatherND", 0)
add("scatter_rows", scatter, "ScatterND", 0)
add("scatter_elements_axis0", scatter, "ScatterElements", 0)
add("scatter_add_axis1", scatter, "ScatterElements", 1, reduction="add")


def resize(mode: str, scale: float, draw: Draw) -> Problem:
    image = draw.data(draw.image(2, draw.size(4, 64)))
    scales = Constant(np.array([1, 1, scale, scale], np.float32))
    return Problem("Resize", [image, None, scales], {"mode": mode}, fixed_axis=1)


add("resize_nearest_double", resize, "nearest", 2)
add("resize_nearest", resize, "nearest", 1.625)
add("resize_linear_double", resize, "linear", 2)
add("resize_linear_down", resize, "linear", 0.625)
add("resize_cubic", resize, "cubic", 1.625)


def attention(masked: bool, draw: Draw) -> Problem:
    heads, length = draw.size(2, 6), draw.size(20, 250)
    operands = [draw.data([1, heads, length, 64]) for _ in range(3)]
    mask = [draw.data([length, length])] if masked else []
    return Problem("Attention", operands + mask, fixed_axis=3)


add("attention", attention, False)
add("attention_masked", attention, True)


def elementwise(operator: str, dtypes: str, draw: Draw, **attributes: Any) -> Problem:
    shape = draw.shape(1)
    return Problem(operator, [draw.data(shape, dtype) for dtype in dtypes.split()], attributes)


def function(operator: str, low: float, high: float, arity: int, draw: Draw) -> Problem:
    shape = draw.shape(1)
    operands = [draw.random.uniform(low, high, shape).astype("f4") for _ in range(arity)]
    return Problem(operator, operands)


def broadcast(kept: list[int], draw: Draw, last: int = 0) -> Problem:
    shape = [*draw.shape(2), last] if last else draw.shape(3)
    other = [extent if axis in kept else 1 for axis, extent in enumerate(shape)]
    return Problem("Add", [draw.data(shape), draw.data(other)])


# The range of their operands, and how many they take.
FUNCTIONS = {
    "Abs Round Relu Exp Sin Cos Tan Atan Sinh Cosh Tanh Asinh Erf Sigmoid": (-4, 4, 1),
    "Gelu Softplus Mish Elu HardSwish": (-4, 4, 1),
    "Sqrt Log Reciprocal Acosh": (1, 100, 1),
    "Asin Acos Atanh": (-0.99, 0.99, 1),
    "Div Pow Max Less": (0.1, 4, 2),
}
for names, operands in FUNCTIONS.items():
    for name in names.split():
        add(name.lower(), function, name, *operands)
add("add_row", broadcast, [2])
add("add_column", broadcast, [1])
add("add_colour", broadcast, [2], last=3)
add("where", elementwise, "Where", "? f4 f4")
add("and_bool", elementwise, "And", "? ?")
add("div_f64", elementwise, "Div", "f8 f8")
add("exp_f64", elementwise, "Exp", "f8")
add("tanh_f16", elementwise, "Tanh", "f2")
add("mul_i64", elementwise, "Mul", "i8 i8")

TYPES = {"f16": "f2", "f32": "f4", "f64": "f8", "bool": "?"}
TYPES |= {f"{kind}{8 * size}": f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)}
for name, code in TYPES.items():
    if name != "bool":
        add(f"add_{name}", elementwise, "Add", f"{code} {code}")
for name in ["f16", "f64", "i32", "i64"]:
    with_operands(f"sum_{name}", "ReduceSum", integers(2), dtype=TYPES[name])
CASTS = "f32_f16 f16_f32 f32_f64 f64_f32 f32_i32 f32_i64 i64_f32 u8_f32 i32_u8 i64_bool"
for name in CASTS.split():
    source, result = (TYPES[part] for part in name.split("_"))
    to = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(result))
    add(f"cast_{name}", elementwise, "Cast", source, to=to)


def forest(trees: tuple[int, int], depth: int, samples: tuple[int, int], draw: Draw) -> Problem:
    """Complete trees, whose nodes are numbered level by level."""
    count, features = draw.size(*trees), draw.size(10, 50)
    branches = 2**depth - 1
    tree, node = np.divmod(np.arange(count * (2 * branches + 1)), 2 * branches + 1)
    leaf = node >= branches
    columns = {
        "nodes_treeids": tree,
        "nodes_nodeids": node,
        "nodes_modes": np.where(leaf, "LEAF", "BRANCH_LEQ"),
        "nodes_featureids": draw.indices(node.shape, features),
        "nodes_values": draw.data(node.shape),
        "nodes_truenodeids": np.where(leaf, 0, 2 * node + 1),
        "nodes_falsenodeids": np.where(leaf, 0, 2 * node + 2),
        "target_treeids": tree[leaf],
        "target_nodeids": node[leaf],
        "target_ids": 0 * node[leaf],
        "target_weights": draw.data(node[leaf].shape),
    }
    attributes = {name: column.tolist() for name, column in columns.items()} | {"n_targets": 1}
    data = draw.data([draw.size(*samples), features])
    return Problem("TreeEnsembleRegressor", [data], attributes, domain="ai.onnx.ml", fixed_axis=1)


add("trees_shallow", forest, (20, 200), 4, (30, 1000))
add("trees_deep", forest, (10, 50), 9, (30, 1000))
add("trees_few_samples", forest, (50, 500), 6, (2, 2))
