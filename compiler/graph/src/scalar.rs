//! Functions of single elements.

use crate::DType;

macro_rules! scalars {
    ($($(#[$doc:meta])* $variant:ident $name:literal $arity:literal $domain:ident,)*) => {
        /// A total function of one element of each operand.
        ///
        /// Floats follow IEEE 754; `f16` and `bf16` compute in `f32` and round each result. Integers wrap.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Scalar {
            $($(#[$doc])* $variant,)*
            /// To a float: nearest, ties to even. Float to integer: toward zero, saturating, NaN to 0.
            /// Between integers: wraps. To `bool`: whether it differs from zero.
            Cast(DType),
            /// Reads the bits as another type of the same size, which is not `bool`.
            Bitcast(DType),
        }

        impl Scalar {
            /// Every function but the two casts.
            pub const PLAIN: &[Scalar] = &[$(Scalar::$variant),*];

            fn describe(self) -> (&'static str, usize, Domain) {
                match self {
                    $(Scalar::$variant => ($name, $arity, Domain::$domain),)*
                    Scalar::Cast(_) => ("cast", 1, Domain::Any),
                    Scalar::Bitcast(_) => ("bitcast", 1, Domain::Real),
                }
            }
        }
    };
}

enum Domain {
    Any,
    Real,
    Float,
    Integer,
    Bits,
}

scalars! {
    Neg "neg" 1 Real,
    Abs "abs" 1 Real,
    Floor "floor" 1 Float,
    Ceil "ceil" 1 Float,
    Trunc "trunc" 1 Float,
    /// Ties go to even.
    Round "round" 1 Float,
    Sqrt "sqrt" 1 Float,
    Exp "exp" 1 Float,
    Expm1 "expm1" 1 Float,
    Log "log" 1 Float,
    Log1p "log1p" 1 Float,
    Sin "sin" 1 Float,
    Cos "cos" 1 Float,
    Tan "tan" 1 Float,
    Asin "asin" 1 Float,
    Acos "acos" 1 Float,
    Atan "atan" 1 Float,
    Sinh "sinh" 1 Float,
    Cosh "cosh" 1 Float,
    Tanh "tanh" 1 Float,
    Asinh "asinh" 1 Float,
    Acosh "acosh" 1 Float,
    Atanh "atanh" 1 Float,
    Erf "erf" 1 Float,
    Sigmoid "sigmoid" 1 Float,
    Not "not" 1 Bits,
    Add "add" 2 Real,
    Sub "sub" 2 Real,
    Mul "mul" 2 Real,
    /// Integers round toward zero. A zero integer divisor gives 0; builders check for it first.
    Div "div" 2 Real,
    /// Has the sign of the dividend, like C's `fmod`. A zero integer divisor gives 0.
    Rem "rem" 2 Real,
    /// Like C's `pow`. A negative integer exponent gives the exact result rounded toward zero, or 0 for a base of 0.
    Pow "pow" 2 Real,
    /// NaN if either operand is. Of two zeros, either.
    Min "min" 2 Real,
    /// NaN if either operand is. Of two zeros, either.
    Max "max" 2 Real,
    And "and" 2 Bits,
    Or "or" 2 Bits,
    Xor "xor" 2 Bits,
    /// The count is read as unsigned; at the width or above, every bit is shifted out.
    ShiftLeft "shift_left" 2 Integer,
    /// Arithmetic for signed types. The count is read as for `ShiftLeft`.
    ShiftRight "shift_right" 2 Integer,
    /// The upper half of the double-width product.
    MulHigh "mul_high" 2 Integer,
    Equal "equal" 2 Any,
    Less "less" 2 Real,
    LessEqual "less_equal" 2 Real,
    /// The second operand where the first, a `bool`, is true, and otherwise the third.
    Select "select" 3 Any,
    /// `a * b + c`, with one rounding or two.
    MulAdd "mul_add" 3 Real,
}

impl Scalar {
    pub fn name(self) -> &'static str {
        self.describe().0
    }

    pub fn arity(self) -> usize {
        self.describe().1
    }

    /// The result's type for these operands, if the function accepts them.
    pub fn result(self, operands: &[DType]) -> Option<DType> {
        let (_, arity, domain) = self.describe();
        let values = match (self, operands) {
            _ if operands.len() != arity => return None,
            (Scalar::Select, [DType::Bool, values @ ..]) => values,
            (Scalar::Select, _) => return None,
            _ => operands,
        };
        let dtype = values[0];
        let accepted = match domain {
            Domain::Any => true,
            Domain::Real => dtype != DType::Bool,
            Domain::Float => dtype.is_float(),
            Domain::Integer => dtype.is_integer(),
            Domain::Bits => !dtype.is_float(),
        };
        (accepted && values.iter().all(|&other| other == dtype)).then_some(())?;
        match self {
            Scalar::Equal | Scalar::Less | Scalar::LessEqual => Some(DType::Bool),
            Scalar::Cast(to) => Some(to),
            Scalar::Bitcast(to) => (to.size() == dtype.size() && to != DType::Bool).then_some(to),
            _ => Some(dtype),
        }
    }
}

/// An associative way to combine elements. Sums and products of `f16` and `bf16` accumulate in `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Monoid {
    Sum,
    Product,
    /// On `bool`, whether all are true.
    Min,
    /// On `bool`, whether any is true.
    Max,
}

impl Monoid {
    pub const ALL: [Monoid; 4] = [Monoid::Sum, Monoid::Product, Monoid::Min, Monoid::Max];

    pub fn name(self) -> &'static str {
        match self {
            Monoid::Sum => "sum",
            Monoid::Product => "product",
            Monoid::Min => "min",
            Monoid::Max => "max",
        }
    }

    /// The function that combines two elements.
    pub fn combine(self, dtype: DType) -> Scalar {
        match (self, dtype) {
            (Monoid::Min, DType::Bool) => Scalar::And,
            (Monoid::Max, DType::Bool) => Scalar::Or,
            (Monoid::Sum, _) => Scalar::Add,
            (Monoid::Product, _) => Scalar::Mul,
            (Monoid::Min, _) => Scalar::Min,
            (Monoid::Max, _) => Scalar::Max,
        }
    }

    /// The bit pattern of the result over no elements.
    pub fn identity(self, dtype: DType) -> u64 {
        dtype.encode(match self {
            Monoid::Sum => 0.0,
            Monoid::Product => 1.0,
            Monoid::Min => f64::INFINITY,
            Monoid::Max if dtype == DType::Bool => 0.0,
            Monoid::Max => f64::NEG_INFINITY,
        })
    }
}
