//! Fetches what a task will need from memory while it computes exponentials, which need nothing.

use tensorlift_graph::{Dim, Symbol};
use tensorlift_loops::Locality;

use super::Attention;
use crate::cost::volume;
use crate::generator::{Generator, Span};
use crate::product::{flat_position, underlying_load};
use crate::{Expr, Id, estimate};

/// Longer lines are foreseen by the processor.
const LONGEST_LINE: f64 = 512.0;

/// Short runs of memory at even distances.
pub(super) struct Lines {
    start: Dim,
    stride: Dim,
    bytes: usize,
    last: Dim,
}

impl Lines {
    /// The lines of `load` along `along`, one for each position of `across` from the present one on.
    fn of(
        generator: &mut Generator,
        load: Id,
        across: &Symbol,
        along: &[Symbol],
        count: &Dim,
    ) -> Option<Lines> {
        let (load, _) = underlying_load(&generator.formula, load)?;
        let dtype = generator.formula.dtype(load);
        let Expr::Load { buffer, at } = generator.formula[load].clone() else {
            return None;
        };
        let bytes = estimate(&volume(along)) * dtype.size() as f64;
        (matches!(along, [axis] if at.value.slope(axis) == Some(Dim::ONE))
            && bytes <= LONGEST_LINE)
            .then_some(())?;
        Some(Lines {
            stride: at.value.slope(across)? * dtype.size(),
            start: generator.element_address(buffer, &at.value.with(&along[0], &Dim::ZERO), dtype),
            bytes: bytes as usize,
            last: count - 1,
        })
    }

    pub fn fetch(&self, generator: &mut Generator, number: &Dim) {
        let address = &self.start + &self.stride * number.minimum(&self.last);
        generator.prefetch(&address, self.bytes, Locality::L2);
    }
}

impl Attention {
    /// The next task's queries and keys, and this one's values and outputs.
    pub(super) fn lines_ahead(
        &self,
        generator: &mut Generator,
        queries: &Span,
        keys: &Span,
    ) -> Vec<Lines> {
        let rows = [&self.batch[..], std::slice::from_ref(&self.query)].concat();
        let next = flat_position(&rows).with(&self.query, &(&queries.start + &queries.length));
        let next = generator.opaque(&next.minimum(volume(&rows) - 1), volume(&rows));
        let dtype = generator.formula.dtype(self.store.value);
        let output = generator
            .formula
            .load(self.store.buffer, self.store.at.clone(), dtype);
        let mut found = Vec::new();
        for (load, across, along, is_next) in [
            (self.queries, queries, &self.depth, true),
            (output, queries, &self.features, false),
            (self.keys, keys, &self.depth, true),
            (self.values, keys, &self.features, false),
        ] {
            let Some(mut lines) = Lines::of(generator, load, &across.axis, along, &across.length)
            else {
                continue;
            };
            lines.start = generator.scoped(|generator| {
                generator.bind(&self.key, &keys.start);
                if is_next {
                    generator.bind_flat(&rows, &next);
                }
                generator.resolve(&lines.start)
            });
            found.push(lines);
        }
        found
    }
}
