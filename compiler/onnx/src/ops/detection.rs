//! Operators on boxes: suppression and pooling.

use tensorlift_builder::Step;

use super::prelude::*;
use super::sample::{Tap, linear_taps, weighted_samples};
use super::select::{true_positions, unravel};

pub const ROWS: &[Import] = &[
    Import::since(10, "NonMaxSuppression", non_max_suppression),
    Import::since(10, "RoiAlign", |node| roi_align(node, false)),
    Import::since(16, "RoiAlign", |node| {
        roi_align(
            node,
            node.choice(
                "coordinate_transformation_mode",
                &[("half_pixel", true), ("output_half_pixel", false)],
            )?,
        )
    }),
    Import::since(1, "MaxRoiPool", max_roi_pool),
];

/// Boxes as their lowest and highest coordinates on each of two axes.
#[derive(Clone, Copy)]
struct Boxes<'g>([[Tensor<'g>; 2]; 2]);

impl<'g> Boxes<'g> {
    fn new(boxes: Tensor<'g>, centred: bool) -> Self {
        Boxes([0, 1].map(|axis| {
            let (first, second) = (boxes.gather(axis, -1), boxes.gather(axis + 2, -1));
            if centred {
                [first - second / 2, first + second / 2]
            } else {
                [first.minimum(second), first.maximum(second)]
            }
        }))
    }

    fn area(self) -> Tensor<'g> {
        let [height, width] = self.0.map(|[low, high]| (high - low).maximum(0));
        height * width
    }

    /// Whether the intersection over the union is above `threshold`.
    fn overlap(self, other: Boxes<'g>, threshold: Tensor<'g>) -> Tensor<'g> {
        let shared = Boxes([0, 1].map(|axis| {
            [
                self.0[axis][0].maximum(other.0[axis][0]),
                self.0[axis][1].minimum(other.0[axis][1]),
            ]
        }))
        .area();
        shared.greater(0) & (shared / (self.area() + other.area() - shared)).greater(threshold)
    }
}

/// The positions of the boxes that are kept, best first, among `[count, 4]` boxes of one class.
fn suppress<'g>(
    boxes: Tensor<'g>,
    scores: Tensor<'g>,
    centred: bool,
    limit: &Dim,
    threshold: Tensor<'g>,
) -> tensorlift_builder::Result<Tensor<'g>> {
    let (builder, order) = (boxes.builder(), scores.arg_sort(0, true));
    let (sorted, ranks) = (
        boxes.gathered(0, &[order]),
        builder.iota(order.dim(0), DType::I64),
    );
    let initial = [
        builder.constant(true),
        builder.ones(order.dim(0), DType::Bool),
    ];
    let steps = builder.repeat(
        Some(limit.minimum(order.dim(0))),
        true,
        &initial,
        &mut |_, carried| {
            let best = ranks.select(carried[1], MAX_EXTENT).reduce_min(..);
            let overlaps = Boxes::new(sorted, centred)
                .overlap(Boxes::new(sorted.gathered(0, &[best]), centred), threshold);
            let alive = carried[1] & !overlaps & ranks.not_equal(best);
            Ok(Step {
                next: vec![alive.reduce_any(..), alive],
                stacked: vec![best],
            })
        },
    )?;
    Ok(order.gathered(0, &steps.stacked))
}

fn non_max_suppression<'g>(node: &Node<'g>) -> Result<Outputs<'g>> {
    let (builder, [boxes, scores]) = (node.builder(), node.inputs()?);
    let [batch, classes, count] = scores.expect_shape("the scores")?;
    let boxes = boxes.with_shape(&[batch.clone(), count.clone(), 4.into()]);
    let limit = node
        .scalar(2)?
        .map_or(Dim::ZERO, |limit| {
            limit.clip(0, MAX_EXTENT).bind("limit", 0, MAX_EXTENT)
        })
        .minimum(&count);
    let overlap = node
        .scalar(3)?
        .unwrap_or_else(|| builder.zeros((), boxes.dtype()));
    let eligible = node.scalar(4)?.map_or_else(
        || builder.ones(scores.shape(), DType::Bool),
        |lowest| scores.greater(lowest),
    );
    let centred = node.attr_or("center_point_box", false)?;
    let items = builder
        .iota(&batch, DType::I64)
        .repeated(1, classes.clone());
    let rows = [items, scores, eligible].map(|all| all.merged(0..2));
    let steps = builder.scan_lists(&[], &rows, &mut |_, row| {
        let candidates = true_positions(row[2]);
        let boxes = boxes.gathered(0, &[row[0].broadcast_to(candidates.shape()), candidates]);
        let kept = suppress(
            boxes,
            row[1].gathered(0, &[candidates]),
            centred,
            &limit,
            overlap,
        )?;
        let slots = builder.iota(kept.dim(0), DType::I64);
        let padded = builder
            .constant_as(-1, DType::I64)
            .broadcast_to(&limit)
            .scattered(0, &[slots], candidates.gathered(0, &[kept]), None);
        Ok(Step {
            next: Vec::new(),
            stacked: vec![padded],
        })
    })?;
    let chosen = steps.stacked[0].flatten();
    let slots = true_positions(chosen.greater_equal(0));
    let mut columns = unravel(slots, &[batch, classes, limit]);
    columns[2] = chosen.gathered(0, &[slots]);
    Ok(builder.stack(&columns, 1).into())
}

fn roi_align<'g>(node: &Node<'g>, half_pixel: bool) -> Result<Outputs<'g>> {
    let (builder, [x, regions, items]) = (node.builder(), node.inputs()?);
    let [batch, _, height, width] = x.expect_shape("the input")?;
    let bins: [usize; 2] = [
        node.attr_or("output_height", 1)?,
        node.attr_or("output_width", 1)?,
    ];
    let (ratio, is_max) = (
        node.attr_or("sampling_ratio", 0_i64)?,
        node.choice("mode", &[("avg", false), ("max", true)])?,
    );
    let corners = regions.wide().with_extent(1, &4.into()) * node.attr_or("spatial_scale", 1.0)?
        - if half_pixel { 0.5 } else { 0.0 };
    // The taps of one axis, as `[bins, samples]` at that axis's place among four.
    let taps = |corners: Tensor<'g>, axis: usize, extent: &Dim| -> (Vec<Tap<'g>>, Dim) {
        let (start, end) = (corners.gather(1 - axis, 0), corners.gather(3 - axis, 0));
        let bin = if half_pixel {
            end - start
        } else {
            (end - start).maximum(1)
        } / bins[axis];
        let samples = if ratio > 0 {
            ratio.into()
        } else {
            bin.ceil()
                .maximum(0)
                .to_i64()
                .bind("samples", 0, MAX_EXTENT)
        };
        let counting = |count: &Dim, place: usize| {
            positions_along(builder, count, 2 * axis + place, 4).cast(corners.dtype())
        };
        let positions = start
            + counting(&bins[axis].into(), 0) * bin
            + (counting(&samples, 1) + 0.5) * bin / &samples;
        let inside = positions.greater_equal(-1) & positions.less_equal(extent);
        let taps = linear_taps(positions.maximum(0).minimum(extent - 1));
        (
            taps.into_iter()
                .map(|tap| Tap {
                    inside: Some(inside),
                    ..tap
                })
                .collect(),
            samples,
        )
    };
    let (_, pooled) = builder.scan(
        (),
        (corners, items.checked_indices(&batch)),
        |(), (corners, item)| {
            let ((rows, row_samples), (columns, column_samples)) =
                (taps(corners, 0, &height), taps(corners, 1, &width));
            let (terms, count) = (
                weighted_samples(x.wide(), item, &[rows, columns]),
                row_samples * column_samples,
            );
            let pooled = match is_max {
                true => builder
                    .stack(&terms, 0)
                    .reduce_max([0, 3, 5])
                    .select(builder.constant_as(count, DType::I64).greater(0), 0),
                false => builder.add_n(&terms).reduce_sum([2, 4]) / count.maximum(1),
            };
            ((), pooled)
        },
    );
    Ok(pooled.cast(x.dtype()).into())
}

fn max_roi_pool<'g>(node: &Node<'g>) -> Result<Outputs<'g>> {
    let (builder, [x, regions]) = (node.builder(), node.inputs()?);
    let [batch, _, height, width] = x.expect_shape("the input")?;
    let bins: [usize; 2] = node
        .attr::<Vec<usize>>("pooled_shape")?
        .try_into()
        .map_err(|_| invalid!("`pooled_shape` needs two extents"))?;
    let regions = regions.wide().with_extent(1, &5.into());
    let scaled = regions.narrow(1, 1, 4) * node.attr_or("spatial_scale", 1.0)?;
    let corners = scaled.abs().round_half_up() * scaled.sign();
    // Which positions of one axis lie in each bin, as `[bins, extent]`.
    let members = |corners: Tensor<'g>, axis: usize, extent: &Dim| {
        let start = corners.gather(1 - axis, 0);
        let size = (corners.gather(3 - axis, 0) - start + 1).maximum(1) / bins[axis];
        let (bin, offsets) = (
            builder.iota(bins[axis], start.dtype()).expand_dims(1),
            builder.iota(extent, start.dtype()) - start,
        );
        offsets.greater_equal((bin * size).floor()) & offsets.less(((bin + 1) * size).ceil())
    };
    let items = regions.gather(0, 1).to_i64().checked_indices(&batch);
    let (_, pooled) = builder.scan((), (corners, items), |(), (corners, item)| {
        let (rows, columns) = (members(corners, 0, &height), members(corners, 1, &width));
        let by_column = x
            .gathered(0, &[item])
            .expand_dims(2)
            .select(columns, f64::NEG_INFINITY)
            .reduce_max(3);
        let peaks = by_column
            .expand_dims(1)
            .select(rows.expand_dims(2), f64::NEG_INFINITY)
            .reduce_max(2);
        (
            (),
            peaks.select(rows.reduce_any(keep_dims(1)) & columns.reduce_any(1), 0),
        )
    });
    Ok(pooled.into())
}
