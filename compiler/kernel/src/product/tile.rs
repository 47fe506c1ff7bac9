//! The register tile: a few rows by a few vectors of sums of products.
//!
//! Matrix products, convolutions and attention all come down to it.

use tensorlift_graph::{DType, Dim, Scalar, Symbol};
use tensorlift_loops::{Cpu, Locality, Register, Target};

use crate::generator::{Generator, Span};
use crate::{Id, extent};

/// The size of a tile.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct TileShape {
    pub rows: usize,
    pub vectors: usize,
}

impl TileShape {
    /// The most rows that fit the registers beside one row of the right factor and one broadcast.
    pub fn most_rows(target: &Target, dtype: DType, vectors: usize) -> usize {
        let spare = match target.cpu {
            Cpu::X86V3 | Cpu::X86V4 => 1,
            // Products need a register of their own, and Cranelift copies operands.
            Cpu::X86V2 => 4,
            Cpu::Aarch64 => 3,
        };
        let registers = vectors * dtype.size().div_ceil(4);
        ((target.registers() - spare) / registers)
            .saturating_sub(1)
            .min(14)
    }

    /// Cycles per step of the sum: the slowest of multiplying, loading, waiting for the last sum,
    /// and reading the right factor from the second-level cache.
    pub fn cycles(self, target: &Target) -> f64 {
        let (rows, vectors) = (self.rows as f64, self.vectors as f64);
        let loads = (rows + vectors) / 2.0;
        let streaming = vectors * target.lanes() as f64 / 8.0;
        (rows * vectors / 2.0).max(loads).max(4.0).max(streaming) + 0.1 * loads
    }

    /// Cycles per step for `rows` rows, cut into tiles of this shape.
    pub fn cycles_for(self, target: &Target, rows: usize) -> f64 {
        let rest = TileShape {
            rows: rows % self.rows,
            ..self
        };
        (rows / self.rows) as f64 * self.cycles(target)
            + if rest.rows > 0 {
                rest.cycles(target)
            } else {
                0.0
            }
    }
}

/// Memory to fetch while a tile is computed, a little at each step.
pub(crate) struct Lookahead {
    /// The address at the first of the steps that are computed now. It may mention the summed axes.
    pub address: Dim,
    pub bytes_per_step: usize,
}

/// One sum of products. The right factor varies along the lanes and the left one along the rows.
pub(crate) struct Tile<'a> {
    pub left: Id,
    pub right: Id,
    pub dtype: DType,
    pub row_axes: &'a [Symbol],
    /// The summed axes, outermost first.
    pub depth: &'a [Span],
    /// Whether the right factor may be read in whole vectors.
    pub padded: bool,
    pub lookahead: Option<Lookahead>,
}

impl Tile<'_> {
    /// The sums for `rows` rows from the flat position `first`, each added to its `initial` vector, if any.
    pub fn multiply(
        &self,
        generator: &mut Generator,
        first: &Dim,
        rows: usize,
        initial: &[Register],
    ) -> Vec<Register> {
        let start = |generator: &mut Generator, row| {
            initial
                .get(row)
                .copied()
                .unwrap_or_else(|| generator.number(0.0, self.dtype, generator.width()))
        };
        let sums: Vec<_> = (0..rows)
            .map(|row| {
                let start = start(generator, row);
                generator.variable(start)
            })
            .collect();
        let [left, right] =
            [self.left, self.right].map(|factor| generator.formula.cast(factor, self.dtype));
        let left_rows: Vec<Id> = (0..rows)
            .map(|row| generator.at_flat(left, self.row_axes, &(first + row)))
            .collect();
        let step = |generator: &mut Generator| {
            let right = if self.padded {
                generator.unmasked(|generator| generator.value(right))
            } else {
                generator.value(right)
            };
            if let Some(Lookahead {
                address,
                bytes_per_step,
            }) = &self.lookahead
            {
                generator.prefetch(address, *bytes_per_step, Locality::L1);
            }
            for (&sum, &left) in sums.iter().zip(&left_rows) {
                let left = generator.scoped(|generator| generator.value(left));
                generator.update(sum, Scalar::MulAdd, &[left, right]);
            }
        };
        match self.depth.split_last() {
            None => generator.scoped(step),
            Some((inner, outer)) => generator.each_of(outer, &mut |generator| {
                let copies = unrolling(&inner.length, rows * generator.width() / generator.lanes);
                generator.whole_pieces(inner, copies, |generator, piece| {
                    for copy in 0..copies {
                        generator.bind(&piece.axis, &(&piece.start + copy));
                        step(generator);
                    }
                });
            }),
        }
        sums.into_iter().map(|sum| generator.read(sum)).collect()
    }
}

/// How many steps one pass of the innermost loop takes. It divides `length`.
fn unrolling(length: &Dim, accumulators: usize) -> usize {
    let most = if length.bounds().1 < 8 {
        7
    } else {
        (48 / accumulators).clamp(1, 4)
    };
    (1..=most)
        .rev()
        .find(|&copies| length.modulo(copies) == 0)
        .unwrap_or(1)
}

/// Loops over `axes`, in which neighbours that all `addresses` step through as one are a single span.
///
/// Such a span is its innermost axis running past its end, while the others are bound to 0.
pub(crate) fn merged_spans(
    generator: &mut Generator,
    axes: &[Symbol],
    addresses: &[&Dim],
) -> Vec<Span> {
    let mut spans: Vec<Span> = Vec::new();
    for axis in axes {
        let mut span = Span::whole(axis);
        let continues = |outer: &mut Span| {
            addresses.iter().all(|address| {
                match (address.slope(&outer.axis), address.slope(axis)) {
                    (Some(big), Some(small)) => big == small * extent(axis),
                    _ => false,
                }
            })
        };
        if let Some(outer) = spans.pop_if(continues) {
            generator.bind(&outer.axis, &Dim::ZERO);
            span.length = span.length * outer.length;
        }
        spans.push(span);
    }
    spans
}
