//! How far one tensor is from another.

use crate::{Array, DType};

/// The L2 norm of `found - expected` over that of `expected`, or by itself where that is zero.
///
/// Equal infinities, and two NaNs, count as equal. Any other mismatch that involves one is
/// infinitely large. Gives nothing if the types or shapes differ.
pub fn relative_error(found: &Array, expected: &Array) -> Option<f64> {
    if (found.dtype(), found.shape()) != (expected.dtype(), expected.shape()) {
        return None;
    }
    let (found, expected) = (as_real(found), as_real(expected));
    let dtype = found.dtype();
    let (mut distance, mut size) = (Norm::default(), Norm::default());
    for (found, expected) in found.bits().zip(expected.bits()) {
        let (x, y) = (dtype.decode(found), dtype.decode(expected));
        if !dtype.is_float() {
            // Subtracting first keeps apart integers that round to one `f64`.
            distance.add((dtype.decode_integer(found) - dtype.decode_integer(expected)) as f64);
            size.add(y);
        } else if x.is_finite() && y.is_finite() {
            distance.add(x - y);
            size.add(y);
        } else if x != y && !(x.is_nan() && y.is_nan()) {
            return Some(f64::INFINITY);
        }
    }
    Some(distance.over(&size))
}

/// The [`relative_error`] that rounding alone can explain in a whole model's output.
pub fn default_tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::F32 | DType::F64 | DType::C64 => 1e-4,
        DType::F16 => 4e-3,
        DType::BF16 => 3e-2,
        _ => 0.0,
    }
}

fn as_real(array: &Array) -> Array {
    if array.dtype() != DType::C64 {
        return array.clone();
    }
    Array::from_bytes(DType::F32, &[array.size(), 2], array.bytes().clone())
        .expect("a c64 is two f32")
}

/// An L2 norm, kept as `peak * sqrt(sum)` so that squares neither overflow nor vanish.
#[derive(Default)]
struct Norm {
    peak: f64,
    sum: f64,
}

impl Norm {
    fn add(&mut self, value: f64) {
        if value.abs() > self.peak {
            self.sum = 1.0 + self.sum * (self.peak / value).powi(2);
            self.peak = value.abs();
        } else if value != 0.0 {
            self.sum += (value / self.peak).powi(2).min(1.0);
        }
    }

    fn over(&self, other: &Norm) -> f64 {
        if other.peak == 0.0 {
            return self.peak * self.sum.sqrt();
        }
        self.peak / other.peak * (self.sum / other.sum).sqrt()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Element;

    fn error<T: Element>(found: &[T], expected: &[T]) -> Option<f64> {
        let vector = |values: &[T]| Array::new(&[values.len()], values.to_vec()).unwrap();
        relative_error(&vector(found), &vector(expected))
    }

    #[test]
    fn the_error_is_relative_unless_zeros_are_expected() {
        assert_eq!(error(&[3.0, 5.0], &[3.0_f32, 4.0]), Some(0.2));
        assert_eq!(error(&[3.0, 4.0], &[0.0_f32, 0.0]), Some(5.0));
        assert_eq!(error(&[2e300], &[1e300_f64]), Some(1.0));
        assert_eq!(error::<f32>(&[], &[]), Some(0.0));
        assert_eq!(error(&[1.0], &[1.0_f32, 1.0]), None);
    }

    #[test]
    fn special_values_must_match() {
        let (nan, infinity) = (f32::NAN, f32::INFINITY);
        assert_eq!(
            error(&[nan, infinity, 3.0], &[nan, infinity, 2.0]),
            Some(0.5)
        );
        for (found, expected) in [
            (nan, 1.0),
            (1.0, nan),
            (infinity, -infinity),
            (nan, infinity),
        ] {
            assert_eq!(error(&[found], &[expected]), Some(f64::INFINITY));
        }
    }

    #[test]
    fn large_integers_are_told_apart() {
        assert_eq!(
            error(&[(1 << 60) + 1], &[1_i64 << 60]),
            Some(2_f64.powi(-60))
        );
    }
}
