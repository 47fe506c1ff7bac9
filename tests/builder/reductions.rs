//! Reductions, scans and matrix products.

use tensorlift::DType;
use tensorlift::builder::{ArgOptions, Cumulative, Masked, Matmul, Monoid, Norm, keep_dims};
use tensorlift::graph::Op;

const EXCLUSIVE: Cumulative = Cumulative {
    exclusive: true,
    reverse: false,
};
const LATER: Cumulative = Cumulative {
    exclusive: true,
    reverse: true,
};

cases! {
    reduce_sum smooth: |_, x| [x.reduce_sum(..), x.reduce_sum(keep_dims([-1, 0])), x.reduce_sum(())];
    reduce_prod smooth: |_, x| [x.reduce_prod(1), x.reduce_prod([0, 2])];
    products_with_zeros smooth: |_, x| [x.reduce_prod(1), x.cumprod(1), x.cumprod_with(1, EXCLUSIVE)];
    reduce_mean smooth: |_, x| x.reduce_mean(-1);
    reduce_extremes smooth: |_, x| [x.reduce_min(1), x.reduce_max([0, 2])];
    reduce_integers: |_, x| [x.reduce_mean(1), x.reduce_sum(1), x.greater(0).reduce_sum(1), x.greater(0).reduce_all(1), x.less(0).reduce_any(1)];
    reduce_nothing: |_, x| [
        x.reduce_sum(1), x.reduce_prod(1), x.reduce_mean(1), x.reduce_min(1), x.reduce_max(1),
        x.cast(DType::I8).reduce_min(1), x.cast(DType::I8).reduce_max(1),
        x.to_bool().reduce_all(1), x.to_bool().reduce_any(1), x.reduce_log_sum_exp(1),
    ];
    reduce_nan: |_, x| [x.reduce_min(0), x.reduce_max(0), x.arg_min(0), x.arg_max(0)];
    long_f16_sum: |_, x| [x.reduce_sum(..), x.reduce_mean(..)];
    reduce_log_sum_exp smooth: |_, x| x.reduce_log_sum_exp(1);
    log_sum_exp_extremes: |_, x| x.reduce_log_sum_exp(1);
    arg_extremes: |_, x| [x.arg_max(1), x.arg_min(0), x.arg_min_with(1, ArgOptions { keep_dims: true, dtype: DType::I64, last: false })];
    moments smooth: |_, x| x.moments([0, 2]);
    vector_norms smooth: |_, x| (x.norm(Norm::Euclidean, ..), [Norm::One, Norm::Two, Norm::Infinity, Norm::NegativeInfinity].map(|norm| x.norm(norm, 1)));
    matrix_norms smooth: |_, x| [Norm::One, Norm::Infinity, Norm::NegativeInfinity, Norm::Frobenius].map(|norm| x.norm(norm, [2, 0]));
    scalar_norm: |_, x| x.norm(Norm::Euclidean, ..);
    masked_reduce smooth: |_, x, mask| [Masked::Sum, Masked::Mean].map(|how| x.masked_reduce(mask, how, 1));
    masked_reduce_nothing: |_, x, mask| [Masked::Sum, Masked::Mean].map(|how| x.masked_reduce(mask, how, 0));
    cumsum smooth: |_, x| [x.cumsum(1), x.cumsum_with(-1, LATER)];
    cumprod smooth: |_, x| [x.cumprod(2), x.cumprod_with(1, LATER)];
    running_maximum smooth: |g, x| g.primitive(Op::Scan { monoid: Monoid::Max, axis: 2 }, &[x]);
    unsorted_segment_sum smooth: |_, x, ids| x.unsorted_segment_sum(ids, 3, 1);
    sorting smooth: |_, x| (x.sort(1, false), x.top_k(2, -1, true));

    matmul smooth: |_, a, b| a.matmul(b);
    matmul_shared_weight smooth: |_, a, b| a.matmul(b);
    matmul_transposed smooth: |_, a, b| a.matmul_with(b, Matmul { transpose_a: true, transpose_b: true, a_is_sparse: true, b_is_sparse: true });
    matmul_vectors smooth: |_, v, m| [v.matmul(m), m.matmul(v), v.dot(v), m.gather(0, 0).dot(v)];
    matmul_without_depth: |_, a, b| a.matmul(b);
    matmul_integers: |_, a, b| [a.matmul(b), a.to_i64().matmul(b.to_i64())];
    matmul_bf16: |_, a, b| a.matmul(b);
    fully_connected smooth: |_, x, weight, bias| x.fully_connected(weight, Some(bias));
}
