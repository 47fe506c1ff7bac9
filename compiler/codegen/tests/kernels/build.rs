//! Writes kernels by hand.

use tensorlift_graph::{DType, Scalar};
use tensorlift_loops::{
    Access, Address, Function, Instruction, IntegerOp, Kind, Register, Statement, Variable,
};

#[derive(Default)]
pub struct Kernel(pub Function);

pub fn at(base: Register, displacement: usize) -> Address {
    let displacement = displacement as i64;
    Address { base, displacement }
}

impl Kernel {
    fn register(&mut self, kind: Kind) -> Register {
        self.0.registers.push(kind);
        Register(self.0.registers.len() as u32 - 1)
    }

    pub fn push(&mut self, statement: Statement) {
        self.0.body.push(statement);
    }

    pub fn define(&mut self, kind: Kind, instruction: Instruction) -> Register {
        let register = self.register(kind);
        self.push(Statement::Define(register, instruction));
        register
    }

    pub fn word(&mut self, instruction: Instruction) -> Register {
        self.define(Kind::Integer, instruction)
    }

    pub fn integer(&mut self, value: i64) -> Register {
        self.word(Instruction::Integer(value))
    }

    pub fn argument(&mut self, index: usize) -> Register {
        self.word(Instruction::Argument(index))
    }

    pub fn arithmetic(&mut self, op: IntegerOp, a: Register, b: Register) -> Register {
        self.word(Instruction::Arithmetic(op, a, b))
    }

    /// `base + index * bytes`.
    pub fn element(&mut self, base: Register, index: Register, bytes: usize) -> Register {
        let bytes = self.integer(bytes as i64);
        let offset = self.arithmetic(IntegerOp::Mul, index, bytes);
        self.arithmetic(IntegerOp::Add, base, offset)
    }

    pub fn vector(&mut self, dtype: DType, lanes: usize, instruction: Instruction) -> Register {
        self.define(Kind::Vector { dtype, lanes }, instruction)
    }

    pub fn load(&mut self, dtype: DType, lanes: usize, address: Address) -> Register {
        self.load_by(dtype, lanes, address, Access::Contiguous, None)
    }

    pub fn load_by(
        &mut self,
        dtype: DType,
        lanes: usize,
        address: Address,
        access: Access,
        mask: Option<Register>,
    ) -> Register {
        let load = Instruction::Load {
            address,
            access,
            mask,
        };
        self.vector(dtype, lanes, load)
    }

    pub fn store(&mut self, value: Register, address: Address) {
        self.store_by(value, address, Access::Contiguous, None);
    }

    pub fn store_by(
        &mut self,
        value: Register,
        address: Address,
        access: Access,
        mask: Option<Register>,
    ) {
        self.push(Statement::Store {
            value,
            address,
            access,
            mask,
        });
    }

    pub fn store_word(&mut self, word: Register, address: Address) {
        let value = self.vector(DType::I64, 16, Instruction::Splat(word));
        self.store_by(value, address, Access::Uniform, None);
    }

    /// The result has as many lanes as the longest operand.
    pub fn map(&mut self, function: Scalar, operands: &[Register]) -> Register {
        let shape = |register: &Register| match self.0.registers[register.0 as usize] {
            Kind::Vector { dtype, lanes } => (dtype, lanes),
            other => panic!("{other} is no vector"),
        };
        let (dtypes, lanes): (Vec<_>, Vec<_>) = operands.iter().map(shape).unzip();
        let dtype = function.result(&dtypes).unwrap();
        let lanes = lanes.into_iter().max().unwrap();
        self.vector(dtype, lanes, Instruction::Map(function, operands.to_vec()))
    }

    pub fn variable(&mut self, kind: Kind, initial: Register) -> Variable {
        let variable = Variable(self.0.variables.len() as u32);
        self.0.variables.push(kind);
        self.push(Statement::Assign(variable, initial));
        variable
    }

    pub fn read(&mut self, variable: Variable) -> Register {
        let kind = self.0.variables[variable.0 as usize];
        self.define(kind, Instruction::Read(variable))
    }

    pub fn block(&mut self, fill: impl FnOnce(&mut Self)) -> Vec<Statement> {
        let outer = std::mem::take(&mut self.0.body);
        fill(self);
        std::mem::replace(&mut self.0.body, outer)
    }

    pub fn repeat(
        &mut self,
        [start, end]: [Register; 2],
        step: usize,
        fill: impl FnOnce(&mut Self, Register),
    ) {
        let counter = self.register(Kind::Integer);
        let body = self.block(|kernel| fill(kernel, counter));
        self.push(Statement::For {
            counter,
            start,
            end,
            step: step as i64,
            body,
        });
    }

    /// Maps the arrays in its first arguments to the one after them; each task is an element.
    pub fn elementwise(
        inputs: &[DType],
        output: DType,
        lanes: usize,
        compute: impl FnOnce(&mut Self, &[Register]) -> Register,
    ) -> Function {
        let mut kernel = Kernel::default();
        let bases: Vec<_> = (0..=inputs.len())
            .map(|index| kernel.argument(index))
            .collect();
        let tasks = [Instruction::FirstTask, Instruction::EndTask].map(|end| kernel.word(end));
        kernel.repeat(tasks, lanes, |kernel, index| {
            let load = |(&dtype, &base): (&DType, _)| {
                let address = kernel.element(base, index, dtype.size());
                kernel.load(dtype, lanes, at(address, 0))
            };
            let operands: Vec<_> = inputs.iter().zip(&bases).map(load).collect();
            let result = compute(kernel, &operands);
            let address = kernel.element(bases[inputs.len()], index, output.size());
            kernel.store(result, at(address, 0));
        });
        kernel.0
    }
}
