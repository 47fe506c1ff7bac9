//! Runs aarch64 shared objects under qemu, through the host in `emulator.c`.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use tensorlift::{Array, Artifact};

const COMPILER: &str = "aarch64-linux-gnu-gcc";
const QEMU: &str = "qemu-aarch64";

pub fn is_available() -> bool {
    [COMPILER, QEMU]
        .iter()
        .all(|tool| Command::new(tool).arg("--version").output().is_ok())
}

/// As [`crate::host::run`].
pub fn run(artifact: &Artifact, calls: &[Vec<Array>]) -> Result<Vec<u8>, String> {
    static HOST: OnceLock<PathBuf> = OnceLock::new();
    let folder = tempfile::tempdir().unwrap();
    let (library, request) = (
        folder.path().join("model.so"),
        folder.path().join("request"),
    );
    artifact.save(&library).map_err(|error| error.to_string())?;
    let host = HOST.get_or_init(|| build_host(folder.path()));

    let word = |number: usize| (number as u64).to_le_bytes();
    let outputs = &artifact.description().entries[0].outputs;
    let mut bytes: Vec<u8> = outputs
        .iter()
        .flat_map(|output| word(output.dtype.size()))
        .collect();
    bytes.extend(word(calls.len()));
    for input in calls.iter().flatten() {
        bytes.extend(
            [input.dtype().size()]
                .iter()
                .chain(input.shape())
                .flat_map(|&number| word(number)),
        );
        bytes.extend_from_slice(input.bytes());
    }
    std::fs::write(&request, bytes).unwrap();

    let mut command = Command::new(QEMU);
    command
        .args(["-L", "/usr/aarch64-linux-gnu"])
        .arg(host)
        .arg(library)
        .current_dir(folder.path());
    let output = command
        .stdin(File::open(request).unwrap())
        .output()
        .unwrap();
    if output.status.success() {
        Ok(output.stdout)
    } else {
        Err(format!(
            "{QEMU}: {}: {}",
            output.status,
            String::from_utf8_lossy(&output.stderr)
        ))
    }
}

/// The host uses only what the headers of all models share.
fn build_host(headers: &Path) -> PathBuf {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/random/emulator.c");
    let (built, host) = (
        headers.join("host"),
        Path::new(env!("CARGO_TARGET_TMPDIR")).join("aarch64-host"),
    );
    let mut command = Command::new(COMPILER);
    command
        .args(["-Wall", "-Werror", "-I"])
        .arg(headers)
        .arg(source)
        .arg("-o")
        .arg(&built);
    assert!(command.status().unwrap().success());
    std::fs::copy(built, &host).unwrap();
    host
}
