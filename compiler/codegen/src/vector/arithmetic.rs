//! Operations that are one instruction, or a few, on every target.

use std::ops;

use cranelift_codegen::ir::condcodes::{CondCode, FloatCC, IntCC};
use cranelift_codegen::ir::{InstBuilder, Opcode, types};
use tensorlift_graph::DType;
use tensorlift_loops::Cpu;
use tensorlift_wide::Intrinsic;

use super::Vector;

/// What may stand beside a vector: another vector, a number (`f64`) or a bit pattern (`i64`).
pub(crate) trait Operand<'e>: Copy {
    /// This operand, with the lane type of `other`.
    fn beside(self, other: Vector<'e>) -> Vector<'e>;
}

impl<'e> Operand<'e> for Vector<'e> {
    fn beside(self, other: Vector<'e>) -> Vector<'e> {
        debug_assert_eq!(self.bits(), other.bits());
        self.reinterpret(other.dtype)
    }
}

impl<'e> Operand<'e> for f64 {
    fn beside(self, other: Vector<'e>) -> Vector<'e> {
        let bits = other.dtype.encode(self);
        other.emitter.constant(other.dtype, bits)
    }
}

impl<'e> Operand<'e> for i64 {
    fn beside(self, other: Vector<'e>) -> Vector<'e> {
        other.emitter.constant(other.dtype, self as u64)
    }
}

macro_rules! operators {
    ($($name:ident $method:ident: $float:ident $integer:ident,)*) => {$(
        impl<'e, T: Operand<'e>> ops::$name<T> for Vector<'e> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                let opcode = self.by_kind(Opcode::$float, Opcode::$integer, Opcode::$integer);
                Self::apply(opcode, [self, other.beside(self)])
            }
        }
    )*};
}

operators! {
    Add add: Fadd Iadd,
    Sub sub: Fsub Isub,
    Mul mul: Fmul Imul,
    BitAnd bitand: Band Band,
    BitOr bitor: Bor Bor,
    BitXor bitxor: Bxor Bxor,
}

/// Divides floats. Integers have [`Vector::quotient`].
impl<'e, T: Operand<'e>> ops::Div<T> for Vector<'e> {
    type Output = Self;

    fn div(self, other: T) -> Self {
        Self::apply(Opcode::Fdiv, [self, other.beside(self)])
    }
}

impl ops::Neg for Vector<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        let opcode = self.by_kind(Opcode::Fneg, Opcode::Ineg, Opcode::Ineg);
        Self::apply(opcode, [self])
    }
}

impl ops::Not for Vector<'_> {
    type Output = Self;

    fn not(self) -> Self {
        Self::apply(Opcode::Bnot, [self])
    }
}

/// Shifts integers by less than their width.
impl ops::Shl<u32> for Vector<'_> {
    type Output = Self;

    fn shl(self, count: u32) -> Self {
        self.shift(Opcode::Ishl, count)
    }
}

/// Shifts integers by less than their width, arithmetically if they are signed.
impl ops::Shr<u32> for Vector<'_> {
    type Output = Self;

    fn shr(self, count: u32) -> Self {
        let signed = self.dtype.is_signed();
        self.shift(if signed { Opcode::Sshr } else { Opcode::Ushr }, count)
    }
}

impl<'e> Vector<'e> {
    /// `operand`, with this vector's lane type.
    pub fn like(self, operand: impl Operand<'e>) -> Self {
        operand.beside(self)
    }

    fn by_kind<T>(self, float: T, signed: T, unsigned: T) -> T {
        match self.dtype {
            DType::F32 | DType::F64 => float,
            DType::I32 | DType::I64 => signed,
            _ => unsigned,
        }
    }

    fn shift(self, opcode: Opcode, count: u32) -> Self {
        if count == 0 {
            return self;
        }
        let emitter = self.emitter;
        let count = emitter.builder().ins().iconst(types::I32, i64::from(count));
        Self::zip([self], self.dtype, |[part]| {
            emitter.instruction(opcode, &[part, count])
        })
    }

    /// `self * factor + addend`, rounded once where the target can.
    pub fn mul_add(self, factor: impl Operand<'e>, addend: impl Operand<'e>) -> Self {
        let emitter = self.emitter;
        if !(self.dtype.is_float() && emitter.has_fma()) {
            // SSE overwrites the first operand: that should be an accumulator, but not a constant.
            let (product, addend) = (self * factor, self.like(addend));
            return match addend.known_bits() {
                Some(_) => product + addend,
                None => addend + product,
            };
        }
        let operands = [self, self.like(factor), self.like(addend)];
        Self::zip(operands, self.dtype, |[a, b, c]| {
            emitter.builder().ins().fma(a, b, c)
        })
    }

    pub fn abs(self) -> Self {
        let opcode = self.by_kind(Some(Opcode::Fabs), Some(Opcode::Iabs), None);
        opcode.map_or(self, |opcode| Self::apply(opcode, [self]))
    }

    pub fn sqrt(self) -> Self {
        Self::apply(Opcode::Sqrt, [self])
    }

    pub fn floor(self) -> Self {
        Self::apply(Opcode::Floor, [self])
    }

    pub fn ceil(self) -> Self {
        Self::apply(Opcode::Ceil, [self])
    }

    pub fn trunc(self) -> Self {
        Self::apply(Opcode::Trunc, [self])
    }

    /// Ties go to even.
    pub fn round(self) -> Self {
        Self::apply(Opcode::Nearest, [self])
    }

    /// These floats, whose sign bits are clear, with the signs of `source`.
    pub fn with_sign_of(self, source: Self) -> Self {
        if self.emitter.has_avx512() {
            Self::apply(Opcode::Fcopysign, [self, source])
        } else {
            self | (source & -0.0)
        }
    }

    fn compare(self, other: impl Operand<'e>, float: FloatCC, signed: IntCC) -> Self {
        let emitter = self.emitter;
        let integer = self.by_kind(None, Some(signed), Some(signed.unsigned()));
        let dtype = self.by_width(DType::I32, DType::I64);
        Self::zip([self, self.like(other)], dtype, |[a, b]| match integer {
            Some(condition) => emitter.builder().ins().icmp(condition, a, b),
            None if emitter.target.cpu == Cpu::X86V2 => {
                // Cranelift would merge a load into `cmpps` or `cmppd`, which fault unless it is aligned.
                let [a, b] = [a, b].map(|part| emitter.copy_as(emitter.type_of(part), part));
                emitter.builder().ins().fcmp(float, a, b)
            }
            None => emitter.builder().ins().fcmp(float, a, b),
        })
    }

    pub fn equal(self, other: impl Operand<'e>) -> Self {
        self.compare(other, FloatCC::Equal, IntCC::Equal)
    }

    /// True where either is NaN.
    pub fn not_equal(self, other: impl Operand<'e>) -> Self {
        self.compare(other, FloatCC::NotEqual, IntCC::Equal.complement())
    }

    pub fn less(self, other: impl Operand<'e>) -> Self {
        self.compare(other, FloatCC::LessThan, IntCC::SignedLessThan)
    }

    pub fn less_equal(self, other: impl Operand<'e>) -> Self {
        let integer = IntCC::SignedLessThanOrEqual;
        self.compare(other, FloatCC::LessThanOrEqual, integer)
    }

    pub fn greater(self, other: impl Operand<'e>) -> Self {
        self.like(other).less(self)
    }

    pub fn greater_equal(self, other: impl Operand<'e>) -> Self {
        self.like(other).less_equal(self)
    }

    pub fn is_nan(self) -> Self {
        self.not_equal(self)
    }

    /// `chosen` where this condition is true, and `otherwise` elsewhere.
    pub fn select(self, chosen: Self, otherwise: impl Operand<'e>) -> Self {
        let emitter = self.emitter;
        let otherwise = chosen.like(otherwise);
        if let Some(bits) = self.known_bits() {
            return if bits == 0 { otherwise } else { chosen };
        }
        let condition = chosen.like(self.resize_condition(chosen.dtype));
        if otherwise.known_bits() == Some(0) && !emitter.has_avx512() {
            return chosen & condition;
        }
        Self::zip([condition, chosen, otherwise], chosen.dtype, |[c, a, b]| {
            emitter.builder().ins().bitselect(c, a, b)
        })
    }

    /// These lanes, but `replacement` where `condition` is true.
    pub fn replace(self, condition: Self, replacement: impl Operand<'e>) -> Self {
        condition.select(self.like(replacement), self)
    }

    /// NaN if either operand is.
    pub fn min(self, other: impl Operand<'e>) -> Self {
        self.extreme(self.like(other), false)
    }

    /// NaN if either operand is.
    pub fn max(self, other: impl Operand<'e>) -> Self {
        self.extreme(self.like(other), true)
    }

    /// Limits the lanes, and skips a limit that they are known to meet. NaN stays NaN.
    pub fn clamp(self, min: f64, max: f64) -> Self {
        let raised = if self.interval.min < min {
            self.max(min)
        } else {
            self
        };
        if self.interval.max > max {
            raised.min(max)
        } else {
            raised
        }
    }

    fn extreme(self, other: Self, largest: bool) -> Self {
        let never_nan = |vector: Self| vector.known().is_some_and(|value| !value.is_nan());
        if !self.dtype.is_float() || self.emitter.is_arm() || never_nan(self) {
            self.extreme_or_second(other, largest)
        } else if never_nan(other) {
            other.extreme_or_second(self, largest)
        } else if self.emitter.has_avx512() {
            // Accumulators usually come first, and this keeps their chain free of the comparison.
            let ordered = other.equal(other);
            ordered.select(other.extreme_or_second(self, largest), other)
        } else {
            other.extreme_or_second(self, largest) | other.is_nan()
        }
    }

    /// The larger or the smaller operand in one instruction. NaN if `other` is; on x86-64, `other`
    /// if only `self` is NaN.
    pub fn extreme_or_second(self, other: Self, largest: bool) -> Self {
        let emitter = self.emitter;
        if !self.dtype.is_float() || emitter.is_arm() {
            let opcode = if largest {
                self.by_kind(Opcode::Fmax, Opcode::Smax, Opcode::Umax)
            } else {
                self.by_kind(Opcode::Fmin, Opcode::Smin, Opcode::Umin)
            };
            return Self::apply(opcode, [self, other]);
        }
        if emitter.is_wide() {
            let intrinsic = if largest {
                Intrinsic::Max
            } else {
                Intrinsic::Min
            };
            return Self::intrinsic(intrinsic, [self, other], self.dtype);
        }
        // Cranelift turns exactly this shape into `minps` or `maxps`.
        Self::zip([self, other], self.dtype, |[a, b]| {
            let (low, high) = if largest { (b, a) } else { (a, b) };
            let less = emitter.builder().ins().fcmp(FloatCC::LessThan, low, high);
            let less = emitter.bitcast(self.part_type(), less);
            emitter.builder().ins().bitselect(less, a, b)
        })
    }

    /// `self * 2^floor(exponent)`, rounded once. Needs AVX-512.
    pub fn scale(self, exponent: Self) -> Self {
        Self::intrinsic(Intrinsic::Scale, [self, exponent], self.dtype)
    }

    /// `floor(log2(|self|))`, as floats. Needs AVX-512.
    pub fn exponent(self) -> Self {
        Self::intrinsic(Intrinsic::Exponent, [self], self.dtype)
    }

    /// Scaled by a power of two into `[0.75, 1.5)`: NaN if negative, 1 if zero or infinite. Needs AVX-512.
    pub fn centred_mantissa(self) -> Self {
        let emitter = self.emitter;
        let control = emitter.builder().ins().iconst(types::I32, 0b1111);
        Self::zip([self], self.dtype, |[part]| {
            emitter.intrinsic(Intrinsic::Mantissa, &[part, control], self.part_type())
        })
    }
}
