"""Threads and forks."""

import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorlift

SQUARE = "g (float[n, n] x) => (float[n, n] y) { y = MatMul(x, x) }"


def test_threads_share_a_model(shapes, images):
    batches = [np.tile(images, (count, 1, 1, 1)) * count for count in range(1, 65)]

    def embed(batch):
        return shapes.run(["embedding"], {"image": batch})[0].tolist()

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(embed, batches)) == list(map(embed, batches))


def test_threads_take_turns_with_a_models_state(parse):
    source = parse("g () => (float[50000] y) { y = RandomUniform<shape = [50000]>() }")

    def draws(mapper):
        model = tensorlift.compile(source, seed=1)
        return sorted(mapper(lambda _: model.run(None, {})[0].tobytes(), range(40)))

    with ThreadPoolExecutor(4) as threads:
        assert draws(threads.map) == draws(map)


def test_a_call_releases_the_gil(parse):
    model, feed = tensorlift.compile(parse(SQUARE)), {"x": np.ones((256, 256), np.float32)}
    model.run(None, feed)
    go, seen = threading.Event(), []
    other = threading.Thread(target=lambda: (go.wait(), seen.append(True)))
    interval = sys.getswitchinterval()
    # Now the other thread can run only if this one gives the GIL away.
    sys.setswitchinterval(1000)
    try:
        other.start()
        go.set()
        assert any(model.run(None, feed) and seen for _ in range(1000))
    finally:
        sys.setswitchinterval(interval)
        other.join()


@pytest.mark.filterwarnings("ignore:This process.*multi-threaded")
def test_a_forked_child_runs_and_compiles(parse):
    feed = {"x": np.ones((512, 512), np.float32)}
    model = tensorlift.compile(parse(SQUARE), threads=2)
    model.run(None, feed)

    def child():
        for each in model, tensorlift.compile(parse(SQUARE), threads=2):
            assert (each.run(None, feed)[0] == 512).all()

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode == 0
