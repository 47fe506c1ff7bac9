//! What is not accepted gives an error that names it.

use cranelift_codegen::ir::types::{F32X8, F32X16, I8X16, I32X8, I128};
use cranelift_codegen::ir::{InstBuilder, StackSlotData, StackSlotKind, Value};
use cranelift_codegen::isa::CallConv;
use tensorlift_wide::{Intrinsic, compile};

use crate::harness::{AVX2, Builder, function, function_for};

#[track_caller]
fn check(body: fn(&mut Builder, Value) -> Value, expected: &str) {
    let function = function(|b, [pointer, ..]| {
        let result = body(b, pointer);
        b.store(result, pointer, 0);
    });
    assert_eq!(
        compile(&function, AVX2).unwrap_err().to_string(),
        format!("cannot lower {expected}")
    );
}

#[test]
fn missing_features() {
    check(
        |b, pointer| b.load(F32X16, pointer, 0),
        "`load(i64) -> (f32x16)`: it needs AVX-512",
    );
    check(
        |b, pointer| {
            let mask = b.call(Intrinsic::FirstLanes, &[pointer], I32X8);
            b.call(Intrinsic::LoadU8, &[pointer, mask], I32X8)
        },
        "`LoadU8(i64, i32x8) -> (i32x8)`: it needs AVX-512",
    );
    check(
        |b, pointer| {
            let x = b.load(I32X8, pointer, 0);
            b.call(Intrinsic::DotBytes, &[x; 3], I32X8)
        },
        "`DotBytes(i32x8, i32x8, i32x8) -> (i32x8)`: it needs VNNI",
    );
}

#[test]
fn operations_and_types() {
    check(
        |b, pointer| b.ins().popcnt(pointer),
        "`popcnt(i64) -> (i64)`: it is not supported",
    );
    check(
        |b, pointer| b.load(I128, pointer, 0),
        "`load(i64) -> (i128)`: its types are not supported",
    );
    check(
        |b, pointer| b.call(Intrinsic::Min, &[pointer], F32X8),
        "`Min(i64) -> (f32x8)`: its types are not supported",
    );
    check(
        |b, pointer| {
            let x = b.load(I8X16, pointer, 0);
            b.ins().iadd(x, x)
        },
        "`iadd(i8x16, i8x16) -> (i8x16)`: its types are not supported",
    );
    check(
        |b, pointer| {
            let x = b.constant(I32X8, &[16; 8]);
            b.store(x, pointer, 0);
            b.call(Intrinsic::Permute, &[x; 3], I32X8)
        },
        "`Permute(i32x8, i32x8, i32x8) -> (i32x8)`: it needs indices within its two sources",
    );
}

#[test]
fn frames_and_signatures() {
    check(
        |b, pointer| {
            b.create_sized_stack_slot(StackSlotData::new(StackSlotKind::ExplicitSlot, u32::MAX, 0));
            pointer
        },
        "a stack frame of more than 1048576 bytes",
    );
    let error = compile(&function_for(CallConv::Tail, |_, _| {}), AVX2).unwrap_err();
    assert_eq!(
        error.to_string(),
        "cannot lower the signature `(i64, i64, i64, i64) tail`"
    );
}
