//! Integer operations that some target has no instruction for.

use cranelift_codegen::ir::{InstBuilder, Opcode};
use tensorlift_graph::DType;
use tensorlift_wide::Intrinsic;

use super::{Vector, common_period};

const LOW_HALF: i64 = 0xffff_ffff;

impl Vector<'_> {
    /// Shifts each lane by its own count, which is read as unsigned and may exceed the width.
    pub fn shift_by(self, counts: Self, left: bool) -> Self {
        let width = self.bits();
        let shift = |value: Self, count: u32| match count {
            _ if count < width && left => value << count,
            _ if count < width => value >> count,
            _ if self.dtype.is_signed() && !left => value >> (width - 1),
            _ => value.like(0),
        };
        if let Some(count) = counts.known_bits() {
            return shift(self, count.min(width.into()) as u32);
        }
        if self.emitter.is_wide() {
            let intrinsic = match (left, self.dtype.is_signed()) {
                (true, _) => Intrinsic::ShiftLeft,
                (false, true) => Intrinsic::ShiftRightSigned,
                (false, false) => Intrinsic::ShiftRightUnsigned,
            };
            return Self::intrinsic(intrinsic, [self, counts], self.dtype);
        }
        let steps = (0..width.ilog2()).map(|bit| (1_i64 << bit, 1 << bit));
        let steps = steps.chain([(-i64::from(width), width)]);
        steps.fold(self, |value, (bits, count)| {
            (counts & bits).equal(0).select(value, shift(value, count))
        })
    }

    /// The products of the low halves of `u64` lanes.
    fn multiply_halves(self, other: Self) -> Self {
        let emitter = self.emitter;
        if emitter.is_wide() {
            return Self::intrinsic(Intrinsic::MultiplyLowUnsigned, [self, other], DType::U64);
        }
        // Cranelift turns exactly this shape into `pmuludq` or `umull`.
        let operands = [self, other].map(|operand| operand.reinterpret(DType::U32));
        Self::zip(operands, DType::U64, |pair| {
            let pair = pair.map(|part| {
                let halves = emitter.shuffle_part(DType::U32, &[part], &[0, 2, 0, 2]);
                emitter.builder().ins().uwiden_low(halves)
            });
            emitter.instruction(Opcode::Imul, &pair)
        })
    }

    /// The upper half of the double-width product.
    pub fn mul_high(self, other: Self) -> Self {
        if self.dtype.is_signed() {
            let unsigned = self.unsigned().mul_high(other.unsigned()).signed();
            let top = self.bits() - 1;
            return unsigned - ((self >> top) & other) - ((other >> top) & self);
        }
        let [(a, a_high), (b, b_high)] = [self, other].map(|operand| match operand.known_bits() {
            Some(bits) => {
                let high = if self.bits() == 32 { bits } else { bits >> 32 };
                let constant = |bits| self.emitter.constant(DType::U64, bits);
                (constant(bits), constant(high))
            }
            None => {
                let pairs = operand.reinterpret(DType::U64);
                (pairs, pairs >> 32)
            }
        });
        let (carry, high) = (a.multiply_halves(b) >> 32, a_high.multiply_halves(b_high));
        if self.bits() == 32 {
            return (carry | (high & !LOW_HALF)).reinterpret(self.dtype);
        }
        let first = a_high.multiply_halves(b) + carry;
        let second = a.multiply_halves(b_high) + (first & LOW_HALF);
        high + (first >> 32) + (second >> 32)
    }

    /// Divides these elements of `dtype` toward zero. A zero divisor gives zero.
    pub fn quotient(self, divisor: Self, dtype: DType) -> Self {
        let signed = dtype.is_signed();
        let magnitude = if signed { self.abs() } else { self }.unsigned();
        let with_sign = |quotient: Self, negative: Self| {
            if !signed {
                return self.like(quotient);
            }
            let sign = negative >> (self.bits() - 1);
            (quotient.signed() ^ sign) - sign
        };
        if let Some(bits) = divisor.known_bits() {
            let value = divisor.dtype.decode_integer(bits);
            let quotient = magnitude.divide_by_constant(value.unsigned_abs());
            return with_sign(quotient, if value < 0 { !self } else { self });
        }
        let quotient = if dtype.size() < 4 {
            // The float types are wide enough that no quotient rounds up to a whole number.
            (self.convert(DType::F32) / divisor.convert(DType::F32)).truncate_in_range()
        } else if dtype.size() == 4 {
            let exact = self.convert(DType::F64) / divisor.convert(DType::F64);
            // The least `i32` over -1 must wrap, where a conversion would saturate.
            let shifted = exact.trunc() + 1.5 * (1_u64 << 52) as f64;
            shifted.signed().convert(dtype)
        } else {
            let positive = divisor.abs().unsigned() | (divisor.equal(0) & 1);
            with_sign(magnitude.divide_lanes(positive), self ^ divisor)
        };
        quotient.replace(divisor.equal(0), 0)
    }

    /// Divides unsigned lanes by a multiplication, as Granlund and Montgomery (1994) show.
    fn divide_by_constant(self, divisor: u128) -> Self {
        if divisor == 0 {
            return self.like(0);
        }
        let shift = divisor.ilog2();
        if divisor.is_power_of_two() {
            return self >> shift;
        }
        // The reciprocal has one bit more than a lane; the sum below stands for that leading bit.
        let reciprocal = (((2 << shift) - divisor) << self.bits()) / divisor + 1;
        let high = self.mul_high(self.like(reciprocal as i64));
        (((self - high) >> 1) + high) >> shift
    }

    /// Divides `u64` lanes one at a time. No divisor is zero.
    fn divide_lanes(self, divisor: Self) -> Self {
        let emitter = self.emitter;
        Self::zip([self, divisor], self.dtype, |[a, b]| {
            let mut builder = emitter.builder();
            (0..emitter.part_lanes(self.dtype) as u8).fold(a, |result, lane| {
                let [a, b] = [a, b].map(|part| builder.ins().extractlane(part, lane));
                let quotient = builder.ins().udiv(a, b);
                builder.ins().insertlane(result, quotient, lane)
            })
        })
    }

    /// The remainder of these elements of `dtype`, with their sign. A zero divisor gives zero.
    pub fn remainder(self, divisor: Self, dtype: DType) -> Self {
        let rest = self - self.quotient(divisor, dtype) * divisor;
        match divisor.known_bits() {
            Some(1..) => rest,
            Some(0) | None => rest.replace(divisor.equal(0), 0),
        }
    }

    /// Raises integers to a power, by squaring. A negative exponent rounds toward zero.
    pub fn integer_power(self, exponent: Self) -> Self {
        let known = exponent.known_bits();
        if let Some(count @ 1..=64) = known {
            return (0..count.ilog2()).rev().fold(self, |power, bit| {
                let square = power * power;
                if count >> bit & 1 == 1 {
                    square * self
                } else {
                    square
                }
            });
        }
        let count = common_period(&[self, exponent]);
        let base = self.emitter.vector(self.dtype, self.parts(count));
        let state = [self.like(1), base, exponent.abs().unsigned()];
        let [power, ..] = Self::iterate(state, |[power, square, rest]| {
            let power = (rest & 1).equal(0).select(power, power * square);
            let rest = rest >> 1;
            ([power, square * square, rest], rest.not_equal(0))
        });
        if self.dtype.is_signed() {
            power.replace(exponent.less(0) & self.abs().not_equal(1), 0)
        } else {
            power
        }
    }
}
