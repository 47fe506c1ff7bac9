//! Appends machine instructions to the current block.

use iced_x86::Mnemonic;
use regalloc2::{RegClass, VReg};

use super::Selector;
use crate::machine::{Argument, INTEGER, Instruction, MASK, Predicate, Register, Role, VECTOR};

impl Selector<'_> {
    pub(super) fn fresh(&mut self, class: RegClass, bytes: u32) -> Register {
        let name = VReg::new(self.program.register_count, class);
        self.program.register_count += 1;
        self.widened(Register { name, bytes }, bytes)
    }

    /// The `bytes` of a register that was just written; a vector instruction zeroes what it does
    /// not name.
    pub(super) fn widened(&mut self, register: Register, bytes: u32) -> Register {
        self.program.vector_bytes = self.program.vector_bytes.max(bytes);
        register.sized(bytes)
    }

    pub(super) fn push(&mut self, mnemonic: Mnemonic, role: Role, arguments: &[Argument]) {
        self.instructions.push(Instruction {
            mnemonic,
            arguments: arguments.into(),
            predicate: None,
            role,
        });
    }

    fn push_pure(&mut self, mnemonic: Mnemonic, first: Argument, rest: &[Argument]) {
        let arguments = std::iter::once(first).chain(rest.iter().copied()).collect();
        self.instructions.push(Instruction {
            mnemonic,
            arguments,
            predicate: None,
            role: Role::Pure,
        });
    }

    fn define(
        &mut self,
        class: RegClass,
        mnemonic: Mnemonic,
        bytes: u32,
        inputs: &[Argument],
    ) -> Register {
        let result = self.fresh(class, bytes);
        self.push_pure(mnemonic, Argument::Write(result), inputs);
        result
    }

    /// Emits an instruction that writes `bytes` of a new vector register.
    pub(super) fn vector_op(
        &mut self,
        mnemonic: Mnemonic,
        bytes: u32,
        inputs: &[Argument],
    ) -> Register {
        self.define(VECTOR, mnemonic, bytes, inputs)
    }

    /// Emits an instruction that writes `bytes` of a new general register, and returns all of it.
    pub(super) fn integer_op(
        &mut self,
        mnemonic: Mnemonic,
        bytes: u32,
        inputs: &[Argument],
    ) -> Register {
        self.define(INTEGER, mnemonic, bytes, inputs).sized(8)
    }

    pub(super) fn mask_op(&mut self, mnemonic: Mnemonic, inputs: &[Argument]) -> Register {
        self.define(MASK, mnemonic, 2, inputs)
    }

    /// Emits a vector instruction whose result is as wide as its first input.
    pub(super) fn binary(
        &mut self,
        mnemonic: Mnemonic,
        first: Register,
        second: impl Into<Argument>,
    ) -> Register {
        self.vector_op(mnemonic, first.bytes, &[first.into(), second.into()])
    }

    /// Emits an instruction that overwrites its first input.
    pub(super) fn modify(
        &mut self,
        mnemonic: Mnemonic,
        input: Register,
        rest: &[Argument],
    ) -> Register {
        let output = self.fresh(input.name.class(), input.bytes);
        self.push_pure(
            mnemonic,
            Argument::Modify {
                input,
                output: output.name,
            },
            rest,
        );
        output
    }

    /// Emits an instruction that writes the memory named by its first argument.
    pub(super) fn write_memory(&mut self, mnemonic: Mnemonic, arguments: &[Argument]) {
        self.push(mnemonic, Role::Effect, arguments);
        self.epoch += 1;
    }

    pub(super) fn set_role(&mut self, role: Role) {
        if let Some(last) = self.instructions.last_mut() {
            last.role = role;
        }
    }

    /// Limits the last instruction to the lanes of `mask`.
    pub(super) fn set_predicate(&mut self, mask: Register, zeroing: bool) {
        if let Some(last) = self.instructions.last_mut() {
            last.predicate = Some(Predicate {
                mask: mask.name,
                zeroing,
            });
        }
    }
}
