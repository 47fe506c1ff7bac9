//! Tensor operators, gradients and random numbers over tensorlift's primitives.
#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod builder;
mod checks;
mod complex;
mod control;
mod error;
mod evaluate;
mod gradient;
mod import;
mod ints;
mod node;
mod operand;
mod ops;
mod optimizer;
mod random;
mod replay;
mod sparse;
mod tensor;
mod trace;
mod variable;
mod weights;

pub use builder::Builder;
pub use control::{Repeated, Step, Tensors};
pub use error::{Error, ErrorKind, Result, Site};
pub use gradient::Source;
pub use import::Imported;
pub use ints::{Axes, Ints, keep_dims};
pub use operand::Operand;
pub use ops::binary::Comparison;
pub use ops::copy::Runs;
pub use ops::image::{FilterLayout, Layout, Padding, Rounding, Window};
pub use ops::matmul::Matmul;
pub use ops::norm::{BatchNorm, LocalResponse};
pub use ops::recurrent::{Activation, Cell, GruGates, LstmGates, RnnMode, RnnParameters};
pub use ops::reduce::{ArgOptions, Cumulative, Masked, Norm};
pub use ops::window::Sliding;
pub use optimizer::{Adam, Optimizer, Sgd};
pub use random::{Algorithm, Rng};
pub use sparse::{
    Gradient, IndexedSlices, SparseTensor, as_indexed_slices, as_indexed_slices_list,
};
pub use tensor::{Tensor, normalize_axis};
pub use tensorlift_graph::{Array, DType, Dim, Graph, Monoid};
pub use trace::trace_report;
pub use variable::{Variable, VariableOptions};
pub use weights::{read_safetensors, write_safetensors};
