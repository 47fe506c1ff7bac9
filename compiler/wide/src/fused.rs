//! Chooses which operand each fused multiply-add overwrites: one that dies there, if any does.

use regalloc2::{OperandKind, VReg};
use rustc_hash::FxHashSet;
use smallvec::smallvec;

use crate::machine::{Argument, Block, Instruction, Program, Role, VECTOR};

pub fn choose_forms(program: &mut Program) {
    let live_out = vectors_live_out(program);
    // The block in which the backward walk last met a use of each register.
    let mut used_later_in = vec![usize::MAX; program.register_count];
    for (index, block) in program.blocks.iter_mut().enumerate() {
        for argument in &block.arguments {
            used_later_in[argument.vreg()] = index;
        }
        for instruction in block.instructions.iter_mut().rev() {
            choose_form(instruction, |name| {
                used_later_in[name.vreg()] != index && !live_out.contains(&(index, name))
            });
            instruction.operands(|operand| used_later_in[operand.vreg().vreg()] = index);
        }
    }
}

/// Selection leaves the first factor in a register, and at most one other input in memory.
fn choose_form(instruction: &mut Instruction, dies: impl Fn(VReg) -> bool) {
    let Role::Fused(&[form_132, form_213, form_231]) = instruction.role else {
        return;
    };
    let [
        Argument::Write(result),
        Argument::Read(first),
        second,
        addend,
    ] = instruction.arguments[..]
    else {
        return;
    };
    let (mnemonic, input, rest) = match (second, addend) {
        (_, Argument::Read(sum)) if dies(sum.name) => (form_231, sum, [first.into(), second]),
        (Argument::Memory(_), _) if dies(first.name) => (form_132, first, [addend, second]),
        (Argument::Read(other), _) if dies(other.name) && !dies(first.name) => {
            (form_213, other, [first.into(), addend])
        }
        (_, Argument::Read(sum)) if !dies(first.name) => (form_231, sum, [first.into(), second]),
        _ => (form_213, first, [second, addend]),
    };
    instruction.mnemonic = mnemonic;
    instruction.arguments = smallvec![
        Argument::Modify {
            input,
            output: result.name
        },
        rest[0],
        rest[1]
    ];
    instruction.role = Role::Pure;
}

/// The pairs of a block and a vector register that is live on entry to one of its successors.
fn vectors_live_out(program: &Program) -> FxHashSet<(usize, VReg)> {
    let mut defined_in = vec![0; program.register_count];
    let mut foreign_uses = Vec::new();
    for (index, block) in program.blocks.iter().enumerate() {
        visit_registers(block, |name, kind| match kind {
            OperandKind::Def => defined_in[name.vreg()] = index,
            OperandKind::Use if name.class() == VECTOR && defined_in[name.vreg()] != index => {
                foreign_uses.push((index, name));
            }
            OperandKind::Use => {}
        });
    }
    let predecessors = program.predecessors();
    let mut live_out = FxHashSet::default();
    while let Some((block, name)) = foreign_uses.pop() {
        for &predecessor in &predecessors[block] {
            if live_out.insert((predecessor, name)) && defined_in[name.vreg()] != predecessor {
                foreign_uses.push((predecessor, name));
            }
        }
    }
    live_out
}

fn visit_registers(block: &Block, mut visit: impl FnMut(VReg, OperandKind)) {
    for &parameter in &block.parameters {
        visit(parameter, OperandKind::Def);
    }
    for instruction in &block.instructions {
        instruction.operands(|operand| visit(operand.vreg(), operand.kind()));
    }
    for &argument in &block.arguments {
        visit(argument, OperandKind::Use);
    }
}
