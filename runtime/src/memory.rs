//! Aligned memory whose allocation may fail.

use std::alloc::Layout;
use std::ffi::c_void;
use std::ops::{Deref, DerefMut};
use std::ptr::{NonNull, null_mut};

use memmap2::{Mmap, MmapMut};

use crate::{Error, recycle};

const CACHE_LINE: usize = 64;
pub(crate) const HUGE_PAGE: usize = 2 << 20;
/// About how long the system takes to provide that much memory in small pages.
#[cfg(target_os = "linux")]
const SMALL_PAGES_TIME: std::time::Duration = std::time::Duration::from_micros(500);

/// Owned bytes, aligned to 64.
pub struct Buffer {
    /// One cache line into an allocation that starts with its own size, so that compiled code can
    /// release a block, or hand it over, by its address alone.
    data: NonNull<u8>,
    length: usize,
}

// SAFETY: a buffer owns its bytes, like a `Box<[u8]>`.
unsafe impl Send for Buffer {}
// SAFETY: a shared buffer allows only reading.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// The bytes must be written before the buffer is read or leaves this crate.
    pub(crate) fn uninitialised(length: usize) -> Result<Buffer, Error> {
        let block = recycle::acquire(length.saturating_add(CACHE_LINE), CACHE_LINE);
        let (start, layout) = block.ok_or(Error::Memory { bytes: length })?;
        // SAFETY: the allocation is aligned and holds at least a cache line.
        let data = unsafe {
            start.cast::<Layout>().write(layout);
            start.add(CACHE_LINE)
        };
        Ok(Buffer { data, length })
    }

    /// # Safety
    ///
    /// `block` came from [`allocate`], has no other owner, and has `length` initialised bytes.
    pub(crate) unsafe fn adopt(block: NonNull<u8>, length: usize) -> Buffer {
        Buffer {
            data: block,
            length,
        }
    }

    /// The address of the first byte. It stays the same when the buffer is moved.
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.data.as_ptr()
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the buffer owns `length` bytes, which were written before anything could read it.
        unsafe { std::slice::from_raw_parts(self.data.as_ptr(), self.length) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: `uninitialised` made this allocation and put its layout at the start.
        unsafe {
            let start = self.data.sub(CACHE_LINE);
            recycle::release(start, start.cast::<Layout>().read());
        }
    }
}

/// The allocator that compiled code is given.
pub(crate) extern "C" fn allocate(_: *mut c_void, bytes: usize) -> *mut c_void {
    Buffer::uninitialised(bytes).map_or(null_mut(), |buffer| {
        std::mem::ManuallyDrop::new(buffer).as_mut_ptr().cast()
    })
}

/// # Safety
///
/// `block` came from [`allocate`] and is not used again.
pub(crate) unsafe extern "C" fn release(_: *mut c_void, block: *mut c_void) {
    // SAFETY: the caller gives up the block, and none of its bytes is read.
    drop(NonNull::new(block.cast()).map(|block| unsafe { Buffer::adopt(block, 0) }));
}

/// Zeroed memory straight from the operating system, on huge pages if it is large.
pub struct Pages<Map = MmapMut> {
    map: Map,
    start: usize,
    length: usize,
}

impl Pages {
    pub fn new(length: usize) -> Result<Pages, Error> {
        // Small pages fall on cache sets unevenly, which already slows what half fills a second-level cache.
        let huge = length >= HUGE_PAGE / 4;
        // Room to align the start, and to end on a whole huge page.
        let slack = if huge { 2 * HUGE_PAGE } else { 0 };
        let map = MmapMut::map_anon(length.saturating_add(slack));
        let map = map.map_err(|_| Error::Memory { bytes: length })?;
        let start = if huge {
            map.as_ptr().align_offset(HUGE_PAGE)
        } else {
            0
        };
        #[cfg(target_os = "linux")]
        if huge {
            // Only a hint: a kernel without transparent huge pages refuses it.
            let whole = length.next_multiple_of(HUGE_PAGE);
            let _ = map.advise_range(memmap2::Advice::HugePage, start, whole);
        }
        Ok(Pages { map, start, length })
    }

    /// Gets all pages now, for memory that is about to be filled.
    ///
    /// A virtual machine may have given its free huge pages back to the host, and then takes ten
    /// times as long for them as for small ones. If they come that slowly the rest are small, and
    /// the system joins them later.
    pub fn populate(&mut self) {
        #[cfg(target_os = "linux")]
        if self.length >= HUGE_PAGE {
            use memmap2::Advice::{HugePage, NoHugePage, PopulateWrite};
            let mut deadline = std::time::Instant::now() + 8 * SMALL_PAGES_TIME;
            for done in (0..self.length).step_by(HUGE_PAGE) {
                let late = std::time::Instant::now() > deadline;
                let (advice, bytes) = match late {
                    true => (
                        &[NoHugePage, PopulateWrite, HugePage][..],
                        self.length - done,
                    ),
                    false => (&[PopulateWrite][..], HUGE_PAGE),
                };
                for &advice in advice {
                    // Only hints: without them each page comes when it is first written.
                    let _ = self.map.advise_range(advice, self.start + done, bytes);
                }
                if late {
                    break;
                }
                deadline += SMALL_PAGES_TIME;
            }
        }
    }

    /// Makes the memory read-only.
    pub fn freeze(self) -> std::io::Result<Pages<Mmap>> {
        let Pages { map, start, length } = self;
        let map = map.make_read_only()?;
        Ok(Pages { map, start, length })
    }
}

impl<Map: Deref<Target = [u8]>> Deref for Pages<Map> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.map[self.start..][..self.length]
    }
}

impl AsRef<[u8]> for Pages {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl DerefMut for Pages {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.map[self.start..][..self.length]
    }
}

/// Memory for one call at a time. It grows on demand and shrinks when it is mostly unused.
#[derive(Default)]
pub(crate) struct Scratch {
    pages: Option<Pages>,
    /// How many calls in a row used only a small part.
    small_calls: u32,
}

impl Scratch {
    /// No more than this is always kept.
    const MODEST: usize = 4 << 20;
    /// More than this is given back at the first small call.
    const HUGE: usize = 256 << 20;
    /// Sizes between the two wait this many small calls, so that mixed sizes do not thrash.
    const PATIENCE: u32 = 8;

    pub fn capacity(&self) -> usize {
        self.pages.as_ref().map_or(0, |pages| pages.length)
    }

    #[inline]
    pub fn reserve(&mut self, bytes: usize) -> Result<&mut [u8], Error> {
        let capacity = self.capacity();
        let small = capacity > Self::MODEST && bytes < capacity / 4;
        self.small_calls = if small { self.small_calls + 1 } else { 0 };
        let wasteful = self.small_calls >= Self::PATIENCE || (small && capacity > Self::HUGE);
        if bytes > capacity || wasteful {
            *self = Scratch::default();
            // Headroom spares a growing sequence a new mapping at every step.
            let roomy = Pages::new(bytes.saturating_add(bytes.min(Self::HUGE) / 8));
            self.pages = Some(roomy.map_err(|_| Error::Memory { bytes })?);
        }
        Ok(self.pages.as_deref_mut().unwrap_or_default())
    }
}
