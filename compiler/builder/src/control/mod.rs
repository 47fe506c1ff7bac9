//! Branches and loops.

mod branch;
mod repeat;

pub(crate) use repeat::OpenLoop;
pub use repeat::{Repeated, ScanBody, Step};

use tensorlift_graph::{Op, Value};

use crate::{Builder, Result, Tensor};

/// A tensor, or an array, vector or tuple of such groups. `()` holds none.
pub trait Tensors<'g>: Sized {
    /// The same structure, with each tensor replaced in order.
    fn map_tensors(&self, replace: &mut dyn FnMut(Tensor<'g>) -> Tensor<'g>) -> Self;
}

impl<'g> Tensors<'g> for Tensor<'g> {
    fn map_tensors(&self, replace: &mut dyn FnMut(Tensor<'g>) -> Tensor<'g>) -> Self {
        replace(*self)
    }
}

impl<'g, T: Tensors<'g>, const N: usize> Tensors<'g> for [T; N] {
    fn map_tensors(&self, replace: &mut dyn FnMut(Tensor<'g>) -> Tensor<'g>) -> Self {
        self.each_ref().map(|item| item.map_tensors(replace))
    }
}

impl<'g, T: Tensors<'g>> Tensors<'g> for Vec<T> {
    fn map_tensors(&self, replace: &mut dyn FnMut(Tensor<'g>) -> Tensor<'g>) -> Self {
        self.iter().map(|item| item.map_tensors(replace)).collect()
    }
}

impl<'g> Tensors<'g> for () {
    fn map_tensors(&self, _: &mut dyn FnMut(Tensor<'g>) -> Tensor<'g>) -> Self {}
}

macro_rules! tuples {
    ($(($($item:ident $position:tt),+))*) => {$(
        impl<'g, $($item: Tensors<'g>),+> Tensors<'g> for ($($item,)+) {
            fn map_tensors(&self, replace: &mut dyn FnMut(Tensor<'g>) -> Tensor<'g>) -> Self {
                ($(self.$position.map_tensors(replace),)+)
            }
        }
    )*};
}

tuples! { (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) }

pub(crate) fn flatten<'g>(group: &impl Tensors<'g>) -> Vec<Tensor<'g>> {
    let mut list = Vec::new();
    group.map_tensors(&mut |tensor| {
        list.push(tensor);
        tensor
    });
    list
}

/// `list` in the structure of `model`. Tensors that are missing have failed.
pub(crate) fn unflatten<'g, T: Tensors<'g>>(model: &T, list: &[Tensor<'g>]) -> T {
    let mut list = list.iter().copied();
    model.map_tensors(&mut |tensor| list.next().unwrap_or(tensor.builder().failed()))
}

impl Builder {
    /// One result of an `If` or a `Loop`.
    pub(crate) fn result(&self, node: Value, position: usize) -> Result<Tensor<'_>> {
        self.append(Op::Result(position), &[node])
    }

    /// Assigns the results of an `If` or a `Loop`, from position `first` on, to states.
    fn assign_results(&self, node: Value, first: usize, states: &[usize]) -> Result<()> {
        for (position, &state) in (first..).zip(states) {
            let value = self.result(node, position)?.value()?;
            self.inner.borrow_mut().assign(state, value);
        }
        Ok(())
    }
}
