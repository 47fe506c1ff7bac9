//! Convolutions, pools, norms, losses, attention and recurrent layers.

use tensorlift::builder::Padding::{Explicit, Same, Uniform, Valid};
use tensorlift::builder::{
    BatchNorm, FilterLayout, Layout, LocalResponse, RnnMode, RnnParameters, Rounding, Sliding,
    Window,
};
use tensorlift::{DType, graph};

cases! {
    conv2d smooth: |_, x, w, b| [x.conv2d(w, Window::new(1, Valid).bias(b)), x.gather(0, 0).conv2d(w, Window::new(1, Valid))];
    conv2d_same smooth: |_, x, w| x.conv2d(w, Window::new([2, 1], Same));
    conv2d_rounding smooth: |_, x, w| [
        Window::new(2, Explicit(0, 1, 1, 0)),
        Window::new(2, Explicit(0, 1, 1, 0)).rounding(Rounding::Ceil),
        Window::new(3, Uniform(1)).rounding(Rounding::Round),
        Window::new(2, Uniform(1)),
    ].map(|window| x.conv2d(w, window));
    conv2d_grouped smooth: |_, x, w| x.conv2d(w, Window::new([3, 2], Valid).dilations(2).groups(2).layout(Layout::Nchw).filter_layout(FilterLayout::Oihw));
    conv1d smooth: |_, x, w| x.conv1d(w, Window::new(1, Same).dilations(2));
    depthwise_conv2d smooth: |_, x, w| x.depthwise_conv2d(w.with_extent(2, &2.into()), Window::new(1, Valid));
    conv2d_transpose smooth: |_, x, w| [x.conv2d_transpose(w, [2, 5, 4, 2], Window::new(2, Same)), x.conv2d_transpose(w, [2, 10, 7, 2], Window::new(3, Valid))];
    transposed_in_three_axes sized smooth: |_, x, w| {
        let pads = [(1, 0), (2, 2), (0, -2)].map(|(before, after)| graph::Padding { before: before.into(), after: after.into() });
        x.convolve_transposed(w, &Sliding { strides: vec![2, 1, 3], dilations: vec![3, 2, 1], pads: pads.to_vec() }, 2)
    };
    transposed_with_an_infinity: |_, x, w| [(2, 1), (5, 1), (2, 2), (4, 3), (6, 4), (1, 2)].map(|(stride, dilation)| {
        x.convolve_transposed(w, &Sliding { strides: vec![stride], dilations: vec![dilation], ..Sliding::dense(1) }, 1)
    });
    max_pool2d smooth: |_, x| [x.max_pool2d(2, Window::new(2, Valid)), x.max_pool2d(3, Window::new(2, Uniform(1)).rounding(Rounding::Ceil))];
    avg_pool2d smooth: |_, x| [x.avg_pool2d([2, 3], Window::new([2, 3], Valid)), x.avg_pool2d(3, Window::new(1, Same))];
    pools_of_padding: |_, x| [x.max_pool2d(1, Window::new(1, Explicit(0, 0, 1, 0))), x.avg_pool2d(1, Window::new(1, Explicit(0, 0, 1, 0)))];
    resize_bilinear smooth: |_, x| [x.resize_bilinear([8, 4], false), x.resize_bilinear([3, 11], true)];
    resize_nearest smooth: |_, x| [x.resize_nearest([8, 4], false), x.resize_nearest([9, 3], true)];

    softmax smooth: |_, x| [x.softmax(-1), x.softmax(1), x.log_softmax(2)];
    softmax_extremes: |_, x| [x.softmax(0), x.log_softmax(0)];
    batch_norm smooth: |_, x, mean, variance, scale, offset| [
        x.batch_norm(mean, variance, BatchNorm { scale: Some(scale), offset: Some(offset), epsilon: 1e-4, axis: -3 }),
        x.batch_norm(1, variance.expand_dims(1).expand_dims(1), BatchNorm::default()),
    ];
    channel_scale smooth: |_, x, gamma, beta| [x.channel_scale(gamma, Some(beta)), x.gather(0, 0).channel_scale(gamma, None)];
    layer_norm smooth: |_, x, gamma, beta| x.layer_norm(gamma, beta, 1e-12);
    layer_norm_far_from_zero: |_, x| x.layer_norm([1, 1, 1], [0, 0, 0], 1e-12);
    group_norm smooth: |_, x, gamma, beta| x.group_norm(2, gamma, beta, 1e-6);
    l2_normalize smooth: |_, x| x.l2_normalize(1, 0.0);
    l2_normalize_zeros: |_, x| [x.l2_normalize(-1, 0.0), x.l2_normalize(-1, 1e-6)];
    local_response_norm smooth: |_, x| x.local_response_norm(LocalResponse { radius: 1, bias: 2.0, alpha: 0.5, beta: 0.75 });
    softmax_cross_entropy smooth: |_, labels, logits| labels.softmax_cross_entropy(logits);
    cross_entropy_of_impossible_class: |_, labels, logits| labels.softmax_cross_entropy(logits);
    sigmoid_cross_entropy smooth: |_, labels, logits| labels.sigmoid_cross_entropy(logits);

    attention_padding_bias: |_, mask| mask.attention_padding_bias(2, 2, 3, DType::F32);
    attention_mask smooth: |_, x| [(-1, false), (1, true), (0, false), (0, true)].map(|(window, same)| x.attention_mask(window, same, 9.0));
    relative_shift smooth: |_, x| [x.relative_shift(1, 1, None), x.relative_shift(1, 1, Some(x.transpose([1, 0, 2])))];
    relative_position_embedding smooth: |_, x, table| [0, 1].map(|axis| x.relative_position_embedding(table, axis));

    lstm_cell smooth: |_, x, state, w, b| x.lstm_cell(state, RnnParameters::new(w, Some(b)));
    lstm_cell_projected smooth: |_, x, state, w, b, p, pb| x.lstm_cell(state, RnnParameters {
        projection: Some(p), projection_bias: Some(pb), zoneout_cell: 0.25, zoneout_output: 0.5, ..RnnParameters::new(w, Some(b))
    });
    gru_cell smooth: |_, x, h, w, b| x.gru_cell(h, w, Some(b), false);
    gru_cell_linear_before_reset smooth: |_, x, h, w, b| x.rnn_cell(RnnMode::GruLbr, h, RnnParameters::new(w, Some(b)));
    rnn smooth: |_, xs, state, w, b| xs.rnn(RnnMode::Lstm, RnnParameters::new(w, Some(b)), Some(state));
    rnn_of_one_item smooth: |_, xs, w| xs.rnn(RnnMode::Gru, RnnParameters::new(w, None), None);
    rnn_of_no_steps smooth: |_, xs, state, w| xs.rnn(RnnMode::Lstm, RnnParameters::new(w, None), Some(state));
    bidirectional_rnn smooth: |_, xs, a, b| xs.bidirectional_rnn(RnnMode::GruLbr, RnnParameters::new(a, None), RnnParameters::new(b, None));
    sequence_lengths smooth: |g, xs, lengths| {
        let zeros = xs.reduce_sum(0).zeros_like();
        g.recur(xs, &[zeros], Some(lengths), true, &|x, sums| (x + sums[0], vec![x + sums[0]])).unwrap_or((xs, Vec::new()))
    };
}
