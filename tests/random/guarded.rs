//! Buffers that touch an inaccessible page.

use std::ffi::c_void;
use std::sync::Mutex;

use memmap2::MmapMut;

use crate::host::Setting;

/// A multiple of every system's page size.
const GUARD: usize = 64 << 10;

/// Larger mappings are not used again.
const MOST_RECYCLED: usize = 1 << 20;

/// Mapping pages takes longer than most calls. Only ever tried, since a fork may leave it locked.
static IDLE: Mutex<Vec<MmapMut>> = Mutex::new(Vec::new());

pub struct Guarded {
    /// A guard, the usable pages and a guard. `None` once it has been given back.
    map: Option<MmapMut>,
    start: usize,
    length: usize,
    read_only: bool,
}

fn protect(pages: &mut [u8], protection: libc::c_int) {
    // SAFETY: these are whole pages of a map of ours, and Rust touches them only as they then allow.
    let status = unsafe { libc::mprotect(pages.as_mut_ptr().cast(), pages.len(), protection) };
    assert_eq!(status, 0);
}

impl Guarded {
    /// Filled with the setting's poison.
    pub fn new(length: usize, alignment: usize, setting: Setting) -> Guarded {
        let span = length.next_multiple_of(GUARD);
        let recycled = IDLE.try_lock().ok().and_then(|mut idle| {
            let position = idle.iter().rposition(|map| map.len() == span + 2 * GUARD)?;
            Some(idle.swap_remove(position))
        });
        let map = recycled.unwrap_or_else(|| {
            let mut map = MmapMut::map_anon(span + 2 * GUARD).unwrap();
            protect(&mut map[..GUARD], libc::PROT_NONE);
            protect(&mut map[GUARD + span..], libc::PROT_NONE);
            map
        });
        let gap = span - length.next_multiple_of(alignment);
        let mut guarded = Guarded {
            map: Some(map),
            start: GUARD + if setting.guard_after { gap } else { 0 },
            length,
            read_only: false,
        };
        guarded.bytes().fill(setting.poison);
        guarded
    }

    pub fn read_only(bytes: &[u8], alignment: usize, setting: Setting) -> Guarded {
        let mut guarded = Guarded::new(bytes.len(), alignment, setting);
        guarded.bytes().copy_from_slice(bytes);
        protect(guarded.pages(), libc::PROT_READ);
        guarded.read_only = true;
        guarded
    }

    /// Unmaps the pages, so that any later use of them crashes.
    pub fn unmap(mut self) {
        self.map = None;
    }

    fn pages(&mut self) -> &mut [u8] {
        &mut self.map.as_mut().unwrap()[GUARD..][..self.length.next_multiple_of(GUARD)]
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        &mut self.map.as_mut().unwrap()[self.start..][..self.length]
    }

    pub fn pointer(&mut self) -> *mut c_void {
        self.bytes().as_mut_ptr().cast()
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        if self.read_only {
            protect(self.pages(), libc::PROT_READ | libc::PROT_WRITE);
        }
        if let Ok(mut idle) = IDLE.try_lock() {
            idle.extend(self.map.take().filter(|map| map.len() <= MOST_RECYCLED));
        }
    }
}
