//! What is compared with the interpreter: the simplified graph, and code for each processor.

use std::any::Any;
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use tensorlift::parse_cpu;
use tensorlift_array::{Array, DType};
use tensorlift_codegen::native_target;
use tensorlift_graph::{Graph, Port, Type};
use tensorlift_loops::{Cpu, Place, Program, Slot, Step, Target};
use tensorlift_passes::{Precision, Weights, narrow_weights, plan_with, simplify};

use crate::judge::{Outcome, interpret, outcomes};
use crate::{emulator, host};

/// How many kernels each schedule has made, to show what a run reached.
pub static SCHEDULED: Mutex<BTreeMap<String, usize>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Copy)]
pub struct Subject {
    pub name: &'static str,
    /// `None` for the interpreter on the simplified graph.
    pub target: Option<Target>,
    pub precision: Precision,
    pub weights: Weights,
}

impl Subject {
    /// Names those that this machine cannot run.
    pub fn all() -> Vec<Subject> {
        let native = native_target();
        let level = |name| (name, parse_cpu(name).unwrap());
        // With tiny caches, small tensors are cut into blocks as large ones are.
        let cramped = Target {
            l1_bytes: 2 << 10,
            l2_bytes: 8 << 10,
            ..native
        };
        let named = [
            ("simplified", None),
            level("x86-64-v4"),
            level("x86-64-v3"),
            level("x86-64-v2"),
            ("native", Some(cramped)),
            level("aarch64+dotprod"),
        ];
        let runs = |subject: &Subject| {
            let runs = subject
                .target
                .is_none_or(|target| match (target.cpu, native.cpu) {
                    (Cpu::Aarch64, _) => emulator::is_available(),
                    (_, Cpu::Aarch64) => false,
                    _ => target.lanes() <= native.lanes(),
                });
            if !runs {
                eprintln!("not tested: this machine cannot run {}", subject.name);
            }
            runs
        };
        named
            .into_iter()
            .map(|(name, target)| Subject {
                name,
                target,
                precision: Precision::F32,
                weights: Weights::Exact,
            })
            .filter(runs)
            .collect()
    }

    /// Makes the calls in turn. Fails if the compiler or the code misbehaves.
    pub fn run(self, graph: &Graph, calls: &[Vec<Array>]) -> Result<Vec<Outcome>, String> {
        let outcome = catch_unwind(AssertUnwindSafe(|| self.run_or_panic(graph, calls)));
        outcome.unwrap_or_else(|panic| Err(format!("panic: {}", panic_message(panic))))
    }

    fn run_or_panic(self, graph: &Graph, calls: &[Vec<Array>]) -> Result<Vec<Outcome>, String> {
        let simplified = simplify(graph);
        let Some(target) = self.target else {
            simplified.verify().map_err(|error| error.0)?;
            return Ok(outcomes(interpret(&simplified, calls)));
        };
        let narrowed = narrow_weights(&simplified, self.weights, &target);
        let mut program =
            plan_with(&narrowed, &target, self.precision).map_err(|error| error.to_string())?;
        let mut scheduled = SCHEDULED.lock().unwrap();
        for kernel in &program.kernels {
            let kind = kernel
                .name
                .trim_end_matches(|letter: char| letter.is_ascii_digit() || letter == '_');
            *scheduled.entry(kind.into()).or_default() += 1;
        }
        drop(scheduled);
        let is_emulated = target.cpu == Cpu::Aarch64 && self.name != "native";
        let weights = if is_emulated {
            Vec::new()
        } else {
            expose(&mut program)
        };
        let artifact = tensorlift_codegen::compile(program, &Default::default())
            .map_err(|error| error.to_string())?;
        let record = match is_emulated {
            true => emulator::run(&artifact, calls)?,
            false => host::run(
                &artifact.jit().map_err(|error| error.to_string())?,
                calls,
                &weights,
            )?,
        };
        let mut record = &record[..];
        (0..calls.len())
            .map(|_| read_outcome(graph, &mut record))
            .collect()
    }
}

pub fn panic_message(panic: Box<dyn Any + Send>) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or(panic.downcast_ref::<&str>().copied())
        .unwrap_or_default()
        .into()
}

/// Makes every kernel use all workers, and every weight an input, so that it can be guarded too.
fn expose(program: &mut Program) -> Vec<Vec<u8>> {
    let procedure = &mut program.procedures[0];
    let offsets: Vec<usize> = program.weights.iter().map(|weight| weight.offset).collect();
    let first = procedure.inputs.len();
    let mut pending: Vec<&mut Step> = procedure.steps.iter_mut().collect();
    while let Some(step) = pending.pop() {
        match step {
            Step::Launch(launch) => {
                launch.cycles = (1 << 30).into();
                for place in &mut launch.buffers {
                    if let Some(index) = offsets
                        .iter()
                        .rposition(|&offset| *place == Place::Weights(offset))
                    {
                        *place = Place::Input(first + index);
                    }
                }
            }
            Step::If {
                then, otherwise, ..
            } => pending.extend(then.iter_mut().chain(otherwise)),
            Step::Loop { body, .. } => pending.extend(body),
            _ => {}
        }
    }
    let weights = program.weights.iter().map(|weight| {
        procedure.inputs.push(Slot {
            port: Port::named(format!("weight{}", procedure.inputs.len())),
            ty: Type::new(DType::U8, [weight.bytes]),
            heap_block: None,
        });
        let mut pages = tensorlift_runtime::Pages::new(weight.bytes).unwrap();
        (weight.fill)(&mut pages);
        pages.to_vec()
    });
    weights.collect()
}

/// Takes one call from a record in the format of [`host::run`].
fn read_outcome(graph: &Graph, record: &mut &[u8]) -> Result<Outcome, String> {
    let word =
        |record: &mut &[u8]| i64::from_le_bytes(record.split_off(..8).unwrap().try_into().unwrap());
    let status = word(record);
    if status != 0 {
        return Ok(Err(format!("status {status:#x}")));
    }
    let outputs = graph.entries[0].body.results.iter().map(|&result| {
        let Type { dtype, shape } = graph.ty(result);
        let shape: Vec<usize> = shape.iter().map(|_| word(record) as usize).collect();
        let bytes = record
            .split_off(..shape.iter().product::<usize>() * dtype.size())
            .unwrap();
        if *dtype == DType::Bool && bytes.iter().any(|&byte| byte > 1) {
            return Err("a bool is neither 0 nor 1".to_owned());
        }
        Ok(Array::from_bytes(*dtype, &shape, bytes.to_vec().into()).unwrap())
    });
    outputs.collect::<Result<_, _>>().map(Ok)
}
