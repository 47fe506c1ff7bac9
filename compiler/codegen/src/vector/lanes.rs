//! Operations that make lanes, move them or combine them.

use cranelift_codegen::ir::{InstBuilder, InstructionData, Opcode, Value, types};
use smallvec::SmallVec;
use tensorlift_graph::{DType, Monoid};
use tensorlift_loops::Dot;
use tensorlift_wide::Intrinsic;

use super::{Emitter, Vector, Word, lane_dtype, lane_type};

/// For each lane of a register, the lane that it comes from, or `None` if any will do.
type Picks = SmallVec<[Option<usize>; 16]>;

impl<'e> Emitter<'e> {
    /// `word` in every lane, wrapped to the lanes of the integer type `dtype`.
    pub fn splat(&'e self, dtype: DType, word: Word) -> Vector<'e> {
        if let Word::Known(value) = word {
            return self.constant(lane_dtype(dtype), value as u64);
        }
        let mut scalar = self.word(word);
        if lane_type(dtype) == types::I32 {
            scalar = self.builder().ins().ireduce(types::I32, scalar);
        }
        self.splat_scalar(dtype, scalar)
    }

    pub(super) fn splat_scalar(&'e self, dtype: DType, scalar: Value) -> Vector<'e> {
        let part = self.builder().ins().splat(self.part_type(dtype), scalar);
        self.vector(dtype, [part])
    }

    /// One lane of a register. A scalar that was only spread over the lanes stays a scalar.
    pub(super) fn lane_of(&self, part: Value, lane: usize) -> Value {
        let mut builder = self.builder();
        let flow = &builder.func.dfg;
        match flow.value_def(part).inst().map(|source| flow.insts[source]) {
            Some(InstructionData::Unary {
                opcode: Opcode::Splat,
                arg,
            }) => arg,
            _ => builder.ins().extractlane(part, lane as u8),
        }
    }

    /// The integers `0..lanes`.
    pub fn lane_numbers(&'e self, dtype: DType, lanes: usize) -> Vector<'e> {
        let width = self.part_lanes(dtype) as u64;
        let firsts = (0..lanes as u64).step_by(width as usize);
        let parts = firsts.map(|first| self.literal(dtype, first..first + width));
        self.vector(dtype, parts)
    }

    /// Lane `i` is lane `pattern[i]` of the registers `sources`, joined end to end.
    pub fn shuffle(&'e self, dtype: DType, sources: &[Value], pattern: &[usize]) -> Vector<'e> {
        let parts = pattern.chunks(self.part_lanes(dtype));
        let parts = parts.map(|pattern| self.shuffle_part(dtype, sources, pattern));
        self.vector(dtype, parts)
    }

    pub(super) fn shuffle_part(&self, dtype: DType, sources: &[Value], pattern: &[usize]) -> Value {
        let width = pattern.len();
        let mut used: SmallVec<[Value; 4]> = SmallVec::new();
        let mut numbers: SmallVec<[usize; 16]> = pattern.iter().map(|lane| lane / width).collect();
        numbers.sort_unstable();
        for number in numbers {
            if !used.contains(&sources[number]) {
                used.push(sources[number]);
            }
        }
        let lanes_from = |source: Value| -> Picks {
            let pick = |lane: &usize| (sources[lane / width] == source).then_some(lane % width);
            pattern.iter().map(pick).collect()
        };
        let (mut result, mut picks) = (used[0], lanes_from(used[0]));
        let in_place = |(lane, pick): (usize, &Option<usize>)| *pick == Some(lane);
        if used.len() == 1 && !picks.iter().enumerate().all(in_place) {
            return self.permute(dtype, result, result, &picks);
        }
        for &source in &used[1..] {
            for (pick, lane) in picks.iter_mut().zip(lanes_from(source)) {
                *pick = pick.or(lane.map(|lane| width + lane));
            }
            result = self.permute(dtype, result, source, &picks);
            for (lane, pick) in picks.iter_mut().enumerate() {
                *pick = pick.and(Some(lane));
            }
        }
        result
    }

    /// A copy of a 128-bit register that Cranelift's allocator does not see through.
    pub fn opaque_copy(&self, part: Value) -> Value {
        if self.is_arm() {
            return self.instruction(Opcode::Bor, &[part, part]);
        }
        // `pshufd` is one of the few SSE instructions whose result is not tied to an operand.
        let bytes = [8, 0].into_iter().flat_map(|first| first..first + 8);
        let swap = |value| self.shuffle_bytes(value, value, bytes.clone());
        self.bitcast(self.type_of(part), swap(swap(part)))
    }

    /// Picks lanes from `a` followed by `b`.
    fn permute(&self, dtype: DType, a: Value, b: Value, picks: &Picks) -> Value {
        let (size, ty) = (lane_dtype(dtype).size(), self.part_type(dtype));
        if self.is_wide() {
            let integer = if size == 4 { DType::I32 } else { DType::I64 };
            let index = |pick: &Option<usize>| pick.map_or(u64::MAX, |lane| lane as u64);
            let indices = self.literal(integer, picks.iter().map(index));
            return self.intrinsic(Intrinsic::Permute, &[a, b, indices], ty);
        }
        let bytes = picks.iter().enumerate().flat_map(|(lane, pick)| {
            let first = pick.unwrap_or(lane) * size;
            (first..first + size).map(|byte| byte as u8)
        });
        self.bitcast(ty, self.shuffle_bytes(a, b, bytes))
    }

    /// Picks 16 bytes from the 128-bit registers `a` followed by `b`.
    pub(super) fn shuffle_bytes(
        &self,
        a: Value,
        b: Value,
        bytes: impl Iterator<Item = u8>,
    ) -> Value {
        // Cranelift has better instructions for a shuffle whose operands are one value.
        let first = self.bitcast(types::I8X16, a);
        let second = if a == b {
            first
        } else {
            self.bitcast(types::I8X16, b)
        };
        let mut builder = self.builder();
        let mask = builder.func.dfg.immediates.push(bytes.collect());
        builder.ins().shuffle(first, second, mask)
    }

    /// The sums of adjacent products of 8- or 16-bit lanes in 128-bit registers, as `i32` lanes.
    ///
    /// Cranelift turns exactly these trees into `pmaddwd` and `sdot`.
    fn narrow_dot(&self, a: Value, b: Value, bytes: bool) -> Value {
        let ty = if bytes { types::I8X16 } else { types::I16X8 };
        let (a, b) = (self.bitcast(ty, a), self.bitcast(ty, b));
        let mut builder = self.builder();
        let a = if bytes && !self.is_arm() {
            [builder.ins().uwiden_low(a), builder.ins().uwiden_high(a)]
        } else {
            [builder.ins().swiden_low(a), builder.ins().swiden_high(a)]
        };
        let b = [builder.ins().swiden_low(b), builder.ins().swiden_high(b)];
        let [low, high] = [0, 1].map(|half| {
            let products = builder.ins().imul(a[half], b[half]);
            if !bytes {
                return products;
            }
            let low = builder.ins().swiden_low(products);
            let high = builder.ins().swiden_high(products);
            builder.ins().iadd_pairwise(low, high)
        });
        builder.ins().iadd_pairwise(low, high)
    }
}

impl<'e> Vector<'e> {
    /// One lane of integers, extended as its type says.
    pub fn extract(self, lane: usize) -> Word {
        if let Some(bits) = self.known_bits() {
            return Word::Known(self.dtype.decode_integer(bits) as i64);
        }
        let width = self.emitter.part_lanes(self.dtype);
        let part = self.parts(lane / width + 1)[lane / width];
        let scalar = self.emitter.lane_of(part, lane % width);
        let mut builder = self.emitter.builder();
        Word::Register(match self.dtype {
            DType::I32 => builder.ins().sextend(types::I64, scalar),
            DType::U32 => builder.ins().uextend(types::I64, scalar),
            _ => scalar,
        })
    }

    /// Whether any lane of this condition is true.
    pub fn any(self) -> Word {
        let merged = self.combine_parts(self.period(), &|a, b| a | b).parts(1)[0];
        Word::Flag(self.emitter.builder().ins().vany_true(merged))
    }

    /// The entry of `table` that each lane's low bits name. Needs a wide target, and as many entries
    /// as a register has lanes.
    pub fn look_up(self, table: impl IntoIterator<Item = f64>) -> Self {
        let (emitter, dtype) = (self.emitter, self.by_width(DType::F32, DType::F64));
        let entries = table.into_iter().map(|entry| dtype.encode(entry));
        let mut table = emitter.vector(dtype, [emitter.literal(dtype, entries)]);
        if self.period() > 1 {
            table = Self::intrinsic(Intrinsic::Hold, [table], dtype);
        }
        Self::intrinsic(Intrinsic::PermuteVariable, [table, self], dtype)
    }

    /// Combines the first `count` registers into one, as a balanced tree.
    fn combine_parts(self, count: usize, combine: &dyn Fn(Self, Self) -> Self) -> Self {
        let vector = |parts: &[Value]| self.emitter.vector(self.dtype, parts.iter().copied());
        let mut parts = self.parts(count);
        while parts.len() > 1 {
            let half = parts.len() / 2;
            let (left, right) = (vector(&parts[..half]), vector(&parts[half..2 * half]));
            let odd = parts.get(2 * half).copied();
            parts = combine(left, right).parts(half);
            parts.extend(odd);
        }
        vector(&parts)
    }

    /// The first `lanes` lanes combined, in every lane.
    pub fn fold(self, monoid: Monoid, lanes: usize) -> Self {
        let emitter = self.emitter;
        let width = emitter.part_lanes(self.dtype);
        let combine = |a: Self, b: Self| match monoid {
            Monoid::Sum => a + b,
            Monoid::Product => a * b,
            Monoid::Min | Monoid::Max => a.extreme_or_second(b, monoid == Monoid::Max),
        };
        let mut result = self.combine_parts(lanes / width, &combine);
        for distance in (0..width.ilog2()).rev().map(|stage| 1 << stage) {
            let partners: Vec<usize> = (0..width).map(|lane| lane ^ distance).collect();
            let swapped = emitter.shuffle(self.dtype, &result.parts(1), &partners);
            result = combine(result, swapped);
        }
        let loses_nan = matches!(monoid, Monoid::Min | Monoid::Max) && !emitter.is_arm();
        if loses_nan && self.dtype.is_float() {
            // One test beside the chain of shuffles is shorter than one at each of its steps.
            let all_ones = emitter.multiply(self.is_nan().any(), Word::Known(-1));
            result = result | emitter.splat(self.by_width(DType::I32, DType::I64), all_ones);
        }
        result
    }

    /// Adds the products of the narrow numbers packed in the lanes of `a` and `b`.
    pub fn add_dot(self, dot: Dot, a: Self, b: Self) -> Self {
        let emitter = self.emitter;
        let intrinsic = match dot {
            Dot::Bytes => Intrinsic::DotBytes,
            Dot::Words => Intrinsic::DotWords,
            Dot::BFloats => Intrinsic::DotBfloats,
        };
        // Only a wide target has the last; any other refuses the call.
        if emitter.is_wide() || dot == Dot::BFloats {
            return Self::intrinsic(intrinsic, [self, a, b], self.dtype);
        }
        Self::zip([self, a, b], self.dtype, |[sum, a, b]| {
            let products = emitter.narrow_dot(a, b, dot == Dot::Bytes);
            emitter.instruction(Opcode::Iadd, &[products, sum])
        })
    }
}
