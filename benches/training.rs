//! Times training steps and random numbers on one thread beside JAX, and the compiler on built graphs.
//!
//! `PYTHON=python taskset -c 0 cargo bench --bench training [-- NAME...]`. Without `PYTHON`, JAX is left out.
#![forbid(unsafe_code)]

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tensorlift::builder::{
    Builder, Optimizer, Padding, RnnMode, RnnParameters, Sgd, Tensor, Variable, Window,
};
use tensorlift::{Array, DType, Input, Options, Output, Pool};

/// Builds a graph with one `f32` output. `training.py` has the same under the same name.
type Workload = fn(&Builder);

const WORKLOADS: [(&str, Workload); 4] = [
    ("mlp", mlp),
    ("cnn", cnn),
    ("lstm", lstm),
    ("normal", normal),
];

fn wave(shape: &[usize], scale: f32) -> Array {
    let values = (0..shape.iter().product()).map(|position: usize| (position as f32).sin() * scale);
    Array::new(shape, values.collect()).expect("the values fill the shape")
}

fn weight<'g>(g: &'g Builder, shape: &[usize]) -> Variable<'g> {
    g.variable_with(wave(shape, 0.05), Default::default())
}

/// A last dense layer, the mean cross-entropy over ten classes, and a step of gradient descent.
fn classify(features: Tensor<'_>, width: usize) {
    let g = features.builder();
    let logits = features.matmul(weight(g, &[width, 10])) + weight(g, &[10]);
    let loss = g
        .placeholder(features.dim(0), DType::I32)
        .one_hot(10)
        .softmax_cross_entropy(logits)
        .reduce_mean(..);
    Sgd::new(0.01).minimize(loss);
    g.output("loss", loss);
}

fn mlp(g: &Builder) {
    let x = g.placeholder([64, 784], DType::F32);
    classify(
        (x.matmul(weight(g, &[784, 128])) + weight(g, &[128])).relu(),
        128,
    );
}

fn cnn(g: &Builder) {
    let features = [[1, 16], [16, 32]].iter().fold(
        g.placeholder([32, 28, 28, 1], DType::F32),
        |x, &[inputs, outputs]| {
            let filter = weight(g, &[3, 3, inputs, outputs]);
            let x = x.conv2d(
                filter,
                Window::new(1, Padding::Same).bias(weight(g, &[outputs])),
            );
            x.relu().max_pool2d(2, Window::new(2, Padding::Valid))
        },
    );
    classify(features.reshape([32, -1]), 7 * 7 * 32);
}

fn lstm(g: &Builder) {
    let parameters =
        RnnParameters::new(weight(g, &[512, 32 + 128]), Some(weight(g, &[512]).read()));
    let (_, state) = g
        .placeholder([32, 32, 32], DType::F32)
        .rnn(RnnMode::Lstm, parameters, None);
    classify(state.narrow(1, 128, 128), 128);
}

fn normal(g: &Builder) {
    g.output(
        "samples",
        g.seeded_rng("rng", 1).normal(1_000_000, DType::F32),
    );
}

/// The median of as many calls as fit into two seconds, after the first.
fn median_seconds(mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    call()?;
    let (mut times, end) = (Vec::new(), Instant::now() + Duration::from_secs(2));
    while Instant::now() < end {
        let start = Instant::now();
        call()?;
        times.push(start.elapsed());
    }
    times.sort();
    Ok(times[times.len() / 2].as_secs_f64())
}

fn time_step(workload: Workload) -> Result<f64> {
    let g = Builder::new();
    workload(&g);
    let mut session =
        tensorlift::compile(g.finish()?, &Options::default())?.session_with(Pool::new(1))?;
    let mut arrays = Vec::new();
    for input in &session.entry().inputs {
        let shape = input.static_shape().context("the shapes are known")?;
        arrays.push(match input.dtype {
            DType::I32 => Array::new(&shape, (0..10).cycle().take(shape[0]).collect::<Vec<i32>>())?,
            _ => wave(&shape, 1.0),
        });
    }
    let inputs: Vec<Input<'_>> = arrays.iter().map(Input::from).collect();
    let mut result = ndarray::ArrayD::<f32>::zeros(
        session.entry().outputs[0]
            .static_shape()
            .context("the shapes are known")?,
    );
    median_seconds(|| Ok(session.run_into(&inputs, &mut [Output::from(&mut result)])?))
}

fn time_jax(python: &str, name: &str) -> Result<f64> {
    let output = Command::new(python)
        .args([
            concat!(env!("CARGO_MANIFEST_DIR"), "/benches/training.py"),
            name,
        ])
        .output()?;
    ensure!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8(output.stdout)?.trim().parse()?)
}

fn compile_ten_operators() -> Result<()> {
    let g = Builder::new();
    let hidden = (g
        .placeholder([8, 64], DType::F32)
        .matmul(wave(&[64, 32], 0.1))
        + wave(&[32], 0.1))
    .relu();
    let logits = (hidden.matmul(wave(&[32, 10], 0.1)) + wave(&[10], 0.1)).tanh() * 3;
    g.output("y", logits.softmax(-1).log().reduce_sum(1));
    tensorlift::compile(g.finish()?, &Options::default())?;
    Ok(())
}

fn compile_chain(length: usize) -> Result<()> {
    let g = Builder::new();
    let x = g.placeholder(64, DType::F32);
    // Each constant differs, so that no kernel can be shared.
    g.output("y", (0..length / 2).fold(x, |y, step| y * x + step));
    tensorlift::compile(g.finish()?, &Options::default())?;
    Ok(())
}

fn main() -> Result<()> {
    let names: Vec<String> = std::env::args()
        .skip(1)
        .filter(|name| !name.starts_with('-'))
        .collect();
    let wanted = |name: &str| names.is_empty() || names.iter().any(|wanted| wanted == name);
    for (name, workload) in WORKLOADS.into_iter().filter(|(name, _)| wanted(name)) {
        let ours = time_step(workload)?;
        print!("{name:8}{:10.1} us", ours * 1e6);
        if let Ok(python) = std::env::var("PYTHON") {
            let theirs = time_jax(&python, name)?;
            print!("   JAX {:10.1} us   {:.2}x", theirs * 1e6, theirs / ours);
        }
        println!();
    }
    if wanted("compile") {
        println!(
            "build and compile 10 operators: {:.2} ms",
            median_seconds(compile_ten_operators)? * 1e3
        );
    }
    for length in [10_000, 30_000, 100_000]
        .into_iter()
        .filter(|_| wanted("chain"))
    {
        let seconds = median_seconds(|| compile_chain(length))?;
        println!(
            "build and compile a chain of {length}: {seconds:.3} s, {:.1} us each",
            seconds * 1e6 / length as f64
        );
    }
    Ok(())
}
