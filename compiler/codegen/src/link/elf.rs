//! Writes a shared object that imports nothing.
//!
//! The file holds, in order: what the dynamic linker reads, text, tables, flags, what only tools
//! read, and the weights. The weights come last so that they can be streamed.

use std::io::{self, Write};

use object::write::StringId;
use object::write::elf::{
    FileHeader, ProgramHeader, Rel, SectionHeader, SectionIndex, Sym, Writer,
};
use object::{Endianness, elf};
use target_lexicon::{Architecture, BinaryFormat};
use tensorlift_loops::ALIGNMENT;
use tensorlift_runtime::abi;

use super::image::{Addresses, Image};
use crate::module::{FLAG_BYTES, Item, Module, Routine};

const LOADS: usize = 5;
const PROGRAM_HEADERS: u32 = LOADS as u32 + 4;
const DYNAMIC_ENTRIES: usize = 10;
const RELOCATION_BYTES: usize = size_of::<elf::Rela64<Endianness>>();
const SYMBOL_BYTES: usize = size_of::<elf::Sym64<Endianness>>();

/// A range of the file, and where it is mapped.
#[derive(Clone, Copy)]
struct Span {
    offset: usize,
    bytes: usize,
    address: u64,
}

/// Where everything lies.
struct Layout {
    page: usize,
    note: Span,
    hash: Span,
    dynamic_symbols: Span,
    dynamic_strings: Span,
    relocations: Span,
    text: Span,
    tables: Span,
    dynamic: Span,
    flags: Span,
    weights: Span,
}

struct Symbol<'a> {
    routine: Routine,
    name: &'a str,
    id: StringId,
}

/// Writes all that comes before the weights.
pub fn write_shared_object_head(module: &Module, sink: &mut dyn Write) -> io::Result<()> {
    let triple = &module.triple;
    if triple.binary_format != BinaryFormat::Elf {
        return Err(io::Error::other(format!(
            "shared objects are made for Linux only; for {triple}, write an object or a static library"
        )));
    }
    let mut names: Vec<_> = module
        .functions
        .keys()
        .map(|&routine| (routine, module.symbol(routine)))
        .collect();
    // Local symbols come first.
    names.sort_by_key(|(routine, _)| routine.is_exported());
    let mut head = Vec::new();
    let writer = Writer::new(Endianness::Little, true, &mut head);
    write_head(writer, module, &names).map_err(io::Error::other)?;
    sink.write_all(&head)
}

fn write_head<'a>(
    mut writer: Writer<'a>,
    module: &Module,
    names: &'a [(Routine, String)],
) -> object::write::Result<()> {
    let image = Image::new(module);
    let (machine, relative, page) = match module.triple.architecture {
        Architecture::X86_64 => (elf::EM_X86_64, elf::R_X86_64_RELATIVE, 4 << 10),
        _ => (elf::EM_AARCH64, elf::R_AARCH64_RELATIVE, 64 << 10),
    };

    writer.reserve_null_section_index();
    writer.reserve_hash_section_index();
    let dynamic_symbol_section = writer.reserve_dynsym_section_index();
    writer.reserve_dynstr_section_index();
    let mut section = |name: &'static str| {
        let index = writer.reserve_section_index();
        (index, writer.add_section_name(name.as_bytes()))
    };
    let [note, relocations, text, tables] =
        [".note.tensorlift", ".rela.dyn", ".text", ".data.rel.ro"].map(&mut section);
    writer.reserve_dynamic_section_index();
    let [flags, weights] = [".data", ".rodata"].map(|name| {
        writer.reserve_section_index();
        writer.add_section_name(name.as_bytes())
    });
    writer.reserve_symtab_section_index();
    writer.reserve_strtab_section_index();
    writer.reserve_shstrtab_section_index();

    let names = names
        .iter()
        .map(|(routine, name)| (*routine, name.as_str()));
    let exported = names.clone().filter(|(routine, _)| routine.is_exported());
    let exports: Vec<Symbol> = exported
        .chain([(Routine::Describe, abi::DESCRIBE_SYMBOL)])
        .map(|(routine, name)| {
            writer.reserve_dynamic_symbol_index();
            let id = writer.add_dynamic_string(name.as_bytes());
            Symbol { routine, name, id }
        })
        .collect();
    let symbols: Vec<Symbol> = names
        .map(|(routine, name)| {
            writer.reserve_symbol_index(Some(text.0));
            let id = writer.add_string(name.as_bytes());
            Symbol { routine, name, id }
        })
        .collect();

    let layout = Layout::reserve(&mut writer, module, &image, page);
    let addresses = Addresses {
        text: layout.text.address,
        tables: layout.tables.address,
        flags: layout.flags.address,
        weights: layout.weights.address,
    };
    let entry = |symbol: &Symbol| {
        let binding = match symbol.routine.is_exported() {
            true => elf::STB_GLOBAL,
            false => elf::STB_LOCAL,
        };
        Sym {
            name: Some(symbol.id),
            section: Some(text.0),
            st_info: binding << 4 | elf::STT_FUNC,
            st_other: elf::STV_DEFAULT,
            st_shndx: 0,
            st_value: image.address(Item::Code(symbol.routine), addresses),
            st_size: module.functions[&symbol.routine].bytes.len() as u64,
        }
    };

    writer.write_file_header(&FileHeader {
        os_abi: elf::ELFOSABI_NONE,
        abi_version: 0,
        e_type: elf::ET_DYN,
        e_machine: machine,
        e_entry: 0,
        e_flags: 0,
    })?;
    layout.write_program_headers(&mut writer);
    let count = writer.dynamic_symbol_count();
    writer.write_hash(count, count, |index| {
        let symbol = &exports[index.checked_sub(1)? as usize];
        Some(elf::hash(symbol.name.as_bytes()))
    });
    writer.write_null_dynamic_symbol();
    for symbol in &exports {
        writer.write_dynamic_symbol(&entry(symbol));
    }
    writer.write_dynstr();
    write_contents(&mut writer, &layout, &image, addresses, relative)?;
    writer.write_null_symbol();
    for symbol in &symbols {
        writer.write_symbol(&entry(symbol));
    }
    writer.write_strtab();
    writer.write_shstrtab();

    writer.write_null_section_header();
    writer.write_hash_section_header(layout.hash.address);
    writer.write_dynsym_section_header(layout.dynamic_symbols.address, 1);
    writer.write_dynstr_section_header(layout.dynamic_strings.address);
    let names = [note.1, relocations.1, text.1, tables.1, flags, weights];
    layout.write_section_headers(&mut writer, names, dynamic_symbol_section);
    let locals = symbols
        .iter()
        .filter(|symbol| !symbol.routine.is_exported());
    writer.write_symtab_section_header(1 + locals.count() as u32);
    writer.write_strtab_section_header();
    writer.write_shstrtab_section_header();
    writer.pad_until(layout.weights.offset);
    Ok(())
}

/// Writes from the note to the flags.
fn write_contents(
    writer: &mut Writer<'_>,
    layout: &Layout,
    image: &Image<'_>,
    addresses: Addresses,
    relative: u32,
) -> object::write::Result<()> {
    writer.pad_until(layout.note.offset);
    writer.write(&note());
    writer.pad_until(layout.relocations.offset);
    for (offset, address) in image.pointers(addresses) {
        let relocation = Rel {
            r_offset: addresses.tables + offset as u64,
            r_sym: 0,
            r_type: relative,
            r_addend: address as i64,
        };
        writer.write_relocation(true, &relocation);
    }
    let mut text = vec![0; layout.text.bytes];
    image.write_text(&mut text, addresses);
    writer.pad_until(layout.text.offset);
    writer.write(&text);
    let mut tables = vec![0; layout.tables.bytes];
    image.write_tables(&mut tables, addresses);
    writer.pad_until(layout.tables.offset);
    writer.write(&tables);

    let relocation_count = layout.relocations.bytes / RELOCATION_BYTES;
    let entries: [_; DYNAMIC_ENTRIES] = [
        (elf::DT_HASH, layout.hash.address),
        (elf::DT_SYMTAB, layout.dynamic_symbols.address),
        (elf::DT_SYMENT, SYMBOL_BYTES as u64),
        (elf::DT_STRTAB, layout.dynamic_strings.address),
        (elf::DT_STRSZ, layout.dynamic_strings.bytes as u64),
        (elf::DT_RELA, layout.relocations.address),
        (elf::DT_RELASZ, layout.relocations.bytes as u64),
        (elf::DT_RELAENT, RELOCATION_BYTES as u64),
        (elf::DT_RELACOUNT, relocation_count as u64),
        (elf::DT_NULL, 0),
    ];
    writer.write_align_dynamic();
    for (tag, value) in entries {
        writer.write_dynamic(tag, value)?;
    }
    writer.pad_until(layout.flags.offset + layout.flags.bytes);
    Ok(())
}

/// Lets a loader refuse a foreign or newer file before it runs any of it.
fn note() -> Vec<u8> {
    // The last byte of the owner is padding.
    let fields = [abi::NOTE_OWNER.len() as u32 - 1, 0, abi::VERSION];
    [fields.map(u32::to_le_bytes).as_flattened(), abi::NOTE_OWNER].concat()
}

impl Span {
    /// From the start of this span to the end of `last`.
    fn through(self, last: Span) -> Span {
        let bytes = last.offset + last.bytes - self.offset;
        Span { bytes, ..self }
    }
}

impl Layout {
    fn reserve(writer: &mut Writer<'_>, module: &Module, image: &Image<'_>, page: usize) -> Layout {
        writer.reserve_file_header();
        writer.reserve_program_headers(PROGRAM_HEADERS);
        // Each segment is mapped one page further from its offset than the one before. So no two
        // share a page of memory, and the file needs no padding between them.
        let mut span = |segment: usize, reserve: &dyn Fn(&mut Writer<'_>) -> usize| {
            let offset = reserve(writer);
            Span {
                offset,
                bytes: writer.reserved_len() - offset,
                address: (offset + segment * page) as u64,
            }
        };
        let pointers = module.tables.relocations.len();
        Layout {
            page,
            hash: span(0, &|writer| {
                let count = writer.dynamic_symbol_count();
                writer.reserve_hash(count, count)
            }),
            dynamic_symbols: span(0, &|writer| writer.reserve_dynsym()),
            dynamic_strings: span(0, &|writer| writer.reserve_dynstr()),
            note: span(0, &|writer| writer.reserve(note().len(), 4)),
            relocations: span(0, &|writer| writer.reserve_relocations(pointers, true)),
            text: span(1, &|writer| writer.reserve(image.text_bytes, ALIGNMENT)),
            tables: span(2, &|writer| {
                writer.reserve(module.tables.bytes.len(), ALIGNMENT)
            }),
            dynamic: span(2, &|writer| writer.reserve_dynamic(DYNAMIC_ENTRIES)),
            flags: span(3, &|writer| writer.reserve(FLAG_BYTES, ALIGNMENT)),
            weights: Span {
                bytes: module.description.weight_bytes,
                ..span(4, &|writer| {
                    writer.reserve_symtab();
                    writer.reserve_strtab();
                    writer.reserve_shstrtab();
                    writer.reserve_section_headers();
                    writer.reserve(0, ALIGNMENT)
                })
            },
        }
    }

    fn write_program_headers(&self, writer: &mut Writer<'_>) {
        let nothing = Span {
            offset: 0,
            bytes: 0,
            address: 0,
        };
        let relocated = self.tables.through(self.dynamic);
        let (read, write) = (elf::PF_R, elf::PF_R | elf::PF_W);
        let headers: [_; PROGRAM_HEADERS as usize] = [
            (
                elf::PT_LOAD,
                read,
                nothing.through(self.relocations),
                self.page,
            ),
            (elf::PT_LOAD, read | elf::PF_X, self.text, self.page),
            (elf::PT_LOAD, write, relocated, self.page),
            (elf::PT_LOAD, write, self.flags, self.page),
            (elf::PT_LOAD, read, self.weights, self.page),
            (elf::PT_DYNAMIC, write, self.dynamic, 8),
            (elf::PT_NOTE, read, self.note, 4),
            (elf::PT_GNU_STACK, write, nothing, 16),
            (elf::PT_GNU_RELRO, read, relocated, 1),
        ];
        writer.write_align_program_headers();
        for (kind, flags, span, alignment) in headers {
            let mut end = span.address + span.bytes as u64;
            if kind == elf::PT_GNU_RELRO {
                // The dynamic linker protects whole pages only.
                end = end.next_multiple_of(self.page as u64);
            }
            writer.write_program_header(&ProgramHeader {
                p_type: kind,
                p_flags: flags,
                p_offset: span.offset as u64,
                p_vaddr: span.address,
                p_paddr: span.address,
                p_filesz: span.bytes as u64,
                p_memsz: end - span.address,
                p_align: alignment as u64,
            });
        }
    }

    /// Writes the headers from the note's to the weights'.
    fn write_section_headers(
        &self,
        writer: &mut Writer<'_>,
        [note, relocations, text, tables, flags, weights]: [StringId; 6],
        dynamic_symbols: SectionIndex,
    ) {
        let header = |name, span: Span, kind, flags: u32, alignment: usize| SectionHeader {
            name: Some(name),
            sh_type: kind,
            sh_flags: (elf::SHF_ALLOC | flags).into(),
            sh_addr: span.address,
            sh_offset: span.offset as u64,
            sh_size: span.bytes as u64,
            sh_link: 0,
            sh_info: 0,
            sh_addralign: alignment as u64,
            sh_entsize: 0,
        };
        let contents = |name, span, flags| header(name, span, elf::SHT_PROGBITS, flags, ALIGNMENT);
        writer.write_section_header(&header(note, self.note, elf::SHT_NOTE, 0, 4));
        writer.write_section_header(&SectionHeader {
            sh_link: dynamic_symbols.0,
            sh_entsize: RELOCATION_BYTES as u64,
            ..header(relocations, self.relocations, elf::SHT_RELA, 0, 8)
        });
        writer.write_section_header(&contents(text, self.text, elf::SHF_EXECINSTR));
        writer.write_section_header(&contents(tables, self.tables, elf::SHF_WRITE));
        writer.write_dynamic_section_header(self.dynamic.address);
        writer.write_section_header(&contents(flags, self.flags, elf::SHF_WRITE));
        writer.write_section_header(&contents(weights, self.weights, 0));
    }
}
