//! Rules for integer tensors whose elements are evenly spaced. All are exact.

use tensorlift_graph::{Dim, Graph, Movement, Op, Scalar, Stride, Value};

use super::inspect::{MAX_SEARCHED, as_broadcast, viewed};
use super::safety::{ends, stays_inside};
use super::{Candidate, Rewriter};

/// How many operations deep an index computation is followed.
const MAX_DEPTH: usize = 5;

/// The elements of an integer tensor in row-major order, if they are evenly spaced.
pub fn progression(graph: &Graph, value: Value) -> Option<Stride> {
    follow(graph, value, MAX_DEPTH)
}

fn follow(graph: &Graph, value: Value, depth: usize) -> Option<Stride> {
    let node = &graph[value];
    let (lowest, highest) = node
        .ty
        .dtype
        .integer_range()
        .filter(|_| node.ty.dtype.is_integer())?;
    let operand = |position: usize| follow(graph, node.operands[position], depth.checked_sub(1)?);
    let (start, step) = match &node.op {
        Op::Iota { .. } => (Dim::ZERO, Dim::ONE),
        Op::Dims { values, .. } => evenly_spaced(values.iter().cloned().map(Some))?,
        Op::Constant(array) if array.size() <= MAX_SEARCHED => {
            let number = |bits| i32::try_from(array.dtype().decode_integer(bits)).ok();
            evenly_spaced(array.bits().map(|bits| number(bits).map(Dim::from)))?
        }
        Op::View(Movement::Reshape(_)) | Op::Map(Scalar::Cast(_)) => {
            operand(0).map(|x| (x.start, x.step))?
        }
        Op::View(Movement::Slice(strides)) => {
            // Only along one axis, and the rest must have a single position.
            let mut axes = strides
                .iter()
                .zip(graph.shape(node.operands[0]))
                .filter(|axis| *axis.1 != 1);
            let (x, (stride, _)) = (operand(0)?, axes.next()?);
            (axes.next().is_none() && stride.extent == node.ty.size()).then_some(())?;
            ends(stride)
                .filter(|_| x.step.weight() < 1 << 16 && stride.start.weight() < 1 << 40)?;
            (x.start + &stride.start * &x.step, x.step * &stride.step)
        }
        Op::View(_) => operand(0)
            .filter(|x| x.step == 0)
            .map(|x| (x.start, x.step))?,
        Op::Map(function @ (Scalar::Add | Scalar::Sub | Scalar::Mul)) => {
            let (a, b) = (operand(0)?, operand(1)?);
            let weight = |x: &Stride| x.start.weight().max(x.step.weight());
            match function {
                Scalar::Add => (a.start + b.start, a.step + b.step),
                Scalar::Sub => (a.start - b.start, a.step - b.step),
                _ if (a.step != 0 && b.step != 0)
                    || weight(&a).checked_mul(weight(&b))? > 1 << 60 =>
                {
                    return None;
                }
                _ => (&a.start * &b.start, a.start * b.step + a.step * b.start),
            }
        }
        _ => return None,
    };
    let stride = Stride {
        start,
        step,
        extent: node.ty.size(),
    };
    let (low, high) = ends(&stride)?;
    let (low, high) = (low.bounds().0, high.bounds().1);
    let fits =
        i64::MIN < low && high < i64::MAX && lowest <= low.into() && i128::from(high) <= highest;
    fits.then_some(stride)
}

fn evenly_spaced(mut values: impl Iterator<Item = Option<Dim>>) -> Option<(Dim, Dim)> {
    let start = values.next()??;
    let Some(second) = values.next() else {
        return Some((start, Dim::ZERO));
    };
    let mut last = second?;
    let step = &last - &start;
    for value in values {
        last = value.filter(|value| *value == &last + &step)?;
    }
    Some((start, step))
}

/// Bounds on the elements of an integer tensor.
fn range(graph: &Graph, value: Value) -> Option<(Dim, Dim)> {
    ends(&progression(graph, value).or_else(|| progression(graph, viewed(graph, value)))?)
}

/// A comparison of integers whose ranges do not overlap becomes a constant.
///
/// This removes the wrapping of negative indices, and range checks, from computed positions.
pub fn decide_comparison(rewriter: &mut Rewriter<'_>, node: &Candidate<'_>) -> Option<Value> {
    let gap = match node.op {
        Op::Map(Scalar::Less) => 1,
        Op::Map(Scalar::LessEqual) => 0,
        _ => return None,
    };
    let (a, b) = (
        range(rewriter.graph(), node.operands[0])?,
        range(rewriter.graph(), node.operands[1])?,
    );
    if rewriter.proves(&(b.0 - a.1 - gap)) {
        return rewriter.fill(node.ty, 1.0);
    }
    rewriter
        .proves(&(a.0 - b.1 + gap - 1))
        .then(|| rewriter.fill(node.ty, 0.0))?
}

/// A gather of evenly spaced positions that are all in range becomes a slice.
pub fn gather_to_slice(rewriter: &mut Rewriter<'_>, node: &Candidate<'_>) -> Option<Value> {
    let (&Op::Gather { axis }, &[data, indices]) = (node.op, node.operands) else {
        return None;
    };
    let graph = rewriter.graph();
    let distinct = as_broadcast(graph, indices).unwrap_or(indices);
    let (stride, source) = (progression(graph, distinct)?, graph.shape(data));
    stays_inside(&stride, &source[axis], &|margin| rewriter.proves(margin)).then_some(())?;
    let mut strides: Vec<Stride> = source
        .iter()
        .map(|extent| Stride::range(0, extent))
        .collect();
    strides[axis] = if stride.extent == 1 {
        Stride::range(stride.start, 1)
    } else {
        stride
    };
    let shape = [&source[..axis], graph.shape(distinct), &source[axis + 1..]].concat();
    let sliced = rewriter.view(Movement::Slice(strides), data)?;
    let shaped = rewriter.reshape(sliced, &shape)?;
    rewriter.broadcast(shaped, &node.ty.shape)
}
