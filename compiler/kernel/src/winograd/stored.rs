//! Multiplies by weights that were transformed at compile time.

use tensorlift_graph::Dim;

use super::{F32, LONGEST_SUM, Point, Sliding, Task, Winograd, each_part};
use crate::extent;
use crate::generator::{Generator, Span};
use crate::packing::Recoding;
use crate::product::{Lookahead, Product, Tile};

/// What each tap of a filter contributes to its transform at one position of the grid, in one phase.
fn contributions(sliding: &[Sliding], position: usize, phase: usize) -> Vec<f64> {
    let Some((inner, outer)) = sliding.split_last() else {
        return vec![1.0];
    };
    let (points, stride) = (inner.transform.points(), inner.stride);
    let row = inner.transform.filter_row(position % points);
    let taps = extent(&inner.tap)
        .as_usize()
        .expect("weights have a fixed size");
    let own = |tap| {
        if tap % stride == phase % stride {
            row[tap / stride]
        } else {
            0.0
        }
    };
    let outer = contributions(outer, position / points, phase / stride);
    let scaled = |scale| (0..taps).map(move |tap| scale * own(tap));
    outer.into_iter().flat_map(scaled).collect()
}

/// The points of a grid, in the order of their planes.
pub(super) fn points(sliding: &[Sliding]) -> Vec<Point> {
    let count: usize = sliding
        .iter()
        .map(|slide| slide.transform.points())
        .product();
    let phases: usize = sliding.iter().map(|slide| slide.stride).product();
    // A short phase lacks the last tap, which is all that the point at infinity takes.
    let contributes = |mut position: usize, mut phase: usize| {
        sliding.iter().rev().all(
            |Sliding {
                 tap,
                 stride,
                 transform,
                 ..
             }| {
                let last_tap = (transform.taps - 1) * stride + phase % stride;
                let is_finite = !(position + 1).is_multiple_of(transform.points());
                (position, phase) = (position / transform.points(), phase / stride);
                is_finite || Dim::from(last_tap).is_below(&extent(tap))
            },
        )
    };
    let point = |position| Point {
        position,
        phases: (0..phases)
            .filter(|&phase| contributes(position, phase))
            .collect(),
    };
    let mut points: Vec<Point> = (0..count).map(point).collect();
    points.sort_by_key(|point| std::cmp::Reverse(point.phases.len()));
    points
}

impl Winograd<'_> {
    /// A buffer of the weights, as `[batch, panel, point, phase, depth, width]`.
    pub(super) fn pack_transformed(&self, generator: &mut Generator) -> usize {
        let Product {
            batch,
            column,
            right,
            ..
        } = self.product;
        let mut matrix = Vec::new();
        for Point { position, phases } in &self.points {
            for &phase in phases {
                let row = contributions(&self.sliding, *position, phase).into_iter();
                matrix.push(row.map(|share| (share as f32).to_bits()).collect());
            }
        }
        let inner = [self.taps(), self.depth.clone()].concat();
        let width = self.shape.vectors * generator.lanes;
        let packing = generator.packing(*right, batch, column, &inner, width);
        generator.packed_buffer(*right, packing.recoded(Recoding::Mix(matrix)))
    }

    pub(super) fn multiply_transformed(
        &self,
        generator: &mut Generator,
        task: &Task,
        weights: usize,
    ) {
        let panel_steps: usize = self.points.iter().map(|point| self.steps(point)).sum();
        let (mut first_plane, mut first_step) = (0, &task.panel * panel_steps);
        for alike in self
            .points
            .chunk_by(|a, b| a.phases.len() == b.phases.len())
        {
            let steps = self.steps(&alike[0]);
            generator.repeat(&alike.len().into(), |generator, number| {
                let first_step = &first_step + &number * steps;
                self.fetch_outputs(generator, task, &(&number + first_plane));
                self.multiply_point(
                    generator,
                    task,
                    &(number + first_plane),
                    weights,
                    &first_step,
                    steps,
                );
            });
            first_plane += alike.len();
            first_step = first_step + alike.len() * steps;
        }
    }

    fn multiply_point(
        &self,
        generator: &mut Generator,
        task: &Task,
        plane: &Dim,
        weights: usize,
        first_step: &Dim,
        steps: usize,
    ) {
        let (formula, width) = (&mut generator.formula, task.sums.line);
        let (step, row) = (formula.axis(steps), formula.axis(self.block_tiles));
        let at = task.inputs.at(plane, &(&row).into(), &(&step).into());
        let left = formula.load(task.inputs.buffer, at, F32);
        let right = formula.load(weights, (first_step + &step) * width + &task.lane, F32);
        let rows = Span {
            start: Dim::ZERO,
            ..task.tiles.clone()
        };
        let input_steps: usize = self.points.iter().map(|point| self.steps(point)).sum();
        let crowded = 4 * input_steps * self.block_tiles > generator.target.l2_bytes / 4;
        each_part(generator, &step, LONGEST_SUM, |generator, part, span| {
            let start =
                generator.element_address(weights, &((first_step + &span.start) * width), F32);
            let depth = [span];
            let mut tile = Tile {
                left,
                right,
                dtype: F32,
                dot: None,
                row_axes: std::slice::from_ref(&row),
                depth: &depth,
                padded: true,
                lookahead: Vec::new(),
            };
            generator.each_tile(&rows, self.shape.rows, &mut |generator, first, count| {
                let next = Lookahead::paced(
                    generator,
                    &start,
                    4 * width,
                    &depth,
                    &rows,
                    first,
                    self.shape.rows,
                );
                tile.lookahead = vec![next];
                // The rows of a plane are too many short runs for the processor to foresee.
                if crowded {
                    let at = task
                        .inputs
                        .at(plane + 1, first, &(Dim::from(&step) * count))
                        .value;
                    tile.lookahead.push(Lookahead::per_step(
                        generator.element_address(task.inputs.buffer, &at, F32),
                        4 * count,
                    ));
                }
                let places = (0..count).map(|row| task.sums.at(plane, &(first + row), &task.lane));
                let sums: Vec<_> = places.zip(tile.multiply(generator, first, count)).collect();
                task.add_sums(generator, part, &sums);
            });
        });
    }
}
