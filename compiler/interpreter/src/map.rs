//! The scalar functions.

use tensorlift_graph::{DType, Monoid, Scalar};

use crate::error::Fallible;
use crate::tensor::{BLOCK, Tensor, Writer};
use crate::wide::Wide;

/// Applies `function` to operands of one shape.
pub fn map(function: Scalar, operands: &[&Tensor]) -> Fallible<Tensor> {
    let dtypes: Vec<DType> = operands.iter().map(|operand| operand.dtype()).collect();
    let result = function.result(&dtypes).expect("the graph is well typed");
    let mut writer = Writer::new(result, &operands[0].shape())?;
    let mut readers: Vec<_> = operands.iter().map(|operand| operand.reader()).collect();
    let mut blocks = [[0; BLOCK]; 3];
    let size = operands[0].size();
    for start in (0..size).step_by(BLOCK) {
        let length = BLOCK.min(size - start);
        for (reader, block) in readers.iter_mut().zip(&mut blocks) {
            reader.read(&mut block[..length]);
        }
        let [first, second, third] = &mut blocks;
        let block = Block {
            dtype: dtypes[0],
            first: &mut first[..length],
            second,
            third,
        };
        block.apply(function);
        writer.write(&first[..length]);
    }
    Ok(writer.finish())
}

pub fn cast(x: &Tensor, to: DType) -> Fallible<Tensor> {
    if x.dtype() == to {
        return Ok(x.clone());
    }
    map(Scalar::Cast(to), &[x])
}

/// Bit patterns of up to three operands. Results replace the first, whose type is `dtype`.
struct Block<'a> {
    dtype: DType,
    first: &'a mut [u64],
    second: &'a [u64],
    third: &'a [u64],
}

impl Block<'_> {
    #[inline]
    fn on_bits(self, function: impl Fn(u64, u64, u64) -> u64) {
        for ((a, &b), &c) in self.first.iter_mut().zip(self.second).zip(self.third) {
            *a = function(*a, b, c);
        }
    }

    /// Gives `function` the type, as a constant for the commonest ones, so that their loops vectorise.
    #[inline]
    fn typed(self, function: impl Fn(DType, u64, u64) -> u64) {
        match self.dtype {
            DType::F32 => self.on_bits(|a, b, _| function(DType::F32, a, b)),
            DType::F64 => self.on_bits(|a, b, _| function(DType::F64, a, b)),
            dtype => self.on_bits(|a, b, _| function(dtype, a, b)),
        }
    }

    #[inline]
    fn unary<W: Wide>(self, function: impl Fn(W) -> W) {
        self.binary(|a, _| function(a));
    }

    #[inline]
    fn binary<W: Wide>(self, function: impl Fn(W, W) -> W) {
        self.typed(
            #[inline(always)]
            |dtype, a, b| function(W::decode(dtype, a), W::decode(dtype, b)).encode(dtype),
        );
    }

    fn compare<W: Wide>(self, holds: impl Fn(&W, &W) -> bool) {
        self.typed(
            #[inline(always)]
            |dtype, a, b| holds(&W::decode(dtype, a), &W::decode(dtype, b)).into(),
        );
    }

    fn cast_float(self, to: DType) {
        match (self.dtype, to) {
            (DType::F32, DType::F64) => self.on_bits(|a, _, _| DType::F32.decode(a).to_bits()),
            (DType::F64, DType::F32) => {
                self.on_bits(|a, _, _| DType::F32.encode(f64::from_bits(a)))
            }
            (from, _) => self.on_bits(|a, _, _| f64::decode(from, a).encode(to)),
        }
    }

    fn apply(self, function: Scalar) {
        let dtype = self.dtype;
        let width = 8 * dtype.size() as u32;
        let sign = 1 << (width - 1);
        // A negative count is a large unsigned one.
        let count = |count: i128| u32::try_from(count).map_or(width, |count| count.min(width));
        let float = dtype.is_float();
        let smooth = |block: Self, function: fn(f64) -> f64| block.unary(function);
        let integer = |block: Self, function: &dyn Fn(i128, i128) -> i128| block.binary(function);
        match function {
            Scalar::Neg if float => self.on_bits(|a, _, _| a ^ sign),
            Scalar::Neg => self.unary(i128::wrapping_neg),
            Scalar::Abs if float => self.on_bits(|a, _, _| a & !sign),
            Scalar::Abs => self.unary(i128::wrapping_abs),
            Scalar::Floor => smooth(self, libm::floor),
            Scalar::Ceil => smooth(self, libm::ceil),
            Scalar::Trunc => smooth(self, libm::trunc),
            Scalar::Round => smooth(self, libm::roundeven),
            Scalar::Sqrt => smooth(self, f64::sqrt),
            Scalar::Exp => smooth(self, libm::exp),
            Scalar::Expm1 => smooth(self, libm::expm1),
            Scalar::Log => smooth(self, libm::log),
            Scalar::Log1p => smooth(self, libm::log1p),
            Scalar::Sin => smooth(self, libm::sin),
            Scalar::Cos => smooth(self, libm::cos),
            Scalar::Tan => smooth(self, libm::tan),
            Scalar::Asin => smooth(self, libm::asin),
            Scalar::Acos => smooth(self, libm::acos),
            Scalar::Atan => smooth(self, libm::atan),
            Scalar::Sinh => smooth(self, libm::sinh),
            Scalar::Cosh => smooth(self, libm::cosh),
            Scalar::Tanh => smooth(self, libm::tanh),
            Scalar::Asinh => smooth(self, libm::asinh),
            Scalar::Acosh => smooth(self, acosh),
            Scalar::Atanh => smooth(self, libm::atanh),
            Scalar::Erf => smooth(self, libm::erf),
            Scalar::Sigmoid => smooth(self, sigmoid),
            Scalar::Not if dtype == DType::Bool => self.on_bits(|a, _, _| a ^ 1),
            Scalar::Not => self.on_bits(|a, _, _| !a),
            Scalar::Add if float => self.binary(|a: f64, b| a + b),
            Scalar::Add => self.on_bits(|a, b, _| a.wrapping_add(b)),
            Scalar::Sub if float => self.binary(|a: f64, b| a - b),
            Scalar::Sub => self.on_bits(|a, b, _| a.wrapping_sub(b)),
            Scalar::Mul if float => self.binary(|a: f64, b| a * b),
            Scalar::Mul => self.on_bits(|a, b, _| a.wrapping_mul(b)),
            Scalar::Div if float => self.binary(|a: f64, b| a / b),
            Scalar::Div => integer(self, &|a, b| a.checked_div(b).unwrap_or(0)),
            Scalar::Rem if float => self.binary(libm::fmod),
            Scalar::Rem => integer(self, &|a, b| a.checked_rem(b).unwrap_or(0)),
            Scalar::Pow if float => self.binary(power),
            Scalar::Pow => integer(self, &integer_power),
            Scalar::Min if float => self.binary(|a: f64, b| a.combine(b, Monoid::Min)),
            Scalar::Min => integer(self, &i128::min),
            Scalar::Max if float => self.binary(|a: f64, b| a.combine(b, Monoid::Max)),
            Scalar::Max => integer(self, &i128::max),
            Scalar::And => self.on_bits(|a, b, _| a & b),
            Scalar::Or => self.on_bits(|a, b, _| a | b),
            Scalar::Xor => self.on_bits(|a, b, _| a ^ b),
            Scalar::ShiftLeft => integer(self, &|a, b| a << count(b)),
            Scalar::ShiftRight => integer(self, &|a, b| a >> count(b)),
            Scalar::MulHigh => integer(self, &|a, b| a.wrapping_mul(b) >> width),
            Scalar::Equal if float => self.compare(f64::eq),
            Scalar::Equal => self.compare(i128::eq),
            Scalar::Less if float => self.compare(f64::lt),
            Scalar::Less => self.compare(i128::lt),
            Scalar::LessEqual if float => self.compare(f64::le),
            Scalar::LessEqual => self.compare(i128::le),
            Scalar::Select => self.on_bits(|a, b, c| if a != 0 { b } else { c }),
            Scalar::MulAdd if float => self.on_bits(|a, b, c| {
                let [a, b, c] = [a, b, c].map(|bits| f64::decode(dtype, bits));
                libm::fma(a, b, c).encode(dtype)
            }),
            Scalar::MulAdd => self.on_bits(|a, b, c| a.wrapping_mul(b).wrapping_add(c)),
            Scalar::Cast(to) if float => self.cast_float(to),
            Scalar::Cast(to) => self.on_bits(|a, _, _| cast_integer(i128::decode(dtype, a), to)),
            Scalar::Bitcast(_) => {}
        }
    }
}

/// `libm::acosh` ignores the sign of a large argument.
fn acosh(x: f64) -> f64 {
    if x < 1.0 { f64::NAN } else { libm::acosh(x) }
}

/// `libm::pow` gives the same bits on every system, but loses digits for huge exponents.
fn power(base: f64, exponent: f64) -> f64 {
    if exponent.abs() > f64::from(i32::MAX) {
        base.powf(exponent)
    } else {
        libm::pow(base, exponent)
    }
}

fn sigmoid(x: f64) -> f64 {
    let small = libm::exp(-x.abs());
    (if x < 0.0 { small } else { 1.0 }) / (1.0 + small)
}

fn integer_power(base: i128, exponent: i128) -> i128 {
    if exponent < 0 && base.abs() != 1 {
        return 0;
    }
    let (mut power, mut square, mut rest) = (1_i128, base, exponent.unsigned_abs());
    while rest > 0 {
        if rest & 1 == 1 {
            power = power.wrapping_mul(square);
        }
        (square, rest) = (square.wrapping_mul(square), rest >> 1);
    }
    power
}

fn cast_integer(value: i128, to: DType) -> u64 {
    if to.is_integer() {
        return value.encode(to);
    }
    let magnitude = value.unsigned_abs() as u64;
    // Past 2^53, a sticky bit stands for the low bits, so that going through `f64` rounds only once.
    let exact = match magnitude & 0x7ff {
        low if low != 0 && magnitude >> 53 != 0 && to != DType::F64 => (magnitude - low) | 0x800,
        _ => magnitude,
    } as f64;
    (if value < 0 { -exact } else { exact }).encode(to)
}
