//! Joins a module's functions and resolves its relocations.

use std::collections::BTreeMap;

use cranelift_codegen::binemit::Reloc;

use crate::module::{Item, Module, Routine};

/// Where each part lies. Only the distances between the first three matter to the code.
#[derive(Clone, Copy)]
pub struct Addresses {
    pub text: u64,
    pub tables: u64,
    pub flags: u64,
    pub weights: u64,
}

/// A module whose functions have their places in one run of text.
pub struct Image<'a> {
    module: &'a Module,
    pub offsets: BTreeMap<Routine, usize>,
    pub text_bytes: usize,
}

impl<'a> Image<'a> {
    pub fn new(module: &'a Module) -> Image<'a> {
        let mut text_bytes = 0_usize;
        let offsets = module.functions.iter().map(|(&routine, code)| {
            let offset = text_bytes.next_multiple_of(routine.alignment());
            text_bytes = offset + code.bytes.len();
            (routine, offset)
        });
        Image {
            module,
            offsets: offsets.collect(),
            text_bytes,
        }
    }

    pub fn address(&self, item: Item, addresses: Addresses) -> u64 {
        match item {
            Item::Code(routine) => addresses.text + self.offsets[&routine] as u64,
            Item::Tables => addresses.tables,
            Item::Flags => addresses.flags,
            Item::Weights => addresses.weights,
        }
    }

    /// Writes position-independent code to `text`.
    pub fn write_text(&self, text: &mut [u8], addresses: Addresses) {
        for (routine, code) in &self.module.functions {
            let start = self.offsets[routine];
            text[start..][..code.bytes.len()].copy_from_slice(&code.bytes);
            for relocation in &code.relocations {
                let offset = start + relocation.offset;
                let target = self.address(relocation.target, addresses) as i64 + relocation.addend;
                let site = addresses.text as i64 + offset as i64;
                let word = text[offset..].first_chunk_mut().expect("it is in the code");
                *word =
                    patch(u32::from_le_bytes(*word), relocation.kind, site, target).to_le_bytes();
            }
        }
    }

    /// The offset of each pointer in the tables, and the address that belongs there.
    pub fn pointers(&self, addresses: Addresses) -> impl Iterator<Item = (usize, u64)> {
        self.module.tables.relocations.iter().map(move |pointer| {
            let target = self.address(pointer.target, addresses);
            (pointer.offset, target.wrapping_add_signed(pointer.addend))
        })
    }

    pub fn write_tables(&self, tables: &mut [u8], addresses: Addresses) {
        let bytes = &self.module.tables.bytes;
        tables[..bytes.len()].copy_from_slice(bytes);
        for (offset, address) in self.pointers(addresses) {
            tables[offset..][..8].copy_from_slice(&address.to_le_bytes());
        }
    }
}

/// The instruction or displacement `word` at `site`, made to refer to `target`.
fn patch(word: u32, kind: Reloc, site: i64, target: i64) -> u32 {
    let field = |value: i64, bits: u32| {
        let reach = 1 << (bits - 1);
        assert!(
            (-reach..reach).contains(&value),
            "{kind} cannot reach so far"
        );
        (value & (2 * reach - 1)) as u32
    };
    match kind {
        Reloc::X86PCRel4 | Reloc::X86CallPCRel4 => field(target - site, 32),
        Reloc::Arm64Call => word | field((target - site) >> 2, 26),
        Reloc::Aarch64AdrPrelPgHi21 => {
            let pages = field((target >> 12) - (site >> 12), 21);
            word | (pages & 3) << 29 | (pages >> 2) << 5
        }
        Reloc::Aarch64AddAbsLo12Nc => word | (target as u32 & 0xfff) << 10,
        _ => unreachable!("entry code makes no {kind} relocation"),
    }
}
