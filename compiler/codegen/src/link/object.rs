//! Writes relocatable objects and static libraries.

use std::collections::BTreeMap;
use std::io::{self, Seek, SeekFrom, Write};

use ar_archive_writer::{ArchiveKind, DEFAULT_OBJECT_READER, NewArchiveMember};
use cranelift_module::{
    DataDescription, DataId, FuncId, Linkage, Module as _, ModuleReloc, ModuleRelocTarget,
};
use cranelift_object::{ObjectBuilder, ObjectModule};
use object::write::{Object, StandardSegment, SymbolSection};
use object::{SectionFlags, SectionKind, elf};
use target_lexicon::{Architecture, BinaryFormat};
use tensorlift_loops::ALIGNMENT;

use crate::module::{FLAG_BYTES, Item, Module, Routine};
use crate::weights::Weights;
use crate::{Error, entry};

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// Linkers put ordinary sections within 2 GiB of the code, so weights above this go elsewhere.
const LARGE_WEIGHTS: usize = 256 << 20;

pub fn write_object(module: &Module, weights: &Weights, sink: &mut dyn Write) -> Result<(), Error> {
    let triple = &module.triple;
    if triple.binary_format != BinaryFormat::Elf && weights.bytes >= i32::MAX as usize {
        let message = format!("an object for {triple} cannot hold 2 GiB of weights");
        return Err(Error::Options(message));
    }
    let weights = weights.to_memory()?;
    let object = build(module, &weights).map_err(io::Error::other)?;
    let written = object.write_stream(sink);
    Ok(written.map_err(|error| io::Error::other(error.to_string()))?)
}

pub fn write_archive(
    module: &Module,
    weights: &Weights,
    sink: &mut dyn Write,
) -> Result<(), Error> {
    let mut object = Vec::new();
    write_object(module, weights, &mut object)?;
    let kind = match module.triple.binary_format {
        BinaryFormat::Macho => ArchiveKind::Darwin,
        BinaryFormat::Coff => ArchiveKind::Coff,
        _ => ArchiveKind::Gnu,
    };
    let name = format!("{}.o", module.description.name);
    let members = [NewArchiveMember::new(object, &DEFAULT_OBJECT_READER, name)];
    let mut sink = Counted { sink, position: 0 };
    Ok(ar_archive_writer::write_archive_to_stream(
        &mut sink, &members, kind, false, None,
    )?)
}

/// The archive writer asks for its position, but never moves.
struct Counted<'a> {
    sink: &'a mut dyn Write,
    position: u64,
}

impl Write for Counted<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.sink.write(bytes)?;
        self.position += written as u64;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.sink.flush()
    }
}

impl Seek for Counted<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        match to {
            SeekFrom::Current(0) => Ok(self.position),
            _ => Err(io::ErrorKind::NotSeekable.into()),
        }
    }
}

struct Ids {
    functions: BTreeMap<Routine, FuncId>,
    tables: DataId,
    flags: DataId,
    weights: DataId,
}

impl Ids {
    fn target(&self, item: Item) -> ModuleRelocTarget {
        match item {
            Item::Code(routine) => self.functions[&routine].into(),
            Item::Tables => self.tables.into(),
            Item::Flags => self.flags.into(),
            Item::Weights => self.weights.into(),
        }
    }
}

fn build<'a>(module: &Module, weights: &'a [u8]) -> Result<Object<'a>, Failure> {
    let name = &module.description.name;
    let isa = entry::isa(&module.triple);
    let signature = cranelift_codegen::ir::Signature::new(isa.default_call_conv());
    let builder = ObjectBuilder::new(
        isa,
        name.as_str(),
        cranelift_module::default_libcall_names(),
    )?;
    let mut output = ObjectModule::new(builder);

    let mut functions = BTreeMap::new();
    for &routine in module.functions.keys() {
        let linkage = match routine.is_exported() {
            true => Linkage::Export,
            false => Linkage::Local,
        };
        let id = output.declare_function(&module.symbol(routine), linkage, &signature)?;
        functions.insert(routine, id);
    }
    let mut declare = |part: &str, writable| {
        let declared =
            output.declare_data(&format!("{name}_{part}"), Linkage::Local, writable, false);
        declared.map_err(Failure::from)
    };
    let ids = Ids {
        functions,
        tables: declare("tables", false)?,
        flags: declare("flags", true)?,
        weights: declare("weights", false)?,
    };

    for (routine, code) in &module.functions {
        let relocations = code.relocations.iter().map(|relocation| ModuleReloc {
            offset: relocation.offset as u32,
            kind: relocation.kind,
            name: ids.target(relocation.target),
            addend: relocation.addend,
        });
        let relocations: Vec<_> = relocations.collect();
        let (id, alignment) = (ids.functions[routine], routine.alignment() as u64);
        output.define_function_bytes(id, alignment, &code.bytes, &relocations)?;
    }

    let mut tables = DataDescription::new();
    tables.set_align(8);
    tables.define(module.tables.bytes.clone().into());
    for pointer in &module.tables.relocations {
        let target = tables.import_global_value(ids.target(pointer.target));
        tables.write_data_addr(pointer.offset as u32, target, pointer.addend);
    }
    output.define_data(ids.tables, &tables)?;
    // The weights get a stand-in, since `define_data` would copy them twice.
    for (id, bytes) in [(ids.flags, FLAG_BYTES), (ids.weights, 1)] {
        let mut zeros = DataDescription::new();
        zeros.set_align(8);
        zeros.define_zeroinit(bytes);
        output.define_data(id, &zeros)?;
    }

    let product = output.finish();
    let symbol = product.data_symbol(ids.weights);
    let mut object: Object<'a> = product.object;
    let section = add_weights(&mut object, module, weights);
    let symbol = object.symbol_mut(symbol);
    (symbol.section, symbol.value, symbol.size) = (section, 0, weights.len() as u64);
    Ok(object)
}

fn add_weights<'a>(object: &mut Object<'a>, module: &Module, weights: &'a [u8]) -> SymbolSection {
    let large = weights.len() > LARGE_WEIGHTS && module.triple.architecture == Architecture::X86_64;
    let name = match module.triple.binary_format {
        BinaryFormat::Macho => "__weights",
        BinaryFormat::Coff => ".rdata$w",
        _ if large => ".lrodata",
        _ => ".rodata.weights",
    };
    let segment = object.segment_name(StandardSegment::Text).to_vec();
    let id = object.add_section(segment, name.into(), SectionKind::ReadOnlyData);
    let section = object.section_mut(id);
    // Some linkers drop an empty section, and then miss its symbol.
    let contents = if weights.is_empty() { &[0] } else { weights };
    section.set_data(contents, ALIGNMENT as u64);
    if name == ".lrodata" {
        const SHF_X86_64_LARGE: u32 = 0x1000_0000;
        let sh_flags = (elf::SHF_ALLOC | SHF_X86_64_LARGE).into();
        section.flags = SectionFlags::Elf { sh_flags };
    }
    SymbolSection::Section(id)
}
