//! Chooses an axis of which a nest computes several positions together.

use tensorlift_graph::{Dim, Symbol};

use crate::cost::cheapest;
use crate::generator::Generator;
use crate::{Expr, Id, Position, Store, estimate, extent};

/// The longest rows that are woven, as each vector of them takes a shuffle for each column.
const MOST_WOVEN: usize = 8;

/// An axis whose positions share loads or stores.
pub(super) struct Jam {
    pub axis: Symbol,
    /// How many are computed together, while that many are left. Then the next number is tried.
    pub copies: Vec<usize>,
    pub sharing: Sharing,
}

#[derive(PartialEq)]
pub(super) enum Sharing {
    /// The copies' results alternate in memory.
    Woven,
    /// The copies' loads are the columns of contiguous rows.
    Transposed,
    /// The copies' windows overlap.
    Sliding,
}

impl Jam {
    /// Whether one step takes all of the axis, wherever its loop stands.
    pub fn is_whole(&self) -> bool {
        self.sharing != Sharing::Sliding && extent(&self.axis).at_most(&self.copies[0].into())
    }

    pub fn choose(
        generator: &mut Generator,
        axes: &[Symbol],
        store: &Store,
        lane: &Symbol,
    ) -> Option<Jam> {
        let others: Vec<&Symbol> = axes.iter().filter(|&axis| axis != lane).collect();
        woven(generator, &store.at, axes, lane)
            .or_else(|| transposed_axis(generator, store.value, &others, lane))
            .or_else(|| sliding_axis(generator, store.value, &others))
    }
}

/// A short axis that fills the gaps between the lanes of a store.
pub(super) fn woven(
    generator: &Generator,
    at: &Position,
    axes: &[Symbol],
    lane: &Symbol,
) -> Option<Jam> {
    let stride = at.value.slope(lane)?.as_usize();
    let stride = stride.filter(|stride| (2..=MOST_WOVEN.min(generator.lanes)).contains(stride))?;
    let fills = |axis: &&Symbol| {
        extent(axis) == Dim::from(stride) && at.value.slope(axis) == Some(Dim::ONE)
    };
    let axis = axes.iter().find(fills)?.clone();
    Some(Jam {
        axis,
        copies: vec![stride],
        sharing: Sharing::Woven,
    })
}

pub(super) fn loads(generator: &Generator, roots: &[Id]) -> Vec<Id> {
    let formula = &generator.formula;
    formula
        .reach(roots)
        .into_iter()
        .filter(|&id| matches!(formula[id], Expr::Load { .. }))
        .collect()
}

/// An axis along which a load is contiguous that the lanes would have to gather.
fn transposed_axis(
    generator: &Generator,
    root: Id,
    axes: &[&Symbol],
    lane: &Symbol,
) -> Option<Jam> {
    let formula = &generator.formula;
    let folds = |&id: &Id| !formula[id].bound_axes().is_empty();
    if formula.arithmetic_cycles(root) >= 16.0 || formula.reach(&[root]).iter().any(folds) {
        return None;
    }
    let positions = loads(generator, &[root])
        .into_iter()
        .filter_map(|id| formula[id].position());
    let mut gathered = positions
        .filter(|at| at.lookups.is_empty() && generator.access_cycles(at, Some(lane)) >= 2.0);
    let axis = gathered.find_map(|at| {
        axes.iter()
            .find(|axis| at.value.slope(axis) == Some(Dim::ONE))
    })?;
    let (length, lanes) = (extent(axis), generator.lanes);
    let mut copies = match length.as_usize() {
        Some(length) => vec![lanes.min(length), length % lanes],
        None => vec![length.bounds().1.clamp(0, lanes as i64) as usize],
    };
    copies.dedup();
    copies.retain(|&copies| copies > 1);
    (!copies.is_empty()).then(|| Jam {
        axis: (*axis).clone(),
        copies,
        sharing: Sharing::Transposed,
    })
}

/// How many fewer cycles a nest over `axes` takes than it would if it gathered every strided load.
pub(super) fn saved_by_transposing(
    generator: &Generator,
    axes: &[Symbol],
    root: Id,
    lane: &Symbol,
) -> f64 {
    let others: Vec<&Symbol> = axes.iter().filter(|&axis| axis != lane).collect();
    let Some(Jam { axis, copies, .. }) = transposed_axis(generator, root, &others, lane) else {
        return 0.0;
    };
    let transposing = generator.transposing_cycles(copies[0]) / copies[0] as f64;
    let saved = |id| {
        let formula = &generator.formula;
        let at = formula[id].position().filter(|at| at.lookups.is_empty())?;
        (at.value.slope(&axis)? == 1 && generator.linear_constant(id).is_none()).then_some(())?;
        let varies: Vec<Symbol> = axes
            .iter()
            .filter(|axis| formula.depends(id, axis))
            .cloned()
            .collect();
        let each = generator.access_cycles(at, Some(lane)) - transposing;
        Some(each.max(0.0) * generator.trips(&varies, Some(lane)))
    };
    loads(generator, &[root])
        .into_iter()
        .filter_map(saved)
        .sum()
}

/// The axis along which unrolled windows overlap most, and how many of them fit the registers.
fn sliding_axis(generator: &mut Generator, root: Id, axes: &[&Symbol]) -> Option<Jam> {
    let single = loads(generator, &[root]).len();
    let formula = &generator.formula;
    if single < 6
        || formula
            .reach(&[root])
            .iter()
            .any(|&id| !formula[id].bound_axes().is_empty())
    {
        return None;
    }
    let (axis, pair) = cheapest(axes.iter().rev().map(|&axis| {
        let next = generator
            .formula
            .substitute(root, axis, &(Dim::from(axis) + 1));
        (axis, loads(generator, &[root, next]).len() as f64)
    }))?;
    let (length, most) = (
        estimate(&extent(axis)) as usize,
        generator.target.registers() / 4,
    );
    // Each position that is left over costs about as much as a group.
    let steps = |copies: usize| {
        (
            copies,
            (length / copies) as f64 * (2 + copies) as f64 + (length % copies) as f64 * 4.0,
        )
    };
    let (copies, _) = cheapest((2..=most.min(length)).rev().map(steps))?;
    (pair < 1.8 * single as f64).then(|| Jam {
        axis: axis.clone(),
        copies: vec![copies],
        sharing: Sharing::Sliding,
    })
}
