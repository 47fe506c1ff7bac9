//! Inserts a plan's spills and reloads, and restores SSA form.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use regalloc2::{OperandKind, VReg};
use smallvec::smallvec;

use super::{Plan, Transfer};
use crate::liveness::Liveness;
use crate::machine::{
    Address, Argument, Base, Exit, Instruction, Program, Register, Role, copy_of,
};

pub(super) fn apply(program: &mut Program, liveness: &Liveness, plan: &Plan) {
    let mut reloaded: Vec<VReg> = (plan.transfers.iter().flatten())
        .filter_map(|&(_, transfer)| match transfer {
            Transfer::Reload(value) => Some(value),
            Transfer::Spill(_) => None,
        })
        .collect();
    reloaded.sort_unstable_by_key(|value| (liveness.definitions[value.vreg()], *value));
    reloaded.dedup();
    let slots = assign_slots(program, liveness, &reloaded);
    let vector_bytes = program.vector_bytes;
    let transfer = |role, value: VReg, name| {
        let (mnemonic, bytes) = copy_of(value.class(), vector_bytes);
        let memory = Address::new(Base::Stack, slots[value.vreg()]?)
            .access(bytes)
            .into();
        let register = Register { name, bytes };
        let arguments = match role {
            Role::Spill => smallvec![memory, Argument::Read(register)],
            _ => smallvec![Argument::Write(register), memory],
        };
        Some(Instruction {
            mnemonic,
            arguments,
            predicate: None,
            role,
        })
    };

    let mut early = vec![Vec::new(); program.blocks.len()];
    for &value in reloaded
        .iter()
        .filter(|value| plan.stored_early[value.vreg()])
    {
        let (block, position) = liveness.definitions[value.vreg()];
        early[block].push((position, value));
    }
    // Only a value that is reloaded has several names. A jump passes its name as an argument, and
    // a branch leaves it in `inherited`.
    let renamed = |block: usize| {
        plan.entries[block]
            .iter()
            .copied()
            .filter(|value| slots[value.vreg()].is_some())
    };
    let mut inherited: Vec<Option<Vec<VReg>>> = vec![None; program.blocks.len()];
    let mut names: Vec<Option<VReg>> = vec![None; program.register_count];
    let mut fresh = |value: VReg| {
        program.register_count += 1;
        VReg::new(program.register_count - 1, value.class())
    };

    for (index, block) in program.blocks.iter_mut().enumerate() {
        let received = inherited[index].take().unwrap_or_else(|| {
            let parameters: Vec<_> = renamed(index).map(&mut fresh).collect();
            block.parameters.extend(&parameters);
            parameters
        });
        for (value, name) in renamed(index).zip(received) {
            names[value.vreg()] = Some(name);
        }
        let current = |names: &[Option<VReg>], value: VReg| names[value.vreg()].unwrap_or(value);
        let mut early = early[index].iter().peekable();
        let mut transfers = plan.transfers[index].iter().peekable();
        let originals = std::mem::take(&mut block.instructions)
            .into_iter()
            .map(Some);
        for (position, original) in originals.chain([None]).enumerate() {
            while let Some(&(_, value)) = early.next_if(|(at, _)| *at == position) {
                block
                    .instructions
                    .extend(transfer(Role::Spill, value, value));
            }
            while let Some(&(_, step)) = transfers.next_if(|(at, _)| *at == position) {
                block.instructions.extend(match step {
                    Transfer::Spill(value) if plan.stored_early[value.vreg()] => None,
                    Transfer::Spill(value) => transfer(Role::Spill, value, current(&names, value)),
                    Transfer::Reload(value) => transfer(
                        Role::Reload,
                        value,
                        *names[value.vreg()].insert(fresh(value)),
                    ),
                });
            }
            if let Some(mut instruction) = original {
                instruction.rename_inputs(|value| current(&names, value));
                block.instructions.push(instruction);
            }
        }
        let passed = |target| renamed(target).map(|value| current(&names, value));
        block
            .arguments
            .iter_mut()
            .for_each(|value| *value = current(&names, *value));
        match block.exit {
            Exit::Jump(target) => block.arguments.extend(passed(target)),
            exit => (exit.targets().iter())
                .for_each(|&target| inherited[target] = Some(passed(target).collect())),
        }
    }
}

/// Gives each of `values`, which are in the order of their definitions, a frame offset that it
/// shares only with values that are never live with it.
fn assign_slots(program: &mut Program, liveness: &Liveness, values: &[VReg]) -> Vec<Option<i32>> {
    let mut ends = vec![(0, 0); program.register_count];
    for (index, block) in program.blocks.iter().enumerate() {
        block.visit_registers(|position, name, kind| {
            if kind == OperandKind::Use {
                ends[name.vreg()] = (index, position);
            }
        });
        for (name, _) in liveness.live_out[index].iter() {
            ends[name.vreg()] = (index, usize::MAX);
        }
    }
    let mut slots = vec![None; program.register_count];
    // For each class, its slots by when they become free.
    let mut taken: [BinaryHeap<_>; 3] = Default::default();
    for value in values {
        let taken = &mut taken[value.class() as usize];
        let offset = match taken.peek() {
            Some(&Reverse((end, offset))) if end < liveness.definitions[value.vreg()] => {
                taken.pop();
                offset
            }
            _ => {
                let (_, bytes) = copy_of(value.class(), program.vector_bytes);
                let offset = program.slot_bytes.next_multiple_of(bytes);
                program.slot_bytes = offset + bytes;
                offset
            }
        };
        taken.push(Reverse((ends[value.vreg()], offset)));
        slots[value.vreg()] = Some(offset as i32);
    }
    slots
}
