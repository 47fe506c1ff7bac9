"""Embed many pictures on a local Dask cluster, compiling the model only once.

A model pickles as its shared object, so each worker receives machine code and just loads it.
This needs `pip install "dask[distributed]"`.
"""

from pathlib import Path

import numpy as np
from dask.distributed import Client, LocalCluster

import tensorlift

SHAPES = Path(__file__).parent / "shapes"


def embed(images: np.ndarray, model: tensorlift.Model) -> np.ndarray:
    return model.run(["embedding"], {"image": images})[0]


def main() -> None:
    # The workers supply the parallelism, so each call keeps to one thread.
    model = tensorlift.compile(SHAPES / "model.onnx", threads=1)
    samples = np.load(SHAPES / "images.npy")
    random = np.random.default_rng(0)
    images = random.choice(samples, 4000) + random.normal(0, 0.1, (4000, 1, 16, 16))
    images = images.astype(np.float32)

    cluster = LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=None)
    with cluster, Client(cluster) as client:
        on_workers = client.scatter(model, broadcast=True)
        batches = client.map(embed, np.array_split(images, 16), model=on_workers)
        embeddings = np.concatenate(client.gather(batches))

    np.testing.assert_array_equal(embeddings, embed(images, model))
    print(f"two workers embedded {len(images)} pictures: {embeddings.dtype}{embeddings.shape}")


if __name__ == "__main__":
    main()
