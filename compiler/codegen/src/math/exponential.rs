//! The exponential and its close relatives.

use std::f64::consts::LOG2_E;

use super::coefficients::{EXP, EXP_FINE, EXPM1, LN_2, OCTAVE};
use super::{Whole, exponent_bias, horner, mantissa_bits, shifter, two_to};
use crate::vector::{Interval, Vector};

/// A little past where the exponential of `x` rounds to zero, and where half of it overflows.
pub(super) fn limits(x: Vector<'_>) -> (f64, f64) {
    x.by_width((-104.5, 89.9), (-746.0, 711.0))
}

/// `x` as `n ln(2) + rest`, with `rest` at most `ln(2) / 2` in magnitude.
fn reduce(x: Vector<'_>, bias: i32) -> (Whole<'_>, Vector<'_>) {
    let whole = Whole::nearest(x, LOG2_E, bias);
    (whole, LN_2.subtract_from(x, whole.value))
}

/// The power of two, like `x`, whose biased exponent is in the low bits of `bits`.
fn power_of_two<'e>(x: Vector<'e>, bits: Vector<'e>) -> Vector<'e> {
    x.like(bits << mantissa_bits(x))
}

/// `2^(n + offset) * factor(rest)` for `x = n ln(2) + rest`, within the [`limits`].
fn scaled<'e>(
    x: Vector<'e>,
    offset: i32,
    factor: impl FnOnce(Vector<'e>) -> Vector<'e>,
) -> Vector<'e> {
    let (whole, rest) = reduce(x, 2 * exponent_bias(x) + offset);
    let factor = factor(rest);
    if x.emitter.has_avx512() {
        return factor.scale(whole.value + f64::from(offset));
    }
    // No one float covers the range, from below the subnormals to above the largest.
    let half = whole.bits.unsigned() >> 1;
    factor * power_of_two(x, half) * power_of_two(x, whole.bits - half)
}

/// `exp(rest) * scale`, for a power of two `scale`.
fn quick_factor(rest: Vector<'_>, scale: f64) -> Vector<'_> {
    let terms = [1.0].into_iter().chain(EXP.of(rest));
    horner(rest, terms.map(|term| rest.like(term * scale)))
}

/// Reduces by a fraction of `ln(2)`, whose power comes from a table, so that the polynomial is short.
fn tabulated(x: Vector<'_>) -> Vector<'_> {
    let table = OCTAVE.of(x);
    let shifter = shifter(x) / table.len() as f64;
    let shifted = x.mul_add(LOG2_E, shifter);
    let (octaves, step) = (shifted - shifter, shifted.signed().look_up(table));
    let rest = LN_2.subtract_from(x, octaves);
    EXP_FINE.at(rest).mul_add(rest * step, step).scale(octaves)
}

pub(crate) fn exp(x: Vector<'_>) -> Vector<'_> {
    /// Lifts `2^n` clear of the subnormals.
    const LIFT: i32 = 64;
    let (low, high) = limits(x);
    let clamped = x.clamp(low, high);
    if x.emitter.has_avx512() {
        return tabulated(clamped);
    }
    if x.interval.max > 1.0 {
        return scaled(clamped, 0, |rest| quick_factor(rest, 1.0));
    }
    let (whole, rest) = reduce(clamped, exponent_bias(x) + LIFT);
    quick_factor(rest, two_to(-LIFT)) * power_of_two(x, whole.bits)
}

/// `exp(x + tail) * 2^offset`, to about 1 ULP. `tail` is tiny.
pub(super) fn precise_exp<'e>(x: Vector<'e>, tail: Option<Vector<'e>>, offset: i32) -> Vector<'e> {
    let (low, high) = limits(x);
    scaled(x.clamp(low, high), offset, |rest| {
        EXPM1.tail_at(tail.map_or(rest, |tail| rest + tail)) + 1.0
    })
}

/// `expm1(x) * 2^offset`, for an `x` that keeps `exp(x) * 2^offset` far from the ends of the range.
pub(super) fn moderate_expm1(x: Vector<'_>, offset: i32) -> Vector<'_> {
    let (whole, rest) = reduce(x, exponent_bias(x) + offset);
    let power = power_of_two(x, whole.bits);
    EXPM1.tail_at(rest).mul_add(power, power - two_to(offset))
}

pub(crate) fn expm1(x: Vector<'_>) -> Vector<'_> {
    // Halving keeps the power of two finite for every finite result.
    let half = moderate_expm1(x.clamp(-40.0, x.by_width(89.0, 710.0)), -1);
    (half + half).replace(x.abs().less(two_to(-60)), x)
}

pub(crate) fn sigmoid(x: Vector<'_>) -> Vector<'_> {
    // The exponential of the negative side cannot overflow, so tiny results stay accurate.
    let small = exp((x | -0.0).within(Interval::new(f64::NEG_INFINITY, 0.0)));
    x.less(0.0).select(small, 1.0) / (small + 1.0)
}
