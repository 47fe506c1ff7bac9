//! Reads attributes as Rust values.

use crate::proto::attribute_kind::{FLOAT, FLOATS, INT, INTS, STRING, STRINGS, TENSORS};
use crate::proto::{AttributeProto, GraphProto, SparseTensorProto, TensorProto};

/// A type that an attribute can be read as.
pub trait FromAttribute<'m>: Sized {
    /// Completes "the attribute must be".
    const EXPECTED: &'static str;

    fn from_attribute(attribute: &'m AttributeProto) -> Option<Self>;
}

macro_rules! attribute_types {
    ($($ty:ty, $expected:literal, |$attribute:ident| $read:expr;)*) => {$(
        impl<'m> FromAttribute<'m> for $ty {
            const EXPECTED: &'static str = $expected;

            fn from_attribute($attribute: &'m AttributeProto) -> Option<Self> {
                $read
            }
        }
    )*};
}

// Writers that follow proto3 leave out a value that is zero or empty.
attribute_types! {
    i64, "an integer", |it| it.i.or((it.kind == INT).then_some(0));
    usize, "an integer that is not negative", |it| count(i64::from_attribute(it)?);
    bool, "an integer", |it| Some(i64::from_attribute(it)? != 0);
    f64, "a float", |it| it.f.or((it.kind == FLOAT).then_some(0.0)).map(f64::from);
    &'m str, "a string", |it| match &it.s {
        Some(bytes) => str::from_utf8(bytes).ok(),
        None => (it.kind == STRING).then_some(""),
    };
    Vec<i64>, "a list of integers", |it| list(it, INTS, &it.ints).map(<[i64]>::to_vec);
    Vec<usize>, "a list of integers that are not negative", |it| {
        list(it, INTS, &it.ints)?.iter().map(|&number| count(number)).collect()
    };
    Vec<f32>, "a list of floats", |it| list(it, FLOATS, &it.floats).map(<[f32]>::to_vec);
    Vec<&'m str>, "a list of strings", |it| {
        list(it, STRINGS, &it.strings)?.iter().map(|bytes| str::from_utf8(bytes).ok()).collect()
    };
    &'m [TensorProto], "a list of tensors", |it| list(it, TENSORS, &it.tensors);
    &'m TensorProto, "a tensor", |it| it.t.as_deref();
    &'m SparseTensorProto, "a sparse tensor", |it| it.sparse_tensor.as_deref();
    &'m GraphProto, "a graph", |it| it.g.as_deref();
}

/// Counts stay below 2^31, so that the product of two cannot overflow.
fn count(number: i64) -> Option<usize> {
    i32::try_from(number).ok()?.try_into().ok()
}

fn list<'m, T>(attribute: &AttributeProto, kind: i32, items: &'m [T]) -> Option<&'m [T]> {
    (attribute.kind == kind || !items.is_empty()).then_some(items)
}
