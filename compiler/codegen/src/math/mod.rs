//! Elementary functions of `f32` and `f64` vectors, in generated code.
//!
//! Each algorithm serves both widths, with the coefficients of its width. `docs/numerics.md` gives
//! the errors.

mod coefficients;
mod erf;
mod exponential;
mod hyperbolic;
mod inverse;
mod logarithm;
mod power;
mod remainder;
mod trigonometric;

pub(crate) use erf::erf;
pub(crate) use exponential::{exp, expm1, sigmoid};
pub(crate) use hyperbolic::{acosh, asinh, atanh, cosh, sinh, tanh};
pub(crate) use inverse::{acos, asin, atan};
pub(crate) use logarithm::{log, log1p};
pub(crate) use power::pow;
pub(crate) use remainder::remainder;
pub(crate) use trigonometric::{cos, sin, tan};

use crate::vector::Vector;

/// A list of numbers for each width.
struct Terms {
    single: &'static [f32],
    double: &'static [f64],
}

/// Polynomials in `x - n * width`, for the nearest whole `n`.
struct Piecewise {
    width: f64,
    /// For each power, its coefficient in each piece.
    terms: &'static [&'static [f32]],
}

impl Terms {
    /// The list for the width of `x`.
    fn of(&self, x: Vector<'_>) -> Vec<f64> {
        match x.bits() {
            32 => self.single.iter().map(|&term| term.into()).collect(),
            _ => self.double.to_vec(),
        }
    }

    /// The polynomial with these coefficients.
    fn at<'e>(&self, x: Vector<'e>) -> Vector<'e> {
        horner(x, self.of(x).into_iter().map(|term| x.like(term)))
    }

    /// `x + x^3 P(x^2)`, where `square` is `x^2`.
    fn odd_at<'e>(&self, x: Vector<'e>, square: Vector<'e>) -> Vector<'e> {
        (self.at(square) * square).mul_add(x, x)
    }

    /// `x + x^2 P(x)`.
    fn tail_at<'e>(&self, x: Vector<'e>) -> Vector<'e> {
        self.at(x).mul_add(x * x, x)
    }

    /// `x - count * sum`, one term at a time.
    fn subtract_from<'e>(&self, x: Vector<'e>, count: Vector<'e>) -> Vector<'e> {
        let terms = self.of(x).into_iter();
        terms.fold(x, |rest, term| count.mul_add(-term, rest))
    }
}

/// A polynomial, from its constant term up. Each coefficient is asked for just before it is used.
fn horner<'e>(x: Vector<'e>, terms: impl DoubleEndedIterator<Item = Vector<'e>>) -> Vector<'e> {
    let step = |sum: Vector<'e>, term| sum.mul_add(x, term);
    terms.rev().reduce(step).expect("a polynomial has terms")
}

/// How many bits of the mantissa are stored.
fn mantissa_bits(x: Vector<'_>) -> u32 {
    x.by_width(23, 52)
}

fn exponent_bias(x: Vector<'_>) -> i32 {
    x.by_width(127, 1023)
}

/// `2^exponent`, for an exponent that a normal `f64` has.
fn two_to(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

fn smallest_normal(x: Vector<'_>) -> f64 {
    two_to(1 - exponent_bias(x))
}

/// Adding this rounds a small number to a whole one, which the sum's low bits then hold.
fn shifter(x: Vector<'_>) -> f64 {
    1.5 * two_to(mantissa_bits(x) as i32)
}

/// A product, rounded to a whole number.
#[derive(Clone, Copy)]
struct Whole<'e> {
    value: Vector<'e>,
    /// Integers whose low bits are the value plus a bias.
    bits: Vector<'e>,
}

impl<'e> Whole<'e> {
    /// `x * factor` must be far below the [`shifter`].
    fn nearest(x: Vector<'e>, factor: f64, bias: i32) -> Self {
        let shifter = shifter(x) + f64::from(bias);
        let shifted = x.mul_add(factor, shifter);
        Whole {
            value: shifted - shifter,
            bits: shifted.signed(),
        }
    }
}

/// `x` with subnormals scaled up by `2^mantissa_bits`, and the condition that marks them.
fn normalise(x: Vector<'_>) -> (Vector<'_>, Vector<'_>) {
    let subnormal = x.less(smallest_normal(x));
    let scaled = x * two_to(mantissa_bits(x) as i32);
    (subnormal.select(scaled, x), subnormal)
}
