//! Batch norm, one-hot products, filters and softmax.

use expect_test::expect;

use crate::{check, check_rounded, check_unchanged};

#[test]
fn batch_norm_is_one_multiply_add() {
    check_rounded(
        "v0: f32[n, 2, 3] = input x
         v1: f32[1, 2, 1] = constant [0.5, -3.0]
         v2: f32[1, 2, 1] = constant [2.0, 0.5]
         v3: f32[1, 2, 1] = constant [1.0, -1.0]
         v4: f32[n, 2, 3] = broadcast v1
         v5: f32[n, 2, 3] = broadcast v2
         v6: f32[n, 2, 3] = broadcast v3
         v7 = sub v0, v4
         v8 = div v7, v5
         v9 = add v8, v6
         output v9",
        expect![[r#"
            v0: f32[n, 2, 3] = input x
            v1: f32[1, 2, 1] = constant [0.5, 2.0]
            v2: f32[n, 2, 3] = broadcast v1
            v3: f32[1, 2, 1] = constant [0.75, 5.0]
            v4: f32[n, 2, 3] = broadcast v3
            v5: f32[n, 2, 3] = mul_add v0, v2, v4
            output v5
        "#]],
    );
}

#[test]
fn a_large_mean_is_subtracted_first() {
    check_rounded(
        "v0: f32[n, 2, 3] = input x
         v1: f32[1, 2, 1] = constant [10000.0, 0.0]
         v2: f32[1, 2, 1] = constant [2.0, 0.5]
         v3: f32[1, 2, 1] = constant [1.0, -1.0]
         v4: f32[n, 2, 3] = broadcast v1
         v5: f32[n, 2, 3] = broadcast v2
         v6: f32[n, 2, 3] = broadcast v3
         v7 = sub v0, v4
         v8 = div v7, v5
         v9 = add v8, v6
         output v9",
        expect![[r#"
            v0: f32[n, 2, 3] = input x
            v1: f32[1, 2, 1] = constant [10000.0, 0.0]
            v2: f32[1, 2, 1] = constant [1.0, -1.0]
            v3: f32[n, 2, 3] = broadcast v1
            v4: f32[n, 2, 3] = broadcast v2
            v5: f32[n, 2, 3] = sub v0, v3
            v6: f32[1, 2, 1] = constant [0.5, 2.0]
            v7: f32[n, 2, 3] = broadcast v6
            v8: f32[n, 2, 3] = mul_add v5, v7, v4
            output v8
        "#]],
    );
}

#[test]
fn steps_before_rounding_stay() {
    check_unchanged(
        "v0: f32[n, 2, 3] = input x
         v1: f32[1, 2, 1] = constant [0.5, -3.0]
         v2: f32[1, 2, 1] = constant [2.0, 0.5]
         v3: f32[1, 2, 1] = constant [1.0, -1.0]
         v4: f32[n, 2, 3] = broadcast v1
         v5: f32[n, 2, 3] = broadcast v2
         v6: f32[n, 2, 3] = broadcast v3
         v7 = sub v0, v4
         v8 = div v7, v5
         v9 = add v8, v6
         v10 = round v9
         output v10",
    );
}

#[test]
fn batch_norm_goes_into_a_copy_of_shared_weights() {
    check_rounded(
        r#"v20: f32[n, 1, 4] = input x
         v21: f32[2, 1, 2] = constant [1.0, 2.0, 3.0, 4.0]
         v22 = convolve v20, v21, [2], [1], 1
         v0 = convolve v20, v21, [1], [1], 1 @ "convolution"
         v1: f32[1, 2, 1] = constant [0.5, -3.0]
         v2: f32[1, 2, 1] = constant [2.0, 0.5]
         v3: f32[1, 2, 1] = constant [1.0, -1.0]
         v4: f32[n, 2, 3] = broadcast v1
         v5: f32[n, 2, 3] = broadcast v2
         v6: f32[n, 2, 3] = broadcast v3
         v7 = sub v0, v4
         v8 = div v7, v5
         v9 = add v8, v6
         output v9, v22"#,
        expect![[r#"
            v0: f32[n, 1, 4] = input x
            v1: f32[2, 1, 2] = constant [1.0, 2.0, 3.0, 4.0]
            v2: f32[n, 2, 2] = convolve v0, v1, [2], [1], 1
            v3: f32[2, 1, 2] = constant [0.5, 1.0, 6.0, 8.0]
            v4: f32[n, 2, 3] = convolve v0, v3, [1], [1], 1 @ "convolution"
            v5: f32[1, 2, 1] = constant [0.75, 5.0]
            v6: f32[n, 2, 3] = broadcast v5
            v7: f32[n, 2, 3] = add v4, v6
            output v7, v2
        "#]],
    );
}

#[test]
fn a_product_that_is_also_an_output_keeps_its_weights() {
    check_rounded(
        "v20: f32[n, 1, 4] = input x
         v21: f32[2, 1, 2] = constant [1.0, 2.0, 3.0, 4.0]
         v0 = convolve v20, v21, [1], [1], 1
         v1: f32[1, 2, 1] = constant [0.5, -3.0]
         v2: f32[1, 2, 1] = constant [2.0, 0.5]
         v3: f32[1, 2, 1] = constant [1.0, -1.0]
         v4: f32[n, 2, 3] = broadcast v1
         v5: f32[n, 2, 3] = broadcast v2
         v6: f32[n, 2, 3] = broadcast v3
         v7 = sub v0, v4
         v8 = div v7, v5
         v9 = add v8, v6
         output v9, v0",
        expect![[r#"
            v0: f32[n, 1, 4] = input x
            v1: f32[2, 1, 2] = constant [1.0, 2.0, 3.0, 4.0]
            v2: f32[n, 2, 3] = convolve v0, v1, [1], [1], 1
            v3: f32[1, 2, 1] = constant [0.5, 2.0]
            v4: f32[n, 2, 3] = broadcast v3
            v5: f32[1, 2, 1] = constant [0.75, 5.0]
            v6: f32[n, 2, 3] = broadcast v5
            v7: f32[n, 2, 3] = mul_add v2, v4, v6
            output v7, v2
        "#]],
    );
}

#[test]
fn a_bias_and_a_scale_go_into_a_matrix() {
    check_rounded(
        "v0: f32[n, 2] = input x
         v1: f32[2, 2] = constant [1.0, 2.0, 3.0, 4.0]
         v2 = contract v0, v1
         v3: f32[1, 2] = constant [0.5, -2.0]
         v4: f32[n, 2] = broadcast v3
         v5 = add v4, v2
         v6 = mul v5, v4
         output v6",
        expect![[r#"
            v0: f32[n, 2] = input x
            v1: f32[2, 2] = constant [0.5, -4.0, 1.5, -8.0]
            v2: f32[n, 2] = contract v0, v1
            v3: f32[1, 2] = constant [0.25, 4.0]
            v4: f32[n, 2] = broadcast v3
            v5: f32[n, 2] = add v2, v4
            output v5
        "#]],
    );
}

#[test]
fn one_hot_rows_are_gathered() {
    check(
        "v0: i32[n, 1] = input x
         v1: i32[1, 3] = constant [0, 1, 2]
         v2: i32[n, 3] = broadcast v0
         v3: i32[n, 3] = broadcast v1
         v4 = equal v2, v3
         v5: f32[n, 3] = cast v4
         v6: f32[3, 2] = constant [1.0, -0.0, 3.0, 4.0, 5.0, 6.0]
         v7 = contract v5, v6
         v8: f32[3, 1] = constant [1.0, inf, 2.0]
         v9 = contract v5, v8
         output v7, v9",
        expect![[r#"
            v0: i32[n, 1] = input x
            v1: i32[1, 3] = constant [0, 1, 2]
            v2: i32[n, 3] = broadcast v0
            v3: i32[n, 3] = broadcast v1
            v4: bool[n, 3] = equal v2, v3
            v5: f32[n, 3] = cast v4
            v6: f32[5, 2] = constant [0.0, 0.0, 1.0, 0.0, 3.0, 4.0, 5.0, 6.0, 0.0, 0.0]
            v7: i64[n, 1] = cast v0
            v8: i64[1, 1] = constant [1]
            v9: i64[n, 1] = broadcast v8
            v10: i64[n, 1] = add v7, v9
            v11: i64[n] = reshape v10
            v12: f32[n, 2] = gather v6, v11, 0
            v13: f32[3, 1] = constant [1.0, inf, 2.0]
            v14: f32[n, 1] = contract v5, v13
            output v12, v14
        "#]],
    );
}

#[test]
fn taps_that_see_only_padding_go() {
    check(
        "v0: f32[n, 1, 1, 2] = input x
         v1: f32[] = constant [0.0]
         v2 = pad v0, v1, [0, 0, 1, 1], [0, 0, 1, 1]
         v3: f32[1, 1, 3, 3] = constant [1.0, 2.0, 3.0, 4.0, 8.0, 16.0, 7.0, 8.0, 9.0]
         v4 = convolve v2, v3, [1, 2], [1, 1], 1
         output v4",
        expect![[r#"
            v0: f32[n, 1, 1, 2] = input x
            v1: f32[1, 1, 1, 2] = constant [8.0, 16.0]
            v2: f32[n, 1, 1, 1] = convolve v0, v1, [1, 2], [1, 1], 1
            output v2
        "#]],
    );
}

#[test]
fn an_infinite_tap_stays() {
    check_unchanged(
        "v0: f32[n, 1, 1] = input x
         v1: f32[] = constant [0.0]
         v2 = pad v0, v1, [0, 0, 1], [0, 0, 0]
         v3: f32[1, 1, 2] = constant [inf, 2.0]
         v4 = convolve v2, v3, [1], [1], 1
         output v4",
    );
}

#[test]
fn scores_are_scaled_by_a_product_and_softmax_keeps_its_form() {
    check_rounded(
        "v0: f32[2, 3] = input scores
         v1: f32[2, 3] = input mask
         v2: f32[2, 3] = constant [5.0]
         v3 = div v0, v2
         v4 = add v3, v1
         v5 = reduce v4, max, [1]
         v6: f32[2, 3] = broadcast v5
         v7 = sub v4, v6
         v8 = exp v7
         v9 = reduce v8, sum, [1]
         v10: f32[2, 3] = broadcast v9
         v11 = div v8, v10
         output v11",
        expect![[r#"
            v0: f32[2, 3] = input scores
            v1: f32[2, 3] = input mask
            v2: f32[1, 1] = constant [0.2]
            v3: f32[2, 3] = broadcast v2
            v4: f32[2, 3] = mul v0, v3
            v5: f32[2, 3] = add v4, v1
            v6: f32[2, 1] = reduce v5, max, [1]
            v7: f32[2, 3] = broadcast v6
            v8: f32[2, 3] = sub v5, v7
            v9: f32[2, 3] = exp v8
            v10: f32[2, 1] = reduce v9, sum, [1]
            v11: f32[2, 3] = broadcast v10
            v12: f32[2, 3] = div v9, v11
            output v12
        "#]],
    );
}
