//! What the folder folds, and what it leaves.

use tensorlift_graph::{Graph, Op};
use tensorlift_interpreter::{fold, interpret};

use crate::array;

/// Folds the last of `nodes`, which may use the extents `n` and `m`.
fn folded(nodes: &str) -> Option<Op> {
    let graph: Graph = format!("v0: u8[n, m] = input x\n{nodes}\noutput")
        .parse()
        .unwrap();
    let node = &graph[graph.values().next_back().unwrap()];
    fold(&graph, &node.op, &node.operands, &node.ty)
}

#[track_caller]
fn check(nodes: &str, expected: Option<&str>) {
    let found = folded(nodes).map(|op| match op {
        Op::Dims { values, .. } => format!("{values:?}"),
        Op::Constant(array) => format!(
            "{:?}",
            array
                .bits()
                .map(|bits| array.dtype().decode(bits))
                .collect::<Vec<_>>()
        ),
        other => panic!("{other:?} is not a constant"),
    });
    assert_eq!(found.as_deref(), expected);
}

#[test]
fn symbolic_elements_move() {
    let shape = "v1: i64[3] = dims [n, 4, m]\nv2: i64[2] = constant [2, 1]\n";
    check(&format!("{shape}v3 = gather v1, v2, 0"), Some("[m, 4]"));
    check(
        &format!("{shape}v3 = concat v2, v1, 0"),
        Some("[2, 1, n, 4, m]"),
    );
    check(
        &format!("{shape}v3: i64[1] = slice v1, [1], [1]"),
        Some("[4.0]"),
    );
    check(
        &format!("{shape}v3 = reduce v1, product, [0]"),
        Some("[4*n*m]"),
    );
    check(
        "v1: i64[n] = iota\nv2: i64[1] = slice v1, [n - 1], [1]",
        Some("[n - 1]"),
    );
}

#[test]
fn what_may_wrap_or_is_undecided_stays() {
    check("v1: i64[] = dims [n]\nv2: i32[] = cast v1", Some("[n]"));
    check("v1: i64[] = dims [n]\nv2: i16[] = cast v1", None);
    check("v1: i32[] = dims [n]\nv2 = add v1, v1", None);
    check(
        "v1: i64[] = dims [n]\nv2: i64[] = constant [9223372036854775807]\nv3 = add v1, v2",
        None,
    );
    check(
        "v1: i64[] = dims [n]\nv2: i64[] = constant [1]\nv3 = equal v1, v2",
        None,
    );
    check(
        "v1: i64[] = dims [n]\nv2: i64[] = constant [-1]\nv3 = equal v1, v2",
        Some("[0.0]"),
    );
}

#[test]
fn symbolic_arithmetic_agrees_with_evaluation() {
    let dims = ["n", "m", "n - 3", "-2*m", "n*m + 1", "0", "-1", "3"];
    let functions = [
        "add",
        "sub",
        "mul",
        "div",
        "rem",
        "min",
        "max",
        "less",
        "less_equal",
        "equal",
    ];
    let mut count = 0;
    for (a, b) in dims.iter().flat_map(|a| dims.iter().map(move |b| (a, b))) {
        for function in functions {
            let nodes =
                format!("v1: i64[] = dims [{a}]\nv2: i64[] = dims [{b}]\nv3 = {function} v1, v2");
            let Some(Op::Dims { ty, values }) = folded(&nodes) else {
                continue;
            };
            let text = format!(
                "v0: u8[n, m] = input x\n{nodes}\nv4: {ty} = dims {values:?}\noutput v3, v4"
            );
            let graph = text.parse().unwrap();
            for shape in ["0, 0", "1, 0", "0, 2", "2, 1", "8, 3"] {
                let outputs = interpret(&graph, &[array(&format!("u8[{shape}] 0"))]).unwrap();
                assert_eq!(outputs[0], outputs[1], "at {shape}:\n{text}");
            }
            count += 1;
        }
    }
    assert!(count > 250, "only {count} were folded");
}

#[test]
fn weights_are_read_through_views_but_not_copied_by_them() {
    let weights = "v1: f32[100, 200] = constant [3]\nv2 = permute v1, [1, 0]\n";
    assert_eq!(folded(weights), None);
    let scale = "v3: f32[1, 1] = constant [2]\nv4: f32[200, 100] = broadcast v3\n";
    assert_eq!(folded(scale), None);
    assert_eq!(folded(&format!("{scale}v5 = neg v4")), None);
    let product = folded(&format!("{weights}{scale}v5 = mul v2, v4"));
    assert_eq!(product, Some(Op::Constant(array("f32[200, 100] 6"))));
    assert_eq!(
        folded("v1: f32[999, 1] = constant [1]\nv2 = permute v1, [1, 0]\nv3 = contract v1, v2"),
        None
    );
}

#[test]
fn packed_weights_are_not_unpacked() {
    let nodes = "v1: i32[5000, 1] = constant [33]
         v2: i32[1, 2] = constant [0, 4]
         v3: i32[5000, 2] = broadcast v1
         v4: i32[5000, 2] = broadcast v2
         v5 = shift_right v3, v4";
    assert_eq!(folded(nodes), None);
}
