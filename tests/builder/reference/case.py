"""Draws inputs, and collects the arrays of each case."""

import math
import zlib

import torch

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
