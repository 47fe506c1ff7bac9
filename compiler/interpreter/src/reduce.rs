//! Primitives that work along lines or windows: reductions, pools, scans and sorts.

use tensorlift_graph::{DType, Monoid};

use crate::error::Fallible;
use crate::tensor::{Axis, BLOCK, Tensor, Writer, allocate};
use crate::wide::{Wide, widely};

/// Streams `x` in row-major order, and tells `visit` whether each element ends a line of `length`.
#[inline]
fn for_each<W: Wide>(x: &Tensor, length: usize, mut visit: impl FnMut(W, bool)) {
    let (dtype, size, mut reader) = (x.dtype(), x.size(), x.reader());
    let (mut block, mut left) = ([0; BLOCK], length);
    for start in (0..size).step_by(BLOCK) {
        let block = &mut block[..BLOCK.min(size - start)];
        reader.read(block);
        for &bits in &*block {
            visit(W::decode(dtype, bits), left == 1);
            left = if left == 1 { length } else { left - 1 };
        }
    }
}

/// Folds consecutive lines of `length` elements, and keeps every partial result or only the last.
fn fold_lines<W: Wide>(
    x: &Tensor,
    monoid: Monoid,
    length: usize,
    keep_partial: bool,
    shape: &[usize],
) -> Fallible<Tensor> {
    let dtype = x.dtype();
    let mut writer = Writer::new(dtype, shape)?;
    if length == 0 {
        writer.fill(monoid.identity(dtype));
    }
    let identity = W::decode(dtype, monoid.identity(dtype));
    let mut total = identity;
    for_each(x, length, |element: W, last| {
        total = total.combine(element, monoid);
        if last || keep_partial {
            writer.write(&[total.encode(dtype)]);
        }
        if last {
            total = identity;
        }
    });
    Ok(writer.finish())
}

/// Folds the positions along `inner` for each position along `outer`.
pub fn reduce(x: &Tensor, monoid: Monoid, outer: &[Axis], inner: &[Axis]) -> Fallible<Tensor> {
    let lines = x.view(0, [outer, inner].concat());
    crate::tensor::checked_size(&lines.shape())?;
    let length = inner.iter().map(|axis| axis.extent).product();
    let shape = &lines.shape()[..outer.len()];
    if (x.dtype(), monoid) == (DType::F64, Monoid::Sum) && length > 0 {
        return sum_doubles(&lines, length, shape);
    }
    widely!(x.dtype(), fold_lines(&lines, monoid, length, false, shape))
}

/// No wider type holds these sums, so what each addition rounds away is summed beside them.
fn sum_doubles(x: &Tensor, length: usize, shape: &[usize]) -> Fallible<Tensor> {
    let mut writer = Writer::new(DType::F64, shape)?;
    let (mut total, mut lost) = (0.0, 0.0);
    for_each(x, length, |term: f64, last| {
        let sum = total + term;
        let taken = sum - total;
        lost += (total - (sum - taken)) + (term - taken);
        total = sum;
        if last {
            let corrected = if lost.is_finite() {
                total + lost
            } else {
                total
            };
            writer.write(&[corrected.to_bits()]);
            (total, lost) = (0.0, 0.0);
        }
    });
    Ok(writer.finish())
}

pub fn scan(x: &Tensor, monoid: Monoid, axis: usize) -> Fallible<Tensor> {
    let last = x.axes.len() - 1;
    let (lines, length) = (x.move_axis(axis, last), x.axes[axis].extent);
    let scanned = widely!(
        x.dtype(),
        fold_lines(&lines, monoid, length, true, &lines.shape())
    )?;
    Ok(scanned.move_axis(last, axis))
}

pub fn sort(x: &Tensor, axis: usize, descending: bool) -> Fallible<Tensor> {
    let last = x.axes.len() - 1;
    let sorted = widely!(x.dtype(), sort_rows(&x.move_axis(axis, last), descending))?;
    Ok(sorted.move_axis(last, axis))
}

fn sort_rows<W: Wide>(x: &Tensor, descending: bool) -> Fallible<Tensor> {
    let mut writer = Writer::new(DType::I64, &x.shape())?;
    let length = x.axes[x.axes.len() - 1].extent;
    let mut row = allocate(length.min(x.size()))?;
    for_each(x, length, |element: W, last| {
        row.push(element);
        if last {
            let mut positions: Vec<u64> = (0..length as u64).collect();
            positions.sort_by(|&a, &b| {
                let (a, b) = if descending { (b, a) } else { (a, b) };
                row[a as usize].order(row[b as usize])
            });
            writer.write(&positions);
            row.clear();
        }
    });
    Ok(writer.finish())
}

/// The axes over a window's positions and over its taps, when it slides along `axis`.
pub fn slide(
    axis: Axis,
    size: usize,
    stride: usize,
    dilation: usize,
    positions: usize,
) -> [Axis; 2] {
    // A step is never taken if it overflows.
    [(positions, stride), (size, dilation)].map(|(extent, factor)| Axis {
        extent,
        step: axis.step.wrapping_mul(factor as isize),
    })
}
