//! Views, as index arithmetic.

use crate::Dim;

/// How a view maps its indices to its operand's.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Movement {
    /// The same elements in row-major order. Sizes that are not provably equal need an earlier check.
    Reshape(Vec<Dim>),
    /// Result axis `i` is operand axis `order[i]`.
    Permute(Vec<usize>),
    /// Repeats axes of extent 1; the rank stays. A symbolic extent must be 1 or the new one at run time.
    Broadcast(Vec<Dim>),
    /// One entry per axis. Positions that are not provably in range need an earlier check.
    Slice(Vec<Stride>),
}

/// The `extent` positions `start`, `start + step`, and so on. The step may be negative or zero.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Stride {
    pub start: Dim,
    pub step: Dim,
    pub extent: Dim,
}

impl Stride {
    /// Consecutive positions.
    pub fn range(start: impl Into<Dim>, extent: impl Into<Dim>) -> Stride {
        Stride {
            start: start.into(),
            step: Dim::ONE,
            extent: extent.into(),
        }
    }
}

impl Movement {
    /// The shape of the view of an operand of shape `source`.
    pub fn shape(&self, source: &[Dim]) -> Vec<Dim> {
        match self {
            Movement::Reshape(shape) | Movement::Broadcast(shape) => shape.clone(),
            Movement::Permute(order) => order.iter().map(|&axis| source[axis].clone()).collect(),
            Movement::Slice(strides) => {
                strides.iter().map(|stride| stride.extent.clone()).collect()
            }
        }
    }

    /// Where the view's element at `index` lies in an operand of shape `source`.
    pub fn source_index(&self, source: &[Dim], index: &[Dim]) -> Vec<Dim> {
        match self {
            Movement::Reshape(shape) => reshape_index(index, shape, source),
            Movement::Permute(order) => {
                let mut moved = index.to_vec();
                for (position, &axis) in index.iter().zip(order) {
                    moved[axis] = position.clone();
                }
                moved
            }
            Movement::Broadcast(shape) => (index.iter().zip(source).zip(shape))
                .map(|((position, from), to)| match from.as_constant() {
                    Some(1) => Dim::ZERO,
                    None if from != to => position * (from - 1).minimum(1),
                    _ => position.clone(),
                })
                .collect(),
            Movement::Slice(strides) => (index.iter().zip(strides))
                .map(|(position, stride)| position * &stride.step + &stride.start)
                .collect(),
        }
    }

    /// The view that undoes this one, if it only rearranges an operand of shape `source`.
    pub fn inverse(&self, source: &[Dim]) -> Option<Movement> {
        match self {
            Movement::Reshape(_) => Some(Movement::Reshape(source.to_vec())),
            Movement::Permute(order) => {
                let mut inverse: Vec<usize> = (0..order.len()).collect();
                inverse.sort_by_key(|&axis| order[axis]);
                Some(Movement::Permute(inverse))
            }
            Movement::Broadcast(_) | Movement::Slice(_) => None,
        }
    }
}

/// The row-major position of `index`.
pub fn flatten_index(index: &[Dim], shape: &[Dim]) -> Dim {
    index
        .iter()
        .zip(shape)
        .fold(Dim::ZERO, |flat, (position, extent)| {
            flat * extent + position
        })
}

/// The index at a row-major position, which must lie inside `shape`.
pub fn unflatten_index(flat: &Dim, shape: &[Dim]) -> Vec<Dim> {
    let mut index = vec![Dim::ZERO; shape.len()];
    let first = shape
        .iter()
        .position(|extent| *extent != 1)
        .unwrap_or(shape.len());
    let mut rest = flat.clone();
    for axis in (first..shape.len()).rev() {
        let outer = if axis == first {
            Dim::ZERO
        } else {
            rest.floor_div(&shape[axis])
        };
        index[axis] = rest - &outer * &shape[axis];
        rest = outer;
    }
    index
}

/// Converts each run of axes that holds the same elements on both sides apart, so that no division
/// mixes unrelated axes.
fn reshape_index(index: &[Dim], from: &[Dim], to: &[Dim]) -> Vec<Dim> {
    let running_sizes = |shape: &[Dim]| -> Vec<Dim> {
        let sizes = shape.iter().scan(Dim::ONE, |size, extent| {
            *size = &*size * extent;
            Some(size.clone())
        });
        sizes.collect()
    };
    let to_sizes = running_sizes(to);
    let (mut result, mut start) = (Vec::with_capacity(to.len()), 0);
    for (axis, size) in running_sizes(from).iter().enumerate() {
        let last = axis + 1 == from.len();
        let matching = to_sizes[result.len()..]
            .iter()
            .position(|other| other == size);
        let Some(end) = (if last {
            Some(to.len())
        } else {
            matching.map(|found| result.len() + found + 1)
        }) else {
            continue;
        };
        let flat = flatten_index(&index[start..=axis], &from[start..=axis]);
        result.extend(unflatten_index(&flat, &to[result.len()..end]));
        start = axis + 1;
    }
    result.resize(to.len(), Dim::ZERO);
    result
}
