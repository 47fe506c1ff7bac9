//! What may stand where a tensor may: tensors, arrays, extents and host literals.

use tensorlift_array::{Complex32, bf16, f16};
use tensorlift_graph::{Array, DType, Dim, Op};

use crate::error::{ensure, invalid};
use crate::{Builder, Result, Tensor};

/// A tensor, a variable, an [`Array`], a [`Dim`], a host number or a nested list of numbers.
///
/// Numbers and extents take the element type of the tensor beside them. On their own they become
/// `f32` or `i32`.
#[derive(Clone)]
pub struct Operand<'g>(Kind<'g>);

#[derive(Clone)]
enum Kind<'g> {
    Tensor(Tensor<'g>),
    Array(Array),
    Dim(Dim),
    Literal(Vec<usize>, Vec<Number>),
    Malformed(&'static str),
}

#[derive(Clone, Copy)]
enum Number {
    Bool(bool),
    Integer(i128),
    Float(f64),
    Complex(Complex32),
}

impl Number {
    fn natural_dtype(self) -> DType {
        match self {
            Number::Bool(_) => DType::Bool,
            Number::Integer(_) => DType::I32,
            Number::Float(_) => DType::F32,
            Number::Complex(_) => DType::C64,
        }
    }

    fn encode(self, dtype: DType) -> Result<u64> {
        match (self, dtype.integer_range()) {
            (Number::Complex(value), _) => {
                ensure!(
                    dtype == DType::C64,
                    "the literal {value} does not fit {dtype}"
                );
                Ok(u64::from(value.re.to_bits()) | u64::from(value.im.to_bits()) << 32)
            }
            (Number::Bool(value), _) => {
                ensure!(
                    dtype == DType::Bool,
                    "the literal {value} does not fit {dtype}"
                );
                Ok(value.into())
            }
            (Number::Integer(value), Some((min, max))) => {
                ensure!(
                    (min..=max).contains(&value),
                    "the literal {value} does not fit {dtype}"
                );
                Ok(dtype.wrap(value as u64))
            }
            (Number::Float(value), Some(_)) => {
                ensure!(
                    value.fract() == 0.0,
                    "the literal {value} does not fit {dtype}"
                );
                Number::Integer(value as i128).encode(dtype)
            }
            (Number::Integer(value), None) if dtype == DType::F32 => {
                Ok((value as f32).to_bits().into())
            }
            (Number::Integer(value), None) => Ok(dtype.encode(value as f64)),
            (Number::Float(value), None) => Ok(dtype.encode(value)),
        }
    }
}

impl<'g> Operand<'g> {
    /// The element type, unless it depends on the operand's neighbours.
    pub(crate) fn dtype(&self) -> Option<DType> {
        match &self.0 {
            Kind::Tensor(tensor) => Some(tensor.dtype()),
            Kind::Array(array) => Some(array.dtype()),
            Kind::Dim(_) | Kind::Literal(..) | Kind::Malformed(_) => None,
        }
    }

    fn natural_dtype(&self) -> DType {
        match &self.0 {
            Kind::Literal(_, numbers) => {
                widest(numbers.iter().map(|number| number.natural_dtype()))
            }
            _ => self.dtype().unwrap_or(DType::I32),
        }
    }

    fn list(items: Vec<Operand<'g>>) -> Operand<'g> {
        let (mut shape, mut all) = (vec![items.len()], Vec::new());
        for (position, item) in items.into_iter().enumerate() {
            match item.0 {
                Kind::Literal(inner, numbers) if position == 0 || inner == shape[1..] => {
                    shape.splice(1.., inner);
                    all.extend(numbers);
                }
                Kind::Literal(..) => return Operand(Kind::Malformed("the list is ragged")),
                Kind::Malformed(_) => return item,
                _ => {
                    return Operand(Kind::Malformed(
                        "a list must hold numbers; `stack` joins tensors",
                    ));
                }
            }
        }
        Operand(Kind::Literal(shape, all))
    }
}

fn widest(dtypes: impl Iterator<Item = DType>) -> DType {
    let order = [DType::Bool, DType::I32, DType::F32, DType::C64];
    dtypes
        .max_by_key(|dtype| order.iter().position(|other| other == dtype))
        .unwrap_or(DType::F32)
}

impl Builder {
    /// Makes a tensor of an operand. A literal takes the element type `beside`.
    pub(crate) fn operand<'g>(
        &'g self,
        operand: Operand<'g>,
        beside: Option<DType>,
    ) -> Result<Tensor<'g>> {
        let dtype = beside.unwrap_or_else(|| operand.natural_dtype());
        let tensor = match operand.0 {
            Kind::Tensor(tensor) => tensor,
            Kind::Array(array) => self.array(array)?,
            Kind::Dim(dim) => self.dims(dtype, &[dim]).reshaped(Vec::new()),
            Kind::Literal(shape, numbers) => {
                let bits = numbers
                    .iter()
                    .map(|number| number.encode(dtype))
                    .collect::<Result<Vec<_>>>()?;
                let array = Array::from_bits(dtype, &shape, bits)?;
                // A literal is no weight, so it takes no name.
                let label = self.set_label(None);
                let literal = self.array(array);
                self.set_label(label);
                literal?
            }
            Kind::Malformed(reason) => return Err(invalid!("{reason}")),
        };
        self.admit(tensor).map(|()| tensor)
    }

    /// Makes tensors of operands that must share an element type, which is `default` among literals.
    pub(crate) fn operands<'g, const N: usize>(
        &'g self,
        operands: [Operand<'g>; N],
        default: Option<DType>,
    ) -> Result<[Tensor<'g>; N]> {
        let dtype = operands.iter().find_map(Operand::dtype).or(default);
        let dtype = dtype.unwrap_or_else(|| widest(operands.iter().map(Operand::natural_dtype)));
        let mut tensors = [self.failed(); N];
        for (tensor, operand) in tensors.iter_mut().zip(operands) {
            *tensor = self.operand(operand, Some(dtype))?;
            ensure!(
                tensor.dtype() == dtype,
                "operands must share an element type, found {dtype} and {}",
                tensor.dtype()
            );
        }
        Ok(tensors)
    }

    fn array(&self, array: Array) -> Result<Tensor<'_>> {
        let complex = array.dtype() == DType::C64;
        Ok(self
            .primitive(Op::Constant(stored_array(array)?), &[])
            .flagged(complex))
    }
}

/// The array as a graph holds it: `c64` becomes pairs of `f32`.
pub(crate) fn stored_array(array: Array) -> Result<Array> {
    if array.dtype() != DType::C64 {
        return Ok(array);
    }
    Ok(Array::from_bytes(
        DType::F32,
        &[array.shape(), &[2]].concat(),
        array.bytes().clone(),
    )?)
}

macro_rules! conversions {
    ($($source:ty => |$value:ident| $kind:expr,)*) => {$(
        impl<'g> From<$source> for Operand<'g> {
            fn from($value: $source) -> Self {
                Operand($kind)
            }
        }
    )*};
}

fn scalar<'g>(number: Number) -> Kind<'g> {
    Kind::Literal(Vec::new(), vec![number])
}

conversions! {
    Tensor<'g> => |tensor| Kind::Tensor(tensor),
    Array => |array| Kind::Array(array),
    &Array => |array| Kind::Array(array.clone()),
    Dim => |dim| Kind::Dim(dim),
    &Dim => |dim| Kind::Dim(dim.clone()),
    bool => |value| scalar(Number::Bool(value)),
    u8 => |value| scalar(Number::Integer(value.into())),
    i32 => |value| scalar(Number::Integer(value.into())),
    u32 => |value| scalar(Number::Integer(value.into())),
    i64 => |value| scalar(Number::Integer(value.into())),
    u64 => |value| scalar(Number::Integer(value.into())),
    usize => |value| scalar(Number::Integer(value as i128)),
    f16 => |value| scalar(Number::Float(value.into())),
    bf16 => |value| scalar(Number::Float(value.into())),
    f32 => |value| scalar(Number::Float(value.into())),
    f64 => |value| scalar(Number::Float(value)),
    Complex32 => |value| scalar(Number::Complex(value)),
}

impl<'g, T: Into<Operand<'g>>, const N: usize> From<[T; N]> for Operand<'g> {
    fn from(items: [T; N]) -> Self {
        Vec::from(items).into()
    }
}

impl<'g, T: Into<Operand<'g>> + Clone> From<&[T]> for Operand<'g> {
    fn from(items: &[T]) -> Self {
        items.to_vec().into()
    }
}

impl<'g, T: Into<Operand<'g>>> From<Vec<T>> for Operand<'g> {
    fn from(items: Vec<T>) -> Self {
        Operand::list(items.into_iter().map(Into::into).collect())
    }
}
