//! Transposed convolution, as an ordinary one over stride phases followed by a pixel shuffle.
//!
//! Output `t * stride + phase` sums `x[t - j] * filter[j * stride + phase]` over `j`, so each phase is
//! an output channel. If the stride does not divide the filter, phases differ in their taps. Each run
//! of like phases then gets its own convolution, since a padded tap would turn an infinity into NaN.

use std::ops::Range;

use tensorlift_graph::{Dim, Padding, Stride};

use crate::error::ensure;
use crate::{DType, Sliding, Tensor};

/// Consecutive phases that have taps at the same values of `j`.
struct Run {
    phases: Range<usize>,
    first: usize,
    count: Dim,
}

/// How one spatial axis is computed.
struct Axis {
    runs: Vec<Run>,
    /// The distance between a phase's taps, in `j`.
    dilation: usize,
    /// The values of `t` that are needed.
    steps: Range<Dim>,
    /// The part of the shuffled axis that is the result.
    kept: Stride,
}

impl Axis {
    fn new(sliding: &Sliding, spatial: usize, extent: &Dim, size: &Dim) -> Axis {
        let (stride, reach) = (sliding.strides[spatial], sliding.reach(spatial, size));
        let Padding { before, after } = &sliding.pads[spatial];
        let length = (extent - 1) * stride + &reach - before - after;
        let (first, end) = (
            before.floor_div(stride),
            (before + &length).ceil_div(stride),
        );
        let end = if length.bounds().0 > 0 {
            end
        } else {
            end.maximum(&first + 1)
        };
        let whole = |count: Dim| {
            vec![Run {
                phases: 0..stride,
                first: 0,
                count,
            }]
        };
        let (runs, dilation) = match size.as_usize() {
            _ if stride == 1 => (whole(size.clone()), sliding.dilations[spatial]),
            Some(size) => runs(size, stride, sliding.dilations[spatial]),
            None => (whole(reach.ceil_div(stride)), 1),
        };
        Axis {
            runs,
            dilation,
            steps: first..end,
            kept: Stride::range(before.modulo(stride), length),
        }
    }
}

/// The runs of all phases, and the distance between a phase's taps.
fn runs(size: usize, stride: usize, dilation: usize) -> (Vec<Run>, usize) {
    let period = (1..size)
        .find(|tap| (tap * dilation).is_multiple_of(stride))
        .unwrap_or(size);
    let mut first_taps: Vec<usize> = (0..period).collect();
    first_taps.sort_by_key(|tap| tap * dilation % stride);
    let mut runs: Vec<Run> = Vec::new();
    let mut extend = |end: usize, first: usize, count: Dim| match runs.last_mut() {
        Some(last) if last.phases.end == end => {}
        Some(last) if (last.first, &last.count) == (first, &count) => last.phases.end = end,
        None if end == 0 => {}
        last => {
            let phases = last.map_or(0, |last| last.phases.end)..end;
            runs.push(Run {
                phases,
                first,
                count,
            });
        }
    };
    for tap in first_taps {
        let phase = tap * dilation % stride;
        extend(phase, 0, Dim::ZERO);
        extend(
            phase + 1,
            tap * dilation / stride,
            (size - tap).div_ceil(period).into(),
        );
    }
    extend(stride, 0, Dim::ZERO);
    (runs, (period * dilation / stride).max(1))
}

struct Transposed<'g> {
    data: Tensor<'g>,
    /// `[groups, C / groups, O / groups, (j, phase)...]`.
    filter: Tensor<'g>,
    groups: usize,
    axes: Vec<Axis>,
}

impl<'g> Transposed<'g> {
    /// `[N, O, phase..., t...]`, for the `chosen` runs of the first axes and all phases of the rest.
    fn phases(&self, chosen: &[&Run]) -> Tensor<'g> {
        let Some(axis) = self.axes.get(chosen.len()) else {
            return self.convolve(chosen);
        };
        let parts: Vec<Tensor<'g>> = axis
            .runs
            .iter()
            .map(|run| self.phases(&[chosen, &[run]].concat()))
            .collect();
        self.data.builder().concat(&parts, 2 + chosen.len() as i64)
    }

    fn convolve(&self, runs: &[&Run]) -> Tensor<'g> {
        let (data, count) = (self.data, runs.len());
        let lengths: Vec<Dim> = runs.iter().map(|run| run.phases.len().into()).collect();
        let per_group = self.filter.extent(2);
        if runs.iter().any(|run| run.count == 0) {
            let steps: Vec<Dim> = self
                .axes
                .iter()
                .map(|axis| &axis.steps.end - &axis.steps.start)
                .collect();
            // Products of bytes are `i32`.
            let dtype = if data.dtype().size() == 1 {
                DType::I32
            } else {
                data.dtype()
            };
            return data.builder().zeros(
                (data.extent(0), per_group * self.groups, lengths, steps),
                dtype,
            );
        }
        let (mut filter, mut sliding) = (self.filter, Sliding::dense(count));
        for (spatial, (axis, run)) in self.axes.iter().zip(runs).enumerate() {
            let spacing = if self.filter.extent(4 + 2 * spatial) == 1 {
                1
            } else {
                axis.dilation
            };
            let backward = Stride {
                start: (&run.count - 1) * spacing + run.first,
                step: -Dim::from(spacing),
                extent: run.count.clone(),
            };
            filter = filter.strided(3 + 2 * spatial, backward).narrowed(
                4 + 2 * spatial,
                run.phases.start,
                run.phases.len(),
            );
            sliding.dilations[spatial] = axis.dilation;
            sliding.pads[spatial] = Padding {
                before: (&run.count - 1) * axis.dilation + run.first - &axis.steps.start,
                after: &axis.steps.end - data.extent(2 + spatial) - run.first,
            };
        }
        let (taps, phases) = (
            (0..count).map(|axis| 3 + 2 * axis),
            (0..count).map(|axis| 4 + 2 * axis),
        );
        // With phases outside channels, the shuffle moves whole runs of channels.
        let filter = filter
            .permuted([0].into_iter().chain(phases).chain([2, 1]).chain(taps))
            .merged(0..2 + count);
        let channels = [&[self.groups.into()], &lengths[..], &[per_group]].concat();
        let order = [0, 1, 2 + count].into_iter().chain(2..2 + count);
        data.convolve(filter, &sliding, self.groups)
            .regrouped(1..2, &channels)
            .permuted(order.chain(3 + count..3 + 2 * count))
            .merged(1..3)
    }
}

impl<'g> Tensor<'g> {
    /// The adjoint of [`Tensor::convolve`]: `[N, C, spatial...]` with a `[C, O / groups, taps...]` filter.
    ///
    /// The full result has the extents `(n - 1) * stride + reach`. The pads are cut off it, and a
    /// negative pad adds zeros.
    #[track_caller]
    pub fn convolve_transposed(
        self,
        filter: Tensor<'g>,
        sliding: &Sliding,
        groups: usize,
    ) -> Tensor<'g> {
        let builder = self.builder();
        builder.operator("convolve_transposed", &[self, filter], || {
            ensure!(
                filter.rank() == self.rank() && self.rank() >= 2,
                "the data and the filter must have one rank, of at least 2"
            );
            let sizes = &filter.shape()[2..];
            sliding.check(self, sizes)?;
            let (mut filter, mut axes) = (filter.with_extent(0, &self.extent(1)), Vec::new());
            for (spatial, size) in sizes.iter().enumerate() {
                let (taps, stride) = (2 + 2 * spatial, sliding.strides[spatial]);
                if stride > 1 {
                    filter = filter.spread(taps, sliding.dilations[spatial] - 1);
                    filter = filter.pad_axis(
                        taps,
                        0,
                        sliding.reach(spatial, size).round_up(stride) - filter.extent(taps),
                        0,
                    );
                }
                filter = filter.split_axis(taps, None, Some(stride))?;
                let axis = Axis::new(sliding, spatial, &self.extent(2 + spatial), size);
                builder.demand(axis.kept.extent.clone(), || {
                    "the padding removes more than there is".to_owned()
                })?;
                axes.push(axis);
            }
            let whole = Transposed {
                data: self,
                filter: filter.split_axis(0, Some(groups), None)?,
                groups,
                axes,
            };
            let interleaved = (0..sizes.len()).flat_map(|axis| [2 + sizes.len() + axis, 2 + axis]);
            let shuffled = whole
                .phases(&[])
                .permuted([0, 1].into_iter().chain(interleaved));
            Ok((2..)
                .zip(whole.axes)
                .fold(shuffled, |result, (position, axis)| {
                    result
                        .merged(position..position + 2)
                        .strided(position, axis.kept)
                }))
        })
    }
}
