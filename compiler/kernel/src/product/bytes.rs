//! Products of 8-bit integers, as dot products of the two or four that fit a 32-bit lane.

use tensorlift_graph::{DType, Dim, Symbol};
use tensorlift_loops::{Cpu, Dot};

use super::{Factors, Product, flat_position};
use crate::cost::volume;
use crate::generator::{Generator, Span};
use crate::nest::Nest;
use crate::packing::Recoding;
use crate::{Id, Store, extent};

impl Product {
    /// The same product over words, if it is one of bytes. Each task copies its rows into that form.
    pub(super) fn word_factors(
        &self,
        generator: &mut Generator,
        rows: &Span,
        most_rows: usize,
        columns: &Span,
        panel: &Dim,
    ) -> Option<Factors> {
        let weights = self.packed_constant().filter(|&load| load == self.right)?;
        let dtypes = [self.left, weights].map(|factor| generator.formula.dtype(factor));
        let native = [
            if generator.target.cpu == Cpu::Aarch64 {
                DType::I8
            } else {
                DType::U8
            },
            DType::I8,
        ];
        let (dot, group, element) = match dtypes.map(DType::size) {
            [1, 1] if generator.target.byte_dot && dtypes == native => (Dot::Bytes, 4, dtypes[0]),
            [1, 1] => (Dot::Words, 2, DType::I16),
            _ => return None,
        };
        let (width, words) = (
            self.shape.vectors * generator.lanes,
            volume(&self.depth).ceil_div(group),
        );
        let (row, word) = (rows.axis.clone(), generator.formula.axis(&words));

        // What follows a row's last element is multiplied by zeros.
        let line = words.round_up(generator.lanes) + generator.lanes;
        let copy = generator.local_buffer(&(&line * most_rows), DType::I32);
        let start = (Dim::from(&row) - &rows.start) * line;
        generator.unless_prepared(panel, |generator| {
            self.copy_rows(generator, rows, copy, &(&start * group), element)
        });
        let left = generator.formula.load(copy, start + &word, DType::I32);

        let packing = generator
            .packing(weights, &self.batch, &self.column, &self.depth, width)
            .recoded(Recoding::Interleave(group));
        let buffer = generator.packed_buffer(weights, packing);
        let panel = flat_position(&self.batch) * extent(&self.column).ceil_div(width) + panel;
        let right: Id = generator.formula.load(
            buffer,
            (panel * words + &word) * width + &self.column - &columns.start,
            DType::I32,
        );
        Some(Factors {
            left,
            right,
            dot: Some(dot),
            rows: vec![row],
            depth: vec![word],
        })
    }

    fn copy_rows(
        &self,
        generator: &mut Generator,
        rows: &Span,
        buffer: usize,
        start: &Dim,
        dtype: DType,
    ) {
        let value = generator.formula.cast(self.left, dtype);
        let store = Store {
            buffer,
            at: (start + flat_position(&self.depth)).into(),
            value,
        };
        let lane: Symbol = self
            .depth
            .last()
            .cloned()
            .unwrap_or_else(|| generator.formula.axis(1));
        let spans: Vec<Span> = self.depth.iter().map(Span::whole).collect();
        let nest = Nest::writing(generator, &[], store, &lane);
        generator.each(rows, |generator| {
            generator.bind_flat(&self.rows, &Dim::from(&rows.axis));
            nest.run(generator, &spans);
        });
    }
}
