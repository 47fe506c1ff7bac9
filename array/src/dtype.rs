//! Element types.

use std::fmt;

use half::{bf16, f16};
use num_complex::Complex32;

/// A Rust type that arrays can hold.
pub trait Element:
    bytemuck::NoUninit + bytemuck::CheckedBitPattern + PartialEq + fmt::Debug + Send + Sync
{
    /// The tag of this type.
    const DTYPE: DType;
}

macro_rules! dtypes {
    ($($variant:ident = $code:literal, $name:literal, $rust:ty;)*) => {
        /// The type of a tensor's elements. The discriminants are part of the C ABI, and equal ONNX's.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[repr(u32)]
        pub enum DType {
            $(#[doc = concat!("`", $name, "`")] $variant = $code,)*
        }

        impl DType {
            /// Every element type.
            pub const ALL: &[DType] = &[$(DType::$variant),*];

            /// The spelling in messages and in the text form.
            pub fn name(self) -> &'static str {
                match self { $(DType::$variant => $name,)* }
            }

            /// Bytes per element.
            #[inline]
            pub fn size(self) -> usize {
                match self { $(DType::$variant => size_of::<$rust>(),)* }
            }
        }

        $(impl Element for $rust { const DTYPE: DType = DType::$variant; })*
    };
}

dtypes! {
    F32 = 1, "f32", f32;
    U8 = 2, "u8", u8;
    I8 = 3, "i8", i8;
    U16 = 4, "u16", u16;
    I16 = 5, "i16", i16;
    I32 = 6, "i32", i32;
    I64 = 7, "i64", i64;
    Bool = 9, "bool", bool;
    F16 = 10, "f16", f16;
    F64 = 11, "f64", f64;
    U32 = 12, "u32", u32;
    U64 = 13, "u64", u64;
    C64 = 14, "c64", Complex32;
    BF16 = 16, "bf16", bf16;
}

impl DType {
    /// Whether this is `f16`, `bf16`, `f32` or `f64`.
    #[inline]
    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    /// Whether this is a signed integer type.
    #[inline]
    pub fn is_signed(self) -> bool {
        matches!(self, Self::I8 | Self::I16 | Self::I32 | Self::I64)
    }

    /// Whether this is an unsigned integer type.
    #[inline]
    pub fn is_unsigned(self) -> bool {
        matches!(self, Self::U8 | Self::U16 | Self::U32 | Self::U64)
    }

    /// Whether this is a signed or unsigned integer type.
    #[inline]
    pub fn is_integer(self) -> bool {
        self.is_signed() || self.is_unsigned()
    }

    /// The smallest and largest value of an integer type or `bool`.
    #[inline]
    pub fn integer_range(self) -> Option<(i128, i128)> {
        let bits = 8 * self.size();
        match self {
            Self::Bool => Some((0, 1)),
            _ if self.is_signed() => Some((-(1 << (bits - 1)), (1 << (bits - 1)) - 1)),
            _ if self.is_unsigned() => Some((0, (1 << bits) - 1)),
            _ => None,
        }
    }

    /// The bit pattern of the element nearest to `value`. Integers saturate.
    #[inline]
    pub fn encode(self, value: f64) -> u64 {
        match self {
            Self::F16 => f16::from_f32(round_to_odd(value)).to_bits().into(),
            Self::BF16 => bf16::from_f32(round_to_odd(value)).to_bits().into(),
            Self::F32 | Self::C64 => (value as f32).to_bits().into(),
            Self::F64 => value.to_bits(),
            Self::Bool => (value != 0.0).into(),
            _ => {
                let (min, max) = self.integer_range().expect("the rest are integers");
                self.wrap((value as i128).clamp(min, max) as u64)
            }
        }
    }

    /// The number that a bit pattern stands for, rounded to `f64`. Of a `c64`, the real part.
    #[inline]
    pub fn decode(self, bits: u64) -> f64 {
        match self {
            Self::F16 => f16::from_bits(bits as u16).into(),
            Self::BF16 => bf16::from_bits(bits as u16).into(),
            Self::F32 | Self::C64 => f32::from_bits(bits as u32).into(),
            Self::F64 => f64::from_bits(bits),
            _ => self.decode_integer(bits) as f64,
        }
    }

    /// The number that the bit pattern of an integer or `bool` stands for.
    #[inline]
    pub fn decode_integer(self, bits: u64) -> i128 {
        let spare = 64 - 8 * self.size();
        if self.is_signed() {
            ((bits << spare) as i64 >> spare).into()
        } else {
            bits.into()
        }
    }

    /// Keeps as many low bits as an element has.
    #[inline]
    pub fn wrap(self, bits: u64) -> u64 {
        bits & (u64::MAX >> (64 - 8 * self.size()))
    }
}

/// Narrows so that a second rounding, to a shorter type, gives what a single one would.
fn round_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    if value.is_nan() || f64::from(nearest) == value {
        return nearest;
    }
    let overshot = f64::from(nearest).abs() > value.abs();
    f32::from_bits((nearest.to_bits() - u32::from(overshot)) | 1)
}

impl fmt::Display for DType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}
