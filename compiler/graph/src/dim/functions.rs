//! Division, minimum, maximum and broadcasting of [`Dim`]s.

use std::sync::Arc;

use super::{Atom, Dim, Term};

/// The operations that are not polynomial.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum DimFunction {
    /// Rounds toward minus infinity. A divisor below 1 gives 0.
    FloorDiv,
    Min,
    Max,
    /// The second operand if the first is 1, and otherwise the first.
    Broadcast,
}

impl DimFunction {
    pub const ALL: [DimFunction; 4] = [Self::FloorDiv, Self::Min, Self::Max, Self::Broadcast];

    pub fn evaluate(self, a: i64, b: i64) -> i64 {
        match self {
            Self::FloorDiv if b < 1 => 0,
            Self::FloorDiv => a.div_euclid(b),
            Self::Min => a.min(b),
            Self::Max => a.max(b),
            Self::Broadcast if a == 1 => b,
            Self::Broadcast => a,
        }
    }

    /// Applies the function, simplifying as far as bounds allow.
    pub fn apply(self, a: &Dim, b: &Dim) -> Dim {
        if let (Some(a), Some(b)) = (a.as_constant(), b.as_constant()) {
            return self.evaluate(a, b).into();
        }
        match self {
            Self::FloorDiv => floor_div(a, b),
            Self::Min if a.at_most(b) => a.clone(),
            Self::Min if b.at_most(a) => b.clone(),
            Self::Max if a.at_most(b) => b.clone(),
            Self::Max if b.at_most(a) => a.clone(),
            Self::Min | Self::Max => self.commutative(a, b),
            Self::Broadcast if *b == 1 || a.never_one() || a.decides_broadcast_with(b) => a.clone(),
            Self::Broadcast if *a == 1 || b.never_one() || b.decides_broadcast_with(a) => b.clone(),
            Self::Broadcast => self.commutative(a, b),
        }
    }

    fn commutative(self, a: &Dim, b: &Dim) -> Dim {
        self.opaque(Ord::max(a, b), Ord::min(a, b))
    }

    fn opaque(self, a: &Dim, b: &Dim) -> Dim {
        Atom::Apply(Arc::new((self, a.clone(), b.clone()))).into()
    }
}

impl Dim {
    /// See [`DimFunction::FloorDiv`]. Simplification assumes that a symbolic divisor is positive.
    pub fn floor_div(&self, divisor: impl Into<Dim>) -> Dim {
        DimFunction::FloorDiv.apply(self, &divisor.into())
    }

    pub fn ceil_div(&self, divisor: impl Into<Dim>) -> Dim {
        let divisor = divisor.into();
        (self + &divisor - 1).floor_div(divisor)
    }

    pub fn modulo(&self, divisor: impl Into<Dim>) -> Dim {
        let divisor = divisor.into();
        self - self.floor_div(&divisor) * divisor
    }

    pub fn round_up(&self, multiple: usize) -> Dim {
        self.ceil_div(multiple) * multiple
    }

    pub fn minimum(&self, other: impl Into<Dim>) -> Dim {
        DimFunction::Min.apply(self, &other.into())
    }

    pub fn maximum(&self, other: impl Into<Dim>) -> Dim {
        DimFunction::Max.apply(self, &other.into())
    }

    /// The extent that two extents broadcast to, provided that they are equal or one is 1.
    pub fn broadcast(&self, other: impl Into<Dim>) -> Dim {
        DimFunction::Broadcast.apply(self, &other.into())
    }

    fn never_one(&self) -> bool {
        let (low, high) = self.bounds();
        let divisor = self
            .terms()
            .iter()
            .fold(self.constant, |all, term| gcd(all, term.coefficient));
        low > 1 || high < 1 || divisor > 1
    }

    /// Whether `other` can only be 1, or equal to this, when the two broadcast.
    fn decides_broadcast_with(&self, other: &Dim) -> bool {
        if self == other {
            return true;
        }
        if let Some(Atom::Apply(call)) = self.as_atom()
            && call.0 == DimFunction::Broadcast
            && (call.1.decides_broadcast_with(other) || call.2.decides_broadcast_with(other))
        {
            return true;
        }
        // A table of positions sliced to the sequence length has the extent `min(length, size)`.
        matches!(other.as_atom(), Some(Atom::Apply(call))
            if call.0 == DimFunction::Min && call.1 == *self && call.2.bounds().0 > 0)
    }
}

fn gcd(a: i64, b: i64) -> i64 {
    if b == 0 {
        a.saturating_abs()
    } else {
        gcd(b, a.wrapping_rem(b))
    }
}

fn floor_div(dividend: &Dim, divisor: &Dim) -> Dim {
    if divisor.bounds().1 < 1 {
        return Dim::ZERO;
    }
    let (quotient, rest) = divide_terms(dividend, divisor);
    if rest == 0 || rest.is_below(divisor) {
        return quotient;
    }
    let reduced = divisor.as_constant().and_then(|divisor| {
        cancel_common_factor(&rest, divisor).or_else(|| merge_divisions(&rest, divisor))
    });
    quotient + reduced.unwrap_or_else(|| DimFunction::FloorDiv.opaque(&rest, divisor))
}

/// Writes `dividend` as `quotient * divisor + rest`, with few terms in `rest`.
fn divide_terms(dividend: &Dim, divisor: &Dim) -> (Dim, Dim) {
    if let Some(divisor) = divisor.as_constant() {
        let whole = dividend
            .terms()
            .iter()
            .filter(|term| term.coefficient % divisor == 0);
        let whole = whole.map(|term| term.with_coefficient(term.coefficient / divisor));
        let quotient = Dim::from_terms(whole) + dividend.constant.div_euclid(divisor);
        let rest = dividend.plus_multiple(&quotient, divisor.wrapping_neg());
        return (quotient, rest);
    }
    let leading = divisor.terms().iter().max_by_key(|term| term.factors.len());
    let leading = leading.expect("the divisor is not constant");
    let (mut quotient, mut rest) = (Dim::ZERO, dividend.clone());
    let mut candidates = dividend.terms().to_vec();
    candidates.sort_by_key(|term| std::cmp::Reverse(term.factors.len()));
    for candidate in candidates {
        let current = rest
            .terms()
            .iter()
            .find(|term| term.factors == candidate.factors);
        let Some(part) = current.and_then(|term| divide_term(term, leading)) else {
            continue;
        };
        let smaller = &rest - &part * divisor;
        if smaller.terms().len() < rest.terms().len() {
            (quotient, rest) = (quotient + part, smaller);
        }
    }
    (quotient, rest)
}

fn divide_term(term: &Term, divisor: &Term) -> Option<Dim> {
    (term.coefficient.checked_rem(divisor.coefficient)? == 0).then_some(())?;
    let mut factors = term.factors.clone();
    for factor in &divisor.factors {
        factors.remove(factors.iter().position(|other| other == factor)?);
    }
    Some(Dim::from_terms([Term {
        factors,
        coefficient: term.coefficient / divisor.coefficient,
    }]))
}

/// `(g * a + b) / (g * d)` is `a / d` when `0 <= b < g`.
fn cancel_common_factor(dividend: &Dim, divisor: i64) -> Option<Dim> {
    let factors = dividend
        .terms()
        .iter()
        .map(|term| gcd(divisor, term.coefficient));
    factors.filter(|&factor| factor > 1).find_map(|factor| {
        let (scaled, rest) = divide_terms(dividend, &factor.into());
        rest.is_below(&factor.into())
            .then(|| scaled.floor_div(divisor / factor))
    })
}

/// `(a / c + b) / d` is `(a + c * b) / (c * d)`.
fn merge_divisions(dividend: &Dim, divisor: i64) -> Option<Dim> {
    let inner = dividend - dividend.constant;
    let Atom::Apply(call) = inner.as_atom()? else {
        return None;
    };
    let first = call
        .2
        .as_constant()
        .filter(|_| call.0 == DimFunction::FloorDiv)?;
    Some((&call.1 + dividend.constant.checked_mul(first)?).floor_div(first.checked_mul(divisor)?))
}
