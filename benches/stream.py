"""Stream a minute of speech through one Silero VAD shared object that has no fixed shapes.

It listens at 8 and 16 kHz, to one and to three streams at once, and carries its own state from
chunk to chunk. Exits with 1 unless its probabilities follow ONNX Runtime's.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from clients import minute_of_speech
from numpy.typing import NDArray

import tensorlift


def listen(model: Any, audio: NDArray[np.float32], rate: int) -> NDArray[np.float32]:
    """The probability of speech in each chunk of 32 ms, which is fed with the 4 ms before it."""
    chunk, context = rate * 32 // 1000, rate * 4 // 1000
    audio = np.pad(audio, ((0, 0), (context, 0)))
    state, probabilities = np.zeros((2, len(audio), 128), np.float32), []
    for start in range(0, audio.shape[1] - context - chunk + 1, chunk):
        samples = audio[:, start : start + context + chunk].copy()
        probability, state = model.run(
            None, {"input": samples, "state": state, "sr": np.array(rate)}
        )
        probabilities.append(probability)
    return np.concatenate(probabilities, axis=1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="Silero VAD's ONNX file")
    path = parser.parse_args().model
    print("| rate | batch | chunks | speech | largest difference |")
    print("| ---: | ---: | ---: | ---: | ---: |")
    gaps = []
    with tempfile.TemporaryDirectory() as scratch:
        tensorlift.compile(path).save(f"{scratch}/vad.so")
        models = tensorlift.load(f"{scratch}/vad.so"), onnxruntime.InferenceSession(path)
        for rate in 8000, 16000:
            speech = minute_of_speech(rate)
            for batch in 1, 3:
                audio = np.stack([np.roll(speech, item * rate) for item in range(batch)])
                ours, theirs = (listen(model, audio, rate) for model in models)
                gaps.append(np.abs(ours - theirs).max())
                share = (theirs > 0.5).mean()
                print(f"| {rate} | {batch} | {ours.shape[1]} | {share:.0%} | {gaps[-1]:.1e} |")
    return 0 if np.max(gaps) < 1e-4 else 1


if __name__ == "__main__":
    sys.exit(main())
