//! Runs ONNX test folders against their stored outputs.
#![forbid(unsafe_code)]

mod cases;
mod folder;
mod node_tests;
