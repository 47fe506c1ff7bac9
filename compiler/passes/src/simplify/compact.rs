//! Finds quantised weights that are better expanded by the product that reads them than by the folder.

use rustc_hash::FxHashSet;
use tensorlift_graph::{Dim, Graph, Op, Scalar, Value};

use super::Uses;
use super::inspect::{MAX_VIEWS, stored};

/// Fewer weights than this are not worth storing in fewer bits.
pub const LARGE_WEIGHTS: usize = 1 << 14;

/// With more rows than this, a product's time is that of its arithmetic.
const FEW_ROWS: i64 = 8;

/// Whether the time of a contraction can be that of reading its right factor.
pub fn has_few_rows(graph: &Graph, product: Value) -> bool {
    let (shape, right) = (graph.shape(product), graph.ty(graph[product].operands[1]));
    let rows: Dim = shape[right.rank() - 2..shape.len() - 1].iter().product();
    rows.bounds().0 <= FEW_ROWS
}

/// The casts of large constant bytes that lead, through a scale and a zero point, only to a product of few rows.
pub fn casts(graph: &Graph) -> FxHashSet<Value> {
    let widens_bytes = |&value: &Value| {
        matches!(graph[value].op, Op::Map(Scalar::Cast(to)) if to.is_float())
            && stored(graph, graph[value].operands[0])
                .is_some_and(|array| array.dtype().size() == 1 && array.size() >= LARGE_WEIGHTS)
    };
    let mut casts: FxHashSet<Value> = graph.values().filter(widens_bytes).collect();
    if !casts.is_empty() {
        let uses = Uses::of(graph);
        // Inside a loop the expansion would be hoisted, and then stored on every call.
        let outermost: FxHashSet<&Value> = graph
            .entries
            .iter()
            .flat_map(|entry| &entry.body.nodes)
            .collect();
        casts.retain(|&cast| {
            reader(graph, &uses, cast)
                .is_some_and(|product| outermost.contains(&product) && has_few_rows(graph, product))
        });
    }
    casts
}

/// The contraction whose right factor is all that becomes of `value`.
fn reader(graph: &Graph, uses: &Uses, mut value: Value) -> Option<Value> {
    for _ in 0..MAX_VIEWS {
        let user = uses.only_user(value)?;
        let (op, operands) = (&graph[user].op, &graph[user].operands);
        if *op == Op::Contract {
            return (operands[1] == value).then_some(user);
        }
        let steady = |&operand: &Value| operand == value || is_constant(graph, operand, MAX_VIEWS);
        let keeps_size = graph.ty(user).size() == graph.ty(value).size();
        (matches!(op, Op::Map(_) | Op::View(_)) && keeps_size && operands.iter().all(steady))
            .then_some(())?;
        value = user;
    }
    None
}

/// Whether `value` is a constant under at most `steps` views and casts.
fn is_constant(graph: &Graph, value: Value, steps: usize) -> bool {
    let passes = matches!(graph[value].op, Op::View(_) | Op::Map(Scalar::Cast(_)));
    matches!(graph[value].op, Op::Constant(_))
        || passes && steps > 0 && is_constant(graph, graph[value].operands[0], steps - 1)
}
