//! Lays out, initialises, checks and restores state memory.

use std::mem::offset_of;

use cranelift_codegen::ir::Value;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::isa::TargetIsa;
use tensorlift_graph::Type;
use tensorlift_loops::Program;
use tensorlift_runtime::StateInfo;
use tensorlift_runtime::abi::{self, Descriptor, Fault, StateHeader, Status};

use super::assembler::{Assembler, Unit, Word};
use super::descriptor::tensor_info;
use super::tables::Tables;
use crate::module::{Item, Routine};
use crate::weights::Weights;

pub const HEADER_BYTES: usize = size_of::<StateHeader>();

pub struct States {
    pub infos: Vec<StateInfo>,
    /// Where each initial value lies in the weights, unless it is all zero.
    pub initial: Vec<Option<usize>>,
    /// With the header, or zero if there is no state memory.
    pub bytes: usize,
    layout: u64,
}

impl States {
    pub fn new(program: &Program, weights: &mut Weights) -> States {
        let (mut infos, mut initial) = (Vec::new(), Vec::new());
        for slot in &program.states {
            let value = &slot.state.initial;
            infos.push(StateInfo {
                tensor: tensor_info(&slot.state.port, &Type::of(value), false),
                offset: HEADER_BYTES + slot.offset,
                bytes: value.bytes().len(),
            });
            let nonzero = value.bytes().iter().any(|&byte| byte != 0);
            initial.push(nonzero.then(|| weights.append(value.clone())));
        }
        let any = !infos.is_empty() || program.state_bytes > 0;
        States {
            layout: fingerprint(&infos),
            bytes: if any {
                HEADER_BYTES + program.state_bytes
            } else {
                0
            },
            infos,
            initial,
        }
    }

    fn header(&self) -> [(usize, i64); 3] {
        [
            (offset_of!(StateHeader, magic), StateHeader::MAGIC as i64),
            (
                offset_of!(StateHeader, version),
                StateHeader::VERSION as i64,
            ),
            (offset_of!(StateHeader, layout), self.layout as i64),
        ]
    }

    /// Emits code that fails with one of `statuses` for each field of the header that is wrong.
    fn check_header(&self, code: &mut Assembler<'_>, state: Value, statuses: [Status; 3]) {
        for ((offset, wanted), status) in self.header().into_iter().zip(statuses) {
            let found = code.load(state, offset);
            let differs = code.compare(found, IntCC::NotEqual, wanted);
            code.fail_if(differs, status);
        }
    }

    /// Emits a call's check of its state.
    pub fn check(&self, code: &mut Assembler<'_>, tables: &mut Tables, state: Value) {
        if self.bytes > 0 {
            let message = "the context's state was not set up by this model's `init_state`";
            let (status, missing) = (tables.status(Fault::State, message), code.is_zero(state));
            code.fail_if(missing, status);
            self.check_header(code, state, [status; 3]);
        }
    }

    /// Generates `init_state(state)`.
    pub fn generate_init(&self, isa: &dyn TargetIsa) -> Unit {
        Unit::build(isa, Routine::InitState, |code, [state]| {
            if self.bytes > 0 {
                // Padding too, so that a saved state holds nothing else of the process.
                code.run(Routine::Copy, &[state.into(), 0.into(), self.bytes.into()]);
                for (offset, word) in self.header() {
                    code.store(state, offset, word);
                }
                let descriptor = code.address(Item::Tables, 0);
                let first = code.load(descriptor, offset_of!(Descriptor, states));
                code.each(
                    first,
                    self.infos.len(),
                    size_of::<abi::State>(),
                    |code, record| {
                        let initial = code.load(record, offset_of!(abi::State, initial));
                        code.when(initial, |code| {
                            let offset = code.load(record, offset_of!(abi::State, offset));
                            let bytes = code.load(record, offset_of!(abi::State, bytes));
                            let place = code.add(state, offset);
                            code.run(Routine::Copy, &[place, initial, bytes].map(Word::from));
                        });
                    },
                );
            }
            code.finish(&[]);
        })
    }

    /// Generates `restore_state(state, saved, bytes)`.
    pub fn generate_restore(&self, isa: &dyn TargetIsa, tables: &mut Tables) -> Unit {
        let mut status = |message: &str| tables.status(Fault::State, message);
        Unit::build(isa, Routine::RestoreState, |code, [state, saved, bytes]| {
            if self.bytes == 0 {
                code.fail_if(bytes, status("this model has no states"));
                return code.succeed(|_| {});
            }
            let foreign = status("this is not a saved state");
            let short = code.compare(bytes, IntCC::UnsignedLessThan, HEADER_BYTES);
            code.fail_if(short, foreign);
            let version = StateHeader::VERSION;
            let statuses = [
                foreign,
                status(&format!(
                    "the saved state's format is not version {version}, which this model reads"
                )),
                status("the saved state is of a model whose states have other names or types"),
            ];
            self.check_header(code, saved, statuses);
            let differs = code.compare(bytes, IntCC::NotEqual, self.bytes);
            code.fail_if(
                differs,
                status(&format!(
                    "the saved state must be {} bytes long",
                    self.bytes
                )),
            );
            code.run(Routine::Copy, &[state, saved, bytes].map(Word::from));
            code.succeed(|_| {});
        })
    }
}

/// FNV-1a. It is part of the saved format, so it cannot be a hasher whose results may change.
fn fingerprint(states: &[StateInfo]) -> u64 {
    let bytes = states.iter().flat_map(|state| {
        let tensor = &state.tensor;
        let shape = tensor.static_shape().unwrap_or_default();
        let numbers = [
            state.offset,
            tensor.dtype as usize,
            tensor.name.len(),
            shape.len(),
        ];
        let numbers = numbers.into_iter().chain(shape);
        numbers
            .flat_map(|number| (number as u64).to_le_bytes())
            .chain(tensor.name.bytes())
    });
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}
