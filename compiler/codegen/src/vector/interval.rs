//! What is known about the values in a vector.

use tensorlift_graph::{DType, Scalar};

/// Each lane is NaN or lies between `min` and `max`, both included. Either zero counts as zero.
///
/// The bounds only choose among approximations, which tolerate a lane that is a few ULP outside them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Interval {
    pub min: f64,
    pub max: f64,
}

impl Interval {
    pub const ALL: Interval = Interval {
        min: f64::NEG_INFINITY,
        max: f64::INFINITY,
    };

    /// A bound that is NaN says nothing.
    pub fn new(min: f64, max: f64) -> Self {
        Self::ALL.intersect(Interval { min, max })
    }

    pub fn intersect(self, other: Self) -> Self {
        Interval {
            min: self.min.max(other.min),
            max: self.max.min(other.max),
        }
    }

    pub fn is_inside(self, min: f64, max: f64) -> bool {
        min <= self.min && self.max <= max
    }

    /// Bounds the result of `function` on floats of `dtype`.
    pub fn of(function: Scalar, dtype: DType, operands: &[Interval]) -> Self {
        let (min, max) = match (function, operands) {
            (Scalar::Neg, [a]) => (-a.max, -a.min),
            (Scalar::Abs, [a]) => (a.min.max(-a.max).max(0.0), a.max.max(-a.min)),
            // The host's `exp` is not used, since the code must not depend on the host.
            (Scalar::Exp, [a]) if a.max <= 0.0 => (0.0, 1.0),
            (Scalar::Exp | Scalar::Sqrt, _) => (0.0, f64::INFINITY),
            (Scalar::Sigmoid, _) => (0.0, 1.0),
            (Scalar::Tanh | Scalar::Erf | Scalar::Sin | Scalar::Cos, _) => (-1.0, 1.0),
            (Scalar::Add, [a, b]) => (a.min + b.min, a.max + b.max),
            (Scalar::Sub, [a, b]) => (a.min - b.max, a.max - b.min),
            (Scalar::Mul, [a, b] | [b, a]) if b.min == b.max && b.min > 0.0 => {
                (a.min * b.min, a.max * b.min)
            }
            (Scalar::Mul, [a, b] | [b, a]) if b.min == b.max && b.min < 0.0 => {
                (a.max * b.min, a.min * b.min)
            }
            (Scalar::Min, [a, b]) => (a.min.min(b.min), a.max.min(b.max)),
            (Scalar::Max, [a, b]) => (a.min.max(b.min), a.max.max(b.max)),
            (Scalar::Select, [_, a, b]) => (a.min.min(b.min), a.max.max(b.max)),
            _ => return Self::ALL,
        };
        // Rounding keeps order, so rounded results lie between rounded bounds.
        let round = |bound| dtype.decode(dtype.encode(bound));
        Self::new(round(min), round(max))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Reference = fn(f64, f64) -> f64;

    #[test]
    fn results_lie_within_their_bounds() {
        let functions: [(Scalar, Reference); 8] = [
            (Scalar::Neg, |a, _| -a),
            (Scalar::Abs, |a, _| a.abs()),
            (Scalar::Exp, |a, _| a.exp()),
            (Scalar::Add, |a, b| a + b),
            (Scalar::Sub, |a, b| a - b),
            (Scalar::Mul, |a, b| a * b),
            (Scalar::Min, f64::min),
            (Scalar::Max, f64::max),
        ];
        let points = [f64::NEG_INFINITY, -3.0, -0.5, 0.0, 2.0, f64::INFINITY];
        let runs = || (1..=points.len()).flat_map(|length| points.windows(length));
        for (function, reference) in functions {
            for (left, right) in runs().flat_map(|left| runs().map(move |right| (left, right))) {
                let operands = [left, right].map(|run| Interval::new(run[0], run[run.len() - 1]));
                let bounds = Interval::of(function, DType::F64, &operands[..function.arity()]);
                for (&a, &b) in left.iter().flat_map(|a| right.iter().map(move |b| (a, b))) {
                    let result = reference(a, b);
                    let inside = result.is_nan() || (bounds.min..=bounds.max).contains(&result);
                    assert!(inside, "{function:?} of {operands:?} is not in {bounds:?}");
                }
            }
        }
    }
}
