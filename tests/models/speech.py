"""Check published text-to-speech models, whose sizes depend on the durations that they predict."""

import numpy as np
import onnx
from folders import Case, Inputs, main, noise, session, with_outputs
from huggingface_hub import hf_hub_download

GENERATOR = "/decoder/decoder/generator"
DURATIONS = "/encoder/Round_output_0"
PHASE = f"{GENERATOR}/m_source/l_sin_gen/Transpose_3_output_0"
SPECTRUM = f"{GENERATOR}/STFT_output_0"


def kokoro(file: str = "model") -> tuple[onnx.ModelProto, list[Inputs]]:
    model = onnx.load(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", f"onnx/{file}.onnx"))
    hello_world = [0, 50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 158, 54, 46, 4, 0]
    calls = [
        {"input_ids": np.array([ids]), "style": noise(1, 256) / 10, "speed": np.array([speed], "f")}
        for ids, speed in [(hello_world, 1.0), (hello_world[:-2] + hello_world[7:], 1.3)]
    ]
    return model, calls


def feed_from_reference(model: onnx.ModelProto, calls: list[Inputs], cuts: list[str]) -> None:
    """Whatever reads one of the values `cuts` gets ONNX Runtime's instead, from a new input."""
    reference, names = session(with_outputs(model, cuts)), [f"{cut}.given" for cut in cuts]
    for inputs in calls:
        inputs.update(zip(names, reference.run(None, inputs), strict=True))
    for name in names:
        extents = zip(*(inputs[name].shape for inputs in calls), strict=True)
        shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in extents]
        port = onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
        model.graph.input.append(port)
    for node in model.graph.node:
        node.input[:] = [f"{name}.given" if name in cuts else name for name in node.input]


def kokoro_to_phase() -> Case:
    """The durations, the waveform's length, and the phase whose sine is the source of the voice.

    The phase reaches many thousand radians, so rounding changes the waveform beyond comparison.
    """
    model, calls = kokoro()
    model.graph.node.extend(
        [
            onnx.helper.make_node("Cast", [DURATIONS], ["durations"], to=onnx.TensorProto.INT64),
            # Unlike the shape, this needs the waveform to be computed.
            onnx.helper.make_node("Equal", ["waveform", "waveform"], ["is_number"]),
        ]
    )
    return Case(with_outputs(model, ["durations", PHASE, "is_number"]), calls)


def kokoro_from_phase() -> Case:
    """The rest, from ONNX Runtime's values at the two places that magnify rounding errors.

    The second is the spectrum, whose angles jump by a whole turn at the negative real axis.
    """
    model, calls = kokoro()
    feed_from_reference(model, calls, [PHASE, SPECTRUM])
    return Case(with_outputs(model, [SPECTRUM, "waveform"]), calls)


def kokoro_quantised() -> Case:
    """The way to the durations, from ONNX Runtime's values wherever activations are quantised.

    Changing the last bit of the layer norms moves ONNX Runtime's own durations by up to 7%.
    """
    model, calls = kokoro("model_quantized")
    needed, cuts = {DURATIONS}, set()
    for node in reversed(model.graph.node):
        if needed.intersection(node.output):
            needed.update(filter(None, node.input))
            if node.op_type.startswith("DynamicQuantize"):
                cuts.add(node.input[0])
    feed_from_reference(model, calls, sorted(cuts))
    return Case(with_outputs(model, [*sorted(cuts), DURATIONS]), calls)


def piper() -> Case:
    file = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    hello_world = [1, 0, 20, 0, 59, 0, 24, 0, 120, 0, 27, 0, 100, 0, 3, 0, 35, 0, 120, 0, 62, 0, 2]
    without_noise = np.array([0, 1, 0], np.float32)
    calls = [
        {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": without_noise}
        for ids in (hello_world, hello_world[:-1] + hello_world[14:])
    ]
    # Changing the last bit of the embeddings alone moves ONNX Runtime's own waveform by 6e-5.
    return Case(onnx.load(hf_hub_download("rhasspy/piper-voices", file)), calls, tolerance=1e-3)


if __name__ == "__main__":
    main(
        __doc__,
        {
            recipe.__name__: recipe
            for recipe in (kokoro_to_phase, kokoro_from_phase, kokoro_quantised, piper)
        },
    )
