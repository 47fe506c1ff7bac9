//! Folds several rows side by side.
//!
//! One row of a few vectors leaves the core waiting for each fold of the lanes, and one long row
//! is a single stream from memory. Several rows overlap both. A product whose factors both run
//! along the sum takes a few rows of each, which then share their loads.

use tensorlift_graph::{Dim, Symbol};

use super::loops::shift;
use super::{only_product, reductions};
use crate::cost::cheapest;
use crate::generator::{Generator, Span, is_at_most};
use crate::{Expr, Id, Store, estimate, extent};

/// The most rows that are taken together along one axis.
const MOST_ROWS: usize = 4;

/// Rows that are read more than once are taken together up to this many vectors. Longer ones gain
/// little, and would push each other out of the cache.
const MOST_VECTORS: usize = 16;

/// A kernel with more expressions than this is not copied for each row.
const MOST_EXPRESSIONS: usize = 48;

/// The cycles of a fold of the lanes that pass unseen beside other rows' folds.
const OVERLAPPED_CYCLES: f64 = 4.0;

/// Writes some stores in loops over some spans.
type Finish<'a> = dyn Fn(&mut Generator, &[Span], &[Store]) + 'a;

/// The innermost axes outside the reductions, outermost first, each with how many rows go together.
pub(super) struct Rows(pub Vec<(Symbol, usize)>);

impl Rows {
    /// Rows along `axis`, and when to take them: a number that is 1 if the sizes suit it.
    pub fn along(
        generator: &Generator,
        root: Id,
        axis: &Symbol,
        lane: Option<&Symbol>,
    ) -> Option<(Rows, Dim)> {
        let (formula, reductions) = (&generator.formula, reductions(generator, root));
        let runs_across_lanes = |&id: &Id| {
            formula.depends(id, axis) && lane.is_none_or(|lane| !formula.depends(id, lane))
        };
        let bodies = reductions.iter().map(|&id| formula[id].operands()[0]);
        let copies = bodies.map(|body| generator.interleaving(body)).min()?;
        let copies = copies.min(MOST_ROWS);
        let suits = copies > 1
            && reductions.iter().all(runs_across_lanes)
            && formula.reach(&[root]).len() <= MOST_EXPRESSIONS;
        let many = is_at_most(&(4 * copies).into(), &extent(axis));
        let short = lane.map_or(Dim::ONE, |lane| {
            is_at_most(&extent(lane), &longest(generator))
        });
        suits.then(|| (Rows(vec![(axis.clone(), copies)]), many * short))
    }

    /// Rows of both factors, if `root` holds one sum of products of floats over all `axes`, and the
    /// cycles that sharing their loads saves.
    pub fn of_factors(generator: &Generator, root: Id, axes: &[Symbol]) -> Option<(Rows, f64)> {
        let formula = &generator.formula;
        let (sum, depth, factors) = only_product(generator, root)?;
        let body = &formula[sum].operands()[0];
        let suits = formula.dtype(sum).is_float()
            && axes.iter().all(|axis| formula.depends(sum, axis))
            && formula.reach(&[root]).len() <= MOST_EXPRESSIONS / 2;
        let longest_without = |other: &Id| {
            let own = axes
                .iter()
                .rev()
                .filter(|axis| suits && !formula.depends(*other, axis));
            cheapest(own.map(|axis| (axis, -estimate(&extent(axis)))))
        };
        let mut pair = [longest_without(&factors[0])?, longest_without(&factors[1])?];
        // The factor with fewer rows stays in the cache while the other passes.
        pair.sort_by(|a, b| a.1.total_cmp(&b.1));
        let [longer, shorter] = pair.map(|axis| (-axis.1 as usize).max(1));
        // Register tiles fill their lanes from here on, and may save products by Winograd's method.
        (shorter < generator.lanes).then_some(())?;
        let long = generator.interleaving(*body).min(longer);
        // Beside the sums, the registers hold a vector of each of the shorter side's rows.
        let registers = generator.target.registers() / formula.dtype(sum).size().div_ceil(4);
        let short = shorter.div_ceil(shorter.div_ceil(((registers - 2) / (long + 1)).max(1)));
        let (lane, _) = generator.best_reduction_lane(depth, *body);
        let alone = generator.trips(axes, None) * generator.loop_cycles(depth, *body, Some(lane?));
        let share = (0.06 + 0.4 * (long + short) as f64 / (long * short) as f64).max(0.35);
        let rows = Rows(vec![(pair[0].0.clone(), long), (pair[1].0.clone(), short)]);
        Some((
            rows,
            alone * (1.0 - share) + OVERLAPPED_CYCLES * generator.trips(axes, None),
        ))
    }

    /// How many positions of `axis` go together, if it is one of these.
    pub fn copies(&self, axis: &Symbol) -> Option<usize> {
        self.0.iter().find(|row| row.0 == *axis).map(|row| row.1)
    }

    /// Opens the loops over the first of `spans`, which are these axes. `finish` gets the other
    /// spans and the stores of each group of rows, whose reductions are done.
    pub fn each_group(
        &self,
        generator: &mut Generator,
        spans: &[Span],
        stores: &[Store],
        lane: Option<&Symbol>,
        finish: &Finish<'_>,
    ) {
        let Some(most) = spans.first().and_then(|span| self.copies(&span.axis)) else {
            // The rows left over sum in the same order, so that equal rows give equal results.
            generator.rows_together = self.0.iter().map(|row| row.1).product();
            fold(generator, stores, lane);
            finish(generator, spans, stores);
            generator.rows_together = 1;
            return;
        };
        let (mut rest, axis) = (spans[0].clone(), &spans[0].axis);
        let sizes: Vec<usize> = match extent(axis).modulo(most).as_usize() {
            Some(0) => vec![most],
            Some(left_over) => vec![most, left_over],
            // Each further group along the shorter side would read the longer side's rows again.
            None if self.0[0].0 != *axis => (1..=most).rev().collect(),
            None => vec![most, 1],
        };
        for copies in sizes {
            let places = (0..copies).flat_map(|copy| stores.iter().map(move |store| (store, copy)));
            let shifted: Vec<Store> = places
                .map(|(store, copy)| shift(generator, store, axis, &(Dim::from(axis) + copy)))
                .collect();
            rest = generator.whole_pieces(&rest, copies, |generator, piece| {
                generator.bind(axis, &piece.start);
                self.each_group(generator, &spans[1..], &shifted, lane, finish);
            });
        }
    }
}

fn longest(generator: &Generator) -> Dim {
    (MOST_VECTORS * generator.lanes).into()
}

/// Computes the reductions of all `stores`, in as few loops as their dependences allow.
fn fold(generator: &mut Generator, stores: &[Store], lane: Option<&Symbol>) {
    let roots: Vec<Id> = stores.iter().map(|store| store.value).collect();
    if let Some(lane) = lane {
        let length = extent(lane).minimum(longest(generator));
        for &root in &roots {
            generator.plan_stashes(root, lane, &length);
        }
    }
    let mut pending: Vec<Id> = roots
        .iter()
        .flat_map(|&root| reductions(generator, root))
        .collect();
    pending.retain(|&id| generator.is_ready(id));
    while let Some(&first) = pending.first() {
        let formula = &generator.formula;
        let kind = |id: Id| match &formula[id] {
            Expr::Reduce { monoid, axes, .. } => Some((*monoid, axes, formula.dtype(id))),
            _ => None,
        };
        let waits = |id: Id| {
            let needed = formula.reach(&formula[id].operands());
            needed.iter().any(|other| pending.contains(other))
        };
        let (ids, later): (Vec<Id>, Vec<Id>) = pending
            .iter()
            .partition(|&&id| kind(id) == kind(first) && !waits(id));
        for (&id, total) in ids.iter().zip(generator.reduce(&ids)) {
            generator.provide(id, total);
        }
        pending = later;
    }
    if lane.is_some() {
        generator.hoist(&roots);
    }
}
