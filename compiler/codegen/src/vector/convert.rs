//! Conversions between element types.

use cranelift_codegen::ir::{InstBuilder, Value, types};
use tensorlift_graph::DType;
use tensorlift_wide::Intrinsic;

use super::{Emitter, Vector, lane_dtype};

const TWO_TO_31: f64 = (1_u64 << 31) as f64;
const TWO_TO_32: f64 = (1_u64 << 32) as f64;
const TWO_TO_52: f64 = (1_u64 << 52) as f64;

impl Emitter<'_> {
    /// The half of a wide register that `half` names.
    pub(super) fn half_of(&self, half: Intrinsic, value: Value) -> Value {
        let ty = self.type_of(value);
        let ty = ty.lane_type().by(ty.lane_count() / 2).expect("it is wide");
        self.intrinsic(half, &[value], ty)
    }

    /// A register twice as wide.
    pub(super) fn join(&self, low: Value, high: Value) -> Value {
        let ty = self.type_of(low).by(2).expect("at most 512 bits");
        self.intrinsic(Intrinsic::Concatenate, &[low, high], ty)
    }

    /// One half of a register of 32-bit lanes, as 64-bit lanes of the same kind.
    fn widen_part(&self, from: DType, to: DType, part: Value, high: bool) -> Value {
        if self.is_wide() {
            let half = if high {
                Intrinsic::HighHalf
            } else {
                Intrinsic::LowHalf
            };
            let intrinsic = match from {
                DType::F32 => Intrinsic::ConvertFloat,
                DType::I32 => Intrinsic::SignExtend,
                _ => Intrinsic::ZeroExtend,
            };
            return self.intrinsic(intrinsic, &[self.half_of(half, part)], self.part_type(to));
        }
        let part = match from {
            DType::F32 if high => self.shuffle_part(from, &[part], &[2, 3, 2, 3]),
            _ => part,
        };
        let mut builder = self.builder();
        match (from, high) {
            (DType::F32, _) => builder.ins().fvpromote_low(part),
            (DType::I32, false) => builder.ins().swiden_low(part),
            (DType::I32, true) => builder.ins().swiden_high(part),
            (_, false) => builder.ins().uwiden_low(part),
            (_, true) => builder.ins().uwiden_high(part),
        }
    }

    /// Two registers of 64-bit lanes, as one of 32-bit lanes of the same kind.
    fn narrow_parts(&self, to: DType, pair: [Value; 2]) -> Value {
        let ty = self.part_type(to);
        if self.is_wide() {
            let intrinsic = match to {
                DType::F32 => Intrinsic::ConvertFloat,
                _ => Intrinsic::Narrow,
            };
            let half = ty.lane_type().by(ty.lane_count() / 2).expect("it is wide");
            let [low, high] = pair.map(|part| self.intrinsic(intrinsic, &[part], half));
            self.join(low, high)
        } else if to == DType::F32 {
            let pair = pair.map(|part| self.builder().ins().fvdemote(part));
            self.shuffle_part(to, &pair, &[0, 1, 4, 5])
        } else {
            let pair = pair.map(|part| self.bitcast(ty, part));
            self.shuffle_part(to, &pair, &[0, 2, 4, 6])
        }
    }
}

impl Vector<'_> {
    /// Elements of `dtype`, from lanes that hold their bits, extended as for an integer.
    pub(super) fn decode(self, dtype: DType) -> Self {
        match dtype {
            DType::Bool => self.greater(0),
            DType::F16 => self.decode_half(),
            DType::BF16 => (self << 16).reinterpret(DType::F32),
            _ => self.reinterpret(lane_dtype(dtype)),
        }
    }

    /// Lanes whose low bits are those of these elements of `dtype` in memory.
    pub(super) fn encode(self, dtype: DType) -> Self {
        match dtype {
            DType::Bool => self.truth_value(),
            DType::F16 => self.encode_half(),
            DType::BF16 => self.signed() >> 16,
            _ => self,
        }
    }

    /// This condition, as the `i32` 1 or 0.
    pub fn truth_value(self) -> Self {
        let one = self.emitter.constant(DType::I32, 1);
        self.select(one, 0)
    }

    /// These elements of `from`, with their bits read as elements of `to`.
    pub fn bitcast(self, from: DType, to: DType) -> Self {
        match to {
            _ if from == to => self,
            DType::F16 => (self.encode(from) & 0xffff).decode(to),
            DType::BF16 => self.encode(from).decode(to),
            _ => self.encode(from).decode(to).fit(to),
        }
    }

    /// Wraps or rounds the lanes to values that `dtype` has.
    pub fn fit(self, dtype: DType) -> Self {
        match dtype {
            DType::U8 => self & 0xff,
            DType::U16 => self & 0xffff,
            DType::I8 => (self << 24) >> 24,
            DType::I16 => (self << 16) >> 16,
            DType::F16 => self.round_to_half(),
            DType::BF16 => self.round_to_bfloat(),
            _ => self,
        }
    }

    /// This condition, in lanes as wide as those of `dtype`.
    pub fn resize_condition(self, dtype: DType) -> Self {
        self.resize(match lane_dtype(dtype).size() {
            4 => DType::I32,
            _ => DType::I64,
        })
    }

    /// Converts floats to floats, or integers to integers.
    fn resize(self, to: DType) -> Self {
        let Vector { emitter, dtype, .. } = self;
        if to.size() == dtype.size() {
            self.reinterpret(to)
        } else if let Some(bits) = self.known_bits() {
            let bits = if to.is_float() {
                to.encode(dtype.decode(bits))
            } else {
                dtype.decode_integer(bits) as u64
            };
            emitter.constant(to, bits)
        } else if to.size() == 8 {
            let halves = |part| [false, true].map(|high| emitter.widen_part(dtype, to, part, high));
            emitter.vector(to, self.parts(self.period()).into_iter().flat_map(halves))
        } else {
            let period = self.period();
            let parts = self.parts(period << (period % 2));
            let narrow = |pair: &[Value]| emitter.narrow_parts(to, [pair[0], pair[1]]);
            emitter.vector(to, parts.chunks(2).map(narrow))
        }
    }

    /// These elements of `from`, as [`tensorlift_graph::Scalar::Cast`] converts them.
    pub fn cast(self, from: DType, to: DType) -> Self {
        let holds_all = |(min, max): (i128, i128)| {
            let range = from.integer_range();
            range.is_some_and(|(low, high)| min <= low && high <= max)
        };
        match to {
            _ if from == to => self,
            _ if from == DType::Bool => self.select(self.emitter.constant(to, to.encode(1.0)), 0),
            DType::Bool => self.not_equal(0),
            DType::F16 | DType::BF16 if from.size() <= 2 || from == DType::F32 => {
                self.convert(DType::F32).fit(to)
            }
            DType::F16 | DType::BF16 => self.to_double_odd().to_single_odd().fit(to),
            _ if from.is_float() && to.size() < 4 => self.saturate(to),
            _ if to.integer_range().is_some_and(holds_all) => self.convert(lane_dtype(to)),
            _ => self.convert(lane_dtype(to)).fit(to),
        }
    }

    /// As [`Self::cast`], between the types that lanes have.
    pub fn convert(self, to: DType) -> Self {
        match (self.dtype.is_float(), to.is_float()) {
            (true, true) | (false, false) => self.resize(to),
            (true, false) => self.saturate(to),
            (false, true) => self.integer_to_float(to),
        }
    }

    fn integer_to_float(self, to: DType) -> Self {
        let emitter = self.emitter;
        let signed = self.dtype.is_signed();
        let native = emitter.has_avx512() || emitter.is_arm() || self.dtype == DType::I32;
        match (self.bits(), to) {
            (64, DType::F32) => self.to_double_odd().resize(to),
            (32, DType::F64) => self.resize(DType::I64).integer_to_float(to),
            _ if native => Self::zip([self], to, |[part]| {
                let (ty, mut builder) = (emitter.part_type(to), emitter.builder());
                if signed {
                    builder.ins().fcvt_from_sint(ty, part)
                } else {
                    builder.ins().fcvt_from_uint(ty, part)
                }
            }),
            (32, _) => {
                let high = (self >> 16).signed().integer_to_float(to);
                high.mul_add(65_536.0, (self & 0xffff).signed().integer_to_float(to))
            }
            _ => {
                // Each half becomes the mantissa of a float; only the last sum rounds.
                let bias = if signed { TWO_TO_31 } else { 0.0 };
                let high_base = (TWO_TO_52 + bias) * TWO_TO_32;
                let low = (self & 0xffff_ffff).reinterpret(to) | TWO_TO_52;
                let high = (self.unsigned() >> 32).reinterpret(to) ^ high_base;
                high - (high_base + TWO_TO_52) + low
            }
        }
    }

    /// As `f64`, such that a second rounding, to a shorter type, gives what a single one would.
    fn to_double_odd(self) -> Self {
        if self.dtype.is_float() || self.bits() == 32 {
            return self.convert(DType::F64);
        }
        let sticky = (self | ((self & 0x7ff) + 0x7ff)) & !0x7ff;
        let inexact = (self.abs().unsigned() >> 53).signed().greater(0);
        inexact.select(sticky, self).integer_to_float(DType::F64)
    }

    /// These `f64` as `f32`, such that a second rounding gives what a single one would.
    fn to_single_odd(self) -> Self {
        let nearest = self.resize(DType::F32);
        let (exact, rounded) = (self.abs(), nearest.resize(DType::F64).abs());
        let overshot = exact.less(rounded).resize_condition(DType::F32);
        let inexact = exact.not_equal(rounded).truth_value();
        ((nearest.signed() + overshot) | inexact).reinterpret(DType::F32)
    }

    /// These `f32` as `i32`, toward zero. A lane that is out of range gives the least `i32` on x86-64.
    pub(super) fn truncate_in_range(self) -> Self {
        let emitter = self.emitter;
        if emitter.is_wide() {
            return Self::intrinsic(Intrinsic::TruncateToSigned, [self], DType::I32);
        }
        Self::zip([self], DType::I32, |[part]| {
            if emitter.is_arm() {
                emitter.builder().ins().fcvt_to_sint_sat(types::I32X4, part)
            } else {
                emitter.builder().ins().x86_cvtt2dq(types::I32X4, part)
            }
        })
    }

    /// The low 32 bits of these whole `f64`, which are below 2^51 in magnitude, in 64-bit lanes.
    fn low_bits(self) -> Self {
        (self + 1.5 * TWO_TO_52).signed()
    }

    /// These floats as integers of `to`: toward zero, saturating, and NaN to zero.
    fn saturate(self, to: DType) -> Self {
        let lane = lane_dtype(to);
        let (min, max) = to.integer_range().expect("an integer type");
        let (min, max) = (min as f64, max as f64);
        if self.bits() == 32 && to.size() == 8 {
            return self.resize(DType::F64).saturate(to);
        }
        let number = self.equal(self).select(self, 0.0).within(self.interval);
        // Where the largest integer is no float, `max` rounds up to the first that is too large.
        let overflows = || self.greater_equal(max);
        match (self.dtype, to) {
            (DType::F32, DType::I32) if self.emitter.is_arm() => self.truncate_in_range(),
            (DType::F32, DType::I32) => number.truncate_in_range() ^ overflows(),
            (DType::F32, DType::U32) => {
                let high = self.greater_equal(TWO_TO_31);
                let rest = number.max(0.0) - high.select(self.like(TWO_TO_31), 0.0);
                (rest.truncate_in_range() | (high << 31) | overflows()).unsigned()
            }
            (DType::F32, _) => number.max(min).min(max).truncate_in_range(),
            (_, DType::I64) if self.emitter.has_avx512() => {
                Self::intrinsic(Intrinsic::TruncateToSigned, [number], to) ^ overflows()
            }
            (_, DType::I64 | DType::U64) => {
                let whole = number.max(min).trunc();
                let high = (whole * (1.0 / TWO_TO_32)).floor();
                let low = high.mul_add(-TWO_TO_32, whole);
                let joined = (high.low_bits() << 32) | (low.low_bits() & 0xffff_ffff);
                joined.reinterpret(to).replace(overflows(), f64::INFINITY)
            }
            _ => number.max(min).min(max).trunc().low_bits().resize(lane),
        }
    }
}
