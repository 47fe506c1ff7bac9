//! Integers in general registers. Bits above a value's type are unspecified.

use cranelift_codegen::ir::condcodes::{CondCode, IntCC};
use cranelift_codegen::ir::{Opcode, Type, Value, types};
use iced_x86::Mnemonic::{self, *};

use super::table::{self, Shift};
use super::{Lowered, Place, Refusal, Result, Selector, require};
use crate::convention::{RAX, RDX};
use crate::machine::{Argument, INTEGER, Register, Role};

/// The low `bits` of `value`, sign-extended.
pub(super) fn sign_extended(value: i64, bits: u32) -> i64 {
    value << (64 - bits) >> (64 - bits)
}

/// The instruction that extends `bytes` to a whole register, and how many bytes it names as written.
pub(super) fn extension(bytes: u32, signed: bool) -> (Mnemonic, u32) {
    match (bytes, signed) {
        (8, _) => (Mov, 8),
        (4, true) => (Movsxd, 8),
        (4, false) => (Mov, 4),
        (_, true) => (Movsx, 8),
        (_, false) => (Movzx, 4),
    }
}

impl Selector<'_> {
    /// Lowers an opcode whose inputs and result are integers.
    pub(super) fn scalar(&mut self, opcode: Opcode, ty: Type, inputs: &[Value]) -> Result<Lowered> {
        let result = match (opcode, inputs) {
            (Opcode::Ireduce, &[x]) => match self.immediate(x) {
                Some(bits) => return Ok(Place::Immediate(sign_extended(bits, ty.bits())).into()),
                None => self.register(x),
            },
            (Opcode::Uextend, &[x]) => self.extended(x, false),
            (Opcode::Sextend, &[x]) => self.extended(x, true),
            (Opcode::Bmask, &[x]) => self.truth_mask(x),
            (Opcode::Iadd, &[a, b]) => {
                let address = self.sum([a, b], 0);
                self.integer_op(Lea, 8, arguments![address.access(0)])
            }
            (Opcode::Isub, &[a, b]) => self.in_place(Sub, a, b),
            (Opcode::Band, &[a, b]) => self.commuted_in_place(table::AND.general, a, b),
            (Opcode::Bor, &[a, b]) => self.commuted_in_place(table::OR.general, a, b),
            (Opcode::Bxor, &[a, b]) => self.commuted_in_place(table::XOR.general, a, b),
            (Opcode::Ineg | Opcode::Bnot, &[x]) => {
                let x = self.register(x);
                self.modify(if opcode == Opcode::Ineg { Neg } else { Not }, x, &[])
            }
            (Opcode::Iabs, &[x]) => {
                let x = self.extended(x, true);
                let negated = self.modify(Neg, x, &[]);
                self.choose(IntCC::SignedLessThan, x, negated)
            }
            (Opcode::Imul, &[a, b]) => self.multiply(a, b),
            (Opcode::Ishl, &[x, count]) => {
                let x = self.register(x);
                self.shift_scalar(&table::LEFT, ty, x, count)
            }
            (Opcode::Ushr | Opcode::Sshr, &[x, count]) => {
                let signed = opcode == Opcode::Sshr;
                let x = self.extended(x, signed);
                self.shift_scalar(
                    if signed {
                        &table::RIGHT_SIGNED
                    } else {
                        &table::RIGHT_UNSIGNED
                    },
                    ty,
                    x,
                    count,
                )
            }
            (Opcode::Umulhi | Opcode::Smulhi, &[a, b]) => {
                require(ty == types::I64)?;
                let (a, b) = (self.register(a), self.register(b));
                let mnemonic = if opcode == Opcode::Umulhi { Mul } else { Imul };
                self.double_width(mnemonic, arguments![b, Argument::ReadFixed(a.name, RAX)])[1]
            }
            (Opcode::Sdiv | Opcode::Udiv | Opcode::Srem | Opcode::Urem, &[a, b]) => {
                require(ty == types::I64)?;
                self.divide(opcode, a, b)
            }
            (_, &[a, b]) => {
                let condition = table::extremum(opcode).ok_or(Refusal::Operation)?;
                let (a, b) = (self.register(a), self.register(b));
                self.push(
                    Cmp,
                    Role::Pure,
                    arguments![a.sized(ty.bytes()), b.sized(ty.bytes())],
                );
                self.choose(condition.complement(), b, a)
            }
            _ => return Err(Refusal::Operation),
        };
        Ok(result.into())
    }

    fn in_place(&mut self, mnemonic: Mnemonic, first: Value, second: Value) -> Register {
        let (first, second) = (self.register(first), self.integer_source(second, 8));
        self.modify(mnemonic, first, &[second])
    }

    fn constant_last(&self, first: Value, second: Value) -> (Value, Value) {
        if self.immediate(first).is_some() {
            (second, first)
        } else {
            (first, second)
        }
    }

    fn commuted_in_place(&mut self, mnemonic: Mnemonic, first: Value, second: Value) -> Register {
        let (first, second) = self.constant_last(first, second);
        self.in_place(mnemonic, first, second)
    }

    fn multiply(&mut self, first: Value, second: Value) -> Register {
        let (first, second) = self.constant_last(first, second);
        let first = self.register(first);
        match self.integer_source(second, 8) {
            Argument::Immediate(1) => first,
            Argument::Immediate(factor) if factor.count_ones() == 1 => {
                self.modify(Shl, first, arguments![i64::from(factor.ilog2())])
            }
            factor @ Argument::Immediate(_) => self.integer_op(Imul, 8, arguments![first, factor]),
            factor => self.modify(Imul, first, &[factor]),
        }
    }

    /// `value` with its high bits filled in.
    pub(super) fn extended(&mut self, value: Value, signed: bool) -> Register {
        let bytes = self.type_of(value).bytes();
        let register = self.register(value);
        if bytes == 8 {
            return register;
        }
        let (mnemonic, written) = extension(bytes, signed);
        self.integer_op(mnemonic, written, arguments![register.sized(bytes)])
    }

    fn shift_scalar(&mut self, shift: &Shift, ty: Type, x: Register, count: Value) -> Register {
        let limit = i64::from(ty.bits() - 1);
        if let Some(count) = self.immediate(count) {
            return self.modify(shift.by_immediate, x, arguments![count & limit]);
        }
        let mut count = self.register(count);
        if ty != types::I64 {
            count = self.modify(And, count, arguments![limit]);
        }
        self.integer_op(shift.by_register, 8, arguments![x, count])
    }

    /// Emits an instruction that writes `rax` and `rdx`, and returns them.
    fn double_width(&mut self, mnemonic: Mnemonic, inputs: &[Argument]) -> [Register; 2] {
        let [low, high] = [self.fresh(INTEGER, 8), self.fresh(INTEGER, 8)];
        let outputs = [
            Argument::WriteFixed(low.name, RAX),
            Argument::WriteFixed(high.name, RDX),
        ];
        self.push(mnemonic, Role::Pure, &[inputs, &outputs].concat());
        [low, high]
    }

    /// The hardware traps on a divisor of 0 and may on a signed one of -1. Those divide by 1
    /// instead, which gives the right remainder; their quotient is `dividend * divisor`.
    fn divide(&mut self, opcode: Opcode, dividend: Value, divisor: Value) -> Register {
        let signed = matches!(opcode, Opcode::Sdiv | Opcode::Srem);
        let is_safe = self.immediate(divisor).is_some_and(|bits| bits > 0);
        let (dividend, mut divisor) = (self.register(dividend), self.register(divisor));
        let mut factor = None;
        if !is_safe {
            let one = self.load_immediate(1);
            let shifted = self.modify(Add, divisor, arguments![i64::from(signed)]);
            self.push(Cmp, Role::Pure, arguments![shifted, i64::from(signed)]);
            factor = Some(self.choose(IntCC::UnsignedLessThanOrEqual, divisor, one));
            divisor = self.choose(IntCC::UnsignedLessThanOrEqual, one, divisor);
        }
        let high = if signed {
            self.modify(Sar, dividend, arguments![63])
        } else {
            self.load_immediate(0)
        };
        let inputs = arguments![
            divisor,
            Argument::ReadFixed(dividend.name, RAX),
            Argument::ReadFixed(high.name, RDX)
        ];
        let [quotient, remainder] = self.double_width(if signed { Idiv } else { Div }, inputs);
        match (opcode, factor) {
            (Opcode::Srem | Opcode::Urem, _) => remainder,
            (_, Some(factor)) => self.modify(Imul, quotient, arguments![factor]),
            (_, None) => quotient,
        }
    }

    /// Selects by the flags that the last instruction left.
    pub(super) fn choose(
        &mut self,
        condition: IntCC,
        taken: Register,
        otherwise: Register,
    ) -> Register {
        let result = self.modify(
            table::comparison(condition).select,
            otherwise,
            arguments![taken],
        );
        self.set_role(Role::ReadsFlags);
        result
    }

    /// One if the flags that the last instruction left meet `condition`, else zero.
    pub(super) fn truth(&mut self, condition: IntCC) -> Register {
        let result = self.integer_op(table::comparison(condition).set, 1, &[]);
        self.set_role(Role::ReadsFlags);
        result
    }

    /// All ones if `value` is not zero, else zero.
    pub(super) fn truth_mask(&mut self, value: Value) -> Register {
        let (ones, zero) = (self.load_immediate(-1), self.load_immediate(0));
        let condition = self.condition(value);
        self.choose(condition, ones, zero)
    }

    /// Sets the flags, and returns the condition that they meet if `value` is not zero.
    pub(super) fn condition(&mut self, mut value: Value) -> IntCC {
        while let Some([narrow]) = self.made_by(value, Opcode::Uextend) {
            value = narrow;
        }
        if let Some(producer) = self.producer(value).filter(|_| self.is_local(value))
            && let Some(condition) = self.test(producer)
        {
            return condition;
        }
        let register = self.register(value).sized(self.type_of(value).bytes());
        self.push(Test, Role::Pure, arguments![register, register]);
        IntCC::NotEqual
    }

    pub(super) fn compare_scalars(
        &mut self,
        condition: IntCC,
        first: Value,
        second: Value,
    ) -> IntCC {
        let (left, right) = self.constant_last(first, second);
        let bytes = self.type_of(first).bytes();
        let register = self.register(left).sized(bytes);
        match self.integer_source(right, bytes) {
            Argument::Immediate(0) => self.push(Test, Role::Pure, arguments![register, register]),
            source => self.push(Cmp, Role::Pure, arguments![register, source]),
        }
        if left == first {
            condition
        } else {
            condition.swap_args()
        }
    }
}
