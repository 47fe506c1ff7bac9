//! Decides whether a convolution is cheaper by Winograd's method, and with which tiles.

use tensorlift_graph::{DType, Dim, Symbol};

use super::matrices::Transform;
use super::{Sliding, Winograd};
use crate::cost::{MEMORY_BYTES_PER_CYCLE, cheapest, volume};
use crate::generator::Generator;
use crate::product::{Product, best_shape, even_blocks, underlying_load};
use crate::words::group;
use crate::{estimate, extent};

/// Cycles to move one vector through a transform and the workspace.
const TRANSFORM_CYCLES: f64 = 3.0;

/// It must beat the direct sum by this factor, as it takes more memory and rounds more.
const REQUIRED_GAIN: f64 = 1.15;

impl<'a> Winograd<'a> {
    pub fn choose(generator: &mut Generator, product: &'a Product) -> Option<Winograd<'a>> {
        let weights = product.packed_constant()?;
        let formula = &generator.formula;
        let all_f32 = [product.sum, product.left, weights]
            .iter()
            .all(|&id| formula.dtype(id) == DType::F32);
        let data = underlying_load(formula, product.left)
            .filter(|_| all_f32 && weights == product.right)?
            .1
            .value
            .clone();
        let channel = product
            .depth
            .last()
            .filter(|axis| data.slope(axis) == Some(Dim::ONE))?;

        // A tap moves through the data as an axis of the output does.
        let mut pairs: Vec<(&Symbol, &Symbol, usize)> = Vec::new();
        for output in &product.rows {
            let step = data.slope(output)?;
            let alike = |tap: &&Symbol| {
                *tap != channel
                    && data.slope(tap).as_ref() == Some(&step)
                    && pairs.iter().all(|pair| pair.1 != *tap)
            };
            if let Some(tap) = product.depth.iter().find(alike)
                && let Some(taps @ 3..=7) = extent(tap).as_usize()
            {
                pairs.push((output, tap, taps));
            }
        }
        let pairs = &pairs[pairs.len().saturating_sub(2)..];
        // Errors multiply over the axes, so two of them get fewer points each.
        let point_counts: &[usize] = if pairs.len() == 1 {
            &[8, 6, 4]
        } else {
            &[6, 4]
        };
        let choices = pairs.iter().fold(
            vec![Vec::new()],
            |chosen: Vec<Vec<Sliding>>, &(output, tap, taps)| {
                let options = point_counts
                    .iter()
                    .filter(|&&points| points > taps)
                    .map(|points| Transform {
                        outputs: points + 1 - taps,
                        taps,
                    });
                let extended = options.flat_map(|transform| {
                    let sliding = Sliding {
                        output: output.clone(),
                        tap: tap.clone(),
                        transform,
                    };
                    chosen
                        .iter()
                        .map(move |earlier| [&earlier[..], std::slice::from_ref(&sliding)].concat())
                });
                extended.collect()
            },
        );
        let candidates = choices
            .into_iter()
            .filter(|sliding| !sliding.is_empty())
            .filter_map(|sliding| Winograd::with(generator, product, sliding));
        let (winograd, cycles) = cheapest(candidates)?;
        let direct =
            estimate(&(volume(&product.rows) * volume(&product.depth) * extent(&product.column)))
                / (2 * generator.lanes) as f64;
        let direct = direct / product.dot(generator).map_or(1, group) as f64;
        (cycles * REQUIRED_GAIN < direct).then_some(winograd)
    }

    fn with(
        generator: &mut Generator,
        product: &'a Product,
        sliding: Vec<Sliding>,
    ) -> Option<(Winograd<'a>, f64)> {
        let tile_count = |axis: &Symbol| {
            extent(axis).ceil_div(
                sliding
                    .iter()
                    .find(|slide| slide.output == *axis)
                    .map_or(1, |slide| slide.transform.outputs),
            )
        };
        let tile_axes: Vec<Symbol> = product
            .rows
            .iter()
            .map(|axis| generator.formula.axis(tile_count(axis)))
            .collect();
        let depth: Vec<Symbol> = product
            .depth
            .iter()
            .filter(|&axis| sliding.iter().all(|slide| slide.tap != *axis))
            .cloned()
            .collect();
        let points: usize = sliding
            .iter()
            .map(|slide| slide.transform.points())
            .product();
        let (steps, columns, lanes) = (
            volume(&depth).as_usize()?,
            extent(&product.column).as_usize()?,
            generator.lanes,
        );

        // The transformed data stays in the second-level cache while the panels of weights pass.
        let weight_bytes = (4 * points * steps * columns) as f64;
        let l2_bytes = generator.target.l2_bytes as f64;
        let budget = if weight_bytes < 0.6 * l2_bytes {
            0.15 * l2_bytes
        } else {
            0.6 * l2_bytes
        };
        let most_tiles = (budget / (4 * points * steps) as f64).clamp(14.0, 112.0);
        let tiles = estimate(&volume(&tile_axes));
        let blocks = (tiles / most_tiles).ceil().max(1.0);
        let block = generator
            .formula
            .axis((tiles / blocks).ceil().max(1.0) as usize);
        let shape = best_shape(
            generator,
            DType::F32,
            std::slice::from_ref(&block),
            &Dim::from(&block).into(),
            &columns.into(),
        )?;
        let panels = columns.div_ceil(shape.vectors * lanes);
        let block_tiles = even_blocks(
            (tiles as usize).div_ceil(shape.rows),
            blocks as usize,
            panels,
        ) * shape.rows;

        let vectors = columns.div_ceil(lanes) as f64;
        let multiplying =
            (points * steps) as f64 * vectors * shape.cycles_for(&generator.target, tiles as usize)
                / shape.vectors as f64;
        let transforming =
            TRANSFORM_CYCLES * points as f64 * tiles * (steps.div_ceil(lanes) as f64 + vectors);
        let cycles = multiplying.max(weight_bytes / MEMORY_BYTES_PER_CYCLE) + transforming;
        Some((
            Winograd {
                product,
                sliding,
                tile_axes,
                depth,
                points,
                shape,
                block_tiles,
            },
            cycles,
        ))
    }
}
