//! Rules for views, pads and concatenations. All are exact.

use tensorlift_graph::{Dim, Movement, Op, Padding, Stride, Value};

use super::inspect::{as_broadcast, as_view};
use super::safety::stays_inside;
use super::{Candidate, Rewriter};

/// A view, pad or concatenation that leaves every element where it is becomes its operand.
pub fn drop_idle_movement(rewriter: &mut Rewriter<'_>, node: &Candidate<'_>) -> Option<Value> {
    let idle = match node.op {
        Op::View(Movement::Reshape(_) | Movement::Broadcast(_))
        | Op::Pad(_)
        | Op::Concat { .. } => true,
        Op::View(Movement::Permute(order)) => order.is_sorted(),
        Op::View(Movement::Slice(strides)) => (strides.iter())
            .all(|stride| stride.start == 0 && (stride.step == 1 || stride.extent == 1)),
        _ => false,
    };
    (idle && rewriter.graph().ty(node.operands[0]) == node.ty).then_some(node.operands[0])
}

/// Two views of one kind in a row become one.
pub fn merge_like_views(rewriter: &mut Rewriter<'_>, node: &Candidate<'_>) -> Option<Value> {
    let Op::View(second) = node.op else {
        return None;
    };
    let (first, source) = as_view(rewriter.graph(), node.operands[0])?;
    let merged = match (first, second) {
        (Movement::Reshape(_), Movement::Reshape(_))
        | (Movement::Broadcast(_), Movement::Broadcast(_)) => second.clone(),
        (Movement::Permute(first), Movement::Permute(second)) => {
            Movement::Permute(second.iter().map(|&axis| first[axis]).collect())
        }
        (Movement::Slice(first), Movement::Slice(second)) => {
            let strides = first.iter().zip(second).map(|(first, second)| Stride {
                start: &first.start + &second.start * &first.step,
                step: &first.step * &second.step,
                extent: second.extent.clone(),
            });
            Movement::Slice(strides.collect())
        }
        _ => return None,
    };
    rewriter.view(merged, source)
}

/// `view(broadcast(x))` becomes `broadcast(view(x))`, so that maps see the broadcast.
pub fn move_broadcast_last(rewriter: &mut Rewriter<'_>, node: &Candidate<'_>) -> Option<Value> {
    let Op::View(movement) = node.op else {
        return None;
    };
    let source = as_broadcast(rewriter.graph(), node.operands[0])?;
    let (small, large) = (
        rewriter.graph().shape(source),
        rewriter.graph().shape(node.operands[0]),
    );
    let early = match movement {
        Movement::Broadcast(_) => return None,
        Movement::Permute(_) => movement.clone(),
        Movement::Slice(strides) => {
            let axes = strides.iter().zip(small).zip(large);
            let strides = axes.map(|((stride, from), to)| match *from == 1 {
                true => Some(Stride::range(0, 1)),
                false => (from == to).then(|| stride.clone()),
            });
            Movement::Slice(strides.collect::<Option<_>>()?)
        }
        Movement::Reshape(shape) => {
            Movement::Reshape(reshape_before_broadcast(small, large, shape)?)
        }
    };
    let moved = rewriter.view(early, source)?;
    rewriter.broadcast(moved, &node.ty.shape)
}

/// The shape that broadcasts to `target`, if the reshape never mixes repeated axes with real ones.
fn reshape_before_broadcast(small: &[Dim], large: &[Dim], target: &[Dim]) -> Option<Vec<Dim>> {
    // Runs of neighbouring axes that are all repeated or all real, with their sizes.
    let mut runs: Vec<(bool, Dim)> = Vec::new();
    for (from, to) in small.iter().zip(large).filter(|(_, to)| **to != 1) {
        (*from == 1 || from == to).then_some(())?;
        match runs.last_mut() {
            Some((repeated, size)) if *repeated == (*from == 1) => *size = &*size * to,
            _ => runs.push((*from == 1, to.clone())),
        }
    }
    let mut shape = Vec::new();
    for (repeated, size) in runs {
        let mut covered = Dim::ONE;
        while covered != size {
            let extent = target.get(shape.len())?;
            covered = covered * extent;
            shape.push(if repeated { Dim::ONE } else { extent.clone() });
        }
    }
    target[shape.len()..]
        .iter()
        .all(|extent| *extent == 1)
        .then_some(())?;
    shape.resize(target.len(), Dim::ONE);
    Some(shape)
}

/// A map whose operands all repeat along an axis is computed once along it.
pub fn map_before_broadcast(rewriter: &mut Rewriter<'_>, node: &Candidate<'_>) -> Option<Value> {
    let (&Op::Map(function), graph) = (node.op, rewriter.graph()) else {
        return None;
    };
    let sources = node
        .operands
        .iter()
        .map(|&operand| as_broadcast(graph, operand));
    let sources: Vec<Value> = sources.collect::<Option<_>>()?;
    let extent = |(axis, full): (usize, &Dim)| {
        let extents = sources.iter().map(|&source| &graph.shape(source)[axis]);
        let mut real = extents.filter(|extent| **extent != 1);
        let first = real.next().unwrap_or(&Dim::ONE);
        if real.all(|other| other == first) {
            first
        } else {
            full
        }
        .clone()
    };
    let shape: Vec<Dim> = node.ty.shape.iter().enumerate().map(extent).collect();
    if shape == node.ty.shape {
        return None;
    }
    let operands = sources
        .into_iter()
        .map(|source| rewriter.broadcast(source, &shape));
    let operands: Vec<Value> = operands.collect::<Option<_>>()?;
    let small = rewriter.map(function, &operands)?;
    rewriter.broadcast(small, &node.ty.shape)
}

/// A slice that lies within one part of a concatenation, or within the data of a pad, reads that.
pub fn slice_one_part(rewriter: &mut Rewriter<'_>, node: &Candidate<'_>) -> Option<Value> {
    /// More parts are not searched, since each may have a slice of its own.
    const MAX_PARTS: usize = 32;
    let (Op::View(Movement::Slice(strides)), graph) = (node.op, rewriter.graph()) else {
        return None;
    };
    let (whole, mut strides) = (&graph[node.operands[0]], strides.clone());
    let inside = |stride: &Stride, extent: &Dim| stays_inside(stride, extent, &Dim::is_nonnegative);
    let part = match &whole.op {
        &Op::Concat { axis } => *whole.operands.iter().take(MAX_PARTS).find(|&&part| {
            let (stride, extent) = (&mut strides[axis], &graph.shape(part)[axis]);
            inside(stride, extent) || {
                stride.start = &stride.start - extent;
                false
            }
        })?,
        Op::Pad(paddings) => {
            let axes = strides
                .iter_mut()
                .zip(paddings)
                .zip(graph.shape(whole.operands[0]));
            for ((stride, padding), extent) in axes {
                stride.start = &stride.start - &padding.before;
                (*padding == Padding::default() || inside(stride, extent)).then_some(())?;
            }
            whole.operands[0]
        }
        _ => return None,
    };
    rewriter.view(Movement::Slice(strides), part)
}

/// Parts without extent leave a concatenation.
pub fn drop_empty_parts(rewriter: &mut Rewriter<'_>, node: &Candidate<'_>) -> Option<Value> {
    let &Op::Concat { axis } = node.op else {
        return None;
    };
    let mut parts = node.operands.to_vec();
    parts.retain(|&part| rewriter.graph().shape(part)[axis] != 0);
    (parts.len() < node.operands.len()).then(|| rewriter.emit(node.op.clone(), &parts))?
}

/// Two pads with the same fill become one.
pub fn merge_pads(rewriter: &mut Rewriter<'_>, node: &Candidate<'_>) -> Option<Value> {
    let inner = &rewriter.graph()[node.operands[0]];
    let (Op::Pad(first), Op::Pad(second)) = (&inner.op, node.op) else {
        return None;
    };
    (inner.operands[1] == node.operands[1]).then_some(())?;
    let paddings = first.iter().zip(second).map(|(first, second)| Padding {
        before: &first.before + &second.before,
        after: &first.after + &second.after,
    });
    rewriter.emit(Op::Pad(paddings.collect()), &inner.operands.clone())
}
