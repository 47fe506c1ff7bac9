//! Operators that read images between their pixels.

use super::prelude::*;
use super::slice::reflect;
use super::window::{explicit_sliding, filter_sizes, spatial_shape, tap_positions};

pub const ROWS: &[Import] = &[
    Import::since(16, "GridSample", grid_sample).limited("at most 256 pixels for each sample"),
    Import::since(20, "AffineGrid", affine_grid),
    Import::since(19, "DeformConv", deformable_convolution)
        .limited("at most 256 pixels for each sample"),
];

/// Each pixel that a sample reads is a term of its own.
const MAX_TERMS: usize = 256;

/// One of the pixels that each sample reads along an axis.
#[derive(Clone, Copy)]
pub struct Tap<'g> {
    /// Is clamped to the image.
    pub index: Tensor<'g>,
    pub weight: Tensor<'g>,
    /// Where this is false, the pixel counts as zero.
    pub inside: Option<Tensor<'g>>,
}

impl<'g> Tap<'g> {
    fn at(position: Tensor<'g>, weight: Tensor<'g>) -> Self {
        Tap {
            index: position.to_i32().to_i64(),
            weight,
            inside: None,
        }
    }

    fn zero_outside(self, extent: &Dim) -> Self {
        Tap {
            inside: Some(self.index.greater_equal(0) & self.index.less(extent)),
            ..self
        }
    }
}

type TapsAt = for<'g> fn(Tensor<'g>) -> Vec<Tap<'g>>;

fn nearest_taps(positions: Tensor<'_>) -> Vec<Tap<'_>> {
    vec![Tap::at(positions.round(), positions.ones_like())]
}

pub fn linear_taps(positions: Tensor<'_>) -> Vec<Tap<'_>> {
    let (low, fraction) = (positions.floor(), positions - positions.floor());
    vec![Tap::at(low, 1 - fraction), Tap::at(low + 1, fraction)]
}

/// Keys's cubic weight at a distance that is not negative. `slope` is the slope at 1.
pub fn cubic_weight(distance: Tensor<'_>, slope: f64) -> Tensor<'_> {
    let near = (distance * (slope + 2.0) - (slope + 3.0)) * distance.square() + 1;
    let far = (((distance - 5) * distance + 8) * distance - 4) * slope;
    near.select(distance.less_equal(1), far.select(distance.less(2), 0))
}

fn cubic_taps(positions: Tensor<'_>) -> Vec<Tap<'_>> {
    let pixels = (-1..3).map(|offset| positions.floor() + offset);
    pixels
        .map(|pixel| Tap::at(pixel, cubic_weight((pixel - positions).abs(), -0.75)))
        .collect()
}

/// Reads `[batch, channels, spatial..]` at `items` and at each combination of one tap for each
/// spatial axis. All those broadcast to one shape, and each term is `[channels, that shape..]`.
pub fn weighted_samples<'g>(
    x: Tensor<'g>,
    items: Tensor<'g>,
    taps: &[Vec<Tap<'g>>],
) -> Vec<Tensor<'g>> {
    let (builder, mut combinations) = (x.builder(), vec![Vec::new()]);
    for axis in taps {
        let longer = combinations
            .iter()
            .flat_map(|earlier: &Vec<Tap>| axis.iter().map(|&tap| [&earlier[..], &[tap]].concat()));
        combinations = longer.collect();
    }
    let term = |taps: Vec<Tap<'g>>| {
        let indices: Vec<Tensor> = [items]
            .into_iter()
            .chain(taps.iter().map(|tap| tap.index))
            .collect();
        let shapes: Vec<Vec<Dim>> = indices.iter().map(|index| index.shape()).collect();
        let shape = builder.broadcast_shapes(&shapes).unwrap_or_default();
        let indices: Vec<Tensor> = indices
            .iter()
            .map(|index| index.broadcast_to(&shape))
            .collect();
        let pixels = x.move_axis(1, 0).gathered(1, &indices);
        let weighted = taps
            .iter()
            .map(|tap| tap.weight)
            .reduce(Tensor::mul)
            .map_or(pixels, |weight| pixels * weight.cast(x.dtype()));
        taps.iter()
            .filter_map(|tap| tap.inside)
            .reduce(Tensor::logical_and)
            .map_or(weighted, |inside| weighted.select(inside, 0))
    };
    combinations.into_iter().map(term).collect()
}

fn interpolate<'g>(x: Tensor<'g>, items: Tensor<'g>, taps: &[Vec<Tap<'g>>]) -> Result<Tensor<'g>> {
    if taps
        .iter()
        .fold(1_usize, |terms, axis| terms.saturating_mul(axis.len()))
        > MAX_TERMS
    {
        return Err(unsupported!("a sample may read at most {MAX_TERMS} pixels"));
    }
    x.builder().require(
        spatial_shape(x)?.iter().product::<Dim>() - 1,
        "the image must not be empty",
    );
    Ok(x.builder().add_n(&weighted_samples(x, items, taps)))
}

#[derive(Clone, Copy)]
enum Outside {
    Zeros,
    Border,
    Reflection,
}

fn grid_sample<'g>(node: &Node<'g>) -> Result<Outputs<'g>> {
    let (builder, [x, grid]) = (node.builder(), node.inputs()?);
    let (extents, align_corners) = (spatial_shape(x)?, node.attr_or("align_corners", false)?);
    ensure!(
        grid.rank() == x.rank(),
        "the grid must have the input's rank"
    );
    let grid = grid
        .wide()
        .with_extent(0, &x.dim(0))
        .with_extent(-1, &extents.len().into());
    let modes: [(&str, TapsAt); 5] = [
        ("linear", linear_taps),
        ("bilinear", linear_taps),
        ("nearest", nearest_taps),
        ("cubic", cubic_taps),
        ("bicubic", cubic_taps),
    ];
    let taps_at = node.choice("mode", &modes)?;
    let outside = node.choice(
        "padding_mode",
        &[
            ("zeros", Outside::Zeros),
            ("border", Outside::Border),
            ("reflection", Outside::Reflection),
        ],
    )?;
    let axis_taps = |(axis, extent): (usize, &Dim)| {
        // The grid lists the last axis first.
        let unit = grid.gather(extents.len() - 1 - axis, -1) + 1;
        let positions = if align_corners {
            unit / 2 * (extent - 1)
        } else {
            (unit * extent - 1) / 2
        };
        let bounded = |tap: Tap<'g>| match outside {
            Outside::Zeros => tap.zero_outside(extent),
            Outside::Border => tap,
            Outside::Reflection if align_corners => Tap {
                index: reflect(tap.index, extent),
                ..tap
            },
            // The mirrors are the pixels' edges, which lie between their centres.
            Outside::Reflection => Tap {
                index: reflect(tap.index * 2 + 1, &(extent * 2 + 1)) / 2,
                ..tap
            },
        };
        taps_at(positions).into_iter().map(bounded).collect()
    };
    let taps: Vec<Vec<Tap>> = extents.iter().enumerate().map(axis_taps).collect();
    let data = if x.dtype().is_float() {
        x.wide()
    } else {
        x.to_f64()
    };
    let samples = interpolate(
        data,
        positions_along(builder, &x.dim(0), 0, x.rank() - 1),
        &taps,
    )?;
    Ok(samples.move_axis(0, 1).cast(x.dtype()).into())
}

fn affine_grid<'g>(node: &Node<'g>) -> Result<Outputs<'g>> {
    let (builder, matrices, shape) = (node.builder(), node.input(0)?, node.list(1)?.to_extents()?);
    ensure!(
        matches!(shape.len(), 4 | 5),
        "the size must have 4 or 5 extents"
    );
    let (extents, align_corners) = (&shape[2..], node.attr_or("align_corners", false)?);
    let (axes, dtype) = (extents.len(), matrices.wide().dtype());
    let transforms =
        matrices
            .wide()
            .with_shape(&[shape[0].clone(), axes.into(), (axes + 1).into()]);
    let column = |column: usize| {
        transforms
            .gather(column, 2)
            .regrouped(1..1, &vec![Dim::ONE; axes])
    };
    let mut grid = column(axes);
    for (axis, extent) in extents.iter().enumerate() {
        let centred = builder.iota(extent, dtype) * 2 - (extent - 1);
        let coordinates = centred
            / if align_corners {
                (extent - 1).maximum(1)
            } else {
                extent.clone()
            };
        grid = grid + column(axes - 1 - axis) * coordinates.along(1 + axis, axes + 2);
    }
    Ok(grid.cast(matrices.dtype()).into())
}

fn deformable_convolution<'g>(node: &Node<'g>) -> Result<Outputs<'g>> {
    let (builder, [x, filter, offsets]) = (node.builder(), node.inputs()?);
    let (extents, sizes, windows) = (
        spatial_shape(x)?,
        filter_sizes(node, filter)?,
        spatial_shape(offsets)?,
    );
    let (axes, offset_groups) = (extents.len(), node.attr_or("offset_group", 1)?);
    ensure!(
        sizes.len() == axes && windows.len() == axes,
        "the data, the filter and the offsets must have one rank"
    );
    // Each offset group of each item is sampled as an item of its own.
    let grouped = |x: Tensor<'g>| {
        Ok::<_, Error>(
            x.wide()
                .split_axis(1, Some(offset_groups), None)?
                .merged(0..2),
        )
    };
    let (data, taps_per_window) = (grouped(x)?, sizes.iter().product::<Dim>());
    let offsets = grouped(offsets)?.reshape((data.dim(0), &taps_per_window, axes, &windows));
    let regular = tap_positions(builder, &explicit_sliding(node, axes)?, &sizes, &windows);
    let axis_taps = |(axis, extent): (usize, &Dim)| {
        let positions =
            regular[axis].merged(0..axes).cast(offsets.dtype()) + offsets.gather(axis, 2);
        linear_taps(positions)
            .into_iter()
            .map(|tap| tap.zero_outside(extent))
            .collect()
    };
    let taps: Vec<Vec<Tap>> = extents.iter().enumerate().map(axis_taps).collect();
    let mut samples = interpolate(
        data,
        positions_along(builder, &data.dim(0), 0, axes + 2),
        &taps,
    )?;
    if let Some(mask) = node.optional(4)? {
        samples = samples * grouped(mask)?;
    }
    // With each tap of each channel as a channel, what remains is a convolution with one tap.
    let columns = samples
        .move_axis(0, 1)
        .reshape((x.dim(0), x.dim(1) * taps_per_window, &windows));
    let flat = filter
        .wide()
        .merged(1..axes + 2)
        .regrouped(2..2, &vec![Dim::ONE; axes]);
    let result = columns.convolve(flat, &Sliding::dense(axes), node.attr_or("group", 1)?);
    Ok(result
        .plus_bias(node.optional(3)?.map(Tensor::wide), 1)?
        .cast(x.dtype())
        .into())
}
