//! Named arrays in safetensors files.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use tensorlift_graph::{Array, DType};

const DTYPES: [(DType, Dtype); 14] = [
    (DType::Bool, Dtype::BOOL),
    (DType::U8, Dtype::U8),
    (DType::I8, Dtype::I8),
    (DType::U16, Dtype::U16),
    (DType::I16, Dtype::I16),
    (DType::U32, Dtype::U32),
    (DType::I32, Dtype::I32),
    (DType::U64, Dtype::U64),
    (DType::I64, Dtype::I64),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
    (DType::C64, Dtype::C64),
];

fn bad_file(path: &Path, cause: impl std::fmt::Display) -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidData,
        format!("{}: {cause}", path.display()),
    )
}

/// Reads all arrays of a safetensors file. They share one copy of it.
pub fn read_safetensors(path: impl AsRef<Path>) -> io::Result<BTreeMap<String, Array>> {
    let path = path.as_ref();
    let contents = std::fs::read(path)
        .map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))?;
    let contents = bytes::Bytes::from(contents);
    let file = SafeTensors::deserialize(&contents).map_err(|error| bad_file(path, error))?;
    let read = |(name, view): (&str, TensorView<'_>)| {
        let known = DTYPES.iter().find(|(_, stored)| *stored == view.dtype());
        let (dtype, _) = known.ok_or_else(|| {
            bad_file(
                path,
                format!("`{name}` has the unsupported element type {}", view.dtype()),
            )
        })?;
        let array = Array::from_bytes(*dtype, view.shape(), contents.slice_ref(view.data()))
            .map_err(|error| bad_file(path, error))?;
        Ok((name.to_owned(), array))
    };
    file.iter().map(read).collect()
}

/// Writes arrays as a safetensors file. An existing file is replaced only once the new one is complete.
pub fn write_safetensors(
    path: impl AsRef<Path>,
    arrays: &BTreeMap<String, Array>,
) -> io::Result<()> {
    let (path, mut views) = (path.as_ref(), Vec::new());
    for (name, array) in arrays {
        let known = DTYPES
            .iter()
            .find(|(dtype, _)| *dtype == array.dtype())
            .filter(|_| name != "__metadata__");
        let (_, stored) =
            known.ok_or_else(|| bad_file(path, format!("`{name}` cannot be stored")))?;
        views.push((
            name,
            TensorView::new(*stored, array.shape().to_vec(), array.bytes())
                .map_err(|error| bad_file(path, error))?,
        ));
    }
    safetensors::serialize_to_file(views, None, path)
        .map_err(|error| io::Error::other(format!("{}: {error}", path.display())))
}
