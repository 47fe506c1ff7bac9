//! x86-64 instructions over virtual registers, in SSA form.
//!
//! An instruction names a mnemonic and the sizes of its operands, not an encoding, because the
//! choice between VEX and EVEX depends on the registers that it is given later.

use cranelift_codegen::ir::condcodes::IntCC;
use iced_x86::Mnemonic;
use regalloc2::{Operand, OperandKind, PReg, RegClass, VReg};
use smallvec::SmallVec;

/// General-purpose registers.
pub const INTEGER: RegClass = RegClass::Int;
/// `xmm`, `ymm` and `zmm` registers.
pub const VECTOR: RegClass = RegClass::Float;
/// AVX-512 mask registers. Bits above a mask's lane count are unspecified.
pub const MASK: RegClass = RegClass::Vector;

/// The instruction that copies a whole register of `class`, and how many bytes that is.
pub fn copy_of(class: RegClass, vector_bytes: u32) -> (Mnemonic, u32) {
    match class {
        INTEGER => (Mnemonic::Mov, 8),
        VECTOR => (Mnemonic::Vmovaps, vector_bytes),
        MASK => (Mnemonic::Kmovw, 2),
    }
}

/// The low `bytes` of a virtual register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Register {
    pub name: VReg,
    pub bytes: u32,
}

impl Register {
    pub fn sized(self, bytes: u32) -> Self {
        Self { bytes, ..self }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Base {
    Register(VReg),
    Stack,
    /// An index into [`Program::constants`].
    Constant(usize),
}

#[derive(Clone, Copy, Debug)]
pub struct Address {
    pub base: Base,
    pub index: Option<Register>,
    pub scale: u8,
    pub displacement: i32,
}

impl Address {
    pub fn new(base: Base, displacement: i32) -> Self {
        Self {
            base,
            index: None,
            scale: 1,
            displacement,
        }
    }

    /// An access of `bytes` here. Zero leaves the size to the instruction.
    pub fn access(self, bytes: u32) -> Memory {
        Memory {
            address: self,
            bytes,
            broadcast: false,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Memory {
    pub address: Address,
    pub bytes: u32,
    /// Whether the `bytes` read are repeated in every lane.
    pub broadcast: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Argument {
    Read(Register),
    Write(Register),
    /// Written before the inputs are read, so it shares a register with none of them.
    WriteEarly(Register),
    /// Reads `input` and leaves `output` in the same register.
    Modify {
        input: Register,
        output: VReg,
    },
    /// Repeats the first argument, in idioms whose result does not depend on it.
    Same,
    Memory(Memory),
    Immediate(i64),
    /// An input that the encoding implies.
    ReadFixed(VReg, PReg),
    /// An output that the encoding implies.
    WriteFixed(VReg, PReg),
}

impl From<Register> for Argument {
    fn from(register: Register) -> Self {
        Self::Read(register)
    }
}

impl From<Memory> for Argument {
    fn from(memory: Memory) -> Self {
        Self::Memory(memory)
    }
}

impl From<i64> for Argument {
    fn from(immediate: i64) -> Self {
        Self::Immediate(immediate)
    }
}

/// What an instruction does beyond turning its inputs into its outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Pure,
    /// Stays even if nothing reads its outputs.
    Effect,
    /// Reads the flags, and so needs the instruction before it, spills and reloads aside.
    ReadsFlags,
    /// Stores a register in its spill slot.
    Spill,
    /// Loads a register from its spill slot.
    Reload,
    /// Defines the function's parameters and takes no bytes.
    Parameters,
    /// `result, factor, factor, addend`, until its destination is chosen. The mnemonics are the
    /// 132, 213 and 231 forms.
    Fused(&'static [Mnemonic; 3]),
    /// `result, memory, scratch, mask`: zeroes `result`, and gathers under a copy of `mask` in
    /// `scratch`, which the instruction destroys.
    Gather,
}

/// The write mask of an AVX-512 instruction.
#[derive(Clone, Copy, Debug)]
pub struct Predicate {
    pub mask: VReg,
    pub zeroing: bool,
}

#[derive(Clone, Debug)]
pub struct Instruction {
    pub mnemonic: Mnemonic,
    pub arguments: SmallVec<[Argument; 4]>,
    pub predicate: Option<Predicate>,
    pub role: Role,
}

impl Instruction {
    pub fn is_transfer(&self) -> bool {
        matches!(self.role, Role::Spill | Role::Reload)
    }

    /// Visits the registers in the order of the arguments, then the write mask.
    pub fn operands(&self, mut visit: impl FnMut(Operand)) {
        for argument in &self.arguments {
            match *argument {
                Argument::Read(register) => visit(Operand::reg_use(register.name)),
                Argument::Write(register) => visit(Operand::reg_def(register.name)),
                Argument::WriteEarly(register) => visit(Operand::reg_def_at_start(register.name)),
                // Only a first argument is modified, so its input is operand 0.
                Argument::Modify { input, output } => {
                    visit(Operand::reg_use(input.name));
                    visit(Operand::reg_reuse_def(output, 0));
                }
                Argument::Memory(Memory { address, .. }) => {
                    if let Base::Register(base) = address.base {
                        visit(Operand::reg_use(base));
                    }
                    if let Some(index) = address.index {
                        visit(Operand::reg_use(index.name));
                    }
                }
                Argument::ReadFixed(name, place) => visit(Operand::reg_fixed_use(name, place)),
                Argument::WriteFixed(name, place) => visit(Operand::reg_fixed_def(name, place)),
                Argument::Same | Argument::Immediate(_) => {}
            }
        }
        if let Some(predicate) = self.predicate {
            visit(Operand::reg_use(predicate.mask));
        }
    }

    pub fn rename_inputs(&mut self, rename: impl Fn(VReg) -> VReg) {
        let update = |name: &mut VReg| *name = rename(*name);
        for argument in &mut self.arguments {
            match argument {
                Argument::Read(input) | Argument::Modify { input, .. } => update(&mut input.name),
                Argument::ReadFixed(name, _) => update(name),
                Argument::Memory(Memory { address, .. }) => {
                    if let Base::Register(base) = &mut address.base {
                        update(base);
                    }
                    if let Some(index) = &mut address.index {
                        update(&mut index.name);
                    }
                }
                Argument::Write(_)
                | Argument::WriteEarly(_)
                | Argument::WriteFixed(..)
                | Argument::Same
                | Argument::Immediate(_) => {}
            }
        }
        if let Some(predicate) = &mut self.predicate {
            update(&mut predicate.mask);
        }
    }
}

/// How a block ends. Targets are indices into [`Program::blocks`].
#[derive(Clone, Copy, Debug)]
pub enum Exit {
    Jump(usize),
    /// Goes to the first target if the flags of the last instruction meet the condition.
    Branch(IntCC, [usize; 2]),
    Return,
}

impl Exit {
    pub fn targets(&self) -> &[usize] {
        match self {
            Self::Jump(target) => std::slice::from_ref(target),
            Self::Branch(_, targets) => targets,
            Self::Return => &[],
        }
    }
}

#[derive(Debug)]
pub struct Block {
    pub parameters: Vec<VReg>,
    pub instructions: Vec<Instruction>,
    pub exit: Exit,
    /// The values of the target's parameters, if `exit` is a jump.
    pub arguments: Vec<VReg>,
    /// Whether it rarely runs. It keeps its place until its bytes are laid out.
    pub cold: bool,
}

impl Block {
    /// Visits every use and definition, with the number of instructions that have run by then.
    pub fn visit_registers(&self, mut visit: impl FnMut(usize, VReg, OperandKind)) {
        for &parameter in &self.parameters {
            visit(0, parameter, OperandKind::Def);
        }
        for (index, instruction) in self.instructions.iter().enumerate() {
            instruction.operands(|operand| {
                let position = index + usize::from(operand.kind() == OperandKind::Def);
                visit(position, operand.vreg(), operand.kind());
            });
        }
        for &argument in &self.arguments {
            visit(self.instructions.len(), argument, OperandKind::Use);
        }
    }

    /// The instruction whose flags the one at `index`, or the exit, reads.
    pub fn flags_source(&self, index: usize) -> Option<usize> {
        self.instructions[..index]
            .iter()
            .rposition(|instruction| !instruction.is_transfer())
    }
}

/// A function whose blocks follow their dominators. A branch's targets have no other predecessor.
#[derive(Debug, Default)]
pub struct Program {
    pub blocks: Vec<Block>,
    /// Each has a size that is a power of two.
    pub constants: Vec<SmallVec<[u8; 64]>>,
    pub register_count: usize,
    /// The widest vector in use, which is the width of vector moves and spills.
    pub vector_bytes: u32,
    /// The room that stack slots and planned spills take at the bottom of the frame.
    pub slot_bytes: u32,
}

impl Program {
    pub fn predecessors(&self) -> Vec<SmallVec<[usize; 2]>> {
        let mut predecessors = vec![SmallVec::new(); self.blocks.len()];
        for (index, block) in self.blocks.iter().enumerate() {
            for &target in block.exit.targets() {
                predecessors[target].push(index);
            }
        }
        predecessors
    }
}
