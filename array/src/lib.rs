//! Element types and host arrays, shared by tensorlift's compiler and its runtime.
#![forbid(unsafe_code)]

mod array;
mod display;
mod dtype;

pub use array::{Array, ArrayError};
pub use dtype::{DType, Element};
pub use half::{bf16, f16};
pub use num_complex::Complex32;
