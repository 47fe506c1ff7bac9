//! The two types in which all arithmetic is done: `f64` for floats, `i128` for integers and bools.

use std::cmp::Ordering;

use tensorlift_graph::{DType, Monoid};

/// Holds every element of some types exactly.
pub trait Wide: Copy + Default {
    fn decode(dtype: DType, bits: u64) -> Self;

    /// Floats round and integers wrap.
    fn encode(self, dtype: DType) -> u64;

    fn combine(self, other: Self, monoid: Monoid) -> Self;

    /// The order of `Op::Sort`.
    fn order(self, other: Self) -> Ordering;
}

impl Wide for f64 {
    #[inline]
    fn decode(dtype: DType, bits: u64) -> f64 {
        // The common cases are spelled out so that loops over them vectorise.
        match dtype {
            DType::F32 => f32::from_bits(bits as u32).into(),
            DType::F64 => f64::from_bits(bits),
            _ => dtype.decode(bits),
        }
    }

    #[inline]
    fn encode(self, dtype: DType) -> u64 {
        match dtype {
            DType::F32 => (self as f32).to_bits().into(),
            DType::F64 => self.to_bits(),
            _ => dtype.encode(self),
        }
    }

    #[inline]
    fn combine(self, other: f64, monoid: Monoid) -> f64 {
        match monoid {
            Monoid::Sum => self + other,
            Monoid::Product => self * other,
            Monoid::Min if self < other || self.is_nan() => self,
            Monoid::Max if self > other || self.is_nan() => self,
            Monoid::Min | Monoid::Max => other,
        }
    }

    fn order(self, other: f64) -> Ordering {
        let by_nan = || self.is_nan().cmp(&other.is_nan());
        self.partial_cmp(&other).unwrap_or_else(by_nan)
    }
}

impl Wide for i128 {
    #[inline]
    fn decode(dtype: DType, bits: u64) -> i128 {
        dtype.decode_integer(bits)
    }

    #[inline]
    fn encode(self, dtype: DType) -> u64 {
        dtype.wrap(self as u64)
    }

    #[inline]
    fn combine(self, other: i128, monoid: Monoid) -> i128 {
        match monoid {
            Monoid::Sum => self.wrapping_add(other),
            Monoid::Product => self.wrapping_mul(other),
            Monoid::Min => self.min(other),
            Monoid::Max => self.max(other),
        }
    }

    fn order(self, other: i128) -> Ordering {
        self.cmp(&other)
    }
}

/// Calls a function that is generic over [`Wide`] with the type that suits `$dtype`.
macro_rules! widely {
    ($dtype:expr, $function:ident($($argument:expr),*)) => {
        if $dtype.is_float() {
            $function::<f64>($($argument),*)
        } else {
            $function::<i128>($($argument),*)
        }
    };
}

pub(crate) use widely;
