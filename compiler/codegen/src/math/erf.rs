//! The error function.

use tensorlift_graph::DType;

use super::coefficients::{ERF_8, ERF_16, ERF_FAR, ERF_NEAR};
use super::{Piecewise, Whole, exp, horner};
use crate::vector::{Interval, Vector};

pub(crate) fn erf(x: Vector<'_>) -> Vector<'_> {
    // At the limit the result rounds to 1.
    let a = x.abs().min(x.by_width(3.98, 6.0));
    match (x.dtype, x.emitter.part_lanes(x.dtype)) {
        (DType::F32, 16) => piecewise(&ERF_16, a),
        (DType::F32, 8) => piecewise(&ERF_8, a),
        _ => by_exponential(a),
    }
    .with_sign_of(x)
}

/// Each coefficient comes from a table that fills one register.
fn piecewise<'e>(table: &Piecewise, a: Vector<'e>) -> Vector<'e> {
    let piece = Whole::nearest(a, 1.0 / table.width, 0);
    let offset = piece.value.mul_add(-table.width, a);
    let look_up = |row: &&[f32]| piece.bits.look_up(row.iter().map(|&entry| entry.into()));
    horner(offset, table.terms.iter().map(look_up))
}

fn by_exponential(a: Vector<'_>) -> Vector<'_> {
    let near = ERF_NEAR.at(a * a).mul_add(a, a);
    // Only the lanes from 1 on keep this promise, and only they are used.
    let exponent = ERF_FAR.at(a - 1.0).within(Interval::new(-50.0, 0.0));
    a.less(1.0).select(near, a.like(1.0) - exp(exponent))
}
