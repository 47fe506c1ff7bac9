//! Logarithms.

use std::f64::consts::LN_2;

use super::coefficients::{LOG1P, LOG1P_UNIT};
use super::{mantissa_bits, normalise, shifter, smallest_normal};
use crate::vector::{Interval, Vector};

/// `x` as a mantissa in `[0.75, 1.5)` and an exponent.
///
/// The exponent is infinite for zero and infinity. One of the two is NaN if `x` is negative or NaN.
pub(super) fn split(x: Vector<'_>) -> (Vector<'_>, Vector<'_>) {
    if x.emitter.has_avx512() {
        let mantissa = x.centred_mantissa();
        return (mantissa, x.exponent() - mantissa.exponent());
    }
    let width = mantissa_bits(x);
    let normalised = (x.interval.min < smallest_normal(x)).then(|| normalise(x));
    let bits = normalised.map_or(x, |(normal, _)| normal).signed();
    let least = x.like(0.75);
    let offset = bits - least;
    let mantissa = x.like((offset & ((1 << width) - 1)) + least);
    let exponent = match x.bits() {
        32 => (offset >> width).convert(x.dtype),
        _ => x.like((offset >> width) + x.like(shifter(x))) - shifter(x),
    };
    let exponent = normalised.map_or(exponent, |(_, subnormal)| {
        exponent - subnormal.select(x.like(f64::from(width)), 0.0)
    });
    let exponent = x.less(f64::INFINITY).select(exponent, x);
    if x.interval.min > 0.0 {
        return (mantissa, exponent);
    }
    let exponent = exponent.replace(x.equal(0.0), f64::NEG_INFINITY);
    (mantissa, exponent.replace(x.less(0.0), f64::NAN))
}

pub(crate) fn log(x: Vector<'_>) -> Vector<'_> {
    if x.interval.is_inside(1.0, 2.0) {
        return LOG1P_UNIT.tail_at(x - 1.0);
    }
    let (mantissa, exponent) = split(x);
    exponent.mul_add(LN_2, LOG1P.tail_at(mantissa - 1.0))
}

pub(crate) fn log1p(x: Vector<'_>) -> Vector<'_> {
    if x.interval.is_inside(0.0, 1.0) {
        return LOG1P_UNIT.tail_at(x);
    }
    let sum = x + 1.0;
    let least = if x.interval.min >= 0.0 { 1.0 } else { f64::NAN };
    let (mantissa, exponent) = split(sum.within(Interval::new(least, f64::INFINITY)));
    // What the sum lost matters only near 1, where `1 - exponent / 2` is close to `2^-exponent`.
    let lost = x - (sum - 1.0);
    let fraction = mantissa - 1.0;
    let restored = lost.mul_add(exponent.mul_add(-0.5, 1.0), fraction);
    let fraction = exponent.abs().less(2.0).select(restored, fraction);
    exponent.mul_add(LN_2, LOG1P.tail_at(fraction)) | (x & -0.0)
}
