//! `f16` and `bf16`, which sit in `f32` lanes.

use tensorlift_graph::DType;
use tensorlift_wide::Intrinsic;

use super::Vector;

/// How many more mantissa bits `f32` has than `f16`.
const EXTRA_BITS: u32 = 13;
/// How much larger the exponent bias of `f32` is.
const EXTRA_BIAS: i64 = 127 - 15;
const SMALLEST_NORMAL: f64 = 1.0 / 16_384.0;
const SMALLEST_SUBNORMAL: f64 = SMALLEST_NORMAL / 1024.0;
/// The first power of two that is too large.
const OVERFLOW: f64 = 65_536.0;

impl Vector<'_> {
    /// The `f16` whose bits these integers hold.
    pub(super) fn decode_half(self) -> Self {
        if self.emitter.is_wide() {
            return Self::intrinsic(Intrinsic::FromHalf, [self], DType::F32);
        }
        let magnitude = self & 0x7fff;
        let normal = (magnitude << EXTRA_BITS) + (EXTRA_BIAS << 23);
        let normal = normal.reinterpret(DType::F32);
        let subnormal = magnitude.convert(DType::F32) * SMALLEST_SUBNORMAL;
        let not_finite = magnitude.greater(0x7bff) & 0x7f80_0000;
        let value = magnitude.less(0x400).select(subnormal, normal) | not_finite;
        value | ((self ^ magnitude) << 16)
    }

    /// The bits of these floats, which `f16` holds exactly.
    pub(super) fn encode_half(self) -> Self {
        if self.emitter.is_wide() {
            return Self::intrinsic(Intrinsic::ToHalf, [self], DType::I32);
        }
        let magnitude = self.abs();
        let top = magnitude.signed() >> EXTRA_BITS;
        let subnormal = (magnitude * (1.0 / SMALLEST_SUBNORMAL)).truncate_in_range();
        let finite = (top - (EXTRA_BIAS << 10)).replace(magnitude.less(SMALLEST_NORMAL), subnormal);
        let bits = magnitude.less(OVERFLOW).select(finite, top & 0x7fff);
        bits | ((self.signed() >> 16) & 0x8000)
    }

    pub(super) fn round_to_half(self) -> Self {
        if self.emitter.is_wide() {
            return Self::intrinsic(Intrinsic::RoundToHalf, [self], DType::F32);
        }
        let magnitude = self.abs().min(OVERFLOW);
        // A sum with this power of two has no room for the bits that `f16` lacks.
        let shifter = (magnitude & f64::INFINITY).max(SMALLEST_NORMAL) * f64::from(1 << EXTRA_BITS);
        let rounded = magnitude + shifter - shifter;
        let rounded = rounded.replace(rounded.equal(OVERFLOW), f64::INFINITY);
        rounded.with_sign_of(self)
    }

    pub(super) fn round_to_bfloat(self) -> Self {
        let bits = self.signed();
        let rounded = bits + ((bits >> 16) & 1) + 0x7fff;
        let rounded = rounded.replace(self.is_nan(), 0x7fc0_0000);
        (rounded & !0xffff).reinterpret(DType::F32)
    }
}
