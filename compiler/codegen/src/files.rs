//! Replaces output files atomically.

use std::fs::Permissions;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::Error;

/// Where the header of the artefact at `path` goes.
pub fn header_path(path: &Path) -> PathBuf {
    path.with_extension("h")
}

/// Writes an artefact and its header under temporary names, and renames both once both are whole.
pub fn replace(
    path: &Path,
    header: &str,
    write: impl FnOnce(&mut dyn Write) -> Result<(), Error>,
) -> Result<(), Error> {
    let header_path = header_path(path);
    if header_path == path {
        let message = format!("cannot write {}: that is the header's name", path.display());
        return Err(Error::Options(message));
    }
    let artifact = stage(path, write)?;
    let header = stage(&header_path, |sink| Ok(sink.write_all(header.as_bytes())?))?;
    commit(header, &header_path)?;
    commit(artifact, path)
}

/// Writes any file under a temporary name, and renames it once it is whole.
pub fn replace_file(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<(), Error> {
    commit(stage(path, |sink| Ok(write(sink)?))?, path)
}

fn commit(file: NamedTempFile, path: &Path) -> Result<(), Error> {
    let renamed = file.persist(path).map(drop);
    renamed.map_err(|failure| locate(path, failure.error.into()))
}

fn stage(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> Result<(), Error>,
) -> Result<NamedTempFile, Error> {
    let staged = || {
        // Renaming would replace a device or a pipe rather than write to it.
        if path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
            return Err(io::Error::other("it is not a regular file").into());
        }
        let folder = path.parent().filter(|folder| *folder != "");
        let folder = folder.unwrap_or(Path::new("."));
        // Fails with the plain cause, where `tempfile` would add its random name.
        folder.metadata()?;
        let file = tempfile::Builder::new()
            .prefix(".tensorlift-")
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(folder)?;
        let mut sink = BufWriter::new(file.as_file());
        write(&mut sink)?;
        sink.into_inner().map_err(io::IntoInnerError::into_error)?;
        Ok(file)
    };
    staged().map_err(|error| locate(path, error))
}

fn locate(path: &Path, error: Error) -> Error {
    match error {
        Error::System(cause) => Error::Write {
            path: path.into(),
            cause,
        },
        other => other,
    }
}
