//! Chooses which operand each fused multiply-add overwrites: one that dies there, if any does.

use regalloc2::VReg;
use smallvec::smallvec;

use crate::liveness::Liveness;
use crate::machine::{Argument, Instruction, Program, Role};

pub fn choose_forms(program: &mut Program, liveness: &Liveness) {
    // The block in which the backward walk last met a use of each register.
    let mut used_later_in = vec![usize::MAX; program.register_count];
    for (index, block) in program.blocks.iter_mut().enumerate() {
        for argument in &block.arguments {
            used_later_in[argument.vreg()] = index;
        }
        for instruction in block.instructions.iter_mut().rev() {
            choose_form(instruction, |name| {
                used_later_in[name.vreg()] != index && !liveness.live_out[index].contains(name)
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
