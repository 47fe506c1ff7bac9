//! Turns each allocated block into bytes, leaving jumps and constants' addresses to `layout`.

use iced_x86::{Mnemonic, Register};
use regalloc2::{Allocation, Block, Edit, Function, InstOrEdit, Output, PReg};
use smallvec::SmallVec;

use crate::allocate::Numbered;
use crate::encode::{Assembler, Location, Operand, named};
use crate::frame::Frame;
use crate::layout::{self, Chunk, Reference};
use crate::machine::{Argument, Base, Exit, Instruction, Program, Role, copy_of};
use crate::{Code, Error, Features};

struct Emitter<'a> {
    assembler: Assembler,
    frame: &'a Frame,
    vector_bytes: u32,
    references: Vec<Reference>,
    spills: usize,
    moves: usize,
}

pub fn emit(
    program: &Program,
    numbered: &Numbered,
    allocation: &Output,
    frame: &Frame,
    features: Features,
) -> Result<Code, Error> {
    let mut emitter = Emitter {
        assembler: Assembler::new(features),
        frame,
        vector_bytes: program.vector_bytes,
        references: Vec::new(),
        spills: 0,
        moves: 0,
    };
    frame.enter(&mut emitter.assembler)?;
    let mut chunks = Vec::with_capacity(program.blocks.len());
    for (index, block) in program.blocks.iter().enumerate() {
        let first = numbered.block_insns(Block::new(index)).first().index();
        for step in allocation.block_insts_and_edits(numbered, Block::new(index)) {
            match step {
                InstOrEdit::Edit(&Edit::Move { from, to }) => emitter.copy(from, to)?,
                InstOrEdit::Inst(number) => {
                    if let Some(instruction) = block.instructions.get(number.index() - first) {
                        emitter.instruction(instruction, allocation.inst_allocs(number))?;
                    }
                }
            }
        }
        if let Exit::Return = block.exit {
            frame.leave(&mut emitter.assembler)?;
        }
        chunks.push(Chunk {
            bytes: emitter.assembler.take(),
            references: std::mem::take(&mut emitter.references),
            exit: block.exit,
            cold: block.cold,
        });
    }
    let (bytes, text_size) = layout::link(chunks, &program.constants);
    Ok(Code {
        bytes,
        text_size,
        spills: emitter.spills,
        moves: emitter.moves,
    })
}

impl Emitter<'_> {
    fn copy(&mut self, from: Allocation, to: Allocation) -> Result<(), Error> {
        let Some(register) = from.as_reg().or(to.as_reg()).filter(|_| from != to) else {
            return Ok(());
        };
        let (mnemonic, bytes) = copy_of(register.class(), self.vector_bytes);
        if from.is_reg() && to.is_reg() {
            self.moves += 1;
        } else {
            self.spills += 1;
        }
        let operands = [to, from].map(|place| match place.as_stack() {
            Some(slot) => self.frame.spill_slot(slot),
            None => Operand::Register(named(PReg::from_index(place.index()), bytes)),
        });
        self.assembler.emit(mnemonic, &operands)
    }

    /// `places` is in the order of [`Instruction::operands`].
    fn instruction(
        &mut self,
        instruction: &Instruction,
        places: &[Allocation],
    ) -> Result<(), Error> {
        let mut places = places.iter().filter_map(|place| place.as_reg());
        let mut next = |bytes| {
            places
                .next()
                .map_or(Register::None, |register| named(register, bytes))
        };
        let mut operands = SmallVec::<[Operand; 4]>::new();
        let mut constant = None;
        for argument in &instruction.arguments {
            let operand = match *argument {
                Argument::Read(register)
                | Argument::Write(register)
                | Argument::WriteEarly(register) => Operand::Register(next(register.bytes)),
                Argument::Modify { input, .. } => {
                    next(input.bytes);
                    Operand::Register(next(input.bytes))
                }
                Argument::Same => operands[0],
                Argument::Immediate(value) => Operand::Immediate(value),
                Argument::Memory(memory) => Operand::Memory(Location {
                    base: match memory.address.base {
                        Base::Register(_) => next(8),
                        Base::Stack => Register::RSP,
                        Base::Constant(index) => {
                            constant = Some(index);
                            Register::RIP
                        }
                    },
                    index: memory
                        .address
                        .index
                        .map_or(Register::None, |index| next(index.bytes)),
                    scale: memory.address.scale,
                    displacement: memory.address.displacement,
                    bytes: memory.bytes,
                    broadcast: memory.broadcast,
                }),
                Argument::ReadFixed(..) | Argument::WriteFixed(..) => {
                    next(8);
                    continue;
                }
            };
            operands.push(operand);
        }
        let predicate = instruction
            .predicate
            .map(|predicate| (next(2), predicate.zeroing));
        self.spills += usize::from(instruction.is_transfer());
        match instruction.role {
            Role::Parameters => {}
            Role::Gather => self.gather(instruction.mnemonic, &operands)?,
            _ => self
                .assembler
                .emit_masked(instruction.mnemonic, &operands, predicate)?,
        }
        if let Some(constant) = constant {
            let (field, origin) = self.assembler.last_displacement();
            self.references.push(Reference {
                constant,
                field,
                origin,
            });
        }
        Ok(())
    }

    fn gather(&mut self, mnemonic: Mnemonic, operands: &[Operand]) -> Result<(), Error> {
        let (result, memory, scratch, mask) = (operands[0], operands[1], operands[2], operands[3]);
        self.assembler.emit(Mnemonic::Vxorps, &[result; 3])?;
        match scratch {
            Operand::Register(register) if (Register::K0..=Register::K7).contains(&register) => {
                self.assembler.emit(Mnemonic::Kmovw, &[scratch, mask])?;
                self.assembler
                    .emit_masked(mnemonic, &[result, memory], Some((register, false)))
            }
            _ => {
                self.assembler.emit(Mnemonic::Vmovaps, &[scratch, mask])?;
                self.assembler.emit(mnemonic, &[result, memory, scratch])
            }
        }
    }
}
