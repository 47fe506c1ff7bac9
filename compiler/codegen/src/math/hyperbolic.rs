//! Hyperbolic functions and their inverses.

use std::f64::consts::LN_2;

use super::coefficients::SINH;
use super::exponential::{moderate_expm1, precise_exp};
use super::log1p;
use crate::vector::{Interval, Vector};

/// From here on, a square swamps 1 and `log1p` is `log`.
const LARGE: f64 = (1_u64 << 52) as f64;

fn magnitude(x: Vector<'_>) -> Vector<'_> {
    not_negative(x.abs())
}

fn not_negative(x: Vector<'_>) -> Vector<'_> {
    x.within(Interval::new(0.0, f64::INFINITY))
}

/// `exp(a) / 2` and `exp(-a) / 2`.
fn halves(a: Vector<'_>) -> (Vector<'_>, Vector<'_>) {
    let rising = precise_exp(a, None, -1);
    (rising, a.like(0.25) / rising)
}

pub(crate) fn sinh(x: Vector<'_>) -> Vector<'_> {
    let a = magnitude(x);
    let (rising, falling) = halves(a);
    let near = SINH.odd_at(a, a * a);
    a.less(1.0).select(near, rising - falling).with_sign_of(x)
}

pub(crate) fn cosh(x: Vector<'_>) -> Vector<'_> {
    let (rising, falling) = halves(magnitude(x));
    rising + falling
}

pub(crate) fn tanh(x: Vector<'_>) -> Vector<'_> {
    // At the limit, adding 2 changes nothing, so the quotient is exactly 1.
    let a = x.abs().min(x.by_width(10.0, 20.0));
    let grown = moderate_expm1(a + a, 0);
    (grown / (grown + 2.0)).with_sign_of(x)
}

/// `log1p(excess)`, or `log(2 a)` where `a` is large.
fn log_of_sum<'e>(a: Vector<'e>, excess: Vector<'e>) -> Vector<'e> {
    let large = a.greater(LARGE);
    log1p(not_negative(large.select(a, excess))) + large.select(a.like(LN_2), 0.0)
}

pub(crate) fn asinh(x: Vector<'_>) -> Vector<'_> {
    let a = x.abs();
    let square = a * a;
    log_of_sum(a, a + square / ((square + 1.0).sqrt() + 1.0)).with_sign_of(x)
}

pub(crate) fn acosh(x: Vector<'_>) -> Vector<'_> {
    let above = x - 1.0;
    let root = above.mul_add(above, above + above).sqrt();
    log_of_sum(x, above + root).replace(x.less(1.0), f64::NAN)
}

pub(crate) fn atanh(x: Vector<'_>) -> Vector<'_> {
    let a = x.abs();
    (log1p((a + a) / (a.like(1.0) - a)) * 0.5).with_sign_of(x)
}
