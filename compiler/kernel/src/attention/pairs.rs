//! Attention whose two products multiply pairs of `bf16`.
//!
//! A worker rounds the keys and values once for all the tasks of a head that it runs in a row.

use std::slice::from_ref;

use tensorlift_graph::{DType, Dim, Scalar};
use tensorlift_loops::{Dot, Register};

use super::{Attention, F32, Rows};
use crate::cost::volume;
use crate::generator::{Generator, Span};
use crate::nest::Nest;
use crate::product::{Tile, flat_position};
use crate::words::{Words, dot_for};
use crate::{Id, Store, estimate, extent};

/// With fewer queries, rounding the keys and values costs more than it saves.
const QUERIES_WORTH_ROUNDING: f64 = 32.0;

/// The factors of both products, as words in the workspace.
pub(super) struct Pairs {
    queries: Id,
    keys: Id,
    depth: Vec<Span>,
    values: Id,
    /// The pairs of keys.
    key_pairs: Words,
}

impl Attention {
    /// Rounds the factors for the task with this `index` and `block` of queries, if that is allowed and pays.
    pub(super) fn pairs(
        &self,
        generator: &mut Generator,
        rows: &Rows,
        block: &Span,
        index: &Dim,
        block_keys: usize,
    ) -> Option<Pairs> {
        let dot = dot_for(generator, [self.values; 2], F32)?;
        (estimate(&extent(&self.query)) >= QUERIES_WORTH_ROUNDING && block_keys.is_multiple_of(2))
            .then_some(())?;
        let depth = Words::new(&mut generator.formula, dot, &self.depth);
        let key_pairs = Words::new(&mut generator.formula, dot, from_ref(&self.key));
        let (line, features) = (depth.line(generator), volume(&self.features));
        let keys = generator.local_buffer(&(&line * extent(&self.key)), DType::I32);
        let values = generator.local_buffer(&(volume(&key_pairs.axes) * &features), DType::I32);
        let value_at = key_pairs.position() * features + flat_position(&self.features);
        generator.unless_prepared(index, |generator| {
            depth.write_lines(
                generator,
                self.keys,
                from_ref(&self.key),
                &Span::whole(&self.key),
                keys,
            );
            let value = key_pairs.assemble(generator, self.values);
            let store = Store {
                buffer: values,
                at: value_at.clone().into(),
                value,
            };
            let axes = [&key_pairs.axes[..], &self.features].concat();
            let spans: Vec<Span> = axes.iter().map(Span::whole).collect();
            Nest::writing(generator, &axes, store, &axes[axes.len() - 1]).run(generator, &spans);
        });
        depth.write_panel(generator, self.queries, block, rows.width, rows.queries);
        let formula = &mut generator.formula;
        Some(Pairs {
            queries: formula.load(rows.queries, rows.at(depth.position()), DType::I32),
            keys: formula.load(keys, line * &self.key + depth.position(), DType::I32),
            depth: depth.axes.iter().map(Span::whole).collect(),
            values: formula.load(values, value_at, DType::I32),
            key_pairs,
        })
    }
}

impl Pairs {
    /// The tile of scores that takes the place of `plain`.
    pub fn scoring<'a>(&'a self, plain: Tile<'a>) -> Tile<'a> {
        Tile {
            left: self.keys,
            right: self.queries,
            dot: Some(Dot::BFloats),
            depth: &self.depth,
            ..plain
        }
    }

    /// The pairs in a block of `keys`, which starts at an even one.
    pub fn block(&self, keys: &Span) -> Span {
        Span {
            axis: self.key_pairs.axes[0].clone(),
            start: keys.start.floor_div(2),
            length: keys.length.ceil_div(2),
        }
    }

    /// The tile of outputs that takes the place of `plain`, for a [`Pairs::block`].
    pub fn weighing<'a>(
        &self,
        generator: &mut Generator,
        rows: &Rows,
        block: &'a Span,
        plain: Tile<'a>,
    ) -> Tile<'a> {
        let at = rows.at(Dim::from(&block.axis) - &block.start);
        let right = generator.formula.load(rows.weights, at, DType::I32);
        Tile {
            left: self.values,
            right,
            dot: Some(Dot::BFloats),
            depth: from_ref(block),
            ..plain
        }
    }
}

/// Replaces `count` rows of scores by half as many rows of words. `weight` gives that of a row.
pub(super) fn write_weights(
    generator: &mut Generator,
    rows: &Rows,
    count: &Dim,
    weight: &dyn Fn(&mut Generator, &Dim) -> Register,
) {
    let nothing = generator.number(f64::NEG_INFINITY, F32, generator.width());
    generator.branch_less(&Dim::ZERO, &count.modulo(2), &mut |generator, odd| {
        if odd {
            generator.store(rows.weights, &rows.at(count), nothing);
        }
    });
    generator.repeat(&count.ceil_div(2), |generator, pair| {
        let with = |generator: &mut Generator, function, bits, number: i32| {
            let number = generator.number(number.into(), DType::I32, generator.lanes);
            generator.map(function, &[bits, number])
        };
        // Halves round up. A NaN may be lost here, but has spoilt the total by then.
        let [low, high] = [0, 1].map(|member| {
            let weight = weight(generator, &(&pair * 2 + member));
            let bits = generator.map(Scalar::Bitcast(DType::I32), &[weight]);
            with(generator, Scalar::Add, bits, 0x8000)
        });
        let low = generator.map(Scalar::Bitcast(DType::U32), &[low]);
        let distance = generator.number(16.0, DType::U32, generator.lanes);
        let low = generator.map(Scalar::ShiftRight, &[low, distance]);
        let low = generator.map(Scalar::Bitcast(DType::I32), &[low]);
        let high = with(generator, Scalar::And, high, !0xffff);
        let word = generator.map(Scalar::Or, &[low, high]);
        generator.store(rows.weights, &rows.at(&pair), word);
    });
}
