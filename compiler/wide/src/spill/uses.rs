//! Next uses and register pressure within each block.

use regalloc2::{Operand, OperandKind, VReg};
use smallvec::SmallVec;

use super::Counts;
use crate::liveness::Liveness;
use crate::machine::Program;

/// The next use of a dead value.
pub const NEVER: u64 = u64::MAX;

type Operands = SmallVec<[(Operand, u64); 5]>;

/// Next uses are counted in instructions from the start of the block.
pub struct BlockUses {
    /// The first use of each parameter.
    pub parameters: Vec<u64>,
    /// Each instruction's operands, with their next use after it.
    pub operands: Vec<Operands>,
    /// The most values that are live at once.
    pub peak: Counts,
}

/// The values that are live at one point of a backward walk.
struct Walk {
    next_use: Vec<u64>,
    live: Counts,
}

impl Walk {
    fn set(&mut self, name: VReg, next_use: u64) -> u64 {
        let previous = std::mem::replace(&mut self.next_use[name.vreg()], next_use);
        let live = &mut self.live[name.class() as usize];
        *live = *live + usize::from(next_use != NEVER) - usize::from(previous != NEVER);
        previous
    }
}

pub fn analyse(program: &Program, liveness: &Liveness) -> Vec<BlockUses> {
    let mut walk = Walk {
        next_use: vec![NEVER; program.register_count],
        live: [0; 3],
    };
    let mut all = Vec::with_capacity(program.blocks.len());
    for (index, block) in program.blocks.iter().enumerate() {
        let length = block.instructions.len();
        for (name, distance) in liveness.live_out[index].iter() {
            walk.set(name, length as u64 + 1 + distance);
        }
        for &name in &block.arguments {
            walk.set(name, length as u64);
        }
        let mut peak = walk.live;
        let mut operands = vec![Operands::new(); length];
        for (position, instruction) in block.instructions.iter().enumerate().rev() {
            instruction.operands(|operand| {
                operands[position].push((operand, walk.next_use[operand.vreg().vreg()]))
            });
            for (operand, _) in &operands[position] {
                let is_use = operand.kind() == OperandKind::Use;
                walk.set(operand.vreg(), if is_use { position as u64 } else { NEVER });
            }
            peak = std::array::from_fn(|class| peak[class].max(walk.live[class]));
        }
        let parameters = block
            .parameters
            .iter()
            .map(|&name| walk.set(name, NEVER))
            .collect();
        for (name, _) in liveness.live_in[index].iter() {
            walk.set(name, NEVER);
        }
        all.push(BlockUses {
            parameters,
            operands,
            peak,
        });
    }
    all
}
