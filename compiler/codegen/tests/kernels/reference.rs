//! What each function should give, from plain Rust and `libm`.

use tensorlift_graph::{DType, Scalar};

/// The error, in ULP, that `docs/numerics.md` allows an approximated function.
pub const BOUND: f64 = 4.0;

/// A function that is approximated, and its value in `f64`.
pub type Approximated = (Scalar, fn(f64) -> f64);

pub const APPROXIMATED: &[Approximated] = &[
    (Scalar::Exp, libm::exp),
    (Scalar::Expm1, libm::expm1),
    (Scalar::Log, libm::log),
    (Scalar::Log1p, libm::log1p),
    (Scalar::Sin, libm::sin),
    (Scalar::Cos, libm::cos),
    (Scalar::Tan, libm::tan),
    (Scalar::Asin, libm::asin),
    (Scalar::Acos, libm::acos),
    (Scalar::Atan, libm::atan),
    (Scalar::Sinh, libm::sinh),
    (Scalar::Cosh, libm::cosh),
    (Scalar::Tanh, libm::tanh),
    (Scalar::Asinh, libm::asinh),
    (Scalar::Acosh, acosh),
    (Scalar::Atanh, libm::atanh),
    (Scalar::Erf, libm::erf),
    (Scalar::Sigmoid, sigmoid),
];

/// Bounds on an operand that give a function shorter code.
pub const SHORTENED: &[(Scalar, f64, f64)] = &[
    (Scalar::Exp, f64::NEG_INFINITY, 0.0),
    (Scalar::Exp, -20.0, 1.0),
    (Scalar::Exp, 0.0, f64::INFINITY),
    (Scalar::Log, 1.0, 2.0),
    (Scalar::Log, 0.0, 1.0),
    (Scalar::Log, 1e-6, f64::INFINITY),
    (Scalar::Log1p, 0.0, 1.0),
    (Scalar::Log1p, 0.0, f64::INFINITY),
    (Scalar::Sin, -100.0, 100.0),
];

fn acosh(x: f64) -> f64 {
    if x < 1.0 { f64::NAN } else { libm::acosh(x) }
}

fn sigmoid(x: f64) -> f64 {
    libm::exp(x.min(0.0)) / (1.0 + libm::exp(-x.abs()))
}

/// How far `found` is from `exact`, in units of the last place of `dtype`.
///
/// It is infinite if they differ in sign or in being NaN. An infinity counts as the next power of two.
pub fn ulp_error(dtype: DType, found: f64, exact: f64) -> f64 {
    if found.is_nan() || exact.is_nan() || found.is_sign_negative() != exact.is_sign_negative() {
        let agree = found.is_nan() && exact.is_nan();
        return if agree { 0.0 } else { f64::INFINITY };
    }
    let (precision, largest) = match dtype {
        DType::F16 => (11, 15),
        DType::BF16 => (8, 127),
        DType::F32 => (24, 127),
        _ => (53, 1023),
    };
    if exact.is_infinite() && found.is_finite() {
        return f64::INFINITY;
    }
    let exponent = libm::ilogb(exact).clamp(1 - largest, largest);
    let ceiling = libm::ldexp(1.0, largest - exponent + precision);
    let in_ulp = |value: f64| libm::ldexp(value.abs(), precision - 1 - exponent).min(ceiling);
    (in_ulp(found) - in_ulp(exact)).abs()
}

pub enum Expected {
    /// Any of these bit patterns; if one is NaN, any NaN.
    Bits(Vec<u64>),
    /// Within this many ULP of this value.
    Near(f64, f64),
}

impl Expected {
    pub fn admits(&self, dtype: DType, found: u64) -> bool {
        let is_nan = |bits| dtype.is_float() && dtype.decode(bits).is_nan();
        match self {
            Expected::Bits(options) => options
                .iter()
                .any(|&bits| bits == found || (is_nan(bits) && is_nan(found))),
            Expected::Near(bound, exact) => ulp_error(dtype, dtype.decode(found), *exact) <= *bound,
        }
    }

    pub fn describe(&self, dtype: DType) -> String {
        match self {
            Expected::Bits(options) => format!("{:e} {options:#x?}", dtype.decode(options[0])),
            Expected::Near(bound, exact) => format!("{exact:e} within {bound} ULP"),
        }
    }
}

/// The result for these operands, which, a condition aside, are of `dtype`.
pub fn expected(function: Scalar, dtype: DType, operands: &[u64]) -> Expected {
    let bits = match function {
        Scalar::Select => operands[if operands[0] != 0 { 1 } else { 2 }],
        Scalar::Bitcast(_) => operands[0],
        Scalar::Cast(to) => cast(dtype, to, operands[0]),
        _ if dtype.is_float() => return float(function, dtype, operands),
        _ => dtype.wrap(integer(function, dtype, operands) as u64),
    };
    Expected::Bits(vec![bits])
}

fn cast(from: DType, to: DType, bits: u64) -> u64 {
    if from.is_float() || to == DType::Bool {
        return to.encode(from.decode(bits));
    }
    let value = from.decode_integer(bits);
    match to {
        DType::F64 => (value as f64).to_bits(),
        DType::F32 => (value as f32).to_bits().into(),
        DType::F16 | DType::BF16 => {
            // One set bit stands for all that `f64` cannot hold, so that only `encode` rounds.
            let magnitude = value.unsigned_abs();
            let lost = (1 << (128 - magnitude.leading_zeros()).saturating_sub(40)) - 1;
            let odd = (magnitude & !lost) | if magnitude & lost == 0 { 0 } else { lost + 1 };
            to.encode((odd as f64).copysign(value as f64))
        }
        _ => to.wrap(value as u64),
    }
}

fn float(function: Scalar, dtype: DType, operands: &[u64]) -> Expected {
    let [x, y, z] = [0, 1, 2].map(|index| dtype.decode(*operands.get(index).unwrap_or(&0)));
    let near = |exact| match dtype {
        DType::F32 | DType::F64 => Expected::Near(BOUND, exact),
        // One rounding, of an `f32` that is within the bound.
        _ => Expected::Near(0.501, exact),
    };
    if let Some(&(_, exact)) = APPROXIMATED.iter().find(|row| row.0 == function) {
        return near(exact(x));
    }
    let any = |values: &[f64]| Expected::Bits(values.iter().map(|&v| dtype.encode(v)).collect());
    let truth = |holds: bool| Expected::Bits(vec![holds.into()]);
    let value = match function {
        Scalar::Neg => -x,
        Scalar::Abs => x.abs(),
        Scalar::Floor => x.floor(),
        Scalar::Ceil => x.ceil(),
        Scalar::Trunc => x.trunc(),
        Scalar::Round => x.round_ties_even(),
        Scalar::Sqrt => x.sqrt(),
        Scalar::Add => x + y,
        Scalar::Sub => x - y,
        Scalar::Mul => x * y,
        Scalar::Div => x / y,
        Scalar::Rem => x % y,
        // `libm::pow` is off by hundreds of ULP for exponents above 2^31.
        Scalar::Pow => return near(x.powf(y)),
        Scalar::Min | Scalar::Max if x.is_nan() || y.is_nan() => f64::NAN,
        Scalar::Min | Scalar::Max if x == y => return any(&[x, y]),
        Scalar::Min => x.min(y),
        Scalar::Max => x.max(y),
        Scalar::Equal => return truth(x == y),
        Scalar::Less => return truth(x < y),
        Scalar::LessEqual => return truth(x <= y),
        Scalar::MulAdd if dtype == DType::F64 => return any(&[x.mul_add(y, z), x * y + z]),
        Scalar::MulAdd => {
            let [x, y, z] = [x, y, z].map(|value| value as f32);
            return any(&[x.mul_add(y, z).into(), (x * y + z).into()]);
        }
        _ => panic!("{function:?} takes no floats"),
    };
    any(&[value])
}

fn integer(function: Scalar, dtype: DType, operands: &[u64]) -> i128 {
    let [x, y, z] = [0, 1, 2].map(|index| dtype.decode_integer(*operands.get(index).unwrap_or(&0)));
    let width = 8 * dtype.size() as u64;
    match function {
        Scalar::Neg => -x,
        Scalar::Abs => x.abs(),
        Scalar::Not if dtype == DType::Bool => 1 - x,
        Scalar::Not => !x,
        Scalar::Add => x + y,
        Scalar::Sub => x - y,
        Scalar::Mul => x.wrapping_mul(y),
        Scalar::Div => x.checked_div(y).unwrap_or(0),
        Scalar::Rem => x.checked_rem(y).unwrap_or(0),
        Scalar::Pow if y < 0 && x.abs() != 1 => 0,
        Scalar::Pow => {
            let [high, low] = [y.abs() >> 32, y.abs()].map(|half| half as u32);
            let giant = x.wrapping_pow(1 << 16).wrapping_pow(1 << 16);
            giant.wrapping_pow(high).wrapping_mul(x.wrapping_pow(low))
        }
        Scalar::Min => x.min(y),
        Scalar::Max => x.max(y),
        Scalar::And => x & y,
        Scalar::Or => x | y,
        Scalar::Xor => x ^ y,
        Scalar::ShiftLeft => x << operands[1].min(width),
        Scalar::ShiftRight => x >> operands[1].min(width),
        Scalar::MulHigh => x.wrapping_mul(y) >> width,
        Scalar::Equal => (x == y).into(),
        Scalar::Less => (x < y).into(),
        Scalar::LessEqual => (x <= y).into(),
        Scalar::MulAdd => x.wrapping_mul(y).wrapping_add(z),
        _ => panic!("{function:?} takes no integers"),
    }
}
