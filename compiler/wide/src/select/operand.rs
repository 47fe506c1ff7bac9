//! Turns values into registers, immediates and memory operands.

use cranelift_codegen::ir::{Inst, InstructionData, Opcode, Type, Value};
use iced_x86::Mnemonic::*;
use smallvec::SmallVec;

use super::{Lowered, Place, Selector, by_width, lane_bytes, register_bytes};
use crate::Intrinsic;
use crate::machine::{Address, Argument, Base, MASK, Memory, Register};

pub(super) type Bytes = SmallVec<[u8; 64]>;

/// A vector of type `ty` whose lane `i` is the low bits of `lane(i)`.
pub(super) fn lanes_from(ty: Type, lane: impl Fn(u32) -> i64) -> Bytes {
    let width = lane_bytes(ty);
    let mut bytes = Bytes::new();
    for index in 0..register_bytes(ty) / width {
        bytes.extend_from_slice(&lane(index).to_le_bytes()[..width as usize]);
    }
    bytes
}

fn repeats(bytes: &[u8], period: u32) -> bool {
    bytes[period as usize..] == bytes[..bytes.len() - period as usize]
}

impl Selector<'_> {
    pub(super) fn type_of(&self, value: Value) -> Type {
        self.function.dfg.value_type(value)
    }

    pub(super) fn inputs(&self, instruction: Inst) -> SmallVec<[Value; 4]> {
        self.function
            .dfg
            .inst_args(instruction)
            .iter()
            .map(|&value| self.flow.resolve(value))
            .collect()
    }

    pub(super) fn intrinsic_of(&self, instruction: Inst) -> Option<Intrinsic> {
        match self.function.dfg.insts[instruction] {
            InstructionData::Call { func_ref, .. } => Intrinsic::of(self.function, func_ref),
            _ => None,
        }
    }

    pub(super) fn producer(&self, value: Value) -> Option<Inst> {
        self.function.dfg.value_def(value).inst()
    }

    /// Whether `value` is computed in the current block. Looking through any other value would
    /// undo the caller's hoisting.
    pub(super) fn is_local(&self, value: Value) -> bool {
        self.producer(value)
            .and_then(|producer| self.function.layout.inst_block(producer))
            == Some(self.block)
    }

    /// The inputs of the instruction that computes `value`, if it is an `opcode`.
    pub(super) fn made_by<const N: usize>(
        &self,
        value: Value,
        opcode: Opcode,
    ) -> Option<[Value; N]> {
        let data = &self.function.dfg.insts[self.producer(value)?];
        if data.opcode() != opcode {
            return None;
        }
        let inputs: [Value; N] = data
            .arguments(&self.function.dfg.value_lists)
            .try_into()
            .ok()?;
        Some(inputs.map(|input| self.flow.resolve(input)))
    }

    pub(super) fn immediate(&self, value: Value) -> Option<i64> {
        match self.values[value].place {
            Place::Immediate(bits) => Some(bits),
            _ => None,
        }
    }

    /// A constant that fits the immediate of most instructions.
    pub(super) fn small_immediate(&self, value: Value) -> Option<i32> {
        self.immediate(value)?.try_into().ok()
    }

    pub(super) fn constant_bytes(&self, value: Value) -> Option<&[u8]> {
        match self.values[value].place {
            Place::Constant(index) => Some(&self.program.constants[index]),
            _ => None,
        }
    }

    pub(super) fn is_zero(&self, value: Value) -> bool {
        self.constant_bytes(value)
            .is_some_and(|bytes| bytes.iter().all(|&byte| byte == 0))
    }

    fn intern(&mut self, bytes: &[u8]) -> usize {
        if let Some(&index) = self.constants.get(bytes) {
            return index;
        }
        let index = self.program.constants.len();
        self.program.constants.push(bytes.into());
        self.constants.insert(bytes.into(), index);
        index
    }

    /// A vector constant of type `ty`, which costs nothing until it is used.
    pub(super) fn constant(&mut self, ty: Type, bytes: &[u8]) -> Lowered {
        let is_mask = (bytes.chunks(lane_bytes(ty) as usize))
            .all(|lane| matches!(lane[0], 0 | 0xff) && repeats(lane, 1));
        Lowered {
            is_mask,
            ..Place::Constant(self.intern(bytes)).into()
        }
    }

    pub(super) fn pooled(&mut self, bytes: &[u8]) -> Memory {
        Address::new(Base::Constant(self.intern(bytes)), 0).access(bytes.len() as u32)
    }

    /// `bytes` as the memory operand of an instruction that can broadcast `element` bytes.
    fn pooled_for(&mut self, bytes: &[u8], element: u32) -> Memory {
        if self.features.avx512 && element >= 4 && repeats(bytes, element) {
            Memory {
                broadcast: true,
                ..self.pooled(&bytes[..element as usize])
            }
        } else {
            self.pooled(bytes)
        }
    }

    /// The memory operand with `bits` in every lane of `ty`.
    pub(super) fn pooled_splat(&mut self, ty: Type, bits: i64) -> Memory {
        self.pooled_for(&lanes_from(ty, |_| bits), lane_bytes(ty))
    }

    pub(super) fn zero(&mut self, bytes: u32) -> Register {
        let low = self.vector_op(Vxorps, 16, &[Argument::Same; 2]);
        self.widened(low, bytes)
    }

    pub(super) fn load_constant(&mut self, bytes: &[u8]) -> Register {
        let size = bytes.len() as u32;
        if bytes.iter().all(|&byte| byte == 0) {
            return self.zero(size);
        }
        let (mnemonic, stored) = match () {
            () if repeats(bytes, 4) => (Vbroadcastss, &bytes[..4]),
            () if repeats(bytes, 8) => (Vpbroadcastq, &bytes[..8]),
            () => (Vmovups, bytes),
        };
        let memory = self.pooled(stored);
        self.vector_op(mnemonic, size, arguments![memory])
    }

    /// Keeps the flags, unlike a zeroing `xor`.
    pub(super) fn load_immediate(&mut self, bits: i64) -> Register {
        let bytes = if u32::try_from(bits).is_ok() { 4 } else { 8 };
        self.integer_op(Mov, bytes, arguments![bits])
    }

    /// `value` in a general or a vector register.
    pub(super) fn register(&mut self, value: Value) -> Register {
        let ty = self.type_of(value);
        let bytes = register_bytes(ty);
        match self.values[value].place {
            Place::Register(name) if name.class() == MASK => self.vector_op(
                by_width(ty, [Vpmovm2d, Vpmovm2q]),
                bytes,
                arguments![Register { name, bytes: 2 }],
            ),
            Place::Register(name) => Register { name, bytes },
            Place::Immediate(bits) if ty.is_int() => self.load_immediate(bits),
            Place::Immediate(bits) => self.load_constant(&lanes_from(ty, |_| bits)),
            Place::Constant(index) => self.load_constant(&self.program.constants[index].clone()),
            Place::Stack(offset) => self.integer_op(
                Lea,
                8,
                arguments![Address::new(Base::Stack, offset).access(0)],
            ),
            Place::Nowhere => {
                unreachable!("{value} is used where its definition does not dominate")
            }
        }
    }

    /// The low `bytes` of an integer, as an immediate if it can be one.
    pub(super) fn integer_source(&mut self, value: Value, bytes: u32) -> Argument {
        match self.small_immediate(value) {
            Some(bits) => Argument::Immediate(bits.into()),
            None => self.register(value).sized(bytes).into(),
        }
    }

    /// Where `value` was loaded from, if nothing can have changed it since.
    pub(super) fn origin(&self, value: Value) -> Option<Memory> {
        let (memory, epoch) = self.values[value].origin?;
        (epoch == self.epoch).then_some(memory)
    }

    /// The load that the only user of the vector `value` can do itself, if that user can broadcast
    /// `element` bytes.
    fn absorbed_load(&self, value: Value, element: u32) -> Option<Memory> {
        let memory = self.origin(value)?;
        let encodable =
            !memory.broadcast || self.features.avx512 && element >= 4 && memory.bytes == element;
        (encodable && self.flow.uses[value] == 1 && self.type_of(value).is_vector())
            .then_some(memory)
    }

    /// Whether [`Self::source_for`] gives a memory operand.
    pub(super) fn folds_for(&self, value: Value, element: u32) -> bool {
        self.constant_bytes(value).is_some() || self.absorbed_load(value, element).is_some()
    }

    pub(super) fn folds(&self, value: Value) -> bool {
        self.folds_for(value, lane_bytes(self.type_of(value)))
    }

    /// The vector `value` as the last input of an instruction that can broadcast `element` bytes,
    /// which is zero for one that cannot.
    pub(super) fn source_for(&mut self, value: Value, element: u32) -> Argument {
        if let Some(bytes) = self.constant_bytes(value).map(Bytes::from) {
            return self.pooled_for(&bytes, element).into();
        }
        match self.absorbed_load(value, element) {
            Some(memory) => memory.into(),
            None => self.register(value).into(),
        }
    }

    /// The vector `value` as the last input of an instruction on its own lanes.
    pub(super) fn source(&mut self, value: Value) -> Argument {
        self.source_for(value, lane_bytes(self.type_of(value)))
    }

    /// Orders the inputs of a commutative instruction so that the last one is in memory if either is.
    pub(super) fn commute(&self, [first, second]: [Value; 2], element: u32) -> [Value; 2] {
        if self.folds_for(first, element) && !self.folds_for(second, element) {
            [second, first]
        } else {
            [first, second]
        }
    }
}
