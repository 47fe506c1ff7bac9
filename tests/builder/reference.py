"""Writes reference.safetensors: the inputs of each case, and what PyTorch or NumPy makes of them.

Run it from this folder, with torch and safetensors installed, after adding a case.
"""

import math
import zlib

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

INF, NAN = math.inf, math.nan
ARRAYS = {}


class Random:
    """Stands for uniform f32 values that depend only on the case's name."""

    def __init__(self, *shape, low=-2.0, high=2.0, dtype=torch.float32):
        self.shape, self.low, self.high, self.dtype = shape, low, high, dtype

    def draw(self, generator):
        kind = torch.complex64 if self.dtype == torch.complex64 else torch.float32
        unit = torch.rand(self.shape, generator=generator, dtype=kind)
        return (unit * (self.high - self.low) + self.low).to(self.dtype)


R = Random


def positive(*shape):
    return R(*shape, low=0.3, high=2.5)


def c64(*shape):
    return R(*shape, dtype=torch.complex64)


def typed(dtype):
    return lambda values: torch.tensor(values, dtype=dtype)


f32, f64, i8, u8 = map(typed, [torch.float32, torch.float64, torch.int8, torch.uint8])
i32, i64, flags = map(typed, [torch.int32, torch.int64, torch.bool])


def long(x):
    return x.double() if x.is_floating_point() else x


def case(name, inputs, function, exact=False):
    """Floats are computed in f64 and rounded to the first float input's type, unless `exact`."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    inputs = [x.draw(generator) if isinstance(x, Random) else x for x in inputs]
    outputs = function(*(inputs if exact else map(long, inputs)))
    outputs = outputs if isinstance(outputs, (list, tuple)) else [outputs]
    short = next((x.dtype for x in inputs if x.is_floating_point()), torch.float32)
    for position, x in enumerate(inputs):
        ARRAYS[f"{name}/input{position:02}"] = x.clone().contiguous()
    for position, y in enumerate(map(torch.as_tensor, outputs)):
        y = y.to(short) if y.dtype == torch.float64 and not exact else y
        ARRAYS[f"{name}/output{position:02}"] = y.clone().contiguous()


def sources():
    a = torch.arange
    case("fill", [i32([2, 3]), f32(1.5)], lambda s, v: v.expand(2, 3))
    case("zeros_and_ones", [i8([[4, 5]])], lambda x: [
        torch.zeros(2, 0), torch.ones(3, dtype=torch.bool), x * 0, x * 0 + 1])
    case("constants", [], lambda: [
        i32([[1, 2], [3, 4]]), f32([0.5]), u8(7), flags([True, False]), f64(0.1)], True)
    case("range_of_constants", [], lambda: [
        a(4).int(), i32([5, 3, 1]), a(0).int(), a(0.5, 2, 0.5)])
    case("range_of_integers", [i32(5), i32(0), i32(-2)], lambda *s: a(*s).int())
    case("range_without_overflow", [i64(-(2**63)), i64(2**63 - 1), i64(2**62)],
         lambda *s: i64(list(range(*map(int, s)))))
    case("range_of_floats", [f32(1), f32(-1), f32(-0.3)],
         lambda *s: a(*s, dtype=torch.float64))
    case("range_of_extents", [R(7, 2)], lambda x: a(2, 7, 2).int())
    case("shape_queries", [R(2, 3, 4)], lambda x: [i32([2, 3, 4]), i32(3), i32(24)])
    case("one_hot", [i32([0, 2, -1, 3, -4])], lambda x: [
        f32([[1, 0, 0], [0, 0, 1], [0, 0, 1], [0, 0, 0], [0, 0, 0]]),
        i32([[5, -1, -1, -1, -1], [-1] * 5, [-1, 5, 5, -1, -1]])])
    case("cast_floats", [f32([1.9, -1.9, 3e9, -INF, NAN, 0, 1.01171875])], lambda x: [
        i32([1, -1, 2**31 - 1, -(2**31), 0, 0, 1]), x != 0, x.bfloat16(), x.half(),
        x.double(), u8([1, 0, 255, 0, 0, 0, 1])], True)
    case("cast_integers", [i32([300, -1, 0])], lambda x: [
        x.to(torch.uint8), x.long(), x.float(), x.bool().float(), x.cfloat()], True)
    case("cast_complex", [torch.tensor([1.5 + 2j, 1j, 0])], lambda z: [
        z.real, z.real.int(), z != 0])
    case("complex_parts", [R(2, 1), R(3)], lambda a, b: [
        torch.complex(a.float(), b.float()), a.expand(2, 3), b.expand(2, 3)])
    case("complex_arithmetic", [c64(2, 3), c64(3)], lambda a, b: [
        a + b, a - b, a * b, a / b, -a, a * a, a.abs(), a**b, a == b, a * 2])
    case("complex_extremes", [torch.tensor([3e30 + 4e30j, 0, -4])], lambda z: [
        f32([5e30, 0, 4]), z**0, torch.tensor([2e15 + 1e15j, 0, 2j])])
    case("complex_folds", [c64(2, 3), c64(3, 2)], lambda a, b: [
        a @ b, a.sum(0), a.prod(1), a.mean(), a.cumsum(1), a.cumprod(1)])
    case("complex_movement", [c64(2, 3), i32([2, 0])], lambda z, i: [
        z.T, z[:, i], torch.cat([z, z]), F.pad(z, (1, 0, 0, 0), value=1), z.flip(1),
        torch.where(z.real > 0, z, 0)])


def unary():
    for name in "neg square abs sign floor ceil round exp expm1 sin cos atan".split():
        case(name, [R(2, 5)], getattr(torch, name))
    for name in "sinh cosh tanh asinh erf sigmoid".split():
        case(name, [R(2, 5)], getattr(torch, name))
    for name in "reciprocal sqrt rsqrt log log1p".split():
        case(name, [positive(7)], getattr(torch, name))
    for name in "tan asin acos atanh".split():
        case(name, [R(7, low=-0.9, high=0.9)], getattr(torch, name))
    case("acosh", [R(7, low=1.1, high=9)], torch.acosh)
    activations = {
        "relu": F.relu, "elu": F.elu, "selu": F.selu, "softplus": F.softplus,
        "log_sigmoid": F.logsigmoid, "swish": F.silu, "mish": F.mish,
        "gelu": lambda x: F.gelu(x, approximate="tanh"),
    }
    for name, function in activations.items():
        case(name, [R(9, low=-4, high=4)], function)
    for name, x in [("activations_at_extremes", f32([-3e38, -100, 0, 100, 3e38])),
                    ("activations_in_f16", f32([-6e4, -9, 0.3, 20, 6e4]).half())]:
        case(name, [x], lambda x: [f(x) for f in activations.values()])
    case("rounding_ties", [f32([2.5, -2.5, 0.49999997, 8388609, INF])], lambda x: [
        x.round(), f32([3, -2, 0, 8388609, INF])])
    case("integer_unary", [i32([-3, 0, 4])], lambda x: [
        x, x, x, x, x.sign(), x.abs(), x.relu(), i32([-7, -7, 1])])
    case("near_zero", [f32([1e-20, -1e-10])], lambda x: [x.expm1() / x, x.log1p() / x])
    case("nan_stays", [f32([NAN, -1, 0, 2])], lambda x: [
        f32([NAN, -1, 0, 1]), x.clamp(0, 1), f32([NAN, 0.5, 0.5, 1]), x.relu()])
    case("scaled_pow", [positive(5)], lambda x: (2 * x + 1) ** 1.5)
    case("scaled_exp", [R(5)], lambda x: [3 ** (2 * x + 1), x.exp(), (x + 1).exp()])
    case("clip", [R(9)], lambda x: [x.clamp(-1, 0.5), x.clamp(0, 0.7)])
    case("leaky_relu", [R(9)], lambda x: F.leaky_relu(x, 0.2))
    case("prelu", [R(4, 3), R(3)], F.prelu)
    case("swish_with_beta", [R(5)], lambda x: x * (1.7 * x).sigmoid())
    case("identities", [R(3)], lambda x: [x, x])


def binary():
    pair = [R(2, 1, 3), R(4, 1)]
    for name in "add sub mul maximum minimum".split():
        case(name, pair, getattr(torch, name))
    case("div", [R(2, 3), positive(3)], torch.div)
    case("pow", [positive(2, 3), R(3)], torch.pow)
    case("squared_difference", pair, lambda a, b: (a - b) ** 2)
    case("float_division", [R(9, low=-9, high=9), R(9)], lambda a, b: [
        (a / b).floor(), a % b, a.fmod(b)])
    case("integer_division", [i32([-7, 7, -7, 7, 6]), i32([2, -2, -2, 2, -3])],
         lambda a, b: [a.div(b, rounding_mode="trunc"), a // b, a % b, a.fmod(b)])
    case("true_div", [i32([7, -1]), i32([2, 0])], lambda a, b: [
        a.double() / b, a.float() / b], True)
    case("div_no_nan", [f32([1, NAN, 3]), f32([0, 0, 2])], lambda a, b: f32([0, 0, 1.5]))
    case("integer_powers", [f32([-2, 0, -1]), i64([3, 0, 2**60 + 1])], lambda a, b: [
        f32([-8, 1, -1]), i64([27, 0, 1])])
    case("integers_wrap", [i8([127, -128]), i8([1, -1])], lambda a, b: [a + b, a * b])
    case("comparisons", [f32([1, 2, NAN, 3]), f32([2, 2, NAN, 1])], lambda a, b: [
        a == b, a != b, a < b, a <= b, a > b, a >= b, a.maximum(b), a.minimum(b)])
    case("logic", [flags([[True], [False]]), flags([True, False])], lambda a, b: [
        a & b, a | b, a ^ b, ~a, a | True, a == b])
    case("literals", [R(3)], lambda x: [
        1 - x, x / 2, 2.5 * x, (7 + x * 0).fmod(x), x + f64([1, 2, 3])])
    case("strict_forms", [positive(4), positive(4)], lambda a, b: [
        a + b, a - b, a * b, a / b, a**b, a % b, a.minimum(b), a.maximum(b), (a - b) ** 2,
        a == b, a != b, a < b, a <= b, a > b, a >= b])
    case("select", [flags([True, False, True]), R(2, 1), R(3)], torch.where)
    case("select_ignores_nan", [f32([-1, 4])], lambda x: f32([0, 2]))
    case("select_rows", [flags([True, False]), R(2, 2), R(2, 2)],
         lambda c, a, b: torch.where(c[:, None], a, b))
    case("add_n", [R(2, 3), R(3), R(2, 1)], lambda a, b, c: a + b + c)
    case("accumulate_n", [R(2, 3), R(2, 3)], lambda a, b: a + b + a)
    case("check_items", [i32([[1, 2], [3, 4], [5, 6]]), i32([[1, 2], [0, 4], [0, 0]])],
         lambda a, b: [(a == b).all(1), (a > b).all(1), (a >= b).all(1), flags([True] * 3)])
    case("broadcast_to_nothing", [R(1, 3), R(0, 1)], torch.add)


def reductions():
    x = [R(2, 3, 4)]
    case("reduce_sum", x, lambda x: [x.sum(), x.sum((0, 2), keepdim=True), x])
    case("reduce_prod", x, lambda x: [x.prod(1), x.prod(2).prod(0)])
    case("products_with_zeros", [f32([[2, 0, 3], [0, 0, 5]])], lambda x: [
        x.prod(1), x.cumprod(1), f32([[1, 2, 0], [1, 0, 0]])])
    case("reduce_mean", x, lambda x: x.mean(-1))
    case("reduce_extremes", x, lambda x: [x.amin(1), x.amax((0, 2))])
    case("reduce_integers", [i8([[100, 100, 101], [-7, 0, 0]])], lambda x: [
        i8([100, -2]), i8([45, -7]), (x > 0).sum(1).int(), (x > 0).all(1), (x < 0).any(1)])
    case("reduce_nothing", [R(2, 0)], lambda x: [
        x.sum(1), x.prod(1), x.mean(1), f32([INF] * 2), f32([-INF] * 2), i8([127] * 2),
        i8([-128] * 2), x.bool().all(1), x.bool().any(1), x.logsumexp(1)])
    case("reduce_nan", [f32([1, NAN, 3, NAN])], lambda x: [x.min(), x.max(), i32(1), i32(1)])
    case("long_f16_sum", [torch.ones(3000).half()], lambda x: [x.sum(), x.mean()])
    case("reduce_log_sum_exp", x, lambda x: x.logsumexp(1))
    case("log_sum_exp_extremes", [f32([[1000, 1000], [-INF, -INF], [INF, 0]])],
         lambda x: x.logsumexp(1))
    case("arg_extremes", [f32([[1, 5, 5], [2, 0, 0]])], lambda x: [
        x.argmax(1).int(), x.argmin(0).int(), x.argmin(1, keepdim=True)])
    case("moments", x, lambda x: [x.mean((0, 2)), x.var((0, 2), correction=0)])
    vector, matrix = torch.linalg.vector_norm, torch.linalg.matrix_norm
    case("vector_norms", x, lambda x: [
        vector(x), *(vector(x, order, 1) for order in [1, 2, INF, -INF])])
    case("matrix_norms", x, lambda x: [matrix(x, o, (2, 0)) for o in [1, INF, -INF, "fro"]])
    case("scalar_norm", [f32(-3e30)], torch.abs)
    case("masked_reduce", [R(2, 3, 2), i32([[1, 0, 1], [0, 1, 0]])], lambda x, m: [
        m.double() @ x, m.double() @ x / m.sum(1)[:, None]])
    case("masked_reduce_nothing", [f32([NAN, 2]), flags([[False, False], [False, True]])],
         lambda x, m: [f32([0, 2]), f32([NAN, 2])])
    case("cumsum", x, lambda x: [x.cumsum(1), x.flip(2).cumsum(2).flip(2) - x])
    case("cumprod", x, lambda x: [x.cumprod(2), x.flip(1).cumprod(1).flip(1) / x])
    case("running_maximum", x, lambda x: x.cummax(2).values)
    case("unsorted_segment_sum", [R(2, 5), i32([2, 0, 2, -1, 3])], lambda x, i: torch.stack(
        [x[:, 1], x[:, 0] * 0, x[:, 0] + x[:, 2]], 1))
    case("sorting", [R(2, 5)], lambda x: [x.sort(1).values, *x.topk(2)])


def movement():
    x = [R(2, 3, 4)]
    case("reshape", x, lambda x: [x.reshape(4, -1), x.reshape(2, -1, 2), x.flatten(),
         x.reshape(6, 4), x.reshape(4, 3, 2), x.reshape(1, 2, 3, 4), x, x[0, 0, 0]])
    case("reshape_at_run_time", [*x, i64([3, -1, 2])], lambda x, s: x.reshape(3, -1, 2))
    case("expand_and_squeeze", [R(2, 1, 3)], lambda x: [x[..., None], x[None], x[:, 0]])
    case("squeeze_all", [R(2, 1, 3, 1)], lambda x: [x.squeeze()] * 2)
    case("transpose", x, lambda x: [x.permute(2, 1, 0), x.permute(1, 2, 0)])
    case("reverse", x, lambda x: [x.flip(0, 1, 2), x.flip(2)])
    case("broadcast_to", [R(3, 1)], lambda x: x.expand(2, 3, 4))
    case("tile", [R(2, 3)], lambda x: [x.tile(2, 3), x.tile(1, 2), x.tile(0, 1)])
    case("concat", [R(2, 3), R(2, 1), R(0)], lambda a, b, c: torch.cat([c, a, b], -1))
    case("stack", [R(2, 3), R(2, 3)], lambda a, b: [torch.stack([a, b], 1), *a.unbind(1)])
    case("split", x, lambda x: x.tensor_split([1, 1, 3], 2))
    case("slice", x, lambda x: [x[1:, :2], x[:, 1:, 1:3]])
    case("slice_at_run_time", [*x, i32([1, 1]), i32([-1, 1])], lambda x, b, s: x[1:, 1:2])
    case("strided_slice", [R(5, 7)], lambda x: [
        x[1:-1:2, -100:100:3], x.numpy()[-2::-1, 5:0:-2].copy(), x[3:1],
        x.numpy()[::-(2**62), :].copy()])
    case("strided_slice_at_run_time", [R(5, 7), i64([-2, 1]), i64([-(2**63), 2**63 - 1]),
         i64([-2, 3])], lambda x, *_: x.numpy()[-2::-2, 1::3].copy())
    case("pad", [R(2, 3), f32(1.5)], lambda x, v: F.pad(x, (0, 2, 1, 0), value=1.5))
    case("gather", [*x, i32([[2, -1], [0, 2]])], lambda x, i: [x[:, i], x[..., -1], x[[1, 1]]])
    case("gather_elements", [R(3, 4), i64([[3, 3], [0, 1]])], lambda x, i: x.gather(1, i))
    case("embedding", [i32([[1, 0, 5]]), R(6, 2), R(2, 3, 4)], lambda i, a, b: [
        a[i], b.reshape(6, 4)[i], b.reshape(6, 4).T[[1, 2]]])

    def scatter(x, i, u):
        replaced = x.clone()
        for row, update in zip(i, u):
            replaced[row] = update
        index = i.long()[:, None].expand(3, 2)
        kinds = ["sum", "prod", "amin", "amax"]
        return [replaced, *(x.scatter_reduce(0, index, u, kind) for kind in kinds)]

    case("scatter", [R(4, 2), i32([1, 3, 1]), R(3, 2)], scatter)
    case("dynamic_stitch", [i32([[3], [0]]), i64(0), R(2, 1, 2), R(2)], lambda i, j, a, b:
         torch.stack([b, b * 0, b * 0, a[0, 0]]))

    def copy(source, target, index):
        flat, result = source.flatten(), target.flatten().clone()
        for item in range(2):
            start = item * 6 + index[item, 0] * 2 + 1
            result[item * 2 + 1 : item * 2 + 4] = flat[start : start + 3]
        return [result.reshape(2, 4), source]

    case("copy", [R(2, 6), R(2, 4), i32([[1, 9], [0, 9]])], copy)
    case("nchwc8", [R(16, 2, 3)], lambda x: [
        x.reshape(1, 2, 8, 2, 3).permute(0, 1, 3, 4, 2), x[None]])
    case("sparse_tensor", [i64([[0, 1], [1, 2], [0, 1]]), f32([0.5, 2, 1]), i64([2, 3])],
         lambda *_: [f32([[0, 1.5, 0], [0, 0, 2]]), i32([[0, 1, 0], [0, 0, 2]])])
    case("indexed_slices", [R(3, 2), i64([2, 0, 2])], lambda v, i: [
        torch.zeros(4, 2).double().index_add(0, i, v), i32([0, 1, 2]), i32([3, 2]),
        i64([0, 1, 2])])


def products():
    case("matmul", [R(2, 1, 3, 4), R(5, 4, 2)], torch.matmul)
    case("matmul_shared_weight", [R(2, 3, 3, 4), R(2, 1, 4, 2)], torch.matmul)
    case("matmul_transposed", [R(4, 3), R(2, 4)], lambda a, b: a.T @ b.T)
    case("matmul_vectors", [R(4), R(2, 4, 4)], lambda v, m: [v @ m, m @ v, v @ v, m[0] @ v])
    case("matmul_without_depth", [R(2, 0), R(0, 3)], torch.matmul)
    case("matmul_integers", [i8([[100, 3]]), i8([[2], [-1]])], lambda a, b: [
        a @ b, a.long() @ b.long()])
    case("matmul_bf16", [R(3, 40, dtype=torch.bfloat16), R(40, 2, dtype=torch.bfloat16)],
         torch.matmul)
    case("fully_connected", [R(2, 3, 4), R(4, 5), R(5)], lambda x, w, b: x @ w + b)


def first(x):
    return x.permute(0, 3, 1, 2)


def last(x):
    return x.permute(0, 2, 3, 1)


def conv(x, w, pads=(0, 0, 0, 0), **options):
    return last(F.conv2d(F.pad(first(x), pads), w.permute(3, 2, 0, 1), **options))


def images():
    pair = [R(2, 5, 6, 2), R(3, 2, 2, 3)]
    case("conv2d", [*pair, R(3)], lambda x, w, b: [conv(x, w, bias=b), conv(x[:1], w)[0]])
    case("conv2d_same", pair, lambda x, w: conv(x, w, (0, 1, 1, 1), stride=(2, 1)))
    case("conv2d_rounding", pair, lambda x, w: [
        conv(x, w, (1, 0, 0, 1), stride=2), conv(x, w, (1, 1, 0, 2), stride=2),
        conv(x, w, (1, 1, 1, 1), stride=3), conv(x, w, (1, 1, 1, 1), stride=2)])
    case("conv2d_grouped", [R(2, 4, 8, 7), R(6, 2, 2, 3)], lambda x, w: F.conv2d(
        x, w, stride=(3, 2), dilation=2, groups=2))
    case("conv1d", [R(2, 7, 2), R(3, 2, 4)], lambda x, w: F.conv1d(
        x.mT, w.permute(2, 1, 0), padding=2, dilation=2).mT)
    case("depthwise_conv2d", pair, lambda x, w: conv(x, w.reshape(3, 2, 1, 6), groups=2))

    def adjoint(x, w, shape, pads, stride):
        image = torch.zeros(shape, dtype=x.dtype, requires_grad=True)
        return torch.autograd.grad(conv(image, w, pads, stride=stride), image, x)[0]

    case("conv2d_transpose", [R(2, 3, 2, 3), R(3, 2, 2, 3)], lambda x, w: [
        adjoint(x, w, (2, 5, 4, 2), (0, 0, 1, 1), 2),
        adjoint(x, w, (2, 10, 7, 2), (0, 0, 0, 0), 3)])
    case("transposed_in_three_axes", [R(1, 4, 2, 3, 2), R(4, 2, 2, 3, 2)],
         lambda x, w: F.conv_transpose3d(x, w, stride=(2, 1, 3), padding=(1, 2, 0),
         output_padding=(1, 0, 2), groups=2, dilation=(3, 2, 1)))
    x = [R(2, 5, 6, 2)]
    case("max_pool2d", x, lambda x: [last(F.max_pool2d(first(x), 2)),
         last(F.max_pool2d(first(x), 3, 2, 1, ceil_mode=True))])
    case("avg_pool2d", x, lambda x: [last(F.avg_pool2d(first(x), (2, 3))),
         last(F.avg_pool2d(first(x), 3, 1, 1, count_include_pad=False))])
    case("pools_of_padding", [f32([[[2], [NAN]]])], lambda x: [
        f32([[[-INF], [2], [NAN]]]), f32([[[NAN], [2], [NAN]]])])

    def resized(x, size, pick):
        for axis, new in zip([1, 2], size):
            old = x.shape[axis]
            x = torch.as_tensor(np.apply_along_axis(pick, axis, x.numpy(), old, new))
        return x

    def blend(line, old, new):
        return np.interp(np.arange(new) * old / new, np.arange(old), line)

    def nearest(line, old, new):
        return line[np.floor(np.arange(new) * (old - 1) / (new - 1) + 0.5).astype(int)]

    case("resize_bilinear", x, lambda x: [resized(x, (8, 4), blend),
         last(F.interpolate(first(x), (3, 11), mode="bilinear", align_corners=True))])
    case("resize_nearest", x, lambda x: [
        last(F.interpolate(first(x), (8, 4))), resized(x, (9, 3), nearest)])


def norms():
    x = R(2, 4, 3, 2)
    case("softmax", [x], lambda x: [x.softmax(-1), x.softmax(1), x.log_softmax(2)])
    case("softmax_extremes", [f32([1000, 999, -INF])], lambda x: [
        x.softmax(0), x.log_softmax(0)])
    case("batch_norm", [x, R(4), positive(4), R(4), R(4)], lambda x, m, v, s, o: [
        F.batch_norm(x, m, v, s, o, eps=1e-4), (x - 1) / (v[:, None, None] + 1e-3).sqrt()])
    case("channel_scale", [x, R(4), R(4)], lambda x, g, b: [
        x * g[:, None, None] + b[:, None, None], x[0] * g[:, None, None]])
    case("layer_norm", [R(3, 5), R(5), R(5)], lambda x, g, b: F.layer_norm(x, [5], g, b, 1e-12))
    case("layer_norm_far_from_zero", [f32([10000, 10001, 10002])],
         lambda x: F.layer_norm(x, [3], eps=1e-12))
    case("group_norm", [x, R(4), R(4)], lambda x, g, b: F.group_norm(x, 2, g, b, 1e-6))
    case("l2_normalize", [x], lambda x: F.normalize(x, dim=1))
    case("l2_normalize_zeros", [f32([0, 0])], lambda x: [x / 0, x])
    case("local_response_norm", [R(1, 2, 2, 6)], lambda x: last(
        F.local_response_norm(first(x), 3, alpha=3 * 0.5, beta=0.75, k=2)))
    case("softmax_cross_entropy", [positive(3, 4), R(3, 4)],
         lambda y, x: F.cross_entropy(x, y, reduction="none"))
    case("cross_entropy_of_impossible_class", [f32([0, 1]), f32([-INF, 3])], lambda *_: f32(0))
    case("sigmoid_cross_entropy", [positive(4), R(3, 4)], lambda y, x:
         F.binary_cross_entropy_with_logits(x, y.expand(3, 4), reduction="none"))


def attention():
    case("attention_padding_bias", [i32([[1, 1, 0], [1, 0, 0]])], lambda m: -10000 * f32(
        [[[[0, 0, 1], [0, 0, 1]]] * 2, [[[0, 1, 1], [1, 1, 1]]] * 2]))
    seen = [[[1] * 4] * 2, [[0, 1, 1, 0], [0, 0, 1, 1]], [[1, 1, 1, 0], [1] * 4],
            [[1, 1, 1, 0], [0, 1, 1, 1]]]
    case("attention_mask", [R(3, 2, 4)], lambda x: [x.where(flags(s), -9) for s in seen])
    case("relative_shift", [f32([[[1], [2], [3]], [[4], [5], [6]]])], lambda x: [
        f32([[2, 3, 0], [4, 5, 6]])[..., None], f32([[3, 4], [5, 6]])[..., None]])
    case("relative_position_embedding", [R(2, 5), R(3, 2)], lambda x, t: [
        t[1:], F.pad(t, (0, 0, 2, 0))])


def lstm(x, state, w, b, projection=None, projection_bias=0, zoneout=(0, 0)):
    """PyTorch's cell, with the gates reordered and the forget bias of 1 added."""
    width = len(w) // 4
    c, h = state[:, :width], state[:, width:]
    order = torch.arange(4 * width).reshape(4, width)[[0, 2, 1, 3]].flatten()
    bias = (b + f64([0, 0, 1, 0]).repeat_interleave(width))[order]
    zeros = torch.zeros(4 * width, width).double()
    output, cell = torch.lstm_cell(torch.cat([x, h], 1), (c * 0, c), w[order], zeros, bias, bias * 0)
    if projection is not None:
        output = output @ projection.T + projection_bias
    return output, torch.cat([cell.lerp(c, zoneout[0]), output.lerp(h, zoneout[1])], 1)


def gru_after(x, h, w, b):
    width, split = h.shape[1], x.shape[1]
    order = torch.arange(3 * width).reshape(3, width)[[1, 0, 2]].flatten()
    inner = F.pad(b[3 * width :], (2 * width, 0))
    return [torch.gru_cell(x, h, w[order, :split], w[order, split:], b[order], inner)] * 2


def gru_before(x, h, w, b):
    (wz, wr, wn), (bz, br, bn) = w.chunk(3), b.chunk(3)
    both = torch.cat([x, h], 1)
    z, r = (both @ wz.T + bz).sigmoid(), (both @ wr.T + br).sigmoid()
    return [z * h + (1 - z) * (torch.cat([x, r * h], 1) @ wn.T + bn).tanh()] * 2


def unrolled(cell, xs, state, *parameters):
    outputs = []
    for x in xs.unbind(1):
        output, state = cell(x, state, *parameters)
        outputs.append(output)
    return torch.stack(outputs, 1), state


def recurrent():
    case("lstm_cell", [R(2, 3), R(2, 4), R(8, 5), R(8)], lstm)
    case("lstm_cell_projected", [R(2, 3), R(2, 5), R(8, 6), R(8), R(3, 2), R(3)],
         lambda *a: lstm(*a, zoneout=(0.25, 0.5)))
    case("gru_cell", [R(2, 3), R(2, 2), R(6, 5), R(6)], gru_before)
    case("gru_cell_linear_before_reset", [R(2, 3), R(2, 2), R(6, 5), R(8)], gru_after)
    case("rnn", [R(2, 4, 3), R(2, 4), R(8, 5), R(8)], lambda *a: unrolled(lstm, *a))
    case("rnn_of_one_item", [R(4, 3), R(6, 5)], lambda x, w: unrolled(
        gru_before, x[None], x.new_zeros(1, 2), w, x.new_zeros(6)))
    case("rnn_of_no_steps", [R(2, 0, 3), R(2, 4), R(8, 5)], lambda x, s, w: [x[..., :2], s])

    def both_ways(x, forward, backward):
        a, s = unrolled(gru_after, x, x.new_zeros(2, 2), forward, x.new_zeros(8))
        b, t = unrolled(gru_after, x.flip(1), x.new_zeros(2, 1), backward, x.new_zeros(4))
        return torch.cat([a, b.flip(1)], 2), torch.cat([s, t], 1)

    case("bidirectional_rnn", [R(2, 3, 3), R(6, 5), R(3, 4)], both_ways)
    case("sequence_lengths", [R(3, 2, 1), i32([3, 1])], lambda x, n: [
        (live := x * f64([[1, 1], [1, 0], [1, 0]])[..., None]).flip(0).cumsum(0).flip(0),
        live.sum(0)])


def control():
    case("cond", [flags(True), R(3), R(3)], lambda c, a, b: [a * b, a.sin()])
    case("cond_of_two_shapes", [flags(False), R(4)], lambda c, x: x[1:] ** 2)
    case("while_loop", [f32([1.1, 0.7]), i32(3)], lambda x, n: [n, x**4])
    case("while_loop_that_grows", [R(2), i32(3)], lambda x, n: torch.cat(
        [x, x * x, x**3, x**4]))
    case("while_loop_that_never_runs", [R(2), i32(0)], lambda x, n: [n, x])
    case("scan", [R(4, 2), R(2)], lambda xs, w: [(xs * w).prod(0), (xs * w).cumprod(0)])
    case("nested_control", [R(3, 4)], lambda x: x.where(x > 0, x * x).sum())
    case("gather_in_a_loop", [R(4, 2), i32([3, 0, 3])], lambda t, i: t[i].prod(0))


def training():
    def steps(make):
        def run(start, target):
            weight = start.clone().requires_grad_()
            optimizer = make([weight])
            for _ in range(4):
                optimizer.zero_grad()
                ((weight[[2, 0, 2]] - target) ** 2).sum().backward()
                optimizer.step()
            return weight.detach()

        return run

    inputs = [R(4, 2), R(3, 2)]
    case("sgd", inputs, steps(lambda w: torch.optim.SGD(w, 0.1)))
    case("sgd_with_momentum", inputs, steps(lambda w: torch.optim.SGD(w, 0.1, 0.9)))
    case("adam", inputs, steps(lambda w: torch.optim.Adam(w, 0.1)))


for group in [sources, unary, binary, reductions, movement, products, images, norms,
              attention, recurrent, control, training]:
    group()
save_file(ARRAYS, "reference.safetensors")
