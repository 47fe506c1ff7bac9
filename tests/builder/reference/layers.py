"""Layers, control flow and optimisers."""

import numpy as np
import torch
import torch.nn.functional as F

from .case import INF, NAN, R, case, f32, f64, flags, i32, positive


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
    case(
        "conv2d_rounding",
        pair,
        lambda x, w: [
            conv(x, w, (1, 0, 0, 1), stride=2),
            conv(x, w, (1, 1, 0, 2), stride=2),
            conv(x, w, (1, 1, 1, 1), stride=3),
            conv(x, w, (1, 1, 1, 1), stride=2),
        ],
    )
    case(
        "conv2d_grouped",
        [R(2, 4, 8, 7), R(6, 2, 2, 3)],
        lambda x, w: F.conv2d(x, w, stride=(3, 2), dilation=2, groups=2),
    )
    case(
        "conv1d",
        [R(2, 7, 2), R(3, 2, 4)],
        lambda x, w: F.conv1d(x.mT, w.permute(2, 1, 0), padding=2, dilation=2).mT,
    )
    case("depthwise_conv2d", pair, lambda x, w: conv(x, w.reshape(3, 2, 1, 6), groups=2))

    def adjoint(x, w, shape, pads, stride):
        image = torch.zeros(shape, dtype=x.dtype, requires_grad=True)
        return torch.autograd.grad(conv(image, w, pads, stride=stride), image, x)[0]

    case(
        "conv2d_transpose",
        [R(2, 3, 2, 3), R(3, 2, 2, 3)],
        lambda x, w: [
            adjoint(x, w, (2, 5, 4, 2), (0, 0, 1, 1), 2),
            adjoint(x, w, (2, 10, 7, 2), (0, 0, 0, 0), 3),
        ],
    )
    case(
        "transposed_in_three_axes",
        [R(1, 4, 2, 3, 2), R(4, 2, 2, 3, 2)],
        lambda x, w: F.conv_transpose3d(
            x,
            w,
            stride=(2, 1, 3),
            padding=(1, 2, 0),
            output_padding=(1, 0, 2),
            groups=2,
            dilation=(3, 2, 1),
        ),
    )

    def spread(x, w, stride, dilation):
        y = x.new_zeros(1, 1, 2 * stride + 4 * dilation + 1)
        for position in range(3):
            y[..., position * stride :: dilation][..., :5] += x[..., position] * w
        return y

    case(
        "transposed_with_an_infinity",
        [f32([[[1, INF, 2]]]), positive(1, 1, 5)],
        lambda x, w: [
            spread(x, w, *steps) for steps in [(2, 1), (5, 1), (2, 2), (4, 3), (6, 4), (1, 2)]
        ],
    )
    x = [R(2, 5, 6, 2)]
    case(
        "max_pool2d",
        x,
        lambda x: [
            last(F.max_pool2d(first(x), 2)),
            last(F.max_pool2d(first(x), 3, 2, 1, ceil_mode=True)),
        ],
    )
    case(
        "avg_pool2d",
        x,
        lambda x: [
            last(F.avg_pool2d(first(x), (2, 3))),
            last(F.avg_pool2d(first(x), 3, 1, 1, count_include_pad=False)),
        ],
    )
    case(
        "pools_of_padding",
        [f32([[[2], [NAN]]])],
        lambda x: [f32([[[-INF], [2], [NAN]]]), f32([[[NAN], [2], [NAN]]])],
    )

    def resized(x, size, pick):
        for axis, new in zip([1, 2], size, strict=False):
            old = x.shape[axis]
            x = torch.as_tensor(np.apply_along_axis(pick, axis, x.numpy(), old, new))
        return x

    def blend(line, old, new):
        return np.interp(np.arange(new) * old / new, np.arange(old), line)

    def nearest(line, old, new):
        return line[np.floor(np.arange(new) * (old - 1) / (new - 1) + 0.5).astype(int)]

    case(
        "resize_bilinear",
        x,
        lambda x: [
            resized(x, (8, 4), blend),
            last(F.interpolate(first(x), (3, 11), mode="bilinear", align_corners=True)),
        ],
    )
    case(
        "resize_nearest",
        x,
        lambda x: [last(F.interpolate(first(x), (8, 4))), resized(x, (9, 3), nearest)],
    )


def norms():
    x = R(2, 4, 3, 2)
    case("softmax", [x], lambda x: [x.softmax(-1), x.softmax(1), x.log_softmax(2)])
    case("softmax_extremes", [f32([1000, 999, -INF])], lambda x: [x.softmax(0), x.log_softmax(0)])
    case(
        "batch_norm",
        [x, R(4), positive(4), R(4), R(4)],
        lambda x, m, v, s, o: [
            F.batch_norm(x, m, v, s, o, eps=1e-4),
            (x - 1) / (v[:, None, None] + 1e-3).sqrt(),
        ],
    )
    case(
        "channel_scale",
        [x, R(4), R(4)],
        lambda x, g, b: [x * g[:, None, None] + b[:, None, None], x[0] * g[:, None, None]],
    )
    case("layer_norm", [R(3, 5), R(5), R(5)], lambda x, g, b: F.layer_norm(x, [5], g, b, 1e-12))
    case(
        "layer_norm_far_from_zero",
        [f32([10000, 10001, 10002])],
        lambda x: F.layer_norm(x, [3], eps=1e-12),
    )
    case("group_norm", [x, R(4), R(4)], lambda x, g, b: F.group_norm(x, 2, g, b, 1e-6))
    case("l2_normalize", [x], lambda x: F.normalize(x, dim=1))
    case("l2_normalize_zeros", [f32([0, 0])], lambda x: [x / 0, x])
    case(
        "local_response_norm",
        [R(1, 2, 2, 6)],
        lambda x: last(F.local_response_norm(first(x), 3, alpha=3 * 0.5, beta=0.75, k=2)),
    )
    case(
        "softmax_cross_entropy",
        [positive(3, 4), R(3, 4)],
        lambda y, x: F.cross_entropy(x, y, reduction="none"),
    )
    case("cross_entropy_of_impossible_class", [f32([0, 1]), f32([-INF, 3])], lambda *_: f32(0))
    case(
        "sigmoid_cross_entropy",
        [positive(4), R(3, 4)],
        lambda y, x: F.binary_cross_entropy_with_logits(x, y.expand(3, 4), reduction="none"),
    )


def attention():
    case(
        "attention_padding_bias",
        [i32([[1, 1, 0], [1, 0, 0]])],
        lambda m: -10000 * f32([[[[0, 0, 1], [0, 0, 1]]] * 2, [[[0, 1, 1], [1, 1, 1]]] * 2]),
    )
    seen = [
        [[1] * 4] * 2,
        [[0, 1, 1, 0], [0, 0, 1, 1]],
        [[1, 1, 1, 0], [1] * 4],
        [[1, 1, 1, 0], [0, 1, 1, 1]],
    ]
    case("attention_mask", [R(3, 2, 4)], lambda x: [x.where(flags(s), -9) for s in seen])
    case(
        "relative_shift",
        [f32([[[1], [2], [3]], [[4], [5], [6]]])],
        lambda x: [f32([[2, 3, 0], [4, 5, 6]])[..., None], f32([[3, 4], [5, 6]])[..., None]],
    )
    case(
        "relative_position_embedding",
        [R(2, 5), R(3, 2)],
        lambda x, t: [t[1:], F.pad(t, (0, 0, 2, 0))],
    )


def lstm(x, state, w, b, projection=None, projection_bias=0, zoneout=(0, 0)):
    """PyTorch's cell, with the gates reordered and the forget bias of 1 added."""
    width = len(w) // 4
    c, h = state[:, :width], state[:, width:]
    order = torch.arange(4 * width).reshape(4, width)[[0, 2, 1, 3]].flatten()
    bias = (b + f64([0, 0, 1, 0]).repeat_interleave(width))[order]
    zeros = torch.zeros(4 * width, width).double()
    output, cell = torch.lstm_cell(
        torch.cat([x, h], 1), (c * 0, c), w[order], zeros, bias, bias * 0
    )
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
    case(
        "lstm_cell_projected",
        [R(2, 3), R(2, 5), R(8, 6), R(8), R(3, 2), R(3)],
        lambda *a: lstm(*a, zoneout=(0.25, 0.5)),
    )
    case("gru_cell", [R(2, 3), R(2, 2), R(6, 5), R(6)], gru_before)
    case("gru_cell_linear_before_reset", [R(2, 3), R(2, 2), R(6, 5), R(8)], gru_after)
    case("rnn", [R(2, 4, 3), R(2, 4), R(8, 5), R(8)], lambda *a: unrolled(lstm, *a))
    case(
        "rnn_of_one_item",
        [R(4, 3), R(6, 5)],
        lambda x, w: unrolled(gru_before, x[None], x.new_zeros(1, 2), w, x.new_zeros(6)),
    )
    case("rnn_of_no_steps", [R(2, 0, 3), R(2, 4), R(8, 5)], lambda x, s, w: [x[..., :2], s])

    def both_ways(x, forward, backward):
        a, s = unrolled(gru_after, x, x.new_zeros(2, 2), forward, x.new_zeros(8))
        b, t = unrolled(gru_after, x.flip(1), x.new_zeros(2, 1), backward, x.new_zeros(4))
        return torch.cat([a, b.flip(1)], 2), torch.cat([s, t], 1)

    case("bidirectional_rnn", [R(2, 3, 3), R(6, 5), R(3, 4)], both_ways)
    case(
        "sequence_lengths",
        [R(3, 2, 1), i32([3, 1])],
        lambda x, n: [
            (live := x * f64([[1, 1], [1, 0], [1, 0]])[..., None]).flip(0).cumsum(0).flip(0),
            live.sum(0),
        ],
    )


def control():
    case("cond", [flags(True), R(3), R(3)], lambda c, a, b: [a * b, a.sin()])
    case("cond_of_two_shapes", [flags(False), R(4)], lambda c, x: x[1:] ** 2)
    case("while_loop", [f32([1.1, 0.7]), i32(3)], lambda x, n: [n, x**4])
    case("while_loop_that_grows", [R(2), i32(3)], lambda x, n: torch.cat([x, x * x, x**3, x**4]))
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
