//! Emits the loops of a nest.

use tensorlift_graph::{Dim, Symbol};
use tensorlift_loops::{Instruction, Kind};

use crate::cost::{cheapest, volume};
use crate::generator::{Generator, Span};
use crate::{Action, Expr, Id, Store, estimate, extent};

/// Loops that store an expression. Other schedules use them too, to pack and unpack their tiles.
pub(crate) struct Nest {
    store: Store,
    action: Action,
    lane: Option<Symbol>,
    /// Machine vectors per step along the lane axis.
    vectors: usize,
    /// An outer axis of which several positions are computed together, because they share loads.
    jam: Option<(Symbol, usize)>,
    streaming: bool,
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
            .and_then(|lane| {
                let others: Vec<&Symbol> = axes.iter().filter(|&axis| axis != lane).collect();
                transposed_axis(generator, store.value, &others, lane)
                    .or_else(|| sliding_axis(generator, store.value, &others))
            });
        let vectors = if jam.is_some() {
            1
        } else {
            generator.interleaving(store.value)
        };
        let bytes = estimate(&volume(axes)) * generator.formula.dtype(store.value).size() as f64;
        let streaming =
            axes.len() <= 2 && jam.is_none() && bytes > generator.target.l2_bytes as f64;
        Nest {
            store,
            action,
            lane,
            vectors,
            jam,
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
            streaming: false,
            ..Nest::new(generator, axes, store, Action::Write, Some(lane.clone()))
        }
    }

    /// Lets it fill the unused lanes of the last vector too.
    pub fn padded(self) -> Nest {
        Nest {
            padded: true,
            ..self
        }
    }

    /// How many positions of `axis` one step of its loop takes.
    pub fn step(&self, generator: &Generator, axis: &Symbol) -> usize {
        match &self.jam {
            Some((jammed, copies)) if jammed == axis => *copies,
            _ if self.lane.as_ref() == Some(axis) => self.vectors * generator.lanes,
            _ => 1,
        }
    }

    pub fn run(&self, generator: &mut Generator, spans: &[Span]) {
        generator.streaming = self.streaming;
        generator
            .scoped(|generator| self.descend(generator, spans, std::slice::from_ref(&self.store)));
        generator.streaming = false;
    }

    fn descend(&self, generator: &mut Generator, spans: &[Span], stores: &[Store]) {
        let Some((span, inner)) = spans.split_first() else {
            return self.write(generator, stores);
        };
        if stores.len() == 1 {
            generator.hoist(&stores[0].operands());
        }
        match (&self.action, &self.jam) {
            (Action::Scan { axis, monoid }, _) if *axis == span.axis => {
                // The sum of short floats is kept in `f32`.
                let dtype = generator.formula.dtype(self.store.value);
                let wide = if dtype.is_float() && dtype.size() < 4 {
                    tensorlift_graph::DType::F32
                } else {
                    dtype
                };
                let identity = generator.vector(
                    wide,
                    generator.width(),
                    Instruction::Constant(monoid.identity(wide)),
                );
                let total = generator.variable(identity);
                generator.each(span, |generator| {
                    let term = generator.formula.cast(self.store.value, wide);
                    let term = generator.value(term);
                    generator.update(total, monoid.combine(wide), &[term]);
                    let running = generator.read(total);
                    let running = generator.map(tensorlift_graph::Scalar::Cast(dtype), &[running]);
                    generator.store(self.store.buffer, &self.store.at, running);
                });
            }
            (_, Some((axis, copies))) if *axis == span.axis => {
                let shifted: Vec<Store> = (0..*copies)
                    .map(|copy| shift(generator, &self.store, axis, copy))
                    .collect();
                let rest = generator.whole_pieces(span, *copies, |generator, piece| {
                    generator.bind(axis, &piece.start);
                    self.descend(generator, inner, &shifted);
                });
                generator.each(&rest, |generator| self.descend(generator, inner, stores));
            }
            _ if self.lane.as_ref() == Some(&span.axis) => {
                generator.each_chunk(span, self.vectors, &mut |generator| {
                    self.descend(generator, inner, stores)
                });
            }
            _ => generator.each(span, |generator| self.descend(generator, inner, stores)),
        }
    }

    fn write(&self, generator: &mut Generator, stores: &[Store]) {
        if let Action::Scatter { valid, combine } = self.action {
            let Store { buffer, at, value } = &self.store;
            let vector = generator.value(valid);
            let condition =
                generator.define(Kind::Integer, Instruction::Extract { vector, lane: 0 });
            return generator.branch(condition, &mut |generator, valid| {
                if valid {
                    let (dtype, mut new) =
                        (generator.formula.dtype(*value), generator.value(*value));
                    if let Some(monoid) = combine {
                        let old = generator.load(*buffer, at, dtype);
                        new = generator.map(monoid.combine(dtype), &[old, new]);
                    }
                    generator.store(*buffer, at, new);
                }
            });
        }
        let values = generator.values(&stores.iter().map(|store| store.value).collect::<Vec<_>>());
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

/// The store that is `steps` further along `axis`.
fn shift(generator: &mut Generator, store: &Store, axis: &Symbol, steps: usize) -> Store {
    let moved = Dim::from(axis) + steps;
    let value = generator.formula.substitute(store.value, axis, &moved);
    Store {
        buffer: store.buffer,
        at: store.at.value.with(axis, &moved).into(),
        value,
    }
}

fn loads(generator: &Generator, roots: &[Id]) -> Vec<Id> {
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
) -> Option<(Symbol, usize)> {
    let formula = &generator.formula;
    let simple = formula.arithmetic_cycles(root) < 16.0
        && formula
            .reach(&[root])
            .iter()
            .all(|&id| formula[id].bound_axes().is_empty());
    let mut gathered = loads(generator, &[root])
        .into_iter()
        .filter_map(|id| formula[id].position());
    let axis = gathered.find_map(|at| {
        let strided = simple
            && at.lookups.is_empty()
            && at.value.slope(lane).is_some()
            && generator.access_cycles(at, Some(lane)) > 2.0;
        let fills_vector = |axis: &Symbol| extent(axis).bounds().1 >= generator.lanes as i64;
        axes.iter()
            .find(|axis| strided && fills_vector(axis) && at.value.slope(axis) == Some(Dim::ONE))
    })?;
    Some(((*axis).clone(), generator.lanes))
}

/// The axis along which unrolled windows overlap most, and how many of them fit the registers.
fn sliding_axis(generator: &mut Generator, root: Id, axes: &[&Symbol]) -> Option<(Symbol, usize)> {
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
    (pair < 1.8 * single as f64).then(|| (axis.clone(), copies))
}
