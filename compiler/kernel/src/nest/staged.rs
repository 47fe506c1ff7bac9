//! A nest whose lanes run across rows, each of which is contiguous in memory.
//!
//! A task transposes a few rows into its workspace, computes there, and transposes the results
//! back. That suits work that vectors do badly along a row: scans, lookups and short reductions.

use tensorlift_graph::{DType, Dim, Symbol};

use super::{Nest, jam, prepare};
use crate::cost::volume;
use crate::formula::FIRST_LOCAL;
use crate::generator::{Generator, Span, split_varying};
use crate::{Action, Expr, Formula, Id, Position, Store, estimate, extent};

pub(super) struct Staged {
    pub lane: Symbol,
    /// The axis along which results are adjacent, unless that is the lane axis.
    along: Option<Symbol>,
    outer: Vec<Symbol>,
    windows: Vec<Window>,
    /// Each load that reads a window, that window's number, and the load's position in it.
    loads: Vec<(Id, usize, Position)>,
}

/// The adjacent elements that one lane may read.
#[derive(PartialEq)]
struct Window {
    buffer: usize,
    dtype: DType,
    start: Dim,
    length: Dim,
}

impl Staged {
    /// Each way to stage a kernel, and the cycles that it takes.
    pub fn all(
        generator: &mut Generator,
        axes: &[Symbol],
        store: &Store,
        action: &Action,
    ) -> Vec<(Staged, f64)> {
        let is_adjacent = |axis: &&Symbol| store.at.value.slope(axis) == Some(Dim::ONE);
        let Some(adjacent) = axes.iter().find(is_adjacent) else {
            return Vec::new();
        };
        let scanned = match action {
            Action::Write => None,
            Action::Scan { axis, .. } if axis == adjacent => Some(axis),
            _ => return Vec::new(),
        };
        let lanes = axes.iter().rev().filter(|&axis| Some(axis) != scanned);
        let with_cycles = |lane| {
            let along = (lane != adjacent).then_some(adjacent);
            let staged = Staged::with_lane(generator, axes, store.value, lane, along)?;
            let cycles = staged.cycles(generator, store)?;
            Some((staged, cycles))
        };
        lanes.filter_map(with_cycles).collect()
    }

    fn with_lane(
        generator: &Generator,
        axes: &[Symbol],
        root: Id,
        lane: &Symbol,
        along: Option<&Symbol>,
    ) -> Option<Staged> {
        let formula = &generator.formula;
        let nodes = formula.reach(&[root]);
        let folded = nodes.iter().flat_map(|&id| formula[id].bound_axes());
        let inner: Vec<&Symbol> = folded.chain(along).collect();
        let outer: Vec<Symbol> = axes
            .iter()
            .filter(|&axis| axis != lane && Some(axis) != along)
            .cloned()
            .collect();
        if outer.iter().chain([lane]).any(|axis| inner.contains(&axis)) {
            return None;
        }
        let (mut windows, mut loads) = (Vec::new(), Vec::new());
        for &id in &nodes {
            let Expr::Load { buffer, at } = &formula[id] else {
                continue;
            };
            let looked_up = at
                .lookups
                .iter()
                .any(|lookup| formula.depends(lookup.1, lane));
            // An empty reduction makes no load, and the tensor may then be empty too.
            let may_be_skipped = |&fold: &Id| {
                let is_left =
                    |axis: &Symbol| extent(axis).bounds().0 < 1 && !formula.depends(id, axis);
                formula[fold].bound_axes().iter().any(is_left)
                    && formula.reach(&[fold]).contains(&id)
            };
            if looked_up
                || nodes.iter().any(may_be_skipped)
                || generator.linear_constant(id).is_some()
                || generator.access_cycles(at, Some(lane)) <= 1.0
            {
                continue;
            }
            let moving = inner
                .iter()
                .copied()
                .chain(at.lookups.iter().map(|lookup| &lookup.0));
            let (within, fixed) = split_varying(&at.value, moving.clone());
            let Some((lowest, length)) = range(&within, moving).filter(|_| !within.mentions(lane))
            else {
                continue;
            };
            // A row of unknown length may dwarf the work done on it, unless the results grow with it.
            let grows = |size: &Symbol| along.is_some_and(|axis| extent(axis).mentions(size));
            let is_short =
                length.bounds().1 <= (generator.target.l1_bytes / generator.lanes) as i64;
            if !is_short && length.any_symbol(&mut |size| at.lookups.is_empty() || !grows(size)) {
                continue;
            }
            let window = Window {
                buffer: *buffer,
                dtype: formula.dtype(id),
                start: fixed + &lowest,
                length,
            };
            let number = windows
                .iter()
                .position(|other| *other == window)
                .unwrap_or_else(|| {
                    windows.push(window);
                    windows.len() - 1
                });
            loads.push((
                id,
                number,
                Position {
                    value: within - lowest,
                    ..at.clone()
                },
            ));
        }
        (!loads.is_empty()).then(|| Staged {
            lane: lane.clone(),
            along: along.cloned(),
            outer,
            windows,
            loads,
        })
    }

    /// `root`, with the buffer and the offset that `place` gives for a window and a position in it.
    fn reading(
        &self,
        formula: &mut Formula,
        root: Id,
        place: &dyn Fn(usize, &Dim) -> (usize, Dim),
    ) -> Id {
        formula.rewrite(root, &mut |formula, id, mut expr| {
            if let Expr::Load { buffer, at } = &mut expr
                && let Some((_, window, within)) = self.loads.iter().find(|load| load.0 == id)
            {
                (*buffer, at.value) = place(*window, &within.value);
            }
            formula.add(expr, formula.dtype(id))
        })
    }

    /// The likely length of each row that is transposed, and the machine vectors that a vector of it takes.
    fn rows(&self, result: DType) -> impl Iterator<Item = (f64, f64)> {
        let windows = self
            .windows
            .iter()
            .map(|window| (window.length.clone(), window.dtype));
        let rows = windows.chain(self.along.iter().map(move |axis| (extent(axis), result)));
        rows.map(|(length, dtype)| (estimate(&length), dtype.size().div_ceil(4) as f64))
    }

    /// The workspace that one vector of rows takes.
    fn bytes(&self, generator: &Generator, store: &Store) -> f64 {
        let rows = self.rows(generator.formula.dtype(store.value));
        rows.map(|(length, parts)| length * parts).sum::<f64>() * (4 * generator.lanes) as f64
    }

    fn cycles(&self, generator: &mut Generator, store: &Store) -> Option<f64> {
        let lanes = generator.lanes;
        (self.bytes(generator, store) <= generator.target.l2_bytes as f64 / 2.0).then_some(())?;
        let place = |window: usize, within: &Dim| {
            (self.windows[window].buffer, within * lanes + &self.lane)
        };
        let root = self.reading(&mut generator.formula, store.value, &place);
        let transposing = |(length, parts): (f64, f64)| {
            let (squares, rest) = (length as usize / lanes, length as usize % lanes);
            let last = if rest > 0 {
                generator.transposing_cycles(rest)
            } else {
                0.0
            };
            // Squares of wide elements do not fit the registers.
            parts * parts * (squares as f64 * generator.transposing_cycles(lanes) + last + length)
        };
        let lane = std::slice::from_ref(&self.lane);
        let tasks = estimate(&volume(&self.outer)) * generator.trips(lane, Some(&self.lane));
        let axes: Vec<Symbol> = self
            .outer
            .iter()
            .chain(lane)
            .chain(&self.along)
            .cloned()
            .collect();
        Some(
            tasks
                * self
                    .rows(generator.formula.dtype(root))
                    .map(transposing)
                    .sum::<f64>()
                + generator.loop_cycles(&axes, root, Some(&self.lane)),
        )
    }

    pub fn generate(&self, generator: &mut Generator, store: &Store, action: &Action) {
        let lane = &self.lane;
        // Wider blocks share each lookup among more rows, if they still fit the first-level cache.
        let roomy = 2.0 * self.bytes(generator, store) <= generator.target.l1_bytes as f64
            && estimate(&extent(lane)) >= (8 * generator.lanes) as f64;
        let width = generator.lanes * if roomy { 2 } else { 1 };
        let first = generator.formula.axis(extent(lane));
        let slot = |position: &Dim| position * width + lane - &first;
        let mut local = |length: &Dim, dtype| generator.padded_buffer(&(length * width), dtype);
        let buffers: Vec<usize> = self
            .windows
            .iter()
            .map(|window| local(&window.length, window.dtype))
            .collect();
        let place = |window: usize, within: &Dim| (buffers[window], slot(within));
        let value = self.reading(&mut generator.formula, store.value, &place);
        let value = prepare::for_lane(generator, value, lane);

        generator.each_block_task(&self.outer, lane, width, |generator, rows| {
            generator.bind(&first, &rows.start);
            for (window, &buffer) in self.windows.iter().zip(&buffers) {
                let position = generator.formula.axis(&window.length);
                let value =
                    generator
                        .formula
                        .load(window.buffer, &window.start + &position, window.dtype);
                let at = slot(&Dim::from(&position)).into();
                transpose(
                    generator,
                    Store { buffer, at, value },
                    Span::whole(&position),
                    rows.clone(),
                );
            }
            let compute = |generator: &mut Generator, store: Store| {
                let spans: Vec<Span> = self.along.iter().map(Span::whole).collect();
                let nest = Nest::new(generator, &[], store, action.clone(), Some(lane.clone()));
                generator.scoped(|generator| {
                    generator.bind_lanes(&rows, width);
                    nest.run(generator, &spans);
                });
            };
            let Some(along) = &self.along else {
                return compute(
                    generator,
                    Store {
                        value,
                        ..store.clone()
                    },
                );
            };
            let (dtype, at) = (generator.formula.dtype(value), slot(&along.into()));
            let buffer = generator.padded_buffer(&(extent(along) * width), dtype);
            compute(
                generator,
                Store {
                    buffer,
                    at: at.clone().into(),
                    value,
                },
            );
            let value = generator.formula.load(buffer, at, dtype);
            transpose(
                generator,
                Store {
                    value,
                    ..store.clone()
                },
                rows,
                Span::whole(along),
            );
        });
        generator.skip_if_empty(self.along.as_slice());
    }
}

/// Copies what is adjacent along `read` to where it is adjacent along `written`.
fn transpose(generator: &mut Generator, store: Store, read: Span, written: Span) {
    let axes = [read.axis.clone(), written.axis.clone()];
    let weaves = jam::woven(generator, &store.at, &axes, &read.axis).is_some();
    let lane = &axes[usize::from(!weaves)];
    Nest::writing(generator, &axes, store, lane).run(generator, &[read, written]);
}

/// The least value of `offset` and how many there are up to the greatest, if it is linear in `symbols`.
fn range<'a>(offset: &Dim, symbols: impl Iterator<Item = &'a Symbol>) -> Option<(Dim, Dim)> {
    let (mut lowest, mut highest, mut any) = (offset.clone(), offset.clone(), Dim::ONE);
    for symbol in symbols.filter(|symbol| offset.mentions(symbol)) {
        // A slope that varies from task to task would make the workspace's size do so.
        let slope = offset
            .slope(symbol)
            .filter(|slope| !slope.any_symbol(&mut |other| other.id() >= FIRST_LOCAL))?;
        let mut ends = [&Dim::ZERO, symbol.highest()];
        if !slope.is_nonnegative() {
            (-slope).is_nonnegative().then_some(())?;
            ends.reverse();
        }
        (lowest, highest) = (lowest.with(symbol, ends[0]), highest.with(symbol, ends[1]));
        any = any * extent(symbol).minimum(1);
    }
    let length = (highest - &lowest + 1).maximum(0) * any;
    Some((lowest, length))
}
