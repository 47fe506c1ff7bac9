//! Comparisons, bitwise operations and selection, on masks wherever possible.

use cranelift_codegen::ir::condcodes::{CondCode, FloatCC, IntCC};
use cranelift_codegen::ir::{Opcode, Type, Value, types};
use iced_x86::Mnemonic::*;

use super::arithmetic::sign_bit;
use super::operand::lanes_from;
use super::table::{self, Bitwise};
use super::{Lowered, Place, Selector, by_width, has_full_lanes, lane_bytes, register_bytes};
use crate::machine::{Argument, MASK, Register, Role};

/// The truth table of `vpternlog` for `if first { second } else { third }`.
const TERNARY_SELECT: i64 = 0xca;

impl Lowered {
    pub(super) fn mask(register: Register) -> Self {
        Self {
            is_mask: true,
            ..register.into()
        }
    }
}

impl Selector<'_> {
    /// The mask register that holds `value`, if one does.
    pub(super) fn held_mask(&self, value: Value) -> Option<Register> {
        match self.values[value].place {
            Place::Register(name) if name.class() == MASK => Some(Register { name, bytes: 2 }),
            _ => None,
        }
    }

    /// Whether `value` is in a mask register, or is a constant that could be.
    fn is_cheap_mask(&self, value: Value) -> bool {
        let lowered = self.values[value];
        self.held_mask(value).is_some()
            || lowered.is_mask
                && matches!(lowered.place, Place::Constant(_))
                && has_full_lanes(self.type_of(value))
    }

    pub(super) fn constant_mask(&mut self, bits: u16) -> Register {
        let memory = self.pooled(&bits.to_le_bytes());
        self.mask_op(Kmovw, arguments![memory])
    }

    /// The sign bits of `value`'s lanes, in the kind of register that masks live in.
    pub(super) fn mask(&mut self, value: Value) -> Register {
        let ty = self.type_of(value);
        if !self.features.avx512 {
            self.register(value)
        } else if let Some(mask) = self.held_mask(value) {
            mask
        } else if let Some(bytes) = self.constant_bytes(value) {
            let lanes = bytes.chunks(lane_bytes(ty) as usize).rev();
            self.constant_mask(lanes.fold(0, |bits, lane| {
                bits << 1 | u16::from(lane[lane.len() - 1] >> 7)
            }))
        } else {
            let vector = self.register(value);
            self.mask_op(by_width(ty, [Vpmovd2m, Vpmovq2m]), arguments![vector])
        }
    }

    pub(super) fn first_lanes(&mut self, ty: Type, count: Value) -> Lowered {
        let lanes = i64::from(ty.lane_count());
        if let Some(count) = self.immediate(count) {
            return if self.features.avx512 {
                Lowered::mask(self.constant_mask(((1_u32 << count.clamp(0, lanes)) - 1) as u16))
            } else {
                self.constant(
                    ty,
                    &lanes_from(ty, |lane| -i64::from(i64::from(lane) < count)),
                )
            };
        }
        let mut count = self.register(count);
        for (limit, beyond) in [
            (0, IntCC::SignedLessThan),
            (lanes, IntCC::SignedGreaterThan),
        ] {
            let limit = self.load_immediate(limit);
            self.push(Cmp, Role::Pure, arguments![count, limit]);
            count = self.choose(beyond, limit, count);
        }
        Lowered::mask(if self.features.avx512 {
            let ones = self.load_immediate(0xffff);
            let bits = self.integer_op(Bzhi, 8, arguments![ones, count]);
            self.mask_op(Kmovw, arguments![bits.sized(4)])
        } else {
            let counts = self.broadcast_integer(ty, count);
            let positions = self.pooled(&lanes_from(ty, i64::from));
            self.binary(by_width(ty, [Vpcmpgtd, Vpcmpgtq]), counts, positions)
        })
    }

    /// Orders the inputs of a comparison so that the last may be in memory.
    fn comparands<C: CondCode>(
        &mut self,
        condition: C,
        first: Value,
        second: Value,
    ) -> (C, Register, Argument) {
        let [left, right] = self.commute([first, second], lane_bytes(self.type_of(first)));
        let condition = if left == first {
            condition
        } else {
            condition.swap_args()
        };
        (condition, self.register(left), self.source(right))
    }

    pub(super) fn compare_floats(
        &mut self,
        condition: FloatCC,
        first: Value,
        second: Value,
    ) -> Register {
        let mnemonic = by_width(self.type_of(first), [Vcmpps, Vcmppd]);
        let (condition, left, right) = self.comparands(condition, first, second);
        let inputs = arguments![left, right, table::float_predicate(condition)];
        if self.features.avx512 {
            self.mask_op(mnemonic, inputs)
        } else {
            self.vector_op(mnemonic, left.bytes, inputs)
        }
    }

    pub(super) fn compare_integers(
        &mut self,
        condition: IntCC,
        first: Value,
        second: Value,
    ) -> Register {
        use IntCC::*;
        let ty = self.type_of(first);
        if self.features.avx512 {
            let (condition, left, right) = self.comparands(condition, first, second);
            let comparison = table::comparison(condition);
            return self.mask_op(
                by_width(ty, comparison.lanes),
                arguments![left, right, comparison.predicate],
            );
        }
        // AVX2 has only equality and signed greater-than.
        let greater = by_width(ty, [Vpcmpgtd, Vpcmpgtq]);
        match condition {
            Equal => self.lanewise(by_width(ty, [Vpcmpeqd, Vpcmpeqq]), true, [first, second], 0),
            SignedGreaterThan => self.lanewise(greater, false, [first, second], 0),
            UnsignedGreaterThan => {
                let [left, right] =
                    [first, second].map(|x| self.with_splat([Vpxor; 2], x, sign_bit(ty)));
                self.binary(greater, left, right)
            }
            SignedLessThan | UnsignedLessThan => {
                self.compare_integers(condition.swap_args(), second, first)
            }
            _ => {
                let opposite = self.compare_integers(condition.complement(), first, second);
                let ones = self.pooled_splat(ty, -1);
                self.binary(Vpxor, opposite, ones)
            }
        }
    }

    pub(super) fn not(&mut self, x: Value) -> Lowered {
        let result = match self.held_mask(x) {
            Some(mask) => self.mask_op(Knotw, arguments![mask]),
            None => self.with_splat([Vpxor; 2], x, -1),
        };
        Lowered {
            is_mask: self.values[x].is_mask,
            ..result.into()
        }
    }

    pub(super) fn and(&mut self, ty: Type, first: Value, second: Value) -> Lowered {
        for (mask, other) in [(first, second), (second, first)] {
            if self.held_mask(mask).is_some() && !self.is_cheap_mask(other) {
                return Lowered {
                    is_mask: self.values[other].is_mask,
                    ..self.keep_lanes(ty, mask, other).into()
                };
            }
        }
        for (inverted, other) in [(first, second), (second, first)] {
            if let Some([plain]) = self
                .made_by(inverted, Opcode::Bnot)
                .filter(|_| self.is_local(inverted))
            {
                return self.bitwise(&table::AND_NOT, ty, [plain, other], false);
            }
        }
        self.bitwise(&table::AND, ty, [first, second], true)
    }

    pub(super) fn bitwise(
        &mut self,
        operation: &Bitwise,
        ty: Type,
        inputs: [Value; 2],
        commutes: bool,
    ) -> Lowered {
        if self.features.avx512 && inputs.iter().all(|&input| self.is_cheap_mask(input)) {
            let [first, second] = inputs.map(|input| self.mask(input));
            return Lowered::mask(self.mask_op(operation.masks, arguments![first, second]));
        }
        let mnemonic = if ty.lane_type().is_float() {
            by_width(ty, operation.floats)
        } else {
            operation.integers
        };
        let is_mask = inputs.iter().all(|&input| self.values[input].is_mask);
        Lowered {
            is_mask,
            ..self
                .lanewise(mnemonic, commutes, inputs, lane_bytes(ty))
                .into()
        }
    }

    /// `x` in the lanes of `mask`, and zero in the others.
    fn keep_lanes(&mut self, ty: Type, mask: Value, x: Value) -> Register {
        let Some(mask) = self.held_mask(mask) else {
            return self.lanewise(Vpand, true, [mask, x], lane_bytes(ty));
        };
        let x = self.register(x);
        let result = self.vector_op(by_width(ty, [Vmovaps, Vmovapd]), x.bytes, arguments![x]);
        self.set_predicate(mask, true);
        result
    }

    /// Takes `taken` in the lanes of `mask`, which is as [`Self::mask`] gives it.
    pub(super) fn blend(
        &mut self,
        ty: Type,
        mask: Register,
        taken: Argument,
        otherwise: Register,
    ) -> Register {
        if !self.features.avx512 {
            let mnemonic = by_width(ty, [Vblendvps, Vblendvpd]);
            return self.vector_op(
                mnemonic,
                otherwise.bytes,
                arguments![otherwise, taken, mask],
            );
        }
        let mnemonics = if ty.lane_type().is_float() {
            [Vblendmps, Vblendmpd]
        } else {
            [Vpblendmd, Vpblendmq]
        };
        let result = self.binary(by_width(ty, mnemonics), otherwise, taken);
        self.set_predicate(mask, false);
        result
    }

    pub(super) fn select_bits(
        &mut self,
        ty: Type,
        condition: Value,
        taken: Value,
        otherwise: Value,
    ) -> Lowered {
        let is_mask = [condition, taken, otherwise]
            .iter()
            .all(|&input| self.values[input].is_mask);
        let avx512 = self.features.avx512;
        let result = if avx512
            && [condition, taken, otherwise]
                .iter()
                .all(|&input| self.is_cheap_mask(input))
        {
            let [condition, taken, otherwise] =
                [condition, taken, otherwise].map(|input| self.mask(input));
            let taken = self.mask_op(Kandw, arguments![condition, taken]);
            let otherwise = self.mask_op(Kandnw, arguments![condition, otherwise]);
            self.mask_op(Korw, arguments![taken, otherwise])
        } else if self.is_zero(otherwise) {
            self.keep_lanes(ty, condition, taken)
        } else if self.held_mask(condition).is_some()
            || !avx512 && self.values[condition].is_mask && has_full_lanes(ty)
        {
            let (mask, otherwise, taken) = (
                self.mask(condition),
                self.register(otherwise),
                self.source(taken),
            );
            self.blend(ty, mask, taken, otherwise)
        } else {
            let condition = self.register(condition);
            self.merge_bits(condition, taken, otherwise)
        };
        Lowered {
            is_mask,
            ..result.into()
        }
    }

    fn merge_bits(&mut self, condition: Register, taken: Value, otherwise: Value) -> Register {
        if self.features.avx512 {
            let (taken, otherwise) = (self.register(taken), self.source_for(otherwise, 4));
            return self.modify(
                Vpternlogd,
                condition,
                arguments![taken, otherwise, TERNARY_SELECT],
            );
        }
        let (taken, otherwise) = (self.source(taken), self.source(otherwise));
        let taken = self.binary(Vpand, condition, taken);
        let otherwise = self.binary(Vpandn, condition, otherwise);
        self.binary(Vpor, taken, otherwise)
    }

    /// Selects a whole vector or a float by a scalar condition.
    pub(super) fn select_vector(
        &mut self,
        ty: Type,
        condition: Value,
        taken: Value,
        otherwise: Value,
    ) -> Register {
        let ones = self.truth_mask(condition);
        let lanes = types::I32.by(register_bytes(ty) / 4).unwrap_or(ty);
        let mask = if self.features.avx512 {
            self.mask_op(Kmovw, arguments![ones.sized(4)])
        } else {
            self.broadcast_integer(lanes, ones)
        };
        let (otherwise, taken) = (self.register(otherwise), self.source_for(taken, 4));
        self.blend(lanes, mask, taken, otherwise)
    }

    /// One bit for each lane of a mask of type `ty`, in a general register.
    pub(super) fn mask_bits(&mut self, ty: Type, mask: Register) -> Register {
        if !self.features.avx512 {
            return self.integer_op(by_width(ty, [Vmovmskps, Vmovmskpd]), 4, arguments![mask]);
        }
        let lanes = ty.lane_count();
        let bits = self.integer_op(if lanes == 16 { Kmovw } else { Kmovb }, 4, arguments![mask]);
        if lanes < 8 {
            self.modify(And, bits, arguments![(1_i64 << lanes) - 1])
        } else {
            bits
        }
    }

    /// Sets the flags, and returns the condition that they meet if all lanes of `x`, or any, are
    /// not zero.
    pub(super) fn test_lanes(&mut self, x: Value, all: bool) -> IntCC {
        let ty = self.type_of(x);
        let every_lane = (1_i64 << ty.lane_count()) - 1;
        // `inverted` is what `mask` holds if no lane is set.
        let (mask, inverted) = if self.values[x].is_mask {
            (self.mask(x), 0)
        } else if self.features.avx512 {
            let x = self.register(x);
            (
                self.mask_op(by_width(ty, [Vptestmd, Vptestmq]), arguments![x, x]),
                0,
            )
        } else {
            (self.with_splat([Vpcmpeqd, Vpcmpeqq], x, 0), every_lane)
        };
        let bits = self.mask_bits(ty, mask);
        self.push(
            Cmp,
            Role::Pure,
            arguments![
                bits.sized(4),
                if all { every_lane ^ inverted } else { inverted }
            ],
        );
        if all { IntCC::Equal } else { IntCC::NotEqual }
    }
}
