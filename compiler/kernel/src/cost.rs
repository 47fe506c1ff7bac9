//! Estimates of cycles, by which schedules are chosen.

use tensorlift_graph::{Dim, Scalar, Symbol};

use crate::formula::FIRST_LOCAL;
use crate::generator::Generator;
use crate::{Expr, Formula, Id, Kernel, Position, Store, extent};

/// What a symbol is taken to be when a schedule must be chosen before it is known.
const TYPICAL_EXTENT: i64 = 64;

/// How fast one core reads main memory.
pub(crate) const MEMORY_BYTES_PER_CYCLE: f64 = 9.0;

/// What it takes to clamp an index that all lanes share, and to make an address of it.
const LOOKUP_CYCLES: f64 = 3.0;

/// The longest stride, in elements, that is read as whole vectors and shuffled.
pub(crate) const SHORT_STRIDE: usize = 4;

/// A likely value of `dim`.
pub fn estimate(dim: &Dim) -> f64 {
    // Each size that depends on data may be bounded by the one before, in a chain as long as the graph.
    estimate_through(dim, 8)
}

/// Follows at most `links` bounds from one symbol to the next.
fn estimate_through(dim: &Dim, links: usize) -> f64 {
    let typical = |symbol: &Symbol| {
        let highest = match links {
            0 => symbol.highest().bounds().1,
            _ => estimate_through(symbol.highest(), links - 1) as i64,
        };
        Some(TYPICAL_EXTENT.min(highest).max(symbol.lowest()))
    };
    match (dim.evaluate(&typical), dim.bounds().1) {
        (None, _) => f64::from(u32::MAX),
        // Strided windows can use a typical input up. At no elements, every schedule would look free.
        (Some(..=0), highest @ 1..) => TYPICAL_EXTENT.min(highest) as f64,
        (Some(value), _) => value as f64,
    }
}

/// The number of indices of `axes`.
pub(crate) fn volume<'a>(axes: impl IntoIterator<Item = &'a Symbol>) -> Dim {
    axes.into_iter().map(extent).product()
}

/// Cycles per vector of one function.
fn function_cycles(function: Scalar) -> f64 {
    use Scalar::*;
    match function {
        Div | Sqrt => 4.0,
        Exp | Expm1 => 5.0,
        Log | Log1p | Tanh | Erf | Sigmoid => 8.0,
        Sin | Cos | Tan | Asin | Acos | Atan | Sinh | Cosh | Asinh | Acosh | Atanh | Pow | Rem => {
            20.0
        }
        _ => 0.5,
    }
}

impl Formula {
    /// Cycles per vector of `root`'s arithmetic and loads, outside any reduction.
    pub(crate) fn arithmetic_cycles(&self, root: Id) -> f64 {
        let cycles = |id| match &self[id] {
            Expr::Map(function, _) => function_cycles(*function),
            Expr::Load { .. } | Expr::Index(_) => 0.5,
            _ => 0.0,
        };
        self.reach_in_one_loop(&[root])
            .into_iter()
            .map(cycles)
            .sum()
    }
}

impl Generator {
    /// Cycles to load or store one vector along `lane`.
    pub(crate) fn access_cycles(&self, at: &Position, lane: Option<&Symbol>) -> f64 {
        let Some(lane) = lane else {
            return 0.5 + LOOKUP_CYCLES * at.lookups.len() as f64;
        };
        let looked_up = at
            .lookups
            .iter()
            .any(|lookup| self.formula.depends(lookup.1, lane));
        match at
            .value
            .slope(lane)
            .filter(|_| !looked_up)
            .map(|slope| slope.bounds())
        {
            Some((-1..=1, -1..=1)) => 0.5,
            Some((stride, same))
                if stride == same && (2..=SHORT_STRIDE as i64).contains(&stride) =>
            {
                stride as f64
            }
            Some(_) => 1.5 * self.lanes as f64,
            None => 2.0 * self.lanes as f64,
        }
    }

    /// Cycles to load this many vectors, a square at most, by transposing rows.
    pub(crate) fn transposing_cycles(&self, vectors: usize) -> f64 {
        (self.lanes + 2 * vectors) as f64
    }

    /// How many times a loop nest over `axes` runs its body.
    pub(crate) fn trips(&self, axes: &[Symbol], lane: Option<&Symbol>) -> f64 {
        let trips = |axis| {
            let step = if Some(axis) == lane { self.lanes } else { 1 };
            (estimate(&extent(axis)) / step as f64).ceil().max(1.0)
        };
        axes.iter().map(trips).product()
    }

    /// Cycles to compute `root` over `axes`, with vectors along `lane`.
    pub(crate) fn loop_cycles(&self, axes: &[Symbol], root: Id, lane: Option<&Symbol>) -> f64 {
        let mut total = self.trips(axes, lane);
        for id in self.formula.reach_in_one_loop(&[root]) {
            let varies: Vec<Symbol> = axes
                .iter()
                .filter(|axis| self.formula.depends(id, axis))
                .cloned()
                .collect();
            let lane = lane.filter(|lane| self.formula.depends(id, lane));
            let each = match &self.formula[id] {
                Expr::Map(function, _) => function_cycles(*function),
                Expr::Load { at, .. } if self.linear_constant(id).is_none() => {
                    self.access_cycles(at, lane)
                }
                Expr::Load { .. } | Expr::Index(_) => 0.5,
                Expr::Write { at, .. } => 2.0 * self.access_cycles(at, lane),
                // A reduction that an enclosing loop has computed already is counted there.
                Expr::Reduce { axes: folded, .. } if folded == axes => 0.0,
                Expr::Reduce { axes, body, .. } if lane.is_some() => {
                    self.loop_cycles(axes, *body, lane)
                }
                Expr::Reduce { axes, body, .. } => self.best_reduction_lane(axes, *body).1,
                _ => 0.0,
            };
            total += each * self.trips(&varies, lane);
        }
        total
    }

    /// The axis of a reduction to put in the lanes, which are folded at the end, and the cycles that takes.
    pub(crate) fn best_reduction_lane<'a>(
        &self,
        axes: &'a [Symbol],
        body: Id,
    ) -> (Option<&'a Symbol>, f64) {
        const FOLD_CYCLES: f64 = 6.0;
        let choices = axes.iter().map(|axis| {
            (
                Some(axis),
                self.loop_cycles(axes, body, Some(axis)) + FOLD_CYCLES,
            )
        });
        cheapest(choices.chain([(None, self.loop_cycles(axes, body, None))]))
            .expect("there is a choice")
    }
}

/// The first of the choices that cost least.
pub(crate) fn cheapest<T>(choices: impl IntoIterator<Item = (T, f64)>) -> Option<(T, f64)> {
    choices.into_iter().min_by(|a, b| a.1.total_cmp(&b.1))
}

/// The size of a kernel's job, whatever its schedule.
pub(crate) struct Work {
    pub operations: Dim,
    pub cycles: Dim,
}

impl Work {
    pub fn of(generator: &Generator, axes: &[Symbol], store: &Store) -> Work {
        let formula = &generator.formula;
        let nodes = formula.reach(&[store.value]);
        let mut all_axes: Vec<&Symbol> = nodes
            .iter()
            .flat_map(|&id| formula[id].bound_axes())
            .chain(axes)
            .collect();
        all_axes.sort();
        all_axes.dedup();
        // Counted in half cycles per vector.
        let (mut operations, mut effort) = (Dim::ZERO, volume(axes) * 3);
        for &id in &nodes {
            let (count, cycles) = match &formula[id] {
                Expr::Map(function, _) => (1, function_cycles(*function)),
                Expr::Reduce { .. } => (1, 1.0),
                Expr::Contract { .. } | Expr::Attend { .. } => (2, 0.5),
                Expr::Load { .. } | Expr::Write { .. } => (0, 1.5),
                _ => continue,
            };
            let runs_over = |axis: &&Symbol| {
                formula.depends(id, axis) || formula[id].bound_axes().contains(axis)
            };
            let elements = volume(all_axes.iter().copied().filter(runs_over));
            operations = operations + &elements * count;
            effort = effort + elements * (2.0 * cycles) as i64;
        }
        Work {
            operations,
            cycles: effort.floor_div(2 * generator.lanes),
        }
    }
}

impl Kernel {
    /// Roughly how many bytes it reads and writes, given the size of each buffer.
    pub fn traffic(&self, buffer_bytes: impl Fn(usize) -> Dim) -> Dim {
        let formula = &self.formula;
        let touched = |buffer, at: &Position, id| {
            let is_axis = |symbol: &&Symbol| {
                symbol.id() >= FIRST_LOCAL && at.lookups.iter().all(|lookup| lookup.0 != **symbol)
            };
            let looked_up = |axis: &&Symbol| {
                at.lookups
                    .iter()
                    .any(|lookup| formula.depends(lookup.1, axis))
            };
            let symbols = at.value.symbols();
            let bytes = volume(
                symbols
                    .iter()
                    .filter(is_axis)
                    .chain(self.axes.iter().filter(looked_up)),
            ) * formula.dtype(id).size();
            if estimate(&bytes) < estimate(&buffer_bytes(buffer)) {
                bytes
            } else {
                buffer_bytes(buffer)
            }
        };
        let others = formula
            .reach(&[self.store.value])
            .into_iter()
            .filter_map(|id| match &formula[id] {
                Expr::Load { buffer, at } => Some(touched(*buffer, at, id)),
                Expr::Write { .. } => Some(volume(&self.axes) * formula.dtype(id).size()),
                _ => None,
            });
        others.sum::<Dim>() + volume(&self.axes) * formula.dtype(self.store.value).size()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_extent_after_long_strides_is_not_taken_for_empty() {
        let samples = Dim::from(&Symbol::new(0, "samples", 0, 1_000_000.into()));
        assert!(estimate(&((&samples - 400).floor_div(320) + 1)) >= 1.0);
        assert!(estimate(&-samples) < 0.0);
    }
}
