//! The schedule for sorting: a bitonic network over keys and their positions.
//!
//! Every pass compares the two halves of a line and interleaves the results (Stone's perfect
//! shuffle), so all passes are the same loop over whole vectors.

use tensorlift_graph::{DType, Dim, Scalar, Symbol};
use tensorlift_loops::{Instruction, Register};

use crate::generator::{Generator, Span};
use crate::nest::Nest;
use crate::{Expr, Formula, Id, Store, extent};

/// Keys and positions, each in two copies that the passes alternate between.
struct Lines {
    buffers: [(usize, DType); 2],
    /// A power of two.
    length: Dim,
}

pub(crate) fn generate(
    generator: &mut Generator,
    axes: &[Symbol],
    store: &Store,
    axis: &Symbol,
    descending: bool,
) -> &'static str {
    let key = integer_key(&mut generator.formula, store.value, descending);
    let (count, lanes) = (extent(axis), generator.lanes);
    let others: Vec<&Symbol> = axes.iter().filter(|&other| other != axis).collect();
    let room = (&count * 2).maximum(2 * lanes);
    let buffers = [generator.formula.dtype(key), DType::I32]
        .map(|dtype| (generator.local_buffer(&(&room * 2), dtype), dtype));
    let shape: Vec<Dim> = others.iter().map(|other| extent(other)).collect();
    generator.each_task(&shape, |generator, task| {
        others
            .iter()
            .zip(&task)
            .for_each(|(other, position)| generator.bind(other, position));
        let doublings = || {
            ((2 * lanes).ilog2()..31).map(|power| {
                (
                    1_usize << power,
                    (&count - (1_usize << power)).maximum(0).minimum(1),
                )
            })
        };
        let levels =
            doublings().map(|doubling| doubling.1).sum::<Dim>() + (2 * lanes).ilog2() as usize;
        let half = doublings()
            .map(|(size, needed)| needed * (size / 2 / lanes))
            .sum::<Dim>()
            + 1;
        let levels = generator.opaque(&levels, 32);
        let lines = Lines {
            buffers,
            length: generator.opaque(&half, 1 << 30) * (2 * lanes),
        };

        // The padding has the largest key and the last positions, so it stays at the end.
        let slot = generator.formula.axis(&lines.length);
        let largest = generator.formula.number(f64::INFINITY, buffers[0].1);
        let position = generator
            .formula
            .add(Expr::Index(Dim::from(&slot).into()), DType::I32);
        for (buffer, along, value) in [(0, &slot, largest), (0, axis, key), (1, &slot, position)] {
            copy(
                generator,
                along,
                Store {
                    buffer: buffers[buffer].0,
                    at: Dim::from(along).into(),
                    value,
                },
            );
        }
        generator.repeat(&levels, |generator, stage| {
            generator.repeat(&levels, |generator, pass| {
                exchange(generator, &lines, &levels, &stage, &pass)
            });
        });
        let sorted = generator.formula.load(
            buffers[1].0,
            (&levels * &levels).modulo(2) * &lines.length + axis,
            DType::I32,
        );
        let value = generator.formula.cast(sorted, DType::I64);
        copy(
            generator,
            axis,
            Store {
                value,
                ..store.clone()
            },
        );
    });
    generator.skip_if_empty(std::slice::from_ref(axis));
    "sort"
}

fn copy(generator: &mut Generator, axis: &Symbol, store: Store) {
    Nest::writing(generator, &[], store, axis).run(generator, &[Span::whole(axis)]);
}

/// A signed integer that is in the order wanted.
fn integer_key(formula: &mut Formula, value: Id, descending: bool) -> Id {
    let dtype = formula.dtype(value);
    let (float, signed) = if dtype.size() == 8 {
        (DType::F64, DType::I64)
    } else {
        (DType::F32, DType::I32)
    };
    let [lowest, highest] =
        [f64::NEG_INFINITY, f64::INFINITY].map(|bound| formula.number(bound, signed));
    let key = if dtype.is_float() {
        let value = formula.cast(value, float);
        let magnitude = formula.map(Scalar::Abs, &[value]);
        let above = formula.map(Scalar::Bitcast(signed), &[magnitude]);
        let below = formula.map(Scalar::Neg, &[above]);
        let zero = formula.number(0.0, float);
        let negative = formula.map(Scalar::Less, &[value, zero]);
        let ordered = formula.map(Scalar::Select, &[negative, below, above]);
        let is_number = formula.map(Scalar::Equal, &[value, value]);
        formula.map(Scalar::Select, &[is_number, ordered, highest])
    } else if dtype.is_unsigned() && dtype.size() >= 4 {
        let bits = formula.cast(value, signed);
        formula.map(Scalar::Xor, &[bits, lowest])
    } else {
        formula.cast(value, signed)
    };
    if descending {
        formula.map(Scalar::Not, &[key])
    } else {
        key
    }
}

/// One pass of the stage that makes sorted runs of `2 << stage`. Only its last `stage + 1` passes compare.
fn exchange(generator: &mut Generator, lines: &Lines, levels: &Dim, stage: &Dim, pass: &Dim) {
    let (lanes, half) = (generator.lanes, lines.length.floor_div(2));
    let side = (stage * levels + pass).modulo(2);
    let (from, to) = (&side * &lines.length, (Dim::ONE - &side) * &lines.length);
    // The bit of a pair's number that says whether its run descends. The last stage has none.
    let bit = stage + 1 + pass - levels;
    let bit = generator.opaque(&(&bit + 1).maximum(0), 33);
    let last_stage = (stage + 2 - levels).maximum(0);
    let compares = generator.splat(&bit, DType::Bool);
    let shift = generator.splat(&(bit - 1 + last_stage * 32), DType::I32);
    let pair = generator.formula.axis(&half);
    generator.each_chunk(&Span::whole(&pair), 1, &mut |generator| {
        let mut load = |(buffer, dtype)| {
            [&Dim::ZERO, &half]
                .map(|start| generator.load(buffer, &(&from + start + &pair).into(), dtype))
        };
        let [keys, positions] = lines.buffers.map(&mut load);
        let number = generator
            .formula
            .add(Expr::Index(Dim::from(&pair).into()), DType::I32);
        let number = generator.value(number);
        let shifted = generator.map(Scalar::ShiftRight, &[number, shift]);
        let one = generator.number(1.0, DType::I32, lanes);
        let descends = generator.map(Scalar::And, &[shifted, one]);
        let descends = generator.map(Scalar::Cast(DType::Bool), &[descends]);
        let reversed = is_after(generator, keys, positions);
        let misplaced = generator.map(Scalar::Xor, &[reversed, descends]);
        let swaps = generator.map(Scalar::And, &[misplaced, compares]);
        for ((buffer, dtype), [a, b]) in lines.buffers.into_iter().zip([keys, positions]) {
            let ordered = [[b, a], [a, b]]
                .map(|[swapped, kept]| generator.map(Scalar::Select, &[swaps, swapped, kept]));
            let pattern = (0..2 * lanes)
                .map(|lane| (lane / 2 + lane % 2 * lanes) as u16)
                .collect();
            let woven = generator.vector(
                dtype,
                2 * lanes,
                Instruction::Shuffle {
                    operands: ordered.into(),
                    pattern,
                },
            );
            let bytes = generator.element_address(buffer, &(Dim::from(&pair) * 2 + &to), dtype);
            generator.store_at(&bytes, woven);
        }
    });
}

/// Whether the first of two elements belongs after the second. Positions break ties, which makes the sort stable.
fn is_after(generator: &mut Generator, keys: [Register; 2], positions: [Register; 2]) -> Register {
    let tied = generator.map(Scalar::Equal, &keys);
    let [by_position, by_key] =
        [positions, keys].map(|[a, b]| generator.map(Scalar::Less, &[b, a]));
    generator.map(Scalar::Select, &[tied, by_position, by_key])
}
