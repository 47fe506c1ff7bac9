//! The machine that code is made for, as plain data.

/// A level of an instruction set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cpu {
    /// SSE4.2.
    X86V2,
    /// AVX2, FMA, F16C and BMI2.
    X86V3,
    /// AVX-512 F, VL, BW and DQ.
    X86V4,
    /// NEON.
    Aarch64,
}

/// All that scheduling and instruction selection know about a machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    pub cpu: Cpu,
    /// Whether it has four-way dot products of bytes: VNNI, or Arm's `sdot`.
    pub byte_dot: bool,
    /// Whether it has AVX-512's two-way dot product of `bf16`.
    pub bf16_dot: bool,
    pub l1_bytes: usize,
    pub l2_bytes: usize,
}

impl Target {
    /// Any machine of this level.
    pub fn baseline(cpu: Cpu) -> Target {
        let l2_bytes = if cpu == Cpu::X86V4 {
            1 << 20
        } else {
            512 << 10
        };
        Target {
            cpu,
            byte_dot: false,
            bf16_dot: false,
            l1_bytes: 32 << 10,
            l2_bytes,
        }
    }

    /// How many 32-bit lanes a vector register has.
    pub fn lanes(&self) -> usize {
        match self.cpu {
            Cpu::X86V2 | Cpu::Aarch64 => 4,
            Cpu::X86V3 => 8,
            Cpu::X86V4 => 16,
        }
    }

    /// How many vector registers there are.
    pub fn registers(&self) -> usize {
        match self.cpu {
            Cpu::X86V2 | Cpu::X86V3 => 16,
            Cpu::X86V4 | Cpu::Aarch64 => 32,
        }
    }
}
