//! Folding, sharing and removal of dead nodes.

use expect_test::expect;

use crate::{check, check_unchanged};

#[test]
fn constants_fold_and_equal_nodes_merge() {
    check(
        "v0: f32[2] = input x
         v1: f32[2] = constant [1.0, 2.0]
         v2: f32[2] = constant [2.0, 4.0]
         v3 = add v1, v1
         v4 = mul v0, v2
         v5 = mul v0, v3
         v6 = exp v5
         v7 = sub v4, v5
         output v7",
        expect![[r#"
            v0: f32[2] = input x
            v1: f32[2] = constant [2.0, 4.0]
            v2: f32[2] = mul v0, v1
            v3: f32[2] = sub v2, v2
            output v3
        "#]],
    );
}

#[test]
fn shape_arithmetic_folds_with_symbols() {
    check(
        "v0: f32[n, m, 6] = input x
         v1: i64[3] = dims [n, m, 6]
         v2: i64[2] = constant [2, 0]
         v3 = gather v1, v2, 0
         v4 = reduce v1, product, [0]
         v5 = concat v3, v4, 0
         v6: i64[3] = constant [3]
         v7 = div v5, v6
         v8: i64[3] = constant [-1]
         v9 = equal v7, v8
         v10 = select v9, v6, v7
         output v10",
        expect![[r#"
            v0: f32[n, m, 6] = input x
            v1: i64[3] = dims [2, div(n, 3), 2*n*m]
            output v1
        "#]],
    );
}

#[test]
fn a_map_of_broadcasts_is_computed_once() {
    check(
        "v0: f32[n, 2] = input x
         v1: f32[1, 2] = input y
         v2: f32[1, 1] = constant [4.0]
         v3: f32[n, 2] = broadcast v1
         v4: f32[n, 2] = broadcast v2
         v5 = sqrt v4
         v6 = mul v3, v5
         v7 = add v0, v6
         output v7",
        expect![[r#"
            v0: f32[n, 2] = input x
            v1: f32[1, 2] = input y
            v2: f32[1, 1] = constant [2.0]
            v3: f32[1, 2] = broadcast v2
            v4: f32[1, 2] = mul v1, v3
            v5: f32[n, 2] = broadcast v4
            v6: f32[n, 2] = add v0, v5
            output v6
        "#]],
    );
}

#[test]
fn a_small_constant_is_not_expanded() {
    check_unchanged(
        "v0: f32[1, 2] = constant [1.0, 2.0]
         v1: f32[5000, 2] = broadcast v0
         output v1",
    );
}

#[test]
fn a_long_chain_needs_no_deep_recursion() {
    let steps = [
        "neg v#",
        "mul v#, v1",
        "permute v#, [1, 0]",
        "neg v#",
        "add v#, v1",
    ];
    let mut text =
        "v0: f32[2, 2] = input x\nv1: f32[2, 2] = constant [0.5]\nv2 = exp v0\n".to_owned();
    for (step, last) in steps.iter().cycle().zip(2..20_002) {
        text += &format!("v{} = {}\n", last + 1, step.replace('#', &last.to_string()));
    }
    let graph = tensorlift_passes::simplify(&(text + "output v20002").parse().unwrap());
    graph.verify().unwrap();
    assert_eq!(graph.values().len(), 20_003);
}
