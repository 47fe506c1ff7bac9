//! The schedule for convolutions by Winograd's method, which needs up to four times fewer products.
//!
//! A task transforms a block of overlapping input tiles, multiplies each point by one panel of the
//! transformed weights, and transforms the sums back. A tile that comes out non-finite is computed
//! again directly, because the transforms would spread a NaN or an infinity over all of it.

mod choose;
mod matrices;

use tensorlift_graph::{DType, Dim, Scalar, Symbol, unflatten_index};
use tensorlift_loops::{Instruction, Kind, Register};

use self::matrices::Transform;
use crate::cost::volume;
use crate::generator::{Generator, Span};
use crate::packing::Recoding;
use crate::product::{Lookahead, Product, Tile, TileShape, flat_position};
use crate::{Position, extent, nest};

const F32: DType = DType::F32;

/// An axis of the output, and the axis of the filter that slides along it.
#[derive(Clone)]
struct Sliding {
    output: Symbol,
    tap: Symbol,
    transform: Transform,
}

pub(crate) struct Winograd<'a> {
    product: &'a Product,
    sliding: Vec<Sliding>,
    /// For each of the product's row axes, the axis that counts tiles along it.
    tile_axes: Vec<Symbol>,
    /// The summed axes other than the transformed taps. The last is contiguous in the data.
    depth: Vec<Symbol>,
    /// Products per tile and pair of channels.
    points: usize,
    shape: TileShape,
    block_tiles: usize,
}

/// A workspace buffer laid out as `[point, tile, line]`.
struct Planes {
    buffer: usize,
    line: usize,
    plane: usize,
}

impl Planes {
    fn new(generator: &mut Generator, points: usize, tiles: usize, line: usize) -> Planes {
        // An odd number of vectors apart, the points of one tile do not compete for a cache set.
        let plane = (((tiles * line) / generator.lanes) | 1) * generator.lanes;
        Planes {
            buffer: generator.local_buffer(&(points * plane).into(), F32),
            line,
            plane,
        }
    }

    fn at(&self, point: impl Into<Dim>, tile: &Dim, within: &Dim) -> Position {
        (point.into() * self.plane + tile * self.line + within).into()
    }
}

impl Winograd<'_> {
    pub fn generate(&self, generator: &mut Generator) -> &'static str {
        let Product { batch, column, .. } = self.product;
        let (width, steps) = (
            self.shape.vectors * generator.lanes,
            volume(&self.depth)
                .as_usize()
                .expect("weights have a fixed size"),
        );
        let inputs = Planes::new(
            generator,
            self.points,
            self.block_tiles,
            (steps.div_ceil(generator.lanes) | 1) * generator.lanes,
        );
        let sums = Planes::new(generator, self.points, self.block_tiles, width);
        let all_tiles = Span::whole(&generator.formula.axis(volume(&self.tile_axes)));
        let counts = [
            all_tiles.length.ceil_div(self.block_tiles),
            extent(column).ceil_div(width),
        ];
        let shape: Vec<Dim> = batch.iter().map(extent).chain(counts).collect();
        generator.each_task(&shape, |generator, task| {
            let [outer @ .., block, panel] = &task[..] else {
                unreachable!("there are two counts")
            };
            batch
                .iter()
                .zip(outer)
                .for_each(|(axis, position)| generator.bind(axis, position));
            let tiles = all_tiles.block(block, self.block_tiles);
            generator.unless_prepared(panel, |generator| {
                self.each_tile(generator, &tiles, |generator, tile| {
                    self.transform_input(generator, &inputs, tile)
                })
            });
            let columns = Span::whole(column).block(panel, width);
            let lane = Dim::from(column) - &columns.start;
            let weights = self.weights(generator);
            let results = generator.local_buffer(&(self.points * width).into(), F32);
            generator.with_lanes(&columns, width, &mut |generator| {
                generator.unmasked(|generator| {
                    self.multiply(generator, [&inputs, &sums], weights, &tiles, panel, &lane)
                });
            });
            self.each_tile(generator, &tiles, |generator, tile| {
                self.transform_output(generator, &sums, results, tile, &columns)
            });
        });
        "winograd"
    }

    /// A buffer of the transformed weights, as `[batch, panel, point, depth, width]`.
    fn weights(&self, generator: &mut Generator) -> usize {
        let Product {
            batch,
            column,
            right,
            ..
        } = self.product;
        let inner: Vec<Symbol> = self
            .sliding
            .iter()
            .map(|slide| &slide.tap)
            .chain(&self.depth)
            .cloned()
            .collect();
        let matrix = self
            .sliding
            .iter()
            .fold(vec![vec![1.0]], |outer: Vec<Vec<f64>>, slide| {
                let inner = slide.transform.filter_matrix();
                let product = |a: &[f64], b: &[f64]| {
                    a.iter()
                        .flat_map(|a| b.iter().map(move |b| a * b))
                        .collect()
                };
                outer
                    .iter()
                    .flat_map(|a| inner.iter().map(move |b| product(a, b)))
                    .collect()
            });
        let bits = matrix
            .iter()
            .map(|row| {
                row.iter()
                    .map(|&weight| (weight as f32).to_bits())
                    .collect()
            })
            .collect();
        let packing = generator.packing(
            *right,
            batch,
            column,
            &inner,
            self.shape.vectors * generator.lanes,
        );
        generator.packed_buffer(*right, packing.recoded(Recoding::Mix(bits)))
    }

    /// Runs `body` on each tile's number within the block, with the rows bound to the tile's first position.
    fn each_tile(
        &self,
        generator: &mut Generator,
        tiles: &Span,
        body: impl FnOnce(&mut Generator, &Dim),
    ) {
        generator.repeat(&tiles.length, |generator, tile| {
            let shape: Vec<Dim> = self.tile_axes.iter().map(extent).collect();
            let index = unflatten_index(&(&tile + &tiles.start), &shape);
            for ((axis, position), count) in self.product.rows.iter().zip(index).zip(shape) {
                let size = self
                    .sliding
                    .iter()
                    .find(|slide| slide.output == *axis)
                    .map_or(1, |slide| slide.transform.outputs);
                let position = generator.opaque(&position, count);
                generator.bind(axis, &(position * size));
            }
            body(generator, &tile);
        });
    }

    /// Applies a transform along each sliding axis of a grid, whose elements `element` gives in row-major order.
    fn transform_grid(
        &self,
        generator: &mut Generator,
        apply: fn(Transform, &mut Generator, &[Register]) -> Vec<Register>,
        mut element: impl FnMut(&mut Generator, usize) -> Register,
        mut result: impl FnMut(&mut Generator, usize, Register),
    ) {
        let (inner, outer) = self.sliding.split_last().expect("an axis slides");
        let length = inner.transform.points();
        let mut line = |generator: &mut Generator, line: usize| {
            let elements: Vec<Register> = (0..length)
                .map(|position| element(generator, line * length + position))
                .collect();
            apply(inner.transform, generator, &elements)
        };
        let lines: Vec<Vec<Register>> = (0..self.points / length)
            .map(|number| line(generator, number))
            .collect();
        for position in 0..lines[0].len() {
            let across: Vec<Register> = lines.iter().map(|line| line[position]).collect();
            let across = outer.first().map_or(across.clone(), |outer| {
                apply(outer.transform, generator, &across)
            });
            across.into_iter().enumerate().for_each(|(number, value)| {
                result(generator, number * lines[0].len() + position, value)
            });
        }
    }

    fn transform_input(&self, generator: &mut Generator, inputs: &Planes, tile: &Dim) {
        let grid: Vec<Dim> = self
            .sliding
            .iter()
            .map(|slide| slide.transform.points().into())
            .collect();
        let element = |point: usize| {
            (self
                .sliding
                .iter()
                .zip(unflatten_index(&point.into(), &grid)))
            .fold(self.product.left, |load, (slide, step)| {
                // A tile that overhangs reads the last position again, for outputs that are dropped.
                let last = extent(&slide.output) + slide.transform.taps - 2;
                let position = generator.resolve(&(step + &slide.output)).minimum(last);
                let load = generator.formula.substitute(load, &slide.tap, &Dim::ZERO);
                generator.formula.substitute(load, &slide.output, &position)
            })
        };
        let loads: Vec<_> = (0..self.points).map(element).collect();
        let (channel, others) = self.depth.split_last().expect("the channels are summed");
        generator.each_of(
            &others.iter().map(Span::whole).collect::<Vec<_>>(),
            &mut |generator| {
                generator.each_chunk(&Span::whole(channel), 1, &mut |generator| {
                    let store = |generator: &mut Generator, point, value| {
                        generator.store(
                            inputs.buffer,
                            &inputs.at(point, tile, &flat_position(&self.depth)),
                            value,
                        )
                    };
                    self.transform_grid(
                        generator,
                        Transform::input,
                        |generator, point| generator.value(loads[point]),
                        store,
                    );
                });
            },
        );
    }

    fn multiply(
        &self,
        generator: &mut Generator,
        [inputs, sums]: [&Planes; 2],
        weights: usize,
        tiles: &Span,
        panel: &Dim,
        lane: &Dim,
    ) {
        let (width, steps) = (sums.line, volume(&self.depth));
        let (step, row) = (
            generator.formula.axis(&steps),
            generator.formula.axis(self.block_tiles),
        );
        let panel = flat_position(&self.product.batch)
            * extent(&self.product.column).ceil_div(width)
            + panel;
        let (depth, rows) = (
            [Span::whole(&step)],
            Span {
                start: Dim::ZERO,
                ..tiles.clone()
            },
        );
        generator.repeat(&self.points.into(), |generator, point| {
            let start = (panel * self.points + &point) * &steps * width;
            let left = generator.formula.load(
                inputs.buffer,
                inputs.at(&point, &(&row).into(), &(&step).into()),
                F32,
            );
            let right =
                generator
                    .formula
                    .load(weights, &start + Dim::from(&step) * width + lane, F32);
            let start = generator.element_address(weights, &start, F32);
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
                tile.lookahead = vec![Lookahead::paced(
                    generator,
                    &start,
                    4 * width,
                    &depth,
                    &rows,
                    first,
                    self.shape.rows,
                )];
                for (offset, sum) in tile
                    .multiply(generator, first, count)
                    .into_iter()
                    .enumerate()
                {
                    generator.store(sums.buffer, &sums.at(&point, &(first + offset), lane), sum);
                }
            });
        });
    }

    fn transform_output(
        &self,
        generator: &mut Generator,
        sums: &Planes,
        results: usize,
        tile: &Dim,
        columns: &Span,
    ) {
        let Product {
            store, sum, column, ..
        } = self.product;
        let lane = Dim::from(column) - &columns.start;
        let result_at = |position: Dim| Position::from(position * sums.line + &lane);
        let zero = generator.number(0.0, F32, generator.lanes);
        // Anything finite times zero is zero, and anything else NaN.
        let probe = generator.variable(zero);
        generator.each_chunk(columns, 1, &mut |generator| {
            generator.unmasked(|generator| {
                let load = |generator: &mut Generator, point| {
                    generator.load(sums.buffer, &sums.at(point, tile, &lane), F32)
                };
                let mut total = None;
                self.transform_grid(
                    generator,
                    Transform::output,
                    load,
                    |generator, position, value| {
                        generator.store(results, &result_at(position.into()), value);
                        total =
                            Some(total.map_or(value, |total| {
                                generator.map(Scalar::Add, &[total, value])
                            }));
                    },
                );
                let zero = generator.number(0.0, F32, generator.lanes);
                generator.update(
                    probe,
                    Scalar::MulAdd,
                    &[total.expect("a tile has outputs"), zero],
                );
            });
        });

        let (mut spans, mut position) = (Vec::new(), Dim::ZERO);
        for Sliding {
            output, transform, ..
        } in &self.sliding
        {
            let start = generator.resolve(&output.into());
            position = position * transform.outputs + output - &start;
            spans.push(Span {
                axis: output.clone(),
                length: (extent(output) - &start).minimum(transform.outputs),
                start,
            });
        }
        let probe = generator.read(probe);
        let finite = generator.map(Scalar::Equal, &[probe, probe]);
        let spoilt = generator.map(Scalar::Not, &[finite]);
        let spoilt = generator.define(Kind::Integer, Instruction::Any(spoilt));
        let direct = nest::sum_of_products(&mut generator.formula, *sum);
        generator.branch(spoilt, &mut |generator, spoilt| {
            if spoilt {
                generator.each_of(&spans, &mut |generator| {
                    generator.each_chunk(columns, 1, &mut |generator| {
                        let value = generator.value(direct);
                        generator.store(results, &result_at(position.clone()), value);
                    });
                });
            }
        });
        generator.with_lanes(columns, sums.line, &mut |generator| {
            generator.each_of(&spans, &mut |generator| {
                let result = generator.unmasked(|generator| {
                    generator.load(results, &result_at(position.clone()), F32)
                });
                generator.provide(*sum, result);
                let value = generator.value(store.value);
                generator.store(store.buffer, &store.at, value);
            });
        });
    }
}
