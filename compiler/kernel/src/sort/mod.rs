//! The schedules for sorting. Each orders integer keys, and writes their positions.

mod bitonic;
mod insertion;
mod ranks;
mod tournament;

use tensorlift_graph::{DType, Dim, Scalar, Symbol};
use tensorlift_loops::Register;

use crate::generator::{Generator, Span};
use crate::nest::Nest;
use crate::{Expr, Formula, Id, Store, estimate, extent};

/// The line that a task sorts.
struct Line<'a> {
    axis: &'a Symbol,
    key: Id,
    store: &'a Store,
}

/// The keys' buffer and the positions', each with its element type.
type Buffers = [(usize, DType); 2];

pub(crate) fn generate(
    generator: &mut Generator,
    axes: &[Symbol],
    store: &Store,
    axis: &Symbol,
    descending: bool,
    kept: Option<usize>,
) -> &'static str {
    let key = integer_key(&mut generator.formula, store.value, descending);
    let (line, count, lanes) = (Line { axis, key, store }, extent(axis), generator.lanes);
    // Counting takes quadratic time, so it is chosen by the true length, never by a likely one.
    let counted = longest(|count| ranks::cycles(count, lanes) < bitonic::cycles(count, lanes));
    let sorting = |count: f64| ranks::cycles(count, lanes).min(bitonic::cycles(count, lanes));
    let selecting =
        |count: f64| kept.map_or(f64::INFINITY, |kept| tournament::cycles(count, kept, lanes));
    let sorted = longest(|count| sorting(count) <= selecting(count));

    let others: Vec<&Symbol> = axes.iter().filter(|&other| other != axis).collect();
    let alone = sorting(estimate(&count)).min(selecting(estimate(&count)));
    if let Some((across, cycles)) = insertion::Across::choose(generator, &line, &others, kept)
        && cycles < alone
    {
        across.generate(generator, &line, &others);
    } else {
        generator.each_task_of(&others, |generator| {
            generator.branch_less(&sorted.into(), &count, &mut |generator, long| match kept {
                Some(kept) if long => tournament::select(generator, &line, kept),
                _ => generator.branch_less(&counted.into(), &count, &mut |generator, long| {
                    let sort = if long { bitonic::sort } else { ranks::sort };
                    sort(generator, &line);
                }),
            });
        });
    }
    generator.skip_if_empty(std::slice::from_ref(axis));
    "sort"
}

/// About the greatest length for which `holds` does.
fn longest(holds: impl Fn(f64) -> bool) -> usize {
    let mut lengths = (0..8 * 48).map(|eighths| (f64::from(eighths) / 8.0).exp2().round());
    lengths.rfind(|&length| holds(length)).unwrap_or(0.0) as usize
}

impl Line<'_> {
    fn buffers(&self, generator: &mut Generator, elements: &Dim) -> Buffers {
        [generator.formula.dtype(self.key), DType::I32]
            .map(|dtype| (generator.local_buffer(elements, dtype), dtype))
    }
}

/// The position along `axis`, as an `i32`.
fn position(generator: &mut Generator, axis: &Symbol) -> Id {
    let index = Expr::Index(Dim::from(axis).into());
    generator.formula.add(index, DType::I32)
}

/// Writes `value` for each position of `axis`, side by side from `start` on.
fn fill(generator: &mut Generator, buffer: usize, start: &Dim, axis: &Symbol, value: Id) {
    let at = (start + axis).into();
    copy(generator, axis, Store { buffer, at, value });
}

fn copy(generator: &mut Generator, axis: &Symbol, store: Store) {
    Nest::writing(generator, &[], store, axis).run(generator, &[Span::whole(axis)]);
}

/// A signed integer that is in the order wanted.
fn integer_key(formula: &mut Formula, value: Id, descending: bool) -> Id {
    let dtype = formula.dtype(value);
    let (float, signed) = if dtype.size() == 8 {
        (DType::F64, DType::I64)
    } else {
        (DType::F32, DType::I32)
    };
    let [lowest, highest] =
        [f64::NEG_INFINITY, f64::INFINITY].map(|bound| formula.number(bound, signed));
    let key = if dtype.is_float() {
        let value = formula.cast(value, float);
        let magnitude = formula.map(Scalar::Abs, &[value]);
        let above = formula.map(Scalar::Bitcast(signed), &[magnitude]);
        let below = formula.map(Scalar::Neg, &[above]);
        let zero = formula.number(0.0, float);
        let negative = formula.map(Scalar::Less, &[value, zero]);
        let ordered = formula.map(Scalar::Select, &[negative, below, above]);
        let is_number = formula.map(Scalar::Equal, &[value, value]);
        formula.map(Scalar::Select, &[is_number, ordered, highest])
    } else if dtype.is_unsigned() && dtype.size() >= 4 {
        let bits = formula.cast(value, signed);
        formula.map(Scalar::Xor, &[bits, lowest])
    } else {
        formula.cast(value, signed)
    };
    if descending {
        formula.map(Scalar::Not, &[key])
    } else {
        key
    }
}

/// Whether the first of two elements belongs after the second. Positions break ties, which makes the sort stable.
fn is_after(generator: &mut Generator, keys: [Register; 2], positions: [Register; 2]) -> Register {
    let tied = generator.map(Scalar::Equal, &keys);
    let [by_position, by_key] =
        [positions, keys].map(|[a, b]| generator.map(Scalar::Less, &[b, a]));
    generator.map(Scalar::Select, &[tied, by_position, by_key])
}
