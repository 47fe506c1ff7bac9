//! Imports ONNX models as tensorlift graphs.

mod element;
mod error;
mod files;
mod model;
mod options;
mod proto;
mod tensor;

pub use error::{Error, ErrorKind};
pub use model::Model;
pub use options::Options;
pub use tensor::{StoredTensor, read_tensor};
