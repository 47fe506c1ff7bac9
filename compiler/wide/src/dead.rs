//! Removes instructions and block parameters that no effect depends on.
//!
//! Selection relies on this: it emits every producer, and a consumer that absorbs one just
//! ignores its result.

use regalloc2::OperandKind;

use crate::machine::{Exit, Program, Role};

#[derive(Clone, Copy)]
enum Definition {
    Instruction { block: usize, index: usize },
    Parameter { block: usize, index: usize },
}

pub fn remove(program: &mut Program) {
    let mut definitions = vec![None; program.register_count];
    let mut pending = Vec::new();
    for (block, body) in program.blocks.iter().enumerate() {
        for (index, parameter) in body.parameters.iter().enumerate() {
            definitions[parameter.vreg()] = Some(Definition::Parameter { block, index });
        }
        for (index, instruction) in body.instructions.iter().enumerate() {
            let definition = Definition::Instruction { block, index };
            instruction.operands(|operand| {
                if operand.kind() == OperandKind::Def {
                    definitions[operand.vreg().vreg()] = Some(definition);
                }
            });
            if matches!(instruction.role, Role::Effect | Role::Spill) {
                pending.push(definition);
            }
        }
        if let Exit::Branch(..) = body.exit {
            let source = body.flags_source(body.instructions.len());
            pending.extend(source.map(|index| Definition::Instruction { block, index }));
        }
    }

    let predecessors = program.predecessors();
    let blocks = &mut program.blocks;
    let mut instructions: Vec<_> = blocks
        .iter()
        .map(|block| vec![false; block.instructions.len()])
        .collect();
    let mut parameters: Vec<_> = blocks
        .iter()
        .map(|block| vec![false; block.parameters.len()])
        .collect();
    // A definition is taken out of the table when first needed, so each is queued once per output.
    while let Some(definition) = pending.pop() {
        match definition {
            Definition::Instruction { block, index } => {
                instructions[block][index] = true;
                let instruction = &blocks[block].instructions[index];
                instruction
                    .operands(|operand| pending.extend(definitions[operand.vreg().vreg()].take()));
                if instruction.role == Role::ReadsFlags {
                    let source = blocks[block].flags_source(index);
                    pending.extend(source.map(|index| Definition::Instruction { block, index }));
                }
            }
            Definition::Parameter { block, index } => {
                parameters[block][index] = true;
                for &predecessor in &predecessors[block] {
                    pending.extend(definitions[blocks[predecessor].arguments[index].vreg()].take());
                }
            }
        }
    }

    for (index, block) in blocks.iter_mut().enumerate() {
        keep(&mut block.instructions, &instructions[index]);
        keep(&mut block.parameters, &parameters[index]);
        if let Exit::Jump(target) = block.exit {
            keep(&mut block.arguments, &parameters[target]);
        }
    }
}

fn keep<T>(items: &mut Vec<T>, live: &[bool]) {
    let mut live = live.iter();
    items.retain(|_| live.next() == Some(&true));
}
