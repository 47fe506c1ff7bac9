//! Runs generated code on this processor and compares it with plain Rust.

#![cfg(target_arch = "x86_64")]

mod control;
mod convert;
mod differential;
mod floats;
mod harness;
mod integers;
mod lanes;
mod lanewise;
mod memory;
mod quality;
mod refusals;
mod scalars;
