//! Builds, compiles and runs small functions.

use std::io::Write;
use std::ops::{Deref, DerefMut};
use std::sync::LazyLock;

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{
    AbiParam, BlockArg, Function, InstBuilder, MemFlagsData, Signature, Type, UserFuncName, Value,
};
use cranelift_codegen::isa::{self, CallConv};
use cranelift_codegen::{settings, verify_function};
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext};
use memmap2::{Mmap, MmapMut};
use tensorlift_wide::{Code, Features, Intrinsic, compile_checked};

pub const AVX2: Features = Features {
    avx512: false,
    vnni: false,
    bf16: false,
};
pub const AVX512: Features = Features {
    avx512: true,
    ..AVX2
};

/// Whether this processor can run code for `features`. If not, says so past the test runner's capture.
pub fn runs(features: Features) -> bool {
    use std::arch::is_x86_feature_detected as has;
    let base = has!("avx2") && has!("fma") && has!("f16c") && has!("bmi2");
    let avx512 = has!("avx512f") && has!("avx512vl") && has!("avx512bw") && has!("avx512dq");
    let vnni = if features.avx512 {
        has!("avx512vnni")
    } else {
        has!("avxvnni")
    };
    let runs = base
        && (avx512 || !features.avx512)
        && (vnni || !features.vnni)
        && (has!("avx512bf16") || !features.bf16);
    if !runs {
        let mut stderr = std::io::stderr();
        writeln!(stderr, "not tested: this processor cannot run {features:?}").unwrap();
    }
    runs
}

/// The two levels, as far as they run here.
pub static LEVELS: LazyLock<Vec<Features>> = LazyLock::new(|| {
    [AVX2, AVX512]
        .into_iter()
        .filter(|&level| runs(level))
        .collect()
});

/// The vector sizes of a level, in bytes.
pub fn widths(features: Features) -> &'static [u32] {
    if features.avx512 {
        &[16, 32, 64]
    } else {
        &[16, 32]
    }
}

/// Every level with every vector type of the given lanes.
pub fn vectors(lanes: &[Type]) -> Vec<(Features, Type)> {
    let mut all = Vec::new();
    for &level in LEVELS.iter() {
        for width in widths(level) {
            all.extend(
                lanes
                    .iter()
                    .map(|lane| (level, lane.by(width / lane.bytes()).unwrap())),
            );
        }
    }
    all
}

pub struct Builder<'a>(FunctionBuilder<'a>);

impl<'a> Deref for Builder<'a> {
    type Target = FunctionBuilder<'a>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for Builder<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

impl Builder<'_> {
    pub fn type_of(&self, value: Value) -> Type {
        self.func.dfg.value_type(value)
    }

    pub fn call(&mut self, intrinsic: Intrinsic, arguments: &[Value], result: Type) -> Value {
        let callee = intrinsic.declare(self.func, arguments, Some(result));
        let call = self.ins().call(callee, arguments);
        self.inst_results(call)[0]
    }

    pub fn effect(&mut self, intrinsic: Intrinsic, arguments: &[Value]) {
        let callee = intrinsic.declare(self.func, arguments, None);
        self.ins().call(callee, arguments);
    }

    pub fn load(&mut self, ty: Type, pointer: Value, offset: usize) -> Value {
        self.ins()
            .load(ty, MemFlagsData::new(), pointer, offset as i32)
    }

    pub fn store(&mut self, value: Value, pointer: Value, offset: usize) {
        self.ins()
            .store(MemFlagsData::new(), value, pointer, offset as i32);
    }

    pub fn cast(&mut self, ty: Type, value: Value) -> Value {
        let order = MemFlagsData::new().with_endianness(cranelift_codegen::ir::Endianness::Little);
        self.ins().bitcast(ty, order, value)
    }

    pub fn integer(&mut self, value: i64) -> Value {
        self.ins().iconst(I64, value)
    }

    pub fn offset(&mut self, value: Value, by: i64) -> Value {
        let by = self.integer(by);
        self.ins().iadd(value, by)
    }

    /// A vector or a scalar with the given bits in its lanes.
    pub fn constant(&mut self, ty: Type, lanes: &[u64]) -> Value {
        if ty.is_vector() {
            let handle = self.func.dfg.constants.insert(pack(ty, lanes).into());
            return self.ins().vconst(ty, handle);
        }
        let bits = self
            .ins()
            .iconst(ty.as_int(), truncate(ty, lanes[0]) as i64);
        if ty.is_int() {
            bits
        } else {
            self.cast(ty, bits)
        }
    }

    /// Runs `body` for each index below `count`, carrying values; the test is at the top.
    pub fn repeat(
        &mut self,
        count: Value,
        initial: &[Value],
        body: impl FnOnce(&mut Self, Value, &[Value]) -> Vec<Value>,
    ) -> Vec<Value> {
        let [header, inside, exit] = [(); 3].map(|()| self.create_block());
        let zero = self.integer(0);
        let initial = [&[zero], initial].concat();
        for &value in &initial {
            let ty = self.type_of(value);
            self.append_block_param(header, ty);
        }
        self.ins().jump(header, &passed(&initial));
        self.switch_to_block(header);
        let carried = self.block_params(header).to_vec();
        let more = self.ins().icmp(IntCC::SignedLessThan, carried[0], count);
        self.ins().brif(more, inside, &[], exit, &[]);
        self.switch_to_block(inside);
        let mut next = body(self, carried[0], &carried[1..]);
        next.insert(0, self.offset(carried[0], 1));
        self.ins().jump(header, &passed(&next));
        self.switch_to_block(exit);
        carried[1..].to_vec()
    }

    /// As [`Self::repeat`], but if `rotated`, with a guard in front and the test at the bottom.
    pub fn repeat_either(
        &mut self,
        rotated: bool,
        count: Value,
        initial: &[Value],
        body: impl FnOnce(&mut Self, Value, &[Value]) -> Vec<Value>,
    ) -> Vec<Value> {
        if !rotated {
            return self.repeat(count, initial, body);
        }
        let [inside, exit] = [(); 2].map(|()| self.create_block());
        let initial = [&[self.integer(0)], initial].concat();
        for (&value, block) in initial
            .iter()
            .flat_map(|value| [(value, inside), (value, exit)])
        {
            let ty = self.type_of(value);
            self.append_block_param(block, ty);
        }
        self.ins()
            .brif(count, inside, &passed(&initial), exit, &passed(&initial));
        self.switch_to_block(inside);
        let carried = self.block_params(inside).to_vec();
        let mut next = body(self, carried[0], &carried[1..]);
        next.insert(0, self.offset(carried[0], 1));
        let more = self.ins().icmp(IntCC::SignedLessThan, next[0], count);
        self.ins()
            .brif(more, inside, &passed(&next), exit, &passed(&next));
        self.switch_to_block(exit);
        self.block_params(exit)[1..].to_vec()
    }
}

pub fn passed(values: &[Value]) -> Vec<BlockArg> {
    values.iter().map(|&value| value.into()).collect()
}

pub fn function_for(convention: CallConv, body: impl FnOnce(&mut Builder, [Value; 4])) -> Function {
    static TARGET: LazyLock<isa::OwnedTargetIsa> = LazyLock::new(|| {
        isa::lookup_by_name("x86_64")
            .unwrap()
            .finish(settings::Flags::new(settings::builder()))
            .unwrap()
    });
    let mut signature = Signature::new(convention);
    signature.params = vec![AbiParam::new(I64); 4];
    let mut function = Function::with_name_signature(UserFuncName::default(), signature);
    let mut context = FunctionBuilderContext::new();
    let mut builder = Builder(FunctionBuilder::new(&mut function, &mut context));
    let entry = builder.create_block();
    builder.append_block_params_for_function_params(entry);
    builder.switch_to_block(entry);
    let parameters = builder.block_params(entry).try_into().unwrap();
    body(&mut builder, parameters);
    builder.ins().return_(&[]);
    builder.seal_all_blocks();
    builder.0.finalize(TARGET.frontend_config());
    verify_function(&function, TARGET.flags()).unwrap();
    function
}

/// A System V function of four parameters.
pub fn function(body: impl FnOnce(&mut Builder, [Value; 4])) -> Function {
    function_for(CallConv::SystemV, body)
}

pub struct Kernel {
    pub code: Code,
    pub memory: Mmap,
}

impl Kernel {
    pub fn new(features: Features, body: impl FnOnce(&mut Builder, [Value; 4])) -> Self {
        Self::of(&function(body), features)
    }

    pub fn of(function: &Function, features: Features) -> Self {
        let code = compile_checked(function, features)
            .unwrap_or_else(|error| panic!("{error}\n{features:?}\n{function}"));
        Self::place(code)
    }

    pub fn place(code: Code) -> Self {
        let mut memory = MmapMut::map_anon(code.bytes.len()).unwrap();
        memory.copy_from_slice(&code.bytes);
        Self {
            code,
            memory: memory.make_exec().unwrap(),
        }
    }

    /// Calls the function with an output of `bytes`, filled with [`UNTOUCHED`], and the other parameters.
    pub fn run(&self, bytes: usize, input: &[u8], scalars: [i64; 2]) -> Vec<u8> {
        let mut output = vec![UNTOUCHED; bytes];
        // SAFETY: `memory` holds a System V function of four integer parameters, for features that
        // `runs` accepted. Each test sizes its buffers for the accesses that it generates.
        unsafe {
            let entry: extern "sysv64" fn(*mut u8, *const u8, i64, i64) =
                std::mem::transmute(self.memory.as_ptr());
            entry(output.as_mut_ptr(), input.as_ptr(), scalars[0], scalars[1]);
        }
        output
    }
}

pub const UNTOUCHED: u8 = 0xa5;

pub fn truncate(ty: Type, bits: u64) -> u64 {
    bits & u64::MAX >> (64 - ty.lane_bits())
}

pub fn signed(ty: Type, bits: u64) -> i64 {
    (bits as i64) << (64 - ty.lane_bits()) >> (64 - ty.lane_bits())
}

pub fn pack(ty: Type, lanes: &[u64]) -> Vec<u8> {
    lanes
        .iter()
        .flat_map(|lane| {
            lane.to_le_bytes()
                .into_iter()
                .take(ty.lane_type().bytes() as usize)
        })
        .collect()
}

pub fn unpack(ty: Type, bytes: &[u8]) -> Vec<u64> {
    let lanes = bytes.chunks(ty.lane_type().bytes() as usize);
    lanes
        .map(|lane| {
            lane.iter()
                .rev()
                .fold(0, |bits, &byte| bits << 8 | u64::from(byte))
        })
        .collect()
}

/// A xorshift generator with a fixed seed.
pub struct Random(u64);

impl Random {
    pub fn new() -> Self {
        Self(0x9e37_79b9_7f4a_7c15)
    }

    pub fn bits(&mut self) -> u64 {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        self.0
    }

    pub fn below(&mut self, limit: usize) -> usize {
        (self.bits() >> 16) as usize % limit
    }

    pub fn bytes(&mut self, count: usize) -> Vec<u8> {
        (0..count).map(|_| self.below(256) as u8).collect()
    }
}
