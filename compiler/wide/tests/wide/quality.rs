//! The shape of the code in the loops that decide speed.

use cranelift_codegen::ir::condcodes::FloatCC;
use cranelift_codegen::ir::types::{F32, F32X8, F32X16, I32X16, I64};
use cranelift_codegen::ir::{Function, InstBuilder, Type, Value};
use tensorlift_wide::{Code, Intrinsic, compile_checked};

use crate::harness::{AVX2, AVX512, Builder, Kernel, function, pack, runs, unpack};

/// The instructions from the target of the first backward jump to that jump.
fn inner_loop(code: &Code) -> Vec<String> {
    let text = code.disassemble();
    let hex =
        |digits: &str| usize::from_str_radix(digits.trim().trim_end_matches('h'), 16).unwrap();
    let lines: Vec<_> = text
        .lines()
        .map(|line| (hex(&line[..4]), &line[6..]))
        .collect();
    let (head, end) = (lines.iter().filter(|(_, line)| line.starts_with('j')))
        .map(|&(offset, line)| (hex(line.rsplit(' ').next().unwrap()), offset))
        .find(|(target, offset)| target <= offset)
        .unwrap();
    assert_eq!(head % 32, 0, "{text}");
    lines
        .iter()
        .filter(|(offset, _)| (head..=end).contains(offset))
        .map(|(_, line)| line.to_string())
        .collect()
}

fn mnemonics(lines: &[String]) -> String {
    lines
        .iter()
        .map(|line| line.split(' ').next().unwrap())
        .collect::<Vec<_>>()
        .join(" ")
}

/// Sums outer products, `tiles` times over. Each step of the input is its vectors, then its row factors.
fn tile(ty: Type, rows: usize, columns: usize, rotated: bool) -> Function {
    let bytes = ty.bytes() as usize;
    function(|b, [output, input, depth, tiles]| {
        b.repeat(tiles, &[], |b, _, _| {
            let mut initial = vec![b.constant(ty, &vec![0; bytes / 4]); rows * columns];
            initial.push(input);
            let step = |b: &mut Builder, _, carried: &[Value]| {
                let (mut next, pointer) = (carried.to_vec(), carried[rows * columns]);
                let vectors: Vec<_> = (0..columns)
                    .map(|column| b.load(ty, pointer, column * bytes))
                    .collect();
                for (row, sums) in next.chunks_mut(columns).take(rows).enumerate() {
                    let address = b.offset(pointer, (columns * bytes + row * 4) as i64);
                    let factor = b.load(F32, address, 0);
                    let factor = b.ins().splat(ty, factor);
                    for (sum, &vector) in sums.iter_mut().zip(&vectors) {
                        *sum = b.ins().fma(factor, vector, *sum);
                    }
                }
                next[rows * columns] = b.offset(pointer, (columns * bytes + rows * 4) as i64);
                next
            };
            let sums = b.repeat_either(rotated, depth, &initial, step);
            for (index, &sum) in sums[..rows * columns].iter().enumerate() {
                let zero = b.constant(ty, &vec![0; bytes / 4]);
                let result = b.call(Intrinsic::Max, &[sum, zero], ty);
                b.store(result, output, index * bytes);
            }
            Vec::new()
        });
    })
}

#[test]
fn register_tiles_have_no_spills_and_no_moves() {
    let wide = [(6, 4), (12, 2), (14, 2), (8, 3), (9, 3), (28, 1), (5, 5)]
        .map(|shape| (AVX512, F32X16, shape));
    let narrow = [(6, 2), (4, 3), (14, 1)].map(|shape| (AVX2, F32X8, shape));
    for ((level, ty, (rows, columns)), rotated) in wide
        .into_iter()
        .chain(narrow)
        .flat_map(|case| [(case, false), (case, true)])
    {
        let kernel = Kernel::of(&tile(ty, rows, columns, rotated), level);
        let text = kernel.code.disassemble();
        assert!(
            kernel.code.spills == 0 && !text.contains("vmovaps"),
            "{rows} x {columns}\n{text}"
        );
        let broadcasts = if level.avx512 && columns == 1 {
            0
        } else {
            rows
        };
        // Two increments, a comparison and a jump.
        assert_eq!(
            inner_loop(&kernel.code).len(),
            columns + broadcasts + rows * columns + 4,
            "{text}"
        );

        if runs(level) {
            let (width, depth) = (columns * ty.lane_count() as usize, 5);
            let input: Vec<f32> = (0..depth * (width + rows))
                .map(|index| (index * 7 % 11) as f32 - 4.0)
                .collect();
            let expected: Vec<u64> = (0..rows * width)
                .map(|index| {
                    input
                        .chunks(width + rows)
                        .map(|step| step[index % width] * step[width + index / width])
                        .sum::<f32>()
                })
                .map(|sum| if sum > 0.0 { sum.to_bits().into() } else { 0 })
                .collect();
            let input: Vec<u64> = input.iter().map(|x| x.to_bits().into()).collect();
            assert_eq!(
                unpack(
                    ty,
                    &kernel.run(rows * width * 4, &pack(ty, &input), [depth as i64, 2])
                ),
                expected
            );
        }
    }
}

#[test]
fn an_elementwise_loop_folds_addresses_constants_and_masks() {
    let function = function(|b, [output, input, count, tail]| {
        let [half, three, five] = [0.5, 3.0, 5.0].map(|value| {
            let value = b.ins().f32const(value);
            b.ins().splat(F32X16, value)
        });
        let tail = b.call(Intrinsic::FirstLanes, &[tail], I32X16);
        b.repeat(count, &[], |b, index, _| {
            let two = b.ins().iconst(I64, 2);
            let offset = b.ins().ishl(index, two);
            let [source, target] = [input, output].map(|base| b.ins().iadd(base, offset));
            let (x, y) = (b.load(F32X16, source, 0), b.load(F32X16, source, 64));
            b.ins().sqrt(x);
            let (linear, negated) = (b.ins().fadd(y, x), b.ins().fneg(x));
            let square = b.ins().fma(linear, negated, half);
            let (low, high) = (
                b.ins().fcmp(FloatCC::LessThan, three, x),
                b.ins().fcmp(FloatCC::LessThan, x, five),
            );
            let inside = b.ins().band(low, high);
            let inside = b.cast(F32X16, inside);
            let result = b.ins().bitselect(inside, square, x);
            b.effect(Intrinsic::Store, &[target, result, tail]);
            Vec::new()
        });
    });
    let code = compile_checked(&function, AVX512).unwrap();
    assert_eq!(
        mnemonics(&inner_loop(&code)),
        "vmovups vaddps vfnmadd213ps vcmpgt_oqps vcmplt_oqps kandw vblendmps vmovups lea cmp jl",
        "{}",
        code.disassemble()
    );
}

#[test]
fn regular_permutations_take_one_instruction() {
    let cases = [
        (
            "vunpcklps",
            (|i| i / 4 * 4 + i % 4 / 2 + i % 2 * 16) as fn(u64) -> u64,
        ),
        ("vshufps", |i| i / 4 * 4 + i % 2 + i % 4 / 2 * 16),
        ("vshufps", |i| i ^ 1),
        ("vshuff32x4", |i| i ^ 8),
        ("vshuff32x4", |i| i / 4 * 8 + i % 4),
        ("valignd", |i| i + 3),
        ("vbroadcastss", |_| 16),
    ];
    for (expected, index) in cases {
        let function = function(|b, [output, input, ..]| {
            let indices = b.constant(I32X16, &(0..16).map(index).collect::<Vec<_>>());
            let arguments = [b.load(F32X16, input, 0), b.load(F32X16, input, 64), indices];
            let result = b.call(Intrinsic::Permute, &arguments, F32X16);
            b.store(result, output, 0);
        });
        let code = compile_checked(&function, AVX512).unwrap();
        assert!(
            code.disassemble().contains(expected) && code.bytes.len() == code.text_size,
            "{}",
            code.disassemble()
        );
    }
}

/// A convolution's nest: strided rows, a loop over taps around the tile's, and an epilogue that
/// needs more registers of both kinds than there are.
fn crowded_tile(ty: Type, rows: usize, columns: usize, rotated: bool) -> Function {
    let bytes = ty.bytes() as usize;
    function(|b, [output, input, depth, tiles]| {
        let strides: Vec<_> = (0..14).map(|index| b.load(I64, input, index * 8)).collect();
        let scales: Vec<_> = (0..6)
            .map(|index| b.load(ty, input, index * bytes))
            .collect();
        b.repeat_either(rotated, tiles, &[], |b, tile, _| {
            let zeros = vec![b.constant(ty, &vec![0; bytes / 4]); rows * columns];
            let sums = b.repeat_either(rotated, strides[0], &zeros, |b, tap, sums| {
                let [left, right] = [1, 2].map(|index| {
                    let offset = b.ins().imul(tap, strides[index]);
                    b.ins().iadd(input, offset)
                });
                let mut starts = vec![left];
                for row in 1..rows.min(8) {
                    starts.push(b.ins().iadd(starts[row - 1], strides[3]));
                }
                let initial = [sums, &[right]].concat();
                let results = b.repeat_either(rotated, depth, &initial, |b, step, carried| {
                    let (mut next, right) = (carried.to_vec(), carried[rows * columns]);
                    let vectors: Vec<_> = (0..columns)
                        .map(|column| b.load(ty, right, column * bytes))
                        .collect();
                    let four = b.integer(4);
                    let offset = b.ins().imul(step, four);
                    for (row, sums) in next.chunks_mut(columns).take(rows).enumerate() {
                        let address = b.ins().iadd(starts[row % 8], offset);
                        let factor = b.load(F32, address, row / 8 * 256);
                        let factor = b.ins().splat(ty, factor);
                        for (sum, &vector) in sums.iter_mut().zip(&vectors) {
                            *sum = b.ins().fma(factor, vector, *sum);
                        }
                    }
                    next[rows * columns] = b.offset(right, (columns * bytes) as i64);
                    next
                });
                results[..rows * columns].to_vec()
            });
            for (index, &sum) in sums.iter().enumerate() {
                let terms: Vec<_> = scales
                    .iter()
                    .map(|&scale| b.ins().fmul(sum, scale))
                    .collect();
                let result = terms
                    .into_iter()
                    .fold(sum, |result, term| b.ins().fma(result, sum, term));
                let offset = b.ins().imul(tile, strides[index % strides.len()]);
                let address = b.ins().iadd(output, offset);
                b.store(result, address, 0);
            }
            Vec::new()
        });
    })
}

#[test]
fn pressure_around_a_tile_stays_out_of_it() {
    let cases = [
        (AVX512, F32X16, 6, 4),
        (AVX512, F32X16, 8, 3),
        (AVX512, F32X16, 14, 2),
        (AVX2, F32X8, 6, 2),
        (AVX2, F32X8, 4, 3),
    ];
    for ((level, ty, rows, columns), rotated) in cases
        .into_iter()
        .flat_map(|case| [(case, false), (case, true)])
    {
        let code = compile_checked(&crowded_tile(ty, rows, columns, rotated), level).unwrap();
        assert!(code.spills > 0);
        assert_eq!(
            inner_loop(&code).len(),
            columns + rows + rows * columns + 4,
            "{}",
            code.disassemble()
        );
    }
}

#[test]
fn a_cold_block_keeps_its_code_and_its_spills_out_of_the_loop() {
    let function = function(|b, [output, input, count, rarely]| {
        let factors: Vec<_> = (0..8)
            .map(|index| b.load(F32X8, input, index * 32))
            .collect();
        let sums = b.repeat_either(true, count, &factors[..1], |b, _, sums| {
            let sum = factors
                .iter()
                .fold(sums[0], |sum, &factor| b.ins().fadd(sum, factor));
            let [cold, join] = [(); 2].map(|()| b.create_block());
            b.set_cold_block(cold);
            b.ins().brif(rarely, cold, &[], join, &[]);
            b.switch_to_block(cold);
            let crowd: Vec<_> = (0..14)
                .map(|index| b.load(F32X8, input, index * 32))
                .collect();
            for (index, &value) in crowd.iter().enumerate() {
                b.store(value, output, index * 32);
            }
            b.ins().jump(join, &[]);
            b.switch_to_block(join);
            vec![sum]
        });
        b.store(sums[0], output, 0);
    });
    let code = compile_checked(&function, AVX2).unwrap();
    assert!(code.spills > 0);
    assert_eq!(
        mnemonics(&inner_loop(&code)),
        "vaddps ".repeat(8) + "test jne lea cmp jl",
        "{}",
        code.disassemble()
    );
}
