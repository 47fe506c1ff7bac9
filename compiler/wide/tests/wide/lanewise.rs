//! Checks an operation against a model of one lane, with its inputs in every kind of operand.

use cranelift_codegen::ir::types::{F32, F64};
use cranelift_codegen::ir::{InstBuilder, Type, Value};
use tensorlift_wide::{Features, Intrinsic};

use crate::harness::{Builder, Kernel, Random, pack, truncate, unpack};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Source {
    /// A register that is still needed afterwards.
    Live,
    /// A register that may be overwritten.
    Dying,
    Load,
    SplatLoad,
    Constant,
    SplatConstant,
}

use Source::*;

const SOURCES: [[Source; 3]; 13] = [
    [Live, Live, Live],
    [Dying, Live, Live],
    [Live, Dying, Live],
    [Live, Live, Dying],
    [Load, Load, Load],
    [Dying, Load, Live],
    [Live, Dying, Load],
    [SplatLoad, Dying, Dying],
    [Dying, SplatLoad, Constant],
    [Live, Live, SplatLoad],
    [Constant, Dying, SplatConstant],
    [Dying, SplatConstant, Dying],
    [SplatConstant, Constant, Load],
];

pub fn float(ty: Type, bits: u64) -> f64 {
    if ty.lane_type() == F32 {
        f32::from_bits(bits as u32).into()
    } else {
        f64::from_bits(bits)
    }
}

pub fn float_bits(ty: Type, value: f64) -> u64 {
    if ty.lane_type() == F32 {
        (value as f32).to_bits().into()
    } else {
        value.to_bits()
    }
}

pub fn all_ones(condition: bool) -> u64 {
    if condition { u64::MAX } else { 0 }
}

/// A lane that is often an edge case.
fn sample(ty: Type, random: &mut Random) -> u64 {
    const FLOATS: [f64; 12] = [
        0.0,
        1.0,
        0.5,
        1.5,
        2.5,
        1e-40,
        65520.0,
        2_147_483_648.0,
        3e9,
        1e19,
        f64::INFINITY,
        f64::NAN,
    ];
    let top = 1 << (ty.lane_bits() - 1);
    let bits = match (ty.lane_type().is_float(), random.below(3)) {
        (true, 0) => float_bits(ty, FLOATS[random.below(FLOATS.len())]) ^ random.bits() & top,
        (true, 1) => float_bits(ty, (random.below(20_001) as f64 - 10_000.0) / 37.0),
        (false, 0) => [0, 1, u64::MAX, top, top - 1][random.below(5)],
        (false, 1) => random.below(70) as u64,
        _ => random.bits(),
    };
    truncate(ty, bits)
}

fn operand(
    b: &mut Builder,
    source: Source,
    ty: Type,
    lanes: &[u64],
    input: Value,
    offset: usize,
) -> Value {
    let scalar = match source {
        Live | Dying => {
            let loaded = b.load(ty, input, offset);
            return b.call(Intrinsic::Hold, &[loaded], ty);
        }
        Load => return b.load(ty, input, offset),
        Constant => return b.constant(ty, lanes),
        SplatLoad => b.load(ty.lane_type(), input, offset),
        SplatConstant => b.constant(ty.lane_type(), lanes),
    };
    if ty.is_vector() {
        b.ins().splat(ty, scalar)
    } else {
        scalar
    }
}

/// Compares `build` with `model`. Result lanes that have no input lane must be zero.
#[track_caller]
pub fn check(
    features: Features,
    inputs: &[Type],
    build: &dyn Fn(&mut Builder, &[Value]) -> Value,
    model: &dyn Fn(&[u64]) -> u64,
) {
    const SLOT: usize = 64;
    let mut random = Random::new();
    let mut draw = |ty: Type, source| {
        let mut lanes: Vec<u64> = (0..ty.lane_count())
            .map(|_| sample(ty, &mut random))
            .collect();
        if matches!(source, SplatLoad | SplatConstant) {
            lanes = vec![lanes[0]; lanes.len()];
        }
        lanes
    };
    let mut cases: Vec<&[Source]> = SOURCES
        .iter()
        .map(|sources| &sources[..inputs.len()])
        .collect();
    cases.sort_by_key(|sources| format!("{sources:?}"));
    cases.dedup();
    let mut lanes: Vec<Vec<Vec<u64>>> = (cases.iter())
        .map(|sources| {
            inputs
                .iter()
                .zip(*sources)
                .map(|(&ty, &source)| draw(ty, source))
                .collect()
        })
        .collect();

    // Each case has four slots: its inputs, then its result.
    let mut result_type = F64;
    let kernel = Kernel::new(features, |b, [output, input, ..]| {
        for (case, sources) in cases.iter().enumerate() {
            let slot = |index| (case * 4 + index) * SLOT;
            let values: Vec<_> = (0..inputs.len())
                .map(|index| {
                    operand(
                        b,
                        sources[index],
                        inputs[index],
                        &lanes[case][index],
                        input,
                        slot(index),
                    )
                })
                .collect();
            let result = build(b, &values);
            result_type = b.type_of(result);
            b.store(result, output, slot(3));
            for index in (0..inputs.len()).filter(|&index| sources[index] == Live) {
                b.store(values[index], output, slot(index));
            }
        }
    });

    for _ in 0..(64 / inputs[0].lane_count()).min(24) {
        let mut memory = vec![0; cases.len() * 4 * SLOT];
        for (case, sources) in cases.iter().enumerate() {
            for (index, &ty) in inputs.iter().enumerate() {
                if !matches!(sources[index], Constant | SplatConstant) {
                    lanes[case][index] = draw(ty, sources[index]);
                }
                memory[(case * 4 + index) * SLOT..][..ty.bytes() as usize]
                    .copy_from_slice(&pack(ty, &lanes[case][index]));
            }
        }
        let output = kernel.run(memory.len(), &memory, [0; 2]);
        for (case, sources) in cases.iter().enumerate() {
            let stored = |index, ty: Type| {
                unpack(
                    ty,
                    &output[(case * 4 + index) * SLOT..][..ty.bytes() as usize],
                )
            };
            for (lane, found) in stored(3, result_type).into_iter().enumerate() {
                let arguments: Option<Vec<u64>> = lanes[case]
                    .iter()
                    .map(|lanes| lanes.get(lane).copied())
                    .collect();
                let expected = truncate(result_type, arguments.as_deref().map_or(0, model));
                let is_nan =
                    |bits| result_type.lane_type().is_float() && float(result_type, bits).is_nan();
                assert!(
                    found == expected || is_nan(found) && is_nan(expected),
                    "{features:?} {inputs:?} {sources:?} lane {lane}: {arguments:x?} gives {found:x}, not {expected:x}\n{}",
                    kernel.code.disassemble()
                );
            }
            for index in (0..inputs.len()).filter(|&index| sources[index] == Live) {
                assert_eq!(
                    stored(index, inputs[index]),
                    lanes[case][index],
                    "an input was overwritten"
                );
            }
        }
    }
}
