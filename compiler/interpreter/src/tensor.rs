//! Strided tensors. Data moves by element size, whatever the element type.

use tensorlift_graph::{Array, DType};

use crate::error::Fallible;

/// Evaluates `$body` with `$size` as a constant that holds the element size.
macro_rules! with_size {
    ($dtype:expr, $size:ident => $body:expr) => {
        match $dtype.size() {
            1 => with_size!(@ 1, $size, $body),
            2 => with_size!(@ 2, $size, $body),
            4 => with_size!(@ 4, $size, $body),
            _ => with_size!(@ 8, $size, $body),
        }
    };
    (@ $bytes:literal, $size:ident, $body:expr) => {{
        const $size: usize = $bytes;
        $body
    }};
}

/// How many elements are converted at a time.
pub const BLOCK: usize = 512;

#[derive(Clone, Copy, Debug)]
pub struct Axis {
    pub extent: usize,
    /// In elements. Zero along a broadcast axis.
    pub step: isize,
}

/// A view of an array's elements.
#[derive(Clone, Debug)]
pub struct Tensor {
    storage: Array,
    start: isize,
    pub axes: Vec<Axis>,
}

impl From<Array> for Tensor {
    fn from(storage: Array) -> Tensor {
        Tensor {
            axes: row_major(storage.shape()),
            start: 0,
            storage,
        }
    }
}

pub fn row_major(shape: &[usize]) -> Vec<Axis> {
    let mut size = 1_isize;
    let axes = shape.iter().rev().map(|&extent| {
        let step = size;
        size = size.wrapping_mul(extent as isize);
        Axis { extent, step }
    });
    let mut axes: Vec<Axis> = axes.collect();
    axes.reverse();
    axes
}

/// The number of elements, if even the nonzero extents alone describe a tensor that could be addressed.
pub fn checked_size(shape: &[usize]) -> Fallible<usize> {
    let room = (shape.iter()).try_fold(8_isize, |bytes, &extent| {
        bytes.checked_mul(extent.max(1).try_into().ok()?)
    });
    room.map(|_| shape.iter().product())
        .ok_or_else(|| format!("the size of shape {shape:?} overflows"))
}

/// An empty vector with room for `count` elements.
pub fn allocate<T>(count: usize) -> Fallible<Vec<T>> {
    let mut values = Vec::new();
    match values.try_reserve_exact(count) {
        Ok(()) => Ok(values),
        Err(_) => Err(format!(
            "cannot allocate {} bytes",
            count.saturating_mul(size_of::<T>())
        )),
    }
}

impl Tensor {
    pub fn dtype(&self) -> DType {
        self.storage.dtype()
    }

    pub fn shape(&self) -> Vec<usize> {
        self.axes.iter().map(|axis| axis.extent).collect()
    }

    pub fn size(&self) -> usize {
        self.axes.iter().map(|axis| axis.extent).product()
    }

    /// The bit pattern of the first element.
    pub fn first(&self) -> u64 {
        let mut bits = [0];
        self.reader().read(&mut bits);
        bits[0]
    }

    /// Another view of the same storage, which starts `shift` elements later.
    pub fn view(&self, shift: isize, axes: Vec<Axis>) -> Tensor {
        Tensor {
            storage: self.storage.clone(),
            start: self.start.wrapping_add(shift),
            axes,
        }
    }

    pub fn permute(&self, order: &[usize]) -> Tensor {
        self.view(0, order.iter().map(|&axis| self.axes[axis]).collect())
    }

    /// The view in which axis `from` has become axis `to`.
    pub fn move_axis(&self, from: usize, to: usize) -> Tensor {
        let mut axes = self.axes.clone();
        let moved = axes.remove(from);
        axes.insert(to, moved);
        self.view(0, axes)
    }

    pub fn reshape(&self, shape: &[usize]) -> Fallible<Tensor> {
        if checked_size(shape)? != self.size() {
            return Err(format!("cannot reshape {:?} to {shape:?}", self.shape()));
        }
        let mut long = self.axes.iter().filter(|axis| axis.extent != 1);
        let long_extents = shape.iter().copied().filter(|&extent| extent != 1);
        if long_extents.eq(long.clone().map(|axis| axis.extent)) {
            let axes = shape.iter().map(|&extent| match extent {
                1 => Axis { extent, step: 0 },
                _ => *long.next().expect("the long axes agree"),
            });
            return Ok(self.view(0, axes.collect()));
        }
        Ok(Tensor::from(self.to_array()?).view(0, row_major(shape)))
    }

    /// The elements in row-major order. Copies only if they do not lie that way.
    pub fn to_array(&self) -> Fallible<Array> {
        let (dtype, count) = (self.dtype(), self.size());
        let mut cursor = Cursor::new(self.start, &self.axes);
        if count > 0 && cursor.is_contiguous() {
            let start = self.start as usize * dtype.size();
            let bytes = (self.storage.bytes()).slice(start..start + count * dtype.size());
            return Array::from_bytes(dtype, &self.shape(), bytes)
                .map_err(|error| error.to_string());
        }
        let mut writer = Writer::new(dtype, &self.shape())?;
        with_size!(dtype, SIZE => {
            let source = self.storage.bytes().as_chunks::<SIZE>().0;
            while writer.bytes.len() < count * SIZE {
                let run = cursor.advance(usize::MAX);
                if run.step == 1 {
                    writer.append(source[run.start..][..run.length].as_flattened());
                } else {
                    for (slot, position) in writer.grow(run.length).iter_mut().zip(run.positions()) {
                        *slot = source[position];
                    }
                }
            }
        });
        Ok(writer.into_array())
    }

    pub fn reader(&self) -> Reader<'_> {
        Reader {
            storage: &self.storage,
            cursor: Cursor::new(self.start, &self.axes),
        }
    }
}

/// Evenly spaced positions.
struct Run {
    start: usize,
    step: isize,
    length: usize,
}

impl Run {
    fn positions(&self) -> impl Iterator<Item = usize> + use<> {
        let (start, step) = (self.start, self.step);
        (0..self.length as isize).map(move |index| start.wrapping_add_signed(index * step))
    }
}

/// Walks a view in row-major order, in runs that are as long as its steps allow.
struct Cursor {
    /// Merged axes, innermost first, each with the present index. Never empty.
    axes: Vec<(Axis, usize)>,
    position: isize,
}

impl Cursor {
    fn new(position: isize, axes: &[Axis]) -> Cursor {
        let mut merged: Vec<(Axis, usize)> = Vec::new();
        for &axis in axes.iter().rev().filter(|axis| axis.extent != 1) {
            match merged.last_mut() {
                Some((inner, _)) if inner.step.wrapping_mul(inner.extent as isize) == axis.step => {
                    inner.extent *= axis.extent;
                }
                _ => merged.push((axis, 0)),
            }
        }
        if merged.is_empty() {
            merged.push((Axis { extent: 1, step: 1 }, 0));
        }
        Cursor {
            axes: merged,
            position,
        }
    }

    fn is_contiguous(&self) -> bool {
        matches!(self.axes[..], [(Axis { step: 1, .. }, _)])
    }

    /// Takes the next run, of at most `limit` elements.
    fn advance(&mut self, limit: usize) -> Run {
        let (inner, index) = self.axes[0];
        let run = Run {
            start: self.position as usize,
            step: inner.step,
            length: limit.min(inner.extent - index),
        };
        let mut carry = run.length;
        for (axis, index) in &mut self.axes {
            *index += carry;
            self.position += axis.step * carry as isize;
            if *index < axis.extent {
                break;
            }
            self.position -= axis.step * axis.extent as isize;
            (*index, carry) = (0, 1);
        }
        run
    }
}

/// Reads a tensor's bit patterns in row-major order.
pub struct Reader<'a> {
    storage: &'a Array,
    cursor: Cursor,
}

impl Reader<'_> {
    /// Fills `bits` with the next elements, which must exist.
    pub fn read(&mut self, mut bits: &mut [u64]) {
        with_size!(self.storage.dtype(), SIZE => {
            let source = self.storage.bytes().as_chunks::<SIZE>().0;
            let widen = |element: &[u8; SIZE]| {
                let mut word = [0; 8];
                word[..SIZE].copy_from_slice(element);
                u64::from_le_bytes(word)
            };
            while !bits.is_empty() {
                let run = self.cursor.advance(bits.len());
                let (part, rest) = bits.split_at_mut(run.length);
                match run.step {
                    0 => part.fill(widen(&source[run.start])),
                    1 => for (slot, element) in part.iter_mut().zip(&source[run.start..]) {
                        *slot = widen(element);
                    },
                    _ => for (slot, position) in part.iter_mut().zip(run.positions()) {
                        *slot = widen(&source[position]);
                    },
                }
                bits = rest;
            }
        })
    }
}

/// Collects a new tensor's elements in row-major order.
pub struct Writer {
    dtype: DType,
    shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Writer {
    pub fn new(dtype: DType, shape: &[usize]) -> Fallible<Writer> {
        Ok(Writer {
            dtype,
            shape: shape.to_vec(),
            bytes: allocate(checked_size(shape)? * dtype.size())?,
        })
    }

    /// Appends the low bytes of each word.
    pub fn write(&mut self, bits: &[u64]) {
        with_size!(self.dtype, SIZE => {
            for (slot, word) in self.grow::<SIZE>(bits.len()).iter_mut().zip(bits) {
                *slot = *word.to_le_bytes().first_chunk().expect("a word holds an element");
            }
        })
    }

    /// Appends `count` zeroed elements, for the caller to fill.
    fn grow<const SIZE: usize>(&mut self, count: usize) -> &mut [[u8; SIZE]] {
        let start = self.bytes.len();
        self.bytes.resize(start + count * SIZE, 0);
        self.bytes[start..].as_chunks_mut().0
    }

    /// Fills the whole tensor, of which nothing was written yet, with one element.
    pub fn fill(&mut self, bits: u64) {
        let size = self.shape.iter().product::<usize>() * self.dtype.size();
        self.write(&[bits][..size.min(1)]);
        while self.bytes.len() < size {
            let length = self.bytes.len();
            self.bytes.extend_from_within(..length.min(size - length));
        }
    }

    pub fn append(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    /// Overwrites the elements from `start` on, along `axes`, with those of `source`.
    pub fn overwrite(&mut self, start: isize, axes: &[Axis], source: &Array) {
        let mut cursor = Cursor::new(start, axes);
        with_size!(self.dtype, SIZE => {
            let target = self.bytes.as_chunks_mut::<SIZE>().0;
            let mut source = source.bytes().as_chunks::<SIZE>().0;
            while !source.is_empty() {
                let run = cursor.advance(source.len());
                for (position, element) in run.positions().zip(source) {
                    target[position] = *element;
                }
                source = &source[run.length..];
            }
        })
    }

    fn into_array(self) -> Array {
        Array::from_bytes(self.dtype, &self.shape, self.bytes.into())
            .expect("every element was written")
    }

    pub fn finish(self) -> Tensor {
        self.into_array().into()
    }
}

/// A tensor whose bit patterns are a function of the row-major position.
pub fn generate(dtype: DType, shape: &[usize], element: &dyn Fn(usize) -> u64) -> Fallible<Tensor> {
    let mut writer = Writer::new(dtype, shape)?;
    let size: usize = shape.iter().product();
    for start in (0..size).step_by(BLOCK) {
        writer.write(&Vec::from_iter(
            (start..size.min(start + BLOCK)).map(element),
        ));
    }
    Ok(writer.finish())
}
