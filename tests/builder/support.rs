//! Runs a graph on the interpreter and as compiled code, and compares with the results of `reference/`.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use tensorlift::builder::{Builder, Dim, Tensor, Tensors, read_safetensors};
use tensorlift::{Array, DType, Graph, Input, Interpreter, Options, Pool, Session};

pub type Body<'a> = &'a dyn for<'g> Fn(&'g Builder, &[Tensor<'g>]) -> Vec<Tensor<'g>>;

static REFERENCE: LazyLock<BTreeMap<String, Array>> = LazyLock::new(|| {
    read_safetensors(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/builder/reference.safetensors"
    ))
    .unwrap()
});

/// The inputs and the expected outputs of a case.
pub fn reference(name: &str) -> [Vec<Array>; 2] {
    ["input", "output"].map(|side| {
        let prefix = format!("{name}/{side}");
        REFERENCE
            .iter()
            .filter(|(key, _)| key.starts_with(&prefix))
            .map(|(_, array)| array.clone())
            .collect()
    })
}

pub fn list<'g>(tensors: impl Tensors<'g>) -> Vec<Tensor<'g>> {
    let mut list = Vec::new();
    tensors.map_tensors(&mut |tensor| {
        list.push(tensor);
        tensor
    });
    list
}

/// A closure over the builder and some named inputs, as a [`Body`].
macro_rules! body {
    (|$g:pat_param $(, $input:ident)*| $result:expr) => {
        &|$g, inputs| {
            let &[$($input),*] = inputs else { panic!("the number of inputs differs") };
            $crate::support::list($result)
        }
    };
}

/// One test per row. `smooth` also checks gradients; `sized` keeps all extents known.
macro_rules! cases {
    ($($name:ident $($option:ident)*: |$g:pat_param $(, $input:ident)*| $result:expr;)*) => {$(
        #[test]
        fn $name() {
            $crate::support::check(stringify!($name), &[$(stringify!($option)),*], body!(|$g $(, $input)*| $result));
        }
    )*};
}

/// How a graph gets its inputs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Feed {
    Sized,
    /// Each extent is a symbol of its own, so that nothing can be proved.
    Symbolic,
    Constant,
}

pub fn build(inputs: &[Array], feed: Feed, body: Body<'_>) -> tensorlift::builder::Result<Graph> {
    let g = Builder::new();
    let extent = |&extent: &usize| {
        if feed == Feed::Symbolic {
            g.fresh_dim("n")
        } else {
            Dim::from(extent)
        }
    };
    let input = |array: &Array| match feed {
        Feed::Constant => g.constant(array),
        _ => g.placeholder(
            array.shape().iter().map(extent).collect::<Vec<Dim>>(),
            array.dtype(),
        ),
    };
    let inputs: Vec<Tensor<'_>> = inputs.iter().map(input).collect();
    for (position, output) in body(&g, &inputs).into_iter().enumerate() {
        g.output(&format!("output{position}"), output);
    }
    let graph = g.finish()?;
    graph.verify().unwrap();
    Ok(graph)
}

/// An instance of a graph.
pub enum Engine {
    Interpreted(Interpreter),
    Compiled(Box<Session>),
}

impl Engine {
    pub fn compiled(graph: &Graph, threads: usize) -> Engine {
        let model = tensorlift::compile(graph, &Options::default()).unwrap();
        Engine::Compiled(Box::new(model.session_with(Pool::new(threads)).unwrap()))
    }

    pub fn both(graph: &Graph) -> Vec<Engine> {
        graph.verify().unwrap();
        vec![
            Engine::Interpreted(Interpreter::new(graph.clone())),
            Engine::compiled(graph, 1),
        ]
    }

    pub fn name(&self) -> &'static str {
        match self {
            Engine::Interpreted(_) => "interpreted",
            Engine::Compiled(_) => "compiled",
        }
    }

    pub fn call(&mut self, entry: &str, inputs: &[Array]) -> Result<Vec<Array>, String> {
        match self {
            Engine::Interpreted(interpreter) => {
                let position = interpreter
                    .graph()
                    .entries
                    .iter()
                    .position(|known| known.name == entry)
                    .unwrap();
                interpreter
                    .run(position, inputs)
                    .map_err(|error| error.to_string())
            }
            Engine::Compiled(session) => {
                let inputs: Vec<Input<'_>> = inputs.iter().map(Input::from).collect();
                session
                    .select(entry)
                    .unwrap()
                    .run(&inputs)
                    .map_err(|error| error.to_string())
            }
        }
    }

    pub fn run(&mut self, inputs: &[Array]) -> Vec<Array> {
        self.call("main", inputs)
            .unwrap_or_else(|error| panic!("{}: {error}", self.name()))
    }

    pub fn state(&self, name: &str) -> Array {
        match self {
            Engine::Interpreted(interpreter) => {
                let position = interpreter
                    .graph()
                    .states
                    .iter()
                    .position(|state| state.port.name == name)
                    .unwrap();
                interpreter.states()[position].clone()
            }
            Engine::Compiled(session) => session.state(name).unwrap(),
        }
    }
}

pub fn vector<T: tensorlift::Element>(values: &[T]) -> Array {
    Array::new(&[values.len()], values.to_vec()).unwrap()
}

/// The elements, with both parts of complex ones.
pub fn numbers(array: &Array) -> Vec<f64> {
    let parts = if array.dtype() == DType::C64 { 2 } else { 1 };
    array
        .bits()
        .flat_map(|bits| (0..parts).map(move |part| array.dtype().decode(bits >> (32 * part))))
        .collect()
}

/// Integers must be equal, and floats within `tolerance * max(1, |expected|)`.
#[track_caller]
pub fn assert_within(found: &Array, expected: &Array, tolerance: f64, context: &str) {
    assert_eq!(
        (found.dtype(), found.shape()),
        (expected.dtype(), expected.shape()),
        "{context}"
    );
    let close = |(a, b): (f64, f64)| {
        a == b
            || (a.is_nan() && b.is_nan())
            || (b.is_finite() && (a - b).abs() <= tolerance * b.abs().max(1.0))
    };
    let agrees = found == expected
        || (found.dtype().integer_range().is_none()
            && numbers(found).into_iter().zip(numbers(expected)).all(close));
    assert!(agrees, "{context}: found\n{found}\nexpected\n{expected}");
}

#[track_caller]
pub fn assert_close(found: &[Array], expected: &[Array], context: &str) {
    assert_eq!(found.len(), expected.len(), "{context}");
    for (position, (found, expected)) in found.iter().zip(expected).enumerate() {
        let tolerance = match expected.dtype() {
            DType::F64 => 1e-11,
            DType::F16 => 2f64.powi(-10),
            DType::BF16 => 2f64.powi(-7),
            _ => 1e-5,
        };
        assert_within(
            found,
            expected,
            tolerance,
            &format!("{context}, output {position}"),
        );
    }
}

pub fn check_against(inputs: &[Array], expected: &[Array], feed: Feed, body: Body<'_>) {
    let graph = build(inputs, feed, body).unwrap_or_else(|error| panic!("{feed:?}: {error}"));
    for mut engine in Engine::both(&graph) {
        let outputs = engine.run(if feed == Feed::Constant { &[] } else { inputs });
        assert_close(&outputs, expected, &format!("{feed:?}, {}", engine.name()));
    }
}

/// An input of the wrong kind gives an error or a valid graph, and never a panic.
fn check_misuse(inputs: &[Array], body: Body<'_>) {
    for (position, input) in inputs.iter().enumerate() {
        let (dtype, shape) = (input.dtype(), input.shape());
        let shapes = [
            vec![],
            vec![3],
            vec![0; shape.len()],
            vec![1; shape.len()],
            [shape, &[2]].concat(),
        ];
        let dtypes = [DType::Bool, DType::U8, DType::I64, DType::F16, DType::C64];
        for (dtype, shape) in shapes
            .iter()
            .map(|shape| (dtype, &shape[..]))
            .chain(dtypes.map(|dtype| (dtype, shape)))
        {
            let mut inputs = inputs.to_vec();
            inputs[position] =
                Array::from_bits(dtype, shape, vec![0; shape.iter().product()]).unwrap();
            for feed in [Feed::Symbolic, Feed::Constant] {
                let interpreted = build(&inputs, feed, body).map(|graph| {
                    Interpreter::new(graph)
                        .run(0, if feed == Feed::Constant { &[] } else { &inputs })
                });
                assert!(
                    !matches!(
                        interpreted,
                        Ok(Err(tensorlift_interpreter::Error::Fault { .. }))
                    ),
                    "{inputs:?}: {interpreted:?}"
                );
            }
        }
    }
}

pub fn check(name: &str, options: &[&str], body: Body<'_>) {
    let [inputs, expected] = reference(name);
    assert!(!expected.is_empty(), "the reference has no case `{name}`");
    let feeds = if options.contains(&"sized") {
        &[Feed::Sized][..]
    } else {
        &[Feed::Sized, Feed::Symbolic]
    };
    for &feed in feeds.iter().chain([&Feed::Constant]) {
        check_against(&inputs, &expected, feed, body);
    }
    check_misuse(&inputs, body);
    if options.contains(&"smooth") {
        crate::gradients::check(&inputs, feeds, body);
    }
}
