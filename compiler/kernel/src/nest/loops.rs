//! Emits the loops of a nest.

use std::collections::BTreeSet;

use tensorlift_graph::{Dim, Symbol};
use tensorlift_loops::Cpu;

use super::jam::{self, Jam, Sharing};
use super::reductions;
use super::rows::Rows;
use super::{bitwise, scan, scatter};
use crate::cost::volume;
use crate::generator::{Generator, Span, Streaming};
use crate::{Action, Expr, Id, Store, extent};

/// From this many cycles on, the processor no longer overlaps one step of a loop with the next.
const LONG_CHAIN_CYCLES: f64 = 24.0;

/// Up to this many cycles, a vector's work costs less than the loop around it.
const LIGHT_CYCLES: f64 = 2.0;

/// Two loads and an instruction of the quickest kind.
const BARE_CYCLES: f64 = 1.5;

/// Loops that store an expression. Other schedules use them too, to pack and unpack their tiles.
pub(crate) struct Nest {
    store: Store,
    action: Action,
    lane: Option<Symbol>,
    /// Machine vectors per step along the lane axis.
    vectors: usize,
    jam: Option<Jam>,
    rows: Option<Rows>,
    streaming: Streaming,
    /// Whether the destination has room for whole vectors.
    padded: bool,
}

impl Nest {
    pub fn new(
        generator: &mut Generator,
        axes: &[Symbol],
        store: Store,
        action: Action,
        lane: Option<Symbol>,
    ) -> Nest {
        let jam = lane
            .as_ref()
            .filter(|_| action == Action::Write)
            .and_then(|lane| Jam::choose(generator, axes, &store, lane));
        // Woven copies may all wait for one long chain, which only more vectors can hide.
        let is_long = generator.formula.arithmetic_cycles(store.value) >= LONG_CHAIN_CYCLES;
        let waits = |jam: &Jam| jam.sharing == Sharing::Woven && is_long;
        let vectors = if !jam.as_ref().is_none_or(waits) {
            1
        } else {
            generator.interleaving(store.value)
        };
        let formula = &generator.formula;
        let nodes = formula.reach(&[store.value]);
        let folded = nodes
            .iter()
            .flat_map(|&id| formula[id].bound_axes())
            .filter(|axis| !axes.contains(axis));
        let folded: BTreeSet<&Symbol> = folded.collect();
        // Symbolic sizes may turn out large, and fetching ahead costs little where they do not.
        let bytes =
            volume(axes.iter().chain(folded.iter().copied())) * formula.dtype(store.value).size();
        let is_large = bytes.bounds().1 > generator.target.l2_bytes as i64;
        // Two operands and one instruction keep enough loads in flight, and fetching only competes with them.
        let is_load = |id: &&Id| matches!(formula[**id], Expr::Load { .. });
        let is_bare = nodes.len() == 3
            && nodes.iter().filter(is_load).count() == 2
            && formula.arithmetic_cycles(store.value) <= BARE_CYCLES;
        let streaming = match axes.len() + folded.len() {
            _ if !is_large || jam.as_ref().is_some_and(|jam| !jam.is_whole()) => Streaming::Nothing,
            1 if is_bare => Streaming::Nothing,
            ..=2 => Streaming::Rows,
            _ => Streaming::Runs,
        };
        Nest {
            store,
            action,
            lane,
            vectors,
            jam,
            rows: None,
            streaming,
            padded: false,
        }
    }

    /// A nest that only writes, with vectors along `lane`.
    pub fn writing(
        generator: &mut Generator,
        axes: &[Symbol],
        store: Store,
        lane: &Symbol,
    ) -> Nest {
        Nest {
            streaming: Streaming::Nothing,
            ..Nest::new(generator, axes, store, Action::Write, Some(lane.clone()))
        }
    }

    /// Makes it fold rows side by side.
    pub(super) fn with_rows(self, rows: Rows) -> Nest {
        Nest {
            vectors: 1,
            jam: None,
            rows: Some(rows),
            ..self
        }
    }

    /// Writes `block` at each index of `lines`, into a buffer with room for the unused lanes too.
    pub fn pack(generator: &mut Generator, lines: &[Symbol], block: &Span, store: Store) {
        let spans: Vec<Span> = lines
            .iter()
            .map(Span::whole)
            .chain([block.clone()])
            .collect();
        let nest = Nest {
            padded: true,
            ..Nest::writing(generator, lines, store, &block.axis)
        };
        nest.run(generator, &spans);
    }

    /// How many positions of `axis` one step of its loop takes.
    pub fn step(&self, generator: &Generator, axis: &Symbol) -> usize {
        match &self.jam {
            Some(jam) if jam.axis == *axis => jam.copies[0],
            _ if self.lane.as_ref() == Some(axis) => self.vectors * generator.lanes,
            _ => self
                .rows
                .as_ref()
                .and_then(|rows| rows.copies(axis))
                .unwrap_or(1),
        }
    }

    /// Whether one step takes all of `axis`.
    pub fn covers(&self, axis: &Symbol) -> bool {
        self.jam
            .as_ref()
            .is_some_and(|jam| jam.axis == *axis && jam.is_whole())
    }

    pub fn run(&self, generator: &mut Generator, spans: &[Span]) {
        let Store { buffer, at, value } = &self.store;
        let is_contiguous = |lane| at.value.slope(lane) == Some(Dim::ONE);
        let overlaps = self.streaming == Streaming::Rows
            && self.rows.is_none()
            && self.lane.as_ref().is_some_and(is_contiguous);
        generator.streaming = self.streaming;
        generator.destination =
            overlaps.then(|| (*buffer, at.value.clone(), generator.formula.dtype(*value)));
        generator
            .scoped(|generator| self.descend(generator, spans, std::slice::from_ref(&self.store)));
        (generator.streaming, generator.destination) = (Streaming::Nothing, None);
    }

    fn descend(&self, generator: &mut Generator, spans: &[Span], stores: &[Store]) {
        let Some((span, inner)) = spans.split_first() else {
            return self.write(generator, stores);
        };
        // For several stores, only a reduction is worth the registers that hold it.
        let operands: Vec<Id> = stores.iter().flat_map(Store::operands).collect();
        let is_ready_fold = |&root: &Id| {
            reductions(generator, root)
                .into_iter()
                .any(|id| generator.is_ready(id))
        };
        if stores.len() == 1 || (self.rows.is_none() && operands.iter().any(is_ready_fold)) {
            generator.hoist(&operands);
        }
        if let Some(rows) = &self.rows
            && rows.copies(&span.axis).is_some()
        {
            let finish = |generator: &mut Generator, spans: &[Span], stores: &[Store]| {
                self.descend(generator, spans, stores)
            };
            return rows.each_group(generator, spans, stores, self.lane.as_ref(), &finish);
        }
        match (&self.action, &self.jam) {
            (Action::Scan { axis, monoid }, _) if *axis == span.axis => {
                scan::write(generator, &self.store, span, *monoid);
            }
            (_, Some(jam @ Jam { axis, copies, .. })) if *axis == span.axis => {
                let is_open =
                    jam.sharing == Sharing::Transposed && extent(axis).as_constant().is_none();
                let whole = if is_open && jam.is_whole() {
                    &[]
                } else {
                    &copies[..]
                };
                let rest = whole.iter().fold(span.clone(), |rest, &copies| {
                    // Constant positions let the copies share work with unrolled reductions.
                    let fixed =
                        rest.length == Dim::from(copies) && rest.start.as_constant().is_some();
                    let first = if fixed {
                        rest.start.clone()
                    } else {
                        axis.into()
                    };
                    let shifted: Vec<Store> = (0..copies)
                        .map(|copy| shift(generator, &self.store, axis, &(&first + copy)))
                        .collect();
                    generator.whole_pieces(&rest, copies, |generator, piece| {
                        generator.bind(axis, &piece.start);
                        self.descend(generator, inner, &shifted);
                    })
                });
                if is_open {
                    self.transpose_rest(generator, &rest, copies[0], inner);
                } else {
                    generator.each(&rest, |generator| self.descend(generator, inner, stores));
                }
            }
            _ if self.lane.as_ref() == Some(&span.axis) => {
                let span = &match stores {
                    [store] if inner.is_empty() && self.action == Action::Write => {
                        bitwise::write(generator, store, span)
                    }
                    _ => span.clone(),
                };
                let mut body = |generator: &mut Generator| self.descend(generator, inner, stores);
                if self.has_wide_tail(generator) {
                    generator.each_wide_chunk(span, self.vectors, &mut body);
                } else {
                    generator.each_chunk(span, self.vectors, &mut body);
                }
            }
            (&Action::Scatter { valid, combine }, _) if inner.is_empty() => {
                scatter::update_each(generator, valid, &self.store, combine, span);
            }
            _ => generator.each(span, |generator| self.descend(generator, inner, stores)),
        }
    }

    /// Whether the end of a row of unknown length is better done in one masked step than a vector at a
    /// time. That is so if masks cost nothing and the work is light, be it a loop down the rows.
    fn has_wide_tail(&self, generator: &Generator) -> bool {
        let (formula, root) = (&generator.formula, self.store.value);
        let lanewise = |lane| formula.depends(root, lane);
        let step = match formula[root] {
            Expr::Reduce { body, .. } if self.lane.as_ref().is_some_and(lanewise) => body,
            _ => root,
        };
        // The workspace is read and written without masks, and has room for one more vector only.
        let is_plain = |id: Id| match formula[id] {
            Expr::Load { buffer, .. } => !generator.is_local(buffer),
            ref other => !other.is_fold(),
        };
        generator.target.cpu == Cpu::X86V4
            && self.action == Action::Write
            && formula.arithmetic_cycles(step) <= LIGHT_CYCLES
            && formula.reach(&[step]).into_iter().all(is_plain)
            && !generator.is_local(self.store.buffer)
    }

    /// Writes the positions of `rest`, at most `most`, with loads that are transposed together.
    fn transpose_rest(&self, generator: &mut Generator, rest: &Span, most: usize, inner: &[Span]) {
        let axis = &rest.axis;
        let mut sizes = vec![0, most.min(generator.lanes / 2), most];
        sizes.dedup();
        generator.with_size(&rest.length, &sizes, &mut |generator, copies| {
            if copies == 0 {
                return;
            }
            generator.bind(axis, &rest.start);
            let places: Vec<Dim> = (0..copies).map(|copy| Dim::from(axis) + copy).collect();
            self.each_step(generator, inner, &mut |generator| {
                for load in jam::loads(generator, &[self.store.value]) {
                    let moved = |place| generator.formula.substitute(load, axis, place);
                    let ids: Vec<Id> = places.iter().map(moved).collect();
                    let columns = generator.load_transposed(&ids, &rest.length);
                    for (&id, column) in ids.iter().zip(columns.into_iter().flatten()) {
                        generator.provide(id, column);
                    }
                }
                for (copy, place) in places.iter().enumerate() {
                    let store = shift(generator, &self.store, axis, place);
                    generator.branch_less(&copy.into(), &rest.length, &mut |generator, exists| {
                        if exists {
                            self.write(generator, std::slice::from_ref(&store));
                        }
                    });
                }
            });
        });
    }

    /// Runs `body` in plain loops over `spans`, with a vector at a time along the lane axis.
    fn each_step(
        &self,
        generator: &mut Generator,
        spans: &[Span],
        body: &mut dyn FnMut(&mut Generator),
    ) {
        let Some((span, inner)) = spans.split_first() else {
            return body(generator);
        };
        let mut descend = |generator: &mut Generator| self.each_step(generator, inner, body);
        if self.lane.as_ref() == Some(&span.axis) {
            generator.each_chunk(span, 1, &mut descend);
        } else {
            generator.each(span, descend);
        }
    }

    fn write(&self, generator: &mut Generator, stores: &[Store]) {
        if let Action::Scatter { valid, combine } = self.action {
            return scatter::update_if(generator, valid, &self.store, combine);
        }
        let roots: Vec<Id> = stores.iter().map(|store| store.value).collect();
        let values = generator.sharing_loads(&roots, |generator| generator.values(&roots));
        if stores.len() > 1
            && self
                .jam
                .as_ref()
                .is_some_and(|jam| jam.sharing == Sharing::Woven)
        {
            return generator.store_woven(self.store.buffer, &stores[0].at, &values);
        }
        for (store, value) in stores.iter().zip(values) {
            let write = |generator: &mut Generator| generator.store(store.buffer, &store.at, value);
            if self.padded {
                generator.unmasked(write)
            } else {
                write(generator)
            }
        }
    }
}

/// The store with `moved` in place of `axis`.
pub(super) fn shift(generator: &mut Generator, store: &Store, axis: &Symbol, moved: &Dim) -> Store {
    let value = generator.formula.substitute(store.value, axis, moved);
    Store {
        buffer: store.buffer,
        at: store.at.value.with(axis, moved).into(),
        value,
    }
}
