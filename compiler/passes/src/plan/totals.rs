//! Cuts a long reduction to a few numbers into parts, since tasks are made of a kernel's results.

use std::borrow::Cow;

use tensorlift_graph::{DType, Dim, Graph, MAX_RANK, Monoid, Movement, Op, Pass, Rebuild, Value};

/// A shorter reduction is over before threads would help.
const LONG: usize = 1 << 17;
/// A part should be at least this long, so that folding its lanes costs little.
const PART: usize = 1 << 10;
/// More results than this make several tasks by themselves.
const FEW: usize = 128;
/// The most parts that an axis is cut into.
const PARTS: usize = 64;

/// Reduces each part, and then the parts' results. This reorders sums, but alike on any threads.
pub fn split_all(graph: &Graph) -> Cow<'_, Graph> {
    if graph.values().all(|value| Cut::of(graph, value).is_none()) {
        return Cow::Borrowed(graph);
    }
    Cow::Owned(Splitter(Rebuild::new(graph)).run())
}

/// Only the outermost axis is divided, which keeps every index affine.
struct Cut {
    monoid: Monoid,
    /// The operand's extents, with one that counts the parts first.
    shape: Vec<Dim>,
    /// How many of those, from the first on, are reduced.
    reduced: usize,
}

impl Cut {
    fn of(graph: &Graph, value: Value) -> Option<Cut> {
        let node = &graph[value];
        let Op::Reduce { monoid, ref axes } = node.op else {
            return None;
        };
        // A narrow float would round the parts' results.
        let narrow = matches!(node.ty.dtype, DType::F16 | DType::BF16);
        (node.ty.size().as_usize()? <= FEW && !narrow).then_some(())?;
        // Results that lie outside a reduced axis are rows, each a task already.
        let (front, kept) = graph.shape(node.operands[0]).split_at(axes.last()? + 1);
        node.ty.shape[..front.len()]
            .iter()
            .all(|extent| *extent == 1)
            .then_some(())?;
        let extents = front.iter();
        let mut shape: Vec<Dim> = extents.filter(|&extent| *extent != 1).cloned().collect();
        let fixed = |extents: &[Dim]| {
            let extents = extents.iter().filter_map(Dim::as_usize);
            extents.fold(1, usize::saturating_mul)
        };
        let (outer, inner) = shape.split_first()?;
        if outer.as_usize().is_some() && fixed(&shape).saturating_mul(fixed(kept)) < LONG {
            return None;
        }
        if fixed(inner) < PART {
            let outer = outer
                .as_usize()
                .filter(|_| shape.len() + kept.len() < MAX_RANK)?;
            let parts = (2..=PARTS).rfind(|&parts| outer.is_multiple_of(parts))?;
            shape.splice(..1, [parts.into(), (outer / parts).into()]);
        }
        let reduced = shape.len();
        shape.extend_from_slice(kept);
        Some(Cut {
            monoid,
            shape,
            reduced,
        })
    }
}

struct Splitter<'a>(Rebuild<'a>);

impl<'a> Pass<'a> for Splitter<'a> {
    fn rebuild(&mut self) -> &mut Rebuild<'a> {
        &mut self.0
    }

    fn visit(&mut self, old: Value) {
        let source = self.0.source;
        let Some(Cut {
            monoid,
            shape,
            reduced,
        }) = Cut::of(source, old)
        else {
            self.copy(old);
            return;
        };
        let reduce = |axes: Vec<usize>| Op::Reduce { monoid, axes };
        let within = reduce((1..reduced).collect());
        let steps = [
            Op::View(Movement::Reshape(shape)),
            within,
            reduce(vec![0]),
            Op::View(Movement::Reshape(source.shape(old).to_vec())),
        ];
        let mut value = self.0.get(source[old].operands[0]);
        for op in steps {
            value = self.0.replace(old, op, &[value]);
        }
    }
}
