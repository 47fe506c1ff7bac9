//! The typed vector emitter: operations on vectors of any length, for every target.
//!
//! A [`Vector`] is a list of machine registers, its parts, that repeats without end. So a value
//! that is the same in all lanes takes one register, and is computed once. Each operation is emitted
//! for all parts before the next, which interleaves their dependency chains.
//!
//! Lanes are 32 or 64 bits wide. A condition is an integer vector with all bits set in its true lanes.

mod arithmetic;
mod control;
mod convert;
mod half;
mod integer;
mod interval;
mod lanes;
mod load;
mod mask;
mod memory;
mod store;
mod word;

use std::cell::{OnceCell, RefCell, RefMut};

use cranelift_codegen::ir::{
    Constant, Endianness, FuncRef, InstBuilder, MemFlagsData, Opcode, StackSlot, Type, Value, types,
};
use cranelift_frontend::FunctionBuilder;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tensorlift_graph::DType;
use tensorlift_loops::{Cpu, Target};
use tensorlift_wide::Intrinsic;

pub(crate) use interval::Interval;
pub(crate) use mask::Mask;
pub(crate) use memory::{Layout, Pointer, Span};
pub(crate) use word::Word;

/// The registers of a vector.
pub(crate) type Parts = SmallVec<[Value; 4]>;

/// An intrinsic, with the types of its arguments and its result.
type Overload = (Intrinsic, SmallVec<[Type; 4]>, Option<Type>);

/// Appends instructions to one function.
pub(crate) struct Emitter<'e> {
    target: Target,
    builder: RefCell<FunctionBuilder<'e>>,
    vectors: RefCell<Vec<Contents>>,
    intrinsics: RefCell<FxHashMap<Overload, FuncRef>>,
    /// The pool entries that repeat these 64 bits across a register.
    splats: RefCell<FxHashMap<u64, Constant>>,
    /// The one stack slot, made on first use.
    staging: OnceCell<StackSlot>,
}

#[derive(Clone)]
enum Contents {
    Registers(Parts),
    /// The bits of every lane. It is built anew at each use, so that it holds no register between them.
    Constant(u64),
}

/// A handle to a vector, on which operators emit code.
#[derive(Clone, Copy)]
pub(crate) struct Vector<'e> {
    pub emitter: &'e Emitter<'e>,
    /// The type of its lanes: a float or an integer of 32 or 64 bits.
    pub dtype: DType,
    pub interval: Interval,
    index: usize,
}

/// The type of the lanes that hold elements of `dtype`.
pub(crate) fn lane_dtype(dtype: DType) -> DType {
    match dtype {
        DType::F16 | DType::BF16 => DType::F32,
        DType::Bool | DType::I8 | DType::U8 | DType::I16 | DType::U16 => DType::I32,
        DType::C64 => DType::U64,
        DType::F32 | DType::F64 | DType::I32 | DType::U32 | DType::I64 | DType::U64 => dtype,
    }
}

/// Cranelift's type for one lane that holds an element of `dtype`.
fn lane_type(dtype: DType) -> Type {
    match lane_dtype(dtype) {
        DType::F32 => types::F32,
        DType::F64 => types::F64,
        DType::I32 | DType::U32 => types::I32,
        _ => types::I64,
    }
}

impl<'e> Emitter<'e> {
    pub fn new(builder: FunctionBuilder<'e>, target: Target) -> Self {
        Emitter {
            target,
            builder: RefCell::new(builder),
            vectors: RefCell::default(),
            intrinsics: RefCell::default(),
            splats: RefCell::default(),
            staging: OnceCell::new(),
        }
    }

    /// The underlying builder. Nothing else may be emitted while it is borrowed.
    pub fn builder(&self) -> RefMut<'_, FunctionBuilder<'e>> {
        self.builder.borrow_mut()
    }

    /// Whether the code goes through `tensorlift-wide`, and so may use its intrinsics.
    pub fn is_wide(&self) -> bool {
        matches!(self.target.cpu, Cpu::X86V3 | Cpu::X86V4)
    }

    pub fn has_avx512(&self) -> bool {
        self.target.cpu == Cpu::X86V4
    }

    /// Whether [`Vector::mul_add`] rounds only once.
    pub fn has_fma(&self) -> bool {
        self.target.cpu != Cpu::X86V2
    }

    fn is_arm(&self) -> bool {
        self.target.cpu == Cpu::Aarch64
    }

    /// How many elements of `dtype` one register holds.
    pub fn part_lanes(&self, dtype: DType) -> usize {
        self.target.lanes() * 4 / lane_dtype(dtype).size()
    }

    /// Cranelift's type for one register of `dtype`.
    pub fn part_type(&self, dtype: DType) -> Type {
        let lanes = self.part_lanes(dtype) as u32;
        lane_type(dtype).by(lanes).expect("a power of two")
    }

    fn intern(&'e self, dtype: DType, contents: Contents) -> Vector<'e> {
        let mut vectors = self.vectors.borrow_mut();
        vectors.push(contents);
        Vector {
            emitter: self,
            dtype: lane_dtype(dtype),
            interval: Interval::ALL,
            index: vectors.len() - 1,
        }
    }

    /// The vector of these registers, whose lanes hold elements of `dtype`.
    pub fn vector(&'e self, dtype: DType, parts: impl IntoIterator<Item = Value>) -> Vector<'e> {
        self.intern(dtype, Contents::Registers(parts.into_iter().collect()))
    }

    /// The element of `dtype` that has this bit pattern, in every lane.
    pub fn constant(&'e self, dtype: DType, bits: u64) -> Vector<'e> {
        let lane = lane_dtype(dtype);
        let bits = dtype.wrap(bits);
        let lane_bits = match dtype {
            DType::Bool => u64::from(bits != 0).wrapping_neg(),
            DType::F16 => lane.encode(dtype.decode(bits)),
            DType::BF16 => bits << 16,
            DType::I8 | DType::I16 => dtype.decode_integer(bits) as u64,
            _ => bits,
        };
        let vector = self.intern(lane, Contents::Constant(lane.wrap(lane_bits)));
        let value = dtype.decode(bits);
        vector.within(Interval::new(value, value))
    }

    /// One register whose lanes have these bit patterns.
    fn literal(&self, dtype: DType, lanes: impl IntoIterator<Item = u64>) -> Value {
        let (size, ty) = (lane_dtype(dtype).size(), self.part_type(dtype));
        let bytes = lanes
            .into_iter()
            .flat_map(|bits| bits.to_le_bytes().into_iter().take(size));
        let mut builder = self.builder();
        let handle = builder.func.dfg.constants.insert(bytes.collect());
        builder.ins().vconst(ty, handle)
    }

    fn splat_literal(&self, dtype: DType, bits: u64) -> Value {
        let pattern = bits | if dtype.size() == 4 { bits << 32 } else { 0 };
        let mut builder = self.builder();
        let handle = *self.splats.borrow_mut().entry(pattern).or_insert_with(|| {
            let bytes = pattern.to_le_bytes().repeat(self.target.lanes() / 2);
            builder.func.dfg.constants.insert(bytes.into())
        });
        builder.ins().vconst(self.part_type(dtype), handle)
    }

    fn type_of(&self, value: Value) -> Type {
        self.builder().func.dfg.value_type(value)
    }

    /// An instruction whose one or two operands have the type of its result.
    fn instruction(&self, opcode: Opcode, operands: &[Value]) -> Value {
        let ty = self.type_of(operands[0]);
        let mut builder = self.builder();
        let (instruction, graph) = match *operands {
            [a] => builder.ins().Unary(opcode, ty, a),
            [a, b] => builder.ins().Binary(opcode, ty, a, b),
            _ => unreachable!("{opcode} has one or two operands"),
        };
        graph.first_result(instruction)
    }

    fn bitcast(&self, ty: Type, value: Value) -> Value {
        if self.type_of(value) == ty {
            return value;
        }
        self.copy_as(ty, value)
    }

    /// A value of its own with the same bits, which costs no instruction.
    fn copy_as(&self, ty: Type, value: Value) -> Value {
        let flags = MemFlagsData::new().with_endianness(Endianness::Little);
        self.builder().ins().bitcast(ty, flags, value)
    }

    fn call(&self, intrinsic: Intrinsic, arguments: &[Value], ty: Option<Type>) -> Option<Value> {
        let types = arguments.iter().map(|&value| self.type_of(value)).collect();
        let mut builder = self.builder();
        let mut intrinsics = self.intrinsics.borrow_mut();
        let callee = *intrinsics
            .entry((intrinsic, types, ty))
            .or_insert_with(|| intrinsic.declare(builder.func, arguments, ty));
        let call = builder.ins().call(callee, arguments);
        builder.inst_results(call).first().copied()
    }

    fn intrinsic(&self, intrinsic: Intrinsic, arguments: &[Value], ty: Type) -> Value {
        self.call(intrinsic, arguments, Some(ty))
            .expect("it was declared with a result")
    }
}

impl<'e> Vector<'e> {
    fn contents(self) -> Contents {
        self.emitter.vectors.borrow()[self.index].clone()
    }

    /// The bits of every lane, if they are known.
    pub fn known_bits(self) -> Option<u64> {
        match self.emitter.vectors.borrow()[self.index] {
            Contents::Constant(bits) => Some(bits),
            Contents::Registers(_) => None,
        }
    }

    /// The number in every lane, if it is known.
    pub fn known(self) -> Option<f64> {
        self.known_bits().map(|bits| self.dtype.decode(bits))
    }

    /// The width of a lane.
    pub fn bits(self) -> u32 {
        8 * self.dtype.size() as u32
    }

    /// After how many registers it repeats.
    fn period(self) -> usize {
        match &self.emitter.vectors.borrow()[self.index] {
            Contents::Registers(parts) => parts.len(),
            Contents::Constant(_) => 1,
        }
    }

    /// After how many lanes it repeats.
    pub fn period_lanes(self) -> usize {
        self.period() * self.emitter.part_lanes(self.dtype)
    }

    /// Its first `count` registers.
    fn parts(self, count: usize) -> Parts {
        match self.contents() {
            Contents::Registers(parts) => parts.iter().copied().cycle().take(count).collect(),
            Contents::Constant(bits) => {
                SmallVec::from_elem(self.emitter.splat_literal(self.dtype, bits), count)
            }
        }
    }

    /// The registers that hold its first `lanes` lanes.
    pub fn registers(self, lanes: usize) -> Parts {
        self.parts(lanes / self.emitter.part_lanes(self.dtype))
    }

    /// The vector that repeats its first `lanes` lanes.
    pub fn repeat_first(self, lanes: usize) -> Self {
        if lanes.is_multiple_of(self.period_lanes()) {
            return self;
        }
        let vector = self.emitter.vector(self.dtype, self.registers(lanes));
        vector.within(self.interval)
    }

    /// As [`Self::parts`], but a constant is loaded once rather than by each instruction that reads it.
    fn shared_parts(self, count: usize) -> Parts {
        let emitter = self.emitter;
        match self.known_bits() {
            Some(bits) if bits != 0 && count > 1 && emitter.is_wide() => {
                let literal = emitter.splat_literal(self.dtype, bits);
                let held = emitter.intrinsic(Intrinsic::Hold, &[literal], self.part_type());
                SmallVec::from_elem(held, count)
            }
            _ => self.parts(count),
        }
    }

    fn part_type(self) -> Type {
        self.emitter.part_type(self.dtype)
    }

    /// The same vector, with a promise that each lane is NaN or in `interval`.
    pub fn within(self, interval: Interval) -> Self {
        let interval = self.interval.intersect(interval);
        Vector { interval, ..self }
    }

    /// Applies `emit` to each set of corresponding registers. It gives registers of `dtype`.
    fn zip<const N: usize>(
        operands: [Self; N],
        dtype: DType,
        mut emit: impl FnMut([Value; N]) -> Value,
    ) -> Self {
        let count = common_period(&operands);
        let lists = operands.map(|operand| operand.shared_parts(count));
        let parts = (0..count).map(|part| emit(std::array::from_fn(|index| lists[index][part])));
        operands[0].emitter.vector(dtype, parts)
    }

    /// An instruction whose operands have the type of its result.
    fn apply<const N: usize>(opcode: Opcode, operands: [Self; N]) -> Self {
        let Vector { emitter, dtype, .. } = operands[0];
        Self::zip(operands, dtype, |parts| emitter.instruction(opcode, &parts))
    }

    /// An intrinsic that gives one register of `dtype` for each of its operands'.
    fn intrinsic<const N: usize>(intrinsic: Intrinsic, operands: [Self; N], dtype: DType) -> Self {
        let emitter = operands[0].emitter;
        let ty = emitter.part_type(dtype);
        Self::zip(operands, dtype, |parts| {
            emitter.intrinsic(intrinsic, &parts, ty)
        })
    }

    /// The same registers, read as lanes of `dtype`.
    pub fn reinterpret(self, dtype: DType) -> Self {
        let emitter = self.emitter;
        match self.known_bits() {
            _ if dtype == self.dtype => self,
            Some(bits) if dtype.size() == self.dtype.size() => emitter.constant(dtype, bits),
            _ => {
                let ty = emitter.part_type(dtype);
                Self::zip([self], dtype, |[part]| emitter.bitcast(ty, part))
            }
        }
    }

    /// Its bits, as signed integers.
    pub fn signed(self) -> Self {
        self.reinterpret(self.by_width(DType::I32, DType::I64))
    }

    /// Its bits, as unsigned integers.
    pub fn unsigned(self) -> Self {
        self.reinterpret(self.by_width(DType::U32, DType::U64))
    }

    /// The first choice if lanes have 32 bits, and the second if they have 64.
    pub fn by_width<T>(self, single: T, double: T) -> T {
        if self.bits() == 32 { single } else { double }
    }
}

/// After how many registers all of `vectors` repeat together.
fn common_period(vectors: &[Vector<'_>]) -> usize {
    vectors.iter().fold(1, |common, vector| {
        let period = vector.period();
        let mut multiple = common;
        while !multiple.is_multiple_of(period) {
            multiple += common;
        }
        multiple
    })
}
