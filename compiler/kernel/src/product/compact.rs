//! Right factors that are computed from constants, as quantised weights are from codes and scales.
//!
//! Each constant is packed into panels as it is. A task of few rows expands them in its tile's
//! registers; any other expands one panel into the workspace.

use tensorlift_graph::{Dim, Symbol};

use super::{Product, Source, TileShape, flat_position};
use crate::cost::volume;
use crate::generator::{Generator, Span};
use crate::{Id, extent};

/// The most rows for which weights are expanded in registers.
const FEW_ROWS: usize = 2;

/// The loads in `right` that can be packed into panels of `column`.
fn packable(generator: &Generator, right: Id, column: &Symbol) -> Vec<Id> {
    let mut loads = generator.formula.reach(&[right]);
    loads.retain(|&id| {
        generator.linear_constant(id).is_some() && generator.formula.depends(id, column)
    });
    loads
}

/// Whether `right` is computed from constants that can be packed.
pub(super) fn is_compact(generator: &Generator, right: Id, column: &Symbol) -> bool {
    !packable(generator, right, column).is_empty()
}

/// `shape`, narrowed so that codes, scales and zero points fit the registers beside the sums.
pub(super) fn leaving_room(generator: &Generator, shape: TileShape) -> TileShape {
    TileShape {
        vectors: shape.vectors.min(generator.target.registers() / 5).min(4),
        ..shape
    }
}

impl Product {
    /// The right factor's `columns`, with its constants read from the panels with this `index`.
    pub(super) fn with_packed_constants(
        &self,
        generator: &mut Generator,
        columns: &Span,
        index: &Dim,
    ) -> Id {
        let width = self.shape.vectors * generator.lanes;
        packable(generator, self.right, &self.column)
            .into_iter()
            .fold(self.right, |right, load| {
                let used = |axes: &[Symbol]| -> Vec<Symbol> {
                    axes.iter()
                        .filter(|axis| generator.formula.depends(load, axis))
                        .cloned()
                        .collect()
                };
                let (batch, depth) = (used(&self.batch), used(&self.depth));
                let packing = generator.packing(load, &batch, &self.column, &depth, width);
                let buffer = generator.packed_buffer(load, packing);
                let panel = flat_position(&batch) * extent(&self.column).ceil_div(width) + index;
                let at = (panel * volume(&depth) + flat_position(&depth)) * width + &self.column
                    - &columns.start;
                let packed = generator
                    .formula
                    .load(buffer, at, generator.formula.dtype(load));
                generator.formula.replace(right, load, packed)
            })
    }

    /// Runs `body` on the form of this product that suits a task's `rows`.
    pub(super) fn for_rows(
        &self,
        generator: &mut Generator,
        rows: &Span,
        body: &dyn Fn(&Product, &mut Generator, Span),
    ) {
        if self.source != Source::Compact {
            return body(self, generator, rows.clone());
        }
        generator.branch_less(
            &volume(&self.rows),
            &(FEW_ROWS + 1).into(),
            &mut |generator, few| {
                let (source, length) = if few {
                    (Source::Compact, rows.length.minimum(FEW_ROWS))
                } else {
                    (Source::Workspace, rows.length.clone())
                };
                body(
                    &Product {
                        source,
                        ..self.clone()
                    },
                    generator,
                    Span {
                        length,
                        ..rows.clone()
                    },
                );
            },
        );
    }
}
