//! Prints [`Dim`]s, as in `2*batch + min(length, 512) - 1`.

use std::fmt::{self, Debug, Display, Formatter};

use super::{Atom, Dim, DimFunction, Symbol};

impl Display for Dim {
    fn fmt(&self, formatter: &mut Formatter<'_>) -> fmt::Result {
        if let Some(constant) = self.as_constant() {
            return write!(formatter, "{constant}");
        }
        for (position, term) in self.all_terms().enumerate() {
            formatter.write_str(match (position, term.coefficient < 0) {
                (0, false) => "",
                (0, true) => "-",
                (_, false) => " + ",
                (_, true) => " - ",
            })?;
            let size = term.coefficient.unsigned_abs();
            let number = (size != 1 || term.factors.is_empty()).then(|| size.to_string());
            let parts: Vec<String> = number
                .into_iter()
                .chain(term.factors.iter().map(Atom::to_string))
                .collect();
            formatter.write_str(&parts.join("*"))?;
        }
        Ok(())
    }
}

impl Debug for Dim {
    fn fmt(&self, formatter: &mut Formatter<'_>) -> fmt::Result {
        Display::fmt(self, formatter)
    }
}

impl Display for Atom {
    fn fmt(&self, formatter: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Atom::Symbol(symbol) => Display::fmt(symbol, formatter),
            Atom::Apply(call) => write!(formatter, "{}({}, {})", call.0.name(), call.1, call.2),
        }
    }
}

/// A name that is not an identifier is quoted.
impl Display for Symbol {
    fn fmt(&self, formatter: &mut Formatter<'_>) -> fmt::Result {
        formatter.write_str(&crate::text::spell(self.name()))
    }
}

impl DimFunction {
    pub fn name(self) -> &'static str {
        match self {
            Self::FloorDiv => "div",
            Self::Min => "min",
            Self::Max => "max",
            Self::Broadcast => "broadcast",
        }
    }
}
