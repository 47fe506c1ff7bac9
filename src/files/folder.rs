//! ONNX test folders: `model.onnx` beside `test_data_set_K/{input,output}_I.pb`.

use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::{Array, Error, Result};

/// The inputs of one call and the outputs that it should give, both in the model's order.
#[derive(Clone, Debug, Default)]
pub struct DataSet {
    /// The name of its folder.
    pub name: String,
    pub inputs: Vec<Array>,
    /// Empty if none are stored.
    pub outputs: Vec<Array>,
}

/// Reads every data set of a test folder. There is at least one.
pub fn read_data_sets(folder: impl AsRef<Path>) -> Result<Vec<DataSet>> {
    let folder = folder.as_ref();
    let sets = numbered(folder, "test_data_set_", "")?;
    if sets.is_empty() {
        let cause = io::Error::other("it holds no test_data_set_0");
        return Err(Error::reading(folder)(cause));
    }
    let read = |set: &PathBuf| {
        let tensors = |prefix| -> Result<Vec<Array>> {
            let files = numbered(set, prefix, ".pb")?.into_iter();
            files.map(|file| Ok(super::read_proto(&file)?.1)).collect()
        };
        Ok(DataSet {
            name: set.file_name().unwrap_or_default().display().to_string(),
            inputs: tensors("input_")?,
            outputs: tensors("output_")?,
        })
    };
    sets.iter().map(read).collect()
}

/// The entries of a folder whose names are a number between `prefix` and `suffix`, in its order.
fn numbered(folder: &Path, prefix: &str, suffix: &str) -> Result<Vec<PathBuf>> {
    let mut found: Vec<(usize, PathBuf)> = Vec::new();
    for entry in fs::read_dir(folder).map_err(Error::reading(folder))? {
        let entry = entry.map_err(Error::reading(folder))?;
        let name = entry.file_name();
        let digits =
            (name.to_str()).and_then(|name| name.strip_prefix(prefix)?.strip_suffix(suffix));
        if let Some(Ok(number)) = digits.map(str::parse) {
            found.push((number, entry.path()));
        }
    }
    found.sort();
    Ok(found.into_iter().map(|(_, path)| path).collect())
}
