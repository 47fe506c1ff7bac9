//! Operands: awkward ones, and random ones.

use tensorlift_graph::DType;

/// Every element type that a kernel computes on.
pub fn dtypes() -> impl Iterator<Item = DType> {
    DType::ALL
        .iter()
        .copied()
        .filter(|&dtype| dtype != DType::C64)
}

/// A linear congruential generator.
pub struct Random(pub u64);

impl Random {
    pub fn bits(&mut self) -> u64 {
        let mut half = || {
            self.0 = self
                .0
                .wrapping_mul(6_364_136_223_846_793_005)
                .wrapping_add(1);
            self.0 >> 32
        };
        half() << 32 | half()
    }

    pub fn below(&mut self, limit: usize) -> usize {
        (self.bits() % limit as u64) as usize
    }

    pub fn between(&mut self, low: f64, high: f64) -> f64 {
        low + (high - low) * (self.bits() as f64 / u64::MAX as f64)
    }

    /// Any bit pattern, or a number of a moderate size.
    pub fn element(&mut self, dtype: DType) -> u64 {
        match self.below(4) {
            _ if dtype == DType::Bool => self.bits() & 1,
            0 => dtype.wrap(self.bits()),
            _ if !dtype.is_float() => dtype.wrap((self.bits() as i64 >> self.below(64)) as u64),
            1 => dtype.encode(self.between(-1.5, 1.5)),
            2 => dtype.encode(self.between(-6.0, 6.0)),
            _ => dtype.encode(self.between(-1.0, 1.0) * self.between(-12.0, 20.0).exp2()),
        }
    }

    pub fn elements(&mut self, dtype: DType, count: usize) -> Vec<u64> {
        (0..count).map(|_| self.element(dtype)).collect()
    }
}

/// A few values at which functions change their ways.
pub fn special(dtype: DType) -> Vec<u64> {
    let mut values: Vec<u64> = if dtype.is_float() {
        let infinity = dtype.encode(f64::INFINITY);
        let normal = 1 << infinity.trailing_zeros();
        let numbers = [0.0, 0.5, 1.0, 2.0, 2.5, 3.0, 100.0, f64::NAN].map(|x| dtype.encode(x));
        let edges = [1, normal - 1, normal, infinity - 1, infinity];
        let signs = |bits: u64| [bits, bits ^ dtype.encode(-0.0)];
        numbers.into_iter().chain(edges).flat_map(signs).collect()
    } else {
        let (min, max) = dtype.integer_range().unwrap();
        let width = 8 * dtype.size() as i128;
        let small = [0, 1, 2, 3, 7, 10, width - 1, width, -1, -2, -7];
        let all = small
            .into_iter()
            .chain([min, min + 1, max / 2 + 1, max - 1, max]);
        let valid = all.filter(|value| (min..=max).contains(value));
        valid.map(|value| dtype.wrap(value as u64)).collect()
    };
    values.sort_unstable();
    values.dedup();
    values
}

/// Values on and beside the limits and the ties of every other type.
pub fn boundaries(dtype: DType) -> Vec<u64> {
    let mut values = Vec::new();
    for exponent in (-26..=65).chain([-150, -149, -134, -133, 127, 128]) {
        for tie in [
            0.0,
            0.5,
            2_f64.powi(-8),
            2_f64.powi(-11),
            2_f64.powi(-24),
            -2_f64.powi(-12),
        ] {
            for sign in [1.0, -1.0] {
                let bits = dtype.encode(sign * 2_f64.powi(exponent) * (1.0 + tie));
                values.extend([bits.wrapping_sub(1), bits, bits.wrapping_add(1)]);
            }
        }
    }
    let valid = |bits| {
        if dtype == DType::Bool {
            bits & 1
        } else {
            dtype.wrap(bits)
        }
    };
    values.into_iter().map(valid).collect()
}
