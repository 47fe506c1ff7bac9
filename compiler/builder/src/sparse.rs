//! Tensors that are mostly zeros.

use tensorlift_graph::{DType, Monoid};

use crate::error::{ensure, invalid};
use crate::{Result, Tensor};

/// A tensor in coordinate form. Positions that are not listed are zero.
#[derive(Clone, Copy, Debug)]
pub struct SparseTensor<'g> {
    /// `i64 [n, rank]`.
    pub indices: Tensor<'g>,
    /// `[n]`.
    pub values: Tensor<'g>,
    /// `i64 [rank]`.
    pub dense_shape: Tensor<'g>,
}

/// Zeros, with `values[i]` added to row `indices[i]`.
#[derive(Clone, Copy, Debug)]
pub struct IndexedSlices<'g> {
    /// `[n, ...]`.
    pub values: Tensor<'g>,
    /// `i32` or `i64`, `[n]`.
    pub indices: Tensor<'g>,
    /// The shape of the whole, if it is known.
    pub dense_shape: Option<Tensor<'g>>,
}

/// A tensor, or only some of its rows.
#[derive(Clone, Copy, Debug)]
pub enum Gradient<'g> {
    /// All elements.
    Dense(Tensor<'g>),
    /// The rows that are not zero.
    Slices(IndexedSlices<'g>),
}

/// Sums `values` into zeros of this shape, at indices that must not be negative.
fn sum_into<'g>(
    dense_shape: Tensor<'g>,
    indices: &[Tensor<'g>],
    values: Tensor<'g>,
) -> Result<Tensor<'g>> {
    let builder = values.builder();
    indices
        .iter()
        .for_each(|index| builder.assert(index.greater_equal(0), "an index must not be negative"));
    let combine = if values.dtype() == DType::Bool {
        Monoid::Max
    } else {
        Monoid::Sum
    };
    values
        .widened(|values| {
            builder
                .zeros(dense_shape, values.dtype())
                .scatter(indices, values, 0, Some(combine))
        })
        .ok()
}

macro_rules! casts {
    ($($name:ident $dtype:ident,)*) => {$(
        #[doc = concat!("[`SparseTensor::cast`] to `", stringify!($dtype), "`.")]
        #[track_caller]
        pub fn $name(self) -> Self {
            self.cast(DType::$dtype)
        }
    )*};
}

impl<'g> SparseTensor<'g> {
    /// Casts the values. Entries that become zero stay listed.
    #[track_caller]
    pub fn cast(self, dtype: DType) -> Self {
        SparseTensor {
            values: self.values.cast(dtype),
            ..self
        }
    }

    casts! { to_f32 F32, to_f64 F64, to_i32 I32, to_i64 I64, to_bf16 BF16, to_bool Bool, }

    /// The whole tensor. Duplicates are summed.
    #[track_caller]
    pub fn to_dense(&self) -> Tensor<'g> {
        let SparseTensor {
            indices,
            values,
            dense_shape,
        } = *self;
        values
            .builder()
            .operator("to_dense", &[indices, values, dense_shape], || {
                ensure!(
                    [indices.dtype(), dense_shape.dtype()] == [DType::I64; 2],
                    "the indices and the shape must be i64"
                );
                let ([count], [rank]) = (
                    values.expect_shape("the values")?,
                    dense_shape.expect_shape("the shape")?,
                );
                let columns = indices.with_shape(&[count, rank]).unstack(1, None);
                values.builder().status()?;
                if columns.is_empty() {
                    return Ok(values.reduce_sum(0).cast(values.dtype()));
                }
                sum_into(dense_shape, &columns, values)
            })
    }
}

impl<'g> IndexedSlices<'g> {
    /// The whole tensor. Duplicates are summed.
    #[track_caller]
    pub fn to_dense(&self) -> Tensor<'g> {
        self.values
            .builder()
            .operator("to_dense", &[self.values, self.indices], || {
                self.indices
                    .expect_index()?
                    .expect_shape::<1>("the indices")?;
                sum_into(
                    self.dense_shape
                        .ok_or_else(|| invalid!("the dense shape is needed"))?,
                    &[self.indices],
                    self.values,
                )
            })
    }
}

impl<'g> Gradient<'g> {
    /// The whole tensor.
    #[track_caller]
    pub fn to_dense(&self) -> Tensor<'g> {
        match self {
            Gradient::Dense(tensor) => *tensor,
            Gradient::Slices(slices) => slices.to_dense(),
        }
    }
}

impl<'g> From<Tensor<'g>> for Gradient<'g> {
    fn from(tensor: Tensor<'g>) -> Self {
        Gradient::Dense(tensor)
    }
}

impl<'g> From<IndexedSlices<'g>> for Gradient<'g> {
    fn from(slices: IndexedSlices<'g>) -> Self {
        Gradient::Slices(slices)
    }
}

/// Slices as they are, or all rows of a dense tensor, with `i32` indices.
#[track_caller]
pub fn as_indexed_slices<'g>(rows: impl Into<Gradient<'g>>) -> IndexedSlices<'g> {
    match rows.into() {
        Gradient::Slices(slices) => slices,
        Gradient::Dense(values) => IndexedSlices {
            values,
            indices: values.operator("as_indexed_slices", || {
                Ok(values.builder().range_to(values.dim(0)))
            }),
            dense_shape: Some(values.shape_tensor()),
        },
    }
}

/// [`as_indexed_slices`] of each item. If any indices are `i64`, all become so.
#[track_caller]
pub fn as_indexed_slices_list<'g>(items: &[Gradient<'g>]) -> Vec<IndexedSlices<'g>> {
    let mut list = Vec::new();
    for &item in items {
        list.push(as_indexed_slices(item));
    }
    if list
        .iter()
        .any(|slices| slices.indices.dtype() == DType::I64)
    {
        list.iter_mut()
            .for_each(|slices| slices.indices = slices.indices.to_i64());
    }
    list
}
