//! Which registers are live between blocks, and how soon each is used.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use regalloc2::{OperandKind, VReg};

use crate::machine::Program;

/// Leaving a loop counts as this many instructions, so that any use inside it comes first.
pub const LOOP_EXIT: u64 = 1 << 32;

/// The number of instructions to each live register's next use.
#[derive(Clone, Default)]
pub struct Distances(Vec<(VReg, u64)>);

impl Distances {
    /// In the order of the registers.
    pub fn iter(&self) -> impl Iterator<Item = (VReg, u64)> {
        self.0.iter().copied()
    }

    pub fn contains(&self, name: VReg) -> bool {
        self.0.binary_search_by_key(&name, |entry| entry.0).is_ok()
    }

    /// Returns whether `distance` is the shortest so far. No earlier register may follow a later one.
    fn shorten(&mut self, name: VReg, distance: u64) -> bool {
        match self.0.last_mut().filter(|last| last.0 == name) {
            Some(last) if last.1 <= distance => return false,
            Some(last) => last.1 = distance,
            None => self.0.push((name, distance)),
        }
        true
    }
}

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
        let mut uses = Vec::new();
        for (index, block) in program.blocks.iter().enumerate() {
            block.visit_registers(|position, name, kind| match kind {
                OperandKind::Def => definitions[name.vreg()] = (index, position),
                OperandKind::Use if definitions[name.vreg()].0 != index => {
                    uses.push((name, position as u64, index));
                }
                OperandKind::Use => {}
            });
        }

        // For each register in turn, Dijkstra's search, backward from all its uses at once.
        let mut live_in = vec![Distances::default(); count];
        let mut live_out = live_in.clone();
        let mut pending = BinaryHeap::new();
        uses.sort_unstable_by_key(|&(name, ..)| name);
        for uses in uses.chunk_by(|a, b| a.0 == b.0) {
            let name = uses[0].0;
            pending.extend(uses.iter().map(|&(_, at, block)| Reverse((at, block))));
            while let Some(Reverse((distance, block))) = pending.pop() {
                if !live_in[block].shorten(name, distance) {
                    continue;
                }
                for &source in &predecessors[block] {
                    let exits = depths[source].saturating_sub(depths[block]);
                    let distance = distance + exits * LOOP_EXIT;
                    if live_out[source].shorten(name, distance)
                        && definitions[name.vreg()].0 != source
                    {
                        let length = program.blocks[source].instructions.len() as u64 + 1;
                        pending.push(Reverse((distance + length, source)));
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
