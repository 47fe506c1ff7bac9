//! Measures what one core of this machine can do, with generated kernels.

use std::time::{Duration, Instant};

use tensorlift_graph::{Port, Scalar, Type};
use tensorlift_loops::{
    Access, Address, Function, Instruction, IntegerOp, Kind, Launch, Place, Procedure, Program,
    Register, Slot, Statement, Step, Variable,
};

use crate::{Array, Cpu, DType, Options, Pool, Result, Target, pipeline};

/// The most `f32` operations, in billions a second, that one core does with the instructions that
/// `options` allow. Takes about 30 ms.
pub fn peak_gflops(options: &Options) -> Result<f64> {
    const ROUNDS: i64 = 1 << 18;
    let target = options.processor()?;
    let mut probe = Probe::new(target);
    let input = probe.integer(Instruction::Argument(0));
    let factor = probe.load(input, 0);
    // Enough independent sums to fill every unit's pipeline, with registers to spare.
    let sums = target.registers() * 3 / 4;
    probe.repeat(sums, ROUNDS, 1, |probe, _, _, sum| match target.cpu {
        // Without fused instructions, a product that does not depend on the sum would be hoisted.
        Cpu::X86V2 => probe.map(Scalar::MulAdd, &[sum, factor, factor]),
        _ => probe.map(Scalar::MulAdd, &[factor, factor, sum]),
    });
    let operations = 2 * sums * target.lanes() * ROUNDS as usize;
    Ok(operations as f64 / probe.best_time(target.lanes())?.as_nanos() as f64)
}

/// How many gigabytes a second one core reads from a block of about `bytes`, read again and again.
pub fn read_bandwidth(options: &Options, bytes: usize) -> Result<f64> {
    const SUMS: usize = 8;
    let target = options.processor()?;
    let vector = target.lanes() * size_of::<f32>();
    let bytes = bytes.max(1).next_multiple_of(SUMS * vector);
    let mut probe = Probe::new(target);
    let input = probe.integer(Instruction::Argument(0));
    let step = SUMS * vector;
    probe.repeat(
        SUMS,
        bytes as i64,
        step as i64,
        |probe, offset, index, sum| {
            let base = probe.integer(Instruction::Arithmetic(IntegerOp::Add, input, offset));
            let value = probe.load(base, (index * vector) as i64);
            probe.map(Scalar::Add, &[sum, value])
        },
    );
    Ok(bytes as f64 / probe.best_time(bytes / size_of::<f32>())?.as_nanos() as f64)
}

/// A kernel that reads one `f32` buffer and writes one vector.
struct Probe {
    target: Target,
    kernel: Function,
}

impl Probe {
    fn new(target: Target) -> Probe {
        let kernel = Function {
            name: "probe".into(),
            ..Function::default()
        };
        Probe { target, kernel }
    }

    fn vector_kind(&self) -> Kind {
        let (dtype, lanes) = (DType::F32, self.target.lanes());
        Kind::Vector { dtype, lanes }
    }

    fn register(&mut self, kind: Kind) -> Register {
        self.kernel.registers.push(kind);
        Register(self.kernel.registers.len() as u32 - 1)
    }

    fn define(&mut self, kind: Kind, instruction: Instruction) -> Register {
        let register = self.register(kind);
        self.kernel
            .body
            .push(Statement::Define(register, instruction));
        register
    }

    fn integer(&mut self, instruction: Instruction) -> Register {
        self.define(Kind::Integer, instruction)
    }

    fn vector(&mut self, instruction: Instruction) -> Register {
        self.define(self.vector_kind(), instruction)
    }

    fn map(&mut self, function: Scalar, operands: &[Register]) -> Register {
        self.vector(Instruction::Map(function, operands.to_vec()))
    }

    fn load(&mut self, base: Register, displacement: i64) -> Register {
        self.vector(Instruction::Load {
            address: Address { base, displacement },
            access: Access::Contiguous,
            mask: None,
        })
    }

    /// Loops over `update(counter, index, sum)` for each of `sums` vectors, then stores their total.
    fn repeat(
        &mut self,
        sums: usize,
        end: i64,
        step: i64,
        update: impl Fn(&mut Probe, Register, usize, Register) -> Register,
    ) {
        self.kernel.variables = vec![self.vector_kind(); sums];
        let variables = (0..sums as u32).map(Variable);
        for variable in variables.clone() {
            // Sums that start apart cannot be merged.
            let first = self.vector(Instruction::Constant(DType::F32.encode(variable.0.into())));
            self.kernel.body.push(Statement::Assign(variable, first));
        }
        let [start, end] = [0, end].map(|bound| self.integer(Instruction::Integer(bound)));
        let counter = self.register(Kind::Integer);
        let before = self.kernel.body.len();
        for (index, variable) in variables.clone().enumerate() {
            let sum = self.vector(Instruction::Read(variable));
            let sum = update(self, counter, index, sum);
            self.kernel.body.push(Statement::Assign(variable, sum));
        }
        let body = self.kernel.body.split_off(before);
        self.kernel.body.push(Statement::For {
            counter,
            start,
            end,
            step,
            body,
        });

        let mut total = self.vector(Instruction::Constant(0));
        for variable in variables {
            let sum = self.vector(Instruction::Read(variable));
            total = self.map(Scalar::Add, &[total, sum]);
        }
        let base = self.integer(Instruction::Argument(1));
        self.kernel.body.push(Statement::Store {
            value: total,
            address: Address {
                base,
                displacement: 0,
            },
            access: Access::Contiguous,
            mask: None,
        });
    }

    /// The shortest of several runs on an input of `length` elements.
    fn best_time(self, length: usize) -> Result<Duration> {
        let artifact = pipeline::generate(self.into_program(length), &Options::default())?;
        let mut session = artifact.jit()?.session_with(Pool::new(1))?;
        // Not zeros, for which the system would lend one page many times over.
        let input = Array::new(&[length], vec![0.5_f32; length])?;
        let (began, mut best, mut runs) = (Instant::now(), Duration::MAX, 0);
        while runs < 3 || began.elapsed() < Duration::from_millis(30) {
            let start = Instant::now();
            session.run(&[(&input).into()])?;
            best = best.min(start.elapsed());
            runs += 1;
        }
        Ok(best)
    }

    fn into_program(self, length: usize) -> Program {
        let slot = |name, length| Slot {
            port: Port::named(name),
            ty: Type::new(DType::F32, [length]),
            heap_block: None,
        };
        let launch = Launch {
            kernel: 0,
            buffers: vec![Place::Input(0), Place::Output(0)],
            sizes: Vec::new(),
            tasks: 1.into(),
            cycles: 0.into(),
            operations: 0.into(),
            traffic: 0.into(),
            labels: Vec::new(),
        };
        let procedure = Procedure {
            name: "main".into(),
            inputs: vec![slot("data", length)],
            outputs: vec![slot("total", self.target.lanes())],
            scratch_bytes: 0.into(),
            workspace_bytes: 0.into(),
            heap_blocks: 0,
            steps: vec![Step::Launch(launch)],
        };
        Program {
            target: self.target,
            kernels: vec![self.kernel],
            weights: Vec::new(),
            weight_bytes: 0,
            states: Vec::new(),
            state_bytes: 0,
            procedures: vec![procedure],
            metadata: Vec::new(),
        }
    }
}
