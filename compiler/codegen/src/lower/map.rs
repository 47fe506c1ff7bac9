//! The scalar functions, on vectors.

use tensorlift_graph::{DType, Scalar};

use crate::math;
use crate::vector::{Interval, Vector};

/// Applies `function` to `operands`, whose elements, a condition aside, are of `dtype`.
pub(super) fn map<'e>(function: Scalar, dtype: DType, operands: &[Vector<'e>]) -> Vector<'e> {
    let mut operands = operands.to_vec();
    // A comparison leaves its condition as wide as its operands, for a selection that may follow.
    if dtype == DType::Bool && operands.iter().any(|operand| operand.bits() == 32) {
        for operand in &mut operands {
            *operand = operand.resize_condition(dtype);
        }
    }
    let result = apply(function, dtype, &operands);
    let result = if stays_in_type(function, dtype) {
        result
    } else {
        result.fit(dtype)
    };
    if dtype.is_float() {
        let intervals: Vec<Interval> = operands.iter().map(|operand| operand.interval).collect();
        result.within(Interval::of(function, dtype, &intervals))
    } else {
        result
    }
}

/// Whether the result needs no wrapping or rounding, even if `dtype` is narrower than a lane.
fn stays_in_type(function: Scalar, dtype: DType) -> bool {
    use Scalar::*;
    match function {
        Floor | Ceil | Trunc | Round | Rem | Min | Max | And | Or | Xor | ShiftRight | MulHigh => {
            true
        }
        Equal | Less | LessEqual | Select | Cast(_) | Bitcast(_) => true,
        Neg | Abs => dtype.is_float(),
        _ => false,
    }
}

fn apply<'e>(function: Scalar, dtype: DType, operands: &[Vector<'e>]) -> Vector<'e> {
    let x = operands[0];
    let y = || operands[1];
    let float = dtype.is_float();
    match function {
        Scalar::Neg => -x,
        Scalar::Abs => x.abs(),
        Scalar::Floor => x.floor(),
        Scalar::Ceil => x.ceil(),
        Scalar::Trunc => x.trunc(),
        Scalar::Round => x.round(),
        Scalar::Sqrt => x.sqrt(),
        Scalar::Exp => math::exp(x),
        Scalar::Expm1 => math::expm1(x),
        Scalar::Log => math::log(x),
        Scalar::Log1p => math::log1p(x),
        Scalar::Sin => math::sin(x),
        Scalar::Cos => math::cos(x),
        Scalar::Tan => math::tan(x),
        Scalar::Asin => math::asin(x),
        Scalar::Acos => math::acos(x),
        Scalar::Atan => math::atan(x),
        Scalar::Sinh => math::sinh(x),
        Scalar::Cosh => math::cosh(x),
        Scalar::Tanh => math::tanh(x),
        Scalar::Asinh => math::asinh(x),
        Scalar::Acosh => math::acosh(x),
        Scalar::Atanh => math::atanh(x),
        Scalar::Erf => math::erf(x),
        Scalar::Sigmoid => math::sigmoid(x),
        Scalar::Not => !x,
        Scalar::Add => x + y(),
        Scalar::Sub => x - y(),
        Scalar::Mul => x * y(),
        Scalar::Div if float => x / y(),
        Scalar::Div => x.quotient(y(), dtype),
        Scalar::Rem if float => math::remainder(x, y()),
        Scalar::Rem => x.remainder(y(), dtype),
        Scalar::Pow if float => math::pow(x, y()),
        Scalar::Pow => x.integer_power(y()),
        Scalar::Min => x.min(y()),
        Scalar::Max => x.max(y()),
        Scalar::And => x & y(),
        Scalar::Or => x | y(),
        Scalar::Xor => x ^ y(),
        Scalar::ShiftLeft => x.shift_by(y(), true),
        Scalar::ShiftRight => x.shift_by(y(), false),
        Scalar::MulHigh => match dtype {
            DType::U16 => ((x * y()).unsigned() >> 16).signed(),
            _ if dtype.size() < 4 => (x * y()) >> (8 * dtype.size() as u32),
            _ => x.mul_high(y()),
        },
        Scalar::Equal if dtype == DType::Bool => !(x ^ y()),
        Scalar::Equal => x.equal(y()),
        Scalar::Less => x.less(y()),
        Scalar::LessEqual => x.less_equal(y()),
        Scalar::Select => x.select(y(), operands[2]),
        Scalar::MulAdd => x.mul_add(y(), operands[2]),
        Scalar::Cast(to) => x.cast(dtype, to),
        Scalar::Bitcast(to) => x.bitcast(dtype, to),
    }
}
