//! Questions that rules ask about values.

use tensorlift_graph::{Array, Graph, Movement, Op, Scalar, Value};
use tensorlift_interpreter::constant;

/// How many views in a row are looked through.
pub const MAX_VIEWS: usize = 8;

/// Larger constants are not searched for a pattern.
pub const MAX_SEARCHED: usize = 1 << 16;

/// Several rules ask at each use whether a constant is one number, so that search is shorter.
const MAX_UNIFORM: usize = 4096;

/// The operands of `value`, if it applies `function`.
pub fn as_map<const N: usize>(graph: &Graph, value: Value, function: Scalar) -> Option<[Value; N]> {
    (graph[value].op == Op::Map(function)).then(|| graph[value].operands[..].try_into().ok())?
}

pub fn as_view(graph: &Graph, value: Value) -> Option<(&Movement, Value)> {
    match &graph[value].op {
        Op::View(movement) => Some((movement, graph[value].operands[0])),
        _ => None,
    }
}

/// The operand of a broadcast.
pub fn as_broadcast(graph: &Graph, value: Value) -> Option<Value> {
    let (movement, source) = as_view(graph, value)?;
    matches!(movement, Movement::Broadcast(_)).then_some(source)
}

/// What lies beneath a value's views.
pub fn viewed(graph: &Graph, value: Value) -> Value {
    (0..MAX_VIEWS).fold(value, |value, _| {
        as_view(graph, value).map_or(value, |view| view.1)
    })
}

/// The constant of which `value` is a view, or which it is.
pub fn stored(graph: &Graph, value: Value) -> Option<&Array> {
    match &graph[viewed(graph, value)].op {
        Op::Constant(array) => Some(array),
        _ => None,
    }
}

/// The number that every element equals. Integers that `f64` cannot hold give `None`.
pub fn uniform(graph: &Graph, value: Value) -> Option<f64> {
    let array = stored(graph, value).filter(|array| array.size() <= MAX_UNIFORM)?;
    let first = array.bits().next()?;
    let number = array.dtype().decode(first);
    let exact = array.dtype().is_float() || number.abs() < (1_u64 << 53) as f64;
    (exact && array.bits().all(|bits| bits == first)).then_some(number)
}

/// The elements of a modest constant before it was broadcast.
pub fn before_broadcast(graph: &Graph, value: Value) -> Option<Array> {
    let source = as_broadcast(graph, value).unwrap_or(value);
    (graph.ty(source).size().as_usize()? <= MAX_SEARCHED).then(|| constant(graph, source))?
}

/// Whether `value` is a view of a constant without NaN or infinities. Reads all of it.
pub fn is_finite_constant(graph: &Graph, value: Value) -> bool {
    stored(graph, value).is_some_and(|array| {
        array
            .bits()
            .all(|bits| array.dtype().decode(bits).is_finite())
    })
}
