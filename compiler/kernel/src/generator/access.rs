//! Loads and stores of the present chunk, in the cheapest form that its addresses allow.

use tensorlift_graph::{DType, Dim, Scalar, Symbol};
use tensorlift_loops::{Access, Instruction, Kind, Locality, Register, Statement};

use super::Generator;
use super::integers::{index_dtype, split_varying};
use crate::{Expr, Id, Position};

pub(crate) const CACHE_LINE: usize = 64;

/// How far ahead of a stream to fetch, in bytes.
const STREAM_DISTANCE: usize = 2048;

/// How the lanes' elements lie, from the one at an offset.
enum Spread {
    Stride(Dim),
    Offsets(Register),
}

impl Generator {
    /// The position's value with the lookups that are equal in all lanes filled in, and the
    /// vectors of the other lookups.
    fn look_up(&mut self, at: &Position) -> (Dim, Vec<(Symbol, Register)>) {
        let (mut value, mut varying) = (at.value.clone(), Vec::new());
        for (symbol, id) in &at.lookups {
            let index = self.value(*id);
            if self.varies(*id) {
                let dtype = self.shape(index).0;
                let [low, high] =
                    [&Dim::ZERO, symbol.highest()].map(|bound| self.splat(bound, dtype));
                let raised = self.map(Scalar::Max, &[index, low]);
                varying.push((symbol.clone(), self.map(Scalar::Min, &[raised, high])));
            } else {
                let raw = self.formula.symbol(i64::MIN, i64::MAX.into());
                let register = self.define(
                    Kind::Integer,
                    Instruction::Extract {
                        vector: index,
                        lane: 0,
                    },
                );
                self.symbols.insert(raw.clone(), (register, self.depth()));
                let clamped = Dim::from(&raw).maximum(0).minimum(symbol.highest());
                value = value.with(symbol, &self.opaque(&clamped, symbol.highest() + 1));
            }
        }
        (value, varying)
    }

    /// The lane axis as a vector, if `dim` depends on it.
    fn lane_positions(&mut self, dim: &Dim) -> Option<(Symbol, Register)> {
        let axis = self
            .scope
            .chunk
            .as_ref()
            .map(|chunk| chunk.axis.clone())
            .filter(|axis| dim.mentions(axis))?;
        let dtype = index_dtype(&Dim::from(&axis));
        let first = self.splat(&Dim::from(&axis), dtype);
        let numbers = self.vector(dtype, self.width(), Instruction::LaneNumbers);
        Some((axis, self.map(Scalar::Add, &[first, numbers])))
    }

    /// A position as a number.
    pub(super) fn index(&mut self, at: &Position, dtype: DType) -> Register {
        let (value, mut varying) = self.look_up(at);
        varying.extend(self.lane_positions(&value));
        if varying.is_empty() {
            return self.splat(&value, dtype);
        }
        let exact = self.integer_lanes(&value, &varying, index_dtype(&value));
        self.map(Scalar::Cast(dtype), &[exact])
    }

    fn spread(&mut self, at: &Position) -> (Dim, Spread) {
        let (mut value, mut varying) = self.look_up(at);
        let stride = self
            .scope
            .chunk
            .as_ref()
            .map_or(Some(Dim::ZERO), |chunk| value.slope(&chunk.axis));
        if let Some(stride) = stride.clone().filter(|_| varying.is_empty()) {
            return (value, Spread::Stride(self.resolve(&stride)));
        }
        let moving = self
            .scope
            .chunk
            .as_ref()
            .filter(|_| stride.is_some_and(|stride| stride != 0));
        if let Some(axis) = moving.map(|chunk| chunk.axis.clone()) {
            // Offsets from the first lane fit the 32 bits of a hardware gather, however long the axis is.
            let lane = self.formula.symbol(0, (self.width() - 1).into());
            value = value.with(&axis, &(Dim::from(&axis) + &lane));
            varying.push((
                lane,
                self.vector(DType::I32, self.width(), Instruction::LaneNumbers),
            ));
        } else {
            varying.extend(self.lane_positions(&value));
        }
        let (lanewise, shared) = split_varying(&value, varying.iter().map(|bound| &bound.0));
        (
            shared,
            Spread::Offsets(self.integer_lanes(&lanewise, &varying, index_dtype(&lanewise))),
        )
    }

    fn access(&mut self, spread: &Spread, dtype: DType) -> Access {
        match spread {
            Spread::Stride(stride) if *stride == 0 => Access::Uniform,
            Spread::Stride(stride) if *stride == 1 => Access::Contiguous,
            Spread::Stride(stride) => Access::Strided(self.evaluate(&(stride * dtype.size()))),
            Spread::Offsets(offsets) => Access::Indexed(*offsets),
        }
    }

    pub fn mask(&self) -> Option<Register> {
        self.scope
            .chunk
            .as_ref()?
            .partial
            .as_ref()
            .map(|partial| partial.1)
    }

    fn load_from(&mut self, bytes: &Dim, access: Access, dtype: DType) -> Register {
        let (lanes, mask) = if access == Access::Uniform {
            (self.lanes, None)
        } else {
            (self.width(), self.mask())
        };
        let address = self.address(bytes);
        self.vector(
            dtype,
            lanes,
            Instruction::Load {
                address,
                access,
                mask,
            },
        )
    }

    pub fn load(&mut self, buffer: usize, at: &Position, dtype: DType) -> Register {
        let (offset, spread) = self.spread(at);
        let bytes = self.element_address(buffer, &offset, dtype);
        if let Spread::Stride(stride) = &spread
            && stride.as_constant().is_none()
            && stride.is_below(&2.into())
        {
            // A symbolic extent that may be 1 is broadcast by a stride of 0.
            let nothing = self.number(0.0, dtype, self.width());
            let (result, condition) = (self.variable(nothing), self.evaluate(stride));
            self.branch(condition, &mut |this, contiguous| {
                let loaded = this.load_from(
                    &bytes,
                    if contiguous {
                        Access::Contiguous
                    } else {
                        Access::Uniform
                    },
                    dtype,
                );
                let loaded = this.widen(loaded, this.width());
                this.assign(result, loaded);
            });
            return self.read(result);
        }
        let access = self.access(&spread, dtype);
        self.fetch_ahead(buffer, &bytes, access, dtype);
        self.load_from(&bytes, access, dtype)
    }

    pub fn store(&mut self, buffer: usize, at: &Position, value: Register) {
        let dtype = self.shape(value).0;
        let (offset, spread) = self.spread(at);
        let bytes = self.element_address(buffer, &offset, dtype);
        let access = self.access(&spread, dtype);
        let (value, mask) = if access == Access::Uniform {
            (value, None)
        } else {
            (self.widen(value, self.width()), self.mask())
        };
        self.fetch_ahead(buffer, &bytes, access, dtype);
        let address = self.address(&bytes);
        self.push(Statement::Store {
            value,
            address,
            access,
            mask,
        });
    }

    /// Stores all lanes of `value`, whatever the present chunk is.
    pub fn store_at(&mut self, bytes: &Dim, value: Register) {
        let address = self.address(bytes);
        self.push(Statement::Store {
            value,
            address,
            access: Access::Contiguous,
            mask: None,
        });
    }

    fn fetch_ahead(&mut self, buffer: usize, bytes: &Dim, access: Access, dtype: DType) {
        if self.streaming && access == Access::Contiguous && !self.is_local(buffer) {
            self.prefetch(
                &(bytes + STREAM_DISTANCE),
                self.width() * dtype.size(),
                Locality::L1,
            );
        }
    }

    /// Fetches `length` bytes.
    pub fn prefetch(&mut self, start: &Dim, length: usize, locality: Locality) {
        for offset in (0..length).step_by(CACHE_LINE) {
            let address = self.address(&(start + offset));
            self.push(Statement::Prefetch(address, locality));
        }
    }

    /// If `ids` load neighbouring elements, a vector's worth, with a stride along the lanes, reads that
    /// square the other way round and transposes it.
    pub(super) fn load_transposed(&mut self, ids: &[Id]) -> Option<Vec<Register>> {
        let lanes = self.lanes;
        let chunk = self
            .scope
            .chunk
            .clone()
            .filter(|chunk| chunk.width == lanes && ids.len() == lanes)?;
        let Expr::Load { buffer, at } = self.formula[ids[0]].clone() else {
            return None;
        };
        let stride = at
            .value
            .slope(&chunk.axis)
            .filter(|stride| *stride != 0 && *stride != 1 && at.lookups.is_empty())?;
        let follows = |(step, &id): (usize, &Id)| {
            self.formula[id]
                == Expr::Load {
                    buffer,
                    at: (&at.value + step).into(),
                }
        };
        ids.iter().enumerate().all(follows).then_some(())?;

        let dtype = self.formula.dtype(ids[0]);
        let mut rows = Vec::new();
        for row in 0..lanes {
            let row = chunk
                .partial
                .as_ref()
                .map_or(row.into(), |(count, _)| (count - 1).minimum(row));
            let bytes = self.element_address(buffer, &(row * &stride + &at.value), dtype);
            let address = self.address(&bytes);
            rows.push(self.vector(
                dtype,
                lanes,
                Instruction::Load {
                    address,
                    access: Access::Contiguous,
                    mask: None,
                },
            ));
        }
        // Each round swaps one bit of the row's number with the same bit of the lane's.
        for bit in (0..lanes.ilog2()).map(|power| 1 << power) {
            for low in (0..lanes).filter(|row| row & bit == 0) {
                let pair = [rows[low], rows[low | bit]];
                for side in [0, bit] {
                    let pattern = (0..lanes)
                        .map(|lane| (lane & !bit | side) + if lane & bit == 0 { 0 } else { lanes });
                    rows[low | side] = self.shuffle(&pair, pattern);
                }
            }
        }
        Some(rows)
    }
}
