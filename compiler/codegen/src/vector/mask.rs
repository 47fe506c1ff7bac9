//! Masks that choose the first few lanes of a vector.

use cranelift_codegen::ir::Value;
use tensorlift_graph::DType;
use tensorlift_wide::Intrinsic;

use super::{Emitter, Vector, Word, lane_dtype};

/// Which lanes of one register a mask chooses.
#[derive(Clone, Copy)]
pub(super) enum Cover {
    Nothing,
    Everything,
    /// The lanes below `count`, which `condition` marks. A count that is not known may be out of range.
    First {
        count: Word,
        condition: Value,
    },
}

/// A mask, resolved for each register. Like a vector, it repeats.
pub(crate) struct Mask {
    /// For lanes of 32 bits, then for lanes of 64. The back ends drop what is not used.
    covers: [Vec<Cover>; 2],
}

impl Mask {
    /// What `mask` chooses of register `part` in a vector of `dtype`. No mask chooses everything.
    pub(super) fn cover(mask: Option<&Mask>, dtype: DType, part: usize) -> Cover {
        mask.map_or(Cover::Everything, |mask| {
            let covers = &mask.covers[lane_dtype(dtype).size() / 8];
            covers[part % covers.len()]
        })
    }
}

impl<'e> Emitter<'e> {
    /// The mask of the first `count` of `lanes` lanes.
    pub fn first_lanes(&'e self, count: Word, lanes: usize) -> Mask {
        let covers = [DType::I32, DType::I64].map(|dtype| {
            let firsts = (0..lanes).step_by(self.part_lanes(dtype));
            // A count near the least `i64` must not wrap when a register's position is taken from it.
            let count = match firsts.len() {
                1 => count,
                _ => self.clamp(count, 0, lanes as i64),
            };
            let rest = |first: usize| self.add(count, Word::Known(-(first as i64)));
            firsts.map(|first| self.cover(dtype, rest(first))).collect()
        });
        Mask { covers }
    }

    /// The first `count` lanes of one register of `dtype`.
    pub(super) fn cover(&'e self, dtype: DType, count: Word) -> Cover {
        let width = self.part_lanes(dtype);
        let integer = match lane_dtype(dtype).size() {
            4 => DType::I32,
            _ => DType::I64,
        };
        let condition = match count {
            Word::Known(..=0) => return Cover::Nothing,
            Word::Known(count) if count >= width as i64 => return Cover::Everything,
            _ if self.is_wide() => {
                let ty = self.part_type(integer);
                self.intrinsic(Intrinsic::FirstLanes, &[self.word(count)], ty)
            }
            Word::Known(count) => {
                let chosen = |lane| if lane < count { u64::MAX } else { 0 };
                self.literal(integer, (0..width as i64).map(chosen))
            }
            _ => {
                let limit = self.splat(integer, self.clamp(count, 0, width as i64));
                self.lane_numbers(integer, width).less(limit).parts(1)[0]
            }
        };
        Cover::First { count, condition }
    }
}

impl Vector<'_> {
    /// Of the first `lanes` lanes, these where `mask` chooses them, and the rest from `otherwise`.
    pub fn blend(self, mask: &Mask, otherwise: Self, lanes: usize) -> Self {
        let Vector { emitter, dtype, .. } = self;
        let integer = self.by_width(DType::I32, DType::I64);
        let pairs = self.registers(lanes).into_iter();
        let pairs = pairs.zip(otherwise.registers(lanes)).enumerate();
        let parts = pairs.map(
            |(part, (a, b))| match Mask::cover(Some(mask), dtype, part) {
                Cover::Nothing => b,
                Cover::Everything => a,
                Cover::First { condition, .. } => {
                    let [a, b] = [a, b].map(|part| emitter.vector(dtype, [part]));
                    emitter.vector(integer, [condition]).select(a, b).parts(1)[0]
                }
            },
        );
        emitter.vector(dtype, parts)
    }
}
