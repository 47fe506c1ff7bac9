//! Branches, loops, checks and states.

use expect_test::expect;

use crate::{check, check_unchanged};

#[test]
fn provable_and_repeated_checks_go() {
    check(
        r#"v0: f32[n] = input x
         v1: bool[] = input c
         v2: bool[] = constant [true]
         check v2, "always"
         check v1, "first"
         check v1, "second"
         require n, "always"
         require n - 2, "two"
         require n - 1, "implied"
         require n - 3, "three"
         output v0"#,
        expect![[r#"
            v0: f32[n] = input x
            v1: bool[] = input c
            check v1, "first"
            require n - 2, "two"
            require n - 3, "three"
            output v0
        "#]],
    );
}

#[test]
fn what_a_branch_knows_stays_in_it() {
    check_unchanged(
        r#"v0: f32[n] = input x
         v1: bool[] = input c
         v2 = if v1, [f32[n]], [] {
           require n - 1, "inside"
           v3 = exp v0
           yield v3
         } else {
           v4 = exp v0
           yield v4
         }
         v5 = result v2, 0
         require n - 1, "outside"
         v6 = exp v0
         output v5, v6"#,
    );
}

#[test]
fn a_constant_branch_is_inlined() {
    check(
        r#"v0: f32[n] = input x
         v1: bool[] = constant [false]
         v2 = if v1, [f32[w], f32[n]], [w] {
           require -1, "never runs"
           yield v0, v0
         } else {
           v3 = concat v0, v0, 0
           v4 = neg v0
           yield v3, v4
         }
         v5 = result v2, 0
         v6 = result v2, 1
         output v5, v6"#,
        expect![[r#"
            v0: f32[n] = input x
            v1: f32[2*n] = concat v0, v0, 0
            v2: f32[n] = neg v0
            v3: i64[] = dims [2*n]
            bind v3, w
            v4: f32[w] = reshape v1
            output v4, v2
        "#]],
    );
}

#[test]
fn unused_results_go_but_effects_stay() {
    check(
        "state last: f32[] = [0.0]
         v0: f32[] = input x
         v1: bool[] = input c
         v2 = if v1, [f32[], f32[]], [] {
           v3 = exp v0
           write v0, 0
           yield v3, v0
         } else {
           v4 = neg v0
           yield v0, v4
         }
         v5 = result v2, 1
         v6 = loop v0, v0, v0, for i in 3, [] {
           v7: f32[] = parameter
           v8: f32[] = parameter
           v9: f32[] = parameter
           v10 = sin v7
           v11 = cos v8
           v12 = add v8, v9
           yield v10, v11, v12, v10
         }
         v13 = result v6, 2
         output v5, v13",
        expect![[r#"
            state last: f32[] = [0.0]
            v0: f32[] = input x
            v1: bool[] = input c
            v2 = if v1, [f32[]], [] {
              write v0, 0
              yield v0
            } else {
              v3: f32[] = neg v0
              yield v3
            }
            v4: f32[] = result v2, 0
            v5 = loop v0, v0, for i in 3, [] {
              v6: f32[] = parameter
              v7: f32[] = parameter
              v8: f32[] = cos v6
              v9: f32[] = add v6, v7
              yield v8, v9
            }
            v10: f32[] = result v5, 1
            output v4, v10
        "#]],
    );
}

#[test]
fn a_result_whose_extent_is_used_stays() {
    check_unchanged(
        "v0: f32[n] = input x
         v1 = loop v0, for i in 2, [w] {
           v2: f32[w] = parameter
           v3 = concat v2, v2, 0
           yield v3
         }
         v4: i64[] = dims [w]
         output v4",
    );
}

#[test]
fn invariant_work_leaves_a_loop_unless_it_needs_a_check() {
    check(
        r#"v0: f32[n] = input x
         v1: f32[m] = input y
         v2 = loop v0, v0, for i in m, [] {
           v3: f32[n] = parameter
           v4: f32[n] = parameter
           v5 = exp v4
           v6 = add v3, v5
           require n - 2, "too short"
           v7: f32[1] = slice v0, [1], [1]
           v8: f32[1] = slice v1, [i], [1]
           v9 = mul v7, v8
           yield v6, v4, v9
         }
         v10 = result v2, 0
         v11 = result v2, 1
         v12 = result v2, 2
         output v10, v11, v12"#,
        expect![[r#"
            v0: f32[n] = input x
            v1: f32[m] = input y
            v2: f32[n] = exp v0
            v3 = loop v0, for i in m, [] {
              v4: f32[n] = parameter
              v5: f32[n] = add v4, v2
              require n - 2, "too short"
              v6: f32[1] = slice v0, [1], [1]
              v7: f32[1] = slice v1, [i], [1]
              v8: f32[1] = mul v6, v7
              yield v5, v8
            }
            v9: f32[n] = result v3, 0
            v10: f32[m, 1] = result v3, 1
            output v9, v0, v10
        "#]],
    );
}
