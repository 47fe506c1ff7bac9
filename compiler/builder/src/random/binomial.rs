//! Binomial draws, by inversion for small means and by Hörmann's transformed rejection for the rest.

use std::f64::consts::TAU;

use tensorlift_graph::{DType, Dim};

use super::{Algorithm, Stream, philox};
use crate::error::ensure;
use crate::{Result, Step, Tensor};

/// One attempt's effect on which elements are unfinished and on the carried values, given two uniforms.
type Attempt<'a, 'g> = &'a dyn Fn([Tensor<'g>; 2], &[Tensor<'g>]) -> Vec<Tensor<'g>>;

/// Gives each element a block of its own stream until none is unfinished. The first carried value
/// says which are, and the second is the result.
fn until_finished<'g>(
    stream: &Stream<'g>,
    starts: Tensor<'g>,
    initial: &[Tensor<'g>],
    attempt: Attempt<'_, 'g>,
) -> Result<Tensor<'g>> {
    let with_condition = |values: &[Tensor<'g>]| [&[values[0].reduce_any(..)], values].concat();
    let repeated = starts.builder().repeat(
        None,
        true,
        &with_condition(initial),
        &mut |block, carried| {
            let uniforms = philox::uniforms(philox::blocks(stream, starts + block), DType::F64);
            Ok(Step {
                next: with_condition(&attempt([uniforms[1], uniforms[0]], &carried[1..])),
                stacked: Vec::new(),
            })
        },
    )?;
    Ok(repeated.last[2])
}

/// Counts how many geometric waiting times fit into `n` trials.
fn invert<'g>(
    stream: &Stream<'g>,
    numbers: Tensor<'g>,
    wanted: Tensor<'g>,
    n: Tensor<'g>,
    p: Tensor<'g>,
) -> Result<Tensor<'g>> {
    let (zeros, rate) = (wanted.to_f64().zeros_like(), (-p).log1p());
    until_finished(
        stream,
        numbers * 42,
        &[wanted, zeros, zeros],
        &|uniforms, carried| {
            uniforms.iter().fold(carried.to_vec(), |carried, uniform| {
                let total = carried[2] + (uniform.log() / rate).ceil();
                let fits = carried[0] & total.less_equal(n);
                vec![fits, carried[1] + fits.to_f64(), total]
            })
        },
    )
}

/// The error of Stirling's formula for `ln(j!)`.
fn stirling_error(j: Tensor<'_>) -> Tensor<'_> {
    let exact = |j: u8| {
        let (log_factorial, j) = ((1..=j).map(f64::from).product::<f64>().ln(), f64::from(j));
        log_factorial - (j + 0.5) * (j + 1.0).ln() + j + 1.0 - TAU.ln() / 2.0
    };
    let table = j
        .builder()
        .constant_as((0..10).map(exact).collect::<Vec<f64>>(), DType::F64);
    let square = (j + 1).square();
    let series = (1.0 / 12.0 - (1.0 / 360.0 - 1.0 / 1260.0 / square) / square) / (j + 1);
    table
        .gathered(0, &[j.to_i32()])
        .select(j.less_equal(9), series)
}

fn reject<'g>(
    stream: &Stream<'g>,
    numbers: Tensor<'g>,
    wanted: Tensor<'g>,
    n: Tensor<'g>,
    p: Tensor<'g>,
) -> Result<Tensor<'g>> {
    let deviation = (n * p * (1 - p)).sqrt();
    let beta = 1.15 + 2.53 * deviation;
    let (alpha, odds, mode) = (
        -0.0873 + 0.0248 * beta + 0.01 * p,
        p / (1 - p),
        ((n + 1) * p).floor(),
    );
    let at_mode = (mode + 0.5) * ((mode + 1) / (odds * (n - mode + 1))).log();
    until_finished(
        stream,
        numbers * 256,
        &[wanted, wanted.to_f64().zeros_like()],
        &|[u, v], carried| {
            let centred = u - 0.5;
            let edge = 0.5 - centred.abs();
            let k = ((2 * alpha / edge + beta) * centred + (n * p + 0.5)).floor();
            let squeezed = edge.greater_equal(0.07) & v.less_equal(0.92 - 4.2 / beta);
            let height =
                (v * (2.83 + 5.1 / beta) * deviation / (alpha / edge.square() + beta)).log();
            let bound = at_mode
                + (n + 1) * ((n - mode + 1) / (n - k + 1)).log()
                + (k + 0.5) * (odds * (n - k + 1) / (k + 1)).log()
                + stirling_error(mode)
                + stirling_error(n - mode)
                - stirling_error(k)
                - stirling_error(n - k);
            let accepted =
                squeezed | (k.greater_equal(0) & k.less_equal(n) & height.less_equal(bound));
            vec![carried[0] & !accepted, k.select(carried[0], carried[1])]
        },
    )
}

/// The draws, and how far the counter advances.
pub(super) fn sample<'g>(
    stream: &Stream<'g>,
    shape: Vec<Dim>,
    [counts, chances]: [Tensor<'g>; 2],
    dtype: DType,
) -> Result<(Tensor<'g>, Tensor<'g>)> {
    use DType::{F16, F32, F64, I32, I64};
    let builder = counts.builder();
    ensure!(
        stream.algorithm == Algorithm::Philox,
        "only Philox draws binomials"
    );
    for dtype in [counts.dtype(), dtype] {
        ensure!(
            matches!(dtype, F16 | F32 | F64 | I32 | I64),
            "expected f16, f32, f64, i32 or i64, found {dtype}"
        );
    }
    let batch = builder.broadcast_shapes(&[counts.shape(), chances.shape()])?;
    ensure!(
        batch.len() <= shape.len(),
        "the shape {shape:?} must end with the parameters' shape {batch:?}"
    );
    let (leading, trailing) = shape.split_at(shape.len() - batch.len());
    let [counts, chances] = [counts, chances].map(|parameter| {
        parameter
            .stop_gradient()
            .expanded(&batch)
            .with_shape(trailing)
            .flatten()
    });
    let (samples, kinds) = (leading.iter().product::<Dim>(), counts.extent(0));

    let flipped = chances.to_f64().greater(0.5);
    let p = (1 - chances).select(flipped, chances);
    let large = (counts * p).greater_equal(10);
    let none = counts.less_equal(0) | chances.less_equal(0);
    let all = chances.greater_equal(1);
    let sampled = counts.greater(0) & chances.greater(0) & chances.less(1);
    if dtype.is_integer() {
        builder.assert(
            none | all | sampled | builder.constant_as(&samples, I64).equal(0),
            "a NaN parameter has no integer result",
        );
    }

    let numbers = builder.iota(&kinds, DType::U64) * &samples
        + builder.iota(&samples, DType::U64).expand_dims(1);
    let (n, p, wanted) = (counts.to_f64(), p.to_f64(), |method: Tensor<'g>| {
        (sampled & method).expanded(&numbers.shape())
    });
    let draws = reject(stream, numbers, wanted(large), n, p)?
        .select(large, invert(stream, numbers, wanted(!large), n, p)?);
    let draws = (n - draws)
        .select(flipped, draws)
        .select(sampled, f64::NAN)
        .cast(dtype);
    let draws = counts.cast(dtype).select(all, draws).select(!none, 0);
    Ok((
        draws.reshaped(shape).stop_gradient(),
        stream.count(kinds) * stream.count(samples + 3) * 12800,
    ))
}
