//! Rust's operators on tensors, with a literal allowed on either side.

use std::ops;

use crate::{Operand, Tensor, Variable};

// One literal type of each kind on the left, so that `(1.0 - x).relu()` needs no annotation.
macro_rules! overload {
    ($($operator:ident $method:ident $target:ident $($literal:ident)+,)*) => {$(
        impl<'g, T: Into<Operand<'g>>> ops::$operator<T> for Tensor<'g> {
            type Output = Tensor<'g>;
            #[track_caller]
            fn $method(self, other: T) -> Tensor<'g> {
                Tensor::$target(self, other)
            }
        }
        impl<'g, T: Into<Operand<'g>>> ops::$operator<T> for Variable<'g> {
            type Output = Tensor<'g>;
            #[track_caller]
            fn $method(self, other: T) -> Tensor<'g> {
                Tensor::$target(self.read(), other)
            }
        }
        $(impl<'g> ops::$operator<Variable<'g>> for $literal {
            type Output = Tensor<'g>;
            #[track_caller]
            fn $method(self, other: Variable<'g>) -> Tensor<'g> {
                ops::$operator::$method(self, other.read())
            }
        }
        impl<'g> ops::$operator<Tensor<'g>> for $literal {
            type Output = Tensor<'g>;
            #[track_caller]
            fn $method(self, other: Tensor<'g>) -> Tensor<'g> {
                Tensor::$target(other.builder().constant_as(self, other.dtype()), other)
            }
        })+
    )*};
}

overload! {
    Add add add f64 i32,
    Sub sub sub f64 i32,
    Mul mul mul f64 i32,
    Div div div f64 i32,
    Rem rem rem f64 i32,
    BitAnd bitand logical_and bool,
    BitOr bitor logical_or bool,
    BitXor bitxor logical_xor bool,
}

impl<'g> ops::Neg for Tensor<'g> {
    type Output = Tensor<'g>;
    #[track_caller]
    fn neg(self) -> Tensor<'g> {
        Tensor::neg(self)
    }
}

impl<'g> ops::Not for Tensor<'g> {
    type Output = Tensor<'g>;
    #[track_caller]
    fn not(self) -> Tensor<'g> {
        self.logical_not()
    }
}
