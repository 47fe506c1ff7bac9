//! What can be proved about the value of a [`Dim`].

use super::{Atom, Dim, DimFunction};

/// How many substitutions one proof may try.
const PROOF_STEPS: u32 = 48;

/// Polynomials below this [weight](Dim::weight) can be added without wrapping.
const MAX_WEIGHT: u64 = 1 << 61;

impl Dim {
    /// Inclusive bounds by interval arithmetic. `i64::MIN` and `i64::MAX` stand for no bound.
    pub fn bounds(&self) -> (i64, i64) {
        let start = (self.constant, self.constant);
        self.terms().iter().fold(start, |sum, term| {
            let coefficient = (term.coefficient, term.coefficient);
            add(
                sum,
                term.factors
                    .iter()
                    .map(Atom::bounds)
                    .fold(coefficient, multiply),
            )
        })
    }

    /// Whether `self <= other` is provable.
    pub fn at_most(&self, other: &Dim) -> bool {
        let (mine, theirs) = (self.bounds(), other.bounds());
        // A difference from a bound like `i64::MAX` could wrap.
        let moderate = |dim: &Dim| dim.weight() < MAX_WEIGHT;
        mine.1 <= theirs.0
            || (mine.0 <= theirs.1
                && moderate(self)
                && moderate(other)
                && (other - self).is_nonnegative())
    }

    /// Whether `0 <= self < limit` is provable.
    pub fn is_below(&self, limit: &Dim) -> bool {
        limit.constant != i64::MIN && self.is_nonnegative() && self.at_most(&(limit - 1))
    }

    /// Whether `self >= 0` is provable.
    pub fn is_nonnegative(&self) -> bool {
        self.prove_nonnegative(&mut { PROOF_STEPS })
    }

    /// The sum of the magnitudes of all coefficients. Those of a product are at most the product of these.
    pub fn weight(&self) -> u64 {
        let magnitudes = self
            .terms()
            .iter()
            .map(|term| term.coefficient.unsigned_abs());
        magnitudes.fold(self.constant.unsigned_abs(), u64::saturating_add)
    }

    /// Replaces atoms, outermost first, by the bound that makes the whole smallest.
    fn prove_nonnegative(&self, steps: &mut u32) -> bool {
        let (low, high) = self.bounds();
        if low >= 0 || high < 0 || *steps == 0 || self.weight() >= MAX_WEIGHT {
            return low >= 0;
        }
        *steps -= 1;
        let Some(atom) = self.atoms().max_by_key(|atom| (atom.depth(), *atom)) else {
            return false;
        };
        let (slope, rest) = self.split_linear(atom);
        let rising = slope.prove_nonnegative(steps);
        if !rising && !(-&slope).prove_nonnegative(steps) {
            return false;
        }
        // A coefficient that wrapped would prove anything.
        let can_scale = |by: u64| slope.weight().saturating_mul(by) < MAX_WEIGHT;
        let mut holds_at = |value: &Dim| {
            can_scale(value.weight()) && (&slope * value + &rest).prove_nonnegative(steps)
        };
        let call = match atom {
            Atom::Symbol(symbol) if rising => return holds_at(&symbol.lowest().into()),
            Atom::Symbol(symbol) => {
                return *symbol.highest() != i64::MAX && holds_at(symbol.highest());
            }
            Atom::Apply(call) => call,
        };
        let (function, a, b) = &**call;
        match (function, rising) {
            (DimFunction::Min, false) | (DimFunction::Max, true) => holds_at(a) || holds_at(b),
            (DimFunction::Min | DimFunction::Max | DimFunction::Broadcast, _) => {
                holds_at(a) && holds_at(b)
            }
            (DimFunction::FloorDiv, _) => {
                let scale = a.weight().saturating_add(b.weight()).saturating_add(1);
                if !can_scale(scale) || rest.weight().saturating_mul(b.weight()) >= MAX_WEIGHT {
                    return false;
                }
                // `b * floor(a / b)` lies in `a - b + 1 ..= a`, and an integer above -1 is not negative.
                let multiple = if rising { a - b + 1 } else { a.clone() };
                (slope * multiple + rest * b + b - 1).prove_nonnegative(steps)
            }
        }
    }
}

impl Atom {
    /// How deeply functions nest in this atom.
    pub(crate) fn depth(&self) -> usize {
        match self {
            Atom::Symbol(_) => 0,
            Atom::Apply(call) => {
                1 + call
                    .1
                    .atoms()
                    .chain(call.2.atoms())
                    .map(Atom::depth)
                    .max()
                    .unwrap_or(0)
            }
        }
    }

    fn bounds(&self) -> (i64, i64) {
        let call = match self {
            Atom::Symbol(symbol) => return symbol.bounds(),
            Atom::Apply(call) => call,
        };
        let (a, b) = (call.1.bounds(), call.2.bounds());
        match call.0 {
            DimFunction::Min => (a.0.min(b.0), a.1.min(b.1)),
            DimFunction::Max => (a.0.max(b.0), a.1.max(b.1)),
            DimFunction::Broadcast => (a.0.min(b.0), a.1.max(b.1)),
            DimFunction::FloorDiv => {
                let divide = |a: i64, none: i64| {
                    [b.0, b.1].map(|b| if a == none { a } else { a.div_euclid(b.max(1)) })
                };
                let (lows, highs) = (divide(a.0, i64::MIN), divide(a.1, i64::MAX));
                let (low, high) = (lows[0].min(lows[1]), highs[0].max(highs[1]));
                if b.0 < 1 {
                    (low.min(0), high.max(0))
                } else {
                    (low, high)
                }
            }
        }
    }
}

fn add(a: (i64, i64), b: (i64, i64)) -> (i64, i64) {
    let sum = |a: i64, b: i64, none: i64| {
        if a == none || b == none {
            none
        } else {
            a.saturating_add(b)
        }
    };
    (sum(a.0, b.0, i64::MIN), sum(a.1, b.1, i64::MAX))
}

fn multiply(a: (i64, i64), b: (i64, i64)) -> (i64, i64) {
    let corners = [(a.0, b.0), (a.0, b.1), (a.1, b.0), (a.1, b.1)];
    let products = corners.into_iter().map(|(a, b)| a.saturating_mul(b));
    let (low, high) = products.fold((i64::MAX, i64::MIN), |(low, high), product| {
        (low.min(product), high.max(product))
    });
    // The negation of "no upper bound" is "no lower bound".
    (if low == -i64::MAX { i64::MIN } else { low }, high)
}
