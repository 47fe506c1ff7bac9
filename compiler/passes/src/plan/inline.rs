//! Writes a stored value as a formula over the stored values that it is computed from.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tensorlift_graph::{
    Array, Convolution, DType, Dim, Monoid, Op, Scalar, Symbol, Value, Window, flatten_index,
};
use tensorlift_kernel::{Action, Expr, Formula, Id, Kernel, Position, Store, extent};

use super::Analysis;
use super::fused::Fused;
use super::layout::Location;
use super::uses::undo_view;

/// A constant of at most this many elements is checked for being one number throughout.
const UNIFORM_ELEMENTS: usize = 4096;

pub(super) struct Inliner<'a> {
    analysis: &'a Analysis<'a>,
    locations: &'a [Option<Location>],
    pub formula: Formula,
    axes: Vec<Symbol>,
    /// The axes that the kernel's reductions fold.
    row_axes: Option<Vec<Symbol>>,
    buffers: Vec<(usize, bool)>,
    labels: Vec<(Value, Arc<str>)>,
    known: FxHashMap<(Value, Vec<Dim>), Id>,
    anchor: Option<(Value, Id)>,
    /// Set once it has read a padding that is not stored.
    clip: Option<Action>,
}

/// Where a sum of `dtype` is kept.
fn accumulator(dtype: DType) -> DType {
    if dtype.is_float() && dtype.size() < 4 {
        DType::F32
    } else {
        dtype
    }
}

fn uniform_bits(array: &Array) -> Option<u64> {
    let first = array.bits().next().unwrap_or(0);
    (array.size() <= UNIFORM_ELEMENTS && array.bits().all(|bits| bits == first)).then_some(first)
}

impl<'a> Inliner<'a> {
    pub fn new(analysis: &'a Analysis<'a>, locations: &'a [Option<Location>]) -> Self {
        Inliner {
            analysis,
            locations,
            formula: Formula::default(),
            axes: Vec::new(),
            row_axes: None,
            buffers: Vec::new(),
            labels: Vec::new(),
            known: FxHashMap::default(),
            anchor: None,
            clip: None,
        }
    }

    /// An index into `shape`, whose axes are added to `axes`.
    fn new_index(formula: &mut Formula, shape: &[Dim], axes: &mut Vec<Symbol>) -> Vec<Dim> {
        let position = |extent: &Dim| {
            if *extent == 1 {
                return Dim::ZERO;
            }
            axes.push(formula.axis(extent));
            Dim::from(&axes[axes.len() - 1])
        };
        shape.iter().map(position).collect()
    }

    /// Makes the kernel run over `shape`.
    pub fn iterate(&mut self, shape: &[Dim]) -> Vec<Dim> {
        Self::new_index(&mut self.formula, shape, &mut self.axes)
    }

    fn buffer(&mut self, buffer: usize, constant: bool) -> usize {
        self.buffers
            .iter()
            .position(|known| known.0 == buffer)
            .unwrap_or_else(|| {
                self.buffers.push((buffer, constant));
                self.buffers.len() - 1
            })
    }

    /// The procedure's buffer and the offset that `id` reads, if it is only a load.
    pub fn as_load(&self, id: Id) -> Option<(usize, &Dim)> {
        let Expr::Load { buffer, at } = &self.formula[id] else {
            return None;
        };
        Some((self.buffers[*buffer].0, &at.value))
    }

    pub fn load(&mut self, location: &Location, index: &[Dim], dtype: DType) -> Id {
        let buffer = self.buffer(location.buffer, false);
        self.formula.load(buffer, location.offset(index), dtype)
    }

    pub fn finish(mut self, destination: usize, at: Position, value: Id, action: Action) -> Fused {
        let store = Store {
            buffer: self.buffer(destination, false),
            at,
            value,
        };
        let (buffers, constant) = self.buffers.into_iter().unzip();
        self.labels.sort();
        let mut labels: Vec<Arc<str>> = self.labels.into_iter().map(|label| label.1).collect();
        labels.dedup();
        Fused {
            kernel: Kernel {
                formula: self.formula,
                axes: self.axes,
                store,
                action,
                constant,
            },
            buffers,
            labels,
        }
    }

    pub fn label(&mut self, value: Value) {
        self.labels.extend(
            self.analysis.graph[value]
                .label
                .clone()
                .map(|label| (value, label)),
        );
    }

    /// The kernel that computes the stored value `root`.
    pub fn kernel(mut self, root: Value, location: &Location) -> Fused {
        let graph = self.analysis.graph;
        let anchor = self.analysis.fusion.anchors.get(&root);
        let index = match anchor {
            Some(anchor) => {
                let (index, id) = self.anchor(anchor.value);
                self.anchor = Some((anchor.value, id));
                anchor.views.iter().fold(index, |index, &view| {
                    undo_view(graph, view)
                        .expect("an epilogue's views rearrange")
                        .source_index(graph.shape(view), &index)
                })
            }
            None => self.iterate(graph.shape(root)),
        };
        let along = |axis: usize| index[axis].as_symbol().cloned();
        let action = if let Op::Scan { monoid, axis } = graph[root].op {
            along(axis).map(|axis| Action::Scan { axis, monoid })
        } else if let Op::Sort { axis, descending } = graph[root].op {
            let kept = self.analysis.uses.prefix_read(graph, root, axis);
            along(axis).map(|axis| Action::Sort {
                axis,
                descending,
                kept,
            })
        } else {
            self.clip.take()
        };
        let value = if action.is_none() && matches!(graph[root].op, Op::Sort { .. }) {
            self.formula.number(0.0, DType::I64)
        } else {
            self.compute(root, &index)
        };
        self.finish(
            location.buffer,
            location.offset(&index).into(),
            value,
            action.unwrap_or(Action::Write),
        )
    }

    /// The kernel that writes a scatter's updates over its data, which is at `location` already.
    pub fn scatter(
        mut self,
        root: Value,
        axis: usize,
        combine: Option<Monoid>,
        location: &Location,
    ) -> Fused {
        self.label(root);
        let operands = &self.analysis.graph[root].operands;
        let index = self.iterate(self.analysis.graph.shape(operands[1]));
        let value = self.value(operands[1], &index);
        let (target, lookups) = self.look_up(operands[0], axis, &operands[2..], &index, false);
        let mut valid = self.formula.number(1.0, DType::Bool);
        for (symbol, position) in &lookups {
            let dtype = self.formula.dtype(*position);
            let [zero, last] = [&Dim::ZERO, symbol.highest()]
                .map(|bound| self.formula.add(Expr::Index(bound.clone().into()), dtype));
            for bounds in [[zero, *position], [*position, last]] {
                let holds = self.formula.map(Scalar::LessEqual, &bounds);
                valid = self.formula.map(Scalar::And, &[valid, holds]);
            }
        }
        self.finish(
            location.buffer,
            Position {
                value: location.offset(&target),
                lookups,
            },
            value,
            Action::Scatter { valid, combine },
        )
    }

    /// The element of `value` at `index`.
    pub fn value(&mut self, value: Value, index: &[Dim]) -> Id {
        self.value_with(value, index, &[])
    }

    /// The same, for an index that holds `lookups`. Those only ever lead to memory.
    fn value_with(&mut self, mut value: Value, index: &[Dim], lookups: &[(Symbol, Id)]) -> Id {
        let (graph, mut index) = (self.analysis.graph, index.to_vec());
        while let Op::View(movement) = &graph[value].op
            && self.locations[value.index()].is_none()
        {
            value = graph[value].operands[0];
            index = movement.source_index(graph.shape(value), &index);
        }
        let position = |value: Dim| Position {
            lookups: lookups
                .iter()
                .filter(|lookup| value.mentions(&lookup.0))
                .cloned()
                .collect(),
            value,
        };
        let (op, dtype) = (&graph[value].op, graph.dtype(value));
        if let Op::Iota { .. } = op {
            return self
                .formula
                .add(Expr::Index(position(index[0].clone())), dtype);
        } else if let Op::Dims { ty, values } = op {
            return self.choose(position(flatten_index(&index, &ty.shape)), values, dtype);
        } else if let Op::Constant(array) = op
            && let Some(bits) = uniform_bits(array)
        {
            return self.formula.add(Expr::Constant(bits), dtype);
        } else if self.analysis.fusion.is_stored(value) || matches!(op, Op::View(_)) {
            let location = self.locations[value.index()]
                .as_ref()
                .expect("a stored value has a location");
            let buffer = self.buffer(location.buffer, matches!(op, Op::Constant(_)));
            return self
                .formula
                .load(buffer, position(location.offset(&index)), dtype);
        }
        let key = (value, index);
        if let Some(&id) = self.known.get(&key) {
            return id;
        }
        let id = self.compute(value, &key.1);
        self.known.insert(key, id);
        id
    }

    /// `values[at]`.
    fn choose(&mut self, at: Position, values: &[Dim], dtype: DType) -> Id {
        let element = |formula: &mut Formula, value: &Dim| {
            formula.add(Expr::Index(value.clone().into()), dtype)
        };
        if let Some(value) = at
            .value
            .as_usize()
            .and_then(|position| values.get(position))
        {
            return element(&mut self.formula, value);
        }
        let (at, zero) = (
            self.formula.add(Expr::Index(at), DType::I32),
            self.formula.number(0.0, dtype),
        );
        values
            .iter()
            .enumerate()
            .fold(zero, |otherwise, (position, value)| {
                let (position, value) = (
                    self.formula.number(position as f64, DType::I32),
                    element(&mut self.formula, value),
                );
                let chosen = self.formula.map(Scalar::Equal, &[at, position]);
                self.formula
                    .map(Scalar::Select, &[chosen, value, otherwise])
            })
    }

    fn compute(&mut self, value: Value, index: &[Dim]) -> Id {
        if let Some((_, id)) = self.anchor.filter(|anchor| anchor.0 == value) {
            return id;
        }
        self.label(value);
        let node = &self.analysis.graph[value];
        match &node.op {
            Op::Map(function) => {
                let operands: Vec<Id> = node
                    .operands
                    .iter()
                    .map(|&operand| self.value(operand, index))
                    .collect();
                if *function == Scalar::Div && self.is_softmax_total(operands[1]) {
                    let one = self.formula.number(1.0, node.ty.dtype);
                    let inverse = self.formula.map(Scalar::Div, &[one, operands[1]]);
                    return self.formula.map(Scalar::Mul, &[operands[0], inverse]);
                }
                let result = self.formula.map(*function, &operands);
                let below_peak = *function == Scalar::Sub
                    && node.ty.dtype.is_float()
                    && matches!(self.formula[operands[1]], Expr::Reduce { monoid: Monoid::Max, body, .. } if body == operands[0]);
                if below_peak {
                    self.formula.add(Expr::NotPositive(result), node.ty.dtype)
                } else {
                    result
                }
            }
            Op::Reduce { monoid, axes } => self.reduce(*monoid, axes, node.operands[0], index),
            Op::Gather { axis } => {
                let (source, lookups) =
                    self.look_up(node.operands[0], *axis, &node.operands[1..], index, true);
                self.value_with(node.operands[0], &source, &lookups)
            }
            Op::Contract => self.contract(value, index),
            Op::Pad(_) => {
                let source = node.operands[0];
                let shape = self.analysis.graph.shape(source);
                let (index, clip) =
                    self.analysis.clipped[&value].apply(shape, &self.axes, index.to_vec());
                self.clip = Some(clip);
                self.value(source, &index)
            }
            Op::Scan { .. } | Op::Sort { .. } => self.value(node.operands[0], index),
            Op::Pool { .. } | Op::Convolve(_) => unreachable!("windows are anchors"),
            Op::Parameter(_)
            | Op::Constant(_)
            | Op::Dims { .. }
            | Op::Iota { .. }
            | Op::View(_)
            | Op::Result(_)
            | Op::Read(_) => unreachable!("it is only read"),
            Op::Concat { .. }
            | Op::Scatter { .. }
            | Op::If(_)
            | Op::Loop(_)
            | Op::Write(_)
            | Op::Entropy(_) => unreachable!("it takes several steps"),
            Op::Check(_) | Op::Require { .. } | Op::Bind(_) => unreachable!("it has no elements"),
        }
    }

    /// Whether `id` sums exponentials below their peak. That is NaN or between 1 and their number,
    /// so its inverse is as precise as it is.
    fn is_softmax_total(&self, id: Id) -> bool {
        let formula = &self.formula;
        matches!(formula[id], Expr::Reduce { monoid: Monoid::Sum, body, .. }
            if matches!(&formula[body], Expr::Map(Scalar::Exp, power) if matches!(formula[power[0]], Expr::NotPositive(_))))
    }

    /// The index into `data` that a gather reads for `index`. With `direct`, computed positions that
    /// are surely in range become plain index arithmetic.
    fn look_up(
        &mut self,
        data: Value,
        axis: usize,
        indices: &[Value],
        index: &[Dim],
        direct: bool,
    ) -> (Vec<Dim>, Vec<(Symbol, Id)>) {
        let graph = self.analysis.graph;
        let (within, after) = index[axis..].split_at(graph.ty(indices[0]).rank());
        let (mut source, mut lookups) = (index[..axis].to_vec(), Vec::new());
        for (&positions, extent) in indices.iter().zip(&graph.shape(data)[axis..]) {
            let id = self.value(positions, within);
            match &self.formula[id] {
                Expr::Index(at) if direct && at.lookups.is_empty() && at.value.is_below(extent) => {
                    source.push(at.value.clone())
                }
                _ => {
                    lookups.push((self.formula.axis(extent), id));
                    source.push(Dim::from(&lookups[lookups.len() - 1].0));
                }
            }
        }
        source.extend_from_slice(after);
        (source, lookups)
    }

    fn fold(&mut self, monoid: Monoid, axes: Vec<Symbol>, source: Value, index: &[Dim]) -> Id {
        let dtype = self.analysis.graph.dtype(source);
        if axes.iter().any(|axis| extent(axis) == 0) {
            return self
                .formula
                .add(Expr::Constant(monoid.identity(dtype)), dtype);
        }
        let term = self.value(source, index);
        if axes.is_empty() {
            return term;
        }
        let body = self.formula.cast(term, accumulator(dtype));
        let total = self
            .formula
            .add(Expr::Reduce { monoid, axes, body }, accumulator(dtype));
        self.formula.cast(total, dtype)
    }

    fn reduce(&mut self, monoid: Monoid, reduced: &[usize], source: Value, index: &[Dim]) -> Id {
        let shape = self.analysis.graph.shape(source);
        let reduced: Vec<usize> = reduced
            .iter()
            .copied()
            .filter(|&axis| shape[axis] != 1)
            .collect();
        if reduced.is_empty() {
            return self.value(source, index);
        }
        // Folding the kernel's own axes along a row lets the loops over it share expressions.
        let mut spare: Vec<Symbol> = self
            .axes
            .iter()
            .filter(|axis| !index.iter().any(|position| position.mentions(axis)))
            .cloned()
            .collect();
        let mut row_axis =
            |&axis: &usize| match spare.iter().position(|own| extent(own) == shape[axis]) {
                Some(position) => spare.remove(position),
                None => self.formula.axis(&shape[axis]),
            };
        let axes = self
            .row_axes
            .get_or_insert_with(|| reduced.iter().map(&mut row_axis).collect())
            .clone();
        let mut index = index.to_vec();
        reduced
            .iter()
            .zip(&axes)
            .for_each(|(&axis, symbol)| index[axis] = symbol.into());
        self.fold(monoid, axes, source, &index)
    }

    /// Makes the kernel run over an anchor's elements. Gives their index and their value.
    fn anchor(&mut self, value: Value) -> (Vec<Dim>, Id) {
        self.label(value);
        let node = &self.analysis.graph[value];
        if let Op::Convolve(convolution) = &node.op {
            return self.convolve(value, convolution);
        }
        let index = self.iterate(&node.ty.shape);
        let Op::Pool { monoid, windows } = &node.op else {
            return (index.clone(), self.contract(value, &index));
        };
        let mut axes = Vec::new();
        let (source, _) = self.slide(windows, &index, &mut axes);
        (index, self.fold(*monoid, axes, node.operands[0], &source))
    }

    /// The position that each window reads, and its tap.
    fn slide(
        &mut self,
        windows: &[Window],
        index: &[Dim],
        axes: &mut Vec<Symbol>,
    ) -> (Vec<Dim>, Vec<Dim>) {
        let sizes: Vec<Dim> = windows.iter().map(|window| window.size.clone()).collect();
        let taps = Self::new_index(&mut self.formula, &sizes, axes);
        let source = windows
            .iter()
            .zip(index)
            .zip(&taps)
            .map(|((window, position), tap)| position * window.stride + tap * window.dilation);
        (source.collect(), taps)
    }

    fn convolve(&mut self, value: Value, convolution: &Convolution) -> (Vec<Dim>, Id) {
        let graph = self.analysis.graph;
        let (shape, filter) = (graph.shape(value), graph.shape(graph[value].operands[1]));
        let per_group = filter[0].floor_div(convolution.groups);
        let grouped = self.iterate(
            &[
                &[
                    shape[0].clone(),
                    convolution.groups.into(),
                    per_group.clone(),
                ],
                &shape[2..],
            ]
            .concat(),
        );
        let [batch, group, within, spatial @ ..] = &grouped[..] else {
            unreachable!("three axes were added")
        };
        let mut axes = Vec::new();
        let channel = Self::new_index(&mut self.formula, &filter[1..2], &mut axes).remove(0);
        let (positions, taps) = self.slide(&convolution.windows(filter), spatial, &mut axes);
        let output = group * per_group + within;
        let data_index = [
            &[batch.clone(), group * &filter[1] + &channel],
            &positions[..],
        ]
        .concat();
        let id = self.sum_products(
            value,
            axes,
            [
                &data_index,
                &[&[output.clone(), channel], &taps[..]].concat(),
            ],
        );
        ([&[batch.clone(), output], spatial].concat(), id)
    }

    fn contract(&mut self, value: Value, index: &[Dim]) -> Id {
        let graph = self.analysis.graph;
        let right = graph[value].operands[1];
        let batch = graph.ty(right).rank() - 2;
        let (column, outer) = index.split_last().expect("a product has columns");
        let depth = &graph.shape(right)[batch];
        let attention = self.analysis.fusion.attentions.get(&value);
        let axes: Vec<Symbol> = (*depth != 1 || attention.is_some())
            .then(|| self.formula.axis(depth))
            .into_iter()
            .collect();
        let step = axes.first().map_or(Dim::ZERO, Dim::from);
        let (left_index, right_index) = (
            [outer, std::slice::from_ref(&step)].concat(),
            [&outer[..batch], &[step, column.clone()]].concat(),
        );
        let Some(attention) = attention else {
            return self.sum_products(value, axes, [&left_index, &right_index]);
        };
        self.label(graph[value].operands[0]);
        let (scores, values) = (
            self.value(attention.scores, &left_index),
            self.value(right, &right_index),
        );
        self.formula.add(
            Expr::Attend {
                key: axes[0].clone(),
                scores,
                values,
                guarded: attention.guarded,
            },
            DType::F32,
        )
    }

    fn sum_products(&mut self, value: Value, axes: Vec<Symbol>, indices: [&[Dim]; 2]) -> Id {
        let node = &self.analysis.graph[value];
        let [left, right] = [0, 1].map(|side| self.value(node.operands[side], indices[side]));
        let sum = self.formula.add(
            Expr::Contract { axes, left, right },
            accumulator(node.ty.dtype),
        );
        self.formula.cast(sum, node.ty.dtype)
    }
}
