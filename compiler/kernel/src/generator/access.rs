//! Loads and stores of the present chunk, in the cheapest form that its addresses allow.

use tensorlift_graph::{DType, Dim, Scalar, Symbol};
use tensorlift_loops::{Access, Instruction, Locality, Register, Statement};

use super::Generator;
use super::integers::{index_dtype, split_varying};
use crate::cost::SHORT_STRIDE;
use crate::{Position, estimate, extent};

pub(crate) const CACHE_LINE: usize = 64;

/// How far ahead of a stream to fetch, in bytes.
const STREAM_DISTANCE: usize = 2048;

/// The same, when an inner loop runs across rows, all of which then wait in the cache.
const STRIP_DISTANCE: usize = 256;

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
                let register = self.first_lane(index);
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

    /// A masked store is not forwarded to the load that follows it, so padded buffers do without.
    fn mask_for(&self, buffer: usize, access: Access) -> Option<Register> {
        self.mask()
            .filter(|_| !(access == Access::Contiguous && self.is_padded(buffer)))
    }

    fn load_from(&mut self, buffer: usize, bytes: &Dim, access: Access, dtype: DType) -> Register {
        let (lanes, mask) = if access == Access::Uniform {
            (self.lanes, None)
        } else {
            (self.width(), self.mask_for(buffer, access))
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
                    buffer,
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
        self.fetch_ahead(buffer, &bytes, &spread, dtype);
        self.fetch_next_row(buffer, at, &offset, dtype);
        self.load_from(buffer, &bytes, access, dtype)
    }

    pub fn store(&mut self, buffer: usize, at: &Position, value: Register) {
        let dtype = self.shape(value).0;
        let (offset, spread) = self.spread(at);
        let bytes = self.element_address(buffer, &offset, dtype);
        let access = self.access(&spread, dtype);
        let (value, mask) = if access == Access::Uniform {
            (value, None)
        } else {
            (
                self.widen(value, self.width()),
                self.mask_for(buffer, access),
            )
        };
        self.fetch_ahead(buffer, &bytes, &spread, dtype);
        let address = self.address(&bytes);
        self.push(Statement::Store {
            value,
            address,
            access,
            mask,
        });
    }

    /// Loads `lanes` adjacent elements, or those that `mask` chooses, whatever the present chunk is.
    pub fn load_at(
        &mut self,
        bytes: &Dim,
        dtype: DType,
        lanes: usize,
        mask: Option<Register>,
    ) -> Register {
        let (address, access) = (self.address(bytes), Access::Contiguous);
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

    /// The address of the present chunk's first element. The others follow at a fixed stride.
    pub fn chunk_address(&mut self, buffer: usize, at: &Position, dtype: DType) -> Dim {
        let (offset, spread) = self.spread(at);
        let bytes = self.element_address(buffer, &offset, dtype);
        self.fetch_ahead(buffer, &bytes, &spread, dtype);
        bytes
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

    fn fetch_ahead(&mut self, buffer: usize, bytes: &Dim, spread: &Spread, dtype: DType) {
        if self.streaming
            && !self.is_local(buffer)
            && let Spread::Stride(stride) = spread
            && let Some(stride @ 1..=SHORT_STRIDE) = stride.as_usize()
        {
            let mut loops = self
                .scope
                .axes
                .iter()
                .filter(|bound| bound.1.as_constant().is_none());
            let lane = self.scope.chunk.as_ref().map(|chunk| &chunk.axis);
            let across_rows = loops.next_back().map(|bound| &bound.0) != lane
                && loops.any(|bound| Some(&bound.0) == lane);
            let distance = if across_rows {
                STRIP_DISTANCE
            } else {
                STREAM_DISTANCE
            };
            self.prefetch(
                &(bytes + distance),
                self.width() * stride * dtype.size(),
                Locality::L1,
            );
        }
    }

    /// While the lanes look up elements of the row at `start`, fetches the next row. The processor
    /// foresees no such access, and a gather that misses the cache holds up all that follows it.
    fn fetch_next_row(
        &mut self,
        buffer: usize,
        at: &Position,
        start: &Dim,
        dtype: DType,
    ) -> Option<()> {
        let lane = self.scope.chunk.as_ref()?.axis.clone();
        let mut varying = at.lookups.iter().filter(|lookup| self.varies(lookup.1));
        let (column, _) = varying.next().filter(|_| varying.next().is_none())?;
        let density = (estimate(&extent(column)) / estimate(&extent(&lane))).ceil() as usize;
        let worthwhile = at.value.slope(column)? == 1
            && density <= SHORT_STRIDE
            && !start.mentions(&lane)
            && !self.is_local(buffer)
            && start.bounds().1 > (self.target.l1_bytes / dtype.size()) as i64;
        worthwhile.then_some(())?;
        let (row, _) = (self.scope.axes.iter()).rfind(|bound| start.mentions(&bound.0))?;
        let ahead = start + start.slope(row)? + Dim::from(&lane) * density;
        let bytes = self.element_address(buffer, &ahead, dtype);
        self.prefetch(&bytes, self.width() * density * dtype.size(), Locality::L1);
        Some(())
    }

    /// Fetches `length` bytes.
    pub fn prefetch(&mut self, start: &Dim, length: usize, locality: Locality) {
        for offset in (0..length).step_by(CACHE_LINE) {
            let address = self.address(&(start + offset));
            self.push(Statement::Prefetch(address, locality));
        }
    }
}
