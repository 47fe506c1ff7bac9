//! The loop IR as text, for people to read.

use std::fmt::{self, Display, Formatter};

use tensorlift_graph::{DimFunction, Scalar};

use crate::{
    Access, Address, Dot, Function, Instruction, IntegerOp, Kind, Locality, Register, Statement,
    Variable,
};

impl Display for Register {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        write!(out, "r{}", self.0)
    }
}

impl Display for Variable {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        write!(out, "var{}", self.0)
    }
}

impl Display for Kind {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Kind::Integer => write!(out, "integer"),
            Kind::Vector { dtype, lanes } => write!(out, "{dtype}x{lanes}"),
            Kind::Mask { lanes } => write!(out, "mask{lanes}"),
        }
    }
}

impl Display for Address {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        match self.displacement {
            0 => write!(out, "[{}]", self.base),
            bytes => write!(out, "[{}{bytes:+}]", self.base),
        }
    }
}

impl Display for Function {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        writeln!(out, "kernel {} {{", self.name)?;
        for (number, kind) in (0..).zip(&self.variables) {
            writeln!(out, "  {}: {kind}", Variable(number))?;
        }
        self.write_block(out, &self.body, 2)?;
        writeln!(out, "}}")
    }
}

impl Function {
    fn write_block(
        &self,
        out: &mut Formatter<'_>,
        block: &[Statement],
        indent: usize,
    ) -> fmt::Result {
        for statement in block {
            write!(out, "{:indent$}", "")?;
            self.write_statement(out, statement, indent)?;
            writeln!(out)?;
        }
        Ok(())
    }

    fn write_statement(
        &self,
        out: &mut Formatter<'_>,
        statement: &Statement,
        indent: usize,
    ) -> fmt::Result {
        let braces = |out: &mut Formatter<'_>, block| {
            writeln!(out, " {{")?;
            self.write_block(out, block, indent + 2)?;
            write!(out, "{:indent$}}}", "")
        };
        match statement {
            Statement::Define(register, instruction) => {
                let kind = self.registers[register.0 as usize];
                match kind {
                    Kind::Integer => write!(out, "{register} = ")?,
                    _ => write!(out, "{register}: {kind} = ")?,
                }
                write_instruction(out, kind, instruction)
            }
            Statement::Assign(variable, value) => write!(out, "{variable} = {value}"),
            Statement::Store {
                value,
                address,
                access,
                mask,
            } => {
                write!(out, "store {value}, ")?;
                write_access(out, *address, *access, *mask)
            }
            Statement::Prefetch(address, locality) => match locality {
                Locality::L1 => write!(out, "prefetch {address} l1"),
                Locality::L2 => write!(out, "prefetch {address} l2"),
                Locality::Streaming => write!(out, "prefetch {address} streaming"),
                Locality::Exclusive => write!(out, "prefetch {address} exclusive"),
            },
            Statement::For {
                counter,
                start,
                end,
                step,
                body,
            } => {
                write!(out, "for {counter} in {start}..{end} step {step}")?;
                braces(out, body)
            }
            Statement::If {
                condition,
                then,
                otherwise,
            } => {
                write!(out, "if {condition}")?;
                braces(out, then)?;
                if otherwise.is_empty() {
                    return Ok(());
                }
                write!(out, " else")?;
                braces(out, otherwise)
            }
        }
    }
}

fn write_access(
    out: &mut Formatter<'_>,
    address: Address,
    access: Access,
    mask: Option<Register>,
) -> fmt::Result {
    match access {
        Access::Contiguous => write!(out, "{address}"),
        Access::Uniform => write!(out, "{address} uniform"),
        Access::Strided(stride) => write!(out, "{address} stride {stride}"),
        Access::Indexed(indices) => write!(out, "{address} indices {indices}"),
    }?;
    mask.map_or(Ok(()), |mask| write!(out, " mask {mask}"))
}

fn write_call(out: &mut Formatter<'_>, name: &str, operands: &[Register]) -> fmt::Result {
    let operands: Vec<String> = operands.iter().map(Register::to_string).collect();
    write!(out, "{name} {}", operands.join(", "))
}

fn write_instruction(
    out: &mut Formatter<'_>,
    kind: Kind,
    instruction: &Instruction,
) -> fmt::Result {
    match *instruction {
        Instruction::Argument(index) => write!(out, "argument {index}"),
        Instruction::FirstTask => write!(out, "first_task"),
        Instruction::EndTask => write!(out, "end_task"),
        Instruction::Worker => write!(out, "worker"),
        Instruction::Integer(value) => write!(out, "{value}"),
        Instruction::Arithmetic(op, a, b) => write_call(out, integer_op_name(op), &[a, b]),
        Instruction::Extract { vector, lane } => write!(out, "extract {vector}, lane {lane}"),
        Instruction::Any(vector) => write!(out, "any {vector}"),
        Instruction::Read(variable) => write!(out, "{variable}"),
        Instruction::FirstLanes { count } => write!(out, "first_lanes {count}"),
        Instruction::Constant(bits) => match kind {
            Kind::Vector { dtype, .. } if dtype.is_float() => {
                write!(out, "{:?}", dtype.decode(bits))
            }
            Kind::Vector { dtype, .. } => write!(out, "{}", dtype.decode_integer(bits)),
            Kind::Integer | Kind::Mask { .. } => write!(out, "{bits:#x}"),
        },
        Instruction::Splat(value) => write!(out, "splat {value}"),
        Instruction::LaneNumbers => write!(out, "lane_numbers"),
        Instruction::Load {
            address,
            access,
            mask,
        } => {
            write!(out, "load ")?;
            write_access(out, address, access, mask)
        }
        Instruction::Map(function, ref operands) => {
            write_call(out, Scalar::name(function), operands)
        }
        Instruction::Blend {
            mask,
            chosen,
            otherwise,
        } => write_call(out, "blend", &[mask, chosen, otherwise]),
        Instruction::Larger(a, b) => write_call(out, "larger", &[a, b]),
        Instruction::Bounded { value, min, max } => {
            let (min, max) = (f64::from_bits(min), f64::from_bits(max));
            write!(out, "bounded {value}, [{min:?}, {max:?}]")
        }
        Instruction::Fold(monoid, vector) => write!(out, "fold_{} {vector}", monoid.name()),
        Instruction::Shuffle {
            ref operands,
            ref pattern,
        } => {
            write_call(out, "shuffle", operands)?;
            write!(out, ", {pattern:?}")
        }
        Instruction::Dot { dot, sum, a, b } => {
            let name = match dot {
                Dot::Bytes => "dot_bytes",
                Dot::Words => "dot_words",
                Dot::BFloats => "dot_bfloats",
            };
            write_call(out, name, &[sum, a, b])
        }
    }
}

fn integer_op_name(op: IntegerOp) -> &'static str {
    match op {
        IntegerOp::Add => "add",
        IntegerOp::Mul => "mul",
        IntegerOp::UnsignedDiv => "unsigned_div",
        IntegerOp::Dim(DimFunction::FloorDiv) => "floor_div",
        IntegerOp::Dim(DimFunction::Min) => "min",
        IntegerOp::Dim(DimFunction::Max) => "max",
        IntegerOp::Dim(DimFunction::Broadcast) => "broadcast",
        IntegerOp::Less => "less",
        IntegerOp::Equal => "equal",
    }
}
