//! Which instruction does what. Pairs are for 32- and 64-bit lanes.

use cranelift_codegen::ir::Opcode;
use cranelift_codegen::ir::condcodes::{FloatCC, IntCC};
use iced_x86::Mnemonic::{self, *};

pub type Pair = [Mnemonic; 2];

/// The instruction for a lane-wise opcode of two vectors, and whether it commutes.
pub fn binary(opcode: Opcode) -> Option<(Pair, bool)> {
    Some(match opcode {
        Opcode::Fadd => ([Vaddps, Vaddpd], true),
        Opcode::Fsub => ([Vsubps, Vsubpd], false),
        Opcode::Fmul => ([Vmulps, Vmulpd], true),
        Opcode::Fdiv => ([Vdivps, Vdivpd], false),
        Opcode::Iadd => ([Vpaddd, Vpaddq], true),
        Opcode::Isub => ([Vpsubd, Vpsubq], false),
        Opcode::Imul => ([Vpmulld, Vpmullq], true),
        Opcode::Smin => ([Vpminsd, Vpminsq], true),
        Opcode::Smax => ([Vpmaxsd, Vpmaxsq], true),
        Opcode::Umin => ([Vpminud, Vpminuq], true),
        Opcode::Umax => ([Vpmaxud, Vpmaxuq], true),
        _ => return None,
    })
}

/// The comparison under which a minimum or maximum is its first input.
pub fn extremum(opcode: Opcode) -> Option<IntCC> {
    Some(match opcode {
        Opcode::Smin => IntCC::SignedLessThan,
        Opcode::Smax => IntCC::SignedGreaterThan,
        Opcode::Umin => IntCC::UnsignedLessThan,
        Opcode::Umax => IntCC::UnsignedGreaterThan,
        _ => return None,
    })
}

/// The immediate of `vroundps`, with the inexact exception suppressed.
pub fn rounding(opcode: Opcode) -> Option<i64> {
    Some(match opcode {
        Opcode::Nearest => 8,
        Opcode::Floor => 9,
        Opcode::Ceil => 10,
        Opcode::Trunc => 11,
        _ => return None,
    })
}

/// A bitwise operation on each kind of register.
pub struct Bitwise {
    pub general: Mnemonic,
    pub integers: Mnemonic,
    pub floats: Pair,
    pub masks: Mnemonic,
}

pub const AND: Bitwise = Bitwise {
    general: And,
    integers: Vpand,
    floats: [Vandps, Vandpd],
    masks: Kandw,
};
pub const OR: Bitwise = Bitwise {
    general: Or,
    integers: Vpor,
    floats: [Vorps, Vorpd],
    masks: Korw,
};
pub const XOR: Bitwise = Bitwise {
    general: Xor,
    integers: Vpxor,
    floats: [Vxorps, Vxorpd],
    masks: Kxorw,
};
/// Inverts its first input.
pub const AND_NOT: Bitwise = Bitwise {
    general: Andn,
    integers: Vpandn,
    floats: [Vandnps, Vandnpd],
    masks: Kandnw,
};

/// A shift by each kind of count.
pub struct Shift {
    pub by_immediate: Mnemonic,
    pub by_register: Mnemonic,
    pub all_lanes: Pair,
    pub each_lane: Pair,
}

pub const LEFT: Shift = Shift {
    by_immediate: Shl,
    by_register: Shlx,
    all_lanes: [Vpslld, Vpsllq],
    each_lane: [Vpsllvd, Vpsllvq],
};
pub const RIGHT_UNSIGNED: Shift = Shift {
    by_immediate: Shr,
    by_register: Shrx,
    all_lanes: [Vpsrld, Vpsrlq],
    each_lane: [Vpsrlvd, Vpsrlvq],
};
pub const RIGHT_SIGNED: Shift = Shift {
    by_immediate: Sar,
    by_register: Sarx,
    all_lanes: [Vpsrad, Vpsraq],
    each_lane: [Vpsravd, Vpsravq],
};

/// The 132, 213 and 231 forms, by whether the product is negated, whether the addend is, and width.
pub static FUSED: [[[[Mnemonic; 3]; 2]; 2]; 2] = [
    [
        [
            [Vfmadd132ps, Vfmadd213ps, Vfmadd231ps],
            [Vfmadd132pd, Vfmadd213pd, Vfmadd231pd],
        ],
        [
            [Vfmsub132ps, Vfmsub213ps, Vfmsub231ps],
            [Vfmsub132pd, Vfmsub213pd, Vfmsub231pd],
        ],
    ],
    [
        [
            [Vfnmadd132ps, Vfnmadd213ps, Vfnmadd231ps],
            [Vfnmadd132pd, Vfnmadd213pd, Vfnmadd231pd],
        ],
        [
            [Vfnmsub132ps, Vfnmsub213ps, Vfnmsub231ps],
            [Vfnmsub132pd, Vfnmsub213pd, Vfnmsub231pd],
        ],
    ],
];

/// How one integer comparison is spelled.
pub struct Comparison {
    pub set: Mnemonic,
    pub select: Mnemonic,
    /// The AVX-512 instruction and its immediate.
    pub lanes: Pair,
    pub predicate: i64,
}

pub fn comparison(condition: IntCC) -> Comparison {
    const SIGNED: Pair = [Vpcmpd, Vpcmpq];
    const UNSIGNED: Pair = [Vpcmpud, Vpcmpuq];
    let (set, select, lanes, predicate) = match condition {
        IntCC::Equal => (Sete, Cmove, SIGNED, 0),
        IntCC::NotEqual => (Setne, Cmovne, SIGNED, 4),
        IntCC::SignedLessThan => (Setl, Cmovl, SIGNED, 1),
        IntCC::SignedLessThanOrEqual => (Setle, Cmovle, SIGNED, 2),
        IntCC::SignedGreaterThanOrEqual => (Setge, Cmovge, SIGNED, 5),
        IntCC::SignedGreaterThan => (Setg, Cmovg, SIGNED, 6),
        IntCC::UnsignedLessThan => (Setb, Cmovb, UNSIGNED, 1),
        IntCC::UnsignedLessThanOrEqual => (Setbe, Cmovbe, UNSIGNED, 2),
        IntCC::UnsignedGreaterThanOrEqual => (Setae, Cmovae, UNSIGNED, 5),
        IntCC::UnsignedGreaterThan => (Seta, Cmova, UNSIGNED, 6),
    };
    Comparison {
        set,
        select,
        lanes,
        predicate,
    }
}

/// The immediate of `vcmpps`, in the variant that is quiet on NaN.
pub fn float_predicate(condition: FloatCC) -> i64 {
    match condition {
        FloatCC::Equal => 0x00,
        FloatCC::Unordered => 0x03,
        FloatCC::NotEqual => 0x04,
        FloatCC::Ordered => 0x07,
        FloatCC::UnorderedOrEqual => 0x08,
        FloatCC::OrderedNotEqual => 0x0c,
        FloatCC::LessThan => 0x11,
        FloatCC::LessThanOrEqual => 0x12,
        FloatCC::UnorderedOrGreaterThanOrEqual => 0x15,
        FloatCC::UnorderedOrGreaterThan => 0x16,
        FloatCC::UnorderedOrLessThan => 0x19,
        FloatCC::UnorderedOrLessThanOrEqual => 0x1a,
        FloatCC::GreaterThanOrEqual => 0x1d,
        FloatCC::GreaterThan => 0x1e,
    }
}
