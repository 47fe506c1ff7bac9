//! Runs ONNX test folders against their stored outputs.

mod cases;
mod folder;
mod node_tests;
