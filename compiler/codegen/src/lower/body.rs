//! Translates the loop IR to Cranelift IR, statement by statement.

use cranelift_codegen::ir::{self, AbiParam, InstBuilder, types};
use cranelift_codegen::isa::CallConv;
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext};
use tensorlift_graph::{DType, Monoid};
use tensorlift_loops::{
    Access, Address, Function, Instruction, Kind, Register, Statement, Target, Variable,
};

use super::map::map;
use crate::vector::{Emitter, Interval, Layout, Mask, Parts, Pointer, Span, Vector, Word};

/// The Cranelift IR of `function`.
pub(super) fn lower(function: &Function, target: &Target, convention: CallConv) -> ir::Function {
    let mut signature = ir::Signature::new(convention);
    signature.params = vec![AbiParam::new(types::I64); 4];
    let mut clif = ir::Function::with_name_signature(ir::UserFuncName::default(), signature);
    let mut context = FunctionBuilderContext::new();
    {
        let mut builder = FunctionBuilder::new(&mut clif, &mut context);
        let entry = builder.create_block();
        builder.append_block_params_for_function_params(entry);
        builder.switch_to_block(entry);
        builder.seal_block(entry);
        let parameters = std::array::from_fn(|n| Word::Register(builder.block_params(entry)[n]));
        let emitter = Emitter::new(builder, *target);
        let declare = |&kind| declare(&emitter, kind);
        let mut lowering = Lowering {
            function,
            emitter: &emitter,
            parameters,
            registers: function.registers.iter().map(|_| None).collect(),
            variables: function.variables.iter().map(declare).collect(),
            first_depths: vec![None; function.variables.len()],
            loops: Vec::new(),
        };
        lowering.block(&function.body);
        emitter.builder().ins().return_(&[]);
    }
    clif.dfg.resolve_all_aliases();
    clif
}

/// One of Cranelift's variables for each machine register of a variable of `kind`.
fn declare(emitter: &Emitter<'_>, kind: Kind) -> Vec<cranelift_frontend::Variable> {
    let (ty, count) = match kind {
        Kind::Integer => (types::I64, 1),
        Kind::Vector { dtype, lanes } => {
            (emitter.part_type(dtype), lanes / emitter.part_lanes(dtype))
        }
        Kind::Mask { .. } => panic!("a variable cannot hold a mask"),
    };
    let declare = |_| emitter.builder().declare_var(ty);
    (0..count).map(declare).collect()
}

/// What a register of the loop IR stands for.
enum Lowered<'e> {
    Word(Word),
    Vector(Vector<'e>),
    Mask(Mask),
}

struct Lowering<'e> {
    function: &'e Function,
    emitter: &'e Emitter<'e>,
    /// The argument array, the first task, the end task and the worker.
    parameters: [Word; 4],
    registers: Vec<Option<Lowered<'e>>>,
    variables: Vec<Vec<cranelift_frontend::Variable>>,
    /// How many loops surround each variable's first assignment.
    first_depths: Vec<Option<usize>>,
    /// For each loop that is open, the vector variables that it is the outermost to carry.
    loops: Vec<Vec<Variable>>,
}

impl<'e> Lowering<'e> {
    fn word(&self, register: Register) -> Word {
        match self.registers[register.0 as usize] {
            Some(Lowered::Word(word)) => word,
            _ => panic!("{register} is not a defined integer in\n{}", self.function),
        }
    }

    fn vector(&self, register: Register) -> Vector<'e> {
        match self.registers[register.0 as usize] {
            Some(Lowered::Vector(vector)) => vector,
            _ => panic!("{register} is not a defined vector in\n{}", self.function),
        }
    }

    fn mask(&self, register: Register) -> &Mask {
        match &self.registers[register.0 as usize] {
            Some(Lowered::Mask(mask)) => mask,
            _ => panic!("{register} is not a defined mask in\n{}", self.function),
        }
    }

    /// The element type and lanes of a vector register.
    fn shape(&self, register: Register) -> (DType, usize) {
        match self.function.registers[register.0 as usize] {
            Kind::Vector { dtype, lanes } => (dtype, lanes),
            _ => panic!("{register} is not a vector in\n{}", self.function),
        }
    }

    /// A vector whose lanes have the usual width, which a `bool` from a comparison may not.
    fn settled(&self, register: Register) -> Vector<'e> {
        match self.shape(register).0 {
            DType::Bool => self.vector(register).resize_condition(DType::Bool),
            _ => self.vector(register),
        }
    }

    fn pointer(&self, address: Address) -> Pointer {
        Pointer::new(self.word(address.base)).offset(address.displacement)
    }

    /// The memory that an access covers, unless it is uniform.
    fn span(&self, dtype: DType, pointer: Pointer, access: Access) -> Option<Span<'e>> {
        let span = Span::contiguous(dtype, pointer);
        let layout = match access {
            Access::Uniform => return None,
            Access::Contiguous => span.layout,
            Access::Strided(stride) => Layout::Strided(self.word(stride)),
            Access::Indexed(indices) => Layout::Indexed(self.vector(indices)),
        };
        Some(Span { layout, ..span })
    }

    fn block(&mut self, statements: &[Statement]) {
        for statement in statements {
            self.statement(statement);
        }
    }

    fn statement(&mut self, statement: &Statement) {
        let emitter = self.emitter;
        match *statement {
            Statement::Define(register, ref instruction) => {
                self.registers[register.0 as usize] = Some(self.define(register, instruction));
            }
            Statement::Assign(variable, register) => {
                let parts = match self.function.variables[variable.0 as usize] {
                    Kind::Vector { lanes, .. } => {
                        self.note_assignment(variable);
                        self.settled(register).registers(lanes)
                    }
                    _ => Parts::from_elem(emitter.word(self.word(register)), 1),
                };
                self.write(variable, parts);
            }
            Statement::Store {
                value,
                address,
                access,
                mask,
            } => {
                let (dtype, lanes) = self.shape(value);
                let (pointer, mask) = (self.pointer(address), mask.map(|mask| self.mask(mask)));
                match self.span(dtype, pointer, access) {
                    Some(span) => emitter.store(self.vector(value), span, lanes, mask),
                    None => emitter.store_first(self.vector(value), dtype, pointer, mask),
                }
            }
            Statement::Prefetch(address, locality) => {
                emitter.prefetch(self.pointer(address), locality);
            }
            Statement::For {
                counter,
                start,
                end,
                step,
                ref body,
            } => {
                self.loops.push(Vec::new());
                emitter.counted_loop(self.word(start), self.word(end), step, |value| {
                    self.registers[counter.0 as usize] = Some(Lowered::Word(value));
                    self.block(body);
                });
                self.leave_loop();
            }
            Statement::If {
                condition,
                ref then,
                ref otherwise,
            } => {
                emitter.if_else(self.word(condition), |taken| {
                    self.block(if taken { then } else { otherwise });
                    Parts::new()
                });
            }
        }
    }

    fn note_assignment(&mut self, variable: Variable) {
        let depth = *self.first_depths[variable.0 as usize].get_or_insert(self.loops.len());
        if let Some(carried) = self.loops.get_mut(depth)
            && !carried.contains(&variable)
        {
            carried.push(variable);
        }
    }

    /// Ends the live ranges of a loop's accumulators. Otherwise, when later code runs out of
    /// registers, Cranelift spills them inside the loop too.
    fn leave_loop(&mut self) {
        let carried = self.loops.pop().unwrap_or_default();
        if !self.emitter.is_wide() {
            for variable in carried {
                let parts = self.read(variable).into_iter();
                self.write(
                    variable,
                    parts.map(|part| self.emitter.opaque_copy(part)).collect(),
                );
            }
        }
    }

    fn write(&self, variable: Variable, parts: Parts) {
        for (&variable, part) in self.variables[variable.0 as usize].iter().zip(parts) {
            self.emitter.builder().def_var(variable, part);
        }
    }

    fn read(&self, variable: Variable) -> Parts {
        let parts = self.variables[variable.0 as usize].iter();
        parts
            .map(|&part| self.emitter.builder().use_var(part))
            .collect()
    }

    fn define(&self, register: Register, instruction: &Instruction) -> Lowered<'e> {
        match (self.function.registers[register.0 as usize], instruction) {
            (Kind::Integer, _) => Lowered::Word(self.define_word(instruction)),
            (Kind::Vector { dtype, lanes }, _) => {
                let vector = self.define_vector(dtype, lanes, instruction);
                Lowered::Vector(vector.repeat_first(lanes))
            }
            (Kind::Mask { lanes }, &Instruction::FirstLanes { count }) => {
                Lowered::Mask(self.emitter.first_lanes(self.word(count), lanes))
            }
            (Kind::Mask { .. }, _) => panic!("{instruction:?} gives no mask"),
        }
    }

    fn define_word(&self, instruction: &Instruction) -> Word {
        let emitter = self.emitter;
        let [arguments, first_task, end_task, worker] = self.parameters;
        match *instruction {
            Instruction::Argument(index) => {
                emitter.load_word(Pointer::new(arguments).offset(8 * index as i64))
            }
            Instruction::FirstTask => first_task,
            Instruction::EndTask => end_task,
            Instruction::Worker => worker,
            Instruction::Integer(value) => Word::Known(value),
            Instruction::Arithmetic(op, a, b) => emitter.arithmetic(op, self.word(a), self.word(b)),
            Instruction::Extract { vector, lane } => match self.shape(vector).0 {
                DType::Bool => self.vector(vector).truth_value().extract(lane),
                _ => self.vector(vector).extract(lane),
            },
            Instruction::Any(vector) => self.vector(vector).any(),
            Instruction::Read(variable) => Word::Register(self.read(variable)[0]),
            _ => panic!("{instruction:?} gives no integer"),
        }
    }

    fn define_vector(&self, dtype: DType, lanes: usize, instruction: &Instruction) -> Vector<'e> {
        let emitter = self.emitter;
        match *instruction {
            Instruction::Read(variable) => emitter.vector(dtype, self.read(variable)),
            Instruction::Constant(bits) => emitter.constant(dtype, bits),
            Instruction::Splat(word) => match (self.word(word), dtype) {
                (Word::Known(value), DType::Bool) => emitter.constant(dtype, (value != 0).into()),
                (Word::Known(value), _) => emitter.constant(dtype, value as u64),
                (word, DType::Bool) => emitter.splat(DType::I64, word).not_equal(0),
                (word, _) => emitter.splat(dtype, word).fit(dtype),
            },
            Instruction::LaneNumbers => emitter.lane_numbers(dtype, lanes),
            Instruction::Load {
                address,
                access,
                mask,
            } => {
                let pointer = self.pointer(address);
                match self.span(dtype, pointer, access) {
                    Some(span) => emitter.load(span, lanes, mask.map(|mask| self.mask(mask))),
                    None => emitter.load_uniform(dtype, pointer),
                }
            }
            Instruction::Map(function, ref operands) => {
                let vectors: Vec<_> = operands.iter().map(|&each| self.vector(each)).collect();
                let last = *operands.last().expect("a function has operands");
                map(function, self.shape(last).0, &vectors)
            }
            Instruction::Blend {
                mask,
                chosen,
                otherwise,
            } => self
                .settled(chosen)
                .blend(self.mask(mask), self.settled(otherwise), lanes),
            Instruction::Larger(a, b) => self.vector(a).extreme_or_second(self.vector(b), true),
            Instruction::Bounded { value, min, max } => {
                let interval = Interval::new(f64::from_bits(min), f64::from_bits(max));
                self.vector(value).within(interval)
            }
            Instruction::Fold(monoid, operand) => {
                let (vector, lanes) = (self.vector(operand), self.shape(operand).1);
                match (dtype, monoid) {
                    // True is -1, so the order is reversed.
                    (DType::Bool, Monoid::Min | Monoid::Product) => vector.fold(Monoid::Max, lanes),
                    (DType::Bool, Monoid::Max | Monoid::Sum) => vector.fold(Monoid::Min, lanes),
                    _ => vector.fold(monoid, lanes).fit(dtype),
                }
            }
            Instruction::Shuffle {
                ref operands,
                ref pattern,
            } => {
                let registers = |&each| self.settled(each).registers(self.shape(each).1);
                let sources: Parts = operands.iter().flat_map(registers).collect();
                let pattern: Vec<usize> = pattern.iter().map(|&lane| lane.into()).collect();
                emitter.shuffle(dtype, &sources, &pattern)
            }
            Instruction::Dot { dot, sum, a, b } => {
                let sum = self.vector(sum);
                sum.add_dot(dot, self.vector(a), self.vector(b))
            }
            _ => panic!("{instruction:?} gives no vector"),
        }
    }
}
