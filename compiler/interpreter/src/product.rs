//! Contractions and convolutions, as matrix products.

use std::num::Wrapping;

use ndarray::linalg::general_mat_mul;
use ndarray::{ArrayView2, ArrayViewMut2, LinalgScalar};
use tensorlift_array::Element;
use tensorlift_graph::{Array, Convolution, DType};

use crate::error::Fallible;
use crate::map::cast;
use crate::reduce::slide;
use crate::tensor::{Axis, Tensor, Writer, allocate, checked_size};

/// The extents of `[batch, rows, depth]` times `[batch, depth, columns]`.
#[derive(Clone, Copy)]
struct Sizes {
    batch: usize,
    rows: usize,
    depth: usize,
    columns: usize,
}

pub fn contract(a: &Tensor, b: &Tensor, dtype: DType, shape: &[usize]) -> Fallible<Tensor> {
    let (batch, outer) = (b.axes.len() - 2, shape.len() - 1);
    let sizes = Sizes {
        batch: shape[..batch].iter().product(),
        rows: shape[batch..outer].iter().product(),
        depth: b.axes[batch].extent,
        columns: shape[outer],
    };
    multiply(a, b, sizes, dtype)?.reshape(shape)
}

pub fn convolve(
    convolution: &Convolution,
    x: &Tensor,
    filter: &Tensor,
    dtype: DType,
    shape: &[usize],
) -> Fallible<Tensor> {
    let mut writer = Writer::new(dtype, shape)?;
    if shape.contains(&0) {
        return Ok(writer.finish());
    }
    let (positions, taps): (Vec<Axis>, Vec<Axis>) = (2..shape.len())
        .map(|axis| {
            let (stride, dilation) = (
                convolution.strides[axis - 2],
                convolution.dilations[axis - 2],
            );
            let size = filter.axes[axis].extent;
            <(Axis, Axis)>::from(slide(x.axes[axis], size, stride, dilation, shape[axis]))
        })
        .unzip();
    let sizes = Sizes {
        batch: convolution.groups,
        rows: shape[1] / convolution.groups,
        depth: filter.size() / shape[1],
        columns: shape[2..].iter().product(),
    };
    let filter = Tensor::from(filter.to_array()?);
    for item in 0..shape[0] as isize {
        let axes = [&x.axes[1..2], &taps, &positions].concat();
        let patches = x.view(item * x.axes[0].step, axes);
        checked_size(&patches.shape())?;
        writer.append(
            multiply(&filter, &patches, sizes, dtype)?
                .to_array()?
                .bytes(),
        );
    }
    Ok(writer.finish())
}

/// The flat product of two tensors whose elements are read in row-major order.
fn multiply(a: &Tensor, b: &Tensor, sizes: Sizes, dtype: DType) -> Fallible<Tensor> {
    let product = match a.dtype() {
        DType::F16 | DType::BF16 | DType::F32 => multiply_as::<f32>(a, b, sizes, multiply_slices)?,
        DType::F64 => multiply_as::<f64>(a, b, sizes, multiply_slices)?,
        // Sums of 8-bit products are exact in `f64`, whose matrix product is fast.
        DType::U8 | DType::I8 => cast(
            &multiply_as::<f64>(a, b, sizes, multiply_slices)?,
            DType::I64,
        )?,
        _ => multiply_as::<i64>(a, b, sizes, |a, b, sizes| {
            let wrap = |values: &[i64]| values.iter().copied().map(Wrapping).collect::<Vec<_>>();
            let product = multiply_slices(&wrap(a), &wrap(b), sizes)?;
            Ok(product.into_iter().map(|value| value.0).collect())
        })?,
    };
    cast(&product, dtype)
}

fn multiply_as<T: Element>(
    a: &Tensor,
    b: &Tensor,
    sizes: Sizes,
    multiply: impl Fn(&[T], &[T], Sizes) -> Fallible<Vec<T>>,
) -> Fallible<Tensor> {
    let (a, b) = (
        cast(a, T::DTYPE)?.to_array()?,
        cast(b, T::DTYPE)?.to_array()?,
    );
    let [a, b] = [&a, &b].map(|array| array.values::<T>().expect("it was cast to this type"));
    let product = multiply(&a, &b, sizes)?;
    let array = Array::new(&[product.len()], product).expect("the shape is the length");
    Ok(array.into())
}

fn multiply_slices<T: LinalgScalar>(a: &[T], b: &[T], sizes: Sizes) -> Fallible<Vec<T>> {
    let Sizes {
        batch,
        rows,
        depth,
        columns,
    } = sizes;
    let mut product = allocate(batch * rows * columns)?;
    product.resize(batch * rows * columns, T::zero());
    let fits = "the factors have these sizes";
    for (item, target) in product.chunks_mut((rows * columns).max(1)).enumerate() {
        let a = ArrayView2::from_shape((rows, depth), &a[item * rows * depth..]).expect(fits);
        let b = ArrayView2::from_shape((depth, columns), &b[item * depth * columns..]).expect(fits);
        let mut target = ArrayViewMut2::from_shape((rows, columns), target).expect(fits);
        general_mat_mul(T::one(), &a, &b, T::zero(), &mut target);
    }
    Ok(product)
}
