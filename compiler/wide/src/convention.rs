//! The registers that a calling convention gives a meaning.

use cranelift_codegen::ir::{Signature, types};
use cranelift_codegen::isa::CallConv;
use regalloc2::PReg;

use crate::Error;
use crate::machine::{INTEGER, VECTOR};

pub const RAX: PReg = PReg::new(0, INTEGER);
pub const RDX: PReg = PReg::new(2, INTEGER);
pub const RSP: PReg = PReg::new(4, INTEGER);

/// Registers are given by their numbers in the encoding.
pub struct Convention {
    parameters: [usize; 4],
    saved_integers: &'static [usize],
    /// Only their low 128 bits are saved.
    saved_vectors: std::ops::Range<usize>,
}

const SYSTEM_V: Convention = Convention {
    parameters: [7, 6, 2, 1],
    saved_integers: &[3, 5, 12, 13, 14, 15],
    saved_vectors: 0..0,
};

const WINDOWS: Convention = Convention {
    parameters: [1, 2, 8, 9],
    saved_integers: &[3, 5, 6, 7, 12, 13, 14, 15],
    saved_vectors: 6..16,
};

impl Convention {
    pub fn of(signature: &Signature) -> Result<Self, Error> {
        let fits = signature.returns.is_empty()
            && signature.params.len() <= 4
            && signature
                .params
                .iter()
                .all(|parameter| parameter.value_type == types::I64);
        match signature.call_conv {
            CallConv::SystemV if fits => Ok(SYSTEM_V),
            CallConv::WindowsFastcall if fits => Ok(WINDOWS),
            _ => Err(Error::Unsupported(format!("the signature `{signature}`"))),
        }
    }

    pub fn parameter(&self, index: usize) -> PReg {
        PReg::new(self.parameters[index], INTEGER)
    }

    /// Whether the caller expects `register` to keep its value.
    pub fn saves(&self, register: PReg) -> bool {
        match register.class() {
            INTEGER => self.saved_integers.contains(&register.hw_enc()),
            VECTOR => self.saved_vectors.contains(&register.hw_enc()),
            _ => false,
        }
    }
}
