//! Lists of integers: shapes, axes, permutations, paddings, multiples and slice bounds.

use std::ops::RangeFull;

use tensorlift_graph::Dim;

use crate::error::{ensure, invalid};
use crate::tensor::normalize_axis;
use crate::{Builder, Result, Tensor};

/// A number, a [`Dim`], the name of an unknown extent, an integer tensor, or an array, slice,
/// vector or tuple of those. Nested lists are read flat, and `()` is the empty list.
///
/// `("batch", 28, 28)` and `[2, -1]` are shapes.
#[derive(Clone, Debug, Default)]
pub struct Ints<'g>(Vec<Item<'g>>);

#[derive(Clone, Debug)]
enum Item<'g> {
    Dim(Dim),
    Name(String),
    Tensor(Tensor<'g>),
}

impl<'g> Ints<'g> {
    fn resolve(
        self,
        builder: &'g Builder,
        bind: fn(Tensor<'g>) -> Result<Vec<Dim>>,
    ) -> Result<Vec<Dim>> {
        let mut dims = Vec::with_capacity(self.0.len());
        for item in self.0 {
            match item {
                Item::Dim(dim) => dims.push(dim),
                Item::Name(name) => dims.push(builder.dim(&name)),
                Item::Tensor(tensor) => {
                    builder.admit(tensor)?;
                    dims.extend(bind(tensor)?);
                }
            }
        }
        Ok(dims)
    }

    /// How many integers there are, even if an error is pending.
    pub(crate) fn count(&self) -> usize {
        let count = |item: &Item<'_>| {
            if let Item::Tensor(tensor) = item {
                tensor.element_count().as_usize().unwrap_or(1)
            } else {
                1
            }
        };
        self.0.iter().map(count).sum()
    }

    pub(crate) fn dims(self, builder: &'g Builder) -> Result<Vec<Dim>> {
        self.resolve(builder, Tensor::to_dims)
    }

    /// Integers that must not be negative.
    pub(crate) fn extents(self, builder: &'g Builder) -> Result<Vec<Dim>> {
        let dims = self.resolve(builder, Tensor::to_extents)?;
        for dim in &dims {
            builder.demand(dim.clone(), || {
                format!("extents and counts must not be negative, found {dims:?}")
            })?;
        }
        Ok(dims)
    }

    /// One integer that must not be negative.
    pub(crate) fn extent(self, builder: &'g Builder) -> Result<Dim> {
        let [extent] = self
            .extents(builder)?
            .try_into()
            .map_err(|found| invalid!("expected one count, found {found:?}"))?;
        Ok(extent)
    }

    /// Integers that must be known while building.
    pub(crate) fn constants(self, builder: &'g Builder) -> Result<Vec<i64>> {
        let constants: Option<_> = self.dims(builder)?.iter().map(Dim::as_constant).collect();
        constants.ok_or_else(|| {
            invalid!("axes, windows and strides must be known while the graph is built")
        })
    }

    /// Distinct axes of a tensor of this rank, in the order given.
    pub(crate) fn axes(self, builder: &'g Builder, rank: usize) -> Result<Vec<usize>> {
        let mut axes = Vec::new();
        for axis in self.constants(builder)? {
            let axis = normalize_axis(axis, rank)?;
            ensure!(!axes.contains(&axis), "axis {axis} is listed twice");
            axes.push(axis);
        }
        Ok(axes)
    }
}

macro_rules! items {
    ($($source:ty => |$value:ident| $item:expr,)*) => {$(
        impl<'g> From<$source> for Ints<'g> {
            fn from($value: $source) -> Self {
                Ints(vec![$item])
            }
        }
    )*};
}

items! {
    i32 => |value| Item::Dim(value.into()),
    i64 => |value| Item::Dim(value.into()),
    usize => |value| Item::Dim(value.into()),
    Dim => |dim| Item::Dim(dim),
    &Dim => |dim| Item::Dim(dim.clone()),
    &str => |name| Item::Name(name.to_owned()),
    Tensor<'g> => |tensor| Item::Tensor(tensor),
}

impl<'g, T: Into<Ints<'g>>> FromIterator<T> for Ints<'g> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        Ints(items.into_iter().flat_map(|item| item.into().0).collect())
    }
}

impl<'g, T: Into<Ints<'g>>, const N: usize> From<[T; N]> for Ints<'g> {
    fn from(items: [T; N]) -> Self {
        items.into_iter().collect()
    }
}

impl<'g, T: Into<Ints<'g>>> From<Vec<T>> for Ints<'g> {
    fn from(items: Vec<T>) -> Self {
        items.into_iter().collect()
    }
}

impl<'g, T: Into<Ints<'g>> + Clone> From<&[T]> for Ints<'g> {
    fn from(items: &[T]) -> Self {
        items.iter().cloned().collect()
    }
}

impl<'g, T: Into<Ints<'g>> + Clone> From<&Vec<T>> for Ints<'g> {
    fn from(items: &Vec<T>) -> Self {
        items.as_slice().into()
    }
}

impl From<()> for Ints<'_> {
    fn from((): ()) -> Self {
        Ints::default()
    }
}

macro_rules! tuples {
    ($(($($item:ident $position:tt),+))*) => {$(
        impl<'g, $($item: Into<Ints<'g>>),+> From<($($item,)+)> for Ints<'g> {
            fn from(items: ($($item,)+)) -> Self {
                Ints([$(items.$position.into().0),+].concat())
            }
        }
    )*};
}

tuples! { (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4) (A 0, B 1, C 2, D 3, E 4, F 5) }

/// One axis, a list of axes (see [`Ints`]), or `..` for all. Reduced axes vanish unless [`keep_dims`] is used.
#[derive(Clone, Debug)]
pub struct Axes<'g> {
    list: Option<Ints<'g>>,
    pub(crate) keep: bool,
}

/// Keeps reduced axes, with extent 1: `x.reduce_sum(keep_dims(-1))`.
pub fn keep_dims<'g>(axes: impl Into<Axes<'g>>) -> Axes<'g> {
    axes.into().keep(true)
}

impl<'g> Axes<'g> {
    /// Sets whether reduced axes stay, with extent 1.
    pub fn keep(self, keep: bool) -> Axes<'g> {
        Axes { keep, ..self }
    }

    pub(crate) fn is_all(&self) -> bool {
        self.list.is_none()
    }

    /// The axes of `tensor`, in the order given.
    pub(crate) fn of(self, tensor: Tensor<'g>) -> Result<Vec<usize>> {
        match self.list {
            Some(list) => list.axes(tensor.builder(), tensor.rank()),
            None => Ok((0..tensor.rank()).collect()),
        }
    }
}

impl<'g, T: Into<Ints<'g>>> From<T> for Axes<'g> {
    fn from(list: T) -> Self {
        Axes {
            list: Some(list.into()),
            keep: false,
        }
    }
}

impl From<RangeFull> for Axes<'_> {
    fn from(_: RangeFull) -> Self {
        Axes {
            list: None,
            keep: false,
        }
    }
}
