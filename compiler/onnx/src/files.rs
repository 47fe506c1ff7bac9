//! Mapped files: the model, and the external data beside it.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Component, Path};

use bytes::Bytes;
use memmap2::Mmap;
use rustc_hash::FxHashMap;

use crate::error::{Quoted, Result, ensure, invalid};
use crate::proto::StringEntry;
use crate::{Error, ErrorKind};

/// Files below this size are read, because a process has a limited number of mappings.
const MAP_FROM_BYTES: u64 = 1 << 16;

/// Protocol buffers end at 2 GB, so this bounds what a pipe can make us read.
const MAX_READ_BYTES: u64 = 1 << 31;

/// The contents of a file, shared and not copied.
#[allow(unsafe_code)]
pub fn map(path: &Path) -> Result<Bytes> {
    let contents = || -> io::Result<Bytes> {
        let file = File::open(path)?;
        if file.metadata()?.len() < MAP_FROM_BYTES {
            let mut contents = Vec::new();
            file.take(MAX_READ_BYTES).read_to_end(&mut contents)?;
            return Ok(contents.into());
        }
        // SAFETY: the mapping is read-only and `Bytes` owns it, so it outlives every slice.
        // `Model::open` documents that the file must not change while they live.
        Ok(Bytes::from_owner(unsafe { Mmap::map(&file) }?))
    };
    contents().map_err(|cause| unreadable(path, &cause))
}

fn unreadable(path: &Path, cause: &io::Error) -> Error {
    let path = Quoted(&path.to_string_lossy()).to_string();
    Error::new(ErrorKind::Io, format_args!("cannot read {path}: {cause}"))
}

/// The files that hold a model's large tensors. Each is mapped once.
pub struct ExternalData<'a> {
    model: Option<&'a Path>,
    files: RefCell<FxHashMap<String, Bytes>>,
}

impl<'a> ExternalData<'a> {
    /// The files beside `model`. A model that came from memory has none.
    pub fn beside(model: Option<&'a Path>) -> Self {
        let files = RefCell::default();
        ExternalData { model, files }
    }

    /// The bytes that a tensor's `external_data` entries point to. `needed` is the default length.
    pub fn read(&self, entries: &[StringEntry], needed: usize) -> Result<Bytes> {
        let text = |key: &str| {
            let entry = entries.iter().find(|entry| entry.key == key)?;
            Some(String::from_utf8_lossy(&entry.value))
        };
        let number = |key: &str, default: usize| {
            text(key).map_or(Ok(default), |text| {
                let wrong =
                    |_| invalid!("the external data's {key} {} is not a size", Quoted(&text));
                text.parse().map_err(wrong)
            })
        };
        let location =
            text("location").ok_or_else(|| invalid!("the external data has no location"))?;
        let (offset, length) = (number("offset", 0)?, number("length", needed)?);
        let file = self.file(&location)?;
        ensure!(
            offset
                .checked_add(length)
                .is_some_and(|end| end <= file.len()),
            "{} has {} bytes, too few for {length} bytes at offset {offset}",
            Quoted(&location),
            file.len()
        );
        Ok(file.slice(offset..offset + length))
    }

    fn file(&self, location: &str) -> Result<Bytes> {
        if let Some(file) = self.files.borrow().get(location) {
            return Ok(file.clone());
        }
        let Some(model) = self.model else {
            let location = Quoted(location);
            let message =
                format!("the data is in {location}, so the model must be opened by its path");
            return Err(Error::new(ErrorKind::Io, message));
        };
        let outside = || {
            invalid!(
                "the external data {} is outside the model's folder",
                Quoted(location)
            )
        };
        let downward = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        if !Path::new(location).components().all(downward) {
            return Err(outside());
        }
        let resolve = |path: &Path| {
            path.canonicalize()
                .map_err(|cause| unreadable(path, &cause))
        };
        let path = resolve(&model.with_file_name(location))?;
        // Download caches keep a model and its data as links into one store of files.
        let folders = [
            resolve(&model.with_file_name("."))?,
            resolve(model)?.with_file_name(""),
        ];
        if !folders.iter().any(|folder| path.starts_with(folder)) {
            return Err(outside());
        }
        ensure!(
            path.is_file(),
            "the external data {} is not a file",
            Quoted(location)
        );
        let file = map(&path)?;
        self.files
            .borrow_mut()
            .insert(location.to_owned(), file.clone());
        Ok(file)
    }
}
