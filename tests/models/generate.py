"""Generate text with a decoder that pytorch.py wrote, and compare it with ONNX Runtime's.

Unlike in a check of the folder, each engine continues from its own tokens and cache.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import onnx
import tokenizers
from folders import greedy_calls, session

import tensorlift.ort


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("tokenizer", help="a published model's name, such as openai/whisper-tiny")
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    stored = map(onnx.load_tensor, arguments.folder.glob("test_data_set_0/input_*.pb"))
    first = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in stored}
    tokenizer = tokenizers.Tokenizer.from_pretrained(arguments.tokenizer)

    def generate(name: str, decoder: Any) -> list[int]:
        calls = greedy_calls(decoder, first, arguments.steps)
        ids = [int(token) for call in calls for token in call["input_ids"][0]]
        print(f"{name}: {tokenizer.decode(ids)}")
        return ids

    path = arguments.folder / "model.onnx"
    found = generate("tensorlift", tensorlift.ort.InferenceSession(str(path)))
    if found != generate("ONNX Runtime", session(onnx.load(path))):
        sys.exit("the tokens differ")


if __name__ == "__main__":
    main()
