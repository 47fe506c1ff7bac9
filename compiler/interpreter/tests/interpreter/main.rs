//! Tests of the interpreter and the constant folder. Expected values are worked out by hand.
#![forbid(unsafe_code)]

mod calls;
mod fold;
mod primitives;
mod scalars;

use tensorlift_graph::{Array, Graph};
use tensorlift_interpreter::interpret;

/// The array spelled like `f32[2] 1, 2`.
fn array(text: &str) -> Array {
    let graph: Graph = format!("v0: {}\noutput v0", constant(text))
        .parse()
        .unwrap();
    tensorlift_interpreter::constant(&graph, graph.entries[0].body.results[0]).unwrap()
}

fn constant(text: &str) -> String {
    let (ty, elements) = text.split_once(']').unwrap();
    format!("{ty}] = constant [{elements}]")
}

/// Applies `operation` to constants, which are called `v0`, `v1` and so on.
#[track_caller]
fn check(operands: &[&str], operation: &str, expected: &str) {
    let mut text = String::new();
    for (position, operand) in operands.iter().enumerate() {
        text += &format!("v{position}: {}\n", constant(operand));
    }
    let ty = expected.split_once(']').unwrap().0;
    text += &format!("v9: {ty}] = {operation}\noutput v9");
    let found = interpret(&text.parse().unwrap(), &[]).unwrap().remove(0);
    let canonical = |array: &Array| -> Vec<Option<u64>> {
        let bits = array.bits();
        bits.map(|bits| (!array.dtype().decode(bits).is_nan()).then_some(bits))
            .collect()
    };
    assert_eq!(
        canonical(&found),
        canonical(&array(expected)),
        "{operation} gave {found:?}"
    );
}
