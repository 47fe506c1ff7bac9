//! Folds sums into `base + index * scale + displacement`.

use cranelift_codegen::ir::{Opcode, Value, types};

use super::{Place, Selector};
use crate::machine::{Address, Base};

/// Past this many users, computing a sum once beats giving each of them an index register.
const MAX_INDEXED_USERS: u32 = 4;

/// Bounds the search, so that a long chain of sums costs linear time.
const MAX_CONSTANT_TERMS: usize = 16;

impl Selector<'_> {
    pub(super) fn address(&mut self, pointer: Value, mut displacement: i32) -> Address {
        let pointer = self.without_constants(pointer, 1, &mut displacement);
        match self.made_by(pointer, Opcode::Iadd) {
            Some(terms)
                if self.is_temporary(pointer) && self.flow.uses[pointer] <= MAX_INDEXED_USERS =>
            {
                self.sum(terms, displacement)
            }
            _ => self.based(pointer, displacement),
        }
    }

    /// An address with no index.
    pub(super) fn based(&mut self, base: Value, mut displacement: i32) -> Address {
        let base = self.without_constants(base, 1, &mut displacement);
        if let Place::Stack(offset) = self.values[base].place
            && let Some(total) = offset.checked_add(displacement)
        {
            return Address::new(Base::Stack, total);
        }
        Address::new(Base::Register(self.register(base).name), displacement)
    }

    pub(super) fn sum(&mut self, [first, second]: [Value; 2], mut displacement: i32) -> Address {
        let swap = self.small_immediate(first).is_some()
            || self.scaled(first).is_some()
            || matches!(self.values[second].place, Place::Stack(_));
        let (base, index) = if swap {
            (second, first)
        } else {
            (first, second)
        };
        if let Some(total) = self
            .small_immediate(index)
            .and_then(|term| term.checked_add(displacement))
        {
            return self.based(base, total);
        }
        let index = self.without_constants(index, 1, &mut displacement);
        let (index, scale) = self.scaled(index).unwrap_or((index, 1));
        let index = self.without_constants(index, scale.into(), &mut displacement);
        let index = Some(self.register(index));
        Address {
            index,
            scale,
            ..self.based(base, displacement)
        }
    }

    /// Whether looking through `value` may save computing it. A loop's next counter is computed
    /// anyway, and keeping the old one alive beside it would cost a copy.
    fn is_temporary(&self, value: Value) -> bool {
        self.is_local(value) && !self.flow.carried[value]
    }

    /// Moves the constant terms of `value`, times `scale`, into `displacement`.
    fn without_constants(&self, mut value: Value, scale: i32, displacement: &mut i32) -> Value {
        for _ in 0..MAX_CONSTANT_TERMS {
            let Some([first, second]) = self.made_by(value, Opcode::Iadd) else {
                break;
            };
            let split = [(first, second), (second, first)]
                .into_iter()
                .find_map(|(rest, term)| {
                    Some((
                        rest,
                        self.small_immediate(term)?
                            .checked_mul(scale)?
                            .checked_add(*displacement)?,
                    ))
                });
            match split {
                Some(split) if !self.flow.carried[value] => (value, *displacement) = split,
                _ => break,
            }
        }
        value
    }

    /// Splits `value` into an index and a scale of 2, 4 or 8.
    fn scaled(&self, value: Value) -> Option<(Value, u8)> {
        if !self.is_temporary(value) || self.type_of(value) != types::I64 {
            return None;
        }
        if let Some([index, count]) = self.made_by(value, Opcode::Ishl) {
            let count = self
                .immediate(count)
                .filter(|count| (1..=3).contains(count))?;
            return Some((index, 1 << count));
        }
        let [first, second] = self.made_by(value, Opcode::Imul)?;
        [(first, second), (second, first)]
            .into_iter()
            .find_map(|(index, factor)| {
                let factor = self
                    .immediate(factor)
                    .filter(|factor| matches!(factor, 2 | 4 | 8))?;
                Some((index, factor as u8))
            })
    }
}
