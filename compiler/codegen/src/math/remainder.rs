//! The exact remainder of floats.

use super::{mantissa_bits, normalise, smallest_normal, two_to};
use crate::vector::Vector;

/// Like C's `fmod`.
pub(crate) fn remainder<'e>(x: Vector<'e>, y: Vector<'e>) -> Vector<'e> {
    let (a, b) = (x.abs(), y.abs());
    let defined = a.less(f64::INFINITY) & b.greater(0.0);
    let (a, b) = (defined.select(a, 0.0), defined.select(b, 1.0));
    let rest = if x.emitter.has_fma() {
        // A quotient that the type holds exactly is right, or too large by one.
        let quotient = (a / b).trunc();
        let rest = (-quotient).mul_add(b, a);
        let rest = a.less(b).select(a, rest.less(0.0).select(rest + b, rest));
        let too_long = quotient.greater_equal(two_to(mantissa_bits(x) as i32));
        too_long.rarely([rest], || [long_division(a, b)])[0]
    } else {
        long_division(a, b)
    };
    defined.select(rest.with_sign_of(x), f64::NAN)
}

/// Takes `b` times each power of two from `a`, from the largest that fits. Every step is exact.
fn long_division<'e>(a: Vector<'e>, b: Vector<'e>) -> Vector<'e> {
    let mantissa = normalise(b).0 & ((1 << mantissa_bits(a)) - 1);
    let largest = (a.max(smallest_normal(a)) & f64::INFINITY) | mantissa;
    let [rest, _] = Vector::iterate([a, largest.max(b)], |[rest, multiple]| {
        let rest = rest.less(multiple).select(rest, rest - multiple);
        // The second test ends the loop even if the host flushes subnormals to zero.
        let again = rest.greater_equal(b) & multiple.greater(b);
        ([rest, (multiple * 0.5).max(b)], again)
    });
    rest
}
