//! Sine, cosine and tangent.

use std::f64::consts::{FRAC_2_PI, FRAC_PI_2};

use cranelift_codegen::ir::Opcode;
use cranelift_codegen::ir::condcodes::IntCC;
use tensorlift_graph::DType;

use super::coefficients::{COS, HALF_PI, HALF_PI_SHORT, SIN, TAN, TWO_OVER_PI};
use super::{Whole, two_to};
use crate::vector::{Emitter, Pointer, Span, Vector, Word};

/// `|x|` as a count of quarter turns, in the low bits of integers, and a rest within about `pi / 4`.
fn reduce(x: Vector<'_>) -> [Vector<'_>; 2] {
    let a = x.abs();
    let (half_pi, limit) = if x.emitter.has_fma() {
        (HALF_PI, x.by_width(two_to(17), two_to(30)))
    } else {
        (HALF_PI_SHORT, x.by_width(6400.0, two_to(20)))
    };
    let turns = Whole::nearest(a, FRAC_2_PI, 0);
    let usual = [turns.bits, half_pi.subtract_from(a, turns.value)];
    if x.interval.is_inside(-limit, limit) {
        return usual;
    }
    let huge = a.greater(limit);
    huge.rarely(usual, || {
        let [turns, rest] = reduce_huge(a.convert(DType::F64));
        // The product is NaN for an infinity, and otherwise zero.
        let rest = a.mul_add(0.0, rest.convert(x.dtype));
        let turns = turns.convert(usual[0].dtype);
        [huge.select(turns, usual[0]), huge.select(rest, usual[1])]
    })
}

/// Payne and Hanek's reduction of positive `f64`. It loops over the lanes, to keep the code short.
fn reduce_huge(a: Vector<'_>) -> [Vector<'_>; 2] {
    let emitter = a.emitter;
    let lanes = a.period_lanes();
    let table = emitter.workspace(size_of_val(TWO_OVER_PI) + 16 * lanes);
    for (index, &bits) in (0..).zip(TWO_OVER_PI) {
        emitter.store_word(table.offset(8 * index), Word::Known(bits as i64));
    }
    let [highs, lows] = [0, lanes].map(|skip| table.offset(8 * (TWO_OVER_PI.len() + skip) as i64));
    emitter.store(a, Span::contiguous(DType::F64, highs), lanes, None);
    emitter.counted_loop(Word::Known(0), Word::Known(8 * lanes as i64), 8, |offset| {
        let [high, low] = [highs, lows].map(|list| emitter.advance(list, offset));
        let product = quarter_turns(emitter, emitter.load_word(high), table);
        emitter.store_word(high, product[0]);
        emitter.store_word(low, product[1]);
    });
    let load = |list| emitter.load(Span::contiguous(DType::U64, list), lanes, None);
    let (high, low) = (load(highs), load(lows));
    let turns = (high + (1 << 61)) >> 62;
    let fraction = (high - (turns << 62)).signed().convert(DType::F64);
    let fraction = low.convert(DType::F64).mul_add(two_to(-64), fraction);
    [turns, fraction * (FRAC_PI_2 * two_to(-62))]
}

/// The `f64` with these bits times `2 / pi`, modulo 4, in two words with 126 bits after the point.
fn quarter_turns(emitter: &Emitter<'_>, bits: Word, table: Pointer) -> [Word; 2] {
    let with =
        |opcode, word, constant| emitter.word_instruction(opcode, word, Word::Known(constant));
    let fraction = with(Opcode::Band, bits, (1 << 52) - 1);
    let mantissa = with(Opcode::Bor, fraction, 1 << 52);
    // Bits of the table before this one only add whole turns. The clamp serves lanes that are not huge.
    let first = with(Opcode::Iadd, with(Opcode::Ushr, bits, 52), 62 - 1075);
    let first = emitter.clamp(first, 0, 64 * (TWO_OVER_PI.len() as i64 - 3) - 1);
    let start = emitter.advance(table, with(Opcode::Ishl, with(Opcode::Ushr, first, 6), 3));
    let left = with(Opcode::Band, first, 63);
    let right = with(Opcode::Bxor, left, 63);
    let words = [0, 8, 16, 24].map(|offset| emitter.load_word(start.offset(offset)));
    let window = [0, 1, 2].map(|index| {
        let upper = emitter.word_instruction(Opcode::Ishl, words[index], left);
        let halved = with(Opcode::Ushr, words[index + 1], 1);
        emitter.add(upper, emitter.word_instruction(Opcode::Ushr, halved, right))
    });
    let [high, middle] = [0, 1].map(|index| emitter.multiply(mantissa, window[index]));
    let overflow = |index: usize| emitter.word_instruction(Opcode::Umulhi, mantissa, window[index]);
    let low = emitter.add(middle, overflow(2));
    let carry = emitter.compare_words(IntCC::UnsignedLessThan, low, middle);
    [emitter.add(emitter.add(high, overflow(1)), carry), low]
}

/// The sine of `turns` quarter turns plus `rest`.
fn sine<'e>(turns: Vector<'e>, rest: Vector<'e>) -> Vector<'e> {
    let square = rest * rest;
    let (sine, cosine) = (
        SIN.odd_at(rest, square),
        COS.at(square).mul_add(square, 1.0),
    );
    (turns & 1).equal(0).select(sine, cosine) ^ ((turns & 2) << (rest.bits() - 2))
}

pub(crate) fn sin(x: Vector<'_>) -> Vector<'_> {
    let [turns, rest] = reduce(x);
    sine(turns, rest) ^ (x & -0.0)
}

pub(crate) fn cos(x: Vector<'_>) -> Vector<'_> {
    let [turns, rest] = reduce(x);
    sine(turns + 1, rest)
}

pub(crate) fn tan(x: Vector<'_>) -> Vector<'_> {
    let [turns, rest] = reduce(x);
    let tangent = TAN.odd_at(rest, rest * rest);
    (turns & 1).equal(0).select(tangent, x.like(-1.0) / tangent) ^ (x & -0.0)
}
