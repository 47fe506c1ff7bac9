//! Constant data with pointers in it, and the messages of statuses.

use cranelift_codegen::binemit::Reloc;
use cranelift_codegen::ir::InstBuilder;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I32, I64};
use cranelift_codegen::isa::TargetIsa;
use rustc_hash::FxHashMap;
use tensorlift_runtime::abi::{self, Fault, Status};

use super::assembler::Unit;
use crate::module::{Blob, Item, Relocation, Routine};

/// Starts with room for the descriptor. Places in it are offsets.
pub struct Tables {
    pub blob: Blob,
    strings: FxHashMap<String, usize>,
    /// Where the text of each status lies.
    messages: Vec<(Item, usize)>,
    statuses: FxHashMap<(Fault, Item, usize), Status>,
}

impl Tables {
    pub fn new() -> Tables {
        let mut tables = Tables {
            blob: Blob::default(),
            strings: FxHashMap::default(),
            messages: Vec::new(),
            statuses: FxHashMap::default(),
        };
        tables.allocate(size_of::<abi::Descriptor>());
        let success = tables.string("success");
        tables.messages.push((Item::Tables, success));
        tables
    }

    /// Appends zeroed bytes, aligned to a word.
    pub fn allocate(&mut self, bytes: usize) -> usize {
        let start = self.blob.bytes.len().next_multiple_of(8);
        self.blob.bytes.resize(start + bytes, 0);
        start
    }

    pub fn set(&mut self, place: usize, word: i64) {
        self.blob.bytes[place..][..8].copy_from_slice(&word.to_le_bytes());
    }

    pub fn set_size(&mut self, place: usize, size: usize) {
        self.set(place, size as i64);
    }

    pub fn point(&mut self, place: usize, target: Item, offset: usize) {
        self.blob.relocations.push(Relocation {
            offset: place,
            kind: Reloc::Abs8,
            target,
            addend: offset as i64,
        });
    }

    /// Points to a C string.
    pub fn set_text(&mut self, place: usize, text: &str) {
        let string = self.string(text);
        self.point(place, Item::Tables, string);
    }

    /// Fills an [`abi::List`] of `T`. `write` is given each item's place.
    pub fn set_list<T, U>(
        &mut self,
        place: usize,
        items: &[U],
        mut write: impl FnMut(&mut Tables, usize, &U),
    ) {
        let start = self.allocate(items.len() * size_of::<T>());
        if !items.is_empty() {
            self.point(
                place + std::mem::offset_of!(abi::List<T>, items),
                Item::Tables,
                start,
            );
        }
        self.set_size(
            place + std::mem::offset_of!(abi::List<T>, count),
            items.len(),
        );
        for (index, item) in items.iter().enumerate() {
            write(self, start + index * size_of::<T>(), item);
        }
    }

    pub fn string(&mut self, text: &str) -> usize {
        if let Some(&start) = self.strings.get(text) {
            return start;
        }
        let start = self.blob.bytes.len();
        // A zero byte would end the string early, and make different names equal.
        self.blob
            .bytes
            .extend(text.replace('\0', "\u{fffd}").bytes().chain([0]));
        self.strings.insert(text.into(), start);
        start
    }

    pub fn status(&mut self, fault: Fault, message: &str) -> Status {
        let string = self.string(message);
        self.status_at(fault, Item::Tables, string)
    }

    /// A status whose message lies at `offset` in `item`.
    pub fn status_at(&mut self, fault: Fault, item: Item, offset: usize) -> Status {
        *self
            .statuses
            .entry((fault, item, offset))
            .or_insert_with(|| {
                self.messages.push((item, offset));
                (self.messages.len() as Status - 1) << 8 | fault as Status
            })
    }

    /// Generates `message(status)`, after which no status can be added.
    pub fn generate_message(&mut self, isa: &dyn TargetIsa) -> Unit {
        let mut messages = std::mem::take(&mut self.messages);
        let known = messages.len();
        messages.push((
            Item::Tables,
            self.string("this is not a status of this model"),
        ));
        let list = self.allocate(8 * messages.len());
        for (index, (item, offset)) in messages.into_iter().enumerate() {
            self.point(list + 8 * index, item, offset);
        }
        Unit::build(isa, Routine::Message, |code, [status]| {
            // The upper half of a 32-bit argument's register is undefined.
            let status = code.builder.ins().ireduce(I32, status);
            let status = code.builder.ins().uextend(I64, status);
            let number = code.shift_right(status, 8);
            let number = code.min(number, known);
            let bare_kind = code.add(status, -1);
            let bare_kind = code.compare(bare_kind, IntCC::UnsignedLessThan, 255);
            let number = code.select(bare_kind, known, number);
            let (list, offset) = (code.address(Item::Tables, list), code.multiply(number, 8));
            let place = code.add(list, offset);
            let message = code.load(place, 0);
            code.finish(&[message]);
        })
    }
}
