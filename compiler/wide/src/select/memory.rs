//! Loads, stores, gathers and prefetches.

use cranelift_codegen::ir::{Opcode, Type, Value, types};
use iced_x86::Mnemonic::{self, *};

use super::convert::HALF_ROUNDING;
use super::scalar::extension;
use super::{
    Lowered, Refusal, Result, Selector, by_width, has_full_lanes, lane_bytes, register_bytes,
    require,
};
use crate::Intrinsic;
use crate::machine::{Address, Argument, Register, Role, VECTOR};

/// Moves `bytes` between memory and the bottom of a vector register.
fn vector_move(bytes: u32) -> Mnemonic {
    match bytes {
        4 => Vmovss,
        8 => Vmovsd,
        _ => Vmovups,
    }
}

impl Selector<'_> {
    fn pointer(&mut self, pointer: Value, offset: i32) -> Result<Address> {
        require(self.type_of(pointer) == types::I64)?;
        Ok(self.address(pointer, offset))
    }

    pub(super) fn load(
        &mut self,
        opcode: Opcode,
        ty: Type,
        pointer: Value,
        offset: i32,
    ) -> Result<Lowered> {
        let (bytes, signed) = match opcode {
            Opcode::Load => (ty.bytes(), false),
            Opcode::Uload8 | Opcode::Sload8 => (1, opcode == Opcode::Sload8),
            Opcode::Uload16 | Opcode::Sload16 => (2, opcode == Opcode::Sload16),
            Opcode::Uload32 | Opcode::Sload32 => (4, opcode == Opcode::Sload32),
            _ => return Err(Refusal::Operation),
        };
        let memory = self.pointer(pointer, offset)?.access(bytes);
        let result = if ty.is_int() {
            let (mnemonic, written) = extension(bytes, signed);
            self.integer_op(mnemonic, written, arguments![memory])
        } else {
            self.vector_op(vector_move(bytes), register_bytes(ty), arguments![memory])
        };
        Ok(Lowered {
            origin: (opcode == Opcode::Load).then_some((memory, self.epoch)),
            ..result.into()
        })
    }

    pub(super) fn store(
        &mut self,
        opcode: Opcode,
        x: Value,
        pointer: Value,
        offset: i32,
    ) -> Result<()> {
        let ty = self.type_of(x);
        let bytes = match opcode {
            Opcode::Istore8 => 1,
            Opcode::Istore16 => 2,
            Opcode::Istore32 => 4,
            _ => ty.bytes(),
        };
        let (memory, x) = (
            self.pointer(pointer, offset)?.access(bytes),
            self.register(x),
        );
        if ty.is_int() {
            self.write_memory(Mov, arguments![memory, x.sized(bytes)]);
        } else {
            self.write_memory(vector_move(bytes), arguments![memory, x]);
        }
        Ok(())
    }

    /// The mask of an access to lanes of `ty`, given the inputs after the required ones.
    fn access_mask(&mut self, ty: Type, rest: &[Value]) -> Result<Option<Register>> {
        let &[mask] = rest else {
            return require(rest.is_empty()).map(|()| None);
        };
        let mask_type = self.type_of(mask);
        require(has_full_lanes(mask_type) && mask_type.lane_count() == ty.lane_count())?;
        require(self.features.avx512 || mask_type.bytes() == ty.bytes())?;
        Ok(Some(self.mask(mask)))
    }

    pub(super) fn load_lanes(
        &mut self,
        intrinsic: Intrinsic,
        ty: Type,
        pointer: Value,
        rest: &[Value],
    ) -> Result<Lowered> {
        let (mnemonic, stored, lane) = match intrinsic {
            Intrinsic::LoadU8 => (Vpmovzxbd, 1, types::I32),
            Intrinsic::LoadI8 => (Vpmovsxbd, 1, types::I32),
            Intrinsic::LoadU16 => (Vpmovzxwd, 2, types::I32),
            Intrinsic::LoadI16 => (Vpmovsxwd, 2, types::I32),
            Intrinsic::LoadHalf => (Vcvtph2ps, 2, types::F32),
            _ if rest.is_empty() => return self.load(Opcode::Load, ty, pointer, 0),
            _ => (
                by_width(ty, [Vmovups, Vmovupd]),
                lane_bytes(ty),
                ty.lane_type(),
            ),
        };
        require(has_full_lanes(ty) && ty.lane_type() == lane)?;
        let mask = self.access_mask(ty, rest)?;
        let memory = self.pointer(pointer, 0)?.access(stored * ty.lane_count());
        if let Some(mask) = mask.filter(|mask| mask.name.class() == VECTOR && stored >= 4) {
            return Ok(self
                .binary(by_width(ty, [Vmaskmovps, Vmaskmovpd]), mask, memory)
                .into());
        }
        let result = self.vector_op(mnemonic, ty.bytes(), arguments![memory]);
        self.limit_access(mask, true)?;
        Ok(result.into())
    }

    pub(super) fn store_lanes(
        &mut self,
        intrinsic: Intrinsic,
        pointer: Value,
        x: Value,
        rest: &[Value],
    ) -> Result<()> {
        let ty = self.type_of(x);
        let (mnemonic, stored, lane) = match intrinsic {
            Intrinsic::Store8 => (Vpmovdb, 1, types::I32),
            Intrinsic::Store16 => (Vpmovdw, 2, types::I32),
            Intrinsic::StoreHalf => (Vcvtps2ph, 2, types::F32),
            _ => (
                by_width(ty, [Vmovups, Vmovupd]),
                lane_bytes(ty),
                ty.lane_type(),
            ),
        };
        require(has_full_lanes(ty) && ty.lane_type() == lane)?;
        let (x, mask) = (self.register(x), self.access_mask(ty, rest)?);
        let memory = self.pointer(pointer, 0)?.access(stored * ty.lane_count());
        match (mnemonic, mask, self.features.avx512) {
            (Vmovups | Vmovupd, Some(mask), false) => {
                self.write_memory(
                    by_width(ty, [Vmaskmovps, Vmaskmovpd]),
                    arguments![memory, mask, x],
                );
                return Ok(());
            }
            (Vpmovdb | Vpmovdw, _, false) => {
                let packed = self.pack(x, stored);
                self.write_memory(vector_move(memory.bytes), arguments![memory, packed]);
            }
            (Vcvtps2ph, ..) => self.write_memory(mnemonic, arguments![memory, x, HALF_ROUNDING]),
            _ => self.write_memory(mnemonic, arguments![memory, x]),
        }
        self.limit_access(mask, false)
    }

    fn limit_access(&mut self, mask: Option<Register>, zeroing: bool) -> Result<()> {
        if let Some(mask) = mask {
            self.need_avx512()?;
            self.set_predicate(mask, zeroing);
        }
        Ok(())
    }

    pub(super) fn gather(
        &mut self,
        ty: Type,
        scale: u32,
        pointer: Value,
        indices: Value,
        rest: &[Value],
    ) -> Result<Register> {
        require(has_full_lanes(ty) && self.type_of(pointer) == types::I64)?;
        require(Some(self.type_of(indices)) == types::I32.by(ty.lane_count().max(4)))?;
        let mask = match self.access_mask(ty, rest)? {
            Some(mask) => mask,
            None if self.features.avx512 => self.constant_mask(u16::MAX),
            None => self.load_constant(&[0xff; 32][..ty.bytes() as usize]),
        };
        let address = Address {
            index: Some(self.register(indices)),
            scale: scale as u8,
            ..self.based(pointer, 0)
        };
        let (result, scratch) = (
            self.fresh(VECTOR, ty.bytes()),
            self.fresh(mask.name.class(), mask.bytes),
        );
        let arguments = arguments![
            Argument::WriteEarly(result),
            address.access(0),
            Argument::WriteEarly(scratch),
            mask
        ];
        self.push(
            by_width(ty, [Vgatherdps, Vgatherdpd]),
            Role::Gather,
            arguments,
        );
        Ok(result)
    }

    pub(super) fn prefetch(&mut self, mnemonic: Mnemonic, pointer: Value) -> Result<()> {
        let address = self.pointer(pointer, 0)?;
        self.push(mnemonic, Role::Effect, arguments![address.access(0)]);
        Ok(())
    }
}
