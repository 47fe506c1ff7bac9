//! The stack frame, and the code that enters and leaves it.
//!
//! From the stack pointer up, a frame holds stack slots, spill slots, saved vector registers and
//! the stack pointer from before it was aligned. That spares a frame pointer.

use iced_x86::{Mnemonic, Register};
use regalloc2::{Allocation, Edit, Output, PReg, PRegSet, SpillSlot};

use crate::allocate::SLOT_BYTES;
use crate::convention::Convention;
use crate::encode::{Assembler, Location, Operand, named};
use crate::machine::{INTEGER, Program};
use crate::{ALIGNMENT, Error};

/// No thread's stack can be expected to hold more.
pub const MAX_BYTES: usize = 1 << 20;

/// A guard page is at least this large.
const PAGE_BYTES: usize = 4096;

const STACK_POINTER: Operand = Operand::Register(Register::RSP);
/// Holds no parameter, and need not be saved.
const SCRATCH: Operand = Operand::Register(Register::RAX);

pub struct Frame {
    saved_integers: Vec<PReg>,
    saved_vectors: Vec<PReg>,
    spills_at: usize,
    vectors_at: usize,
    /// The size without the saved stack pointer. If zero, there is no frame.
    bytes: usize,
}

pub fn too_large() -> Error {
    Error::Unsupported(format!("a stack frame of more than {MAX_BYTES} bytes"))
}

fn stack(offset: usize) -> Operand {
    Operand::Memory(Location {
        base: Register::RSP,
        index: Register::None,
        scale: 1,
        displacement: offset as i32,
        bytes: 0,
        broadcast: false,
    })
}

impl Frame {
    pub fn new(
        program: &Program,
        allocation: &Output,
        convention: &Convention,
    ) -> Result<Self, Error> {
        let moved = allocation
            .edits
            .iter()
            .map(|(_, Edit::Move { to, .. })| *to);
        let used: PRegSet = (allocation.allocs.iter().copied().chain(moved))
            .filter_map(Allocation::as_reg)
            .collect();
        let (saved_integers, saved_vectors): (Vec<_>, Vec<_>) = (used.into_iter())
            .filter(|&register| convention.saves(register))
            .partition(|register| register.class() == INTEGER);
        let spills_at = (program.slot_bytes as usize).next_multiple_of(ALIGNMENT);
        let vectors_at = spills_at + allocation.num_spillslots * SLOT_BYTES;
        let bytes = vectors_at + saved_vectors.len() * 16;
        if bytes > MAX_BYTES {
            return Err(too_large());
        }
        Ok(Self {
            saved_integers,
            saved_vectors,
            spills_at,
            vectors_at,
            bytes,
        })
    }

    pub fn spill_slot(&self, slot: SpillSlot) -> Operand {
        stack(self.spills_at + slot.index() * SLOT_BYTES)
    }

    pub fn enter(&self, assembler: &mut Assembler) -> Result<(), Error> {
        for &register in &self.saved_integers {
            assembler.emit(Mnemonic::Push, &[Operand::Register(named(register, 8))])?;
        }
        if self.bytes == 0 {
            return Ok(());
        }
        assembler.emit(Mnemonic::Mov, &[SCRATCH, STACK_POINTER])?;
        assembler.emit(
            Mnemonic::And,
            &[STACK_POINTER, Operand::Immediate(-(ALIGNMENT as i64))],
        )?;
        // Touching the stack in steps under a page cannot skip a guard page.
        let mut remaining = (self.bytes + 8).next_multiple_of(ALIGNMENT);
        let needs_probes = remaining > PAGE_BYTES - ALIGNMENT;
        while remaining > 0 {
            let step = remaining.min(PAGE_BYTES - ALIGNMENT);
            remaining -= step;
            assembler.emit(
                Mnemonic::Sub,
                &[STACK_POINTER, Operand::Immediate(step as i64)],
            )?;
            if needs_probes {
                assembler.emit(Mnemonic::Mov, &[stack(0), SCRATCH])?;
            }
        }
        assembler.emit(Mnemonic::Mov, &[stack(self.bytes), SCRATCH])?;
        for (register, slot) in self.vector_slots() {
            assembler.emit(Mnemonic::Vmovups, &[slot, register])?;
        }
        Ok(())
    }

    pub fn leave(&self, assembler: &mut Assembler) -> Result<(), Error> {
        // Dirty upper halves would slow the caller's SSE code.
        assembler.emit(Mnemonic::Vzeroupper, &[])?;
        for (register, slot) in self.vector_slots() {
            assembler.emit(Mnemonic::Vmovups, &[register, slot])?;
        }
        if self.bytes > 0 {
            assembler.emit(Mnemonic::Mov, &[STACK_POINTER, stack(self.bytes)])?;
        }
        for &register in self.saved_integers.iter().rev() {
            assembler.emit(Mnemonic::Pop, &[Operand::Register(named(register, 8))])?;
        }
        assembler.emit(Mnemonic::Ret, &[])
    }

    fn vector_slots(&self) -> impl Iterator<Item = (Operand, Operand)> {
        self.saved_vectors
            .iter()
            .enumerate()
            .map(|(index, &register)| {
                (
                    Operand::Register(named(register, 16)),
                    stack(self.vectors_at + index * 16),
                )
            })
    }
}
