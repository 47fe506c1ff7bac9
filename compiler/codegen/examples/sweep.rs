//! Measures the error of the `f32` functions against `f64`, on each instruction set that this CPU has.
//!
//! `cargo run --release -p tensorlift-codegen --example sweep -- [STRIDE] [FUNCTION...]`
//!
//! It tries every `STRIDE`-th bit pattern, and by default all 2^32. It fails if an error exceeds
//! the documented bound.

// The tests' helpers do more than is needed here.
#[allow(dead_code)]
#[path = "../tests/kernels"]
mod helpers {
    pub mod build;
    pub mod emulator;
    pub mod machine;
    pub mod reference;
}

use std::process::ExitCode;

use rayon::prelude::*;
use tensorlift_graph::{DType, Scalar};
use tensorlift_loops::{Instruction, Target};

use helpers::build::Kernel;
use helpers::machine::{CPUS, Loaded, compile, native};
use helpers::reference::{APPROXIMATED, BOUND, SHORTENED, ulp_error};

const BLOCK: usize = 1 << 14;

/// An error in ULP, and the input that has it.
type Worst = (f64, f32);

fn worse(a: Worst, b: Worst) -> Worst {
    if b.0 > a.0 { b } else { a }
}

fn load(function: Scalar, (min, max): (f64, f64), target: &Target) -> Loaded {
    let (dtype, lanes) = (DType::F32, target.lanes());
    let kernel = Kernel::elementwise(&[dtype], dtype, lanes, |kernel, operands| {
        let (value, min, max) = (operands[0], min.to_bits(), max.to_bits());
        let bounded = kernel.vector(dtype, lanes, Instruction::Bounded { value, min, max });
        kernel.map(function, &[bounded])
    });
    Loaded::new(&compile(&kernel, target))
}

/// The worst case of each kernel, over the inputs that are NaN or within the bounds.
fn sweep(
    kernels: &[Loaded],
    exact: fn(f64) -> f64,
    (min, max): (f64, f64),
    stride: usize,
) -> Vec<Worst> {
    let block = |block: usize| {
        let input = |index| f32::from_bits(((block * BLOCK + index) * stride) as u32);
        let inputs: Vec<f32> = (0..BLOCK).map(input).collect();
        let counts = |x: f64| x.is_nan() || (min..=max).contains(&x);
        let wanted = inputs
            .iter()
            .map(|&x| counts(x.into()).then(|| exact(x.into())));
        let wanted: Vec<Option<f64>> = wanted.collect();
        let mut outputs = vec![0.0_f32; BLOCK];
        let measure = |kernel: &Loaded| {
            let arguments = [inputs.as_ptr() as i64, outputs.as_mut_ptr() as i64];
            // SAFETY: the kernel is for this CPU, and both arrays have one element for each task.
            unsafe { kernel.call(&arguments, BLOCK) };
            let error = |at: usize| {
                Some((
                    ulp_error(DType::F32, outputs[at].into(), wanted[at]?),
                    inputs[at],
                ))
            };
            (0..BLOCK).filter_map(error).fold((0.0, 0.0), worse)
        };
        kernels.iter().map(measure).collect()
    };
    let merge = |a: Vec<Worst>, b| a.into_iter().zip(b).map(|(a, b)| worse(a, b)).collect();
    let blocks = (0..(1_usize << 32).div_ceil(stride * BLOCK)).into_par_iter();
    blocks.map(block).reduce_with(merge).unwrap_or_default()
}

fn main() -> ExitCode {
    let mut names: Vec<String> = std::env::args().skip(1).collect();
    let stride = names
        .first()
        .and_then(|first| first.parse::<std::num::NonZeroU32>().ok());
    names.drain(..usize::from(stride.is_some()));
    let stride = stride.map_or(1, |stride| stride.get() as usize);
    let known = |name: &&String| APPROXIMATED.iter().any(|row| row.0.name() == *name);
    if let Some(name) = names.iter().find(|name| !known(name)) {
        eprintln!("`{name}` is not an approximated function of one operand");
        return ExitCode::FAILURE;
    }
    let targets: Vec<Target> = CPUS.into_iter().filter_map(native).collect();
    let mut status = ExitCode::SUCCESS;
    for &(function, exact) in APPROXIMATED {
        if !names.is_empty() && !names.iter().any(|name| name == function.name()) {
            continue;
        }
        let shortened = SHORTENED.iter().filter(|row| row.0 == function);
        let whole = (f64::NEG_INFINITY, f64::INFINITY);
        for range in [whole]
            .into_iter()
            .chain(shortened.map(|row| (row.1, row.2)))
        {
            let kernels: Vec<Loaded> = targets.iter().map(|it| load(function, range, it)).collect();
            print!("{:8} {:14}", function.name(), format!("{range:?}"));
            for (target, (error, input)) in
                targets.iter().zip(sweep(&kernels, exact, range, stride))
            {
                print!("  {:?} {error:.2} at {input:<14e}", target.cpu);
                if error > BOUND {
                    status = ExitCode::FAILURE;
                }
            }
            println!();
        }
    }
    status
}
