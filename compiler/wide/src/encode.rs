//! Finds the encoding of a mnemonic that fits given physical operands, in `iced-x86`'s tables.

use std::ops::Range;
use std::sync::LazyLock;

use iced_x86::{
    Code, Encoder, EncodingKind, Instruction, Mnemonic, OpCodeOperandKind as Kind, OpKind, Register,
};
use regalloc2::PReg;
use smallvec::SmallVec;

use crate::machine::{INTEGER, VECTOR};
use crate::{Error, Features};

/// Pairs of a VEX mnemonic and an EVEX one that does the same when it is not masked.
const RESPELLED: &[(Mnemonic, Mnemonic)] = &[
    (Mnemonic::Vpand, Mnemonic::Vpandd),
    (Mnemonic::Vpand, Mnemonic::Vpandq),
    (Mnemonic::Vpandn, Mnemonic::Vpandnd),
    (Mnemonic::Vpandn, Mnemonic::Vpandnq),
    (Mnemonic::Vpor, Mnemonic::Vpord),
    (Mnemonic::Vpor, Mnemonic::Vporq),
    (Mnemonic::Vpxor, Mnemonic::Vpxord),
    (Mnemonic::Vpxor, Mnemonic::Vpxorq),
    (Mnemonic::Vroundps, Mnemonic::Vrndscaleps),
    (Mnemonic::Vroundpd, Mnemonic::Vrndscalepd),
    (Mnemonic::Vextractf128, Mnemonic::Vextractf32x4),
    (Mnemonic::Vinsertf128, Mnemonic::Vinsertf32x4),
];

/// Their VEX forms belong to AVX-VNNI, which processors with AVX512-VNNI may lack.
const EVEX_IF_AVAILABLE: &[Mnemonic] = &[Mnemonic::Vpdpbusd, Mnemonic::Vpdpwssd];

#[derive(Clone, Copy, Debug)]
pub struct Location {
    pub base: Register,
    pub index: Register,
    pub scale: u8,
    pub displacement: i32,
    /// Zero matches any size.
    pub bytes: u32,
    pub broadcast: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Operand {
    Register(Register),
    Memory(Location),
    Immediate(i64),
}

/// The name of the low `bytes` of `register`.
pub fn named(register: PReg, bytes: u32) -> Register {
    let number = register.hw_enc() as u32;
    let first = match (register.class(), bytes) {
        (INTEGER, 1) if number < 4 => Register::AL,
        // The four high-byte registers are numbered in between.
        (INTEGER, 1) => Register::AH,
        (INTEGER, 2) => Register::AX,
        (INTEGER, 4) => Register::EAX,
        (INTEGER, _) => Register::RAX,
        (VECTOR, 64) => Register::ZMM0,
        (VECTOR, 32) => Register::YMM0,
        (VECTOR, _) => Register::XMM0,
        _ => Register::K0,
    };
    first + number
}

/// What one operand of an encoding accepts.
#[derive(Clone, Copy)]
enum Slot {
    /// `count` registers from `first` on and, with `memory`, a memory operand.
    Register {
        first: Register,
        count: u32,
        memory: bool,
    },
    /// Memory alone, indexed by a general register or by the vector family that starts here.
    Memory(Option<Register>),
    Immediate {
        kind: OpKind,
        min: i64,
        max: i64,
    },
}

impl Slot {
    fn of(kind: Kind, evex: bool) -> Option<Self> {
        let vectors = if evex { 32 } else { 16 };
        let family = |first, count, with_memory| Self::Register {
            first,
            count,
            memory: kind == with_memory,
        };
        let immediate = |kind, min, max| Self::Immediate { kind, min, max };
        Some(match kind {
            Kind::r8_reg | Kind::r8_or_mem => family(Register::AL, 20, Kind::r8_or_mem),
            Kind::r16_reg | Kind::r16_or_mem => family(Register::AX, 16, Kind::r16_or_mem),
            Kind::r32_reg | Kind::r32_rm | Kind::r32_opcode | Kind::r32_vvvv | Kind::r32_or_mem => {
                family(Register::EAX, 16, Kind::r32_or_mem)
            }
            Kind::r64_reg | Kind::r64_rm | Kind::r64_opcode | Kind::r64_vvvv | Kind::r64_or_mem => {
                family(Register::RAX, 16, Kind::r64_or_mem)
            }
            Kind::xmm_reg | Kind::xmm_rm | Kind::xmm_vvvv | Kind::xmm_is4 | Kind::xmm_or_mem => {
                family(Register::XMM0, vectors, Kind::xmm_or_mem)
            }
            Kind::ymm_reg | Kind::ymm_rm | Kind::ymm_vvvv | Kind::ymm_is4 | Kind::ymm_or_mem => {
                family(Register::YMM0, vectors, Kind::ymm_or_mem)
            }
            Kind::zmm_reg | Kind::zmm_rm | Kind::zmm_vvvv | Kind::zmm_or_mem => {
                family(Register::ZMM0, vectors, Kind::zmm_or_mem)
            }
            Kind::k_reg | Kind::k_rm | Kind::k_vvvv | Kind::k_or_mem => {
                family(Register::K0, 8, Kind::k_or_mem)
            }
            Kind::mem => Self::Memory(None),
            Kind::mem_vsib32x => Self::Memory(Some(Register::XMM0)),
            Kind::mem_vsib32y => Self::Memory(Some(Register::YMM0)),
            Kind::mem_vsib32z => Self::Memory(Some(Register::ZMM0)),
            Kind::imm8 => immediate(OpKind::Immediate8, -0x80, 0xff),
            Kind::imm8sex32 => immediate(OpKind::Immediate8to32, -0x80, 0x7f),
            Kind::imm8sex64 => immediate(OpKind::Immediate8to64, -0x80, 0x7f),
            Kind::imm16 => immediate(OpKind::Immediate16, -0x8000, 0xffff),
            Kind::imm32 => immediate(OpKind::Immediate32, -0x8000_0000, 0xffff_ffff),
            Kind::imm32sex64 => immediate(OpKind::Immediate32to64, -0x8000_0000, 0x7fff_ffff),
            Kind::imm64 => immediate(OpKind::Immediate64, i64::MIN, i64::MAX),
            _ => return None,
        })
    }
}

#[derive(Clone)]
struct Form {
    code: Code,
    evex: bool,
    slots: SmallVec<[Slot; 4]>,
    memory_bytes: u32,
    broadcast_bytes: u32,
}

impl Form {
    fn of(code: Code) -> Option<Self> {
        let info = code.op_code();
        let evex = info.encoding() == EncodingKind::EVEX;
        // Nothing in its operands sets the 16-bit `ret` apart from the real one.
        if !info.is_instruction() || !info.mode64() || code == Code::Retnw {
            return None;
        }
        Some(Self {
            code,
            evex,
            slots: info
                .op_kinds()
                .iter()
                .map(|&kind| Slot::of(kind, evex))
                .collect::<Option<_>>()?,
            memory_bytes: info.memory_size().size() as u32,
            broadcast_bytes: info.broadcast_memory_size().size() as u32,
        })
    }

    /// Orders forms by the length of their encoding.
    fn cost(&self) -> (bool, i64) {
        match self.slots.last() {
            Some(&Slot::Immediate { max, .. }) => (self.evex, max),
            _ => (self.evex, 0),
        }
    }

    fn accepts(&self, operands: &[Operand]) -> bool {
        let among = |register: Register, first: Register, count: u32| {
            (register as u32).wrapping_sub(first as u32) < count
        };
        let fits = |location: &Location| match location.broadcast {
            true => location.bytes == self.broadcast_bytes,
            false => location.bytes == 0 || location.bytes == self.memory_bytes,
        };
        self.slots.len() == operands.len()
            && self.slots.iter().zip(operands).all(|pair| match pair {
                (&Slot::Register { first, count, .. }, &Operand::Register(register)) => {
                    among(register, first, count)
                }
                (
                    Slot::Register { memory: true, .. } | Slot::Memory(None),
                    Operand::Memory(location),
                ) => fits(location),
                (&Slot::Memory(Some(first)), Operand::Memory(location)) => {
                    among(location.index, first, if self.evex { 32 } else { 16 })
                }
                (Slot::Immediate { min, max, .. }, Operand::Immediate(value)) => {
                    (min..=max).contains(&value)
                }
                _ => false,
            })
    }
}

/// The forms of each mnemonic, shortest first.
static FORMS: LazyLock<Vec<Vec<Form>>> = LazyLock::new(|| {
    let mut forms = vec![Vec::new(); Mnemonic::values().len()];
    for form in Code::values().filter_map(Form::of) {
        forms[form.code.mnemonic() as usize].push(form);
    }
    for &(vex, evex) in RESPELLED {
        let respelled = forms[evex as usize].clone();
        forms[vex as usize].extend(respelled);
    }
    for list in &mut forms {
        list.sort_by_key(Form::cost);
    }
    forms
});

/// Encodes instructions into a buffer.
pub struct Assembler {
    encoder: Encoder,
    features: Features,
    /// Where the last instruction lies in the buffer.
    last: Range<usize>,
}

impl Assembler {
    pub fn new(features: Features) -> Self {
        Self {
            encoder: Encoder::new(64),
            features,
            last: 0..0,
        }
    }

    pub fn emit(&mut self, mnemonic: Mnemonic, operands: &[Operand]) -> Result<(), Error> {
        self.emit_masked(mnemonic, operands, None)
    }

    /// `predicate` is a write mask, and whether it zeroes the lanes that it leaves out.
    pub fn emit_masked(
        &mut self,
        mnemonic: Mnemonic,
        operands: &[Operand],
        predicate: Option<(Register, bool)>,
    ) -> Result<(), Error> {
        let avx512 = self.features.avx512;
        let needs_evex = predicate.is_some() || avx512 && EVEX_IF_AVAILABLE.contains(&mnemonic);
        let form = (FORMS[mnemonic as usize].iter())
            .find(|form| (if form.evex { avx512 } else { !needs_evex }) && form.accepts(operands))
            .ok_or_else(|| Error::Internal(format!("{mnemonic:?} cannot take {operands:?}")))?;
        let mut instruction = Instruction::default();
        instruction.set_code(form.code);
        if let Some((mask, zeroing)) = predicate {
            instruction.set_op_mask(mask);
            instruction.set_zeroing_masking(zeroing);
        }
        let failed = |error| Error::Internal(format!("{:?}: {error}", form.code));
        for ((position, operand), slot) in (0..).zip(operands).zip(&form.slots) {
            match *operand {
                Operand::Register(register) => instruction.set_op_register(position, register),
                Operand::Memory(location) => {
                    instruction.set_op_kind(position, OpKind::Memory);
                    instruction.set_memory_base(location.base);
                    instruction.set_memory_index(location.index);
                    instruction.set_memory_index_scale(location.scale.into());
                    instruction.set_memory_displacement64(i64::from(location.displacement) as u64);
                    // The encoder widens a one-byte displacement that does not fit.
                    instruction.set_memory_displ_size((location.displacement != 0).into());
                    instruction.set_is_broadcast(location.broadcast);
                }
                Operand::Immediate(value) => {
                    if let Slot::Immediate { kind, .. } = *slot {
                        instruction.set_op_kind(position, kind);
                    }
                    instruction
                        .try_set_immediate_i64(position, value)
                        .map_err(failed)?;
                }
            }
        }
        let length = self.encoder.encode(&instruction, 0).map_err(failed)?;
        self.last = self.last.end..self.last.end + length;
        Ok(())
    }

    /// Where in the buffer the last instruction's four-byte displacement starts, and where that
    /// instruction ends.
    pub fn last_displacement(&self) -> (usize, usize) {
        let offset = self.encoder.get_constant_offsets().displacement_offset();
        (self.last.start + offset, self.last.end)
    }

    /// Empties the buffer.
    pub fn take(&mut self) -> Vec<u8> {
        self.last = 0..0;
        self.encoder.take_buffer()
    }
}
