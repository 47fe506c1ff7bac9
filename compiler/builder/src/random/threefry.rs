//! ThreeFry 2x32-20, and the distributions of TensorFlow under XLA.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_PI_2, TAU};

use tensorlift_graph::{DType, Dim};

use super::{Distribution, Stream, box_muller, join_words, split_words, unit_fraction};
use crate::checks::is_positive;
use crate::error::ensure;
use crate::{Builder, Result, Tensor};

const ROTATIONS: [[u32; 4]; 2] = [[17, 29, 16, 24], [13, 15, 26, 6]];

/// The chance that a normal lies within two standard deviations: `erf(sqrt(2))`.
const WITHIN_TWO: f64 = 0.954_499_736_103_641_6;

/// The two words of each of the next `count` blocks.
fn blocks<'g>(stream: &Stream<'g>, count: &Dim) -> [Tensor<'g>; 2] {
    let counter = stream.counter_words(stream.offsets(count));
    let mut key = split_words(stream.key);
    key.push(key[0].bitwise_xor(key[1]).bitwise_xor(0x1BD1_1BDA));
    (1..=5).fold(
        [counter[0] + key[0], counter[1] + key[1]],
        |[mut x0, mut x1], stage: usize| {
            for rotation in ROTATIONS[stage % 2] {
                x0 = x0 + x1;
                x1 = x1
                    .shift_left(rotation)
                    .bitwise_or(x1.shift_right(32 - rotation))
                    .bitwise_xor(x0);
            }
            [x0 + key[stage % 3], x1 + (key[(stage + 1) % 3] + stage)]
        },
    )
}

/// A shape seen from the axis along which a block's two words lie: the first of even extent, or
/// else the first of the largest. With unknown extents, which one that is depends on the run.
struct Pairing {
    /// The product of the extents before the axis, its own extent, and the product of those after.
    parts: [Dim; 3],
    /// The shape with the axis split into pairs. The other axes gain a neighbour of extent 1.
    split: Vec<Dim>,
}

impl Pairing {
    fn new(builder: &Builder, shape: &[Dim]) -> Result<Pairing> {
        const EVEN: i64 = 1 << 36;
        let shape = if shape.is_empty() { &[Dim::ONE] } else { shape };
        let short = |dim: Dim| {
            if dim.as_constant().is_some() {
                Ok(dim)
            } else {
                builder.rename(&dim)
            }
        };
        let scores: Vec<Dim> = shape
            .iter()
            .map(|extent| {
                extent
                    .minimum(EVEN - 1)
                    .maximum((Dim::ONE - extent.modulo(2)) * EVEN)
            })
            .collect();
        let best = scores
            .iter()
            .fold(Dim::ZERO, |best, score| best.maximum(score));
        let (mut parts, mut split, mut passed) = ([Dim::ONE; 3], Vec::new(), Dim::ZERO);
        for (extent, score) in shape.iter().zip(&scores) {
            let reached = short(passed.maximum(Dim::ONE - is_positive(&(&best - score))))?;
            let chosen = &reached - &passed;
            for (part, counts) in
                parts
                    .iter_mut()
                    .zip([Dim::ONE - &reached, chosen.clone(), passed])
            {
                *part = &*part
                    * if counts == 1 {
                        extent.clone()
                    } else {
                        short(counts * (extent - 1) + 1)?
                    };
            }
            split.extend([
                short(extent - &chosen * extent.floor_div(2))?,
                short(chosen + 1)?,
            ]);
            passed = reached;
        }
        Ok(Pairing { parts, split })
    }

    fn halved(&self) -> Vec<Dim> {
        vec![
            self.parts[0].clone(),
            self.parts[1].ceil_div(2),
            self.parts[2].clone(),
        ]
    }

    /// Alternates two tensors of the halved shape's size along the axis, and gives a vector.
    fn interleave<'g>(&self, [first, second]: [Tensor<'g>; 2]) -> Tensor<'g> {
        let pairs = first
            .reshaped(self.halved())
            .stack(second.reshaped(self.halved()), 2);
        pairs.merged(1..3).narrowed(1, 0, &self.parts[1]).flatten()
    }
}

/// A vector of `u64` or `u32` draws, and the number of blocks used.
fn bits<'g>(stream: &Stream<'g>, shape: &[Dim], long: bool) -> Result<(Tensor<'g>, Dim)> {
    if long {
        let count = shape.iter().product();
        let [low, high] = blocks(stream, &count);
        return Ok((join_words(low, high), count));
    }
    let pairing = Pairing::new(stream.key.builder(), shape)?;
    let count = pairing.halved().iter().product();
    Ok((pairing.interleave(blocks(stream, &count)), count))
}

fn uniforms<'g>(stream: &Stream<'g>, shape: &[Dim], long: bool) -> Result<(Tensor<'g>, Dim)> {
    let (bits, count) = bits(stream, shape, long)?;
    Ok((
        if long {
            unit_fraction(bits.shift_right(12), 52)
        } else {
            unit_fraction(bits.shift_right(9), 23)
        },
        count,
    ))
}

/// The quantile of the normal distribution truncated at ±2, by Newton's method from Pólya's approximation.
fn truncated_quantile(uniform: Tensor<'_>) -> Tensor<'_> {
    let target = (uniform.to_f64() * 2 - 1) * WITHIN_TWO;
    let mut quantile = ((-target.square()).log1p() * -FRAC_PI_2).sqrt() * target.sign();
    // The errors are at most 5e-2 at first, then 3e-3, 7e-6, 5e-11 and 3e-21.
    for _ in 0..if uniform.dtype() == DType::F64 { 4 } else { 3 } {
        quantile = quantile
            - ((quantile * FRAC_1_SQRT_2).erf() - target)
                * (quantile.square() * 0.5).exp()
                * FRAC_PI_2.sqrt();
    }
    quantile.clip(-2, 2).cast(uniform.dtype())
}

/// The draws, and how far the counter advances.
pub(super) fn sample<'g>(
    stream: &Stream<'g>,
    distribution: Distribution,
    shape: Vec<Dim>,
    dtype: DType,
) -> Result<(Tensor<'g>, Tensor<'g>)> {
    ensure!(dtype != DType::F16, "ThreeFry does not draw f16");
    let long = dtype.size() == 8;
    let (mut draws, count) = match distribution {
        Distribution::Bits => bits(stream, &shape, long)?,
        Distribution::Uniform => uniforms(stream, &shape, long)?,
        Distribution::TruncatedNormal => uniforms(stream, &shape, long)
            .map(|(uniforms, count)| (truncated_quantile(uniforms), count))?,
        Distribution::Normal => {
            let pairing = Pairing::new(stream.key.builder(), &shape)?;
            let (uniforms, count) = uniforms(stream, &pairing.split, long)?;
            let mut paired = pairing.halved();
            paired.insert(2, 2.into());
            let pairs = uniforms.reshaped(paired);
            (
                pairing.interleave(box_muller(pairs.picked(2, 0), pairs.picked(2, 1) * TAU)),
                count,
            )
        }
    };
    if dtype == DType::BF16 {
        draws = draws
            .bitcast(DType::U32)
            .bitwise_and(0xFFFF_0000_u32)
            .bitcast(DType::F32);
    }
    Ok((draws.cast(dtype).reshaped(shape), stream.count(count)))
}
