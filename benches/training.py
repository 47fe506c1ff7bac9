"""Prints the median seconds that JAX takes on one core for a workload of training.rs."""

import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Tensor = Any
Step = Callable[[Any], tuple[Any, Tensor]]


def wave(shape: tuple[int, ...], scale: float) -> Tensor:
    return jnp.asarray(np.sin(np.arange(np.prod(shape), dtype=np.float32)).reshape(shape) * scale)


def mlp(weights: list[Tensor], x: Tensor) -> Tensor:
    return jax.nn.relu(x @ weights[0] + weights[1])


def cnn(weights: list[Tensor], x: Tensor) -> Tensor:
    layouts, window = ("NHWC", "HWIO", "NHWC"), (1, 2, 2, 1)
    for taps, bias in [weights[:2], weights[2:4]]:
        x = jax.lax.conv_general_dilated(x, taps, (1, 1), "SAME", dimension_numbers=layouts)
        x = jax.lax.reduce_window(
            jax.nn.relu(x + bias), -jnp.inf, jax.lax.max, window, window, "VALID"
        )
    return x.reshape(len(x), -1)


def lstm(weights: list[Tensor], x: Tensor) -> Tensor:
    def cell(state: tuple[Tensor, Tensor], projected: Tensor) -> tuple[tuple[Tensor, Tensor], None]:
        i, g, f, o = jnp.split(projected + state[1] @ recurrent, 4, axis=1)
        c = jax.nn.sigmoid(f + 1) * state[0] + jax.nn.sigmoid(i) * jnp.tanh(g)
        return (c, jax.nn.sigmoid(o) * jnp.tanh(c)), None

    recurrent, zeros = weights[0][:, 32:].T, jnp.zeros((len(x), 128))
    projected = x.swapaxes(0, 1) @ weights[0][:, :32].T + weights[1]
    return jax.lax.scan(cell, (zeros, zeros), projected)[0][1]


def training(
    features: Callable[[list[Tensor], Tensor], Tensor], *shapes: tuple[int, ...]
) -> tuple[Step, Any]:
    """The first shape is the input's, and the rest are the weights'."""

    def loss(weights: list[Tensor], x: Tensor, labels: Tensor) -> Tensor:
        scores = jax.nn.log_softmax(features(weights, x) @ weights[-2] + weights[-1])
        return -(jax.nn.one_hot(labels, 10) * scores).sum(1).mean()

    def descend(weights: list[Tensor], x: Tensor, labels: Tensor) -> tuple[list[Tensor], Tensor]:
        value, gradients = jax.value_and_grad(loss)(weights, x, labels)
        return [w - 0.01 * g for w, g in zip(weights, gradients, strict=True)], value

    step, x, labels = (
        jax.jit(descend, donate_argnums=0),
        wave(shapes[0], 1),
        jnp.arange(shapes[0][0]) % 10,
    )
    return lambda weights: step(weights, x, labels), [
        wave(shape, 0.05) for shape in (*shapes[1:], (10,))
    ]


def normal() -> tuple[Step, Any]:
    def draw(key: Tensor) -> tuple[Tensor, Tensor]:
        key, own = jax.random.split(key)
        return key, jax.random.normal(own, (1_000_000,))

    return jax.jit(draw), jax.random.key(1)


WORKLOADS: dict[str, Callable[[], tuple[Step, Any]]] = {
    "mlp": lambda: training(mlp, (64, 784), (784, 128), (128,), (128, 10)),
    "cnn": lambda: training(
        cnn, (32, 28, 28, 1), (3, 3, 1, 16), (16,), (3, 3, 16, 32), (32,), (1568, 10)
    ),
    "lstm": lambda: training(lstm, (32, 32, 32), (512, 160), (512,), (128, 10)),
    "normal": normal,
}


def main() -> None:
    # XLA sizes its thread pool at the first computation.
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false"
    step, state = WORKLOADS[sys.argv[1]]()
    state, result = step(state)
    result.block_until_ready()
    times, end = [], time.perf_counter() + 2
    while (start := time.perf_counter()) < end:
        state, result = step(state)
        result.block_until_ready()
        times.append(time.perf_counter() - start)
    print(statistics.median(times))


if __name__ == "__main__":
    main()
