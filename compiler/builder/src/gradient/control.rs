//! Gradients of branches and loops, which build the forward region again and sweep back over the copy.

use rustc_hash::FxHashSet;
use tensorlift_graph::{Branch, Dim, Loop, Movement, Op, Region, Scalar, Value};

use super::Sweep;
use super::totals::Totals;
use crate::control::OpenLoop;
use crate::replay::Replay;
use crate::{Builder, Result, Tensor};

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

    /// Removes from a loop's body the views of `outer` values that need no check and never change.
    fn take_fixed_views(&self, body: &mut Region, outer: &[Value]) -> Vec<Value> {
        let inner = self.inner.borrow();
        let mut fixed: FxHashSet<Value> = outer.iter().copied().collect();
        let is_fixed = |&mut value: &mut Value| {
            let node = &inner.graph[value];
            let Op::View(movement) = &node.op else {
                return false;
            };
            let source = inner.graph.shape(node.operands[0]);
            let is_known = node
                .op
                .dims()
                .into_iter()
                .chain(source)
                .all(|dim| dim.as_constant().is_some());
            let is_safe = is_known
                || matches!(movement, Movement::Permute(_))
                || *movement == Movement::Reshape(source.to_vec());
            is_safe
                && !inner.origins.contains_key(&value)
                && fixed.contains(&node.operands[0])
                && fixed.insert(value)
        };
        body.nodes.extract_if(.., is_fixed).collect()
    }

    /// The nodes of a loop's body that are better kept than computed again. The optimiser drops those that no gradient reads.
    fn worth_keeping(&self, repeat: &Loop) -> Vec<Value> {
        let graph = &self.inner.borrow().graph;
        let is_fixed =
            |extent: &Dim| !extent.any_symbol(&mut |symbol| symbol.id() >= repeat.counter.id());
        let keep = |&node: &Value| {
            matches!(
                graph[node].op,
                Op::Contract
                    | Op::Convolve(_)
                    | Op::Entropy(_)
                    | Op::Map(Scalar::Sigmoid | Scalar::Tanh | Scalar::Exp)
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
        let (builder, mut captured) = (self.builder, self.active_captures(node));
        let (parameters, count) = (&repeat.body.parameters, repeat.iterations());
        let mut given = self.results.remove(&node).unwrap_or_default();
        let given_stacks = given.split_off(&parameters.len());
        let floats: Vec<usize> = (0..initial.len())
            .filter(|&position| initial[position].dtype().is_float())
            .collect();
        let zeros = |position: usize| {
            builder.zeros(
                builder.tensor(parameters[position]).shape(),
                initial[position].dtype(),
            )
        };
        let last: Vec<Tensor<'g>> = floats
            .iter()
            .map(|&position| {
                given
                    .get(&position)
                    .copied()
                    .unwrap_or_else(|| zeros(position))
            })
            .collect();
        let mut kept = builder.worth_keeping(repeat);
        if repeat.varying.is_empty() {
            kept.extend(parameters);
        }
        let stacks = builder.stack_also(node, repeat, &kept)?;

        // Views of outer values are differentiated once, after the loop.
        let (mut replay, mut inner) = (Replay::own(builder), repeat.clone());
        let views = builder.take_fixed_views(&mut inner.body, &captured);
        let ((), hoisted) = builder.recording(|| replay.nodes(&views))?;
        self.active.extend(&hoisted);
        captured.extend(&hoisted);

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
            builder.recording(|| replay.iteration(&inner, position.clone(), &inputs))?;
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

        let item = |(node, stack)| Ok((replay.given[node].value()?, stack));
        let mut totals = Totals::new(kept.iter().zip(stacks).map(item).collect::<Result<_>>()?);
        for (&position, input) in floats.iter().zip(float_inputs) {
            totals.carry(initial[position], sweep.dense(input));
        }
        for value in captured {
            totals.accumulate(&mut open, builder.tensor(value), sweep.collect(value))?;
        }
        for (receiver, cotangent) in totals.close(open)? {
            self.add(receiver.value()?, cotangent);
        }
        self.visit_all(&hoisted)
    }
}
