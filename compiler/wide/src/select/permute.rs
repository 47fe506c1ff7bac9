//! Lane permutations. A constant one takes the cheapest instruction that can express it.

use cranelift_codegen::ir::{Type, Value, types};
use iced_x86::Mnemonic::{self, *};
use smallvec::{SmallVec, smallvec};

use super::operand::Bytes;
use super::{Result, Selector, by_width, has_full_lanes, lane_bytes, need, require};
use crate::machine::{Argument, Register};

/// For each 32 bits of the result, which 32 bits of the two sources it takes, if that matters.
type Pattern = SmallVec<[Option<usize>; 16]>;

/// An instruction whose immediate, if it has one, is made of fields that each steer some lanes.
struct Shuffle {
    mnemonic: Mnemonic,
    /// The numbers of 32-bit lanes that it exists for with AVX2 and with AVX-512.
    lanes: [&'static [usize]; 2],
    sources: Sources,
    field_bits: usize,
    /// From a lane and the lane count: which field steers the lane, its source when that field is
    /// zero, and how far each step of the field moves the source.
    steer: fn(usize, usize) -> (usize, usize, usize),
}

#[derive(PartialEq)]
enum Sources {
    One,
    /// Only the low 128 bits of one source are named.
    Low,
    Two,
    /// The second source is written first.
    Reversed,
    /// Only the low 128 bits of the second source are named, and the immediate is 1.
    Inserted,
}

const ANY: [&[usize]; 2] = [&[4, 8], &[4, 8, 16]];
const WIDE: [&[usize]; 2] = [&[8], &[8, 16]];

const fn shuffle(
    mnemonic: Mnemonic,
    lanes: [&'static [usize]; 2],
    sources: Sources,
    field_bits: usize,
    steer: fn(usize, usize) -> (usize, usize, usize),
) -> Shuffle {
    Shuffle {
        mnemonic,
        lanes,
        sources,
        field_bits,
        steer,
    }
}

/// Cheapest first: blends, then shuffles within 128 bits, then across them.
const SHUFFLES: &[Shuffle] = &[
    shuffle(Vblendps, [&[4, 8], &[]], Sources::Two, 1, |i, n| (i, i, n)),
    shuffle(Vshufps, ANY, Sources::Two, 2, |i, n| {
        (i % 4, i % 4 / 2 * n + i / 4 * 4, 1)
    }),
    shuffle(Vunpcklps, ANY, Sources::Two, 0, |i, n| {
        (0, i % 2 * n + i / 4 * 4 + i % 4 / 2, 0)
    }),
    shuffle(Vunpckhps, ANY, Sources::Two, 0, |i, n| {
        (0, i % 2 * n + i / 4 * 4 + i % 4 / 2 + 2, 0)
    }),
    shuffle(Vshufpd, ANY, Sources::Two, 1, |i, n| {
        (i / 2, i % 4 / 2 * n + i / 4 * 4 + i % 2, 2)
    }),
    shuffle(Vbroadcastss, WIDE, Sources::Low, 0, |_, _| (0, 0, 0)),
    shuffle(Vbroadcastsd, WIDE, Sources::Low, 0, |i, _| (0, i % 2, 0)),
    shuffle(Vinsertf128, [&[8], &[8]], Sources::Inserted, 0, |i, n| {
        (0, i / 4 * n + i % 4, 0)
    }),
    shuffle(Vperm2f128, [&[8], &[]], Sources::Two, 2, |i, _| {
        (i / 4 * 2, i % 4, 4)
    }),
    shuffle(Vshuff32x4, [&[], &[8]], Sources::Two, 1, |i, n| {
        (i / 4, i / 4 * n + i % 4, 4)
    }),
    shuffle(Vshuff32x4, [&[], &[16]], Sources::Two, 2, |i, n| {
        (i / 4, i / 8 * n + i % 4, 4)
    }),
    shuffle(Vpermpd, WIDE, Sources::One, 2, |i, _| {
        (i % 8 / 2, i / 8 * 8 + i % 2, 2)
    }),
    shuffle(Valignd, [&[], &[4]], Sources::Reversed, 2, |i, _| (0, i, 1)),
    shuffle(Valignd, [&[], &[8]], Sources::Reversed, 3, |i, _| (0, i, 1)),
    shuffle(Valignd, [&[], &[16]], Sources::Reversed, 4, |i, _| {
        (0, i, 1)
    }),
];

impl Shuffle {
    /// The immediate that gives `pattern`, comparing sources modulo `span`.
    fn immediate(&self, pattern: &[Option<usize>], span: usize) -> Option<i64> {
        // For each field, the set of values that suit every lane so far.
        let mut allowed = [u16::MAX; 8];
        for (lane, wanted) in pattern.iter().enumerate() {
            let Some(wanted) = wanted else { continue };
            let (field, first, step) = (self.steer)(lane, pattern.len());
            allowed[field] &= (0..1 << self.field_bits)
                .filter(|value| (first + step * value) % span == wanted % span)
                .fold(0, |set, value| set | 1 << value);
            if allowed[field] == 0 {
                return None;
            }
        }
        let fields = allowed.iter().enumerate();
        Some(
            fields
                .map(|(field, set)| i64::from(set.trailing_zeros()) << (field * self.field_bits))
                .sum(),
        )
    }
}

impl Selector<'_> {
    pub(super) fn permute(
        &mut self,
        ty: Type,
        sources: [Value; 2],
        indices: Value,
    ) -> Result<Register> {
        require(has_full_lanes(ty) && sources.iter().all(|&source| self.type_of(source) == ty))?;
        require(self.type_of(indices).as_int() == ty.as_int())?;
        need(self.constant_bytes(indices).is_some(), "constant indices")?;
        let parts = lane_bytes(ty) as usize / 4;
        let mut pattern = Pattern::new();
        for index in self
            .constant_bytes(indices)
            .unwrap_or_default()
            .chunks(parts * 4)
        {
            let matters = index[index.len() - 1] < 0x80;
            let lane = usize::from(index[0]);
            let in_range =
                lane < 2 * ty.lane_count() as usize && index[1..].iter().all(|&byte| byte == 0);
            need(in_range || !matters, "indices within its two sources")?;
            pattern.extend((0..parts).map(|part| matters.then_some(lane * parts + part)));
        }
        let lanes = pattern.len();
        let only = |source: usize| {
            pattern
                .iter()
                .flatten()
                .all(|wanted| wanted / lanes == source)
        };
        if let Some(source) = (0..2).find(|&source| only(source) || sources[0] == sources[1]) {
            let source = self.register(sources[source]);
            return Ok(self.permute_one(source, &pattern));
        }
        let sources = sources.map(|source| self.register(source));
        Ok(self.permute_two(sources, &pattern))
    }

    /// Emits the first entry of [`SHUFFLES`] that gives `pattern`, with the sources in either order.
    fn shuffle(&mut self, [a, b]: [Register; 2], pattern: &Pattern) -> Option<Register> {
        let lanes = pattern.len();
        let span = if a == b { lanes } else { 2 * lanes };
        let swapped: Pattern = pattern
            .iter()
            .map(|wanted| wanted.map(|wanted| wanted ^ lanes))
            .collect();
        let level = usize::from(self.features.avx512);
        let (shuffle, [first, second], immediate) = (SHUFFLES.iter())
            .filter(|shuffle| shuffle.lanes[level].contains(&lanes))
            .find_map(|shuffle| {
                [(pattern, [a, b]), (&swapped, [b, a])]
                    .into_iter()
                    .find_map(|(pattern, sources)| {
                        Some((shuffle, sources, shuffle.immediate(pattern, span)?))
                    })
            })?;
        let mut inputs: SmallVec<[Argument; 3]> = match shuffle.sources {
            Sources::One => smallvec![first.into()],
            Sources::Low => smallvec![first.sized(16).into()],
            Sources::Two => smallvec![first.into(), second.into()],
            Sources::Reversed => smallvec![second.into(), first.into()],
            Sources::Inserted => smallvec![first.into(), second.sized(16).into(), 1.into()],
        };
        if shuffle.field_bits > 0 {
            inputs.push(immediate.into());
        }
        Some(self.vector_op(shuffle.mnemonic, a.bytes, &inputs))
    }

    fn permute_one(&mut self, source: Register, pattern: &Pattern) -> Register {
        let lanes = pattern.len();
        let stays_within = |size: usize| {
            let mut moves = pattern.iter().enumerate();
            moves.all(|(lane, wanted)| {
                wanted.is_none_or(|wanted| wanted % lanes / size == lane / size)
            })
        };
        if stays_within(1) {
            return source;
        }
        if let Some(result) = self.shuffle([source; 2], pattern) {
            return result;
        }
        if stays_within(4) {
            let indices = self.pooled(&index_bytes(pattern));
            return self.binary(Vpermilps, source, indices);
        }
        let indices = self.load_constant(&index_bytes(pattern));
        self.binary(Vpermps, indices, source)
    }

    fn permute_two(&mut self, sources: [Register; 2], pattern: &Pattern) -> Register {
        if let Some(result) = self.shuffle(sources, pattern) {
            return result;
        }
        if self.features.avx512 {
            let indices = self.load_constant(&index_bytes(pattern));
            return self.modify(Vpermi2ps, indices, arguments![sources[0], sources[1]]);
        }
        let lanes = pattern.len();
        let [first, second] = [0, 1].map(|source| {
            let own = pattern
                .iter()
                .map(|wanted| wanted.filter(|wanted| wanted / lanes == source));
            self.permute_one(sources[source], &own.collect())
        });
        let from_second = pattern.iter().rev().fold(0, |bits, &wanted| {
            bits << 1 | i64::from(wanted >= Some(lanes))
        });
        self.vector_op(
            Vblendps,
            first.bytes,
            arguments![first, second, from_second],
        )
    }

    pub(super) fn permute_variable(
        &mut self,
        ty: Type,
        x: Value,
        indices: Value,
    ) -> Result<Register> {
        require(
            has_full_lanes(ty) && self.type_of(x) == ty && self.type_of(indices) == ty.as_int(),
        )?;
        let (x, mut indices) = (self.register(x), self.register(indices));
        let long = lane_bytes(ty) == 8;
        if long && (ty.bytes() == 16 || !self.features.avx512) {
            indices = self.binary(Vpaddq, indices, indices);
        }
        if ty.bytes() == 16 {
            // `vpermilpd` reads bit 1 of an index.
            return Ok(self.binary(by_width(ty, [Vpermilps, Vpermilpd]), x, indices));
        }
        if long && !self.features.avx512 {
            // Lane `i` is the 32-bit lanes `2 * i` and `2 * i + 1`.
            let doubled = self.binary(Vpshufd, indices, 0b1010_0000);
            let upper = self.pooled_splat(types::I64X4, 1 << 32);
            let indices = self.binary(Vpor, doubled, upper);
            return Ok(self.binary(Vpermps, indices, x));
        }
        Ok(self.binary(by_width(ty, [Vpermps, Vpermpd]), indices, x))
    }
}

fn index_bytes(pattern: &Pattern) -> Bytes {
    pattern
        .iter()
        .flat_map(|wanted| (wanted.unwrap_or(0) as u32).to_le_bytes())
        .collect()
}
