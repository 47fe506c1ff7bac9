//! Turns tensorlift's loop IR into machine code, objects and headers.

mod isa;
mod lower;
mod math;
mod vector;

pub use isa::{cranelift_isa, cranelift_isa_for};
pub use lower::{KERNEL_ALIGNMENT, KernelError, compile_kernel, kernel_clif, kernel_disassembly};
