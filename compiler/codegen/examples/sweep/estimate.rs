//! A function's `f64` values at consecutive `f32` inputs, from a few calls of `libm`.

use tensorlift_graph::Scalar;

use crate::helpers::reference::Approximated;

/// How many consecutive inputs share those calls. They have one sign and one exponent.
pub const RUN: usize = 512;

/// How far an estimate may be from `libm`'s value, in ULP of `f32`.
pub const TOLERANCE: f64 = 1.0 / 1024.0;

/// One over the distance between `f32` numbers of this size.
#[inline]
pub fn places_per_unit(value: f64) -> f64 {
    let exponent = (value.to_bits() >> 52 & 0x7ff).clamp(1023 - 126, 1023 + 127);
    f64::from_bits((2 * 1023 + 23 - exponent) << 52)
}

pub struct Estimator {
    function: Approximated,
    /// The distance between inputs, and the sine and cosine of each multiple of it.
    turns: (f64, Vec<(f64, f64)>),
}

impl Estimator {
    pub fn new(function: Approximated) -> Estimator {
        let turns = (0.0, Vec::new());
        Estimator { function, turns }
    }

    pub fn fill(&mut self, inputs: &[f32; RUN], values: &mut [f64; RUN]) {
        let (function, exact) = self.function;
        if interpolate(|index| exact(inputs[index].into()), values) {
            return;
        }
        match function {
            Scalar::Sin => self.rotate(inputs, values, |sine, _| sine),
            Scalar::Cos => self.rotate(inputs, values, |_, cosine| cosine),
            Scalar::Tan => self.rotate(inputs, values, |sine, cosine| sine / cosine),
            _ => *values = inputs.map(|x| exact(x.into())),
        }
    }

    /// Uses the formulas for the sum of two angles, since large angles lie too far apart to interpolate.
    fn rotate(
        &mut self,
        inputs: &[f32; RUN],
        values: &mut [f64; RUN],
        choose: impl Fn(f64, f64) -> f64,
    ) {
        /// The formulas err by about 2^-51, which is far within the tolerance of anything larger.
        const SMALL: f64 = 1e-4;
        let step = f64::from(inputs[1]) - f64::from(inputs[0]);
        if self.turns.0 != step {
            let turns = (0..RUN).map(|index| libm::sincos(index as f64 * step));
            self.turns = (step, turns.collect());
        }
        let first = libm::sincos(inputs[0].into());
        for ((value, &x), turn) in values.iter_mut().zip(inputs).zip(&self.turns.1) {
            let sine = first.0 * turn.1 + first.1 * turn.0;
            let cosine = first.1 * turn.1 - first.0 * turn.0;
            *value = if sine.abs() > SMALL && cosine.abs() > SMALL {
                choose(sine, cosine)
            } else {
                self.function.1(x.into())
            };
        }
    }
}

/// Fills `values` from the parabola through the ends and the middle, if that fits.
fn interpolate(exact: impl Fn(usize) -> f64, values: &mut [f64; RUN]) -> bool {
    const MIDDLE: usize = RUN / 2;
    const LAST: usize = RUN - 1;
    // A parabola errs most at about 21% and 79% of the way.
    const PROBES: [usize; 2] = [RUN * 21 / 100, RUN * 79 / 100];
    let [first, middle, last] = [0, MIDDLE, LAST].map(&exact);
    let probes = PROBES.map(&exact);
    let is_same =
        |value: &f64| value.to_bits() == first.to_bits() || value.is_nan() && first.is_nan();
    if [middle, last].iter().chain(&probes).all(is_same) {
        values.fill(first);
        return true;
    }
    let slope = (middle - first) / MIDDLE as f64;
    let bend = ((last - middle) / (LAST - MIDDLE) as f64 - slope) / LAST as f64;
    let parabola = |at: f64| first + at * (slope + (at - MIDDLE as f64) * bend);
    // Near a zero the last place shrinks faster than the error.
    let crosses_zero = first.is_sign_negative() != last.is_sign_negative();
    let places = places_per_unit(first.abs().min(middle.abs()).min(last.abs()));
    let fits =
        |(at, value): (usize, f64)| (parabola(at as f64) - value).abs() * places < TOLERANCE / 4.0;
    if crosses_zero || !PROBES.into_iter().zip(probes).all(fits) {
        return false;
    }
    for (at, value) in (0..RUN as i32).zip(values) {
        *value = parabola(at.into());
    }
    true
}
