//! Runs aarch64 shared objects under qemu, through the host in `emulator.c`.

use std::cell::RefCell;
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{LazyLock, OnceLock};

use tempfile::NamedTempFile;
use tensorlift::Artifact;
use tensorlift_codegen::Format;

use crate::host::{Request, SETTINGS, agreed};

const COMPILER: &str = "aarch64-linux-gnu-gcc";
const QEMU: &str = "qemu-aarch64";
const FOLDER: &str = env!("CARGO_TARGET_TMPDIR");

pub static IS_AVAILABLE: LazyLock<bool> = LazyLock::new(|| {
    [COMPILER, QEMU]
        .iter()
        .all(|tool| Command::new(tool).arg("--version").output().is_ok())
});

/// Starting qemu takes longer than most graphs, so one process serves until it crashes.
struct Emulator {
    process: Child,
    library: NamedTempFile,
}

thread_local! {
    static EMULATOR: RefCell<Option<Emulator>> = const { RefCell::new(None) };
}

/// As [`crate::host::run`], but without real threads.
pub fn run(artifact: &Artifact, requests: &[Request<'_>]) -> Result<Vec<u8>, String> {
    let mut emulator = EMULATOR.take().unwrap_or_else(|| Emulator::start(artifact));
    let mut library = Vec::new();
    (artifact.write_to(Format::SharedObject, &mut library)).map_err(|error| error.to_string())?;
    std::fs::write(&emulator.library, library).unwrap();
    let Ok(records) = emulator.exchange(artifact, requests) else {
        return Err(format!("{QEMU}: {}", emulator.process.wait().unwrap()));
    };
    EMULATOR.set(Some(emulator));
    agreed(records)
}

impl Emulator {
    fn start(artifact: &Artifact) -> Emulator {
        static HOST: OnceLock<PathBuf> = OnceLock::new();
        let library = NamedTempFile::new_in(FOLDER).unwrap();
        let mut command = Command::new(QEMU);
        command
            .args(["-L", "/usr/aarch64-linux-gnu"])
            .arg(HOST.get_or_init(|| build_host(artifact)))
            .arg(library.path())
            .current_dir(FOLDER)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let process = command.spawn().unwrap();
        Emulator { process, library }
    }

    /// Gives a record for each setting that has no threads.
    fn exchange(
        &mut self,
        artifact: &Artifact,
        requests: &[Request<'_>],
    ) -> io::Result<Vec<Vec<u8>>> {
        fn put(sink: &mut impl Write, words: &[usize]) -> io::Result<()> {
            (words.iter()).try_for_each(|&word| sink.write_all(&(word as u64).to_le_bytes()))
        }
        let sink = &mut BufWriter::new(self.process.stdin.as_mut().unwrap());
        let source = self.process.stdout.as_mut().unwrap();
        let settings = Vec::from_iter(SETTINGS.iter().filter(|setting| !setting.threads));
        let mut records = Vec::new();
        put(sink, &[settings.len()])?;
        for setting in settings {
            put(sink, &[setting.guard_after.into(), setting.poison.into()])?;
            put(sink, &[setting.workers, requests.len()])?;
            for request in requests {
                put(sink, &[request.entry])?;
                for input in &request.inputs {
                    put(sink, &[input.alignment, input.bytes.len()])?;
                    put(sink, &input.shape)?;
                    sink.write_all(input.bytes)?;
                }
                for output in &artifact.description().entries[request.entry].outputs {
                    put(sink, &[output.dtype.size()])?;
                }
            }
            sink.flush()?;
            let mut length = [0; 8];
            source.read_exact(&mut length)?;
            source.read_exact(records.push_mut(vec![0; u64::from_le_bytes(length) as usize]))?;
        }
        source.read_exact(&mut [0])?;
        Ok(records)
    }
}

impl Drop for Emulator {
    fn drop(&mut self) {
        // Waiting closes its input, which ends it.
        self.process.wait().unwrap();
    }
}

/// The host uses only what the headers of all models share.
fn build_host(artifact: &Artifact) -> PathBuf {
    let folder = tempfile::tempdir_in(FOLDER).unwrap();
    artifact.save(folder.path().join("model.so")).unwrap();
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/random/emulator.c");
    let (built, host) = (
        folder.path().join("host"),
        Path::new(FOLDER).join("aarch64-host"),
    );
    let mut command = Command::new(COMPILER);
    command
        .args(["-O1", "-Wall", "-Werror", "-I"])
        .arg(folder.path())
        .arg(source)
        .arg("-o")
        .arg(&built);
    assert!(command.status().unwrap().success());
    // Other processes may be running the old file.
    std::fs::rename(built, &host).unwrap();
    host
}
