//! The derivative of each scalar function.

use std::f64::consts::FRAC_2_SQRT_PI;

use tensorlift_graph::Scalar;

use crate::Tensor;

/// What flows into the float operand at `position`, given the result `y` and its gradient.
pub(super) fn pull<'g>(
    function: Scalar,
    operands: &[Tensor<'g>],
    position: usize,
    y: Tensor<'g>,
    gradient: Tensor<'g>,
) -> Option<Tensor<'g>> {
    let (x, first) = (operands[0], position == 0);
    let only_where = |condition: Tensor<'g>, wanted: bool| {
        if wanted {
            gradient.select(condition, 0)
        } else {
            y.builder().select(condition, 0, gradient)
        }
    };
    Some(match function {
        Scalar::Neg => -gradient,
        Scalar::Abs => gradient * x.sign(),
        Scalar::Sqrt => gradient * 0.5 / y,
        Scalar::Exp => gradient * y,
        Scalar::Expm1 => gradient * x.exp(),
        Scalar::Log => gradient / x,
        Scalar::Log1p => gradient / (x + 1),
        Scalar::Sin => gradient * x.cos(),
        Scalar::Cos => -gradient * x.sin(),
        Scalar::Tan => gradient * (y * y + 1),
        Scalar::Asin => gradient / ((1 - x) * (x + 1)).sqrt(),
        Scalar::Acos => -gradient / ((1 - x) * (x + 1)).sqrt(),
        Scalar::Atan => gradient / (x * x + 1),
        Scalar::Sinh => gradient * x.cosh(),
        Scalar::Cosh => gradient * x.sinh(),
        Scalar::Tanh => gradient * (1 - y * y),
        Scalar::Asinh => gradient / y.cosh(),
        Scalar::Acosh => gradient / y.sinh(),
        Scalar::Atanh => gradient / ((1 - x) * (x + 1)),
        Scalar::Erf => gradient * (-x.square()).exp() * FRAC_2_SQRT_PI,
        Scalar::Sigmoid => gradient * (y * (1 - y)),
        Scalar::Add => gradient,
        Scalar::Sub | Scalar::Rem if first => gradient,
        Scalar::Sub => -gradient,
        Scalar::Rem => -gradient * ((x - y) / operands[1]).round(),
        Scalar::MulAdd if position == 2 => gradient,
        Scalar::Mul | Scalar::MulAdd => gradient * operands[1 - position],
        Scalar::Div if first => gradient / operands[1],
        Scalar::Div => -(gradient / operands[1]) * y,
        // Where the formula would multiply 0 by an infinity, the base is replaced by 1.
        Scalar::Pow if first => {
            gradient
                * operands[1]
                * x.select(x.not_equal(0) | operands[1].not_equal(0), 1)
                    .pow(operands[1] - 1)
        }
        Scalar::Pow => gradient * y * x.select(x.not_equal(0), 1).log(),
        // Comparing with the result spares keeping the first operand, which `relu` fuses away.
        Scalar::Min => only_where(y.less(operands[1]), first),
        Scalar::Max => only_where(y.greater(operands[1]), first),
        Scalar::Select => only_where(x, position == 1),
        Scalar::Cast(_) => gradient.cast(x.dtype()),
        Scalar::Floor
        | Scalar::Ceil
        | Scalar::Trunc
        | Scalar::Round
        | Scalar::Not
        | Scalar::And
        | Scalar::Or
        | Scalar::Xor
        | Scalar::ShiftLeft
        | Scalar::ShiftRight
        | Scalar::MulHigh
        | Scalar::Equal
        | Scalar::Less
        | Scalar::LessEqual
        | Scalar::Bitcast(_) => return None,
    })
}
