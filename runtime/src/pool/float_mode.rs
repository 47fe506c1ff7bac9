//! The rounding and flush-to-zero settings, which belong to a thread.
//!
//! Workers take on the caller's. Otherwise, in a host that changes them, a result would depend on
//! which thread computed it.

use std::arch::asm;

#[derive(Clone, Copy, PartialEq)]
pub struct FloatMode(u64);

impl FloatMode {
    pub fn current() -> FloatMode {
        let mut bits = 0_u64;
        // SAFETY: this only copies a control register to `bits`.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!("stmxcsr [{}]", in(reg) &raw mut bits, options(nostack, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            asm!("mrs {}, fpcr", inout(reg) bits, options(nomem, nostack, preserves_flags));
        }
        // The low bits of MXCSR record past exceptions, which are no part of the mode.
        FloatMode(
            bits & if cfg!(target_arch = "x86_64") {
                !0x3f
            } else {
                !0
            },
        )
    }

    /// # Safety
    ///
    /// Rust assumes the default mode, so this thread must not do Rust's floating-point arithmetic.
    pub unsafe fn adopt(self) {
        if self == FloatMode::current() {
            return;
        }
        // SAFETY: the bits came from the same register, and the caller vouches for the thread.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!("ldmxcsr [{}]", in(reg) &raw const self.0, options(nostack));
            #[cfg(target_arch = "aarch64")]
            asm!("msr fpcr, {}", in(reg) self.0, options(nomem, nostack));
        }
    }
}
