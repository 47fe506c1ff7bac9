//! Identities of scalar functions. All hold for NaN, the infinities and both zeros.

use tensorlift_graph::{DType, Monoid, Op, Scalar, Value};

use super::inspect::{as_map, uniform};
use super::{Candidate, Rewriter};

/// The function, one operand, and the number that fills the other: the second, unless order is free.
fn with_number(rewriter: &Rewriter<'_>, node: &Candidate<'_>) -> Option<(Scalar, Value, f64)> {
    use Scalar::{Add, And, Max, Min, Mul, Or, Xor};
    let (&Op::Map(function), &[a, b]) = (node.op, node.operands) else {
        return None;
    };
    let commutes = matches!(function, Add | Mul | Min | Max | And | Or | Xor);
    let attempt = |x, other| Some((function, x, uniform(rewriter.graph(), other)?));
    attempt(a, b).or_else(|| attempt(b, a).filter(|_| commutes))
}

/// `x * 1`, `x - 0`, `max(x, -inf)` and the like become `x`. Of floats, `x + 0` does not: it turns -0 into 0.
pub fn drop_neutral_operand(rewriter: &mut Rewriter<'_>, node: &Candidate<'_>) -> Option<Value> {
    let (function, x, number) = with_number(rewriter, node)?;
    let dtype = node.ty.dtype;
    let is = |neutral: f64| dtype.encode(neutral) == dtype.encode(number);
    let neutral = match function {
        Scalar::Add => is(-0.0),
        Scalar::Sub | Scalar::Or | Scalar::Xor | Scalar::ShiftLeft | Scalar::ShiftRight => is(0.0),
        Scalar::Mul | Scalar::Div | Scalar::Pow => is(1.0),
        Scalar::Min => is(f64::INFINITY),
        Scalar::Max => is(f64::NEG_INFINITY),
        Scalar::And => dtype == DType::Bool && is(1.0),
        _ => false,
    };
    neutral.then_some(x)
}

/// Of integers and bools, `x * 0`, `x and false` and `x or true` become constants.
pub fn absorb_operand(rewriter: &mut Rewriter<'_>, node: &Candidate<'_>) -> Option<Value> {
    let (function, _, number) = with_number(rewriter, node)?;
    let absorbs = match function {
        Scalar::Mul | Scalar::And => number == 0.0 && !node.ty.dtype.is_float(),
        Scalar::Or => number == 1.0 && node.ty.dtype == DType::Bool,
        _ => false,
    };
    absorbs.then(|| rewriter.fill(node.ty, number))?
}

/// `max(x, x)` becomes `x`; where there is no NaN, `x - x` and `x == x` become constants.
pub fn combine_equal_operands(rewriter: &mut Rewriter<'_>, node: &Candidate<'_>) -> Option<Value> {
    let (&Op::Map(function), &[x, other]) = (node.op, node.operands) else {
        return None;
    };
    (x == other).then_some(())?;
    match function {
        Scalar::Min | Scalar::Max | Scalar::And | Scalar::Or => Some(x),
        _ if rewriter.graph().dtype(x).is_float() => None,
        Scalar::Sub | Scalar::Xor | Scalar::Less => rewriter.fill(node.ty, 0.0),
        Scalar::Equal | Scalar::LessEqual => rewriter.fill(node.ty, 1.0),
        _ => None,
    }
}

/// `-(-x)` and `not(not x)` become `x`; `abs(abs x)` and rounding a rounded value do nothing.
pub fn merge_unary_functions(rewriter: &mut Rewriter<'_>, node: &Candidate<'_>) -> Option<Value> {
    use Scalar::{Abs, Ceil, Floor, Neg, Not, Round, Trunc};
    let inner = &rewriter.graph()[node.operands[0]];
    let (&Op::Map(first), &Op::Map(second)) = (&inner.op, node.op) else {
        return None;
    };
    match (first, second) {
        (Neg, Neg) | (Not, Not) => Some(inner.operands[0]),
        (Abs, Abs) | (Floor | Ceil | Trunc | Round, Floor | Ceil | Trunc | Round) => {
            Some(node.operands[0])
        }
        _ => None,
    }
}

/// A cast to the same type does nothing, nor does one that loses nothing before another.
pub fn merge_casts(rewriter: &mut Rewriter<'_>, node: &Candidate<'_>) -> Option<Value> {
    let &Op::Map(function @ (Scalar::Cast(to) | Scalar::Bitcast(to))) = node.op else {
        return None;
    };
    let (graph, x) = (rewriter.graph(), node.operands[0]);
    let middle = graph.dtype(x);
    if middle == to {
        return Some(x);
    }
    let source = match function {
        Scalar::Bitcast(_) => as_map::<1>(graph, x, Scalar::Bitcast(middle))?[0],
        _ => {
            let [source] = as_map(graph, x, Scalar::Cast(middle))?;
            // From a float an integer saturates, and from an integer it wraps.
            let saturates =
                graph.dtype(source).is_integer() && middle.is_float() && to.is_integer();
            let same = !saturates || holds_all(graph.dtype(source), to);
            (same && holds_all(graph.dtype(source), middle)).then_some(source)?
        }
    };
    rewriter.map(function, &[source])
}

/// Whether every value of `narrow` is one of `wide`.
fn holds_all(narrow: DType, wide: DType) -> bool {
    match (narrow.integer_range(), wide.integer_range()) {
        (Some(narrow), Some(wide)) => wide.0 <= narrow.0 && narrow.1 <= wide.1,
        (None, Some(_)) => false,
        // Each float has at least as many digits as an integer of half its size.
        (_, None) => narrow.size() < wide.size(),
    }
}

/// A select with a known condition or equal choices becomes a choice; a negated condition swaps them.
pub fn decide_select(rewriter: &mut Rewriter<'_>, node: &Candidate<'_>) -> Option<Value> {
    let (Op::Map(Scalar::Select), &[condition, a, b]) = (node.op, node.operands) else {
        return None;
    };
    match uniform(rewriter.graph(), condition) {
        Some(0.0) => Some(b),
        known if known.is_some() || a == b => Some(a),
        _ => {
            let [opposite] = as_map(rewriter.graph(), condition, Scalar::Not)?;
            rewriter.map(Scalar::Select, &[opposite, b, a])
        }
    }
}

/// The powers 0, 2, -1 and one half become a constant, a product, a quotient and a square root.
pub fn expand_exact_power(rewriter: &mut Rewriter<'_>, node: &Candidate<'_>) -> Option<Value> {
    let (Scalar::Pow, x, exponent) = with_number(rewriter, node)? else {
        return None;
    };
    match exponent {
        0.0 => rewriter.fill(node.ty, 1.0),
        2.0 => rewriter.map(Scalar::Mul, &[x, x]),
        -1.0 => {
            let one = rewriter.fill(node.ty, 1.0)?;
            rewriter.map(Scalar::Div, &[one, x])
        }
        0.5 => {
            // Unlike `sqrt`, `pow` gives 0 for -0 and infinity for minus infinity.
            let lowest = rewriter.map_with(Scalar::Equal, x, f64::NEG_INFINITY)?;
            let infinity = rewriter.fill(node.ty, f64::INFINITY)?;
            let root = rewriter.map(Scalar::Sqrt, &[x])?;
            let root = rewriter.map(Scalar::Abs, &[root])?;
            rewriter.map(Scalar::Select, &[lowest, infinity, root])
        }
        _ => None,
    }
}

/// Dividing a float by a power of two becomes a multiplication.
pub fn multiply_by_exact_reciprocal(
    rewriter: &mut Rewriter<'_>,
    node: &Candidate<'_>,
) -> Option<Value> {
    let (Scalar::Div, x, divisor) = with_number(rewriter, node)? else {
        return None;
    };
    let (dtype, reciprocal) = (node.ty.dtype, divisor.recip());
    let power_of_two = divisor.is_normal() && divisor.to_bits() << 12 == 0;
    let exact =
        power_of_two && dtype.is_float() && dtype.decode(dtype.encode(reciprocal)) == reciprocal;
    exact.then(|| rewriter.map_with(Scalar::Mul, x, reciprocal))?
}

/// `exp(select(x >= 0, -x, x))` becomes `exp(-abs(x))`. Only a zero's sign differs, which `exp` ignores.
pub fn exp_of_negative_magnitude(
    rewriter: &mut Rewriter<'_>,
    node: &Candidate<'_>,
) -> Option<Value> {
    let (Op::Map(Scalar::Exp), graph) = (node.op, rewriter.graph()) else {
        return None;
    };
    let [condition, a, b] = as_map(graph, node.operands[0], Scalar::Select)?;
    let [low, high] = as_map(graph, condition, Scalar::LessEqual)
        .or_else(|| as_map(graph, condition, Scalar::Less))?;
    let is_form = |zero, x, negated, plain| {
        uniform(graph, zero) == Some(0.0)
            && plain == x
            && as_map(graph, negated, Scalar::Neg) == Some([x])
    };
    let x =
        (is_form(low, high, a, b).then_some(high)).or(is_form(high, low, b, a).then_some(low))?;
    [Scalar::Abs, Scalar::Neg, Scalar::Exp]
        .into_iter()
        .try_fold(x, |x, function| rewriter.map(function, &[x]))
}

/// Folding single elements gives them back, and folding only identities gives the identity.
pub fn fold_trivial_reduction(rewriter: &mut Rewriter<'_>, node: &Candidate<'_>) -> Option<Value> {
    let x = node.operands[0];
    let (monoid, single) = match node.op {
        Op::Reduce { monoid, .. } => (*monoid, rewriter.graph().ty(x) == node.ty),
        Op::Scan { monoid, axis } => (*monoid, node.ty.shape[*axis] == 1),
        Op::Pool { monoid, windows } => (
            *monoid,
            windows
                .iter()
                .all(|window| window.size == 1 && window.stride == 1),
        ),
        _ => return None,
    };
    let dtype = node.ty.dtype;
    let identity = dtype.decode(monoid.identity(dtype));
    match monoid {
        // A sum starts from 0, which turns -0 into 0.
        Monoid::Sum if single => rewriter.map_with(Scalar::Add, x, 0.0),
        _ if single => Some(x),
        _ => {
            (uniform(rewriter.graph(), x)? == identity).then(|| rewriter.fill(node.ty, identity))?
        }
    }
}
