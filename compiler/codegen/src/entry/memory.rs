//! Copies memory and grows heap blocks, with no library.

use std::mem::offset_of;

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I8, I8X16, I64};
use cranelift_codegen::ir::{InstBuilder, Value};
use cranelift_codegen::isa::TargetIsa;
use tensorlift_runtime::abi::Context;

use super::assembler::{Assembler, Unit, Word};
use super::frame;
use crate::module::Routine;

/// Generates `copy(destination, source, bytes)`. A null source stands for zeros.
pub fn generate_copy(isa: &dyn TargetIsa) -> Unit {
    Unit::build(isa, Routine::Copy, |code, [destination, source, bytes]| {
        let zeros = code.stack(16);
        code.store(zeros, 0, 0);
        code.store(zeros, 8, 0);
        let advance = code.select(source, -1, 0);
        let source = code.select(source, source, zeros);
        let whole = code.and(bytes, -16);
        let mut done = code.word(0);
        for (ty, end) in [(I8X16, whole), (I8, bytes)] {
            done = code.walk(done, end, |code, offset| {
                let moved = code.and(offset, advance);
                let (from, to) = (code.add(source, moved), code.add(destination, offset));
                let value = code.builder.ins().load(ty, Assembler::ACCESS, from, 0);
                code.builder.ins().store(Assembler::ACCESS, value, to, 0);
                code.add(offset, ty.bytes() as usize)
            });
        }
        code.finish(&[]);
    })
}

/// Generates `reserve(context, block, bytes, keep)`, which gives 0 unless it fails.
pub fn generate_reserve(isa: &dyn TargetIsa) -> Unit {
    Unit::build(
        isa,
        Routine::Reserve,
        |code, [context, block, bytes, keep]| {
            let give = |code: &mut Assembler<'_>, result: i64, otherwise| {
                let result = code.word(result);
                code.finish(&[result]);
                code.builder.switch_to_block(otherwise);
            };
            let capacity = code.load(block, frame::BLOCK_CAPACITY);
            let grow = code.compare(bytes, IntCC::SignedGreaterThan, capacity);
            let enough = code.enter_if(grow);
            let keep = code.min(keep, capacity);
            let keep = code.max(keep, 0);
            let doubled = code.add(capacity, capacity);
            let least = code.select(keep, doubled, 0);
            let bytes = code.max(bytes, least);

            let allocate = code.load(context, offset_of!(Context, allocate));
            let missing = code.is_zero(allocate);
            let present = code.enter_if(missing);
            give(code, 1, present);
            let allocator = code.load(context, offset_of!(Context, allocator));
            let fresh = code.call_pointer(allocate, &[allocator.into(), bytes.into()], Some(I64));
            let fresh = fresh.expect("it has a result");
            let refused = code.is_zero(fresh);
            let granted = code.enter_if(refused);
            give(code, 1, granted);

            let old = code.load(block, 0);
            code.run(Routine::Copy, &[fresh, old, keep].map(Word::from));
            release(code, context, block);
            code.store(block, 0, fresh);
            code.store(block, frame::BLOCK_CAPACITY, bytes);
            code.leave(enough, enough);
            let success = code.word(0);
            code.finish(&[success]);
        },
    )
}

/// Emits code that gives a block's memory back, if it has any and the context wants it.
pub fn release(code: &mut Assembler<'_>, context: Value, block: Value) {
    let memory = code.load(block, 0);
    let callback = code.load(context, offset_of!(Context, release));
    let both = code.select(callback, memory, 0);
    code.when(both, |code| {
        let allocator = code.load(context, offset_of!(Context, allocator));
        code.call_pointer(callback, &[allocator.into(), memory.into()], None);
    });
}
