//! Folds small integer tensors whose elements are symbolic.

use tensorlift_graph::{
    Array, Atom, DType, Dim, Graph, MAX_EXTENT, Monoid, Movement, Op, Scalar, Type, Value,
};

use crate::evaluate::{Bindings, evaluate};
use crate::fold::constant;
use crate::tensor::{Tensor, generate};

/// The most elements that a tensor with symbolic values may have.
pub const MAX_SYMBOLIC: usize = 64;

/// The most atoms that one element may hold, so that repeated arithmetic cannot blow up.
const MAX_ATOMS: usize = 64;

/// The elements of a small integer or `bool` tensor in row-major order, if each is known as a [`Dim`].
pub fn elements(graph: &Graph, value: Value) -> Option<Vec<Dim>> {
    small_shape(graph.ty(value))?;
    if let Op::Dims { values, .. } = &graph[value].op {
        return Some(values.clone());
    }
    let array = constant(graph, value)?;
    let element = |bits| i64::try_from(array.dtype().decode_integer(bits)).ok();
    array
        .bits()
        .map(|bits| element(bits).map(Dim::from))
        .collect()
}

fn small_shape(ty: &Type) -> Option<Vec<usize>> {
    ty.dtype.integer_range()?;
    ty.static_shape()
        .filter(|shape| shape.iter().product::<usize>() <= MAX_SYMBOLIC)
}

pub fn fold(graph: &Graph, op: &Op, operands: &[Value], ty: &Type) -> Option<Op> {
    let shape = small_shape(ty)?;
    let is_iota = |value: Value| matches!(graph[value].op, Op::Iota { .. });
    let values = match op {
        Op::Map(function) => {
            let columns = operands.iter().map(|&operand| elements(graph, operand));
            let columns = columns.collect::<Option<Vec<_>>>()?;
            let element = |position: usize| {
                let arguments: Vec<&Dim> = columns.iter().map(|dims| &dims[position]).collect();
                apply(*function, &arguments, ty.dtype)
            };
            (0..columns[0].len()).map(element).collect()
        }
        Op::View(Movement::Slice(strides)) if is_iota(operands[0]) => (0..shape[0])
            .map(|position| fitting(&strides[0].step * position + &strides[0].start, ty.dtype))
            .collect(),
        Op::Gather { .. } if is_iota(operands[0]) => {
            let last = &graph.shape(operands[0])[0] - 1;
            let clamp = |index: &Dim| fitting(index.minimum(&last).maximum(0), ty.dtype);
            elements(graph, operands[1])?.iter().map(clamp).collect()
        }
        Op::View(_) | Op::Pad(_) | Op::Concat { .. } => {
            rearrange(graph, op, operands, operands.len(), ty)
        }
        Op::Gather { .. } => rearrange(graph, op, operands, 1, ty),
        Op::Scatter { combine: None, .. } => rearrange(graph, op, operands, 2, ty),
        Op::Reduce { monoid, axes } => reduce(graph, operands[0], *monoid, axes),
        _ => None,
    };
    let values: Vec<Dim> = values?;
    let numbers: Option<Vec<i64>> = values.iter().map(Dim::as_constant).collect();
    Some(match numbers {
        Some(numbers) => {
            let bits = numbers.into_iter().map(|number| number as u64);
            Op::Constant(Array::from_bits(ty.dtype, &shape, bits).ok()?)
        }
        None => Op::Dims {
            ty: ty.clone(),
            values,
        },
    })
}

/// Appends a value's elements to `table`, and gives a tensor of their positions there.
fn tabulate(graph: &Graph, value: Value, table: &mut Vec<Dim>) -> Option<Tensor> {
    let first = table.len();
    table.extend(elements(graph, value)?);
    let shape = graph.ty(value).static_shape()?;
    generate(DType::I64, &shape, &|position| (first + position) as u64).ok()
}

fn look_up(table: &[Dim], positions: &Tensor) -> Option<Vec<Dim>> {
    let positions = positions.to_array().ok()?;
    let entries = positions
        .bits()
        .map(|position| table[position as usize].clone());
    Some(entries.collect())
}

/// Evaluates an operation that only moves the elements of its first `data` operands.
fn rearrange(
    graph: &Graph,
    op: &Op,
    operands: &[Value],
    data: usize,
    ty: &Type,
) -> Option<Vec<Dim>> {
    let (mut table, mut tensors) = (Vec::new(), Vec::new());
    for &operand in &operands[..data] {
        tensors.push(tabulate(graph, operand, &mut table)?);
    }
    for &operand in &operands[data..] {
        small_shape(graph.ty(operand))?;
        tensors.push(constant(graph, operand)?.into());
    }
    let (tensors, ty) = (Vec::from_iter(&tensors), Type::new(DType::I64, &ty.shape));
    look_up(
        &table,
        &evaluate(op, &tensors, &ty, &Bindings::default()).ok()?,
    )
}

fn reduce(graph: &Graph, x: Value, monoid: Monoid, axes: &[usize]) -> Option<Vec<Dim>> {
    let mut table = Vec::new();
    let positions = tabulate(graph, x, &mut table)?;
    let mut order: Vec<usize> = (0..positions.axes.len()).collect();
    order.sort_by_key(|axis| axes.contains(axis));
    let length: usize = axes
        .iter()
        .map(|&axis| positions.axes[axis].extent)
        .product();
    let lines = look_up(&table, &positions.permute(&order)).filter(|_| length > 0)?;
    let dtype = graph.dtype(x);
    let combine = |total: Dim, next| apply(monoid.combine(dtype), &[&total, next], dtype);
    (lines.chunks(length))
        .map(|line| line[1..].iter().try_fold(line[0].clone(), combine))
        .collect()
}

/// One element of a map whose result has type `dtype`.
fn apply(function: Scalar, arguments: &[&Dim], dtype: DType) -> Option<Dim> {
    let decide = |yes: bool, no: bool| (yes || no).then(|| Dim::from(i64::from(yes)));
    let below =
        |a: &Dim, b: &Dim| a.bounds().1 < b.bounds().0 || (is_tame(a) && (a + 1).at_most(b));
    // Polynomials wrap silently, so their operands must be far from the limits of `i64`.
    let tame = arguments.iter().all(|argument| is_tame(argument));
    let result = match (function, arguments) {
        (Scalar::Select, &[condition, a, b]) => match condition.as_constant() {
            Some(0) => return Some(b.clone()),
            Some(_) => return Some(a.clone()),
            None => return (a == b).then(|| a.clone()),
        },
        (Scalar::Equal, &[a, b]) => decide(a == b, below(a, b) || below(b, a))?,
        (Scalar::Less, &[a, b]) => decide(below(a, b), b.at_most(a))?,
        (Scalar::LessEqual, &[a, b]) => decide(a.at_most(b), below(b, a))?,
        (Scalar::Cast(DType::Bool), &[a]) => {
            decide(below(a, &Dim::ZERO) || below(&Dim::ZERO, a), *a == 0)?
        }
        (Scalar::Cast(DType::I64), &[a]) => return Some(a.clone()),
        (Scalar::Cast(_), &[a]) => a.clone(),
        (Scalar::Min, &[a, b]) => a.minimum(b),
        (Scalar::Max, &[a, b]) => a.maximum(b),
        (Scalar::And, &[a, b]) if dtype == DType::Bool => a.minimum(b),
        (Scalar::Or, &[a, b]) if dtype == DType::Bool => a.maximum(b),
        (Scalar::Not, &[a]) if dtype == DType::Bool => Dim::ONE - a,
        _ if !tame => return None,
        (Scalar::Neg, &[a]) => -a,
        (Scalar::Abs, &[a]) => a.maximum(-a),
        (Scalar::Add, &[a, b]) => a + b,
        (Scalar::Sub, &[a, b]) => a - b,
        (Scalar::Mul, &[a, b]) => multiply(a, b)?,
        (Scalar::MulAdd, &[a, b, c]) => multiply(a, b)? + c,
        (Scalar::Div, &[a, b]) => divide(a, b)?,
        (Scalar::Rem, &[a, b]) => (a - multiply(&divide(a, b)?, b)?) * b.maximum(-b).minimum(1),
        _ => return None,
    };
    fitting(result, dtype)
}

fn multiply(a: &Dim, b: &Dim) -> Option<Dim> {
    a.weight()
        .checked_mul(b.weight())
        .filter(|&number| number < 1 << 56)?;
    Some(a * b)
}

/// Rounds toward zero, and gives 0 for a divisor of 0.
fn divide(a: &Dim, b: &Dim) -> Option<Dim> {
    if !b.is_nonnegative() {
        return (-b).is_nonnegative().then(|| divide(&-a, &-b))?;
    }
    let quotient = a.maximum(0).floor_div(b) - (-a).maximum(0).floor_div(b);
    // `floor_div` cancels a symbolic divisor as if it could not be zero.
    Some(quotient * b.minimum(1))
}

fn is_tame(dim: &Dim) -> bool {
    dim.weight() < 1 << 56
}

/// `dim`, if it is of moderate length and cannot wrap in `dtype`.
fn fitting(dim: Dim, dtype: DType) -> Option<Dim> {
    let (lowest, highest) = dtype.integer_range()?;
    let (low, high) = dim.bounds();
    let bounded = i64::MIN < low && high < i64::MAX;
    let fits = dim.as_constant().is_some() || bounded || (dtype == DType::I64 && is_size(&dim));
    let in_range = lowest <= low.into() && i128::from(high) <= highest;
    (fits && in_range && dim.atom_count() <= MAX_ATOMS).then_some(dim)
}

/// Whether this looks like a tensor's size: a modest multiple of a few extents.
///
/// Bounds cannot show that `batch * length * 768` fits, yet shapes must fold. A call in which such a
/// size overflows fails, as it does when a tensor's own size overflows.
fn is_size(dim: &Dim) -> bool {
    let is_extent = |atom: &Atom| {
        let (low, high) = Dim::from(atom.clone()).bounds();
        -2 * MAX_EXTENT <= low && high <= 2 * MAX_EXTENT
    };
    let few_extents = |factors: &[Atom]| factors.len() <= 5 && factors.iter().all(is_extent);
    dim.weight() <= 1 << 20 && dim.terms().iter().all(|term| few_extents(&term.factors))
}
