//! Runs the command in a folder of its own, which starts as a copy of the example's test folder.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use tempfile::TempDir;
use tensorlift::files::{DataSet, read_data_sets};
use tensorlift::{Array, relative_error};

pub const EXAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/shapes");

pub fn example_model() -> PathBuf {
    Path::new(EXAMPLE).join("model.onnx")
}

pub fn stored() -> DataSet {
    read_data_sets(EXAMPLE).unwrap().remove(0)
}

#[track_caller]
pub fn assert_close(found: &[Array], expected: &[Array]) {
    assert_eq!(found.len(), expected.len());
    for (found, expected) in found.iter().zip(expected) {
        let error = relative_error(found, expected);
        assert!(
            error.is_some_and(|error| error < 1e-5),
            "{found:?} is not {expected:?}"
        );
    }
}

pub struct Sandbox(TempDir);

impl Sandbox {
    pub fn new() -> Sandbox {
        let folder = tempfile::tempdir().unwrap();
        let mut copy = Command::new("cp");
        copy.arg("-r")
            .arg(format!("{EXAMPLE}/."))
            .arg(folder.path());
        assert!(copy.status().unwrap().success());
        Sandbox(folder)
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    pub fn write(&self, file: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(file), contents).unwrap();
    }

    pub fn read(&self, file: &str) -> Vec<u8> {
        fs::read(self.path(file)).unwrap()
    }

    pub fn tensors(&self, file: &str) -> (Vec<String>, Vec<Array>) {
        tensorlift::files::read_tensors(self.path(file))
            .unwrap()
            .into_iter()
            .unzip()
    }

    /// Writes the example model with some strings replaced by others of the same length.
    pub fn write_edited_model(&self, file: &str, edits: &[(&str, &str)]) {
        let mut model = self.read("model.onnx");
        for (old, new) in edits {
            let at = model
                .windows(old.len())
                .position(|bytes| bytes == old.as_bytes())
                .unwrap();
            model[at..][..old.len()].copy_from_slice(new.as_bytes());
        }
        self.write(file, model);
    }

    /// With nothing on `PATH`, so no compiler or linker can be used.
    pub fn output(&self, arguments: &str) -> Output {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tensorlift"));
        command
            .args(arguments.split_whitespace())
            .current_dir(self.0.path());
        command.env("PATH", "").output().unwrap()
    }

    /// The standard output of a command that succeeds, and is silent on standard error.
    #[track_caller]
    pub fn run(&self, arguments: &str) -> String {
        let output = self.output(arguments);
        assert_eq!(String::from_utf8_lossy(&output.stderr), "", "{arguments}");
        assert!(output.status.success(), "{arguments}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> serde_json::Value {
        serde_json::from_str(&self.run(&format!("{arguments} --json"))).unwrap()
    }

    /// The standard error of a command that exits with 1, and leaves no file behind.
    #[track_caller]
    pub fn refusal(&self, arguments: &str) -> String {
        let files = || fs::read_dir(self.0.path()).unwrap().count();
        let before = files();
        let output = self.output(arguments);
        assert_eq!(output.status.code(), Some(1), "{arguments}: {output:?}");
        assert_eq!(files(), before, "{arguments} left a file");
        String::from_utf8(output.stderr).unwrap()
    }
}
