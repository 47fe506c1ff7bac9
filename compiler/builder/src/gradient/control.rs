//! Gradients of branches and loops, which build the forward region again and sweep back over the copy.

use tensorlift_graph::{Branch, Dim, Loop, Op, Stride, Value};

use super::Sweep;
use super::cotangent::{Cotangent, Piece, Place};
use crate::control::OpenLoop;
use crate::replay::Replay;
use crate::{Builder, Result, Step, Tensor};

impl Builder {
    /// Runs `body`, and also gives the nodes that it added to the innermost region.
    fn recording<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<(T, Vec<Value>)> {
        let level = self.inner.borrow().level();
        let first = self.inner.borrow().scopes[level].region.nodes.len();
        let result = body()?;
        Ok((
            result,
            self.inner.borrow().scopes[level].region.nodes[first..].to_vec(),
        ))
    }

    /// Makes a finished loop collect more values of its body, and gives their stacks.
    fn stack_also(&self, node: Value, repeat: &Loop, values: &[Value]) -> Result<Vec<Tensor<'_>>> {
        let (mut repeat, carried) = (repeat.clone(), repeat.body.parameters.len());
        let mut positions = Vec::new();
        for value in values {
            let results = &mut repeat.body.results;
            let known = results[carried..]
                .iter()
                .position(|result| result == value)
                .map(|position| carried + position);
            positions.push(known.unwrap_or(results.len()));
            results.extend(known.is_none().then_some(value));
        }
        let operands = self.inner.borrow().graph[node].operands.clone();
        self.inner
            .borrow_mut()
            .graph
            .redefine(node, Op::Loop(Box::new(repeat)), &operands)?;
        positions
            .into_iter()
            .map(|position| self.result(node, position))
            .collect()
    }

    /// The nodes of a loop's body that are better kept than computed again.
    fn worth_keeping(&self, repeat: &Loop) -> Vec<Value> {
        let graph = &self.inner.borrow().graph;
        let is_fixed =
            |extent: &Dim| !extent.any_symbol(&mut |symbol| symbol.id() >= repeat.counter.id());
        let keep = |&node: &Value| {
            matches!(
                graph[node].op,
                Op::Contract | Op::Convolve(_) | Op::Entropy(_)
            ) && graph.shape(node).iter().all(is_fixed)
        };
        repeat.body.nodes.iter().copied().filter(keep).collect()
    }
}

impl<'g> Sweep<'g> {
    fn active_captures(&self, node: Value) -> Vec<Value> {
        let mut captured = self.builder.inner.borrow().captured(node);
        captured.retain(|value| self.active.contains(value));
        captured
    }

    pub(super) fn branch(
        &mut self,
        node: Value,
        branch: &Branch,
        condition: Tensor<'g>,
    ) -> Result<()> {
        let (builder, captured) = (self.builder, self.active_captures(node));
        let given = self.results.remove(&node).unwrap_or_default();
        let gradients = builder.branch(condition, &mut |taken| {
            let (results, nodes) = builder.recording(|| {
                Replay::own(builder).region(if taken {
                    &branch.then
                } else {
                    &branch.otherwise
                })
            })?;
            let seeds: Vec<_> = given
                .iter()
                .map(|(&position, &seed)| (results[position], seed))
                .collect();
            let mut sweep = Sweep::run(builder, &nodes, &seeds, &captured)?;
            Ok(captured.iter().map(|&value| sweep.dense(value)).collect())
        })?;
        captured
            .into_iter()
            .zip(gradients)
            .for_each(|(value, gradient)| self.add(value, gradient.into()));
        Ok(())
    }

    /// Goes through the iterations from the last to the first.
    pub(super) fn repeat(
        &mut self,
        node: Value,
        repeat: &Loop,
        initial: &[Tensor<'g>],
    ) -> Result<()> {
        let (builder, captured) = (self.builder, self.active_captures(node));
        let mut given = self.results.remove(&node).unwrap_or_default();
        let (parameters, count) = (&repeat.body.parameters, repeat.iterations());
        let given_stacks = given.split_off(&parameters.len());
        let floats: Vec<usize> = (0..initial.len())
            .filter(|&position| initial[position].dtype().is_float())
            .collect();
        let last = |position: &usize| {
            given.get(position).copied().unwrap_or_else(|| {
                builder.zeros(
                    builder.tensor(parameters[*position]).shape(),
                    initial[*position].dtype(),
                )
            })
        };
        let last: Vec<Tensor<'g>> = floats.iter().map(last).collect();
        let mut kept = builder.worth_keeping(repeat);
        if repeat.varying.is_empty() {
            kept.extend(parameters);
        }
        let stacks = builder.stack_also(node, repeat, &kept)?;

        let mut open = OpenLoop::new(builder, count.clone());
        let position = &count - 1 - open.counter();
        let mut carried = Vec::new();
        for &gradient in &last {
            let varies = |axis| {
                gradient
                    .extent(axis)
                    .any_symbol(&mut |symbol| repeat.varying.contains(symbol))
            };
            carried.push(open.carry(gradient, &varies)?);
        }
        let mut replay = Replay::own(builder);
        replay.given.extend(
            kept.iter()
                .copied()
                .zip(stacks.iter().map(|stack| stack.item(&position))),
        );
        let inputs: Vec<Tensor<'g>> = match repeat.varying.is_empty() {
            true => parameters
                .iter()
                .map(|parameter| replay.given[parameter])
                .collect(),
            // Values that change their shape cannot be stacked, so the loop runs again up to here.
            false => {
                Replay::own(builder)
                    .iterations(repeat, initial, Some(position.clone()))?
                    .last
            }
        };
        let (results, nodes) =
            builder.recording(|| replay.iteration(repeat, position.clone(), &inputs))?;
        let mut seeds: Vec<_> = floats
            .iter()
            .zip(carried)
            .map(|(&position, seed)| (results[position], seed))
            .collect();
        seeds.extend(
            given_stacks
                .iter()
                .map(|(&result, stack)| (results[result], stack.item(&position))),
        );
        let float_inputs = floats
            .iter()
            .map(|&position| inputs[position].value())
            .collect::<Result<Vec<_>>>()?;
        let mut sweep = Sweep::run(
            builder,
            &nodes,
            &seeds,
            &[&float_inputs[..], &captured].concat(),
        )?;

        let mut step = Step {
            next: float_inputs
                .iter()
                .map(|&input| sweep.dense(input))
                .collect(),
            stacked: Vec::new(),
        };
        let mut receivers: Vec<Value> = floats
            .iter()
            .map(|&position| initial[position].value())
            .collect::<Result<_>>()?;
        let mut collected = Vec::new();
        for value in captured {
            let Cotangent { whole, pieces } = sweep.collect(value);
            let (stackable, pieces): (Vec<_>, Vec<_>) = pieces
                .into_iter()
                .partition(|piece| can_stack(piece, &open));
            for Piece { place, values } in stackable {
                collected.push((value, step.stacked.len(), place.clone()));
                step.stacked.push(values);
                if let Place::Indexed { indices, .. } = place {
                    step.stacked.extend(indices);
                }
            }
            if whole.is_some() || !pieces.is_empty() {
                let model = builder.tensor(value);
                let total = open.carry(open.outside(|| model.zeros_like().wide()), &|_| false)?;
                step.next
                    .push(total + Cotangent { whole, pieces }.dense(model).wide());
                receivers.push(value);
            }
        }
        let counter = open.counter().clone();
        let repeated = open.close(&step, false)?;

        for (value, gradient) in receivers.into_iter().zip(repeated.last) {
            let model = builder.tensor(value);
            self.add(
                value,
                gradient.cast(model.dtype()).retyped(&model.shape()).into(),
            );
        }
        for (value, first, mut place) in collected {
            let stack = repeated.stacked[first];
            let values = match &mut place {
                Place::Indexed { axis, indices } => {
                    *indices = repeated.stacked[first + 1..][..indices.len()].to_vec();
                    stack.move_axis(0, *axis as i64)
                }
                Place::Slice(strides) => {
                    let axis = strides
                        .iter()
                        .position(|stride| stride.start.mentions(&counter))
                        .unwrap_or(0);
                    let start = &strides[axis].start;
                    strides[axis] = Stride {
                        start: start.with(&counter, &Dim::ZERO),
                        step: start.slope(&counter).unwrap_or_default(),
                        extent: count.clone(),
                    };
                    stack.move_axis(0, axis as i64).merged(axis..axis + 2)
                }
            };
            self.add(value, Piece { place, values }.into());
        }
        Ok(())
    }
}

/// Whether the pieces of all iterations together form one piece. That keeps the gradient of a
/// sequence linear in its length.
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
