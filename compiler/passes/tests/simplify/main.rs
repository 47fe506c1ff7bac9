//! Golden tests of `simplify`, which also compare results before and after.
#![forbid(unsafe_code)]

mod algebra;
mod constants;
mod control;
mod layers;
mod views;

use expect_test::Expect;
use tensorlift_graph::{Array, DType, Graph};
use tensorlift_interpreter::Interpreter;
use tensorlift_passes::simplify;

/// Results must agree in every bit, but for the payload of a NaN.
#[track_caller]
fn check(text: &str, expected: Expect) {
    expected.assert_eq(&simplified(text, 0.0));
}

/// Finite results may differ by a few last places.
#[track_caller]
fn check_rounded(text: &str, expected: Expect) {
    expected.assert_eq(&simplified(text, 2e-6));
}

#[track_caller]
fn check_unchanged(text: &str) {
    assert_eq!(
        simplified(text, 0.0),
        text.parse::<Graph>().unwrap().to_string()
    );
}

#[track_caller]
fn simplified(text: &str, tolerance: f64) -> String {
    let before: Graph = text.parse().unwrap();
    let after = simplify(&before);
    after.verify().unwrap();
    let mut machines = [&before, &after].map(|graph| Interpreter::new(graph.clone()));
    let mut successes = 0;
    for round in 0..12 {
        let inputs = inputs(&before, round);
        let [expected, found] = machines.each_mut().map(|machine| machine.run(0, &inputs));
        assert_eq!(expected.as_ref().err(), found.as_ref().err(), "{after}");
        assert_eq!(machines[0].states(), machines[1].states());
        successes += usize::from(expected.is_ok());
        for (expected, found) in expected.iter().flatten().zip(found.iter().flatten()) {
            assert!(
                agree(expected, found, tolerance),
                "{expected:?} became {found:?} in\n{after}"
            );
        }
    }
    assert!(successes > 0, "no input passes the graph's checks");
    after.to_string()
}

/// Odd rounds hold special floats.
fn inputs(graph: &Graph, round: usize) -> Vec<Array> {
    const SPECIAL: [f64; 7] = [
        0.0,
        -0.0,
        f64::INFINITY,
        1.0,
        f64::NEG_INFINITY,
        f64::NAN,
        -2.5,
    ];
    let parameters = graph.entries[0].body.parameters.iter().enumerate();
    let input = |(index, &parameter)| {
        let ty = graph.ty(parameter);
        let extent = |id: u32| Some([3, 8, 1, 0, 2][(round + id as usize) % 5]);
        let shape = ty
            .shape
            .iter()
            .map(|dim| dim.evaluate(&|symbol| extent(symbol.id())).unwrap() as usize);
        let shape: Vec<usize> = shape.collect();
        let element = |position: usize| {
            let seed: usize = position * 7 + index * 5 + round;
            ty.dtype.encode(match ty.dtype {
                DType::Bool => ((round >> index) % 2) as f64,
                dtype if dtype.is_integer() => (seed % 11) as f64 - 3.0,
                _ if round % 2 == 1 => SPECIAL[(position + round / 2) % 7],
                _ => (seed % 23) as f64 * 0.17 - 1.9,
            })
        };
        Array::from_bits(ty.dtype, &shape, (0..shape.iter().product()).map(element)).unwrap()
    };
    parameters.map(input).collect()
}

fn agree(expected: &Array, found: &Array, tolerance: f64) -> bool {
    let dtype = expected.dtype();
    let close = |(a, b): (u64, u64)| {
        let (x, y) = (dtype.decode(a), dtype.decode(b));
        a == b
            || (x.is_nan() && y.is_nan())
            || (x - y).abs() < tolerance * x.abs().clamp(1.0, f64::MAX)
    };
    (dtype, expected.shape()) == (found.dtype(), found.shape())
        && expected.bits().zip(found.bits()).all(close)
}
