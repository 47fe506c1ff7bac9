//! Translates the loop IR to Cranelift IR.

use cranelift_codegen::ir::{self, AbiParam, types};
use cranelift_codegen::isa::CallConv;
use tensorlift_loops::{Function, Target};

/// Only the signature so far: the back ends refuse a function without blocks.
pub(super) fn lower(_: &Function, _: &Target, convention: CallConv) -> ir::Function {
    let mut signature = ir::Signature::new(convention);
    signature.params = vec![AbiParam::new(types::I64); 4];
    ir::Function::with_name_signature(ir::UserFuncName::default(), signature)
}
