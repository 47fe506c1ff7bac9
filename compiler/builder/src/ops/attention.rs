//! Masks and position tables for attention.

use tensorlift_graph::{DType, Dim};

use crate::error::ensure;
use crate::{Ints, Operand, Tensor};

/// What [`Tensor::attention_padding_bias`] adds to the score of padding.
const PADDING_BIAS: f64 = -10000.0;

impl<'g> Tensor<'g> {
    /// Turns a `[B, to_length]` mask, 1 for a token and 0 for padding, into a `[B, heads, from_length,
    /// to_length]` bias for scores. It is -10000 for padded keys, and in rows beyond the number of tokens.
    #[track_caller]
    pub fn attention_padding_bias(
        self,
        heads: impl Into<Ints<'g>>,
        from_length: impl Into<Ints<'g>>,
        to_length: impl Into<Ints<'g>>,
        dtype: DType,
    ) -> Tensor<'g> {
        let builder = self.builder();
        self.operator("attention_padding_bias", || {
            ensure!(
                dtype.is_float() && !self.is_complex(),
                "the mask must be bool or real, and the bias float"
            );
            let (heads, from, to) = (
                heads.into().extent(builder)?,
                from_length.into().extent(builder)?,
                to_length.into().extent(builder)?,
            );
            let [batch, _] = self.expect_shape("the mask")?;
            let mask = self
                .with_extent(1, &to)
                .cast(if dtype == DType::F64 {
                    dtype
                } else {
                    DType::F32
                })
                .regrouped(1..1, &[Dim::ONE; 2]);
            let live = builder
                .iota(&from, mask.dtype())
                .expand_dims(1)
                .less(mask.reduce_sum(crate::keep_dims(-1)));
            Ok(((mask - 1) * -PADDING_BIAS)
                .select(live, PADDING_BIAS)
                .cast(dtype)
                .expanded(&[batch, heads, from, to]))
        })
    }

    /// Replaces the scores in `[..., q, k]` that a query must not see by `-mask_value`.
    ///
    /// Query `i` sits at key `k - q + i`. With a negative `window` it sees all keys; with a positive
    /// one, itself and that many before; with 0, all up to itself, and under `same_length` only from key `i` on.
    #[track_caller]
    pub fn attention_mask(self, window: i64, same_length: bool, mask_value: f64) -> Tensor<'g> {
        let builder = self.builder();
        self.operator("attention_mask", || {
            let (queries, keys) = (self.expect_float()?.dim(-2), self.dim(-1));
            let remembered = &keys - &queries;
            builder.require(
                remembered.clone(),
                "there must be at least as many keys as queries",
            );
            if window < 0 {
                return Ok(self);
            }
            let age = builder.iota(queries, DType::I64).expand_dims(1) + &remembered
                - builder.iota(keys, DType::I64);
            let oldest = if window > 0 {
                Some(window.into())
            } else {
                same_length.then_some(remembered)
            };
            let visible = oldest
                .into_iter()
                .fold(age.greater_equal(0), |visible, oldest: Dim| {
                    visible & age.less_equal(oldest)
                });
            Ok(self.select(visible, -mask_value))
        })
    }

    /// Transformer-XL's shift of each `q x k` block, where `k` is the extent of `axis` and `q` of the axis before.
    ///
    /// Without a reference, `shift` zeros go before each row, and the flat block is read as `q x k` from
    /// entry `shift * q`. With one, there are no zeros, the rest is read as `q x (k - shift)`, and as many
    /// columns are kept as the reference has on `axis`.
    #[track_caller]
    pub fn relative_shift(
        self,
        axis: i64,
        shift: usize,
        reference: Option<Tensor<'g>>,
    ) -> Tensor<'g> {
        self.operator("relative_shift", || {
            let last = self.expect_float()?.axis(axis)?;
            ensure!(last > 0, "the axis must not be the first");
            let (rows, columns) = (self.extent(last - 1), self.extent(last));
            self.builder().demand(&columns - shift, || {
                format!("the shift {shift} exceeds the extent {columns}")
            })?;
            let (source, width) = if reference.is_some() {
                (self, &columns - shift)
            } else {
                (self.pad_axis(last, shift, 0, 0), columns)
            };
            let flat =
                source
                    .merged(last - 1..last + 1)
                    .narrowed(last - 1, &rows * shift, &rows * &width);
            let shifted = flat.regrouped(last - 1..last, &[rows, width]);
            Ok(reference.map_or(shifted, |reference| {
                shifted.narrow(axis, 0, reference.dim(axis))
            }))
        })
    }

    /// The last `L` rows of a `[P, D]` table, where `L` is the extent of `axis`. Missing rows are zeros.
    #[track_caller]
    pub fn relative_position_embedding(
        self,
        table: impl Into<Operand<'g>>,
        axis: i64,
    ) -> Tensor<'g> {
        self.operator("relative_position_embedding", || {
            let table = self.builder().operand(table.into(), None)?.expect_float()?;
            let [rows, _] = table.expect_shape("the table")?;
            Ok(table.pad_axis(0, self.dim(axis) - rows, 0, 0))
        })
    }
}
