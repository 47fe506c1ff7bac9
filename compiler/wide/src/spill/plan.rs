//! Decides which values are in registers at each point.

use regalloc2::{Operand, OperandConstraint, OperandKind, OperandPos, RegClass, VReg};

use super::uses::{BlockUses, NEVER};
use super::{Counts, Plan, Transfer};
use crate::liveness::{LOOP_EXIT, Liveness};
use crate::machine::{Exit, INTEGER, MASK, Program, VECTOR};

const CLASSES: [RegClass; 3] = [INTEGER, VECTOR, MASK];

/// A value in a register. Every other live value is in its slot.
#[derive(Clone, Copy)]
struct Held {
    value: VReg,
    next_use: u64,
    /// Whether it is in its slot as well.
    stored: bool,
}

struct Planner<'a> {
    program: &'a Program,
    liveness: &'a Liveness,
    uses: &'a [BlockUses],
    capacity: Counts,
    plan: Plan,
    /// For each finished block, the live values that it expects in registers and not in slots.
    unstored: Vec<Vec<VReg>>,
    /// What each finished block holds at its end.
    exits: Vec<Vec<Held>>,
    /// The point being planned, and what is held there.
    block: usize,
    position: usize,
    held: Vec<Held>,
}

pub(super) fn plan(
    program: &Program,
    liveness: &Liveness,
    uses: &[BlockUses],
    capacity: Counts,
) -> Plan {
    let mut planner = Planner {
        program,
        liveness,
        uses,
        capacity,
        plan: Plan {
            entries: Vec::new(),
            transfers: vec![Vec::new(); program.blocks.len()],
            stored_early: vec![false; program.register_count],
        },
        unstored: Vec::new(),
        exits: Vec::new(),
        block: 0,
        position: 0,
        held: Vec::new(),
    };
    for (block, sources) in program.predecessors().iter().enumerate() {
        planner.block = block;
        planner.enter(sources);
        for (position, operands) in uses[block].operands.iter().enumerate() {
            planner.position = position;
            planner.instruction(operands);
        }
        planner.exits.push(std::mem::take(&mut planner.held));
    }
    for (index, block) in program.blocks.iter().enumerate() {
        if let Exit::Jump(target) = block.exit {
            (planner.block, planner.position) = (index, block.instructions.len());
            planner.held = std::mem::take(&mut planner.exits[index]);
            planner.leave(&block.arguments, target);
        }
    }
    planner.plan
}

impl Planner<'_> {
    /// Chooses what the current block receives in registers.
    fn enter(&mut self, sources: &[usize]) {
        let block = self.block;
        let live_in = &self.liveness.live_in[block];
        let mut live: Vec<_> = live_in
            .iter()
            .map(|(value, distance)| (distance, value))
            .collect();
        live.sort_unstable();
        let blocks = &self.program.blocks;
        let parameters = &blocks[block].parameters;
        let loop_end = self.liveness.loop_ends[block];
        // Nothing can be stored on a branch's edge, so its target keeps all that it holds.
        let branches = |&source: &usize| matches!(blocks[source].exit, Exit::Branch(..));
        let mut room = if sources.iter().any(branches) {
            [usize::MAX; 3]
        } else {
            self.capacity
        };
        for class in CLASSES {
            let room = &mut room[class as usize];
            // At its fullest, a loop has only so much room beside its own values.
            let own = match loop_end {
                Some(end) => {
                    let usual =
                        (block..=end).filter(|&inner| inner == block || !blocks[inner].cold);
                    let peak = usual
                        .map(|inner| self.uses[inner].peak[class as usize])
                        .max();
                    peak.unwrap_or(0)
                        - live
                            .iter()
                            .filter(|(_, value)| value.class() == class)
                            .count()
                }
                None => parameters
                    .iter()
                    .filter(|value| value.class() == class)
                    .count(),
            };
            *room = room.saturating_sub(own);
        }
        for (next_use, value) in live {
            // Other predecessors adapt to these when they leave.
            let leads =
                |&&source: &&usize| source < block && (blocks[block].cold || !blocks[source].cold);
            let mut arrivals = (sources.iter().filter(leads))
                .map(|&source| self.exits[source].iter().find(|held| held.value == value));
            let stored = arrivals
                .clone()
                .all(|held| held.is_none_or(|held| held.stored));
            let wanted =
                loop_end.is_some() && next_use < LOOP_EXIT || arrivals.all(|held| held.is_some());
            let room = &mut room[value.class() as usize];
            if wanted && *room > 0 {
                *room -= 1;
                self.held.push(Held {
                    value,
                    next_use,
                    stored,
                });
            }
        }
        self.plan
            .entries
            .push(self.held.iter().map(|held| held.value).collect());
        let unstored = self.held.iter().filter(|held| !held.stored);
        self.unstored
            .push(unstored.map(|held| held.value).collect());
        let parameters = parameters.iter().zip(&self.uses[block].parameters);
        self.held.extend(parameters.map(|(&value, &next_use)| Held {
            value,
            next_use,
            stored: false,
        }));
    }

    fn instruction(&mut self, operands: &[(Operand, u64)]) {
        let of_kind = |kind| {
            operands
                .iter()
                .filter(move |(operand, _)| operand.kind() == kind)
        };
        let is_input =
            |value| of_kind(OperandKind::Use).any(|(operand, _)| operand.vreg() == value);
        for &(operand, next_use) in of_kind(OperandKind::Use) {
            let value = operand.vreg();
            match self.held.iter_mut().find(|held| held.value == value) {
                Some(held) => held.next_use = next_use,
                None => {
                    self.make_room(value.class(), &is_input);
                    self.transfer(Transfer::Reload(value));
                    self.held.push(Held {
                        value,
                        next_use,
                        stored: true,
                    });
                }
            }
        }
        for &(operand, next_use) in of_kind(OperandKind::Def) {
            // An output can take the register of a dying input, unless it is tied or written early.
            self.held.retain(|held| match operand.constraint() {
                _ if held.next_use != NEVER || operand.pos() == OperandPos::Early => true,
                OperandConstraint::Reuse(input) => held.value != operands[input].0.vreg(),
                _ => false,
            });
            let is_operand = |value| operands.iter().any(|(operand, _)| operand.vreg() == value);
            self.make_room(operand.class(), &is_operand);
            self.held.push(Held {
                value: operand.vreg(),
                next_use,
                stored: false,
            });
        }
        self.held.retain(|held| held.next_use != NEVER);
    }

    /// Frees a register of `class` by evicting the values that are needed last.
    fn make_room(&mut self, class: RegClass, is_needed: &dyn Fn(VReg) -> bool) {
        let count = self
            .held
            .iter()
            .filter(|held| held.value.class() == class)
            .count();
        for _ in self.capacity[class as usize]..=count {
            let victim = (self.held.iter().enumerate())
                .filter(|(_, held)| held.value.class() == class && !is_needed(held.value))
                .max_by_key(|(_, held)| held.next_use);
            if let Some((index, _)) = victim {
                let victim = self.held.swap_remove(index);
                self.store(victim);
            }
        }
    }

    /// Passes from what the current block holds to what `target` expects.
    fn leave(&mut self, arguments: &[VReg], target: usize) {
        for held in self.held.clone() {
            if self.liveness.live_in[target].contains(held.value)
                && !self.unstored[target].contains(&held.value)
            {
                self.store(held);
            }
        }
        let mut expected = [&self.plan.entries[target], arguments].concat();
        expected.sort_unstable();
        expected.dedup();
        for value in expected {
            if !self.held.iter().any(|held| held.value == value) {
                self.transfer(Transfer::Reload(value));
            }
        }
    }

    /// Stores a value where it is defined, unless that runs more often than the current block.
    fn store(&mut self, held: Held) {
        if held.stored {
            return;
        }
        let (defined_in, _) = self.liveness.definitions[held.value.vreg()];
        if self.block <= self.liveness.enclosing_ends[defined_in]
            && !self.program.blocks[self.block].cold
        {
            self.plan.stored_early[held.value.vreg()] = true;
        }
        self.transfer(Transfer::Spill(held.value));
    }

    fn transfer(&mut self, transfer: Transfer) {
        self.plan.transfers[self.block].push((self.position, transfer));
    }
}
