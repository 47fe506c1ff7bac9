//! Identities of scalar functions.

use expect_test::expect;

use crate::{check, check_rounded, check_unchanged};

#[test]
fn neutral_operands_vanish() {
    check(
        "v0: f32[7] = input x
         v1: f32[7] = constant [1.0]
         v2: f32[7] = constant [0.0]
         v3: f32[7] = constant [-0.0]
         v4: f32[7] = constant [-inf]
         v5 = mul v1, v0
         v6 = div v5, v1
         v7 = sub v6, v2
         v8 = add v3, v7
         v9 = max v8, v4
         v10 = neg v9
         v11 = neg v10
         output v11",
        expect![[r#"
            v0: f32[7] = input x
            output v0
        "#]],
    );
}

#[test]
fn false_float_identities_stay() {
    check_unchanged(
        "v0: f32[7] = input x
         v1: f32[7] = constant [0.0]
         v2 = mul v0, v1
         v3 = add v0, v1
         v4 = sub v0, v0
         v5 = div v0, v0
         v6 = equal v0, v0
         v7 = less v0, v1
         v8 = not v7
         v9 = sub v1, v0
         output v2, v3, v4, v5, v6, v8, v9",
    );
}

#[test]
fn integers_have_more_identities() {
    check(
        "v0: i32[n] = input x
         v1: i32[1] = constant [0]
         v2: i32[n] = broadcast v1
         v3 = mul v0, v2
         v4 = sub v0, v0
         v5 = add v0, v4
         v6 = equal v0, v5
         v7 = select v6, v5, v3
         output v3, v7",
        expect![[r#"
            v0: i32[n] = input x
            v1: i32[1] = constant [0]
            v2: i32[n] = broadcast v1
            output v2, v0
        "#]],
    );
}

#[test]
fn integer_division_stays() {
    check_unchanged(
        "v0: i32[11] = input x
         v1: i32[11] = constant [4]
         v2 = div v0, v1
         v3 = mul v2, v1
         output v3",
    );
}

#[test]
fn only_lossless_casts_merge() {
    check(
        "v0: f32[7] = input x
         v1: i8[7] = input y
         v2: f64[7] = cast v0
         v3: f32[7] = cast v2
         v4: f16[7] = cast v0
         v5: f32[7] = cast v4
         v6: i32[7] = cast v1
         v7: f32[7] = cast v6
         v8: u8[7] = cast v7
         output v3, v5, v8",
        expect![[r#"
            v0: f32[7] = input x
            v1: i8[7] = input y
            v2: f16[7] = cast v0
            v3: f32[7] = cast v2
            v4: f32[7] = cast v1
            v5: u8[7] = cast v4
            output v0, v3, v5
        "#]],
    );
}

#[test]
fn a_negated_condition_swaps_the_choices() {
    check(
        "v0: bool[2] = input c
         v1: f32[2] = input x
         v2: f32[2] = input y
         v3 = not v0
         v4 = select v3, v1, v2
         output v4",
        expect![[r#"
            v0: bool[2] = input c
            v1: f32[2] = input x
            v2: f32[2] = input y
            v3: f32[2] = select v0, v2, v1
            output v3
        "#]],
    );
}

#[test]
fn exact_powers_keep_special_cases() {
    check(
        "v0: f32[7] = input x
         v1: f32[7] = constant [2.0]
         v2: f32[7] = constant [0.5]
         v3: f32[7] = constant [-1.0]
         v4: f32[7] = constant [0.0]
         v5 = pow v0, v1
         v6 = pow v5, v2
         v7 = pow v0, v3
         v8 = pow v0, v4
         v9 = pow v0, v2
         output v6, v7, v8, v9",
        expect![[r#"
            v0: f32[7] = input x
            v1: f32[7] = mul v0, v0
            v2: f32[1] = constant [-inf]
            v3: f32[7] = broadcast v2
            v4: bool[7] = equal v1, v3
            v5: f32[1] = constant [inf]
            v6: f32[7] = broadcast v5
            v7: f32[7] = sqrt v1
            v8: f32[7] = abs v7
            v9: f32[7] = select v4, v6, v8
            v10: f32[1] = constant [1.0]
            v11: f32[7] = broadcast v10
            v12: f32[7] = div v11, v0
            v13: bool[7] = equal v0, v3
            v14: f32[7] = sqrt v0
            v15: f32[7] = abs v14
            v16: f32[7] = select v13, v6, v15
            output v9, v12, v11, v16
        "#]],
    );
}

#[test]
fn small_powers_become_products() {
    check_rounded(
        "v0: f32[7] = input x
         v1: f32[7] = constant [3.0]
         v2: f32[7] = constant [4.0]
         v3: f32[7] = constant [-2.0]
         v4 = pow v0, v1
         v5 = pow v0, v2
         v6 = pow v0, v3
         output v4, v5, v6",
        expect![[r#"
            v0: f32[7] = input x
            v1: f32[7] = mul v0, v0
            v2: f32[7] = mul v1, v0
            v3: f32[7] = mul v1, v1
            v4: f32[1] = constant [1.0]
            v5: f32[7] = broadcast v4
            v6: f32[7] = div v5, v0
            v7: f32[7] = mul v6, v6
            output v2, v3, v7
        "#]],
    );
}

#[test]
fn division_by_a_power_of_two_is_a_product() {
    check(
        "v0: f32[7] = input x
         v1: f32[7] = constant [8.0]
         v2: f32[7] = constant [3.0]
         v3: f32[7] = constant [1e-45]
         v4 = div v0, v1
         v5 = div v0, v2
         v6 = div v0, v3
         output v4, v5, v6",
        expect![[r#"
            v0: f32[7] = input x
            v1: f32[7] = constant [3.0]
            v2: f32[7] = constant [1e-45]
            v3: f32[1] = constant [0.125]
            v4: f32[7] = broadcast v3
            v5: f32[7] = mul v0, v4
            v6: f32[7] = div v0, v1
            v7: f32[7] = div v0, v2
            output v5, v6, v7
        "#]],
    );
}

#[test]
fn division_before_a_smooth_function_is_a_product() {
    check_rounded(
        "v0: f32[7] = input x
         v1: f32[7] = constant [1.25]
         v2 = div v0, v1
         v3 = erf v2
         output v3",
        expect![[r#"
            v0: f32[7] = input x
            v1: f32[1] = constant [0.8]
            v2: f32[7] = broadcast v1
            v3: f32[7] = mul v0, v2
            v4: f32[7] = erf v3
            output v4
        "#]],
    );
}

#[test]
fn the_stable_exponent_needs_no_select() {
    check(
        "v0: f32[7] = input x
         v1: f32[7] = constant [0.0]
         v2 = less_equal v1, v0
         v3 = neg v0
         v4 = select v2, v3, v0
         v5 = exp v4
         output v5",
        expect![[r#"
            v0: f32[7] = input x
            v1: f32[7] = abs v0
            v2: f32[7] = neg v1
            v3: f32[7] = exp v2
            output v3
        "#]],
    );
}

#[test]
fn reductions_of_single_elements_vanish() {
    check(
        "v0: f32[7, 1] = input x
         v1 = reduce v0, max, [1]
         v2 = scan v1, sum, 1
         output v2",
        expect![[r#"
            v0: f32[7, 1] = input x
            v1: f32[1, 1] = constant [0.0]
            v2: f32[7, 1] = broadcast v1
            v3: f32[7, 1] = add v0, v2
            output v3
        "#]],
    );
}
