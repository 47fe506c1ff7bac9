//! Which registers are live between blocks, and how soon each is used.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use regalloc2::{OperandKind, VReg};
use rustc_hash::FxHashMap;

use crate::machine::Program;

/// Leaving a loop counts as this many instructions, so that any use inside it comes first.
pub const LOOP_EXIT: u64 = 1 << 32;

/// The number of instructions to each live register's next use.
pub type Distances = FxHashMap<VReg, u64>;

pub struct Liveness {
    /// Before each block, without its parameters.
    pub live_in: Vec<Distances>,
    /// After each block, without its jump's arguments.
    pub live_out: Vec<Distances>,
    /// For each register, its block and how many instructions of it have run once it is defined.
    pub definitions: Vec<(usize, usize)>,
    /// For each block that heads a loop, the loop's last block.
    pub loop_ends: Vec<Option<usize>>,
    /// For each block, the last block of the innermost loop around it, or `usize::MAX`.
    pub enclosing_ends: Vec<usize>,
}

impl Liveness {
    pub fn new(program: &Program) -> Self {
        let count = program.blocks.len();
        let predecessors = program.predecessors();
        let loop_ends: Vec<_> = (predecessors.iter().enumerate())
            .map(|(head, sources)| sources.last().copied().filter(|&last| last >= head))
            .collect();
        let mut depths = vec![0_u64; count];
        let mut enclosing_ends = vec![usize::MAX; count];
        for (head, end) in loop_ends.iter().enumerate() {
            let Some(end) = *end else { continue };
            depths[head..=end].iter_mut().for_each(|depth| *depth += 1);
            enclosing_ends[head..=end].fill(end);
        }

        // Blocks follow their dominators, so a definition is met before its uses.
        let mut definitions = vec![(0, 0); program.register_count];
        let mut pending = BinaryHeap::new();
        for (index, block) in program.blocks.iter().enumerate() {
            block.visit_registers(|position, name, kind| match kind {
                OperandKind::Def => definitions[name.vreg()] = (index, position),
                OperandKind::Use if definitions[name.vreg()].0 != index => {
                    pending.push(Reverse((position as u64, index, name)));
                }
                OperandKind::Use => {}
            });
        }

        // Dijkstra's search, backward from every use at once.
        let mut live_in = vec![Distances::default(); count];
        let mut live_out = live_in.clone();
        while let Some(Reverse((distance, block, name))) = pending.pop() {
            if live_in[block].contains_key(&name) {
                continue;
            }
            live_in[block].insert(name, distance);
            for &source in &predecessors[block] {
                let distance = distance + depths[source].saturating_sub(depths[block]) * LOOP_EXIT;
                let known = live_out[source].entry(name).or_insert(u64::MAX);
                if distance < *known {
                    *known = distance;
                    if definitions[name.vreg()].0 != source {
                        let length = program.blocks[source].instructions.len() as u64 + 1;
                        pending.push(Reverse((distance + length, source, name)));
                    }
                }
            }
        }
        Self {
            live_in,
            live_out,
            definitions,
            loop_ends,
            enclosing_ends,
        }
    }
}
