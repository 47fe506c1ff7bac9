//! Instruction selection, in one forward pass for both feature levels.
//!
//! Every instruction is lowered where it stands. A consumer may then look through an operand and
//! take its address, memory operand or comparison instead, which leaves the producer dead.

/// An array of [`Argument`]s, from registers, memory operands and immediates.
macro_rules! arguments {
    ($($argument:expr),*) => { &[$(crate::machine::Argument::from($argument)),*] };
}

mod address;
mod arithmetic;
mod build;
mod convert;
mod dispatch;
mod lanes;
mod mask;
mod memory;
mod operand;
mod permute;
mod scalar;
mod table;

use cranelift_codegen::entity::SecondaryMap;
use cranelift_codegen::ir::{
    self, Function, Inst, InstructionData, Opcode, StackSlot, Type, Value, types,
};
use iced_x86::Mnemonic;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::convention::Convention;
use crate::flow::{Edge, Flow, Node};
use crate::machine::{
    Argument, Block, Exit, INTEGER, Instruction, Memory, Program, Register, Role, VECTOR,
};
use crate::{ALIGNMENT, Error, Features, frame};
use regalloc2::VReg;

type Result<T> = std::result::Result<T, Refusal>;

/// Why one instruction cannot be lowered.
#[derive(Clone, Copy, Debug, thiserror::Error)]
enum Refusal {
    #[error("it is not supported")]
    Operation,
    #[error("its types are not supported")]
    Types,
    #[error("it needs {0}")]
    Needs(&'static str),
}

/// Where a value is. All but registers are rebuilt at each use.
#[derive(Clone, Copy, Debug, Default)]
enum Place {
    /// The result of an instruction that has none.
    #[default]
    Nowhere,
    Register(VReg),
    /// The bits of a scalar, sign-extended.
    Immediate(i64),
    /// A vector in [`Program::constants`].
    Constant(usize),
    /// An address, as an offset from the stack pointer.
    Stack(i32),
}

/// What is known about a value once it has been lowered.
#[derive(Clone, Copy, Debug, Default)]
struct Lowered {
    place: Place,
    /// Whether each lane is known to be all ones or all zeros.
    is_mask: bool,
    /// Where the value can be read again, as long as [`Selector::epoch`] is the one given.
    origin: Option<(Memory, u32)>,
}

impl From<Place> for Lowered {
    fn from(place: Place) -> Self {
        Self {
            place,
            ..Self::default()
        }
    }
}

impl From<Register> for Lowered {
    fn from(register: Register) -> Self {
        Place::Register(register.name).into()
    }
}

struct Selector<'f> {
    function: &'f Function,
    features: Features,
    flow: Flow<'f>,
    values: SecondaryMap<Value, Lowered>,
    slots: SecondaryMap<StackSlot, i32>,
    constants: FxHashMap<SmallVec<[u8; 64]>, usize>,
    program: Program,
    /// The block being lowered, and its output so far.
    block: ir::Block,
    instructions: Vec<Instruction>,
    /// Advances at every store and block, so equal epochs see the same memory.
    epoch: u32,
}

pub fn select(
    function: &Function,
    features: Features,
    convention: &Convention,
) -> std::result::Result<Program, Error> {
    let entry = (function.layout.entry_block())
        .ok_or_else(|| Error::Unsupported("a function with no blocks".into()))?;
    let mut selector = Selector {
        function,
        features,
        flow: Flow::new(function, entry),
        values: SecondaryMap::with_capacity(function.dfg.num_values()),
        slots: SecondaryMap::new(),
        constants: FxHashMap::default(),
        program: Program {
            vector_bytes: 16,
            ..Program::default()
        },
        block: entry,
        instructions: Vec::new(),
        epoch: 0,
    };
    selector.place_slots()?;
    let parameters = selector.define_parameters(entry)?;
    let fixed: Vec<_> = (parameters.into_iter().enumerate())
        .map(|(index, name)| Argument::WriteFixed(name, convention.parameter(index)))
        .collect();
    selector.push(Mnemonic::INVALID, Role::Parameters, &fixed);

    let nodes = std::mem::take(&mut selector.flow.nodes);
    let positions = nodes.iter().copied().zip(0..).collect();
    for node in nodes {
        let mut parameters = Vec::new();
        let (exit, arguments) = match node {
            Node::Edge(edge) => selector.jump(edge, &positions),
            Node::Block(block) => {
                if block != entry {
                    parameters = selector.define_parameters(block)?;
                }
                selector.body(block, &positions)?
            }
        };
        let instructions = std::mem::take(&mut selector.instructions);
        selector.program.blocks.push(Block {
            parameters,
            instructions,
            exit,
            arguments,
            cold: selector.flow.is_cold(node),
        });
    }
    Ok(selector.program)
}

impl Selector<'_> {
    fn place_slots(&mut self) -> std::result::Result<(), Error> {
        for (slot, data) in &self.function.sized_stack_slots {
            if u32::from(data.align_shift) > ALIGNMENT.ilog2() {
                return Err(Error::Unsupported(format!(
                    "a stack slot aligned to more than {ALIGNMENT} bytes"
                )));
            }
            let start = self
                .program
                .slot_bytes
                .next_multiple_of(1 << data.align_shift);
            self.slots[slot] = start as i32;
            self.program.slot_bytes = start.saturating_add(data.size);
            if self.program.slot_bytes as usize > frame::MAX_BYTES {
                return Err(frame::too_large());
            }
        }
        Ok(())
    }

    fn define_parameters(&mut self, block: ir::Block) -> std::result::Result<Vec<VReg>, Error> {
        let parameters: Vec<_> = self.flow.parameters(block).collect();
        let define = |parameter| {
            let ty = self.type_of(parameter);
            self.admit(ty)
                .map_err(|refusal| Error::Unsupported(format!("`{parameter}: {ty}`: {refusal}")))?;
            let register = self.fresh(
                if ty.is_int() { INTEGER } else { VECTOR },
                register_bytes(ty),
            );
            self.values[parameter] = register.into();
            Ok(register.name)
        };
        parameters.into_iter().map(define).collect()
    }

    fn body(
        &mut self,
        block: ir::Block,
        positions: &FxHashMap<Node, usize>,
    ) -> std::result::Result<(Exit, Vec<VReg>), Error> {
        self.block = block;
        self.epoch += 1;
        for instruction in self.function.layout.block_insts(block) {
            match self.function.dfg.insts[instruction] {
                InstructionData::Jump { .. } => return Ok(self.jump((block, 0), positions)),
                InstructionData::Brif { arg, .. } => {
                    let condition = self.condition(self.flow.resolve(arg));
                    let targets = [(block, 0), (block, 1)].map(|edge| {
                        let direct = &positions[&Node::Block(self.flow.target(edge))];
                        *positions.get(&Node::Edge(edge)).unwrap_or(direct)
                    });
                    return Ok((Exit::Branch(condition, targets), Vec::new()));
                }
                data if data.opcode() == Opcode::Return => return Ok((Exit::Return, Vec::new())),
                _ => self
                    .instruction(instruction)
                    .map_err(|refusal| self.explain(instruction, refusal))?,
            }
        }
        Err(Error::Unsupported(format!(
            "{block}, which does not end in a branch or a return"
        )))
    }

    fn jump(&mut self, edge: Edge, positions: &FxHashMap<Node, usize>) -> (Exit, Vec<VReg>) {
        let arguments = self
            .flow
            .arguments(edge)
            .into_iter()
            .map(|value| self.register(value).name)
            .collect();
        (
            Exit::Jump(positions[&Node::Block(self.flow.target(edge))]),
            arguments,
        )
    }

    fn explain(&self, instruction: Inst, refusal: Refusal) -> Error {
        let dfg = &self.function.dfg;
        let name = match self.intrinsic_of(instruction) {
            Some(intrinsic) => format!("{intrinsic:?}"),
            None => dfg.insts[instruction].opcode().to_string(),
        };
        let [arguments, results] =
            [dfg.inst_args(instruction), dfg.inst_results(instruction)].map(|values| {
                let names: Vec<_> = values
                    .iter()
                    .map(|&value| self.type_of(value).to_string())
                    .collect();
                names.join(", ")
            });
        Error::Unsupported(format!("`{name}({arguments}) -> ({results})`: {refusal}"))
    }

    /// Refuses a type that fits no register.
    fn admit(&self, ty: Type) -> Result<()> {
        use types::{F32, F64, I8, I16, I32, I64};
        require(matches!(ty.lane_type(), I8 | I16 | I32 | I64 | F32 | F64))?;
        require(
            !ty.is_dynamic_vector() && (!ty.is_vector() || matches!(ty.bytes(), 16 | 32 | 64)),
        )?;
        if ty.bytes() == 64 {
            self.need_avx512()
        } else {
            Ok(())
        }
    }

    fn need_avx512(&self) -> Result<()> {
        need(self.features.avx512, "AVX-512")
    }
}

fn need(present: bool, what: &'static str) -> Result<()> {
    if present {
        Ok(())
    } else {
        Err(Refusal::Needs(what))
    }
}

fn require(types_fit: bool) -> Result<()> {
    if types_fit {
        Ok(())
    } else {
        Err(Refusal::Types)
    }
}

fn lane_bytes(ty: Type) -> u32 {
    ty.lane_type().bytes()
}

/// Integers fill a register, with unspecified high bits. Scalar floats are lane 0 of 128 bits.
fn register_bytes(ty: Type) -> u32 {
    if ty.is_int() { 8 } else { ty.bytes().max(16) }
}

/// Whether `ty` is a vector of 32- or 64-bit lanes.
fn has_full_lanes(ty: Type) -> bool {
    ty.is_vector() && lane_bytes(ty) >= 4
}

/// Picks the first of `choices` for lanes of 32 bits or less, and the second for 64.
fn by_width<T: Copy>(ty: Type, choices: [T; 2]) -> T {
    choices[usize::from(lane_bytes(ty) == 8)]
}
