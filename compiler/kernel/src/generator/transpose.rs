//! Moves several strided vectors at once, as contiguous rows that are transposed in registers.

use tensorlift_graph::Dim;
use tensorlift_loops::{Access, Register, Statement};

use super::Generator;
use crate::cost::SHORT_STRIDE;
use crate::{Expr, Id, Position};

impl Generator {
    /// The values of `ids`, if they load neighbouring elements and this way is the cheaper one.
    /// Only the first `wanted` of them are read, and the others hold anything.
    pub fn load_transposed(&mut self, ids: &[Id], wanted: &Dim) -> Option<Vec<Register>> {
        let lanes = self.lanes;
        let chunk = self
            .scope
            .chunk
            .clone()
            .filter(|chunk| chunk.width == lanes)?;
        let Expr::Load { buffer, at } = self.formula[ids[0]].clone() else {
            return None;
        };
        let gathering = ids.len() as f64 * self.access_cycles(&at, Some(&chunk.axis));
        let follows = |(step, &id): (usize, &Id)| {
            let at = (&at.value + step).into();
            self.formula[id] == Expr::Load { buffer, at }
        };
        ((2..=lanes).contains(&ids.len()) && ids.iter().enumerate().all(follows)).then_some(())?;

        let (dtype, ways) = (self.formula.dtype(ids[0]), ids.len());
        let count = chunk.partial.map_or(lanes.into(), |partial| partial.0);
        let is_dense =
            wanted.as_usize() == Some(ways) && at.value.slope(&chunk.axis) == Some(ways.into());
        if ways <= SHORT_STRIDE && is_dense {
            // The rows follow each other, so one run holds them all.
            let (bytes, mask) = (
                self.chunk_address(buffer, &at, dtype),
                self.first_lanes(&(count * ways), lanes * ways),
            );
            let run = self.load_at(&bytes, dtype, lanes * ways, mask);
            let column = |first| self.shuffle(&[run], (0..lanes).map(|lane| lane * ways + first));
            return Some((0..ways).map(column).collect());
        }
        (self.transposing_cycles(ways) < gathering).then_some(())?;
        let mask = self.first_lanes(&self.resolve(wanted), lanes);
        let mut rows = vec![None; lanes];
        let present = count.bounds().1.clamp(1, lanes as i64) as usize;
        for (row, loaded) in rows[..present].iter_mut().enumerate() {
            let lane = (&count - 1).minimum(row) + Dim::from(&chunk.axis);
            let bytes = self.element_address(buffer, &at.value.with(&chunk.axis, &lane), dtype);
            *loaded = Some(self.load_at(&bytes, dtype, lanes, mask));
        }
        // The rounds may come in any order. This one keeps the fewest vectors in use.
        let mut bits: Vec<usize> = (0..lanes.ilog2()).map(|power| 1 << power).collect();
        if ids.len() < present {
            bits.reverse();
        }
        bits.into_iter()
            .for_each(|bit| self.swap_bit(&mut rows, bit));
        rows.into_iter().take(ids.len()).collect()
    }

    /// Stores the lanes of `values` in turn, side by side from `first` on.
    pub fn store_woven(&mut self, buffer: usize, first: &Position, values: &[Register]) {
        let (width, ways, dtype) = (self.width(), values.len(), self.shape(values[0]).0);
        let values: Vec<Register> = values
            .iter()
            .map(|&value| self.widen(value, width))
            .collect();
        let value = self.shuffle(
            &values,
            (0..width * ways).map(|lane| lane % ways * width + lane / ways),
        );
        let partial = self
            .scope
            .chunk
            .as_ref()
            .and_then(|chunk| chunk.partial.clone());
        let mask = partial.and_then(|(count, _)| self.first_lanes(&(count * ways), width * ways));
        let bytes = self.element_address(buffer, &first.value, dtype);
        let (address, access) = (self.address(&bytes), Access::Contiguous);
        self.push(Statement::Store {
            value,
            address,
            access,
            mask,
        });
    }

    /// Swaps one bit of the row's number with the same bit of the lane's. Absent rows may hold anything.
    fn swap_bit(&mut self, rows: &mut [Option<Register>], bit: usize) {
        let lanes = self.lanes;
        for low in (0..lanes).filter(|row| row & bit == 0) {
            let (Some(first), second) = (rows[low], rows[low | bit]) else {
                continue;
            };
            for side in [0, bit]
                .into_iter()
                .filter(|&side| side != 0 || second.is_some())
            {
                let pick = |lane| (lane & !bit | side) + if lane & bit == 0 { 0 } else { lanes };
                let pair = [first, second.unwrap_or(first)];
                rows[low | side] = Some(self.shuffle(&pair, (0..lanes).map(pick)));
            }
        }
    }
}
