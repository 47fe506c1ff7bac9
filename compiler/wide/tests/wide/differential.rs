//! Random structured programs at 128 bits, against Cranelift's own lowering of the same function.

use cranelift_codegen::control::ControlPlane;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{F32X4, I32, I32X4, I64};
use cranelift_codegen::ir::{Function, InstBuilder, Opcode, Type, Value};
use cranelift_codegen::settings::{self, Configurable};
use cranelift_codegen::{Context, isa};
use cranelift_frontend::Variable;
use tensorlift_wide::Code;

use crate::harness::{Builder, Kernel, LEVELS, Random, function};
use crate::integers::{BINARY, binary};

const TYPES: [Type; 2] = [I64, I32X4];
const MEMORY_BYTES: usize = 4096;

struct Generator<'a> {
    random: &'a mut Random,
    /// Scalars, then vectors.
    variables: [Vec<Variable>; 2],
    /// Vector comparisons that dominate the current point.
    masks: Vec<Value>,
    memory: Value,
}

impl Generator<'_> {
    fn pick<T: Copy>(random: &mut Random, items: &[T]) -> T {
        items[random.below(items.len())]
    }

    fn variable(&mut self, kind: usize) -> Variable {
        Self::pick(self.random, &self.variables[kind])
    }

    /// An address in the first kilobyte, so that loads and stores often overlap.
    fn address(&mut self, b: &mut Builder) -> Value {
        let index = b.use_var(self.variable(0));
        let (limit, scale) = (b.integer(7), b.integer(1 << self.random.below(5)));
        let index = b.ins().band(index, limit);
        let offset = b.ins().imul(index, scale);
        b.ins().iadd(self.memory, offset)
    }

    fn operand(&mut self, b: &mut Builder, kind: usize) -> Value {
        let ty = TYPES[kind];
        match self.random.below(10) {
            0 => {
                let bits = self.random.bits() >> self.random.below(64);
                b.constant(ty, &vec![bits; ty.lane_count() as usize])
            }
            1 => {
                let address = self.address(b);
                b.load(ty, address, self.random.below(32))
            }
            _ => b.use_var(self.variable(kind)),
        }
    }

    fn comparison(&mut self, b: &mut Builder, kind: usize) -> Value {
        let [first, second] = [(); 2].map(|()| self.operand(b, kind));
        b.ins()
            .icmp(Self::pick(self.random, IntCC::all()), first, second)
    }

    fn expression(&mut self, b: &mut Builder, kind: usize) -> Value {
        let [x, y] = [(); 2].map(|()| self.operand(b, kind));
        match (self.random.below(8), kind) {
            (0, 0) => {
                let test = self.comparison(b, 0);
                b.ins().select(test, x, y)
            }
            (0 | 1, 1) => {
                let mask = self.comparison(b, 1);
                self.masks.push(mask);
                let mask = Self::pick(self.random, &self.masks);
                b.ins().bitselect(mask, x, y)
            }
            (1, 0) => {
                // An even divisor that is not zero, since Cranelift traps on 0 and -1.
                let (one, two) = (b.integer(1), b.integer(2));
                let y = b.ins().ishl(y, one);
                let y = b.ins().bor(y, two);
                let opcodes = [
                    Opcode::Sdiv,
                    Opcode::Udiv,
                    Opcode::Srem,
                    Opcode::Urem,
                    Opcode::Umulhi,
                ];
                binary(Self::pick(self.random, &opcodes))(b, &[x, y])
            }
            (2, 0) => {
                let vector = self.operand(b, 1);
                let lane = b.ins().extractlane(vector, self.random.below(4) as u8);
                b.ins().sextend(I64, lane)
            }
            (2, 1) => {
                let z = self.operand(b, 1);
                let [x, y, z] = [x, y, z].map(|value| b.ins().fcvt_from_sint(F32X4, value));
                let result = b.ins().fma(x, y, z);
                b.cast(I32X4, result)
            }
            (3, 1) => {
                let scalar = self.operand(b, 0);
                let lane = b.ins().ireduce(I32, scalar);
                b.ins().insertlane(x, lane, self.random.below(4) as u8)
            }
            (4, _) => {
                let count = self.operand(b, 0);
                binary(Self::pick(
                    self.random,
                    &[Opcode::Ishl, Opcode::Ushr, Opcode::Sshr],
                ))(b, &[x, count])
            }
            _ => binary(Self::pick(self.random, &BINARY).0)(b, &[x, y]),
        }
    }

    fn statements(&mut self, b: &mut Builder, depth: usize) {
        let masks = self.masks.len();
        for _ in 0..=self.random.below(12) {
            let kind = self.random.below(2);
            match self.random.below(14) {
                0 if depth < 3 => self.conditional(b, depth + 1),
                1 | 2 if depth < 3 => {
                    let (count, limit) = (self.operand(b, 0), b.integer(3));
                    let count = b.ins().band(count, limit);
                    b.repeat_either(kind == 0, count, &[], |b, _, _| {
                        self.statements(b, depth + 1);
                        Vec::new()
                    });
                }
                3 => {
                    let (value, address) = (self.operand(b, kind), self.address(b));
                    b.store(value, address, self.random.below(32));
                }
                4 => {
                    let [first, second] = [(); 2].map(|()| self.variable(kind));
                    let [x, y] = [first, second].map(|variable| b.use_var(variable));
                    b.def_var(first, y);
                    b.def_var(second, x);
                }
                _ => {
                    // Adding keeps every earlier step visible in the result.
                    let (value, target) = (self.expression(b, kind), self.variable(kind));
                    let old = b.use_var(target);
                    let sum = b.ins().iadd(old, value);
                    b.def_var(target, sum);
                }
            }
        }
        self.masks.truncate(masks);
    }

    fn conditional(&mut self, b: &mut Builder, depth: usize) {
        let [taken, otherwise, join] = [(); 3].map(|()| b.create_block());
        let mut test = self.comparison(b, depth % 2);
        if depth % 2 == 1 {
            test = b.ins().vany_true(test);
        }
        let arms = &[taken, otherwise][..=self.random.below(2)];
        b.ins()
            .brif(test, taken, &[], *arms.get(1).unwrap_or(&join), &[]);
        if self.random.below(4) == 0 {
            b.set_cold_block(taken);
        }
        for &arm in arms {
            b.switch_to_block(arm);
            self.statements(b, depth);
            b.ins().jump(join, &[]);
        }
        b.switch_to_block(join);
    }
}

fn program(random: &mut Random) -> Function {
    function(|b, [output, input, ..]| {
        let mut offsets = (1024..).step_by(16);
        let variables = TYPES.map(|ty| {
            (0..=random.below(48))
                .map(|_| b.declare_var(ty))
                .collect::<Vec<_>>()
        });
        let places: Vec<_> = (variables.iter().zip(TYPES))
            .flat_map(|(variables, ty)| variables.iter().map(move |&variable| (variable, ty)))
            .zip(&mut offsets)
            .collect();
        for &((variable, ty), offset) in &places {
            let value = b.load(ty, input, offset);
            b.def_var(variable, value);
        }
        let mut generator = Generator {
            random,
            variables,
            masks: Vec::new(),
            memory: output,
        };
        generator.statements(b, 0);
        generator.statements(b, 0);
        for ((variable, _), offset) in places {
            let value = b.use_var(variable);
            b.store(value, output, offset);
        }
    })
}

fn by_cranelift(function: Function) -> Kernel {
    let mut target = isa::lookup_by_name("x86_64").unwrap();
    target.enable("x86-64-v3").unwrap();
    target.enable("has_avx").unwrap();
    let target = target
        .finish(settings::Flags::new(settings::builder()))
        .unwrap();
    let mut context = Context::for_function(function);
    let compiled = context
        .compile(&*target, &mut ControlPlane::default())
        .unwrap();
    assert!(compiled.buffer.relocs().is_empty());
    Kernel::place(Code {
        bytes: compiled.code_buffer().to_vec(),
        text_size: 0,
        spills: 0,
        moves: 0,
    })
}

#[test]
fn random_programs_agree_with_cranelift() {
    let mut random = Random::new();
    for case in 0..40 {
        let (function, input) = (program(&mut random), random.bytes(MEMORY_BYTES));
        let reference = by_cranelift(function.clone());
        for &level in LEVELS.iter() {
            let found = Kernel::of(&function, level).run(MEMORY_BYTES, &input, [0; 2]);
            assert!(
                found == reference.run(MEMORY_BYTES, &input, [0; 2]),
                "case {case}, {level:?}\n{function}"
            );
        }
    }
}
