//! The operators, as functions over the primitives.

mod attention;
pub(crate) mod binary;
pub(crate) mod copy;
pub(crate) mod image;
mod index;
pub(crate) mod matmul;
pub(crate) mod norm;
mod overload;
pub(crate) mod recurrent;
pub(crate) mod reduce;
pub(crate) mod rnn;
pub(crate) mod shape;
mod slice;
pub(crate) mod source;
mod transposed;
mod unary;
pub(crate) mod window;
