//! Views, pads, concatenations and gathers.

use expect_test::expect;

use crate::{check, check_unchanged};

#[test]
fn adjacent_permutes_merge() {
    check(
        "v0: f32[n, 3, 8] = input x
         v1 = permute v0, [1, 0, 2]
         v2 = permute v1, [0, 2, 1]
         output v2",
        expect![[r#"
            v0: f32[n, 3, 8] = input x
            v1: f32[3, 8, n] = permute v0, [1, 2, 0]
            output v1
        "#]],
    );
}

#[test]
fn a_chain_that_is_one_permute_becomes_it() {
    check(
        "v0: f32[n, m, 3, 4] = input x
         v1: f32[n*m, 3, 4] = reshape v0
         v2 = permute v1, [0, 2, 1]
         v3: f32[n, m, 4, 3] = reshape v2
         output v3",
        expect![[r#"
            v0: f32[n, m, 3, 4] = input x
            v1: f32[n, m, 4, 3] = permute v0, [0, 1, 3, 2]
            output v1
        "#]],
    );
}

#[test]
fn a_chain_that_is_one_reshape_becomes_it() {
    check(
        "v0: f32[n, 6, 4] = input x
         v1 = permute v0, [2, 0, 1]
         v2: f32[2, 2, 6*n] = reshape v1
         v3 = permute v2, [2, 0, 1]
         output v3",
        expect![[r#"
            v0: f32[n, 6, 4] = input x
            v1: f32[6*n, 2, 2] = reshape v0
            output v1
        "#]],
    );
}

#[test]
fn a_longer_chain_takes_three_views() {
    check(
        "v0: f32[n, 12] = input x
         v1: f32[n, 3, 4] = reshape v0
         v2 = permute v1, [1, 0, 2]
         v3: f32[3, n, 2, 2] = reshape v2
         v4 = permute v3, [0, 3, 1, 2]
         v5: f32[6, 2*n] = reshape v4
         output v5",
        expect![[r#"
            v0: f32[n, 12] = input x
            v1: f32[n, 3, 2, 2] = reshape v0
            v2: f32[3, 2, n, 2] = permute v1, [1, 3, 0, 2]
            v3: f32[6, 2*n] = reshape v2
            output v3
        "#]],
    );
}

#[test]
fn a_true_shuffle_stays() {
    check_unchanged(
        "v0: f32[2, 3] = input x
         v1 = permute v0, [1, 0]
         v2: f32[2, 3] = reshape v1
         v3 = permute v2, [1, 0]
         output v3",
    );
}

#[test]
fn slices_compose_and_cancel() {
    check(
        "v0: f32[n, 9] = input x
         v1: f32[n, 4] = slice v0, [n - 1, 1], [-1, 2]
         v2: f32[n, 4] = slice v1, [n - 1, 3], [-1, -1]
         v3: f32[n, 9] = slice v0, [0, 0], [1, 1]
         output v2, v3",
        expect![[r#"
            v0: f32[n, 9] = input x
            v1: f32[n, 4] = slice v0, [0, 7], [1, -2]
            output v1, v0
        "#]],
    );
}

#[test]
fn broadcasts_come_last() {
    check(
        "v0: f32[1, 1, 4] = input x
         v1: f32[3, 5, 4] = broadcast v0
         v2: f32[15, 2, 2] = reshape v1
         v3 = permute v2, [2, 0, 1]
         v4: f32[1, 7, 2] = slice v3, [1, 2, 0], [1, 1, 1]
         v5: f32[6, 10] = reshape v1
         output v4, v5",
        expect![[r#"
            v0: f32[1, 1, 4] = input x
            v1: f32[3, 5, 4] = broadcast v0
            v2: f32[1, 2, 2] = reshape v0
            v3: f32[2, 1, 2] = permute v2, [2, 0, 1]
            v4: f32[1, 1, 2] = slice v3, [1, 0, 0], [1, 1, 1]
            v5: f32[1, 7, 2] = broadcast v4
            v6: f32[6, 10] = reshape v1
            output v5, v6
        "#]],
    );
}

#[test]
fn a_slice_reads_its_part() {
    check(
        "v0: f32[n] = input x
         v1: f32[3] = input y
         v2: f32[0] = constant []
         v3 = concat v0, v2, v1, 0
         v4: f32[2] = slice v3, [n + 1], [1]
         v5: f32[] = constant [0.0]
         v6 = pad v0, v5, [2], [1]
         v7: f32[n] = slice v6, [2], [1]
         output v3, v4, v7",
        expect![[r#"
            v0: f32[n] = input x
            v1: f32[3] = input y
            v2: f32[n + 3] = concat v0, v1, 0
            v3: f32[2] = slice v1, [1], [1]
            output v2, v3, v0
        "#]],
    );
}

#[test]
fn pads_with_one_fill_merge() {
    check(
        "v0: f32[n] = input x
         v1: f32[] = constant [0.0]
         v2: f32[] = constant [1.0]
         v3 = pad v0, v1, [1], [2]
         v4 = pad v3, v1, [3], [n]
         v5 = pad v4, v2, [1], [0]
         output v5",
        expect![[r#"
            v0: f32[n] = input x
            v1: f32[] = constant [0.0]
            v2: f32[] = constant [1.0]
            v3: f32[2*n + 6] = pad v0, v1, [4], [n + 2]
            v4: f32[2*n + 7] = pad v3, v2, [1], [0]
            output v4
        "#]],
    );
}

#[test]
fn evenly_spaced_gathers_are_slices() {
    check(
        "v0: f32[2, 9] = input x
         v1: i64[2, 2] = constant [7, 5, 3, 1]
         v2 = gather v0, v1, 1
         v3: i64[2] = constant [5, 9]
         v4 = gather v0, v3, 1
         output v2, v4",
        expect![[r#"
            v0: f32[2, 9] = input x
            v1: f32[2, 4] = slice v0, [0, 7], [1, -2]
            v2: f32[2, 2, 2] = reshape v1
            v3: i64[2] = constant [5, 9]
            v4: f32[2, 2] = gather v0, v3, 1
            output v2, v4
        "#]],
    );
}

#[test]
fn a_checked_iota_gathers_a_slice() {
    check(
        r#"v0: f32[n] = input x
         v1: f32[5, 2] = input table
         v2: i64[n] = iota
         v3 = gather v1, v2, 0
         require 5 - n, "too long"
         v4: i64[1] = constant [0]
         v5: i64[n] = broadcast v4
         v6 = less v2, v5
         v7 = select v6, v5, v2
         v8: i64[1, n] = reshape v7
         v9 = gather v1, v8, 0
         output v3, v9"#,
        expect![[r#"
            v0: f32[n] = input x
            v1: f32[5, 2] = input table
            v2: i64[n] = iota
            v3: f32[n, 2] = gather v1, v2, 0
            require -n + 5, "too long"
            v4: f32[n, 2] = slice v1, [0, 0], [1, 1]
            v5: f32[1, n, 2] = reshape v4
            output v3, v5
        "#]],
    );
}
