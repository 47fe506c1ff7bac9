//! Compiled graphs where they are shipped: on threads, on aarch64, and as files.

use std::fs::File;
use std::process::Command;

use tensorlift::builder::{Builder, Padding, Tensor, Window};
use tensorlift::{Array, DType, Graph, Input, Options, Pool};

use crate::sandbox::{Sandbox, assert_close, example_model, stored};

const AARCH64: &str = "aarch64-unknown-linux-gnu";

fn noise(shape: &[usize]) -> Array {
    let count = shape.iter().product::<usize>();
    let mut random = fastrand::Rng::with_seed(count as u64);
    let values = (0..count).map(|_| 0.4 * random.f32() - 0.2);
    Array::new(shape, values.collect()).unwrap()
}

type Layer = for<'g> fn(&'g Builder, Tensor<'g>) -> Tensor<'g>;

fn graph(shape: &[usize], layer: Layer) -> Graph {
    let builder = Builder::new();
    let x = builder.input("x", DType::F32, shape);
    builder.output("y", layer(&builder, x));
    builder.finish().unwrap()
}

fn dense<'g>(builder: &'g Builder, x: Tensor<'g>) -> Tensor<'g> {
    x.matmul(builder.constant(noise(&[96, 160]))) + builder.constant(noise(&[160]))
}

fn dense_with_gelu<'g>(builder: &'g Builder, x: Tensor<'g>) -> Tensor<'g> {
    let y = dense(builder, x);
    y * 0.5 * ((y * std::f64::consts::FRAC_1_SQRT_2).erf() + 1.0)
}

fn convolution<'g>(builder: &'g Builder, x: Tensor<'g>) -> Tensor<'g> {
    let filter = builder.constant(noise(&[3, 3, 16, 32]));
    x.conv2d(filter, Window::new([1, 1], Padding::Same)).relu()
}

/// Each kind of heavy kernel, with enough work for several threads.
const LAYERS: [(&str, &[usize], Layer); 8] = [
    ("dense", &[75, 96], dense),
    ("dense with GELU", &[75, 96], dense_with_gelu),
    ("convolution", &[1, 61, 59, 16], convolution),
    ("attention", &[3, 90, 32], |_, x| {
        x.matmul(x.transpose([0, 2, 1])).softmax([-1]).matmul(x)
    }),
    ("elementwise", &[200_003], |_, x| x.tanh() * x),
    ("softmax", &[301, 500], |_, x| x.softmax([-1])),
    ("sum of a vector", &[999_999], |_, x| (x * x).reduce_sum(..)),
    ("sum of a matrix", &[1, 499, 2003], |_, x| {
        x.abs().reduce_sum(..)
    }),
];

#[test]
fn heavy_kernels_split_and_results_do_not_depend_on_it() {
    for (name, shape, layer) in LAYERS {
        let model = tensorlift::compile(graph(shape, layer), &Options::default()).unwrap();
        let x = noise(shape);
        let run = |pool: &Pool| {
            let mut session = model.session_with(pool.clone()).unwrap();
            session.start_profile();
            let outputs = session.run(&[Input::from(&x)]).unwrap();
            (outputs, session.finish_profile())
        };
        let (alone, _) = run(&Pool::new(1));
        for threads in [2, 3, 8] {
            let (outputs, profile) = run(&Pool::new(threads));
            assert!(outputs == alone, "{name} on {threads} threads");
            let heaviest = profile.iter().max_by_key(|event| event.operations);
            assert!(heaviest.unwrap().threads > 1, "{name} does not split");
        }
        let pool = Pool::new(2);
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| assert!(run(&pool).0 == alone, "{name} from many callers"));
            }
        });
    }
}

fn succeed(command: &mut Command) -> Vec<u8> {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    output.stdout
}

/// Runs `model.so` from the C example under QEMU. Its outputs have the types of `like`.
fn emulate(sandbox: &Sandbox, inputs: &[Array], like: &[Array]) -> Vec<Array> {
    let host = sandbox.path("host");
    if !host.exists() {
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/c/any_model.c");
        let mut gcc = Command::new("aarch64-linux-gnu-gcc");
        gcc.args([source, "-Wall", "-Werror", "-include"]);
        succeed(gcc.arg(sandbox.path("model.h")).arg("-o").arg(&host));
    }
    let extents = |array: &Array| -> Vec<u8> {
        let extents = array.shape().iter();
        extents.flat_map(|extent| extent.to_le_bytes()).collect()
    };
    let request = inputs
        .iter()
        .map(|input| [&extents(input), &input.bytes()[..]].concat());
    sandbox.write("inputs", request.collect::<Vec<_>>().concat());
    let mut qemu = Command::new("qemu-aarch64");
    qemu.args(["-L", "/usr/aarch64-linux-gnu", "-cpu", "cortex-a53"]);
    qemu.args([host, sandbox.path("model.so")]);
    let reply = succeed(qemu.stdin(File::open(sandbox.path("inputs")).unwrap()));

    let mut rest = &reply[..];
    let outputs = like.iter().map(|like| {
        rest = rest
            .strip_prefix(&extents(like)[..])
            .expect("the shapes agree");
        let bytes = rest.split_off(..like.bytes().len()).unwrap().to_vec();
        Array::from_bytes(like.dtype(), like.shape(), bytes.into()).unwrap()
    });
    outputs.collect()
}

#[test]
fn aarch64_gives_the_expected_outputs() {
    let (sandbox, example) = (Sandbox::new(), stored());
    sandbox.run(&format!("compile model.onnx --target {AARCH64}"));
    assert_close(
        &emulate(&sandbox, &example.inputs, &example.outputs),
        &example.outputs,
    );

    let options = Options::default().target(AARCH64);
    for (_, shape, layer) in LAYERS {
        let (graph, inputs) = (graph(shape, layer), [noise(shape)]);
        let artifact = tensorlift::build(&graph, &options).unwrap();
        artifact.save(sandbox.path("model.so")).unwrap();
        let expected = tensorlift::interpret(&graph, &options, &inputs).unwrap();
        assert_close(&emulate(&sandbox, &inputs, &expected), &expected);
    }
}

/// The instructions of each loop that holds no other, from a listing by `objdump`.
fn innermost_loops(listing: &str) -> Vec<Vec<&str>> {
    let number = |text: &str| u64::from_str_radix(text.trim(), 16).ok();
    let lines = listing.lines().filter_map(|line| {
        let (address, instruction) = line.split_once(":\t")?;
        Some((number(address)?, instruction))
    });
    let instructions: Vec<(u64, &str)> = lines.collect();
    let jumps_back = instructions.iter().filter_map(|&(address, instruction)| {
        let (operands, _) = instruction.split_once(" <")?;
        let target = number(operands.rsplit([' ', '\t']).next()?)?;
        (target < address && !instruction.starts_with("bl\t")).then_some((target, address))
    });
    let loops: Vec<(u64, u64)> = jumps_back.collect();
    let holds_another = |outer: &(u64, u64)| {
        let inside =
            |inner: &(u64, u64)| inner != outer && outer.0 <= inner.0 && inner.1 <= outer.1;
        loops.iter().any(inside)
    };
    let body = |&(first, last): &(u64, u64)| {
        let inside = instructions
            .iter()
            .filter(|(address, _)| (first..=last).contains(address));
        inside.map(|&(_, instruction)| instruction).collect()
    };
    loops
        .iter()
        .filter(|outer| !holds_another(outer))
        .map(body)
        .collect()
}

#[test]
fn neon_tiles_fill_the_registers_and_do_not_spill() {
    let sandbox = Sandbox::new();
    for (name, shape, layer) in &LAYERS[..3] {
        let artifact = tensorlift::build(graph(shape, *layer), &Options::default().target(AARCH64));
        artifact.unwrap().save(sandbox.path("model.so")).unwrap();
        let mut objdump = Command::new("aarch64-linux-gnu-objdump");
        objdump
            .args(["-d", "--no-show-raw-insn"])
            .arg(sandbox.path("model.so"));
        let listing = String::from_utf8(succeed(&mut objdump)).unwrap();

        let mut most_accumulators = 0;
        for body in innermost_loops(&listing) {
            let sums = body
                .iter()
                .filter_map(|line| line.strip_prefix("fmla\t")?.split(',').next());
            let accumulators = sums.collect::<std::collections::HashSet<_>>().len();
            most_accumulators = most_accumulators.max(accumulators);
            let spills = body.iter().any(|line| {
                let vector = ["\tq", "\td", "\ts"]
                    .iter()
                    .any(|register| line.contains(register));
                vector && (line.contains("[sp") || line.contains("[x29"))
            });
            assert!(accumulators == 0 || !spills, "{name}:\n{}", body.join("\n"));
        }
        assert!(most_accumulators >= 20, "{name}: {most_accumulators}");
    }
}

#[test]
fn files_are_small_and_the_same_on_every_compile() {
    let sandbox = Sandbox::new();
    let weights = example_model().metadata().unwrap().len() as usize;
    for (file, flags) in [
        ("net.so", ""),
        ("net.a", "--dim batch=2"),
        ("net.so", "--target aarch64-unknown-linux-gnu"),
    ] {
        let [first, second] = [(); 2].map(|()| {
            sandbox.run(&format!("compile model.onnx -o {file} {flags}"));
            (sandbox.read(file), sandbox.read("net.h"))
        });
        assert!(first == second, "{file} {flags}");
        assert!(
            first.0.len() < weights + (48 << 10),
            "{file} {flags}: {}",
            first.0.len()
        );
    }
}
