//! Keeps a few large blocks for the next call.
//!
//! The system allocator hands such blocks back to the kernel, and faulting their pages in again
//! takes longer than most kernels take to fill them. For the same reason, a new block asks for huge pages.

use std::alloc::{Layout, alloc, dealloc};
use std::ptr::NonNull;
use std::sync::Mutex;

use crate::memory::HUGE_PAGE;

/// Smaller blocks stay with the system allocator anyway.
const SMALLEST: usize = 64 << 10;
/// The most memory that lies idle here.
const LIMIT: usize = 64 << 20;

struct Block(NonNull<u8>, Layout);

// SAFETY: a block is owned memory that nothing else refers to.
unsafe impl Send for Block {}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: `release`'s caller gave up this allocation, which has this layout.
        unsafe { dealloc(self.0.as_ptr(), self.1) }
    }
}

/// Oldest first. It is only ever tried, so no thread waits for it, not even after a fork.
static IDLE: Mutex<Vec<Block>> = Mutex::new(Vec::new());

/// A block of at least `bytes`, which is not zero, and its layout.
#[inline]
pub(crate) fn acquire(bytes: usize, alignment: usize) -> Option<(NonNull<u8>, Layout)> {
    let recycled = (SMALLEST..=LIMIT).contains(&bytes);
    // Sizes come in steps of at most an eighth, so that an output that grows slowly still finds a block.
    let size = if recycled {
        bytes.next_multiple_of(bytes.next_power_of_two() / 16)
    } else {
        bytes.max(1)
    };
    let layout = Layout::from_size_align(size, alignment).ok()?;
    if recycled
        && let Ok(mut idle) = IDLE.try_lock()
        && let Some(position) = idle.iter().rposition(|block| block.1 == layout)
    {
        return Some((std::mem::ManuallyDrop::new(idle.remove(position)).0, layout));
    }
    // SAFETY: the layout is not empty.
    let start = NonNull::new(unsafe { alloc(layout) })?;
    #[cfg(target_os = "linux")]
    if bytes >= 2 * HUGE_PAGE {
        let skipped = start.addr().get().wrapping_neg() % HUGE_PAGE;
        let length = (bytes - skipped) / HUGE_PAGE * HUGE_PAGE;
        // SAFETY: the range lies inside the block, and this hint changes no contents.
        unsafe {
            libc::madvise(
                start.add(skipped).as_ptr().cast(),
                length,
                libc::MADV_HUGEPAGE,
            )
        };
    }
    Some((start, layout))
}

/// # Safety
///
/// The block and its layout came from [`acquire`], and it is not used again.
#[inline]
pub(crate) unsafe fn release(start: NonNull<u8>, layout: Layout) {
    let block = Block(start, layout);
    if (SMALLEST..=LIMIT).contains(&layout.size())
        && let Ok(mut idle) = IDLE.try_lock()
    {
        idle.push(block);
        while idle.iter().map(|block| block.1.size()).sum::<usize>() > LIMIT {
            idle.remove(0);
        }
    }
}
