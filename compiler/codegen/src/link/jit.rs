//! Maps a module into this process.

use std::io::{self, Write};
use std::sync::Arc;

use memmap2::{Mmap, MmapMut, MmapRaw};
use tensorlift_runtime::{Backing, Model, Pages, abi};

use super::image::{Addresses, Image};
use crate::Error;
use crate::module::{FLAG_BYTES, Module};
use crate::weights::Weights;

struct Mapped {
    /// Text, tables and flags, each on pages of their own.
    memory: MmapRaw,
    tables_offset: usize,
    weights: Pages<Mmap>,
    module: Arc<Module>,
}

/// No page is ever both writable and executable.
pub fn map(module: Arc<Module>, weights: &Weights) -> Result<Model, Error> {
    let weights = weights.to_memory()?.freeze()?;
    let image = Image::new(&module);
    // SAFETY: `sysconf` has no preconditions.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let tables_offset = image.text_bytes.next_multiple_of(page);
    let flags_offset = (tables_offset + module.tables.bytes.len()).next_multiple_of(page);
    let mut memory = MmapMut::map_anon(flags_offset + FLAG_BYTES)?;
    let start = memory.as_mut_ptr().expose_provenance();
    let addresses = Addresses {
        text: start as u64,
        tables: (start + tables_offset) as u64,
        flags: (start + flags_offset) as u64,
        weights: weights.as_ptr().expose_provenance() as u64,
    };
    image.write_text(&mut memory, addresses);
    image.write_tables(&mut memory[tables_offset..], addresses);

    let memory = MmapRaw::from(memory);
    // On aarch64, Linux syncs the instruction cache when a page first becomes executable.
    for (part, protection) in [
        (0..tables_offset, libc::PROT_READ | libc::PROT_EXEC),
        (tables_offset..flags_offset, libc::PROT_READ),
    ] {
        let first = memory.as_mut_ptr().wrapping_add(part.start);
        // SAFETY: these are whole pages of our own mapping, and nothing borrows them.
        if unsafe { libc::mprotect(first.cast(), part.len(), protection) } != 0 {
            return Err(io::Error::last_os_error().into());
        }
    }
    let mapped = Mapped {
        memory,
        tables_offset,
        weights,
        module,
    };
    // SAFETY: this crate made the code and the descriptor, for this system, and `mapped` owns them.
    Ok(unsafe { Model::from_backing(Box::new(mapped)) }?)
}

impl Backing for Mapped {
    fn descriptor(&self) -> *const abi::Descriptor {
        self.memory.as_ptr().wrapping_add(self.tables_offset).cast()
    }

    fn write_to(&self, sink: &mut dyn Write) -> io::Result<()> {
        super::write_shared_object_head(&self.module, sink)?;
        sink.write_all(&self.weights)
    }
}
