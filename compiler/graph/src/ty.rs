//! The type of a value.

use std::fmt;

use crate::{Array, DType, Dim};

/// An element type and a shape. The element type is never `c64`: complex numbers are pairs of `f32`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Type {
    pub dtype: DType,
    pub shape: Vec<Dim>,
}

impl Type {
    pub fn new(dtype: DType, shape: impl IntoIterator<Item = impl Into<Dim>>) -> Type {
        Type {
            dtype,
            shape: shape.into_iter().map(Into::into).collect(),
        }
    }

    pub fn scalar(dtype: DType) -> Type {
        Type {
            dtype,
            shape: Vec::new(),
        }
    }

    /// The type of a node that is not used as an operand, like a check.
    pub fn nothing() -> Type {
        Type::new(DType::Bool, [0])
    }

    pub fn of(array: &Array) -> Type {
        Type::new(array.dtype(), array.shape().iter().copied())
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements.
    pub fn size(&self) -> Dim {
        self.shape.iter().product()
    }

    pub fn bytes(&self) -> Dim {
        self.size() * self.dtype.size()
    }

    pub fn static_shape(&self) -> Option<Vec<usize>> {
        self.shape.iter().map(Dim::as_usize).collect()
    }
}

impl fmt::Display for Type {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}{:?}", self.dtype, self.shape)
    }
}
