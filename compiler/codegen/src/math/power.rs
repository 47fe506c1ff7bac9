//! Powers of floats.

use super::coefficients::{ATANH_TAIL, LN_2, TWO_THIRDS};
use super::exponential::{limits, precise_exp};
use super::logarithm::split;
use super::mantissa_bits;
use crate::vector::Vector;

/// A sum of two floats, of which the second is far smaller.
#[derive(Clone, Copy)]
struct Pair<'e> {
    high: Vector<'e>,
    low: Vector<'e>,
}

impl<'e> Pair<'e> {
    /// `a + b` exactly, if `a` is zero or has no smaller an exponent.
    fn sum(a: Vector<'e>, b: Vector<'e>) -> Self {
        let high = a + b;
        let low = a - high + b;
        Pair { high, low }
    }

    /// `a * b`, to about twice the precision.
    fn product(a: Vector<'e>, b: Vector<'e>) -> Self {
        let high = a * b;
        if a.emitter.has_fma() {
            let low = a.mul_add(b, -high);
            return Pair { high, low };
        }
        let top = -1_i64 << (mantissa_bits(a) / 2 + 1);
        let (a_top, b_top) = (a & top, b & top);
        let (a_rest, b_rest) = (a - a_top, b - b_top);
        let low = a_top * b_top - high + a_top * b_rest + a_rest * b_top + a_rest * b_rest;
        Pair { high, low }
    }

    fn times(self, other: Self) -> Self {
        let Pair { high, low } = Self::product(self.high, other.high);
        let low = self
            .high
            .mul_add(other.low, self.low.mul_add(other.high, low));
        Pair { high, low }
    }

    /// Adds `other`, which has no larger an exponent unless `self` is zero.
    fn plus(self, other: Self) -> Self {
        let Pair { high, low } = Self::sum(self.high, other.high);
        let low = low + (self.low + other.low);
        Pair { high, low }
    }
}

/// `log(mantissa * 2^exponent)`, with the ten or so more bits that its product with a large power needs.
fn long_log<'e>(mantissa: Vector<'e>, exponent: Vector<'e>) -> Pair<'e> {
    // The logarithm of the mantissa is `2 atanh(ratio)`.
    let numerator = mantissa - 1.0;
    let denominator = Pair::sum(mantissa.like(1.0), mantissa);
    let inverse = mantissa.like(1.0) / denominator.high;
    let high = numerator * inverse;
    let back = Pair::product(high, denominator.high);
    let low = (numerator - back.high - high.mul_add(denominator.low, back.low)) * inverse;
    let ratio = Pair { high, low };

    let square = ratio.times(ratio);
    let two_thirds = TWO_THIRDS.of(mantissa);
    let tail = ATANH_TAIL
        .at(square.high)
        .mul_add(square.high, two_thirds[1]);
    let cubic = square
        .times(ratio)
        .times(Pair::sum(mantissa.like(two_thirds[0]), tail));
    let linear = Pair {
        high: high + high,
        low: low + low,
    };
    let ln_2 = LN_2.of(mantissa);
    let octaves = Pair {
        high: exponent * ln_2[0],
        low: exponent * ln_2[1],
    };
    let sum = octaves.plus(linear.plus(cubic));
    Pair::sum(sum.high, sum.low)
}

/// Like C's `pow`.
pub(crate) fn pow<'e>(x: Vector<'e>, y: Vector<'e>) -> Vector<'e> {
    match y.known() {
        Some(1.0) => return x,
        Some(2.0) => return x * x,
        Some(3.0) => return x * x * x,
        Some(-1.0) => return x.like(1.0) / x,
        Some(0.5) => {
            return x
                .sqrt()
                .abs()
                .replace(x.equal(f64::NEG_INFINITY), f64::INFINITY);
        }
        _ => {}
    }
    let a = x.abs();
    let (mantissa, exponent) = split(a);
    let log = long_log(mantissa, exponent);
    let product = Pair::product(log.high, y);
    let tail = log.low.mul_add(y, product.low);
    // Beyond the exponential's range only the sign counts, and the pairs may be NaN.
    let ordinary = product.high.abs().less(-limits(x).0);
    let extreme = (a - 1.0) * f64::INFINITY * y;
    let argument = ordinary.select(product.high, extreme);
    let magnitude = precise_exp(argument, Some(ordinary.select(tail, 0.0)), 0);
    let one = y.equal(0.0) | x.equal(1.0) | (a.equal(1.0) & y.equal(y));
    let magnitude = magnitude.replace(one, 1.0);
    if x.interval.min > 0.0 {
        return magnitude;
    }
    let (whole, half) = (y.floor().equal(y), y * 0.5);
    let odd = whole & half.floor().not_equal(half);
    let undefined = x.less(0.0) & x.greater(f64::NEG_INFINITY) & !whole;
    (magnitude | odd.select(x & -0.0, 0.0)).replace(undefined, f64::NAN)
}
