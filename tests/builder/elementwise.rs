//! Sources, casts and elementwise operators.

use tensorlift::DType;
use tensorlift::builder::{Comparison, Tensor};

fn activations(x: Tensor<'_>) -> [Tensor<'_>; 8] {
    [
        x.relu(),
        x.elu(),
        x.selu(),
        x.softplus(),
        x.log_sigmoid(),
        x.swish(),
        x.mish(),
        x.gelu(),
    ]
}

cases! {
    fill sized smooth: |g, shape, value| g.fill(shape, value);
    zeros_and_ones: |g, x| [g.zeros([2, 0], DType::F32), g.ones(3, DType::Bool), x.zeros_like(), x.ones_like()];
    constants: |g| [g.constant([[1, 2], [3, 4]]), g.constant([0.5]), g.constant_as(7, DType::U8), g.constant([true, false]), g.constant_as(0.1, DType::F64)];
    range_of_constants: |g| [g.range_to(4), g.range(5, 0, -2), g.range(3, 1, 1), g.range(0.5, 2, 0.5)];
    range_of_integers: |g, start, limit, delta| g.range(start, limit, delta);
    range_without_overflow: |g, start, limit, delta| g.range(start, limit, delta);
    range_of_floats: |g, start, limit, delta| g.range(start, limit, delta);
    range_of_extents: |g, x| g.range(x.dim(1), x.dim(0), 2);
    shape_queries: |_, x| [x.shape_tensor(), x.rank_tensor(), x.size_tensor()];
    one_hot: |_, x| [x.one_hot(3), x.one_hot_with(3, 0, 5, -1)];
    cast_floats: |_, x| [x.to_i32(), x.to_bool(), x.to_bf16(), x.cast(DType::F16), x.to_f64(), x.cast(DType::U8)];
    cast_integers: |_, x| [x.cast(DType::U8), x.to_i64(), x.to_f32(), x.to_bool().to_f32(), x.cast(DType::C64)];
    cast_complex: |_, z| [z.to_f32(), z.to_i32(), z.to_bool()];
    complex_parts: |_, a, b| [a.complex(b), a.complex(b).real(), a.complex(b).imag()];
    complex_arithmetic: |_, a, b| [a + b, a - b, a * b, a / b, -a, a.square(), a.abs(), a.pow(b), a.equal(b), a * 2];
    complex_extremes: |_, z| [z.abs(), z.pow(0), z.pow(0.5)];
    complex_folds: |_, a, b| [a.matmul(b), a.reduce_sum(0), a.reduce_prod(1), a.reduce_mean(..), a.cumsum(1), a.cumprod(1)];
    complex_movement: |_, z, i| [z.transpose(..), z.gather(i, 1), z.concat(z, 0), z.pad([[0, 0], [1, 0]], 1), z.reverse(1), z.select(z.real().greater(0), 0)];

    neg smooth: |_, x| -x;
    square smooth: |_, x| x.square();
    abs smooth: |_, x| x.abs();
    sign smooth: |_, x| x.sign();
    floor smooth: |_, x| x.floor();
    ceil smooth: |_, x| x.ceil();
    round smooth: |_, x| x.round();
    reciprocal smooth: |_, x| x.reciprocal();
    sqrt smooth: |_, x| x.sqrt();
    rsqrt smooth: |_, x| x.rsqrt();
    exp smooth: |_, x| x.exp();
    expm1 smooth: |_, x| x.expm1();
    log smooth: |_, x| x.log();
    log1p smooth: |_, x| x.log1p();
    sin smooth: |_, x| x.sin();
    cos smooth: |_, x| x.cos();
    tan smooth: |_, x| x.tan();
    asin smooth: |_, x| x.asin();
    acos smooth: |_, x| x.acos();
    atan smooth: |_, x| x.atan();
    sinh smooth: |_, x| x.sinh();
    cosh smooth: |_, x| x.cosh();
    tanh smooth: |_, x| x.tanh();
    asinh smooth: |_, x| x.asinh();
    acosh smooth: |_, x| x.acosh();
    atanh smooth: |_, x| x.atanh();
    erf smooth: |_, x| x.erf();
    sigmoid smooth: |_, x| x.sigmoid();
    relu smooth: |_, x| x.relu();
    elu smooth: |_, x| x.elu();
    selu smooth: |_, x| x.selu();
    softplus smooth: |_, x| x.softplus();
    log_sigmoid smooth: |_, x| x.log_sigmoid();
    swish smooth: |_, x| x.swish();
    mish smooth: |_, x| x.mish();
    gelu smooth: |_, x| x.gelu();
    activations_at_extremes: |_, x| activations(x);
    activations_in_f16: |_, x| activations(x);
    rounding_ties: |_, x| [x.round(), x.round_half_up()];
    integer_unary: |_, x| [x.floor(), x.ceil(), x.round(), x.round_half_up(), x.sign(), x.abs(), x.relu(), x.step(-7)];
    near_zero: |_, x| [x.expm1() / x, x.log1p() / x];
    nan_stays: |_, x| [x.sign(), x.clip(0, 1), x.step(0.5), x.relu()];
    scaled_pow smooth: |_, x| x.scaled_pow(2.0, 1.0, 1.5);
    scaled_exp smooth: |_, x| [x.scaled_exp(Some(3.0), 2.0, 1.0), x.scaled_exp(None, 1.0, 0.0), x.scaled_exp(Some(-1.0), 1.0, 1.0)];
    clip smooth: |_, x| [x.clip(-1, 0.5), x.relu_max(0.7)];
    leaky_relu smooth: |_, x| x.leaky_relu(0.2);
    prelu smooth: |_, x, alpha| x.prelu(alpha);
    swish_with_beta smooth: |_, x| x.swish_with(1.7);
    identities: |_, x| [x.identity(), x.stop_gradient()];

    add smooth: |_, a, b| a + b;
    sub smooth: |_, a, b| a - b;
    mul smooth: |_, a, b| a * b;
    div smooth: |_, a, b| a / b;
    pow smooth: |_, a, b| a.pow(b);
    maximum smooth: |_, a, b| a.maximum(b);
    minimum smooth: |_, a, b| a.minimum(b);
    squared_difference smooth: |_, a, b| a.squared_difference(b);
    float_division smooth: |_, a, b| [a.floor_div(b), a.floor_mod(b), a % b];
    integer_division: |_, a, b| [a / b, a.floor_div(b), a.floor_mod(b), a % b];
    true_div: |_, a, b| [a.true_div(b), a.cast(DType::I16).true_div(b.cast(DType::I16))];
    div_no_nan: |_, a, b| a.div_no_nan(b);
    integer_powers: |g, a, b| [a.pow(b), (b % 4).pow(3), a.pow(g.constant(3))];
    integers_wrap: |_, a, b| [a + b, a * b];
    comparisons: |_, a, b| [a.equal(b), a.not_equal(b), a.less(b), a.less_equal(b), a.greater(b), a.greater_equal(b), a.maximum(b), a.minimum(b)];
    logic: |_, a, b| [a & b, a | b, a ^ b, !a, true | a, a.equal(b)];
    literals smooth: |_, x| [1 - x, x / 2, 2.5 * x, 7 % x, x + [1, 2, 3]];
    strict_forms: |_, a, b| [
        a.add_strict(b), a.sub_strict(b), a.mul_strict(b), a.div_strict(b), a.pow_strict(b),
        a.floor_mod_strict(b), a.minimum_strict(b), a.maximum_strict(b), a.squared_difference_strict(b),
        a.equal_strict(b), a.not_equal_strict(b), a.less_strict(b), a.less_equal_strict(b),
        a.greater_strict(b), a.greater_equal_strict(b),
    ];
    select smooth: |_, condition, a, b| a.select(condition, b);
    select_ignores_nan: |g, x| g.select(x.less(0), 0, x.sqrt());
    select_rows smooth: |_, condition, a, b| a.select_rows(condition, b);
    add_n smooth: |g, a, b, c| g.add_n(&[a, b, c]);
    accumulate_n: |g, a, b| g.accumulate_n(&[a, b, a], Some([2, 3].into()), Some(DType::F32));
    check_items: |_, a, b| (
        [Comparison::Equal, Comparison::Greater, Comparison::GreaterEqual].map(|how| a.check(b, how)),
        a.narrow(1, 0, 0).check(b.narrow(1, 0, 0), Comparison::Greater),
    );
    broadcast_to_nothing smooth: |_, a, b| a + b;
}
