//! Primitives that copy elements: pad, concat, gather and scatter.

use tensorlift_graph::{DType, Monoid};

use crate::error::Fallible;
use crate::tensor::{Axis, Tensor, Writer, allocate, row_major};
use crate::wide::{Wide, widely};

pub fn pad(x: &Tensor, fill: &Tensor, before: &[usize], shape: &[usize]) -> Fallible<Tensor> {
    let mut writer = Writer::new(x.dtype(), shape)?;
    writer.fill(fill.first());
    let (mut start, mut axes) = (0, row_major(shape));
    for ((axis, inner), &before) in axes.iter_mut().zip(&x.axes).zip(before) {
        start += axis.step * before as isize;
        *axis = Axis {
            extent: inner.extent,
            step: axis.step,
        };
    }
    writer.overwrite(start, &axes, &x.to_array()?);
    Ok(writer.finish())
}

/// Joins parts that agree with `shape` before `axis`.
pub fn concat(parts: &[&Tensor], axis: usize, dtype: DType, shape: &[usize]) -> Fallible<Tensor> {
    let mut writer = Writer::new(dtype, shape)?;
    if shape.contains(&0) {
        return Ok(writer.finish());
    }
    let parts = parts.iter().map(|part| part.to_array());
    let parts = parts.collect::<Fallible<Vec<_>>>()?;
    let rows: usize = shape[..axis].iter().product();
    for row in 0..rows {
        for part in &parts {
            let length = part.bytes().len() / rows;
            writer.append(&part.bytes()[row * length..][..length]);
        }
    }
    Ok(writer.finish())
}

/// Data seen as `[outer, indexed, inner]`, and the positions that index tensors pick on the middle axis.
struct Selection {
    outer: usize,
    indexed: usize,
    /// In bytes.
    inner: usize,
    /// Each position after clamping, and whether it was in range.
    picks: Vec<(usize, bool)>,
}

impl Selection {
    fn new(data: &Tensor, axis: usize, indices: &[&Tensor]) -> Fallible<Selection> {
        let (shape, end) = (data.shape(), axis + indices.len());
        let mut picks = allocate(indices[0].size())?;
        picks.resize(indices[0].size(), (0, true));
        for (index, &extent) in indices.iter().zip(&shape[axis..]) {
            let index = index.to_array()?;
            for ((position, inside), bits) in picks.iter_mut().zip(index.bits()) {
                let wanted = index.dtype().decode_integer(bits);
                *inside &= (0..extent as i128).contains(&wanted);
                *position = *position * extent + wanted.min(extent as i128 - 1).max(0) as usize;
            }
        }
        Ok(Selection {
            outer: shape[..axis].iter().product(),
            indexed: shape[axis..end].iter().product(),
            inner: shape[end..].iter().product::<usize>() * data.dtype().size(),
            picks,
        })
    }

    /// The byte offset of each picked block, in row-major order, and whether it was in range.
    fn blocks(&self) -> impl Iterator<Item = (usize, bool)> {
        (0..self.outer).flat_map(move |row| {
            let offset = move |position| (row * self.indexed + position) * self.inner;
            (self.picks.iter()).map(move |&(position, inside)| (offset(position), inside))
        })
    }
}

pub fn gather(
    data: &Tensor,
    axis: usize,
    indices: &[&Tensor],
    shape: &[usize],
) -> Fallible<Tensor> {
    let mut writer = Writer::new(data.dtype(), shape)?;
    if shape.contains(&0) {
        return Ok(writer.finish());
    }
    let selection = Selection::new(data, axis, indices)?;
    if selection.indexed == 0 {
        return Err("cannot gather from an empty axis".into());
    }
    let data = data.to_array()?;
    for (offset, _) in selection.blocks() {
        writer.append(&data.bytes()[offset..][..selection.inner]);
    }
    Ok(writer.finish())
}

pub fn scatter(
    data: &Tensor,
    updates: &Tensor,
    axis: usize,
    indices: &[&Tensor],
    monoid: Option<Monoid>,
) -> Fallible<Tensor> {
    if updates.size() == 0 {
        return Ok(data.clone());
    }
    let (dtype, selection) = (data.dtype(), Selection::new(data, axis, indices)?);
    let mut writer = Writer::new(dtype, &data.shape())?;
    writer.append(data.to_array()?.bytes());
    let updates = updates.to_array()?;
    let blocks = selection
        .blocks()
        .zip(updates.bytes().chunks(selection.inner));
    for ((offset, _), update) in blocks.filter(|((_, inside), _)| *inside) {
        let target = &mut writer.bytes[offset..][..selection.inner];
        match monoid {
            None => target.copy_from_slice(update),
            Some(monoid) => widely!(dtype, combine(dtype, monoid, target, update)),
        }
    }
    Ok(writer.finish())
}

fn combine<W: Wide>(dtype: DType, monoid: Monoid, target: &mut [u8], update: &[u8]) {
    let size = dtype.size();
    let decode = |bytes: &[u8]| {
        let bits = (bytes.iter().rev()).fold(0, |bits, &byte| bits << 8 | u64::from(byte));
        W::decode(dtype, bits)
    };
    for (old, new) in target.chunks_mut(size).zip(update.chunks(size)) {
        let bits = decode(old).combine(decode(new), monoid).encode(dtype);
        old.copy_from_slice(&bits.to_le_bytes()[..size]);
    }
}
