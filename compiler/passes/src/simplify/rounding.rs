//! Rules for single float operations that change the last place of a result.

use tensorlift_graph::{DType, Graph, Monoid, Op, Pass, Scalar, Value};

use super::inspect::{MAX_VIEWS, as_map, uniform};
use super::uses::Sensitivity;
use super::{Rewriter, Uses};

/// Narrower floats have no digits to spare.
pub fn is_precise(dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::F64)
}

/// A division by a number becomes a multiplication if only a smooth function or a softmax sees it.
pub fn multiply_by_reciprocal(
    rewriter: &mut Rewriter<'_>,
    uses: &Uses,
    old: Value,
) -> Option<Value> {
    let source = rewriter.rebuild().source;
    let [x, divisor] =
        as_map(source, old, Scalar::Div).filter(|_| is_precise(source.dtype(old)))?;
    let reciprocal = uniform(source, divisor)?.recip();
    ((reciprocal as f32).is_normal() && feeds_smooth_function(source, uses, old)).then_some(())?;
    let x = rewriter.rebuild().get(x);
    rewriter.map_with(Scalar::Mul, x, reciprocal)
}

fn feeds_smooth_function(graph: &Graph, uses: &Uses, mut value: Value) -> bool {
    let mut masked = false;
    for _ in 0..MAX_VIEWS {
        let Some(user) = uses.only_user(value) else {
            return is_softmax_input(graph, uses, value);
        };
        match graph[user].op {
            Op::Map(Scalar::Erf | Scalar::Tanh | Scalar::Exp | Scalar::Sigmoid) => return !masked,
            Op::Map(Scalar::Add | Scalar::Select) => masked = true,
            Op::Map(Scalar::Neg) | Op::View(_) => {}
            _ => return false,
        }
        value = user;
    }
    false
}

/// Whether `value` is used only in `exp(value - max(value))`.
fn is_softmax_input(graph: &Graph, uses: &Uses, value: Value) -> bool {
    let Some(&[shifted, peak]) = uses.users(value) else {
        return false;
    };
    let exponentiated = uses
        .only_user(shifted)
        .is_some_and(|user| graph[user].op == Op::Map(Scalar::Exp));
    matches!(
        graph[peak].op,
        Op::Reduce {
            monoid: Monoid::Max,
            ..
        }
    ) && graph[shifted].op == Op::Map(Scalar::Sub)
        && exponentiated
}

/// The powers 3, 4, -2 and minus one half become two exact powers or a product, within three last places.
pub fn expand_power(rewriter: &mut Rewriter<'_>, uses: &Uses, old: Value) -> Option<Value> {
    let source = rewriter.rebuild().source;
    let [x, exponent] = as_map(source, old, Scalar::Pow)?;
    let smooth = is_precise(source.dtype(old)) && uses.sensitivity(old) != Sensitivity::Rounded;
    (smooth || source.dtype(old).is_integer()).then_some(())?;
    let (x, exponent) = (rewriter.rebuild().get(x), uniform(source, exponent)?);
    let inner = match exponent {
        3.0 | 4.0 => 2.0,
        -2.0 => -1.0,
        -0.5 => 0.5,
        _ => return None,
    };
    let power = rewriter.map_with(Scalar::Pow, x, inner)?;
    match exponent {
        3.0 => rewriter.map(Scalar::Mul, &[power, x]),
        _ => rewriter.map_with(Scalar::Pow, power, exponent / inner),
    }
}
