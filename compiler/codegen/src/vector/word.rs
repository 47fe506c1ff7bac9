//! Scalar integers: sizes, indices and addresses.

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::{InstBuilder, Opcode, Value, types};
use tensorlift_graph::DimFunction;
use tensorlift_loops::IntegerOp;

use super::Emitter;

/// An `i64`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Word {
    Known(i64),
    Register(Value),
    /// 0 or 1, still as the `i8` that a comparison gives, so that a branch can fuse with it.
    Flag(Value),
}

impl Emitter<'_> {
    /// `word` in a register.
    pub fn word(&self, word: Word) -> Value {
        match word {
            Word::Known(value) => self.builder().ins().iconst(types::I64, value),
            Word::Register(value) => value,
            Word::Flag(value) => self.builder().ins().uextend(types::I64, value),
        }
    }

    /// A value that is zero exactly if `word` is.
    pub fn condition(&self, word: Word) -> Value {
        match word {
            Word::Flag(value) => value,
            Word::Known(_) | Word::Register(_) => self.word(word),
        }
    }

    /// A Cranelift instruction with two `i64` operands.
    pub fn word_instruction(&self, opcode: Opcode, a: Word, b: Word) -> Word {
        Word::Register(self.instruction(opcode, &[self.word(a), self.word(b)]))
    }

    pub fn compare_words(&self, condition: IntCC, a: Word, b: Word) -> Word {
        let (a, b) = (self.word(a), self.word(b));
        Word::Flag(self.builder().ins().icmp(condition, a, b))
    }

    pub fn select_word(&self, condition: Word, chosen: Word, otherwise: Word) -> Word {
        if let Word::Known(condition) = condition {
            return if condition == 0 { otherwise } else { chosen };
        }
        let (chosen, otherwise) = (self.word(chosen), self.word(otherwise));
        let condition = self.condition(condition);
        Word::Register(self.builder().ins().select(condition, chosen, otherwise))
    }

    pub fn add(&self, a: Word, b: Word) -> Word {
        match (a, b) {
            (Word::Known(a), Word::Known(b)) => Word::Known(a.wrapping_add(b)),
            (Word::Known(0), other) | (other, Word::Known(0)) => other,
            (Word::Known(_), _) => self.word_instruction(Opcode::Iadd, b, a),
            _ => self.word_instruction(Opcode::Iadd, a, b),
        }
    }

    pub fn multiply(&self, a: Word, b: Word) -> Word {
        match (a, b) {
            (Word::Known(a), Word::Known(b)) => Word::Known(a.wrapping_mul(b)),
            (Word::Known(factor), other) | (other, Word::Known(factor)) => match factor {
                0 => Word::Known(0),
                1 => other,
                -1 => self.word_instruction(Opcode::Isub, Word::Known(0), other),
                _ if factor.count_ones() == 1 => {
                    let count = Word::Known(factor.trailing_zeros().into());
                    self.word_instruction(Opcode::Ishl, other, count)
                }
                _ => self.word_instruction(Opcode::Imul, other, Word::Known(factor)),
            },
            _ => self.word_instruction(Opcode::Imul, a, b),
        }
    }

    pub fn less(&self, a: Word, b: Word) -> Word {
        match (a, b) {
            (Word::Known(a), Word::Known(b)) => Word::Known((a < b).into()),
            (Word::Known(_), _) => self.compare_words(IntCC::SignedGreaterThan, b, a),
            _ => self.compare_words(IntCC::SignedLessThan, a, b),
        }
    }

    fn equal(&self, a: Word, b: Word) -> Word {
        match (a, b) {
            (Word::Known(a), Word::Known(b)) => Word::Known((a == b).into()),
            _ => self.compare_words(IntCC::Equal, a, b),
        }
    }

    pub fn clamp(&self, word: Word, min: i64, max: i64) -> Word {
        let raised = self.dim_function(DimFunction::Max, word, Word::Known(min));
        self.dim_function(DimFunction::Min, raised, Word::Known(max))
    }

    pub fn arithmetic(&self, op: IntegerOp, a: Word, b: Word) -> Word {
        match op {
            IntegerOp::Add => self.add(a, b),
            IntegerOp::Mul => self.multiply(a, b),
            IntegerOp::UnsignedDiv => self.divide(a, b),
            IntegerOp::Dim(function) => self.dim_function(function, a, b),
            IntegerOp::Less => self.less(a, b),
            IntegerOp::Equal => self.equal(a, b),
        }
    }

    fn dim_function(&self, function: DimFunction, a: Word, b: Word) -> Word {
        if let (Word::Known(a), Word::Known(b)) = (a, b) {
            return Word::Known(function.evaluate(a, b));
        }
        match function {
            DimFunction::Min => self.word_instruction(Opcode::Smin, a, b),
            DimFunction::Max => self.word_instruction(Opcode::Smax, a, b),
            DimFunction::Broadcast => self.select_word(self.equal(a, Word::Known(1)), b, a),
            DimFunction::FloorDiv => {
                // For a negative `a`, the floor of `a / b` is `!(!a / b)`.
                let sign = self.word_instruction(Opcode::Sshr, a, Word::Known(63));
                let flip = |word| self.word_instruction(Opcode::Bxor, word, sign);
                let quotient = flip(self.divide(flip(a), b));
                self.select_word(self.less(b, Word::Known(1)), Word::Known(0), quotient)
            }
        }
    }

    /// The quotient of a dividend that is not negative. A divisor below 1 counts as 1.
    fn divide(&self, dividend: Word, divisor: Word) -> Word {
        let shift =
            |word, count: u32| self.word_instruction(Opcode::Ushr, word, Word::Known(count.into()));
        match (dividend, divisor) {
            (_, Word::Known(..=1)) => dividend,
            (Word::Known(a), Word::Known(b)) => Word::Known(a / b),
            (_, Word::Known(b)) if b.count_ones() == 1 => shift(dividend, b.ilog2()),
            (_, Word::Known(b)) => {
                // The dividend has 63 bits, so a reciprocal of 64 bits, rounded up, is exact enough.
                let reciprocal = (1_u128 << (64 + b.ilog2())).div_ceil(b as u128);
                let reciprocal = Word::Known(reciprocal as i64);
                let high = self.word_instruction(Opcode::Umulhi, dividend, reciprocal);
                shift(high, b.ilog2())
            }
            _ => {
                let divisor = self.dim_function(DimFunction::Max, divisor, Word::Known(1));
                self.word_instruction(Opcode::Udiv, dividend, divisor)
            }
        }
    }
}
