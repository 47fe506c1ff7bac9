//! Recognises a product, a softmax and another product, which run as one kernel.

use rustc_hash::FxHashMap;
use tensorlift_graph::{DType, Graph, Monoid, Movement, Op, Scalar, Value};
use tensorlift_loops::Target;

use super::Anchor;
use crate::plan::uses::{Uses, beneath_views};

#[derive(Clone, Copy)]
pub(in crate::plan) struct Attention {
    /// The product of queries and keys.
    pub product: Value,
    /// What the softmax is taken of.
    pub scores: Value,
    /// Whether weights that are NaN are replaced by zero.
    pub guarded: bool,
}

/// Moves the kernel of each attention's scores into the kernel of its second product.
pub(super) fn absorb_all(
    graph: &Graph,
    uses: &Uses,
    target: &Target,
    anchors: &mut FxHashMap<Value, Anchor>,
    claims: &mut [Option<Value>],
) -> FxHashMap<Value, Attention> {
    let mut found = FxHashMap::default();
    for value in graph
        .values()
        .filter(|&value| graph[value].op == Op::Contract && graph.dtype(value) == DType::F32)
    {
        let (Some(root), weights) = (claims[value.index()], graph[value].operands[0]) else {
            continue;
        };
        let mut matcher = Matcher {
            graph,
            uses,
            members: Vec::new(),
        };
        let Some((scores, guarded)) = matcher.weights(weights) else {
            continue;
        };
        // The kernel keeps queries in the lanes, so it needs a few of them.
        let shape = graph.shape(weights);
        let queries = shape[graph.ty(graph[value].operands[1]).rank() - 2..shape.len() - 1]
            .iter()
            .product::<tensorlift_graph::Dim>();
        let first = anchors.get(&scores).filter(|first| {
            graph[first.value].op == Op::Contract
                && graph.dtype(first.value) == DType::F32
                && first.views.is_empty()
                && !found.contains_key(&first.value)
                && queries.bounds().1 >= target.lanes() as i64 / 2
        });
        let unclaimed = matcher
            .members
            .iter()
            .all(|member| claims[member.index()].is_none());
        if let Some(first) = first.filter(|_| unclaimed).cloned() {
            anchors.remove(&scores);
            first
                .members
                .iter()
                .chain(&matcher.members)
                .for_each(|member| claims[member.index()] = Some(root));
            found.insert(
                value,
                Attention {
                    product: first.value,
                    scores,
                    guarded,
                },
            );
        }
    }
    found
}

/// Collects the nodes of a softmax, none of which may have other users.
struct Matcher<'a> {
    graph: &'a Graph,
    uses: &'a Uses,
    members: Vec<Value>,
}

impl<'a> Matcher<'a> {
    fn take(&mut self, value: Value, op: &Op, users: usize) -> Option<&'a [Value]> {
        (self.graph[value].op == *op && self.uses.has_only(value, users)).then_some(())?;
        self.members.push(value);
        Some(&self.graph[value].operands)
    }

    /// The scores of which `weights` are the softmax, and whether it is guarded.
    fn weights(&mut self, weights: Value) -> Option<(Value, bool)> {
        let guard = self.take(weights, &Op::Map(Scalar::Select), 1);
        let (softmax, users) = match guard {
            Some(operands) => (self.guarded(operands)?, 2),
            None => (weights, 1),
        };
        let &[exponentials, total] = self.take(softmax, &Op::Map(Scalar::Div), users)? else {
            return None;
        };
        self.row_fold(total, Monoid::Sum, exponentials)?;
        let shifted = self.take(exponentials, &Op::Map(Scalar::Exp), 2)?[0];
        let &[scores, peak] = self.take(shifted, &Op::Map(Scalar::Sub), 1)? else {
            return None;
        };
        self.row_fold(peak, Monoid::Max, scores)?;
        self.uses
            .has_only(scores, 2)
            .then_some((scores, guard.is_some()))
    }

    /// The `x` of `select(x == x, x, 0)` or `select(!(x == x), 0, x)`.
    fn guarded(&mut self, operands: &[Value]) -> Option<Value> {
        let (test, kept, zero) = match self.take(operands[0], &Op::Map(Scalar::Not), 1) {
            Some(negated) => (negated[0], operands[2], operands[1]),
            None => (operands[0], operands[1], operands[2]),
        };
        let is_zero = matches!(&self.graph[beneath_views(self.graph, zero)].op, Op::Constant(array) if array.bits().all(|bits| bits == 0));
        (is_zero && self.take(test, &Op::Map(Scalar::Equal), 1)? == [kept, kept]).then_some(kept)
    }

    /// Matches the fold of `source` along its last axis, broadcast back.
    fn row_fold(&mut self, value: Value, monoid: Monoid, source: Value) -> Option<()> {
        let shape = self.graph.shape(source);
        let folded = self.take(value, &Op::View(Movement::Broadcast(shape.to_vec())), 1)?[0];
        (self.take(
            folded,
            &Op::Reduce {
                monoid,
                axes: vec![shape.len() - 1],
            },
            1,
        )? == [source])
        .then_some(())
    }
}
