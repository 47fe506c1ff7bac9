//! Loads, stores, gathers and addresses.

use cranelift_codegen::ir::types::{F32, F64, I8, I16, I32, I64};
use cranelift_codegen::ir::{InstBuilder, MemFlagsData, Type, Value};
use half::f16;
use tensorlift_wide::Intrinsic::*;

use crate::harness::{Builder, Kernel, LEVELS, Random, UNTOUCHED, pack, signed, unpack, vectors};

const COUNTS: [i64; 11] = [i64::MIN, -1, 0, 1, 2, 3, 7, 15, 16, 256, 1 << 32];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mask {
    None,
    Constant,
    Variable,
}

/// Appends a mask, or none, to arguments, given the parameter that holds the count.
type WithMask<'a> = dyn Fn(&mut Builder, Value, &[Value]) -> Vec<Value> + 'a;

/// Calls `test` with a way to append each kind of mask, a count, and how many lanes that leaves.
fn for_each_mask(ty: Type, masked: bool, test: impl Fn(&WithMask<'_>, i64, usize)) {
    let lanes = i64::from(ty.lane_count());
    let masks = COUNTS
        .into_iter()
        .flat_map(|count| [(Mask::Constant, count), (Mask::Variable, count)]);
    for (mask, count) in masks.filter(|_| masked).chain([(Mask::None, lanes)]) {
        let append = |b: &mut Builder, variable, arguments: &[Value]| {
            let count = if mask == Mask::Constant {
                b.integer(count)
            } else {
                variable
            };
            let lanes = (mask != Mask::None).then(|| b.call(FirstLanes, &[count], ty.as_int()));
            arguments.iter().copied().chain(lanes).collect()
        };
        test(&append, count, count.clamp(0, lanes) as usize);
    }
}

#[test]
fn loads_widen_and_zero_the_masked_lanes() {
    let cases = [
        (Load, F32, F32),
        (Load, I64, I64),
        (LoadU8, I8, I32),
        (LoadI8, I8, I32),
        (LoadU16, I16, I32),
        (LoadI16, I16, I32),
        (LoadHalf, I16, F32),
    ];
    let input = Random::new().bytes(64);
    for (intrinsic, stored, lane) in cases {
        for (level, ty) in vectors(&[lane]) {
            for_each_mask(
                ty,
                level.avx512 || intrinsic == Load,
                |with_mask, count, active| {
                    let kernel = Kernel::new(level, |b, [output, input, count, _]| {
                        // With no lane active, the address is null, which must not fault.
                        let address = if active == 0 { b.integer(0) } else { input };
                        let arguments = with_mask(b, count, &[address]);
                        let result = b.call(intrinsic, &arguments, ty);
                        b.store(result, output, 0);
                    });
                    let mut expected: Vec<_> = (unpack(stored, &input)[..active].iter())
                        .map(|&bits| match intrinsic {
                            LoadI8 | LoadI16 => signed(stored, bits) as u64,
                            LoadHalf => f16::from_bits(bits as u16).to_f32().to_bits().into(),
                            _ => bits,
                        })
                        .collect();
                    expected.resize(ty.lane_count() as usize, 0);
                    assert_eq!(
                        kernel.run(ty.bytes() as usize, &input, [count, 0]),
                        pack(ty, &expected),
                        "{level:?} {intrinsic:?} {ty} {count}"
                    );
                },
            );
        }
    }
}

#[test]
fn stores_narrow_and_keep_the_masked_lanes() {
    let cases = [
        (Store, F32, F32),
        (Store, I64, I64),
        (Store8, I8, I32),
        (Store16, I16, I32),
        (StoreHalf, I16, F32),
    ];
    let floats: Vec<u64> = (1..=16)
        .map(|lane| (lane as f32 / 7.0).to_bits().into())
        .collect();
    let input = pack(F32, &floats);
    for (intrinsic, stored, lane) in cases {
        for (level, ty) in vectors(&[lane]) {
            for_each_mask(
                ty,
                level.avx512 || intrinsic == Store,
                |with_mask, count, active| {
                    let kernel = Kernel::new(level, |b, [output, input, count, _]| {
                        let x = b.load(ty, input, 0);
                        let arguments = with_mask(b, count, &[output, x]);
                        b.effect(intrinsic, &arguments);
                    });
                    let mut lanes = unpack(ty, &input)[..active].to_vec();
                    for bits in lanes.iter_mut().filter(|_| intrinsic == StoreHalf) {
                        *bits = f16::from_f32(f32::from_bits(*bits as u32)).to_bits().into();
                    }
                    let mut expected = pack(stored, &lanes);
                    expected.resize(80, UNTOUCHED);
                    assert_eq!(
                        kernel.run(80, &input, [count, 0]),
                        expected,
                        "{level:?} {intrinsic:?} {ty} {count}"
                    );
                },
            );
        }
    }
}

#[test]
fn gathers() {
    let mut random = Random::new();
    let input = random.bytes(1024);
    for (level, ty) in vectors(&[F32, F64]) {
        let size = ty.lane_type().bytes() as i64;
        let index_type = I32.by(ty.lane_count().max(4)).unwrap();
        let indices: Vec<i64> = (0..index_type.lane_count())
            .map(|_| random.below(100) as i64 - 50)
            .collect();
        for (intrinsic, scale) in [(Gather, size), (GatherBytes, 1)] {
            for_each_mask(ty, true, |with_mask, count, active| {
                let kernel = Kernel::new(level, |b, [output, input, count, _]| {
                    let bits: Vec<_> = indices.iter().map(|&index| index as u64).collect();
                    let required = [b.offset(input, 512), b.constant(index_type, &bits)];
                    let arguments = with_mask(b, count, &required);
                    // The second gather needs the mask that the first must not destroy.
                    for offset in [0, ty.bytes() as usize] {
                        let result = b.call(intrinsic, &arguments, ty);
                        b.store(result, output, offset);
                    }
                });
                let elements = indices[..active]
                    .iter()
                    .flat_map(|index| &input[(512 + index * scale) as usize..][..size as usize]);
                let mut expected: Vec<u8> = elements.copied().collect();
                expected.resize(ty.bytes() as usize, 0);
                assert_eq!(
                    kernel.run(2 * expected.len(), &input, [count, 0]),
                    expected.repeat(2),
                    "{level:?} {ty} {count}"
                );
            });
        }
    }
}

#[test]
fn scalars_extend_and_truncate() {
    let input = [0x81, 0x82, 0x83, 0x84, 0x85];
    for &level in LEVELS.iter() {
        let kernel = Kernel::new(level, |b, [output, input, x, _]| {
            let flags = MemFlagsData::new();
            let loads = [
                b.ins().uload8(I64, flags, input, 1),
                b.ins().sload8(I64, flags, input, 1),
                b.ins().uload16(I64, flags, input, 1),
                b.ins().sload16(I64, flags, input, 1),
                b.ins().uload32(flags, input, 1),
                b.ins().sload32(flags, input, 1),
            ];
            for (index, load) in loads.into_iter().enumerate() {
                b.store(load, output, index * 8);
            }
            b.ins().istore8(flags, x, output, 48);
            b.ins().istore16(flags, x, output, 56);
            b.ins().istore32(flags, x, output, 64);
        });
        let expected = [
            0x82,
            0xffff_ffff_ffff_ff82,
            0x8382,
            0xffff_ffff_ffff_8382,
            0x8584_8382,
            0xffff_ffff_8584_8382,
            0xa5a5_a5a5_a5a5_a588,
            0xa5a5_a5a5_a5a5_7788,
            0xa5a5_a5a5_5566_7788,
        ];
        assert_eq!(
            unpack(I64, &kernel.run(72, &input, [0x1122_3344_5566_7788, 0])),
            expected
        );
    }
}

#[test]
fn addresses_of_every_shape() {
    let input = Random::new().bytes(512);
    for &level in LEVELS.iter() {
        // The large terms cancel, but cannot be summed in a displacement.
        for (inner, outer) in [(0, 0), (3, -5), (1 << 29, 0), (1 << 40, 7)] {
            for scale in [1, 2, 3, 4, 8, 16] {
                let kernel = Kernel::new(level, |b, [output, input, index, _]| {
                    let (index, factor) = (b.offset(index, inner), b.integer(scale));
                    let scaled = b.ins().imul(factor, index);
                    let base = b.offset(input, outer);
                    let sum = b.ins().iadd(scaled, base);
                    let address = b.offset(sum, 16);
                    for prefetch in [PrefetchT0, PrefetchT1, PrefetchNta, PrefetchW] {
                        b.effect(prefetch, &[address]);
                    }
                    let x = b.load(I64, address, 8);
                    b.store(x, output, 0);
                });
                let start = (5 * scale + outer + 24) as usize;
                assert_eq!(kernel.run(8, &input, [5 - inner, 0]), input[start..][..8]);
            }
        }
    }
}

#[test]
fn a_load_is_not_moved_past_a_store() {
    for (level, ty) in vectors(&[I32]) {
        let lanes = ty.lane_count() as usize;
        let kernel = Kernel::new(level, |b, [output, ..]| {
            let (vector, scalar) = (b.load(ty, output, 0), b.load(I32, output, 0));
            let zero = b.constant(ty, &vec![0; lanes]);
            b.store(zero, output, 0);
            let splat = b.ins().splat(ty, scalar);
            let sum = b.ins().iadd(splat, vector);
            b.store(sum, output, 0);
        });
        assert_eq!(
            unpack(ty, &kernel.run(lanes * 4, &[], [0; 2])),
            vec![0x4b4b_4b4a; lanes]
        );
    }
}
