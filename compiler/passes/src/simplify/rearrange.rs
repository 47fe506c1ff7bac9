//! Shortens chains of reshapes and permutes by following where each element goes.

use tensorlift_graph::{Dim, Movement, Op, Value};

use super::inspect::{MAX_VIEWS, as_view};
use super::{Candidate, Rewriter};

/// `extent` elements that lie `step` apart in the row-major order of the chain's source.
#[derive(Clone, PartialEq)]
struct Factor {
    extent: Dim,
    step: Dim,
}

/// The factors of each axis, outermost first. None has extent 1.
type Axes = Vec<Vec<Factor>>;

/// A chain that amounts to one reshape or one permute becomes that, and any other at most a reshape,
/// a permute and a reshape. Exact.
pub fn merge_rearrangements(rewriter: &mut Rewriter<'_>, node: &Candidate<'_>) -> Option<Value> {
    let rearranges =
        |movement: &Movement| matches!(movement, Movement::Reshape(_) | Movement::Permute(_));
    let Op::View(last) = node.op else { return None };
    let graph = rewriter.graph();
    let links = std::iter::successors(Some((last, node.operands[0])), |link| {
        as_view(graph, link.1)
    });
    let mut chain: Vec<_> = links
        .take(MAX_VIEWS)
        .take_while(|link| rearranges(link.0))
        .collect();
    chain.reverse();
    let (source, movements) = (0..chain.len()).find_map(|first| {
        let (source, links) = (chain[first].1, &chain[first..]);
        let start = row_major(graph.shape(source))?;
        let axes = links
            .iter()
            .try_fold(start.clone(), |axes, link| follow(axes, link.0))?;
        let movements = shortest(&start, &axes, &node.ty.shape)?;
        let to_reshape = matches!(
            (&movements[..], last),
            ([Movement::Reshape(_)], Movement::Permute(_))
        );
        (movements.len() < links.len() || to_reshape).then_some((source, movements))
    })?;
    movements
        .into_iter()
        .try_fold(source, |value, movement| rewriter.view(movement, value))
}

fn row_major(shape: &[Dim]) -> Option<Axes> {
    let whole = Factor {
        extent: shape.iter().product(),
        step: Dim::ONE,
    };
    (whole.extent != 0).then(|| split(merge(&[vec![whole]]), shape))?
}

fn follow(axes: Axes, movement: &Movement) -> Option<Axes> {
    match movement {
        Movement::Permute(order) => Some(order.iter().map(|&axis| axes[axis].clone()).collect()),
        Movement::Reshape(shape) => split(merge(&axes), shape),
        Movement::Broadcast(_) | Movement::Slice(_) => None,
    }
}

/// All factors in order, with neighbours joined where they are neighbours in the source too.
fn merge(axes: &[Vec<Factor>]) -> Vec<Factor> {
    let mut merged: Vec<Factor> = Vec::new();
    for factor in axes.iter().flatten().filter(|factor| factor.extent != 1) {
        match merged.last_mut() {
            Some(outer) if outer.step == &factor.step * &factor.extent => {
                (outer.extent, outer.step) = (&outer.extent * &factor.extent, factor.step.clone());
            }
            _ => merged.push(factor.clone()),
        }
    }
    merged
}

/// Deals factors out to axes, innermost first, if every boundary divides evenly.
fn split(mut factors: Vec<Factor>, shape: &[Dim]) -> Option<Axes> {
    let quotient = |a: &Dim, b: &Dim| Some(a.floor_div(b)).filter(|quotient| quotient * b == *a);
    let mut axes = vec![Vec::new(); shape.len()];
    for (axis, extent) in axes.iter_mut().zip(shape).rev() {
        let mut missing = extent.clone();
        while missing != 1 {
            let mut factor = factors.pop()?;
            if let Some(rest) = quotient(&missing, &factor.extent) {
                missing = rest;
            } else {
                factors.push(Factor {
                    extent: quotient(&factor.extent, &missing)?,
                    step: &factor.step * &missing,
                });
                factor.extent = std::mem::replace(&mut missing, Dim::ONE);
            }
            axis.insert(0, factor);
        }
    }
    factors.is_empty().then_some(axes)
}

/// The fewest views that turn `start` into `end`, whose shape is `shape`.
fn shortest(start: &Axes, end: &Axes, shape: &[Dim]) -> Option<Vec<Movement>> {
    let (factors, reshape) = (merge(end), Movement::Reshape(shape.to_vec()));
    if factors.len() <= 1 {
        return Some(vec![reshape]);
    }
    if let Some(order) = permutation(start, end) {
        return Some(vec![Movement::Permute(order)]);
    }
    // In the source, each factor's step is the size of all that follow it.
    let (mut sorted, mut size) = (Vec::new(), Dim::ONE);
    for _ in &factors {
        let factor = factors.iter().find(|factor| factor.step == size)?;
        size = size * &factor.extent;
        sorted.insert(0, factor.clone());
    }
    Some(vec![
        Movement::Reshape(sorted.iter().map(|factor| factor.extent.clone()).collect()),
        Movement::Permute(permutation(&sorted, &factors)?),
        reshape,
    ])
}

/// Where each item of `to` is in `from`, if both hold the same items.
fn permutation<T: PartialEq>(from: &[T], to: &[T]) -> Option<Vec<usize>> {
    let mut order = Vec::new();
    for item in to {
        order.push((0..from.len()).find(|axis| from[*axis] == *item && !order.contains(axis))?);
    }
    (order.len() == from.len()).then_some(order)
}
