//! Any bytes are refused, or import as a valid graph.
#![no_main]

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use tensorlift_fuzz::{check_graph, mutate, protobuf};
use tensorlift_onnx::{Model, Options};

fuzz_target!(|bytes: &[u8]| {
    let model = Model::from_bytes(bytes.to_vec());
    match model.and_then(|model| model.import(&Options::default())) {
        Ok(graph) => check_graph(&graph),
        Err(error) => assert!(!error.to_string().is_empty()),
    }
});

fuzz_mutator!(|buffer: &mut [u8], size: usize, limit: usize, seed: u32| {
    mutate(protobuf::mutate, buffer, size, limit, seed)
});
