//! Inverse trigonometric functions.

use std::f64::consts::{FRAC_PI_2, PI};

use super::coefficients::{ASIN, ATAN};
use crate::vector::Vector;

/// Where `|x|` is at most a half, `asin(|x|)`, and elsewhere `acos(|x|) / 2`; and that condition.
fn small_angle(x: Vector<'_>) -> (Vector<'_>, Vector<'_>) {
    let a = x.abs();
    let near = a.less_equal(0.5);
    let square = near.select(a * a, a.mul_add(-0.5, 0.5));
    (ASIN.odd_at(near.select(a, square.sqrt()), square), near)
}

pub(crate) fn asin(x: Vector<'_>) -> Vector<'_> {
    let (angle, near) = small_angle(x);
    let far = angle.mul_add(-2.0, FRAC_PI_2);
    near.select(angle, far).with_sign_of(x)
}

pub(crate) fn acos(x: Vector<'_>) -> Vector<'_> {
    let (angle, near) = small_angle(x);
    let far = x.less(0.0).select(angle.mul_add(-2.0, PI), angle + angle);
    near.select(x.like(FRAC_PI_2) - angle.with_sign_of(x), far)
}

pub(crate) fn atan(x: Vector<'_>) -> Vector<'_> {
    let a = x.abs();
    let steep = a.greater(1.0);
    let slope = steep.select(a.like(1.0) / a, a);
    let angle = ATAN.odd_at(slope, slope * slope);
    let complement = x.like(FRAC_PI_2) - angle;
    steep.select(complement, angle).with_sign_of(x)
}
