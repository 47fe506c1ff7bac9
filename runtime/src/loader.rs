//! Opens shared objects.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use libloading::Library;

use crate::model::check_version;
use crate::{Backing, Error, Model, abi};

type Failure = Box<dyn std::error::Error>;

impl Model {
    /// Loads a shared object, and checks its version and that this processor can run it.
    ///
    /// The weights are mapped, not read, so processes share them.
    ///
    /// # Safety
    ///
    /// The file is machine code that will run in this process: it must come from tensorlift and
    /// must not be changed in place while it is loaded. Compiling to the same path again is safe.
    pub unsafe fn load(path: impl AsRef<Path>) -> Result<Model, Error> {
        let path = path.as_ref();
        // SAFETY: the caller vouches for the file.
        let loaded = unsafe { Loaded::from_path(path) };
        let loaded = loaded.map_err(|cause| Error::Load(format!("{}: {cause}", path.display())))?;
        // SAFETY: the caller vouches for the code, whose version was checked.
        unsafe { Model::from_backing(Box::new(loaded)) }
    }

    /// Loads the contents of a shared object, such as [`Model::to_bytes`] gives.
    ///
    /// # Safety
    ///
    /// The bytes are machine code that will run in this process: they must come from tensorlift.
    #[cfg(target_os = "linux")]
    pub unsafe fn from_bytes(bytes: &[u8]) -> Result<Model, Error> {
        // SAFETY: the caller vouches for the bytes.
        let loaded = unsafe { Loaded::from_bytes(bytes) };
        let loaded = loaded.map_err(|cause| Error::Load(format!("the given bytes: {cause}")))?;
        // SAFETY: the caller vouches for the code, whose version was checked.
        unsafe { Model::from_backing(Box::new(loaded)) }
    }
}

struct Loaded {
    describe: unsafe extern "C" fn() -> *const abi::Descriptor,
    _library: Library,
    /// Kept open, since its path may come to name a newer file.
    file: File,
}

impl Loaded {
    unsafe fn from_path(path: &Path) -> Result<Loaded, Failure> {
        let path = path.canonicalize()?;
        loop {
            let file = File::open(&path)?;
            let inode = file.metadata()?.ino();
            // SAFETY: the caller vouches for the file.
            let loaded = unsafe { Loaded::open(file, &path) }?;
            // Otherwise a compiler replaced the file between our opening it and the linker's.
            if path.metadata()?.ino() == inode {
                return Ok(loaded);
            }
        }
    }

    #[cfg(target_os = "linux")]
    unsafe fn from_bytes(bytes: &[u8]) -> Result<Loaded, Failure> {
        use std::os::fd::FromRawFd;
        // SAFETY: the name ends in a zero byte.
        let descriptor = unsafe { libc::memfd_create(c"tensorlift".as_ptr(), libc::MFD_CLOEXEC) };
        if descriptor < 0 {
            return Err(io::Error::last_os_error().into());
        }
        // SAFETY: the descriptor is open and has no other owner.
        let mut file = unsafe { File::from_raw_fd(descriptor) };
        file.write_all(bytes)?;
        // A debugger opens this path too, and to it `self` would be another process.
        let path = Path::new("/proc/self/fd").canonicalize()?;
        // SAFETY: the caller vouches for the bytes.
        unsafe { Loaded::open(file, &path.join(descriptor.to_string())) }
    }

    unsafe fn open(file: File, path: &Path) -> Result<Loaded, Failure> {
        check_headers(&file)?;
        let path = spell_uniquely(path, file.metadata()?.ino());
        let explain = |error: libloading::Error| match std::error::Error::source(&error) {
            Some(cause) => cause.to_string(),
            None => error.to_string(),
        };
        // SAFETY: the caller vouches for the file, and models have no initialisers.
        let library = unsafe { Library::new(&path) }.map_err(explain)?;
        // SAFETY: the symbol has this type in every version.
        let describe = *unsafe { library.get(abi::DESCRIBE_SYMBOL) }.map_err(explain)?;
        Ok(Loaded {
            describe,
            _library: library,
            file,
        })
    }
}

impl Backing for Loaded {
    fn descriptor(&self) -> *const abi::Descriptor {
        // SAFETY: the library is loaded while `self` lives.
        unsafe { (self.describe)() }
    }

    fn write_to(&self, sink: &mut dyn Write) -> io::Result<()> {
        // SAFETY: whoever loaded the file promised that it does not change.
        sink.write_all(&unsafe { memmap2::Mmap::map(&self.file) }?)
    }
}

/// The dynamic linker answers a path that it knows with the library that it loaded from there, even
/// if the file has been replaced. So each file gets a spelling of its own: its inode number in
/// binary, with `/` and `/.` for digits.
fn spell_uniquely(path: &Path, inode: u64) -> PathBuf {
    let mut spelling = OsString::from(path.parent().unwrap_or(path));
    for digit in 0..u64::BITS - inode.leading_zeros() {
        spelling.push(if inode >> digit & 1 == 0 { "/" } else { "/." });
    }
    spelling.push("/");
    spelling.push(path.file_name().unwrap_or_default());
    spelling.into()
}

/// Refuses what the dynamic linker would crash on, or would run the initialisers of.
fn check_headers(file: &File) -> Result<(), Failure> {
    const PT_NOTE: u64 = 4;
    const FOREIGN: &str = "it is not a shared object made by tensorlift";
    const TRUNCATED: &str = "the file is cut short";
    let length = file.metadata()?.len();
    let mut start = vec![0; length.min(4096) as usize];
    file.read_exact_at(&mut start, 0)?;
    if !start.starts_with(b"\x7fELF\x02\x01") {
        return Err(FOREIGN.into());
    }
    let bytes = |offset: u64, count: usize| start.get(offset as usize..)?.get(..count);
    let number = |offset: u64, count: usize| {
        let digits = bytes(offset, count).ok_or(TRUNCATED)?.iter().rev();
        Ok::<_, &str>(digits.fold(0, |high, &low| high << 8 | u64::from(low)))
    };

    let (machine, table, segments) = (number(18, 2)?, number(32, 8)?, number(56, 2)?);
    let mut version = None;
    for header in (0..segments).map(|index| table.saturating_add(index * 56)) {
        let kind = number(header, 4)?;
        let (offset, size) = (number(header + 8, 8)?, number(header + 32, 8)?);
        if size > 0 && offset.saturating_add(size) > length {
            return Err(TRUNCATED.into());
        }
        let owner = bytes(offset.saturating_add(12), abi::NOTE_OWNER.len());
        if kind == PT_NOTE && owner == Some(abi::NOTE_OWNER) {
            version = Some(number(offset + 8, 4)?);
        }
    }

    check_version(version.ok_or(FOREIGN)?)?;
    let architecture = if machine == 62 { "x86_64" } else { "aarch64" };
    let host = std::env::consts::ARCH;
    if architecture != host {
        return Err(format!("it was compiled for {architecture}, and this is {host}").into());
    }
    Ok(())
}
