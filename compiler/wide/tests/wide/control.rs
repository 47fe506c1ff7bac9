//! Branches, loops, frames, calling conventions and register pressure.

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I32, I32X4, I32X8, I64};
use cranelift_codegen::ir::{InstBuilder, StackSlotData, StackSlotKind, Type, Value};
use cranelift_codegen::isa::CallConv;

use crate::harness::{
    Builder, Kernel, LEVELS, Random, function_for, pack, passed, truncate, unpack, vectors,
};
use crate::integers::{BINARY, binary, holds};

#[test]
fn branches_of_every_condition_and_length() {
    for &level in LEVELS.iter() {
        for (&condition, stores) in IntCC::all()
            .iter()
            .flat_map(|condition| [(condition, 1), (condition, 60)])
        {
            let kernel = Kernel::new(level, |b, [output, _, first, second]| {
                let [taken, join] = [(); 2].map(|()| b.create_block());
                let result = b.append_block_param(join, I64);
                let (test, zero, one) = (
                    b.ins().icmp(condition, first, second),
                    b.integer(0),
                    b.integer(1),
                );
                b.ins().brif(test, taken, &[], join, &passed(&[zero]));
                b.switch_to_block(taken);
                for _ in 0..stores {
                    b.store(first, output, 0);
                }
                b.ins().jump(join, &passed(&[one]));
                b.switch_to_block(join);
                b.store(result, output, 0);
            });
            for pair in [[1, 1], [1, 2], [2, 1], [-1, 1], [1, -1]] {
                let expected = holds(condition, I64, pair[0] as u64, pair[1] as u64);
                assert_eq!(
                    unpack(I64, &kernel.run(8, &[], pair)),
                    [u64::from(expected)],
                    "{condition} {pair:?}"
                );
            }
        }
    }
}

#[test]
fn blocks_may_be_laid_out_before_their_dominators() {
    for &level in LEVELS.iter() {
        let kernel = Kernel::new(level, |b, [output, _, x, y]| {
            let [early, late] = [(); 2].map(|()| b.create_block());
            b.ins().jump(late, &[]);
            b.func.layout.append_block(early);
            b.switch_to_block(late);
            let chosen = b.append_block_param(early, I64);
            let sum = b.ins().iadd(x, y);
            b.ins()
                .brif(x, early, &passed(&[sum]), early, &passed(&[output]));
            b.switch_to_block(early);
            let difference = b.ins().isub(chosen, output);
            let result = b.ins().select(x, sum, difference);
            b.store(result, output, 0);
        });
        assert_eq!(unpack(I64, &kernel.run(8, &[], [3, 4])), [7]);
        assert_eq!(unpack(I64, &kernel.run(8, &[], [0, 4])), [0]);
    }
}

/// One step of a random program: `target = first op second`, or a selection by their comparison.
#[derive(Clone, Copy)]
struct Step {
    operation: usize,
    target: usize,
    first: usize,
    second: usize,
}

/// A loop around a loop, over more vectors, masks and scalars than there are registers.
struct Crowd {
    types: [Type; 2],
    steps: Vec<Step>,
}

const CROWD: usize = 40;
const MASKS: usize = 10;

impl Crowd {
    fn new(ty: Type, random: &mut Random) -> Self {
        let step = |_| Step {
            operation: random.below(BINARY.len() + 4),
            target: random.below(CROWD),
            first: random.below(CROWD),
            second: random.below(CROWD),
        };
        Self {
            types: [ty, I64],
            steps: (0..60).map(step).collect(),
        }
    }

    fn build_round(&self, b: &mut Builder, values: &[Value], steps: &[Step]) -> Vec<Value> {
        let mut values = values.to_vec();
        for (group, ty) in values.chunks_mut(CROWD).zip(self.types) {
            let masks: Vec<_> = (0..MASKS)
                .map(|index| {
                    b.ins()
                        .icmp(IntCC::UnsignedLessThan, group[index], group[index + 1])
                })
                .collect();
            for (index, step) in steps.iter().enumerate() {
                let (first, second, mask) =
                    (group[step.first], group[step.second], masks[index % MASKS]);
                let result = match BINARY.get(step.operation) {
                    Some(&(opcode, _)) => binary(opcode)(b, &[first, second]),
                    None if ty.is_vector() => b.ins().bitselect(mask, first, second),
                    None => b.ins().select(mask, first, second),
                };
                group[step.target] = b.ins().iadd(group[step.target], result);
            }
            group.rotate_left(1);
        }
        values
    }

    fn build(&self, b: &mut Builder, [output, input, outer, inner]: [Value; 4]) {
        let initial: Vec<_> = (0..2 * CROWD)
            .map(|index| b.load(self.types[index / CROWD], input, index * 64))
            .collect();
        let results = b.repeat(outer, &initial, |b, _, values| {
            let values = b.repeat(inner, values, |b, _, values| {
                self.build_round(b, values, &self.steps[..40])
            });
            self.build_round(b, &values, &self.steps[40..])
        });
        for (index, result) in results.into_iter().enumerate() {
            b.store(result, output, index * 64);
        }
    }

    fn model_round(ty: Type, values: &mut [u64], steps: &[Step]) {
        let masks: Vec<_> = (0..MASKS)
            .map(|index| values[index] < values[index + 1])
            .collect();
        for (index, step) in steps.iter().enumerate() {
            let (first, second) = (values[step.first], values[step.second]);
            let selected = if masks[index % MASKS] { first } else { second };
            let result = BINARY
                .get(step.operation)
                .map_or(selected, |(_, model)| model(ty, first, second));
            values[step.target] = truncate(ty, values[step.target].wrapping_add(result));
        }
        values.rotate_left(1);
    }

    fn verify(&self, input: &[u8], output: &[u8], [outer, inner]: [i64; 2]) {
        for (group, ty) in self.types.into_iter().enumerate() {
            for lane in 0..ty.lane_count() as usize {
                let column = |bytes: &[u8]| -> Vec<u64> {
                    bytes
                        .chunks(64)
                        .skip(group * CROWD)
                        .take(CROWD)
                        .map(|slot| unpack(ty, slot)[lane])
                        .collect()
                };
                let mut values = column(input);
                for _ in 0..outer {
                    (0..inner).for_each(|_| Self::model_round(ty, &mut values, &self.steps[..40]));
                    Self::model_round(ty, &mut values, &self.steps[40..]);
                }
                assert_eq!(column(output), values, "{ty} lane {lane}");
            }
        }
    }
}

#[test]
fn nested_loops_under_register_pressure() {
    let mut random = Random::new();
    for (level, ty) in vectors(&[I32, I64]) {
        let crowd = Crowd::new(ty, &mut random);
        let kernel = Kernel::new(level, |b, parameters| crowd.build(b, parameters));
        assert!(kernel.code.spills > 0);
        let input = random.bytes(2 * CROWD * 64);
        for counts in [[0, 0], [1, 0], [2, 3]] {
            crowd.verify(&input, &kernel.run(input.len(), &input, counts), counts);
        }
    }
}

#[test]
fn the_windows_convention_keeps_its_saved_registers() {
    let mut random = Random::new();
    for &level in LEVELS.iter() {
        let crowd = Crowd::new(I32X8, &mut random);
        let kernel = Kernel::of(
            &function_for(CallConv::WindowsFastcall, |b, parameters| {
                crowd.build(b, parameters)
            }),
            level,
        );
        let input = random.bytes(2 * CROWD * 64);
        let mut output = vec![0; input.len()];
        let (mut integers, mut floats) = ([1_u64, 2, 3, 4], [5.0_f64, 6.0]);
        // SAFETY: the code is a Windows function of four integer parameters, and stays within the
        // two buffers. It is given its shadow space on an aligned stack, and every register that
        // its convention lets it change is declared clobbered.
        unsafe {
            std::arch::asm!(
                "sub rsp, 32", "call rax", "add rsp, 32",
                in("rax") kernel.memory.as_ptr(),
                in("rcx") output.as_mut_ptr(), in("rdx") input.as_ptr(), in("r8") 2_i64, in("r9") 3_i64,
                inout("rsi") integers[0], inout("rdi") integers[1], inout("r12") integers[2], inout("r15") integers[3],
                inout("xmm6") floats[0], inout("xmm15") floats[1],
                clobber_abi("sysv64"),
            );
        }
        assert_eq!((integers, floats), ([1, 2, 3, 4], [5.0, 6.0]));
        crowd.verify(&input, &output, [2, 3]);
    }
}

#[test]
fn stack_slots_are_aligned_and_apart() {
    for (&level, size) in LEVELS
        .iter()
        .flat_map(|level| [(level, 64), (level, 40_000)])
    {
        let kernel = Kernel::new(level, |b, [output, input, index, _]| {
            let [small, large] = [(8, 0), (size, 6)].map(|(size, shift)| {
                let slot = b.create_sized_stack_slot(StackSlotData::new(
                    StackSlotKind::ExplicitSlot,
                    size,
                    shift,
                ));
                b.ins().stack_addr(I64, slot, 0)
            });
            let (x, last) = (b.load(I32X4, input, 0), b.ins().iadd(index, large));
            b.store(x, last, 0);
            b.store(x, large, 0);
            b.store(index, small, 0);
            let low_bits = b.integer(63);
            let results = [
                b.load(I64, large, 0),
                b.load(I64, large, size as usize - 8),
                b.load(I64, small, 0),
                b.ins().band(large, low_bits),
            ];
            for (index, result) in results.into_iter().enumerate() {
                b.store(result, output, index * 8);
            }
        });
        let last = u64::from(size) - 16;
        assert_eq!(
            unpack(
                I64,
                &kernel.run(32, &pack(I64, &[11, 22]), [last as i64, 0])
            ),
            [11, 22, last, 0]
        );
    }
}

/// Sums twenty words that are all live at once, which evicts everything else, and then `last`.
fn crowded_sum(b: &mut Builder, input: Value, last: Value) -> Value {
    let words: Vec<_> = (0..20).map(|index| b.load(I64, input, index * 8)).collect();
    let sum = words
        .into_iter()
        .reduce(|sum, word| b.ins().iadd(sum, word));
    b.ins().iadd(sum.unwrap(), last)
}

#[test]
fn a_value_spilled_on_one_path_is_also_spilled_on_a_later_one() {
    for &level in LEVELS.iter() {
        let kernel = Kernel::new(level, |b, [output, input, skips, start]| {
            // A value from a finished loop is stored where it is evicted, not where it is defined.
            let two = b.integer(2);
            let value = b.repeat(two, &[start], |b, _, carried| vec![b.offset(carried[0], 1)])[0];
            let [early, late, join, tail] = [(); 4].map(|()| b.create_block());
            b.ins().brif(skips, late, &[], early, &[]);
            b.switch_to_block(early);
            let sum = crowded_sum(b, input, value);
            b.store(sum, output, 0);
            b.ins().jump(join, &[]);
            b.switch_to_block(join);
            b.store(value, output, 0);
            b.ins().jump(tail, &[]);
            // This arm is laid out after the join that it leads to.
            b.switch_to_block(late);
            b.ins().jump(join, &[]);
            b.switch_to_block(tail);
            let sum = crowded_sum(b, input, value);
            b.store(sum, output, 8);
        });
        for (skips, start) in [(1, 1000), (0, 2000), (1, 3000)] {
            let output = kernel.run(16, &pack(I64, &[1; 20]), [skips, start as i64]);
            assert_eq!(unpack(I64, &output), [start + 2, start + 22]);
        }
    }
}
