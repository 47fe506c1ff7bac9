//! Masks and biases that vary by query lie with their keys adjacent, but the lanes hold queries.

use super::{Attention, Rows};
use crate::generator::{Generator, Span};
use crate::nest::Nest;
use crate::{Expr, Id, Store};
use tensorlift_graph::Dim;

impl Attention {
    /// Transposes those parts of them that a block needs into the workspace. Gives the scores that read them there.
    pub(super) fn stage_masks(
        &self,
        generator: &mut Generator,
        rows: &Rows,
        queries: &Span,
        keys: &Span,
        block_keys: usize,
    ) -> Id {
        let mut scores = self.scores;
        for value in generator.formula.reach_in_one_loop(&[self.scores]) {
            let Expr::Load { at, .. } = &generator.formula[value] else {
                continue;
            };
            let gathered =
                at.lookups.is_empty() && generator.access_cycles(at, Some(&self.query)) > 1.0;
            if gathered && at.value.slope(&self.key) == Some(Dim::ONE) {
                let dtype = generator.formula.dtype(value);
                let buffer = generator.padded_buffer(&(block_keys * rows.width).into(), dtype);
                let at = rows.at(Dim::from(&self.key) - &keys.start);
                let staged = generator.formula.load(buffer, at.clone(), dtype);
                let store = Store { buffer, at, value };
                Nest::writing(
                    generator,
                    std::slice::from_ref(&self.key),
                    store,
                    &self.query,
                )
                .run(generator, &[keys.clone(), queries.clone()]);
                scores = generator.formula.replace(scores, value, staged);
            }
        }
        scores
    }
}
