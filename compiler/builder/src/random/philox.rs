//! Philox 4x32-10, and the distributions of TensorFlow's CPU kernels.

use std::f64::consts::TAU;

use tensorlift_graph::{DType, Dim, Scalar};

use super::{Distribution, Stream, box_muller, join_words, split_words, unit_fraction};
use crate::{Result, Step, Tensor};

const MULTIPLIERS: [u32; 2] = [0xD251_1F53, 0xCD9E_8D57];
const KEY_STEPS: [u32; 2] = [0x9E37_79B9, 0xBB67_AE85];

/// The four words of the block at each of the unsigned `offsets` from the counter.
pub(super) fn blocks<'g>(stream: &Stream<'g>, offsets: Tensor<'g>) -> [Tensor<'g>; 4] {
    let (counter, key) = (stream.counter_words(offsets), split_words(stream.key));
    let multipliers =
        MULTIPLIERS.map(|multiplier| offsets.builder().constant_as(multiplier, DType::U32));
    (0..10).fold(
        [0, 1, 2, 3].map(|position| counter[position]),
        |[x0, x1, x2, x3], round| {
            let mix = |word: Tensor<'g>, side: usize, other: Tensor<'g>| {
                let key = key[1 - side] + KEY_STEPS[1 - side].wrapping_mul(round);
                word.zip(Scalar::MulHigh, multipliers[side])
                    .bitwise_xor(other)
                    .bitwise_xor(key)
            };
            [
                mix(x2, 1, x1),
                x2 * multipliers[1],
                mix(x0, 0, x3),
                x0 * multipliers[0],
            ]
        },
    )
}

/// The uniforms that a block gives: two in `f64`, and for shorter floats four in `f32`.
pub(super) fn uniforms<'g>(block: [Tensor<'g>; 4], dtype: DType) -> Vec<Tensor<'g>> {
    let bits = match dtype {
        DType::F64 => {
            return block
                .chunks(2)
                .map(|pair| unit_fraction(join_words(pair[1], pair[0].bitwise_and(0xF_FFFF)), 52))
                .collect();
        }
        DType::F16 => 10,
        DType::BF16 => 7,
        _ => 23,
    };
    block
        .iter()
        .map(|word| unit_fraction(word.bitwise_and((1 << bits) - 1), bits))
        .collect()
}

fn normals<'g>(block: [Tensor<'g>; 4], dtype: DType) -> Vec<Tensor<'g>> {
    let uniforms = uniforms(
        block,
        if dtype == DType::F64 {
            dtype
        } else {
            DType::F32
        },
    );
    uniforms
        .chunks(2)
        .flat_map(|pair| box_muller(pair[0], (pair[1].to_f64() * TAU).cast(pair[1].dtype())))
        .collect()
}

/// Fills each group from its own stream, a block at a time, until all are full.
fn truncated_normals<'g>(
    stream: &Stream<'g>,
    groups: Tensor<'g>,
    size: usize,
    dtype: DType,
) -> Result<Vec<Tensor<'g>>> {
    let builder = groups.builder();
    let mut initial = vec![
        builder.constant(true),
        builder.zeros(groups.shape(), DType::I32),
    ];
    initial.resize(2 + size, builder.zeros(groups.shape(), dtype));
    let repeated = builder.repeat(None, true, &initial, &mut |attempt, carried| {
        let mut next = carried.to_vec();
        for normal in normals(
            blocks(stream, groups.cast(DType::U64) * (64 * size) + attempt),
            dtype,
        ) {
            let (keep, filled) = (normal.abs().less(2), next[1]);
            for (position, slot) in next[2..].iter_mut().enumerate() {
                *slot = normal
                    .cast(dtype)
                    .select(keep & filled.equal(position), *slot);
            }
            next[1] = filled + keep.to_i32();
        }
        next[0] = next[1].less(size).reduce_any(..);
        Ok(Step {
            next,
            stacked: Vec::new(),
        })
    })?;
    Ok(repeated.last[2..].to_vec())
}

/// The draws, and how far the counter advances.
pub(super) fn sample<'g>(
    stream: &Stream<'g>,
    distribution: Distribution,
    shape: Vec<Dim>,
    dtype: DType,
) -> Result<(Tensor<'g>, Tensor<'g>)> {
    let (builder, count) = (stream.key.builder(), shape.iter().product::<Dim>());
    let per_block = if dtype.size() == 8 { 2 } else { 4 };
    let length = count.ceil_div(per_block);
    let offsets = stream.offsets(&length);
    let columns = match distribution {
        Distribution::Bits if per_block == 4 => blocks(stream, offsets).to_vec(),
        Distribution::Bits => blocks(stream, offsets)
            .chunks(2)
            .map(|pair| join_words(pair[0], pair[1]))
            .collect(),
        Distribution::Uniform => uniforms(blocks(stream, offsets), dtype),
        Distribution::Normal => normals(blocks(stream, offsets), dtype),
        Distribution::TruncatedNormal => truncated_normals(stream, offsets, per_block, dtype)?,
    };
    let draws = builder
        .stack(&columns, 1)
        .flatten()
        .narrowed(0, 0, &count)
        .reshaped(shape);
    Ok((draws.cast(dtype), stream.count(count) * 256))
}
