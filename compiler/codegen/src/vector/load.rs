//! Loads.

use cranelift_codegen::ir::{InstBuilder, Value, types};
use smallvec::smallvec;
use tensorlift_graph::DType;
use tensorlift_wide::Intrinsic;

use super::mask::Cover;
use super::memory::{FLAGS, SHORT_STRIDE, stored_dtype};
use super::{Emitter, Layout, Mask, Parts, Pointer, Span, Vector, Word, lane_type};

impl<'e> Emitter<'e> {
    /// One element, in every lane.
    pub fn load_uniform(&'e self, dtype: DType, pointer: Pointer) -> Vector<'e> {
        let scalar = self.load_scalar(dtype, pointer);
        self.splat_scalar(stored_dtype(dtype), scalar).decode(dtype)
    }

    /// Reads the lanes that `mask` chooses. The others are zero.
    pub fn load(&'e self, span: Span<'e>, lanes: usize, mask: Option<&Mask>) -> Vector<'e> {
        let dtype = span.dtype;
        if span.step() == Some(0) && mask.is_none() {
            return self.load_uniform(dtype, span.pointer);
        }
        let parts = self.split(span, lanes, mask);
        let converts = dtype == DType::F16 && span.step() == Some(1) && self.is_wide();
        if converts && (mask.is_none() || self.can_mask(dtype)) {
            let load = |(span, cover): (Span<'_>, _)| {
                let address = self.address(span.pointer);
                self.masked_read(Intrinsic::LoadHalf, &[address], DType::F32, cover)
            };
            return self.vector(dtype, parts.into_iter().map(load));
        }
        let load = |(span, cover)| self.load_part(span, cover);
        let stored = self.vector(stored_dtype(dtype), parts.into_iter().map(load));
        stored.decode(dtype)
    }

    fn load_part(&'e self, span: Span<'e>, cover: Cover) -> Value {
        let dtype = span.dtype;
        match (span.step(), cover) {
            (_, Cover::Nothing) => self.splat_literal(stored_dtype(dtype), 0),
            (Some(1), _) => self.load_run(dtype, span.pointer, cover),
            (Some(step), Cover::Everything)
                if (1..=SHORT_STRIDE).contains(&step.saturating_abs()) =>
            {
                self.load_every(span, step)
            }
            (Some(step @ 2..=SHORT_STRIDE), Cover::First { count, .. }) if self.can_mask(dtype) => {
                self.load_some(span, step, count)
            }
            (
                Some(-1),
                Cover::First {
                    count: Word::Known(count),
                    ..
                },
            ) => {
                let run = self.load_run(dtype, span.run(1 - count), cover);
                self.reverse_first(dtype, run, count as usize)
            }
            _ => self
                .gather(span, cover)
                .unwrap_or_else(|| self.load_lanes(span, cover)),
        }
    }

    /// Calls an intrinsic whose last argument is an optional mask.
    fn masked_read(&self, read: Intrinsic, operands: &[Value], lane: DType, cover: Cover) -> Value {
        let mut operands = Parts::from_slice(operands);
        match cover {
            Cover::Nothing => return self.splat_literal(lane, 0),
            Cover::Everything => {}
            Cover::First { condition, .. } => operands.push(condition),
        }
        self.intrinsic(read, &operands, self.part_type(lane))
    }

    /// One register of adjacent elements.
    fn load_run(&'e self, dtype: DType, pointer: Pointer, cover: Cover) -> Value {
        match cover {
            Cover::Everything if dtype.size() >= 4 => {
                let (base, offset) = self.operands(pointer);
                let ty = self.part_type(dtype);
                self.builder().ins().load(ty, FLAGS, base, offset)
            }
            Cover::Everything if !self.is_wide() => self.load_extending(dtype, pointer),
            Cover::First { count, .. } if !self.can_mask(dtype) => {
                let last = Word::Known(self.part_lanes(dtype) as i64 - 1);
                self.if_else(self.less(last, count), |whole| {
                    smallvec![if whole {
                        self.load_run(dtype, pointer, Cover::Everything)
                    } else {
                        self.load_lanes(Span::contiguous(dtype, pointer), cover)
                    }]
                })[0]
            }
            _ => {
                let intrinsic = match (dtype.size(), dtype.is_signed()) {
                    (1, true) => Intrinsic::LoadI8,
                    (1, false) => Intrinsic::LoadU8,
                    (2, true) => Intrinsic::LoadI16,
                    (2, false) => Intrinsic::LoadU16,
                    _ => Intrinsic::Load,
                };
                let address = self.address(pointer);
                self.masked_read(intrinsic, &[address], stored_dtype(dtype), cover)
            }
        }
    }

    /// Four elements of 8 or 16 bits, in a register of 128.
    fn load_extending(&self, dtype: DType, pointer: Pointer) -> Value {
        let (carrier, packed) = match dtype.size() {
            1 => (DType::F32, types::I8X16),
            _ => (DType::F64, types::I16X8),
        };
        let (scalar, ty) = (self.load_scalar(carrier, pointer), self.part_type(carrier));
        let low = self.builder().ins().scalar_to_vector(ty, scalar);
        let mut value = self.bitcast(packed, low);
        while self.type_of(value) != types::I32X4 {
            value = if dtype.is_signed() {
                self.builder().ins().swiden_low(value)
            } else {
                self.builder().ins().uwiden_low(value)
            };
        }
        value
    }

    /// A whole register at a short stride. It reads nothing below or above its outermost lanes.
    fn load_every(&'e self, span: Span<'e>, step: i64) -> Value {
        let width = self.part_lanes(span.dtype) as i64;
        let lowest = (step * (width - 1)).min(0);
        let length = step.abs() * (width - 1) + 1;
        // The last register overlaps the one before it, so as to end with the last lane.
        let start = |register: i64| (register * width).min(length - width);
        let load = |register| {
            let pointer = span.run(lowest + start(register));
            self.load_run(span.dtype, pointer, Cover::Everything)
        };
        let sources: Parts = (0..=(length - 1) / width).map(load).collect();
        let place = |lane: i64| {
            let position = lane * step - lowest;
            let register = position / width;
            (register * width + position - start(register)) as usize
        };
        let pattern: Vec<usize> = (0..width).map(place).collect();
        self.shuffle_part(stored_dtype(span.dtype), &sources, &pattern)
    }

    /// The first `count` lanes at a short positive stride. It reads nothing above the last of them.
    fn load_some(&'e self, span: Span<'e>, step: i64, count: Word) -> Value {
        let width = self.part_lanes(span.dtype) as i64;
        let end = self.multiply(self.clamp(count, 0, width), Word::Known(step));
        let load = |register: i64| {
            let count = self.add(end, Word::Known(1 - step - register * width));
            let cover = self.cover(span.dtype, count);
            self.load_run(span.dtype, span.run(register * width), cover)
        };
        let sources: Parts = (0..step).map(load).collect();
        let pattern: Vec<usize> = (0..width).map(|lane| (lane * step) as usize).collect();
        self.shuffle_part(stored_dtype(span.dtype), &sources, &pattern)
    }

    /// The hardware's gather, where there is one and the offsets are known to fit its 32 bits.
    fn gather(&'e self, span: Span<'e>, cover: Cover) -> Option<Value> {
        let dtype = span.dtype;
        if !self.is_wide() || dtype.size() < 4 {
            return None;
        }
        let width = self.part_lanes(dtype) as i64;
        let (intrinsic, mut offsets) = match (span.layout, cover) {
            (Layout::Indexed(indices), _) if indices.dtype == DType::I32 => {
                (Intrinsic::Gather, indices.parts(1)[0])
            }
            // Without a mask, loads at fixed displacements are quicker than a gather.
            (Layout::Strided(Word::Known(stride)), Cover::First { .. }) => {
                i32::try_from(stride.checked_mul(width)?).ok()?;
                let lanes = 0..self.part_lanes(DType::I32) as i64;
                let offsets = self.literal(DType::I32, lanes.map(|lane| (lane * stride) as u64));
                (Intrinsic::GatherBytes, offsets)
            }
            _ => return None,
        };
        if dtype.size() == 8 {
            offsets = self.half_of(Intrinsic::LowHalf, offsets);
        }
        let address = self.address(span.pointer);
        Some(self.masked_read(intrinsic, &[address, offsets], dtype, cover))
    }

    /// One lane at a time, into pieces of 128 bits that are then joined.
    fn load_lanes(&'e self, span: Span<'e>, cover: Cover) -> Value {
        let stored = stored_dtype(span.dtype);
        let piece_lanes = 16 / stored.size();
        let ty = lane_type(stored).by(piece_lanes as u32).expect("128 bits");
        let mut pieces = Parts::new();
        self.each_lane(span, cover, |lane, pointer| {
            let scalar = self.load_scalar(span.dtype, pointer);
            let mut builder = self.builder();
            match (lane % piece_lanes, pieces.last_mut()) {
                (place @ 1.., Some(piece)) => {
                    *piece = builder.ins().insertlane(*piece, scalar, place as u8);
                }
                _ => pieces.push(builder.ins().scalar_to_vector(ty, scalar)),
            }
        });
        pieces.resize(self.part_lanes(stored) / piece_lanes, pieces[0]);
        while pieces.len() > 1 {
            let pairs = pieces.chunks(2);
            pieces = pairs.map(|pair| self.join(pair[0], pair[1])).collect();
        }
        let loaded = self.vector(stored, pieces);
        match cover {
            Cover::Nothing | Cover::Everything => loaded,
            Cover::First { condition, .. } => {
                let integer = loaded.by_width(DType::I32, DType::I64);
                self.vector(integer, [condition]).select(loaded, 0)
            }
        }
        .parts(1)[0]
    }
}
