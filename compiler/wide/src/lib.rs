//! Lowers Cranelift IR with 128-, 256- and 512-bit vectors to x86-64 code for AVX2 or AVX-512.
//!
//! The input is not optimised and keeps its order. Dead instructions are dropped, constants are
//! rebuilt at each use, and addresses, single-use loads and splats of loads become memory operands.
//! Nothing is hoisted or shared: that is the caller's job.
//!
//! The stages are `select`, `dead`, `fused`, `spill`, `allocate`, `emit` and `layout`. Blocks keep
//! their layout order, except that cold ones go last. Spills stay out of a loop best if it is contiguous.
//!
//! # Accepted input
//!
//! A function takes up to four `i64` parameters, returns nothing and calls only [`Intrinsic`]s. Its
//! calling convention is System V or Windows fastcall. Sized stack slots are aligned to at most 64.
//!
//! Vectors are 128 or 256 bits wide, or 512 with [`Features::avx512`]; widths mix freely. Their
//! lanes are `i32`, `i64`, `f32` or `f64`. Vectors of `i8` and `i16` can be loaded, stored, bitcast,
//! combined bitwise and passed to intrinsics.
//!
//! | Types | Opcodes |
//! | --- | --- |
//! | all | `load`, `store`, `bitcast`, `select`, `band`, `bor`, `bxor`, `bnot`, block parameters |
//! | control | `jump`, `brif`, `return`, `stack_addr`, `call` of an intrinsic |
//! | `i8` to `i64` | `iconst`, `iadd`, `isub`, `ineg`, `iabs`, `imul`, `smin`, `smax`, `umin`, `umax`, `ishl`, `ushr`, `sshr`, `icmp`, `uextend`, `sextend`, `ireduce`, `bmask`, `uload8` to `sload32`, `istore8` to `istore32` |
//! | `i64` | `sdiv`, `udiv`, `srem`, `urem`, `umulhi`, `smulhi` |
//! | floats and float vectors | `f32const`, `f64const`, `fadd`, `fsub`, `fmul`, `fdiv`, `sqrt`, `fma`, `fneg`, `fabs`, `fcopysign`, `floor`, `ceil`, `trunc`, `nearest` |
//! | float vectors | `fcmp`, `fcvt_from_sint` and `fcvt_from_uint` (as [`Intrinsic::FromSigned`] and [`Intrinsic::FromUnsigned`]) |
//! | integer vectors | `iadd`, `isub`, `ineg`, `iabs`, `imul`, `smin`, `smax`, `umin`, `umax`, `icmp`, and `ishl`, `ushr`, `sshr`, `rotl` by a scalar |
//! | vectors | `vconst`, `splat`, `scalar_to_vector`, `insertlane`, `extractlane`, `bitselect`, `vany_true`, `vall_true`, `vhigh_bits` |
//!
//! All of these work at both levels and for both lane widths, unless an intrinsic says otherwise.
//! A frame holds at most 1 MiB.
//! The code never traps: division by zero gives zero and a remainder of zero, and `i64::MIN / -1`
//! wraps. Memory need not be aligned.
//!
//! # Masks
//!
//! A mask is an integer vector whose lanes are all ones or all zeros, as comparisons give. With
//! AVX-512 a mask stays in a mask register through bitwise operations, bitcasts that keep the lane
//! count, [`Intrinsic::SignExtend`], [`Intrinsic::Narrow`], halves and concatenation.

#![forbid(unsafe_code)]

mod allocate;
mod convention;
mod dead;
mod emit;
mod encode;
mod flow;
mod frame;
mod fused;
mod intrinsic;
mod layout;
mod liveness;
mod machine;
mod select;
mod spill;

use cranelift_codegen::ir::Function;

pub use intrinsic::Intrinsic;

/// The address of a function's first byte must be a multiple of this.
pub const ALIGNMENT: usize = 64;

/// What the code may use beyond x86-64-v3 (AVX2, FMA, F16C, BMI2).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Features {
    /// AVX-512 F, VL, BW and DQ: x86-64-v4.
    pub avx512: bool,
    /// AVX512-VNNI together with `avx512`, otherwise AVX-VNNI.
    pub vnni: bool,
    /// AVX512-BF16. Needs `avx512`.
    pub bf16: bool,
}

/// A position-independent function with no relocations.
#[derive(Clone, Debug)]
pub struct Code {
    /// The instructions, then the constants that they read. To be placed at [`ALIGNMENT`].
    pub bytes: Vec<u8>,
    /// How many of `bytes` are instructions.
    pub text_size: usize,
    /// How many stores to and loads from spill slots there are.
    pub spills: usize,
    /// How many copies between registers the register allocator added.
    pub moves: usize,
}

impl Code {
    /// Lists the instructions in Intel syntax, one a line, each after its offset.
    pub fn disassemble(&self) -> String {
        use iced_x86::{Decoder, DecoderOptions, Formatter, IntelFormatter};
        let mut formatter = IntelFormatter::new();
        let mut text = String::new();
        for instruction in Decoder::new(64, &self.bytes[..self.text_size], DecoderOptions::NONE) {
            text += &format!("{:4x}  ", instruction.ip());
            formatter.format(&instruction, &mut text);
            text.push('\n');
        }
        text
    }
}

/// Why a function was not compiled.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The function uses something that is not accepted with the given features.
    #[error("cannot lower {0}")]
    Unsupported(String),
    /// Register allocation or encoding failed, which is a bug in this crate.
    #[error("internal error in the x86-64 back end: {0}")]
    Internal(String),
}

/// Compiles `function`, which must pass Cranelift's verifier.
pub fn compile(function: &Function, features: Features) -> Result<Code, Error> {
    lower(function, features, false)
}

/// As [`compile`], but also proves the register allocation right, which is slow.
pub fn compile_checked(function: &Function, features: Features) -> Result<Code, Error> {
    lower(function, features, true)
}

fn lower(function: &Function, features: Features, check: bool) -> Result<Code, Error> {
    let convention = convention::Convention::of(&function.signature)?;
    let mut program = select::select(function, features, &convention)?;
    dead::remove(&mut program);
    let liveness = liveness::Liveness::new(&program);
    fused::choose_forms(&mut program, &liveness);
    let environment = allocate::environment(features, &convention);
    if spill::relieve(&mut program, &liveness, allocate::capacity(&environment)) {
        dead::remove(&mut program);
    }
    let numbered = allocate::Numbered::new(&program);
    let allocation = numbered.allocate(&environment, check)?;
    let frame = frame::Frame::new(&program, &allocation, &convention)?;
    emit::emit(&program, &numbered, &allocation, &frame, features)
}
