//! Lane-wise arithmetic. Scalar floats take the same path, as 128-bit vectors.

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::{Opcode, Type, Value, types};
use iced_x86::Mnemonic::{self, *};

use super::table::{self, Pair, Shift};
use super::{Refusal, Result, Selector, by_width, lane_bytes, require};
use crate::machine::{Argument, Register, Role};

/// The sign bit of a lane of `ty`.
pub(super) fn sign_bit(ty: Type) -> i64 {
    1 << (ty.lane_bits() - 1)
}

impl Selector<'_> {
    pub(super) fn arithmetic(
        &mut self,
        opcode: Opcode,
        ty: Type,
        inputs: &[Value],
    ) -> Result<Register> {
        require(lane_bytes(ty) >= 4)?;
        Ok(match (opcode, inputs) {
            (Opcode::Fma, &[a, b, c]) => self.fused(ty, [a, b], c),
            (Opcode::Sqrt, &[x]) => self.unary([Vsqrtps, Vsqrtpd], x, None),
            (Opcode::Fneg, &[x]) => self.with_splat(table::XOR.floats, x, sign_bit(ty)),
            (Opcode::Fabs, &[x]) => self.with_splat(table::AND.floats, x, !sign_bit(ty)),
            (Opcode::Fcopysign, &[magnitude, sign]) => {
                let magnitude = self.with_splat(table::AND.floats, magnitude, !sign_bit(ty));
                let sign = self.with_splat(table::AND.floats, sign, sign_bit(ty));
                self.binary(by_width(ty, table::OR.floats), magnitude, sign)
            }
            (Opcode::Ineg, &[x]) => {
                let (zero, x) = (self.zero(ty.bytes()), self.source(x));
                self.binary(by_width(ty, [Vpsubd, Vpsubq]), zero, x)
            }
            (Opcode::Iabs, &[x]) if self.lacks_long(ty) => {
                let (flipped, signs) = self.flip_negative(x);
                self.binary(Vpsubq, flipped, signs)
            }
            (Opcode::Iabs, &[x]) => self.unary([Vpabsd, Vpabsq], x, None),
            (Opcode::Imul, &[a, b]) if self.lacks_long(ty) => self.multiply_long(a, b),
            (Opcode::Ishl | Opcode::Ushr | Opcode::Sshr, &[x, count]) => {
                let count = self.shift_count(ty, count, false);
                self.shift_lanes(opcode, |shift| shift.all_lanes, x, count)
            }
            (Opcode::Rotl, &[x, count]) => self.rotate(ty, x, count),
            (_, &[x]) => self.unary(
                [Vroundps, Vroundpd],
                x,
                Some(table::rounding(opcode).ok_or(Refusal::Operation)?),
            ),
            (_, &[a, b]) => match table::extremum(opcode).filter(|_| self.lacks_long(ty)) {
                Some(condition) => self.extremum_long(condition, ty, a, b),
                None => {
                    let (mnemonics, commutes) = table::binary(opcode).ok_or(Refusal::Operation)?;
                    self.lanewise(by_width(ty, mnemonics), commutes, [a, b], lane_bytes(ty))
                }
            },
            _ => return Err(Refusal::Operation),
        })
    }

    /// Whether `ty` has 64-bit lanes, for which AVX2 has few instructions.
    fn lacks_long(&self, ty: Type) -> bool {
        !self.features.avx512 && ty.lane_type() == types::I64
    }

    pub(super) fn unary(&mut self, mnemonics: Pair, x: Value, immediate: Option<i64>) -> Register {
        let ty = self.type_of(x);
        let (mnemonic, bytes, x) = (
            by_width(ty, mnemonics),
            super::register_bytes(ty),
            self.source(x),
        );
        match immediate {
            Some(immediate) => self.vector_op(mnemonic, bytes, arguments![x, immediate]),
            None => self.vector_op(mnemonic, bytes, &[x]),
        }
    }

    /// Emits an instruction of two vectors that can broadcast `element` bytes.
    pub(super) fn lanewise(
        &mut self,
        mnemonic: Mnemonic,
        commutes: bool,
        inputs: [Value; 2],
        element: u32,
    ) -> Register {
        let [first, second] = if commutes {
            self.commute(inputs, element)
        } else {
            inputs
        };
        let (first, second) = (self.register(first), self.source_for(second, element));
        self.binary(mnemonic, first, second)
    }

    pub(super) fn with_splat(&mut self, mnemonics: Pair, x: Value, bits: i64) -> Register {
        let ty = self.type_of(x);
        let (x, splat) = (self.register(x), self.pooled_splat(ty, bits));
        self.binary(by_width(ty, mnemonics), x, splat)
    }

    fn without_negation(&self, value: Value) -> (Value, usize) {
        match self.made_by(value, Opcode::Fneg) {
            Some([positive]) if self.is_local(value) => (positive, 1),
            _ => (value, 0),
        }
    }

    fn fused(&mut self, ty: Type, factors: [Value; 2], addend: Value) -> Register {
        let [(first, first_sign), (second, second_sign)] =
            factors.map(|factor| self.without_negation(factor));
        let (addend, addend_sign) = self.without_negation(addend);
        let [first, second] = self.commute([first, second], lane_bytes(ty));
        // An addend that is loaded into a register can be overwritten, so a factor folds first.
        let first = self.register(first);
        let (second, addend) = if self.folds(second) {
            (self.source(second), self.register(addend).into())
        } else {
            (self.register(second).into(), self.source(addend))
        };
        let [narrow, wide] = &table::FUSED[first_sign ^ second_sign][addend_sign];
        let result = self.vector_op(INVALID, first.bytes, &[first.into(), second, addend]);
        self.set_role(Role::Fused(by_width(ty, [narrow, wide])));
        result
    }

    /// Emits a dot product that adds into `sum`.
    pub(super) fn accumulate(
        &mut self,
        mnemonic: Mnemonic,
        sum: Value,
        [first, second]: [Value; 2],
    ) -> Register {
        let (sum, first, second) = (
            self.register(sum),
            self.register(first),
            self.source_for(second, 4),
        );
        self.modify(mnemonic, sum, arguments![first, second])
    }

    /// `count` or its negation, modulo the lane width.
    fn shift_count(&mut self, ty: Type, count: Value, negated: bool) -> Argument {
        let limit = i64::from(ty.lane_bits() - 1);
        if let Some(count) = self.immediate(count) {
            return Argument::Immediate(if negated { count.wrapping_neg() } else { count } & limit);
        }
        let mut count = self.register(count);
        if negated {
            count = self.modify(Neg, count, &[]);
        }
        let count = self.modify(And, count, arguments![limit]);
        self.vector_op(Vmovd, 16, arguments![count.sized(4)]).into()
    }

    /// Shifts as `opcode` does, by the instruction that `form` picks for this kind of count.
    pub(super) fn shift_lanes(
        &mut self,
        opcode: Opcode,
        form: fn(&Shift) -> Pair,
        x: Value,
        count: Argument,
    ) -> Register {
        let ty = self.type_of(x);
        let shift = match opcode {
            Opcode::Ishl => &table::LEFT,
            Opcode::Ushr => &table::RIGHT_UNSIGNED,
            _ if self.lacks_long(ty) => {
                let (flipped, signs) = self.flip_negative(x);
                let shifted =
                    self.binary(by_width(ty, form(&table::RIGHT_UNSIGNED)), flipped, count);
                return self.binary(Vpxor, shifted, signs);
            }
            _ => &table::RIGHT_SIGNED,
        };
        let x = self.register(x);
        self.binary(by_width(ty, form(shift)), x, count)
    }

    fn rotate(&mut self, ty: Type, x: Value, count: Value) -> Register {
        let left = self.shift_count(ty, count, false);
        if let (Argument::Immediate(count), true) = (left, self.features.avx512) {
            return self.unary([Vprold, Vprolq], x, Some(count));
        }
        let right = self.shift_count(ty, count, true);
        let high = self.shift_lanes(Opcode::Ishl, |shift| shift.all_lanes, x, left);
        let low = self.shift_lanes(Opcode::Ushr, |shift| shift.all_lanes, x, right);
        self.binary(Vpor, high, low)
    }

    /// Inverts the negative 64-bit lanes of `x`, and also returns their mask.
    fn flip_negative(&mut self, x: Value) -> (Register, Register) {
        let x = self.register(x);
        let zero = self.zero(x.bytes);
        let signs = self.binary(Vpcmpgtq, zero, x);
        (self.binary(Vpxor, x, signs), signs)
    }

    fn multiply_long(&mut self, first: Value, second: Value) -> Register {
        let (first, second) = (self.register(first), self.register(second));
        let [left, right] = [(first, second), (second, first)].map(|(upper, lower)| {
            let upper = self.binary(Vpsrlq, upper, 32);
            self.binary(Vpmuludq, upper, lower)
        });
        let middle = self.binary(Vpaddq, left, right);
        let middle = self.binary(Vpsllq, middle, 32);
        let low = self.binary(Vpmuludq, first, second);
        self.binary(Vpaddq, low, middle)
    }

    fn extremum_long(
        &mut self,
        condition: IntCC,
        ty: Type,
        first: Value,
        second: Value,
    ) -> Register {
        let mask = self.compare_integers(condition, first, second);
        let (first, second) = (self.register(first), self.register(second));
        self.blend(ty, mask, first.into(), second)
    }
}
