//! Sums gradients over the iterations of a backward loop.
//!
//! Pieces are stacked rather than added. That keeps a sequence's gradient linear in its length and
//! an embedding's sparse, and turns a weight's into one large product after the loop.

use rustc_hash::FxHashMap;
use tensorlift_graph::{Dim, Movement, Op, Stride, Symbol, Value};

use super::cotangent::{Cotangent, Piece, Place};
use crate::control::OpenLoop;
use crate::{Result, Step, Tensor};

/// What a backward loop hands on, and to which values.
#[derive(Default)]
pub(super) struct Totals<'g> {
    step: Step<'g>,
    /// For each carried value.
    receivers: Vec<Tensor<'g>>,
    /// The receiver, the stacks of the piece's values and of its place's tensors, and its place in one iteration.
    pieces: Vec<(Tensor<'g>, Vec<Stack<'g>>, Place<'g>)>,
    /// The forward loop's stacks, by the item that an iteration takes from each.
    kept: FxHashMap<Value, Tensor<'g>>,
}

/// Where all iterations' values of a tensor are found.
enum Stack<'g> {
    /// At this position among the stacked values.
    New(usize),
    /// In a stack of the forward loop, last first. Items are reshaped to this shape.
    Kept(Tensor<'g>, Vec<Dim>),
}

impl<'g> Totals<'g> {
    pub fn new(kept: FxHashMap<Value, Tensor<'g>>) -> Self {
        Totals {
            kept,
            ..Totals::default()
        }
    }

    fn stack(&mut self, tensor: Tensor<'g>) -> Result<Stack<'g>> {
        let (mut value, builder) = (tensor.value()?, tensor.builder());
        while !self.kept.contains_key(&value) {
            let node = &builder.inner.borrow().graph[value];
            if !matches!(node.op, Op::View(Movement::Reshape(_))) {
                self.step.stacked.push(tensor);
                return Ok(Stack::New(self.step.stacked.len() - 1));
            }
            value = node.operands[0];
        }
        Ok(Stack::Kept(self.kept[&value], tensor.shape()))
    }

    /// Sets the next value of the next carried gradient, whose last value goes to `receiver`.
    pub fn carry(&mut self, receiver: Tensor<'g>, next: Tensor<'g>) {
        self.receivers.push(receiver);
        self.step.next.push(next);
    }

    /// Sums what each iteration gives an outer value.
    pub fn accumulate(
        &mut self,
        open: &mut OpenLoop<'g>,
        receiver: Tensor<'g>,
        Cotangent { whole, pieces }: Cotangent<'g>,
    ) -> Result<()> {
        let (stackable, pieces): (Vec<_>, Vec<_>) =
            pieces.into_iter().partition(|piece| can_stack(piece, open));
        for Piece { mut place, values } in stackable {
            let tensors = [&[values], &*place.tensors()].concat().into_iter();
            let stacks = tensors.map(|tensor| self.stack(tensor));
            let stacks = stacks.collect::<Result<_>>()?;
            self.pieces.push((receiver, stacks, place));
        }
        if whole.is_some() || !pieces.is_empty() {
            let total = open.carry(open.outside(|| receiver.zeros_like().wide()), &|_| false)?;
            self.carry(
                receiver,
                total + Cotangent { whole, pieces }.dense(receiver).wide(),
            );
        }
        Ok(())
    }

    /// Ends the loop, and gives each receiver with a term of its gradient.
    pub fn close(self, open: OpenLoop<'g>) -> Result<Vec<(Tensor<'g>, Cotangent<'g>)>> {
        let counter = open.counter().clone();
        let repeated = open.close(&self.step, false)?;
        let carried = (self.receivers.into_iter().zip(repeated.last)).map(|(receiver, total)| {
            (
                receiver,
                total
                    .cast(receiver.dtype())
                    .retyped(&receiver.shape())
                    .into(),
            )
        });
        let whole = |stack: Stack<'g>| match stack {
            Stack::New(position) => repeated.stacked[position],
            Stack::Kept(stack, shape) => {
                let shape = [vec![stack.extent(0)], shape].concat();
                stack.reverse(0).reshaped(shape)
            }
        };
        let stacked = self.pieces.into_iter().map(|(receiver, stacks, place)| {
            let stacks: Vec<Tensor<'g>> = stacks.into_iter().map(whole).collect();
            (receiver, joined(place, &stacks, &counter).into())
        });
        Ok(carried.chain(stacked).collect())
    }
}

/// One piece for all iterations, given the stack of its values and then those of its place's tensors.
fn joined<'g>(mut place: Place<'g>, stacks: &[Tensor<'g>], counter: &Symbol) -> Piece<'g> {
    place
        .tensors()
        .iter_mut()
        .zip(&stacks[1..])
        .for_each(|(tensor, stack)| *tensor = *stack);
    let values = match &mut place {
        Place::Indexed { axis, .. } => stacks[0].move_axis(0, *axis as i64),
        Place::Product(left) => {
            *left = left.merged(0..2);
            stacks[0].merged(0..2)
        }
        Place::Slice(strides) => {
            let axis = strides
                .iter()
                .position(|stride| stride.start.mentions(counter))
                .unwrap_or(0);
            let start = &strides[axis].start;
            strides[axis] = Stride {
                start: start.with(counter, &Dim::ZERO),
                step: start.slope(counter).unwrap_or_default(),
                extent: stacks[0].extent(0),
            };
            stacks[0].move_axis(0, axis as i64).merged(axis..axis + 2)
        }
    };
    Piece { place, values }
}

/// Whether the pieces of all iterations together form one piece.
fn can_stack(piece: &Piece<'_>, open: &OpenLoop<'_>) -> bool {
    let fixed_shape = !piece
        .values
        .shape()
        .iter()
        .any(|extent| open.changes(extent));
    let Place::Slice(strides) = &piece.place else {
        return fixed_shape;
    };
    let moving: Vec<&Stride> = strides
        .iter()
        .filter(|stride| open.changes(&stride.start) || open.changes(&stride.step))
        .collect();
    let [
        Stride {
            start,
            step,
            extent,
        },
    ] = moving[..]
    else {
        return false;
    };
    let is_even = start
        .slope(open.counter())
        .is_some_and(|slope| slope != 0 && !open.changes(&slope));
    fixed_shape
        && *extent == 1
        && is_even
        && !open.changes(step)
        && !open.changes(&start.with(open.counter(), &Dim::ZERO))
}
