//! Inputs, control flow, checks and states.

use tensorlift_graph::{Array, DType, Graph};
use tensorlift_interpreter::{Interpreter, interpret};

use crate::array;

fn machine(text: &str) -> Interpreter {
    Interpreter::new(text.parse::<Graph>().unwrap())
}

fn run(machine: &mut Interpreter, inputs: &[&str]) -> Result<Vec<Array>, String> {
    let inputs: Vec<Array> = inputs.iter().map(|input| array(input)).collect();
    machine.run(0, &inputs).map_err(|error| error.to_string())
}

#[test]
fn wrong_inputs_are_named() {
    let mut machine =
        machine("symbol n in 1..=3\nv0: f32[n, 2] = input x\nv1: i8[n] = input y\noutput v0");
    let cases: [(&[&str], &str); 5] = [
        (
            &["f32[1, 2] 0"],
            "`main` takes 2 inputs (`x`, `y`), found 1",
        ),
        (
            &["f64[1, 2] 0", "i8[1] 0"],
            "input `x` must be f32[n, 2], found f64[1, 2]",
        ),
        (
            &["f32[1, 3] 0", "i8[1] 0"],
            "input `x` must be f32[n, 2], found f32[1, 3]",
        ),
        (
            &["f32[1, 2] 0", "i8[2] 0"],
            "input `y` must be i8[n] with n = 1, found i8[2]",
        ),
        (
            &["f32[4, 2] 0", "i8[4] 0"],
            "input `x`: `n` must lie in 1..=3, found 4",
        ),
    ];
    for (inputs, message) in cases {
        assert_eq!(run(&mut machine, inputs).unwrap_err(), message);
    }
}

#[test]
fn a_missing_check_is_an_error() {
    let cases = [
        ("v1: i8[4] = reshape v0", "cannot reshape [2] to [4]"),
        ("v1: i8[3] = broadcast v0", "cannot broadcast [2] to [3]"),
        (
            "v1: i8[2] = slice v0, [1], [1] @ \"cut\"",
            "cut: positions 1 to 2 leave an axis of size 2",
        ),
        (
            "v1: i64[n - 3] = iota",
            "`n - 3` must not be negative, found -1",
        ),
        (
            "v1: i64[] = dims [4611686018427387904*n]",
            "`4611686018427387904*n` overflows",
        ),
        (
            "v1: i64[144115188075855872*n] = iota",
            "cannot allocate 2305843009213693952 bytes",
        ),
    ];
    for (node, message) in cases {
        let mut machine = machine(&format!("v0: i8[n] = input x\n{node}\noutput v1"));
        assert_eq!(run(&mut machine, &["i8[2] 0"]).unwrap_err(), message);
    }
}

#[test]
fn a_failed_call_changes_no_state() {
    let mut machine = machine(
        r#"state total: i32[] = [10]
           v0: i32[] = input x
           v1 = read 0
           v2 = add v0, v1
           write v2, 0
           v3 = less v1, v2
           check v3, "the total must grow" @ "sum"
           v4 = read 0
           output v4"#,
    );
    assert_eq!(run(&mut machine, &["i32[] 1"]), Ok(vec![array("i32[] 11")]));
    assert_eq!(
        run(&mut machine, &["i32[] -5"]),
        Err("sum: the total must grow".into())
    );
    assert_eq!(machine.states(), [array("i32[] 11")]);
    let refusal = machine.set_state(0, array("i8[] 0")).unwrap_err();
    assert_eq!(
        refusal.to_string(),
        "state `total` must be i32[], found i8[]"
    );
    machine.reset();
    assert_eq!(machine.states(), [array("i32[] 10")]);
}

#[test]
fn a_loop_grows_stacks_and_stops() {
    let mut machine = machine(
        "v0: bool[] = input go
         v1: i64[1] = constant [7]
         v2: i64[] = constant [2]
         v3 = loop v0, v1, for i in 9, trips t, [w] {
           v4: bool[] = parameter
           v5: i64[w] = parameter
           v6: i64[] = dims [i]
           v7 = less v6, v2
           v8: i64[1] = dims [10*w]
           v9 = concat v5, v8, 0
           yield v7, v9, v6
         }
         v10 = result v3, 1
         v11 = result v3, 2
         output v10, v11",
    );
    let expected = ["i64[4] 7, 10, 20, 30", "i64[3] 0, 1, 2"].map(array);
    assert_eq!(run(&mut machine, &["bool[] true"]).unwrap(), expected);
    assert_eq!(
        run(&mut machine, &["bool[] false"]).unwrap(),
        ["i64[1] 7", "i64[0]"].map(array)
    );
}

#[test]
fn a_branch_binds_its_extents_and_runs_only_its_checks() {
    let mut machine = machine(
        r#"v0: bool[] = input c
           v1: i64[] = input count
           v2 = if v0, [i64[w]], [w] {
             bind v1, n
             v3: i64[n] = iota
             yield v3
           } else {
             v4: i64[1] = reshape v1
             yield v4
           }
           v5: i64[] = dims [w]
           output v5"#,
    );
    assert_eq!(
        run(&mut machine, &["bool[] true", "i64[] 4"]),
        Ok(vec![array("i64[] 4")])
    );
    assert_eq!(
        run(&mut machine, &["bool[] false", "i64[] -4"]),
        Ok(vec![array("i64[] 1")])
    );
    let message = run(&mut machine, &["bool[] true", "i64[] -4"]).unwrap_err();
    assert_eq!(message, "`n` must lie in 0..=2147483647, found -4");
}

#[test]
fn the_observer_sees_each_tensor() {
    let mut seen = Vec::new();
    machine("v0: i8[] = input x\nrequire 1, \"\"\nv1 = neg v0\noutput v1")
        .observe(0, &[array("i8[] 3")], &mut |value, array| {
            seen.push((value.index(), array.clone()))
        })
        .unwrap();
    assert_eq!(seen, [(0, array("i8[] 3")), (2, array("i8[] -3"))]);
}

#[test]
fn complex_ports_hold_pairs() {
    let graph = "v0: f32[n, 2] = input z complex\nv1: f32[n, 2] = slice v0, [0, 1], [1, -1]\noutput v1 as w complex";
    let complex = |pair| Array::from_bytes(DType::C64, &[1], array(pair).bytes().clone()).unwrap();
    let outputs = interpret(&graph.parse().unwrap(), &[complex("f32[2] 1, 2")]);
    assert_eq!(outputs, Ok(vec![complex("f32[2] 2, 1")]));
}

#[test]
fn entropy_is_fresh() {
    let mut machine = machine("v0: u64[2] = entropy\noutput v0");
    assert_ne!(
        run(&mut machine, &[]).unwrap(),
        run(&mut machine, &[]).unwrap()
    );
}
