//! Transposed convolution, as an ordinary one over stride phases followed by a pixel shuffle.
//!
//! Output `t * stride + phase` sums `x[t - j] * filter[j * stride + phase]` over `j`, so each phase is
//! an output channel. If the stride does not divide the filter, phases differ in their taps. Each run
//! of like phases then gets its own convolution, since a padded tap would turn an infinity into NaN.

use std::ops::Range;

use tensorlift_graph::{Dim, Padding, Stride};

use crate::error::ensure;
use crate::{DType, Error, Result, Sliding, Tensor};

/// The most convolutions that one transposed convolution may become.
const MAX_RUNS: usize = 4096;

/// Consecutive phases that have taps at the same values of `j`.
struct Run {
    phases: Range<usize>,
    first: usize,
    count: Dim,
}

impl Run {
    fn from_first(phases: Range<usize>, count: Dim) -> Run {
        Run {
            phases,
            first: 0,
            count,
        }
    }
}

/// How one spatial axis is computed.
struct Axis {
    runs: Vec<Run>,
    /// The distance between a phase's taps, in `j`.
    dilation: usize,
    /// How many taps the filter is padded to, so that it holds the first of each run.
    size: Dim,
    /// The values of `t` that are needed.
    steps: Range<Dim>,
    /// The part of the shuffled axis that is the result.
    kept: Stride,
}

impl Axis {
    fn new(sliding: &Sliding, spatial: usize, extent: &Dim, size: &Dim) -> Result<Axis> {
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
        let (mut dilation, mut padded_size) = (sliding.dilations[spatial], size.clone());
        let mut runs = match size.as_usize() {
            _ if stride == 1 => vec![Run::from_first(0..1, size.clone())],
            Some(size) if dilation == 1 => {
                // The taps go to each phase in turn, so the last phases may get one less.
                let (full, count) = ((size - 1) % stride + 1, size.div_ceil(stride));
                let runs = [(0..full, count), (full..stride, count - 1)];
                Vec::from(runs.map(|(phases, count)| Run::from_first(phases, count.into())))
            }
            _ => {
                // After this many taps the phases repeat, unless the filter ends first.
                let most = size.bounds().1.min(MAX_RUNS as i64 + 1) as usize;
                let period = (1..most).find(|tap| (tap * dilation).is_multiple_of(stride));
                let period = within_limit(period.unwrap_or(most))?;
                let runs = periodic_runs(size, stride, dilation, period);
                dilation = (period * dilation / stride).max(1);
                padded_size = size.maximum(period);
                runs
            }
        };
        runs.retain(|run| !run.phases.is_empty());
        Ok(Axis {
            runs,
            dilation,
            size: padded_size,
            steps: first..end,
            kept: Stride::range(before.modulo(stride), length),
        })
    }
}

fn within_limit(runs: usize) -> Result<usize> {
    if runs > MAX_RUNS {
        return Err(Error::unsupported(format!(
            "the strides and dilations split the filter into more than {MAX_RUNS} parts"
        )));
    }
    Ok(runs)
}

/// The runs of a filter in which taps that lie `period` apart share a phase.
fn periodic_runs(size: &Dim, stride: usize, dilation: usize, period: usize) -> Vec<Run> {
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
        let (phase, count) = (tap * dilation % stride, (size - tap).ceil_div(period));
        extend(phase, 0, Dim::ZERO);
        extend(phase + 1, tap * dilation / stride, count);
    }
    extend(stride, 0, Dim::ZERO);
    runs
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
            let taps = run.count.maximum(1);
            let backward = Stride {
                start: (&taps - 1) * spacing + run.first,
                step: -Dim::from(spacing),
                extent: taps.clone(),
            };
            filter = filter.strided(3 + 2 * spatial, backward).narrowed(
                4 + 2 * spatial,
                run.phases.start,
                run.phases.len(),
            );
            sliding.dilations[spatial] = axis.dilation;
            sliding.pads[spatial] = Padding {
                before: (taps - 1) * axis.dilation + run.first - &axis.steps.start,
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
        let mut sums = data.convolve(filter, &sliding, self.groups);
        // Whether a run has taps may be known only at run time. One without has just used padding.
        let has_taps = runs
            .iter()
            .fold(Dim::ONE, |all, run| all.minimum(&run.count));
        if has_taps != 1 {
            let has_taps = data.builder().constant_as(has_taps, DType::I64).to_bool();
            sums = sums.select(has_taps, sums.zeros_like());
        }
        sums.regrouped(1..2, &channels)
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
                let axis = Axis::new(sliding, spatial, &self.extent(2 + spatial), size)?;
                if stride > 1 {
                    filter = filter.spread(taps, sliding.dilations[spatial] - 1);
                    filter = filter.pad_axis(
                        taps,
                        0,
                        sliding.reach(spatial, &axis.size).round_up(stride) - filter.extent(taps),
                        0,
                    );
                }
                filter = filter.split_axis(taps, None, Some(stride))?;
                builder.demand(axis.kept.extent.clone(), || {
                    "the padding removes more than there is".to_owned()
                })?;
                axes.push(axis);
            }
            let runs = axes.iter().map(|axis| axis.runs.len());
            within_limit(runs.fold(1, usize::saturating_mul))?;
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
