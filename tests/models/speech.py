"""Check published text-to-speech models, whose sizes depend on the durations that they predict."""

import numpy as np
import onnx
from folders import Case, Inputs, main, noise, session, with_outputs
from huggingface_hub import hf_hub_download

GENERATOR = "/decoder/decoder/generator"
DURATIONS = "/encoder/Round_output_0"
PHASE = f"{GENERATOR}/m_source/l_sin_gen/Transpose_3_output_0"
SPECTRUM = f"{GENERATOR}/STFT_output_0"


def kokoro() -> tuple[onnx.ModelProto, list[Inputs]]:
    model = onnx.load(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))
    hello_world = [0, 50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 158, 54, 46, 4, 0]
    calls = [
        {"input_ids": np.array([ids]), "style": noise(1, 256) / 10, "speed": np.array([speed], "f")}
        for ids, speed in [(hello_world, 1.0), (hello_world[:-2] + hello_world[7:], 1.3)]
    ]
    return model, calls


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
    cuts = [PHASE, SPECTRUM]
    reference = session(with_outputs(model, cuts))
    for inputs in calls:
        inputs.update(
            zip([f"{cut}.given" for cut in cuts], reference.run(None, inputs), strict=True)
        )
    for cut in cuts:
        shape = [None if extent > 22 else extent for extent in calls[0][f"{cut}.given"].shape]
        port = onnx.helper.make_tensor_value_info(f"{cut}.given", onnx.TensorProto.FLOAT, shape)
        model.graph.input.append(port)
    for node in model.graph.node:
        node.input[:] = [f"{name}.given" if name in cuts else name for name in node.input]
    return Case(with_outputs(model, [SPECTRUM, "waveform"]), calls)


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
        __doc__, {recipe.__name__: recipe for recipe in (kokoro_to_phase, kokoro_from_phase, piper)}
    )
