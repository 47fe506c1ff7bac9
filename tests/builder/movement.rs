//! Shapes, slices, indexing and sparse tensors.

use tensorlift::builder::{
    IndexedSlices, Monoid, Runs, SparseTensor, as_indexed_slices, as_indexed_slices_list,
};

cases! {
    reshape smooth: |_, x| [
        x.reshape([4, -1]), x.reshape_copying_zeros([0, -1, 2]), x.as_1d(), x.as_2d(6, 4), x.as_3d(4, 3, 2),
        x.as_4d(1, 2, 3, 4), x.flatten().reshape_as(x), x.slice([0, 0, 0], [1, 1, 1]).as_scalar(),
    ];
    reshape_at_run_time sized smooth: |_, x, shape| x.reshape(shape);
    expand_and_squeeze smooth: |_, x| [x.expand_dims(-1), x.expand_dims(0), x.squeeze(1)];
    squeeze_all sized: |_, x| [x.squeeze(..), x.squeeze(())];
    transpose smooth: |_, x| [x.transpose(..), x.transpose([1, -1, 0])];
    reverse smooth: |_, x| [x.reverse(..), x.reverse(-1)];
    broadcast_to smooth: |_, x| x.broadcast_to([2, 3, 4]);
    tile smooth: |_, x| [x.tile([2, 3]), x.tile_axis(2, -1), x.tile([0, 1])];
    concat smooth: |g, a, b, empty| g.concat(&[empty, a.with_shape(&[2.into(), 3.into()]), b], -1);
    stack smooth: |_, a, b| (a.stack(b, 1), a.unstack(1, Some(3)));
    split smooth: |_, x| x.split([1, 1, 3], 2);
    slice smooth: |_, x| [x.slice(1, [-1, 2]), x.slice([0, 1, 1], [2, -1, 2])];
    slice_at_run_time sized smooth: |_, x, begin, size| x.slice(begin, size);
    strided_slice smooth: |_, x| [
        x.strided_slice([1, -100], [-1, 100], [2, 3]), x.strided_slice([-2, 5], [i64::MIN, 0], [-1, -2]),
        x.strided_slice([3, 0], [1, i64::MAX], [1, 1]), x.slice_axis(0, i64::MAX, i64::MIN, i64::MIN),
    ];
    strided_slice_at_run_time sized smooth: |_, x, begin, end, strides| x.strided_slice(begin, end, strides);
    pad smooth: |_, x, value| x.pad([[1, 0], [0, 2]], value);
    gather smooth: |_, x, indices| [x.gather(indices, 1), x.gather(-1, -1), x.gather([1, 1], 0)];
    gather_elements smooth: |_, x, indices| x.gather_elements(indices, 1);
    embedding smooth: |g, ids, a, b| [ids.embedding(a, false), ids.embedding(b, false), g.constant([1.9, 2.0]).embedding(b, true)];
    scatter smooth: |_, x, rows, updates| [None, Some(Monoid::Sum), Some(Monoid::Product), Some(Monoid::Min), Some(Monoid::Max)].map(|how| x.scatter(&[rows], updates, 0, how));
    dynamic_stitch smooth: |g, i, j, a, b| g.dynamic_stitch(&[i, j], &[a, b]);
    copy smooth: |_, source, target, index| {
        let from = Runs { offset: 1, stride: Some(2), batch_stride: Some(-1), index: Some(index) };
        let to = Runs { offset: 1, batch_stride: Some(2), ..Runs::default() };
        [source.copy(target, Some(3), from, to), source.copy(source.zeros_like(), None, Runs::default(), Runs::default())]
    };
    nchwc8 smooth: |_, x| [x.to_nchwc8(), x.to_nchwc8().from_nchwc8()];
    sparse_tensor sized: |_, indices, values, dense_shape| {
        let sparse = SparseTensor { indices, values, dense_shape };
        [sparse.to_dense(), sparse.to_i32().to_dense()]
    };
    indexed_slices smooth: |g, values, indices| {
        let slices = IndexedSlices { values, indices, dense_shape: Some(g.constant([4, 2])) };
        let (rows, both) = (as_indexed_slices(values), as_indexed_slices_list(&[values.into(), slices.into()]));
        [as_indexed_slices(slices).to_dense(), rows.indices, rows.dense_shape.unwrap(), both[0].indices]
    };
}
