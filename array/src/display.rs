//! Arrays as text.

use std::fmt::{self, Display, Formatter};

use half::{bf16, f16};
use num_complex::Complex32;

use crate::{Array, DType, Element};

/// How many elements [`Array::summary`] lists.
const SUMMARY_ELEMENTS: usize = 40;

impl Array {
    fn write<T: Element + Display>(&self, formatter: &mut Formatter<'_>) -> fmt::Result {
        let view = self.view::<T>().map_err(|_| fmt::Error)?;
        // `ndarray` reads the alternate flag as a request to elide nothing.
        match formatter.precision() {
            Some(precision) => write!(formatter, "{view:.precision$}"),
            None => write!(formatter, "{view}"),
        }
    }

    /// One line with the name, the shape, the sum of all elements and the first 40 of them.
    pub fn summary(&self, name: &str) -> String {
        let part = |shift: u32| {
            self.bits()
                .fold(0.0, |sum, bits| sum + self.dtype().decode(bits >> shift))
        };
        let imaginary = if self.dtype() == DType::C64 {
            format!("{:+.6}i", part(32))
        } else {
            String::new()
        };
        let element = |bits| {
            Array::from_bits(self.dtype(), &[], [bits])
                .ok()
                .map(|scalar| scalar.to_string())
        };
        let first: Vec<String> = self
            .bits()
            .take(SUMMARY_ELEMENTS)
            .filter_map(element)
            .collect();
        let more = if self.size() > first.len() {
            ", ..."
        } else {
            ""
        };
        format!(
            "{name}: shape {:?}, sum {:.6}{imaginary}, values [{}{more}]",
            self.shape(),
            part(0),
            first.join(", ")
        )
    }
}

/// Nested brackets, with long axes elided. `{:#}` adds the element type, the rank and the shape.
impl Display for Array {
    fn fmt(&self, formatter: &mut Formatter<'_>) -> fmt::Result {
        if formatter.alternate() {
            writeln!(
                formatter,
                "dtype {}, rank {}, shape {:?}",
                self.dtype(),
                self.rank(),
                self.shape()
            )?;
        }
        match self.dtype() {
            DType::Bool => self.write::<bool>(formatter),
            DType::U8 => self.write::<u8>(formatter),
            DType::I8 => self.write::<i8>(formatter),
            DType::U16 => self.write::<u16>(formatter),
            DType::I16 => self.write::<i16>(formatter),
            DType::U32 => self.write::<u32>(formatter),
            DType::I32 => self.write::<i32>(formatter),
            DType::U64 => self.write::<u64>(formatter),
            DType::I64 => self.write::<i64>(formatter),
            DType::F16 => self.write::<f16>(formatter),
            DType::BF16 => self.write::<bf16>(formatter),
            DType::F32 => self.write::<f32>(formatter),
            DType::F64 => self.write::<f64>(formatter),
            DType::C64 => self.write::<Complex32>(formatter),
        }
    }
}
