//! Writes a kernel statement by statement. Each method that defines or stores appends to its body.

use tensorlift_graph::{DType, Scalar};

use crate::{
    Access, Address, Function, Instruction, IntegerOp, Kind, Register, Statement, Variable,
};

impl Register {
    /// The address `displacement` bytes after the one that this register holds.
    pub fn at(self, displacement: usize) -> Address {
        let (base, displacement) = (self, displacement as i64);
        Address { base, displacement }
    }
}

impl Function {
    /// A new register, which nothing has defined yet.
    pub fn register(&mut self, kind: Kind) -> Register {
        self.registers.push(kind);
        Register(self.registers.len() as u32 - 1)
    }

    pub fn kind(&self, register: Register) -> Kind {
        self.registers[register.0 as usize]
    }

    /// The element type and lanes of a vector register.
    pub fn shape(&self, register: Register) -> (DType, usize) {
        let Kind::Vector { dtype, lanes } = self.kind(register) else {
            unreachable!("not a vector")
        };
        (dtype, lanes)
    }

    pub fn push(&mut self, statement: Statement) {
        self.body.push(statement);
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

    /// The kind of `function`'s result, which has as many lanes as the longest operand.
    pub fn result_kind(&self, function: Scalar, operands: &[Register]) -> Kind {
        let (dtypes, lanes): (Vec<DType>, Vec<usize>) =
            operands.iter().map(|&operand| self.shape(operand)).unzip();
        Kind::Vector {
            dtype: (function.result(&dtypes)).expect("the operands suit the function"),
            lanes: lanes.into_iter().max().expect("there is an operand"),
        }
    }

    pub fn map(&mut self, function: Scalar, operands: &[Register]) -> Register {
        let kind = self.result_kind(function, operands);
        self.define(kind, Instruction::Map(function, operands.to_vec()))
    }

    /// A new variable, which nothing has assigned yet.
    pub fn declare(&mut self, kind: Kind) -> Variable {
        self.variables.push(kind);
        Variable(self.variables.len() as u32 - 1)
    }

    pub fn variable(&mut self, kind: Kind, initial: Register) -> Variable {
        let variable = self.declare(kind);
        self.push(Statement::Assign(variable, initial));
        variable
    }

    pub fn read(&mut self, variable: Variable) -> Register {
        let kind = self.variables[variable.0 as usize];
        self.define(kind, Instruction::Read(variable))
    }

    /// Takes the statements that `fill` appends.
    pub fn block(&mut self, fill: impl FnOnce(&mut Self)) -> Vec<Statement> {
        let outer = std::mem::take(&mut self.body);
        fill(self);
        std::mem::replace(&mut self.body, outer)
    }

    pub fn repeat(
        &mut self,
        [start, end]: [Register; 2],
        step: usize,
        fill: impl FnOnce(&mut Self, Register),
    ) {
        let counter = self.register(Kind::Integer);
        let body = self.block(|function| fill(function, counter));
        self.push(Statement::For {
            counter,
            start,
            end,
            step: step as i64,
            body,
        });
    }
}
