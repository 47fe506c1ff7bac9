"""`tensorlift.ort` against ONNX Runtime itself, and `tensorlift.backend`."""

import os

import numpy as np
import onnx
import onnxruntime
import pytest

import tensorlift
import tensorlift.ort


def client(runtime, path, images):
    """All that a program sees which uses `runtime` in the usual ways."""
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 3
    options.enable_cpu_mem_arena = False
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.execution_mode = runtime.ExecutionMode.ORT_SEQUENTIAL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers = ["CPUExecutionProvider"]
    session = runtime.InferenceSession(str(path), sess_options=options, providers=providers)
    ports = session.get_inputs() + session.get_outputs()
    meta = session.get_modelmeta()
    facts = {
        "ports": [(port.name, port.type, port.shape) for port in ports],
        "metadata": meta.custom_metadata_map,
        "providers": (session.get_providers(), providers[0] in runtime.get_available_providers()),
        "device": runtime.get_device(),
        "level": int(session.get_session_options().graph_optimization_level),
    }
    return facts, session.run(output_names=None, input_feed={"image": images})


def test_a_client_sees_what_onnx_runtime_shows(shapes_path, images, assert_stored_outputs):
    facts, outputs = client(tensorlift.ort, shapes_path, images)
    assert facts == client(onnxruntime, shapes_path, images)[0]
    assert_stored_outputs(outputs)


def test_the_standard_metadata_is_kept(shapes_path):
    model = onnx.load(shapes_path)
    model.producer_name, model.domain, model.model_version = "maker", "org.example", 7
    model.doc_string, model.graph.doc_string = "About the model", "About the graph"
    ours, theirs = (
        runtime.InferenceSession(model.SerializeToString()).get_modelmeta()
        for runtime in (tensorlift.ort, onnxruntime)
    )
    assert vars(ours) == {field: getattr(theirs, field) for field in vars(ours)}


@pytest.mark.parametrize("threads", [1, 3])
def test_the_thread_count_is_honoured(parse, threads):
    options = tensorlift.ort.SessionOptions()
    options.intra_op_num_threads = threads
    source = parse("g (float[512, 512] x) => (float[512, 512] y) { y = MatMul(x, x) }")
    session = tensorlift.ort.InferenceSession(source, options)
    before = set(os.listdir("/proc/self/task"))
    session.run(None, {"x": np.ones((512, 512), np.float32)})
    assert len(set(os.listdir("/proc/self/task")) - before) == threads - 1


def test_a_free_dimension_is_overridden(shapes_path):
    options = tensorlift.ort.SessionOptions()
    options.add_free_dimension_override_by_name("batch", 2)
    session = tensorlift.ort.InferenceSession(shapes_path, options)
    assert session.get_inputs()[0].shape == [2, 1, 16, 16]


def test_the_backend_runs_models(shapes_path, images, assert_stored_outputs):
    model = onnx.load(shapes_path)
    prepared = tensorlift.backend.prepare(model)
    for inputs in images, [images], {"image": images}:
        assert_stored_outputs(prepared.run(inputs))
    assert tensorlift.backend.run_model(model, [images])["embedding"].shape == (3, 16)
    assert tensorlift.backend.supports_device("CPU")
    assert not tensorlift.backend.supports_device("CUDA:0")


def test_the_backend_runs_a_node():
    node = onnx.helper.make_node("ReduceSum", ["x", "axes"], ["y"], keepdims=0)
    [y] = tensorlift.backend.run_node(node, [np.float32([[1, 2], [3, 4]]), np.array([1])])
    assert y.tolist() == [3, 7]
