//! Permutations, lane access and reductions of masks.

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{F32, F64, I8, I16, I32, I64};
use cranelift_codegen::ir::{InstBuilder, Value};
use tensorlift_wide::Intrinsic::*;

use crate::harness::{Builder, Kernel, Random, pack, unpack, vectors};
use crate::lanewise::check;

/// The shapes that transposes, interleaves and reductions use, then arbitrary ones.
fn patterns(lanes: usize, random: &mut Random) -> Vec<Vec<usize>> {
    let mut patterns = Vec::new();
    let mut add =
        |lane: &mut dyn FnMut(usize) -> usize| patterns.push((0..lanes).map(&mut *lane).collect());
    for size in (0..lanes.ilog2()).map(|power| 1 << power) {
        add(&mut |i| i ^ size);
        add(&mut |i| i % size);
        add(&mut |i| i + size);
        add(&mut |i| (i + size) % lanes);
        add(&mut |i| i + i / size % 2 * lanes);
        for high in 0..2 {
            add(&mut |i| (i & !size) + high * size + i / size % 2 * lanes);
            add(&mut |i| (i / size * 2 + high) * size + i % size);
            for group in [2 * size, 4 * size, lanes].map(|group| group.min(lanes)) {
                add(&mut |i| {
                    i / group * group
                        + i % group / (2 * size) * size
                        + high * group / 2
                        + i % size
                        + i / size % 2 * lanes
                });
            }
        }
    }
    add(&mut |i| i + lanes);
    add(&mut |i| lanes - 1 - i);
    for _ in 0..4 {
        add(&mut |_| random.below(2 * lanes));
        add(&mut |_| random.below(lanes));
        add(&mut |i| i ^ random.below(lanes.min(4)));
    }
    patterns
}

#[test]
fn constant_permutations() {
    let mut random = Random::new();
    for (level, ty) in vectors(&[F32, I64]) {
        let (lanes, bytes) = (ty.lane_count() as usize, ty.bytes() as usize);
        let input = random.bytes(2 * bytes);
        let mut cases = Vec::new();
        for pattern in patterns(lanes, &mut random) {
            let exact: Vec<_> = pattern.iter().map(|&index| Some(index)).collect();
            let partial = exact
                .iter()
                .map(|index| index.filter(|_| random.below(2) == 0))
                .collect();
            let swapped = exact
                .iter()
                .map(|index| index.map(|index| index ^ lanes))
                .collect();
            cases.extend([(exact.clone(), 1), (exact, 0), (partial, 1), (swapped, 1)]);
        }
        let kernel = Kernel::new(level, |b, [output, input, ..]| {
            let sources = [0, bytes].map(|offset| b.load(ty, input, offset));
            for (case, (pattern, second)) in cases.iter().enumerate() {
                let indices: Vec<_> = pattern
                    .iter()
                    .map(|index| index.map_or(u64::MAX, |index| index as u64))
                    .collect();
                let indices = b.constant(ty.as_int(), &indices);
                let result = b.call(Permute, &[sources[0], sources[*second], indices], ty);
                b.store(result, output, case * bytes);
            }
        });
        let (output, input) = (
            unpack(ty, &kernel.run(cases.len() * bytes, &input, [0; 2])),
            unpack(ty, &input),
        );
        for ((pattern, second), found) in cases.iter().zip(output.chunks(lanes)) {
            let matches = |(index, &found): (&Option<usize>, &u64)| {
                index.is_none_or(|index| input[index % (lanes << second)] == found)
            };
            assert!(
                pattern.iter().zip(found).all(matches),
                "{level:?} {ty} {pattern:?}"
            );
        }
    }
}

#[test]
fn variable_permutations() {
    let mut random = Random::new();
    for (level, ty) in vectors(&[F32, F64, I8]) {
        let (lanes, bytes) = (ty.lane_count() as usize, ty.bytes() as usize);
        let intrinsic = if ty.lane_type() == I8 {
            PermuteBytes
        } else {
            PermuteVariable
        };
        let kernel = Kernel::new(level, |b, [output, input, ..]| {
            let arguments = [b.load(ty, input, 0), b.load(ty.as_int(), input, bytes)];
            let result = b.call(intrinsic, &arguments, ty);
            b.store(result, output, 0);
        });
        for _ in 0..8 {
            let input = random.bytes(2 * bytes);
            let values = unpack(ty, &input);
            let expected: Vec<_> = (values[lanes..].iter().enumerate())
                .map(|(lane, &index)| match intrinsic {
                    PermuteBytes if index >= 0x80 => 0,
                    PermuteBytes => values[lane / 16 * 16 + index as usize % 16],
                    _ => values[index as usize % lanes],
                })
                .collect();
            assert_eq!(
                unpack(ty, &kernel.run(bytes, &input, [0; 2])),
                expected,
                "{level:?} {ty}"
            );
        }
    }
}

#[test]
fn halves_are_split_and_joined() {
    for (level, ty) in vectors(&[F32, I64])
        .into_iter()
        .filter(|(_, ty)| ty.bytes() > 16)
    {
        let half = ty.lane_type().by(ty.lane_count() / 2).unwrap();
        check(level, &[ty], &|b, x| b.call(LowHalf, x, half), &|x| x[0]);
        let rejoin = |b: &mut Builder, x: &[Value]| {
            let halves = [LowHalf, HighHalf].map(|side| b.call(side, x, half));
            b.call(Concatenate, &halves, ty)
        };
        check(level, &[ty], &rejoin, &|x| x[0]);
    }
}

#[test]
fn lanes_are_extracted_inserted_and_splatted() {
    for (level, ty) in vectors(&[I8, I16, I32, I64, F32, F64]) {
        let (lanes, bytes, scalar) = (
            ty.lane_count() as usize,
            ty.bytes() as usize,
            ty.lane_type(),
        );
        let full = scalar.bytes() >= 4;
        let input = Random::new().bytes(2 * bytes);
        let values = unpack(ty, &input);
        let mut expected = Vec::new();
        let kernel = Kernel::new(level, |b, [output, input, ..]| {
            let [first, second] = [0, bytes].map(|offset| b.load(ty, input, offset));
            for lane in 0..lanes {
                for source in 0..3 {
                    let x = match source {
                        0 => b.ins().extractlane(first, lane as u8),
                        1 => b.load(scalar, input, lane * scalar.bytes() as usize),
                        _ => b.constant(scalar, &values[lane..]),
                    };
                    let mut results = vec![(b.ins().splat(ty, x), vec![values[lane]; lanes])];
                    if full || bytes == 16 {
                        let mut inserted = values[lanes..].to_vec();
                        inserted[lanes - 1 - lane] = values[lane];
                        results.push((
                            b.ins().insertlane(second, x, (lanes - 1 - lane) as u8),
                            inserted,
                        ));
                    }
                    if full {
                        results.push((
                            b.ins().scalar_to_vector(ty, x),
                            [vec![values[lane]], vec![0; lanes - 1]].concat(),
                        ));
                    }
                    for (result, lanes) in results {
                        b.store(result, output, expected.len());
                        expected.extend(pack(ty, &lanes));
                    }
                }
            }
        });
        assert!(
            kernel.run(expected.len(), &input, [0; 2]) == expected,
            "{level:?} {ty}\n{}",
            kernel.code.disassemble()
        );
    }
}

#[test]
fn any_all_and_high_bits() {
    for (level, ty) in vectors(&[I32, I64]) {
        let lanes = ty.lane_count() as usize;
        let kernel = Kernel::new(level, |b, [output, input, ..]| {
            let (x, zero) = (b.load(ty, input, 0), b.constant(ty, &vec![0; lanes]));
            // Inverting a mask sets the bits above its lanes too.
            let is_zero = b.ins().icmp(IntCC::Equal, x, zero);
            let is_set = b.ins().bnot(is_zero);
            let results = [
                b.ins().vany_true(x),
                b.ins().vany_true(is_set),
                b.ins().vall_true(x),
                b.ins().vall_true(is_set),
            ];
            let results = results.map(|result| b.ins().uextend(I32, result));
            let bits = b.ins().vhigh_bits(I32, is_set);
            for (index, result) in results.into_iter().chain([bits]).enumerate() {
                b.store(result, output, index * 4);
            }
        });
        let full = (1_u64 << lanes) - 1;
        for set in (0..lanes)
            .flat_map(|lane| [1 << lane, full ^ 1 << lane])
            .chain([0, full])
        {
            let input: Vec<_> = (0..lanes).map(|lane| (set >> lane & 1) << 8).collect();
            let (any, all) = (u64::from(set != 0), u64::from(set == full));
            assert_eq!(
                unpack(I32, &kernel.run(20, &pack(ty, &input), [0; 2])),
                [any, any, all, all, set],
                "{level:?} {ty}"
            );
        }
    }
}
