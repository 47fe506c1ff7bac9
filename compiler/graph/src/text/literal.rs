//! The elements of constants, spelled so that every bit survives.

use super::lexer::{Lexer, Parsed};
use crate::{Array, DType, Type};

/// The most elements that a single one may stand for, so that short text cannot ask for much memory.
const MAX_FILLED: usize = 1 << 16;

pub fn print(array: &Array, limit: usize) -> String {
    let first = array.bits().next();
    let uniform = array.size() <= MAX_FILLED && array.bits().all(|bits| Some(bits) == first);
    let count = if uniform {
        array.size().min(1)
    } else {
        array.size()
    };
    let shown = array.bits().take(count.min(limit));
    let mut elements: Vec<String> = shown
        .map(|bits| print_element(array.dtype(), bits))
        .collect();
    elements.extend((count > limit).then(|| "...".into()));
    format!("[{}]", elements.join(", "))
}

fn print_element(dtype: DType, bits: u64) -> String {
    let value = dtype.decode(bits);
    match dtype {
        DType::Bool => (bits != 0).to_string(),
        _ if dtype.is_integer() => dtype.decode_integer(bits).to_string(),
        _ if value.is_nan() && bits != dtype.encode(f64::NAN) => format!("{bits:#x}"),
        DType::F64 => format!("{value:?}"),
        _ => format!("{:?}", value as f32),
    }
}

pub fn parse_element(lexer: &mut Lexer<'_>, dtype: DType) -> Parsed<u64> {
    let is_part = |letter: char| letter.is_ascii_alphanumeric() || "+-.".contains(letter);
    lexer.take(&format!("an element of type {dtype}"), is_part, |text| {
        if let Some(digits) = text.strip_prefix("0x") {
            return u64::from_str_radix(digits, 16)
                .ok()
                .filter(|&bits| dtype.wrap(bits) == bits);
        }
        match (dtype, dtype.integer_range()) {
            (DType::Bool, _) => text.parse::<bool>().ok().map(u64::from),
            (_, Some((min, max))) => {
                let number = text
                    .parse()
                    .ok()
                    .filter(|number| (min..=max).contains(number))?;
                Some(number as u64)
            }
            (DType::F32, _) => Some(text.parse::<f32>().ok()?.to_bits().into()),
            _ => Some(dtype.encode(text.parse().ok()?)),
        }
    })
}

pub fn to_array(ty: &Type, mut elements: Vec<u64>) -> Parsed<Array> {
    let shape = ty
        .static_shape()
        .ok_or("a constant's extents must be known")?;
    let size = shape
        .iter()
        .try_fold(1_usize, |size, &extent| size.checked_mul(extent));
    if let (&[only], Some(size @ ..=MAX_FILLED)) = (&elements[..], size) {
        elements = vec![only; size];
    }
    let count = elements.len();
    Array::from_bits(ty.dtype, &shape, elements)
        .map_err(|_| format!("{count} elements do not fill {ty}"))
}
