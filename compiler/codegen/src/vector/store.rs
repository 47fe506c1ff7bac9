//! Stores.

use cranelift_codegen::ir::{InstBuilder, Value};
use smallvec::smallvec;
use tensorlift_graph::DType;
use tensorlift_wide::Intrinsic;

use super::mask::Cover;
use super::memory::{Area, SHORT_STRIDE, stored_dtype};
use super::{Emitter, Mask, Parts, Pointer, Span, Vector, Word};

impl<'e> Emitter<'e> {
    /// Writes lane 0, if `mask` chooses it.
    pub fn store_first(
        &'e self,
        value: Vector<'e>,
        dtype: DType,
        pointer: Pointer,
        mask: Option<&Mask>,
    ) {
        let chosen = match Mask::cover(mask, dtype, 0) {
            Cover::Nothing => return,
            Cover::Everything => Word::Known(1),
            Cover::First { count, .. } => self.less(Word::Known(0), count),
        };
        let part = value.encode(dtype).parts(1)[0];
        self.if_else(chosen, |chosen| {
            if chosen {
                self.store_value(dtype, pointer, self.lane_of(part, 0));
            }
            Parts::new()
        });
    }

    /// Writes the lanes that `mask` chooses, in order.
    pub fn store(&'e self, value: Vector<'e>, span: Span<'e>, lanes: usize, mask: Option<&Mask>) {
        let dtype = span.dtype;
        let converts = dtype == DType::F16
            && span.step() == Some(1)
            && self.is_wide()
            && (mask.is_none() || self.can_mask(dtype));
        let stored = if converts { value } else { value.encode(dtype) };
        let parts = stored.registers(lanes).into_iter();
        for (part, (span, cover)) in parts.zip(self.split(span, lanes, mask)) {
            if converts {
                self.masked_write(Intrinsic::StoreHalf, span.pointer, part, cover);
            } else {
                self.store_part(part, span, cover);
            }
        }
    }

    fn store_part(&'e self, part: Value, span: Span<'e>, cover: Cover) {
        let dtype = span.dtype;
        let width = self.part_lanes(dtype);
        let known_count = match cover {
            Cover::Nothing => return,
            Cover::Everything => Some(width as i64),
            Cover::First { count, .. } => match count {
                Word::Known(count) => Some(count),
                Word::Register(_) | Word::Flag(_) => None,
            },
        };
        match (span.step(), cover, known_count) {
            (Some(1), ..) => self.store_run(part, dtype, span.pointer, cover),
            (Some(-1), _, Some(count)) => {
                let reversed = self.reverse_first(dtype, part, count as usize);
                self.store_run(reversed, dtype, span.run(1 - count), cover);
            }
            (Some(step @ 2..=SHORT_STRIDE), _, Some(count)) if self.has_avx512() => {
                self.store_spread(part, span, step as usize, count as usize);
            }
            _ => self.store_lanes(part, span, cover),
        }
    }

    /// Calls an intrinsic whose last argument is an optional mask.
    fn masked_write(&self, write: Intrinsic, pointer: Pointer, part: Value, cover: Cover) {
        let mut operands: Parts = smallvec![self.address(pointer), part];
        match cover {
            Cover::Nothing => return,
            Cover::Everything => {}
            Cover::First { condition, .. } => operands.push(condition),
        }
        self.call(write, &operands, None);
    }

    /// One register of adjacent elements.
    fn store_run(&'e self, part: Value, dtype: DType, pointer: Pointer, cover: Cover) {
        match cover {
            Cover::Everything if dtype.size() >= 4 => self.store_value(dtype, pointer, part),
            Cover::Everything if !self.is_wide() => self.store_narrowing(part, dtype, pointer),
            Cover::First { count, .. } if !self.can_mask(dtype) => {
                let last = Word::Known(self.part_lanes(dtype) as i64 - 1);
                self.if_else(self.less(last, count), |whole| {
                    if whole {
                        self.store_run(part, dtype, pointer, Cover::Everything);
                    } else {
                        self.store_lanes(part, Span::contiguous(dtype, pointer), cover);
                    }
                    Parts::new()
                });
            }
            _ => {
                let intrinsic = match dtype.size() {
                    1 => Intrinsic::Store8,
                    2 => Intrinsic::Store16,
                    _ => Intrinsic::Store,
                };
                self.masked_write(intrinsic, pointer, part, cover);
            }
        }
    }

    /// The low 8 or 16 bits of each lane of a register of 128.
    fn store_narrowing(&self, part: Value, dtype: DType, pointer: Pointer) {
        let size = dtype.size() as u8;
        let carrier = if size == 1 { DType::F32 } else { DType::F64 };
        let bytes = (0..16).map(|byte| (byte / size * 4 + byte % size) % 16);
        let packed = self.shuffle_bytes(part, part, bytes);
        let packed = self.bitcast(self.part_type(carrier), packed);
        let scalar = self.builder().ins().extractlane(packed, 0);
        self.store_value(carrier, pointer, scalar);
    }

    /// The first `count` lanes at a short positive stride, by stores whose masks skip the gaps.
    fn store_spread(&'e self, part: Value, span: Span<'e>, step: usize, count: usize) {
        let (width, stored) = (self.part_lanes(span.dtype), stored_dtype(span.dtype));
        let integer = if stored.size() == 4 {
            DType::I32
        } else {
            DType::I64
        };
        let length = (count - 1) * step + 1;
        for first in (0..length).step_by(width) {
            let positions = first..first + width;
            let pattern: Vec<usize> = positions.clone().map(|position| position / step).collect();
            let chosen = |position: usize| position.is_multiple_of(step) && position < length;
            let bits = positions.map(|position| u64::from(chosen(position)).wrapping_neg());
            let cover = Cover::First {
                count: Word::Known(width as i64),
                condition: self.literal(integer, bits),
            };
            let spread = self.shuffle_part(stored, &[part], &pattern);
            self.store_run(spread, span.dtype, span.run(first as i64), cover);
        }
    }

    fn store_lanes(&'e self, part: Value, span: Span<'e>, cover: Cover) {
        let bits = self.vector(stored_dtype(span.dtype), [part]).signed();
        let part = bits.parts(1)[0];
        let staged = self.is_wide().then(|| bits.stage(Area::Values));
        self.each_lane(span, cover, |lane, pointer| {
            let offset = (lane * bits.dtype.size()) as i64;
            let scalar = match staged {
                Some(staged) => self.load_scalar(bits.dtype, staged.offset(offset)),
                None => self.builder().ins().extractlane(part, lane as u8),
            };
            self.store_value(span.dtype, pointer, scalar);
        });
    }
}
