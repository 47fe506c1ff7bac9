//! Printing and parsing.

use expect_test::expect;
use proptest::prelude::*;
use tensorlift_graph::{Array, DType, Graph, Op, Pass, Rebuild};

const EVERY_OP: &str = include_str!("every_op.txt");

#[test]
fn every_operation_round_trips() {
    let graph: Graph = EVERY_OP.parse().unwrap();
    assert_eq!(graph.to_string(), EVERY_OP);
}

#[test]
fn rebuilding_changes_nothing() {
    let graph = Rebuild::new(&EVERY_OP.parse().unwrap()).run();
    graph.verify().unwrap();
    assert_eq!(graph.to_string(), EVERY_OP);
}

#[test]
fn types_and_declarations_may_be_left_out() {
    let text = "\n # A comment.\n v7: f32[n] = input x\n\n v3 = neg v7 # Another.\n v4: i8[3] = constant [1, 2, 3]\n output v3";
    expect![[r"
        v0: f32[n] = input x
        v1: f32[n] = neg v0
        v2: i8[3] = constant [1, 2, ...]
        output v1
    "]]
    .assert_eq(&format!("{:.2}", text.parse::<Graph>().unwrap()));
}

#[test]
fn errors_name_the_line_and_the_cause() {
    let deep = format!("v0: f32[{}", "min(".repeat(1000));
    let pool = |step: usize| format!("v{} = pool v{step}, max, [m], [2], [1]\n", step + 1);
    let pooled = String::from("v0: u8[n] = input x\n") + &String::from_iter((0..99).map(pool));
    let cases = [
        (
            "",
            "line 1: expected an entry point, found the end of the line",
        ),
        (
            "v0: f32[] = input x\n",
            "line 2: expected `output`, found the end of the line",
        ),
        (
            "v0: f31[] = input x",
            "line 1: expected an element type, found `f31[] = input x`",
        ),
        ("\nv0 = neg v1", "line 2: `v1` is not defined"),
        ("v0 = iota", "line 1: `iota` needs a type"),
        (
            "v0 = frobnicate",
            "line 1: `frobnicate` is not an operation",
        ),
        (
            "v0: u8[] = constant [256]",
            "line 1: expected an element of type u8, found `256]`",
        ),
        (
            "v0: u8[3] = constant [1, 2]",
            "line 1: 2 elements do not fill u8[3]",
        ),
        (
            "v0: u8[99999999999] = constant [1]",
            "line 1: 1 elements do not fill u8[99999999999]",
        ),
        (
            "v0: i64[2] = iota\nv0 = neg v0",
            "line 2: `v0` is defined twice",
        ),
        (
            "v0: i64[2] = iota\nv1: i64[3] = neg v0",
            "line 2: the result is i64[2], not i64[3]",
        ),
        (
            "v0: f32[] = input \"x",
            "line 1: the string has no closing quote",
        ),
        (&deep, "line 1: nesting may be at most 64 deep"),
        (
            &format!("v0: u8[{}1] = input x", "1, ".repeat(32)),
            "line 1: a tensor may have at most 32 axes, found 33",
        ),
        (
            &format!("v0: u8[{}1] = dims []", "a + b + 1, ".repeat(9)),
            "line 1: the product of a tensor's extents may have at most 16384 terms",
        ),
        (&pooled, "line 66: nesting may be at most 64 deep"),
    ];
    for (text, message) in cases {
        assert_eq!(text.parse::<Graph>().unwrap_err().to_string(), message);
    }
}

#[test]
fn a_long_chain_of_symbols_needs_no_stack() {
    let declare = |step: usize| format!("symbol s{} in 0..=s{step}\n", step + 1);
    let text = String::from_iter((0..50_000).map(declare)) + "output";
    assert_eq!(text.parse::<Graph>().unwrap().symbols().len(), 50_001);
}

proptest! {
    #![proptest_config(crate::config(400))]

    #[test]
    fn constants_keep_every_bit(dtype in prop::sample::select(DType::ALL), bits in any::<[u64; 4]>()) {
        prop_assume!(dtype != DType::C64);
        let array = Array::from_bits(dtype, &[4], bits).unwrap();
        let mut graph: Graph = "output".parse().unwrap();
        graph.open();
        graph.add(Op::Constant(array.clone()), &[], None).unwrap();
        graph.entries[0].body = graph.close(Vec::new());
        let parsed: Graph = graph.to_string().parse().unwrap();
        prop_assert_eq!(&parsed[parsed.entries[0].body.nodes[0]].op, &Op::Constant(array));
    }

    #[test]
    fn damaged_text_is_refused_or_round_trips(edits in prop::collection::vec(any::<(usize, usize)>(), 1..3)) {
        let mut pieces: Vec<&str> = EVERY_OP.split_inclusive([' ', ',', '[', ']', '\n']).collect();
        for (target, source) in edits {
            let (target, source) = (target % pieces.len(), source % (pieces.len() + 200));
            let odd = ["", "9223372036854775807", "-", "0", "18446744073709551615,", "é"];
            pieces[target] = pieces.get(source).copied().unwrap_or(odd[source % odd.len()]);
        }
        if let Ok(graph) = pieces.concat().parse::<Graph>() {
            let text = graph.to_string();
            prop_assert_eq!(text.parse::<Graph>().unwrap().to_string(), text);
        }
    }
}
