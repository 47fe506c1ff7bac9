//! Compiles kernels in the loop IR for every target, runs them, and compares with plain Rust.
#![cfg(target_os = "linux")]

mod accuracy;
mod build;
mod control;
mod emulator;
mod functions;
mod lanes;
mod machine;
mod memory;
mod quality;
mod reference;
mod samples;
