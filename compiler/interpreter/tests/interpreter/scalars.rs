//! The scalar functions, at their edges.

use crate::check;

#[track_caller]
fn unary(function: &str, x: &str, expected: &str) {
    check(&[x], &format!("{function} v0"), expected);
}

#[track_caller]
fn binary(function: &str, a: &str, b: &str, expected: &str) {
    check(&[a, b], &format!("{function} v0, v1"), expected);
}

#[test]
fn smooth_functions_are_rounded_once() {
    // At one half, from Python's `math`.
    let values = [
        ("sqrt", "0.7071067811865476"),
        ("exp", "1.6487212707001282"),
        ("expm1", "0.6487212707001282"),
        ("log", "-0.6931471805599453"),
        ("log1p", "0.4054651081081644"),
        ("sin", "0.479425538604203"),
        ("cos", "0.8775825618903728"),
        ("tan", "0.5463024898437905"),
        ("asin", "0.5235987755982989"),
        ("acos", "1.0471975511965979"),
        ("atan", "0.4636476090008061"),
        ("sinh", "0.5210953054937474"),
        ("cosh", "1.1276259652063807"),
        ("tanh", "0.46211715726000974"),
        ("asinh", "0.48121182505960347"),
        ("atanh", "0.5493061443340548"),
        ("erf", "0.5204998778130465"),
        ("sigmoid", "0.6224593312018546"),
    ];
    for (function, value) in values {
        unary(function, "f32[] 0.5", &format!("f32[] {value}"));
    }
    unary(
        "acosh",
        "f32[3] 1, 2, -1e30",
        "f32[3] 0, 1.3169578969248166, NaN",
    );
    unary(
        "sigmoid",
        "f32[3] -inf, inf, -100",
        "f32[3] 0, 1, 3.720075976020836e-44",
    );
}

#[test]
fn a_huge_exponent_loses_no_digits() {
    // From Python's `decimal`.
    binary(
        "pow",
        "f64[] 1.0000000447034836",
        "f64[] 8589934592",
        "f64[] 5.8759396044801314e+166",
    );
}

#[test]
fn rounding_keeps_the_sign_of_zero() {
    let x = "f32[4] -0.5, 1.5, 2.5, -2.75";
    unary("round", x, "f32[4] -0, 2, 2, -3");
    unary("floor", x, "f32[4] -1, 1, 2, -3");
    unary("ceil", x, "f32[4] -0, 2, 3, -2");
    unary("trunc", x, "f32[4] -0, 1, 2, -2");
    unary("neg", "f16[2] 0, -1", "f16[2] -0, 1");
    unary("abs", "f64[2] -0, -inf", "f64[2] 0, inf");
}

#[test]
fn nan_spreads_and_compares_false() {
    let (a, b) = ("f32[4] NaN, 1, 2, -0", "f32[4] 1, NaN, 3, 0");
    binary(
        "min",
        "f32[3] NaN, 1, 2",
        "f32[3] 1, NaN, 3",
        "f32[3] NaN, NaN, 2",
    );
    binary(
        "max",
        "f32[3] NaN, 1, 2",
        "f32[3] 1, NaN, 3",
        "f32[3] NaN, NaN, 3",
    );
    binary("less", a, b, "bool[4] false, false, true, false");
    binary("less_equal", a, b, "bool[4] false, false, true, true");
    binary("equal", a, b, "bool[4] false, false, false, true");
    binary(
        "pow",
        "f32[4] NaN, -2, -2, 1",
        "f32[4] 0, 3, 0.5, NaN",
        "f32[4] 1, -8, NaN, 1",
    );
    binary("rem", "f32[2] -5.5, 1", "f32[2] 2, 0", "f32[2] -1.5, NaN");
}

#[test]
fn integers_wrap_and_divide_toward_zero() {
    let (a, b) = ("i8[4] -128, -7, 7, 100", "i8[4] -1, 2, 0, 100");
    binary("add", a, b, "i8[4] 127, -5, 7, -56");
    binary("sub", a, b, "i8[4] -127, -9, 7, 0");
    binary("mul", a, b, "i8[4] -128, -14, 0, 16");
    binary("mul_high", a, b, "i8[4] 0, -1, 0, 39");
    binary("div", a, b, "i8[4] -128, -3, 0, 1");
    binary("rem", a, b, "i8[4] 0, -1, 0, 0");
    binary("shift_left", a, b, "i8[4] 0, -28, 7, 0");
    binary("shift_right", a, b, "i8[4] -1, -2, 7, 0");
    unary("abs", a, "i8[4] -128, 7, 7, 100");
    unary("not", a, "i8[4] 127, 6, -8, -101");
    binary(
        "pow",
        "i32[5] 2, -1, 0, 0, 3",
        "i32[5] -1, -3, -1, 0, 21",
        "i32[5] 0, -1, 0, 1, 1870418611",
    );
    let most = "u64[] 18446744073709551615";
    binary("mul_high", most, most, "u64[] 18446744073709551614");
    binary("less", "u64[] 1", most, "bool[] true");
}

#[test]
fn casts_saturate_wrap_or_round_once() {
    unary(
        "cast",
        "f32[5] NaN, -inf, 1e9, -1.9, 1.9",
        "i8[5] 0, -128, 127, -1, 1",
    );
    unary("cast", "i32[2] 300, -1", "u8[2] 44, 255");
    unary("cast", "f32[3] NaN, -0, 0.25", "bool[3] true, false, true");
    unary("cast", "i32[2] 256, 0", "bool[2] true, false");
    // 2^60 + 2^36 + 1 is just above a tie of `f32`, and exactly on it once rounded to `f64`.
    unary("cast", "i64[] 1152921573326323713", "f32[] 0x5d800001");
    unary("cast", "f32[2] 2049, 65520", "f16[2] 2048, inf");
    unary("bitcast", "f32[] 1", "u32[] 1065353216");
}
