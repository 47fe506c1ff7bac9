//! Branches and loops.

use tensorlift::builder::{Builder, Tensor};

fn powers<'g>(g: &'g Builder, x: Tensor<'g>, count: Tensor<'g>) -> [Tensor<'g>; 2] {
    g.while_loop(
        [count.zeros_like(), x],
        |[step, _]| step.less(count),
        |[step, power]| [step + 1, power * x],
    )
}

cases! {
    cond smooth: |g, flag, a, b| [g.cond(flag, || a * b, || a), g.cond(!flag, || b, || a.sin())];
    cond_of_two_shapes smooth: |g, flag, x| g.cond(flag, || x, || x.slice(1, -1).square());
    while_loop smooth: |g, x, count| powers(g, x, count);
    while_loop_that_never_runs smooth: |g, x, count| powers(g, x, count);
    while_loop_that_grows smooth: |g, x, count| {
        let start = [count.zeros_like(), x, x];
        g.while_loop(start, |[step, ..]| step.less(count), |[step, power, all]| [step + 1, power * x, all.concat(power * x, 0)])[2]
    };
    scan smooth: |g, xs, w| g.scan((xs.reduce_sum(0) * w).ones_like(), xs, |product, x| (product * x * w, product * x * w));
    nested_control smooth: |g, x| {
        let zero = x.reduce_sum(..).zeros_like();
        g.scan(zero, x, |sum, row| g.scan(sum, row, |sum, x| (sum + g.cond(x.greater(0), || x, || x * x), ()))).0
    };
    gather_in_a_loop smooth: |g, table, ids| g.scan(table.reduce_sum(0).ones_like(), ids, |product, id| (product * table.gather(id, 0), ())).0;
}
