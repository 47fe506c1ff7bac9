//! Register allocation, by `regalloc2`.

use regalloc2::checker::Checker;
use regalloc2::{
    Block, Inst, InstRange, MachineEnv, Operand, Output, PReg, PRegSet, RegClass, RegallocOptions,
    VReg,
};
use smallvec::SmallVec;

use crate::convention::{Convention, RSP};
use crate::machine::{Exit, INTEGER, MASK, Program, VECTOR};
use crate::spill::Counts;
use crate::{Error, Features};

/// The unit in which spill slots are numbered.
pub const SLOT_BYTES: usize = 8;

/// A program as `regalloc2` sees it: numbered instructions, with one more for each block's exit.
pub struct Numbered<'p> {
    program: &'p Program,
    operands: Vec<Operand>,
    /// Where each instruction's operands start, and where the last one's end.
    operand_starts: Vec<usize>,
    exits: Vec<Option<Exit>>,
    ranges: Vec<InstRange>,
    successors: Vec<SmallVec<[Block; 2]>>,
    predecessors: Vec<SmallVec<[Block; 2]>>,
}

impl<'p> Numbered<'p> {
    pub fn new(program: &'p Program) -> Self {
        let handles = |blocks: &[usize]| blocks.iter().map(|&index| Block::new(index)).collect();
        let mut numbered = Self {
            program,
            operands: Vec::new(),
            operand_starts: vec![0],
            exits: Vec::new(),
            ranges: Vec::new(),
            successors: program
                .blocks
                .iter()
                .map(|block| handles(block.exit.targets()))
                .collect(),
            predecessors: program
                .predecessors()
                .iter()
                .map(|blocks| handles(blocks))
                .collect(),
        };
        for block in &program.blocks {
            let first = Inst::new(numbered.exits.len());
            for instruction in &block.instructions {
                instruction.operands(|operand| numbered.operands.push(operand));
                numbered.operand_starts.push(numbered.operands.len());
                numbered.exits.push(None);
            }
            numbered.operand_starts.push(numbered.operands.len());
            numbered.exits.push(Some(block.exit));
            numbered
                .ranges
                .push(InstRange::new(first, Inst::new(numbered.exits.len())));
        }
        numbered
    }

    /// With `check`, also proves that every operand receives the right value.
    pub fn allocate(&self, environment: &MachineEnv, check: bool) -> Result<Output, Error> {
        let options = RegallocOptions {
            validate_ssa: check,
            ..RegallocOptions::default()
        };
        let output = regalloc2::run(self, environment, &options)
            .map_err(|error| Error::Internal(format!("register allocation: {error:?}")))?;
        if check {
            let mut checker = Checker::new(self, environment);
            checker.prepare(&output);
            checker
                .run()
                .map_err(|errors| Error::Internal(format!("{errors:?}")))?;
        }
        Ok(output)
    }
}

/// How many registers of each class can be allocated.
pub fn capacity(environment: &MachineEnv) -> Counts {
    let (preferred, saved) = (
        environment.preferred_regs_by_class,
        environment.non_preferred_regs_by_class,
    );
    std::array::from_fn(|class| (preferred[class].len() + saved[class].len()) as usize)
}

pub fn environment(features: Features, convention: &Convention) -> MachineEnv {
    let mut preferred = [PRegSet::empty(); 3];
    let mut saved = [PRegSet::empty(); 3];
    let vectors = if features.avx512 { 32 } else { 16 };
    // `k0` cannot be a write mask.
    for (class, numbers) in [(INTEGER, 0..16), (VECTOR, 0..vectors), (MASK, 1..8)] {
        for register in numbers.map(|number| PReg::new(number, class)) {
            if convention.saves(register) {
                saved[class as usize].add(register);
            } else if register != RSP {
                preferred[class as usize].add(register);
            }
        }
    }
    MachineEnv {
        preferred_regs_by_class: preferred,
        non_preferred_regs_by_class: saved,
        scratch_by_class: [None; 3],
        fixed_stack_slots: Vec::new(),
    }
}

impl regalloc2::Function for Numbered<'_> {
    fn num_insts(&self) -> usize {
        self.exits.len()
    }

    fn num_blocks(&self) -> usize {
        self.ranges.len()
    }

    fn entry_block(&self) -> Block {
        Block::new(0)
    }

    fn block_insns(&self, block: Block) -> InstRange {
        self.ranges[block.index()]
    }

    fn block_succs(&self, block: Block) -> &[Block] {
        &self.successors[block.index()]
    }

    fn block_preds(&self, block: Block) -> &[Block] {
        &self.predecessors[block.index()]
    }

    fn block_params(&self, block: Block) -> &[VReg] {
        &self.program.blocks[block.index()].parameters
    }

    fn is_ret(&self, instruction: Inst) -> bool {
        matches!(self.exits[instruction.index()], Some(Exit::Return))
    }

    fn is_branch(&self, instruction: Inst) -> bool {
        matches!(
            self.exits[instruction.index()],
            Some(Exit::Jump(_) | Exit::Branch(..))
        )
    }

    fn branch_blockparams(&self, block: Block, _: Inst, _: usize) -> &[VReg] {
        &self.program.blocks[block.index()].arguments
    }

    fn inst_operands(&self, instruction: Inst) -> &[Operand] {
        let index = instruction.index();
        &self.operands[self.operand_starts[index]..self.operand_starts[index + 1]]
    }

    fn inst_clobbers(&self, _: Inst) -> PRegSet {
        PRegSet::empty()
    }

    fn is_block_cold(&self, block: Block) -> bool {
        self.program.blocks[block.index()].cold
    }

    fn num_vregs(&self) -> usize {
        self.program.register_count
    }

    fn spillslot_size(&self, class: RegClass) -> usize {
        match class {
            VECTOR => self.program.vector_bytes as usize / SLOT_BYTES,
            _ => 1,
        }
    }
}
