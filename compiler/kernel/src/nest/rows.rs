//! Folds several rows side by side.
//!
//! One row of a few vectors leaves the core waiting for each fold of the lanes, and one long row
//! is a single stream from memory. Several rows overlap both.

use tensorlift_graph::{Dim, Symbol};

use super::jam::{Jam, Sharing};
use super::reductions;
use crate::generator::{Generator, is_at_most};
use crate::{Id, Store, extent};

/// The most rows that are taken together.
const MOST_ROWS: usize = 4;

/// Rows that are read more than once are taken together up to this many vectors. Longer ones gain
/// little, and would push each other out of the cache.
const MOST_VECTORS: usize = 16;

/// A kernel with more expressions than this is not copied for each row.
const MOST_EXPRESSIONS: usize = 48;

/// How to take rows along `axis` together, and when: a number that is 1 if the sizes suit it.
pub(super) fn choose(
    generator: &Generator,
    root: Id,
    axis: &Symbol,
    lane: Option<&Symbol>,
) -> Option<(Jam, Dim)> {
    let (formula, reductions) = (&generator.formula, reductions(generator, root));
    let runs_across_lanes =
        |&id: &Id| formula.depends(id, axis) && lane.is_none_or(|lane| !formula.depends(id, lane));
    let bodies = reductions.iter().map(|&id| formula[id].operands()[0]);
    let copies = bodies
        .map(|body| generator.interleaving(body))
        .min()?
        .min(MOST_ROWS);
    let suits = copies > 1
        && reductions.iter().all(runs_across_lanes)
        && formula.reach(&[root]).len() <= MOST_EXPRESSIONS;
    let many = is_at_most(&(4 * copies).into(), &extent(axis));
    let short = lane.map_or(Dim::ONE, |lane| {
        is_at_most(&extent(lane), &longest(generator))
    });
    let jam = Jam {
        axis: axis.clone(),
        copies: vec![copies],
        sharing: Sharing::Rows,
    };
    suits.then(|| (jam, many * short))
}

fn longest(generator: &Generator) -> Dim {
    (MOST_VECTORS * generator.lanes).into()
}

/// Computes what each row's stores share. `places` are the rows' positions along `axis`.
pub(super) fn fold(
    generator: &mut Generator,
    store: &Store,
    axis: &Symbol,
    places: &[Dim],
    lane: Option<&Symbol>,
) {
    let copies = |generator: &mut Generator, id: Id| -> Vec<Id> {
        let copy = |place| generator.formula.substitute(id, axis, place);
        places.iter().map(copy).collect()
    };
    let roots = copies(generator, store.value);
    if let Some(lane) = lane {
        let length = extent(lane).minimum(longest(generator));
        for &root in &roots {
            generator.plan_stashes(root, lane, &length);
        }
    }
    for id in reductions(generator, store.value) {
        if generator.is_ready(id) {
            let ids = copies(generator, id);
            for (&id, total) in ids.iter().zip(generator.reduce(&ids)) {
                generator.provide(id, total);
            }
        }
    }
    if lane.is_some() {
        generator.hoist(&roots);
    }
}
