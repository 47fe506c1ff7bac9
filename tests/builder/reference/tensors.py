"""Sources, elementwise operators, reductions, movement and products."""

import torch
import torch.nn.functional as F

from .case import INF, NAN, R, c64, case, f32, f64, flags, i8, i32, i64, positive, u8


def sources():
    a = torch.arange
    case("fill", [i32([2, 3]), f32(1.5)], lambda s, v: v.expand(2, 3))
    case(
        "zeros_and_ones",
        [i8([[4, 5]])],
        lambda x: [torch.zeros(2, 0), torch.ones(3, dtype=torch.bool), x * 0, x * 0 + 1],
    )
    case(
        "constants",
        [],
        lambda: [i32([[1, 2], [3, 4]]), f32([0.5]), u8(7), flags([True, False]), f64(0.1)],
        True,
    )
    case("range_of_constants", [], lambda: [a(4).int(), i32([5, 3, 1]), a(0).int(), a(0.5, 2, 0.5)])
    case("range_of_integers", [i32(5), i32(0), i32(-2)], lambda *s: a(*s).int())
    case(
        "range_without_overflow",
        [i64(-(2**63)), i64(2**63 - 1), i64(2**62)],
        lambda *s: i64(list(range(*map(int, s)))),
    )
    case("range_of_floats", [f32(1), f32(-1), f32(-0.3)], lambda *s: a(*s, dtype=torch.float64))
    case("range_of_extents", [R(7, 2)], lambda x: a(2, 7, 2).int())
    case("shape_queries", [R(2, 3, 4)], lambda x: [i32([2, 3, 4]), i32(3), i32(24)])
    case(
        "one_hot",
        [i32([0, 2, -1, 3, -4])],
        lambda x: [
            f32([[1, 0, 0], [0, 0, 1], [0, 0, 1], [0, 0, 0], [0, 0, 0]]),
            i32([[5, -1, -1, -1, -1], [-1] * 5, [-1, 5, 5, -1, -1]]),
        ],
    )
    case(
        "cast_floats",
        [f32([1.9, -1.9, 3e9, -INF, NAN, 0, 1.01171875])],
        lambda x: [
            i32([1, -1, 2**31 - 1, -(2**31), 0, 0, 1]),
            x != 0,
            x.bfloat16(),
            x.half(),
            x.double(),
            u8([1, 0, 255, 0, 0, 0, 1]),
        ],
        True,
    )
    case(
        "cast_integers",
        [i32([300, -1, 0])],
        lambda x: [x.to(torch.uint8), x.long(), x.float(), x.bool().float(), x.cfloat()],
        True,
    )
    case(
        "cast_complex", [torch.tensor([1.5 + 2j, 1j, 0])], lambda z: [z.real, z.real.int(), z != 0]
    )
    case(
        "complex_parts",
        [R(2, 1), R(3)],
        lambda a, b: [torch.complex(a.float(), b.float()), a.expand(2, 3), b.expand(2, 3)],
    )
    case(
        "complex_arithmetic",
        [c64(2, 3), c64(3)],
        lambda a, b: [a + b, a - b, a * b, a / b, -a, a * a, a.abs(), a**b, a == b, a * 2],
    )
    case(
        "complex_extremes",
        [torch.tensor([3e30 + 4e30j, 0, -4])],
        lambda z: [f32([5e30, 0, 4]), z**0, torch.tensor([2e15 + 1e15j, 0, 2j])],
    )
    case(
        "complex_folds",
        [c64(2, 3), c64(3, 2)],
        lambda a, b: [a @ b, a.sum(0), a.prod(1), a.mean(), a.cumsum(1), a.cumprod(1)],
    )
    case(
        "complex_movement",
        [c64(2, 3), i32([2, 0])],
        lambda z, i: [
            z.T,
            z[:, i],
            torch.cat([z, z]),
            F.pad(z, (1, 0, 0, 0), value=1),
            z.flip(1),
            torch.where(z.real > 0, z, 0),
        ],
    )


def unary():
    for name in [
        "neg",
        "square",
        "abs",
        "sign",
        "floor",
        "ceil",
        "round",
        "exp",
        "expm1",
        "sin",
        "cos",
        "atan",
    ]:
        case(name, [R(2, 5)], getattr(torch, name))
    for name in ["sinh", "cosh", "tanh", "asinh", "erf", "sigmoid"]:
        case(name, [R(2, 5)], getattr(torch, name))
    for name in ["reciprocal", "sqrt", "rsqrt", "log", "log1p"]:
        case(name, [positive(7)], getattr(torch, name))
    for name in ["tan", "asin", "acos", "atanh"]:
        case(name, [R(7, low=-0.9, high=0.9)], getattr(torch, name))
    case("acosh", [R(7, low=1.1, high=9)], torch.acosh)
    activations = {
        "relu": F.relu,
        "elu": F.elu,
        "selu": F.selu,
        "softplus": F.softplus,
        "log_sigmoid": F.logsigmoid,
        "swish": F.silu,
        "mish": F.mish,
        "gelu": lambda x: F.gelu(x, approximate="tanh"),
    }
    for name, function in activations.items():
        case(name, [R(9, low=-4, high=4)], function)
    for name, x in [
        ("activations_at_extremes", f32([-3e38, -100, 0, 100, 3e38])),
        ("activations_in_f16", f32([-6e4, -9, 0.3, 20, 6e4]).half()),
    ]:
        case(name, [x], lambda x: [f(x) for f in activations.values()])
    case(
        "rounding_ties",
        [f32([2.5, -2.5, 0.49999997, 8388609, INF])],
        lambda x: [x.round(), f32([3, -2, 0, 8388609, INF])],
    )
    case(
        "integer_unary",
        [i32([-3, 0, 4])],
        lambda x: [x, x, x, x, x.sign(), x.abs(), x.relu(), i32([-7, -7, 1])],
    )
    case("near_zero", [f32([1e-20, -1e-10])], lambda x: [x.expm1() / x, x.log1p() / x])
    case(
        "nan_stays",
        [f32([NAN, -1, 0, 2])],
        lambda x: [f32([NAN, -1, 0, 1]), x.clamp(0, 1), f32([NAN, 0.5, 0.5, 1]), x.relu()],
    )
    case("scaled_pow", [positive(5)], lambda x: (2 * x + 1) ** 1.5)
    case("scaled_exp", [R(5)], lambda x: [3 ** (2 * x + 1), x.exp(), (x + 1).exp()])
    case("clip", [R(9)], lambda x: [x.clamp(-1, 0.5), x.clamp(0, 0.7)])
    case("leaky_relu", [R(9)], lambda x: F.leaky_relu(x, 0.2))
    case("prelu", [R(4, 3), R(3)], F.prelu)
    case("swish_with_beta", [R(5)], lambda x: x * (1.7 * x).sigmoid())
    case("identities", [R(3)], lambda x: [x, x])


def binary():
    pair = [R(2, 1, 3), R(4, 1)]
    for name in ["add", "sub", "mul", "maximum", "minimum"]:
        case(name, pair, getattr(torch, name))
    case("div", [R(2, 3), positive(3)], torch.div)
    case("pow", [positive(2, 3), R(3)], torch.pow)
    case("squared_difference", pair, lambda a, b: (a - b) ** 2)
    case(
        "float_division",
        [R(9, low=-9, high=9), R(9)],
        lambda a, b: [(a / b).floor(), a % b, a.fmod(b)],
    )
    case(
        "integer_division",
        [i32([-7, 7, -7, 7, 6]), i32([2, -2, -2, 2, -3])],
        lambda a, b: [a.div(b, rounding_mode="trunc"), a // b, a % b, a.fmod(b)],
    )
    case(
        "true_div", [i32([7, -1]), i32([2, 0])], lambda a, b: [a.double() / b, a.float() / b], True
    )
    case("div_no_nan", [f32([1, NAN, 3]), f32([0, 0, 2])], lambda a, b: f32([0, 0, 1.5]))
    case(
        "integer_powers",
        [f32([-2, 0, -1]), i64([3, 0, 2**60 + 1])],
        lambda a, b: [f32([-8, 1, -1]), i64([27, 0, 1]), a**3],
    )
    case("integers_wrap", [i8([127, -128]), i8([1, -1])], lambda a, b: [a + b, a * b])
    case(
        "comparisons",
        [f32([1, 2, NAN, 3]), f32([2, 2, NAN, 1])],
        lambda a, b: [a == b, a != b, a < b, a <= b, a > b, a >= b, a.maximum(b), a.minimum(b)],
    )
    case(
        "logic",
        [flags([[True], [False]]), flags([True, False])],
        lambda a, b: [a & b, a | b, a ^ b, ~a, a | True, a == b],
    )
    case(
        "literals",
        [R(3)],
        lambda x: [1 - x, x / 2, 2.5 * x, (7 + x * 0).fmod(x), x + f64([1, 2, 3])],
    )
    case(
        "strict_forms",
        [positive(4), positive(4)],
        lambda a, b: [
            a + b,
            a - b,
            a * b,
            a / b,
            a**b,
            a % b,
            a.minimum(b),
            a.maximum(b),
            (a - b) ** 2,
            a == b,
            a != b,
            a < b,
            a <= b,
            a > b,
            a >= b,
        ],
    )
    case("select", [flags([True, False, True]), R(2, 1), R(3)], torch.where)
    case("select_ignores_nan", [f32([-1, 4])], lambda x: f32([0, 2]))
    case(
        "select_rows",
        [flags([True, False]), R(2, 2), R(2, 2)],
        lambda c, a, b: torch.where(c[:, None], a, b),
    )
    case("add_n", [R(2, 3), R(3), R(2, 1)], lambda a, b, c: a + b + c)
    case("accumulate_n", [R(2, 3), R(2, 3)], lambda a, b: a + b + a)
    case(
        "check_items",
        [i32([[1, 2], [3, 4], [5, 6]]), i32([[1, 2], [0, 4], [0, 0]])],
        lambda a, b: [(a == b).all(1), (a > b).all(1), (a >= b).all(1), flags([True] * 3)],
    )
    case("broadcast_to_nothing", [R(1, 3), R(0, 1)], torch.add)


def reductions():
    x = [R(2, 3, 4)]
    case("reduce_sum", x, lambda x: [x.sum(), x.sum((0, 2), keepdim=True), x])
    case("reduce_prod", x, lambda x: [x.prod(1), x.prod(2).prod(0)])
    case(
        "products_with_zeros",
        [f32([[2, 0, 3], [0, 0, 5]])],
        lambda x: [x.prod(1), x.cumprod(1), f32([[1, 2, 0], [1, 0, 0]])],
    )
    case("reduce_mean", x, lambda x: x.mean(-1))
    case("reduce_extremes", x, lambda x: [x.amin(1), x.amax((0, 2))])
    case(
        "reduce_integers",
        [i8([[100, 100, 101], [-7, 0, 0]])],
        lambda x: [
            i8([100, -2]),
            i8([45, -7]),
            (x > 0).sum(1).int(),
            (x > 0).all(1),
            (x < 0).any(1),
        ],
    )
    case(
        "reduce_nothing",
        [R(2, 0)],
        lambda x: [
            x.sum(1),
            x.prod(1),
            x.mean(1),
            f32([INF] * 2),
            f32([-INF] * 2),
            i8([127] * 2),
            i8([-128] * 2),
            x.bool().all(1),
            x.bool().any(1),
            x.logsumexp(1),
        ],
    )
    case("reduce_nan", [f32([1, NAN, 3, NAN])], lambda x: [x.min(), x.max(), i32(1), i32(1)])
    case("long_f16_sum", [torch.ones(3000).half()], lambda x: [x.sum(), x.mean()])
    case("reduce_log_sum_exp", x, lambda x: x.logsumexp(1))
    case(
        "log_sum_exp_extremes",
        [f32([[1000, 1000], [-INF, -INF], [INF, 0]])],
        lambda x: x.logsumexp(1),
    )
    case(
        "arg_extremes",
        [f32([[1, 5, 5], [2, 0, 0]])],
        lambda x: [x.argmax(1).int(), x.argmin(0).int(), x.argmin(1, keepdim=True)],
    )
    case("moments", x, lambda x: [x.mean((0, 2)), x.var((0, 2), correction=0)])
    vector, matrix = torch.linalg.vector_norm, torch.linalg.matrix_norm
    case(
        "vector_norms",
        x,
        lambda x: [vector(x), *(vector(x, order, 1) for order in [1, 2, INF, -INF])],
    )
    case("matrix_norms", x, lambda x: [matrix(x, o, (2, 0)) for o in [1, INF, -INF, "fro"]])
    case("scalar_norm", [f32(-3e30)], torch.abs)
    case(
        "masked_reduce",
        [R(2, 3, 2), i32([[1, 0, 1], [0, 1, 0]])],
        lambda x, m: [m.double() @ x, m.double() @ x / m.sum(1)[:, None]],
    )
    case(
        "masked_reduce_nothing",
        [f32([NAN, 2]), flags([[False, False], [False, True]])],
        lambda x, m: [f32([0, 2]), f32([NAN, 2])],
    )
    case("cumsum", x, lambda x: [x.cumsum(1), x.flip(2).cumsum(2).flip(2) - x])
    case("cumprod", x, lambda x: [x.cumprod(2), x.flip(1).cumprod(1).flip(1) / x])
    case("running_maximum", x, lambda x: x.cummax(2).values)
    case(
        "unsorted_segment_sum",
        [R(2, 5), i32([2, 0, 2, -1, 3])],
        lambda x, i: torch.stack([x[:, 1], x[:, 0] * 0, x[:, 0] + x[:, 2]], 1),
    )
    case("sorting", [R(2, 5)], lambda x: [x.sort(1).values, *x.topk(2)])


def movement():
    x = [R(2, 3, 4)]
    case(
        "reshape",
        x,
        lambda x: [
            x.reshape(4, -1),
            x.reshape(2, -1, 2),
            x.flatten(),
            x.reshape(6, 4),
            x.reshape(4, 3, 2),
            x.reshape(1, 2, 3, 4),
            x,
            x[0, 0, 0],
        ],
    )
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
    case(
        "strided_slice",
        [R(5, 7)],
        lambda x: [
            x[1:-1:2, -100:100:3],
            x.numpy()[-2::-1, 5:0:-2].copy(),
            x[3:1],
            x.numpy()[:: -(2**62), :].copy(),
        ],
    )
    case(
        "strided_slice_at_run_time",
        [R(5, 7), i64([-2, 1]), i64([-(2**63), 2**63 - 1]), i64([-2, 3])],
        lambda x, *_: x.numpy()[-2::-2, 1::3].copy(),
    )
    case("pad", [R(2, 3), f32(1.5)], lambda x, v: F.pad(x, (0, 2, 1, 0), value=1.5))
    case("gather", [*x, i32([[2, -1], [0, 2]])], lambda x, i: [x[:, i], x[..., -1], x[[1, 1]]])
    case("gather_elements", [R(3, 4), i64([[3, 3], [0, 1]])], lambda x, i: x.gather(1, i))
    case(
        "embedding",
        [i32([[1, 0, 5]]), R(6, 2), R(2, 3, 4)],
        lambda i, a, b: [a[i], b.reshape(6, 4)[i], b.reshape(6, 4).T[[1, 2]]],
    )

    def scatter(x, i, u):
        replaced = x.clone()
        for row, update in zip(i, u, strict=False):
            replaced[row] = update
        index = i.long()[:, None].expand(3, 2)
        kinds = ["sum", "prod", "amin", "amax"]
        return [replaced, *(x.scatter_reduce(0, index, u, kind) for kind in kinds)]

    case("scatter", [R(4, 2), i32([1, 3, 1]), R(3, 2)], scatter)
    case(
        "dynamic_stitch",
        [i32([[3], [0]]), i64(0), R(2, 1, 2), R(2)],
        lambda i, j, a, b: torch.stack([b, b * 0, b * 0, a[0, 0]]),
    )

    def copy(source, target, index):
        flat, result = source.flatten(), target.flatten().clone()
        for item in range(2):
            start = item * 6 + index[item, 0] * 2 + 1
            result[item * 2 + 1 : item * 2 + 4] = flat[start : start + 3]
        return [result.reshape(2, 4), source]

    case("copy", [R(2, 6), R(2, 4), i32([[1, 9], [0, 9]])], copy)
    case(
        "nchwc8",
        [R(16, 2, 3)],
        lambda x: [x.reshape(1, 2, 8, 2, 3).permute(0, 1, 3, 4, 2), x[None]],
    )
    case(
        "sparse_tensor",
        [i64([[0, 1], [1, 2], [0, 1]]), f32([0.5, 2, 1]), i64([2, 3])],
        lambda *_: [f32([[0, 1.5, 0], [0, 0, 2]]), i32([[0, 1, 0], [0, 0, 2]])],
    )
    case(
        "indexed_slices",
        [R(3, 2), i64([2, 0, 2])],
        lambda v, i: [
            torch.zeros(4, 2).double().index_add(0, i, v),
            i32([0, 1, 2]),
            i32([3, 2]),
            i64([0, 1, 2]),
        ],
    )


def products():
    case("matmul", [R(2, 1, 3, 4), R(5, 4, 2)], torch.matmul)
    case("matmul_shared_weight", [R(2, 3, 3, 4), R(2, 1, 4, 2)], torch.matmul)
    case("matmul_transposed", [R(4, 3), R(2, 4)], lambda a, b: a.T @ b.T)
    case("matmul_vectors", [R(4), R(2, 4, 4)], lambda v, m: [v @ m, m @ v, v @ v, m[0] @ v])
    case("matmul_without_depth", [R(2, 0), R(0, 3)], torch.matmul)
    case(
        "matmul_integers",
        [i8([[100, 3]]), i8([[2], [-1]])],
        lambda a, b: [a @ b, a.long() @ b.long()],
    )
    case(
        "matmul_bf16",
        [R(3, 40, dtype=torch.bfloat16), R(40, 2, dtype=torch.bfloat16)],
        torch.matmul,
    )
    case("fully_connected", [R(2, 3, 4), R(4, 5), R(5)], lambda x, w, b: x @ w + b)
