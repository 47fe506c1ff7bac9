//! A gradient as a sum of parts, so that reading a little of a tensor costs little on the way back.

use tensorlift_graph::{DType, Dim, Monoid, Stride};

use crate::{Gradient, IndexedSlices, Tensor};

/// The sum of what has flowed back into one value.
#[derive(Clone, Default)]
pub(super) struct Cotangent<'g> {
    pub whole: Option<Tensor<'g>>,
    pub pieces: Vec<Piece<'g>>,
}

/// A term that is smaller than the whole: `values`, and how they spread over it.
#[derive(Clone)]
pub(super) struct Piece<'g> {
    pub place: Place<'g>,
    pub values: Tensor<'g>,
}

#[derive(Clone)]
pub(super) enum Place<'g> {
    Slice(Vec<Stride>),
    /// The transpose of this matrix times the values. Both have one row for each use of a weight.
    Product(Tensor<'g>),
    /// Where a gather reads. The indices are in range.
    Indexed {
        axis: usize,
        indices: Vec<Tensor<'g>>,
    },
}

impl<'g> Place<'g> {
    pub fn tensors(&mut self) -> &mut [Tensor<'g>] {
        match self {
            Place::Slice(_) => &mut [],
            Place::Product(left) => std::slice::from_mut(left),
            Place::Indexed { indices, .. } => indices,
        }
    }
}

impl<'g> From<Tensor<'g>> for Cotangent<'g> {
    fn from(whole: Tensor<'g>) -> Self {
        Cotangent {
            whole: Some(whole),
            pieces: Vec::new(),
        }
    }
}

impl<'g> From<Piece<'g>> for Cotangent<'g> {
    fn from(piece: Piece<'g>) -> Self {
        Cotangent {
            whole: None,
            pieces: vec![piece],
        }
    }
}

impl<'g> Cotangent<'g> {
    pub fn add(&mut self, other: Cotangent<'g>) {
        self.whole = self
            .whole
            .into_iter()
            .chain(other.whole)
            .reduce(Tensor::add);
        self.pieces.extend(other.pieces);
    }

    /// The sum, as a tensor like `model`.
    pub fn dense(self, model: Tensor<'g>) -> Tensor<'g> {
        let (mut slices, mut indexed, mut products) = (Vec::new(), Vec::new(), Vec::new());
        for Piece { place, values } in self.pieces {
            match place {
                Place::Product(left) => products.push(left.transpose(..).matmul(values)),
                Place::Slice(strides) => slices.push((strides, values)),
                Place::Indexed { axis, indices } => indexed.push((axis, indices, values)),
            }
        }
        let placed = match joined(&mut slices, model) {
            Some(joined) => vec![joined],
            None => slices
                .iter()
                .map(|(strides, values)| placed(*values, strides, &model.shape()))
                .collect(),
        };
        let total = self
            .whole
            .into_iter()
            .chain(placed)
            .chain(products)
            .reduce(Tensor::add)
            .unwrap_or_else(|| model.zeros_like());
        indexed
            .into_iter()
            .fold(total, |total, (axis, indices, values)| {
                total.widened(|total| {
                    total.scattered(axis, &indices, values.wide(), Some(Monoid::Sum))
                })
            })
    }

    /// The sum as rows if all parts are rows, and otherwise as a tensor like `model`.
    pub fn into_gradient(self, model: Tensor<'g>) -> Gradient<'g> {
        let rows = |piece: &Piece<'g>| match &piece.place {
            Place::Indexed { axis: 0, indices } if indices.len() == 1 => Some((
                indices[0].flatten().to_i64(),
                piece.values.merged(0..indices[0].rank()),
            )),
            _ => None,
        };
        let only_pieces = self.whole.is_none() && !self.pieces.is_empty();
        let Some((indices, values)) = only_pieces
            .then(|| {
                self.pieces
                    .iter()
                    .map(rows)
                    .collect::<Option<(Vec<_>, Vec<_>)>>()
            })
            .flatten()
        else {
            return Gradient::Dense(self.dense(model.flagged(false)).flagged(model.is_complex()));
        };
        let builder = model.builder();
        Gradient::Slices(IndexedSlices {
            values: builder.concat(&values, 0).flagged(model.is_complex()),
            indices: builder.concat(&indices, 0),
            dense_shape: Some(builder.dims(DType::I64, &model.shape())),
        })
    }
}

/// The concatenation of slices that cover `model` exactly, as those of a split do.
fn joined<'g>(slices: &mut [(Vec<Stride>, Tensor<'g>)], model: Tensor<'g>) -> Option<Tensor<'g>> {
    let mut expected = model.whole();
    let axis = slices
        .first()?
        .0
        .iter()
        .zip(&expected)
        .position(|(stride, whole)| stride != whole)?;
    slices.sort_by(|a, b| a.0[axis].start.cmp(&b.0[axis].start));
    let mut end = Dim::ZERO;
    for (strides, _) in &*slices {
        expected[axis] = Stride::range(&end, &strides[axis].extent);
        (*strides == expected).then_some(())?;
        end = end + &strides[axis].extent;
    }
    let parts: Vec<Tensor<'g>> = slices.iter().map(|(_, values)| *values).collect();
    (end == model.extent(axis)).then(|| model.builder().concat(&parts, axis as i64))
}

/// Zeros of this shape, plus `values` at `strides`.
fn placed<'g>(mut values: Tensor<'g>, strides: &[Stride], shape: &[Dim]) -> Tensor<'g> {
    let builder = values.builder();
    for (
        axis,
        (
            Stride {
                start,
                step,
                extent,
            },
            whole,
        ),
    ) in strides.iter().zip(shape).enumerate()
    {
        values = match step.as_constant() {
            Some(step) if step != 0 => {
                let (ordered, first) = if step > 0 {
                    (values, start.clone())
                } else {
                    (values.reverse(axis), start + (extent - 1) * step)
                };
                let spread = if step.abs() == 1 {
                    ordered
                } else {
                    ordered.spread(axis, step.abs() - 1)
                };
                spread.pad_axis(axis, &first, whole - &first - extent * step.abs(), 0)
            }
            _ => {
                let mut grown = values.shape();
                grown.splice(axis..(axis + 1).min(grown.len()), [whole.clone()]);
                let positions = builder.iota(extent, DType::I64) * step + start;
                builder.zeros(grown, values.dtype()).scattered(
                    axis,
                    &[positions],
                    values,
                    Some(Monoid::Sum),
                )
            }
        };
    }
    values
}
