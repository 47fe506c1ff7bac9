//! Spills ahead of register allocation, so that no more values are live than there are registers.
//!
//! `regalloc2` splits ranges where it first meets a conflict, and so may keep a tile's accumulator
//! in memory for the sake of a value that only the epilogue reads. This pass evicts the value whose
//! next use is furthest, and does so outside loops, after Braun and Hack's "Register Spilling and
//! Live-Range Splitting for SSA-Form Programs". `regalloc2` still spills whatever is left over.

mod plan;
mod rewrite;
mod uses;

use regalloc2::VReg;

use crate::liveness::Liveness;
use crate::machine::Program;

/// A number of registers in each class.
pub type Counts = [usize; 3];

#[derive(Clone, Copy)]
enum Transfer {
    Spill(VReg),
    Reload(VReg),
}

/// Where values enter and leave registers.
struct Plan {
    /// For each block, the values other than its parameters that it receives in registers.
    entries: Vec<Vec<VReg>>,
    /// For each block, its transfers, each with the index of the instruction that it precedes.
    transfers: Vec<Vec<(usize, Transfer)>>,
    /// For each value, whether it is stored once where it is defined, instead of by its spills.
    stored_early: Vec<bool>,
}

/// Returns whether anything had to be spilled.
pub fn relieve(program: &mut Program, liveness: &Liveness, capacity: Counts) -> bool {
    let uses = uses::analyse(program, liveness);
    let crowded = (uses.iter()).any(|block| {
        block
            .peak
            .iter()
            .zip(capacity)
            .any(|(&peak, limit)| peak > limit)
    });
    if crowded {
        let plan = plan::plan(program, liveness, &uses, capacity);
        rewrite::apply(program, liveness, &plan);
    }
    crowded
}
