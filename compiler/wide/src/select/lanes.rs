//! Moves values between scalars, lanes and halves.

use cranelift_codegen::ir::{Opcode, Type, Value, types};
use iced_x86::Mnemonic::{self, *};

use super::operand::{Bytes, lanes_from};
use super::{Lowered, Place, Result, Selector, by_width, has_full_lanes, lane_bytes, require};
use crate::machine::{Argument, Memory, Register};

/// Picks from `choices` for lanes of 8, 16, 32 and 64 bits.
fn by_size(ty: Type, choices: [Mnemonic; 4]) -> Mnemonic {
    choices[lane_bytes(ty).ilog2() as usize]
}

/// The broadcast of a lane of `ty` from memory or from a vector.
fn broadcast(ty: Type) -> Mnemonic {
    match ty.lane_type() {
        types::F32 => Vbroadcastss,
        types::F64 if ty.bytes() > 16 => Vbroadcastsd,
        _ => by_size(ty, [Vpbroadcastb, Vpbroadcastw, Vpbroadcastd, Vpbroadcastq]),
    }
}

/// The part of a general register that instructions on lanes of `ty` name.
fn lane_part(ty: Type, register: Register) -> Register {
    register.sized(lane_bytes(ty).max(4))
}

impl Selector<'_> {
    /// Puts a general register in lane 0 and zeroes the other 32- or 64-bit lanes.
    fn move_to_vector(&mut self, ty: Type, x: Register) -> Register {
        self.vector_op(
            by_width(ty, [Vmovd, Vmovq]),
            16,
            arguments![lane_part(ty, x)],
        )
    }

    fn move_to_general(&mut self, ty: Type, x: Register) -> Register {
        self.integer_op(
            by_width(ty, [Vmovd, Vmovq]),
            lane_bytes(ty).max(4),
            arguments![x.sized(16)],
        )
    }

    pub(super) fn broadcast_integer(&mut self, ty: Type, x: Register) -> Register {
        let source = if self.features.avx512 {
            lane_part(ty, x)
        } else {
            self.move_to_vector(ty, x)
        };
        self.vector_op(broadcast(ty), ty.bytes(), arguments![source])
    }

    pub(super) fn splat(&mut self, ty: Type, x: Value) -> Lowered {
        if let Some(bits) = self.immediate(x) {
            return self.constant(ty, &lanes_from(ty, |_| bits));
        }
        if let Some(memory) = self.origin(x) {
            let result = self.vector_op(broadcast(ty), ty.bytes(), arguments![memory]);
            return Lowered {
                origin: Some((
                    Memory {
                        broadcast: true,
                        ..memory
                    },
                    self.epoch,
                )),
                ..result.into()
            };
        }
        let source = match self.lane_zero_of(x) {
            Some(vector) => self.register(vector),
            None if ty.lane_type().is_float() => self.register(x),
            None => {
                let x = self.register(x);
                return self.broadcast_integer(ty, x).into();
            }
        };
        self.vector_op(broadcast(ty), ty.bytes(), arguments![source.sized(16)])
            .into()
    }

    /// The vector that `x` was just taken from, if it is lane 0.
    fn lane_zero_of(&self, x: Value) -> Option<Value> {
        let [vector] = self
            .made_by(x, Opcode::Extractlane)
            .filter(|_| self.is_local(x))?;
        let data = self.function.dfg.insts[self.producer(x)?];
        matches!(
            data,
            cranelift_codegen::ir::InstructionData::BinaryImm8 { imm: 0, .. }
        )
        .then_some(vector)
    }

    pub(super) fn bitcast(&mut self, ty: Type, x: Value) -> Result<Lowered> {
        let from = self.type_of(x);
        require(from.is_vector() == ty.is_vector())?;
        let mut lowered = self.values[x];
        if self.flow.uses[x] > 1 && ty.is_vector() {
            lowered.origin = None;
        }
        if from.lane_count() != ty.lane_count() {
            lowered.is_mask &= ty.lane_count() > from.lane_count();
            if self.held_mask(x).is_some() {
                lowered.place = Place::Register(self.register(x).name);
            }
        } else if from.is_int() != ty.is_int() && self.immediate(x).is_none() {
            let x = self.register(x);
            let moved = if ty.is_int() {
                self.move_to_general(ty, x)
            } else {
                self.move_to_vector(ty, x)
            };
            lowered.place = Place::Register(moved.name);
        }
        Ok(lowered)
    }

    pub(super) fn scalar_to_vector(&mut self, ty: Type, x: Value) -> Result<Register> {
        require(has_full_lanes(ty))?;
        let low = if let Some(memory) = self.origin(x) {
            self.vector_op(by_width(ty, [Vmovd, Vmovq]), 16, arguments![memory])
        } else {
            let x = self.register(x);
            match ty.lane_type() {
                // The low four bits of the immediate zero lanes.
                types::F32 => self.vector_op(Vinsertps, 16, arguments![x, x, 0b1110]),
                types::F64 => self.vector_op(Vmovq, 16, arguments![x]),
                _ => self.move_to_vector(ty, x),
            }
        };
        Ok(self.widened(low, ty.bytes()))
    }

    pub(super) fn extract_lane(&mut self, x: Value, lane: u8) -> Register {
        let ty = self.type_of(x);
        let offset = i64::from(lane) * i64::from(lane_bytes(ty));
        let mut x = self.register(x);
        if offset >= 16 {
            x = self.vector_op(Vextractf128, 16, arguments![x, offset / 16]);
        }
        let (x, offset) = (x.sized(16), offset % 16);
        match (ty.lane_type().is_float(), offset) {
            (true, 0) => x,
            (true, _) => self.binary(Vpermilps, x, (offset / 4) | (3 << 2)),
            (false, 0) => self.move_to_general(ty, x),
            (false, _) => {
                let mnemonic = by_size(ty, [Vpextrb, Vpextrw, Vpextrd, Vpextrq]);
                self.integer_op(
                    mnemonic,
                    lane_bytes(ty).max(4),
                    arguments![x, offset / i64::from(lane_bytes(ty))],
                )
            }
        }
    }

    pub(super) fn insert_lane(
        &mut self,
        ty: Type,
        vector: Value,
        x: Value,
        lane: u8,
    ) -> Result<Register> {
        let vector = self.register(vector);
        let lane = i64::from(lane);
        if ty.bytes() == 16 && ty.lane_type() != types::F64 {
            let source: Argument = match self.origin(x) {
                Some(memory) => memory.into(),
                None if ty == types::F32X4 => self.register(x).into(),
                None => lane_part(ty, self.register(x)).into(),
            };
            let (mnemonic, immediate) = match ty {
                types::F32X4 => (Vinsertps, lane << 4),
                _ => (by_size(ty, [Vpinsrb, Vpinsrw, Vpinsrd, Vpinsrq]), lane),
            };
            return Ok(self.vector_op(mnemonic, 16, arguments![vector, source, immediate]));
        }
        require(has_full_lanes(ty))?;
        let splat = match self.splat(ty, x).place {
            Place::Constant(index) => self.load_constant(&self.program.constants[index].clone()),
            Place::Register(name) => Register { name, ..vector },
            place => unreachable!("a splat is never {place:?}"),
        };
        Ok(if self.features.avx512 {
            let mask = self.constant_mask(1 << lane);
            self.blend(ty, mask, splat.into(), vector)
        } else {
            self.vector_op(
                by_width(ty, [Vblendps, Vblendpd]),
                ty.bytes(),
                arguments![vector, splat, 1_i64 << lane],
            )
        })
    }

    pub(super) fn half(&mut self, ty: Type, x: Value, high: bool) -> Result<Lowered> {
        require(ty.is_vector() && ty.by(2) == Some(self.type_of(x)))?;
        let bytes = ty.bytes();
        if let Some(constant) = self.constant_bytes(x).map(Bytes::from) {
            return Ok(self.constant(
                ty,
                &constant[usize::from(high) * bytes as usize..][..bytes as usize],
            ));
        }
        let result = match (self.held_mask(x), high) {
            (Some(mask), false) => mask,
            (Some(mask), true) => {
                self.mask_op(Kshiftrw, arguments![mask, i64::from(ty.lane_count())])
            }
            (None, false) => self.register(x),
            (None, true) => {
                let x = self.register(x);
                self.vector_op(
                    if bytes == 16 {
                        Vextractf128
                    } else {
                        Vextractf64x4
                    },
                    bytes,
                    arguments![x, 1],
                )
            }
        };
        Ok(Lowered {
            is_mask: self.values[x].is_mask,
            ..result.into()
        })
    }

    pub(super) fn concatenate(&mut self, ty: Type, low: Value, high: Value) -> Result<Lowered> {
        let half = self.type_of(low);
        require(half.is_vector() && half == self.type_of(high) && half.by(2) == Some(ty))?;
        let is_mask = self.values[low].is_mask && self.values[high].is_mask;
        let result = match (
            self.held_mask(low),
            self.held_mask(high),
            i64::from(half.lane_count()),
        ) {
            (Some(low), Some(high), 8) => self.mask_op(Kunpckbw, arguments![high, low]),
            (Some(low), Some(high), lanes) => {
                let kept = self.constant_mask((1 << lanes) - 1);
                let low = self.mask_op(Kandw, arguments![low, kept]);
                let high = self.mask_op(Kshiftlw, arguments![high, lanes]);
                self.mask_op(Korw, arguments![low, high])
            }
            _ => {
                let (low, high) = (
                    self.register(low).sized(ty.bytes()),
                    self.source_for(high, 0),
                );
                let mnemonic = if half.bytes() == 16 {
                    Vinsertf128
                } else {
                    Vinsertf64x4
                };
                self.vector_op(mnemonic, ty.bytes(), arguments![low, high, 1])
            }
        };
        Ok(Lowered {
            is_mask,
            ..result.into()
        })
    }
}
