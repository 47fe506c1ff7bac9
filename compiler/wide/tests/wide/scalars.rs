//! What only general registers do: division, high products, extensions and selection.

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{F32, F64, I32, I64};
use cranelift_codegen::ir::{InstBuilder, Opcode, Value};

use crate::harness::{Builder, Kernel, LEVELS, Random, signed, vectors};
use crate::integers::{binary, holds, scalars};
use crate::lanewise::{all_ones, check};

#[test]
fn division_and_high_products_never_trap() {
    let cases = [
        (
            Opcode::Sdiv,
            (|a, b| if b == 0 { 0 } else { a.wrapping_div(b) }) as fn(i64, i64) -> i64,
        ),
        (Opcode::Srem, |a, b| a.checked_rem(b).unwrap_or(0)),
        (Opcode::Udiv, |a, b| {
            (a as u64).checked_div(b as u64).unwrap_or(0) as i64
        }),
        (Opcode::Urem, |a, b| {
            (a as u64).checked_rem(b as u64).unwrap_or(0) as i64
        }),
        (Opcode::Smulhi, |a, b| {
            ((i128::from(a) * i128::from(b)) >> 64) as i64
        }),
        (Opcode::Umulhi, |a, b| {
            ((u128::from(a as u64) * u128::from(b as u64)) >> 64) as i64
        }),
    ];
    let edges = [
        0,
        1,
        -1,
        2,
        7,
        8,
        -7,
        1 << 31,
        1 << 40,
        i64::MIN,
        i64::MIN + 1,
        i64::MAX,
    ];
    for &level in LEVELS.iter() {
        for (opcode, model) in cases {
            check(level, &[I64; 2], &binary(opcode), &|x| {
                model(x[0] as i64, x[1] as i64) as u64
            });
            check(level, &[I64], &|b, x| binary(opcode)(b, &[x[0]; 2]), &|x| {
                model(x[0] as i64, x[0] as i64) as u64
            });
            for divisor in edges {
                let kernel = Kernel::new(level, |b, [output, _, dividend, variable]| {
                    for (index, divisor) in [variable, b.integer(divisor)].into_iter().enumerate() {
                        let result = binary(opcode)(b, &[dividend, divisor]);
                        b.store(result, output, index * 8);
                    }
                });
                for dividend in edges {
                    let expected = model(dividend, divisor).to_le_bytes().repeat(2);
                    assert_eq!(
                        kernel.run(16, &[], [dividend, divisor]),
                        expected,
                        "{opcode} {dividend} {divisor}"
                    );
                }
            }
        }
    }
}

#[test]
fn narrow_values_ignore_their_high_bits() {
    for (level, ty) in scalars().into_iter().filter(|&(_, ty)| ty != I64) {
        let reduced = |finish: fn(&mut Builder, Value) -> Value| {
            move |b: &mut Builder, x: &[Value]| {
                let narrow = b.ins().ireduce(ty, x[0]);
                finish(b, narrow)
            }
        };
        let low = |x: &[u64]| crate::harness::truncate(ty, x[0]);
        check(
            level,
            &[I64],
            &reduced(|b, x| b.ins().uextend(I64, x)),
            &low,
        );
        check(
            level,
            &[I64],
            &reduced(|b, x| b.ins().sextend(I64, x)),
            &|x| signed(ty, x[0]) as u64,
        );
        check(
            level,
            &[I64],
            &reduced(|b, x| b.ins().bmask(I64, x)),
            &|x| all_ones(low(x) != 0),
        );
        check(level, &[I64], &reduced(|b, x| b.ins().ushr(x, x)), &|x| {
            low(x) >> (low(x) % u64::from(ty.bits()))
        });
    }
}

#[test]
fn selection_by_a_comparison() {
    for (level, ty) in scalars() {
        for &condition in IntCC::all() {
            let build = |b: &mut Builder, x: &[Value]| {
                let test = b.ins().icmp(condition, x[0], x[1]);
                b.ins().select(test, x[2], x[0])
            };
            check(level, &[ty; 3], &build, &|x| {
                if holds(condition, ty, x[0], x[1]) {
                    x[2]
                } else {
                    x[0]
                }
            });
        }
    }
}

#[test]
fn selection_of_vectors_and_floats() {
    let floats = LEVELS
        .iter()
        .flat_map(|&level| [(level, F32), (level, F64)]);
    for (level, ty) in floats.chain(vectors(&[I32, F64])) {
        let bytes = ty.bytes() as usize;
        let input = Random::new().bytes(2 * bytes);
        let kernel = Kernel::new(level, |b, [output, input, condition, _]| {
            let (first, second) = (b.load(ty, input, 0), b.load(ty, input, bytes));
            let result = b.ins().select(condition, first, second);
            b.store(result, output, 0);
        });
        assert_eq!(kernel.run(bytes, &input, [1 << 40, 0]), input[..bytes]);
        assert_eq!(kernel.run(bytes, &input, [0, 0]), input[bytes..]);
    }
}

#[test]
fn bitcasts_cross_register_kinds() {
    for &level in LEVELS.iter() {
        for (from, to) in [(I32, F32), (F32, I32), (I64, F64), (F64, I64)] {
            check(level, &[from], &|b, x| b.cast(to, x[0]), &|x| x[0]);
        }
    }
}
