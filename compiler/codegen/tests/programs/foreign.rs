//! Links Mach-O and COFF files with the LLD that Rust ships. The x86-64 results import nothing, so
//! they can be mapped and run here.
#![cfg(target_arch = "x86_64")]

use std::ffi::c_void;
use std::path::Path;

use object::{Object, ObjectSegment};
use tensorlift_codegen::{Options, compile, native_target};
use tensorlift_loops::{Cpu, Target};
use tensorlift_runtime::Model;
use tensorlift_runtime::abi::{CallFn, Context, Descriptor, Status};

use crate::c_hosts::execute;
use crate::support::*;

/// An executable whose entry point is the model's `describe`.
fn link(triple: &str, target: Target, flags: &str) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    let options = Options {
        triple: Some(triple.parse().unwrap()),
        ..Options::default()
    };
    let artifact = compile(everything(target), &options).unwrap();
    artifact.save(folder.path().join("model.a")).unwrap();
    let libraries = execute(Path::new("."), &["rustc", "--print", "target-libdir"]);
    let linker = Path::new(libraries.trim()).with_file_name("bin/rust-lld");
    let mut words = vec![linker.to_str().unwrap()];
    words.extend(flags.split(' ').chain(["model.a"]));
    execute(folder.path(), &words);
    std::fs::read(folder.path().join("linked.exe")).unwrap()
}

fn link_for_macos(architecture: &str, triple: &str, target: Target) -> Vec<u8> {
    let placement = if architecture == "x86_64" {
        " -no_pie"
    } else {
        ""
    };
    let flags = format!(
        "-flavor darwin -arch {architecture} -platform_version macos 11.0 11.0{placement} \
         -u _model_describe -e _model_describe -o linked.exe"
    );
    link(triple, target, &flags)
}

/// Maps an executable where it was linked for, for good, and calls its entry point.
fn describe(contents: &[u8]) -> &'static Descriptor {
    let file = object::File::parse(contents).unwrap();
    let mut text = None;
    for segment in file.segments().filter(|segment| segment.address() != 0) {
        let (address, bytes) = (segment.address() as usize, segment.data().unwrap());
        text = text.or(Some(address));
        let protection = libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
        let (place, size) = (
            std::ptr::without_provenance_mut(address),
            segment.size() as usize,
        );
        // SAFETY: the mapping replaces nothing, and is as large as the segment.
        unsafe {
            let mapped = libc::mmap(place, size, protection, flags, -1, 0);
            assert_eq!(mapped, place);
            mapped.cast::<u8>().copy_from(bytes.as_ptr(), bytes.len());
        }
    }
    // Mach-O gives its entry point from the start of the text.
    let entry = match file.format() {
        object::BinaryFormat::MachO => text.unwrap() + file.entry() as usize,
        _ => file.entry() as usize,
    };
    // SAFETY: `describe` lies there. It takes nothing and changes only `rax`, in either convention.
    unsafe { std::mem::transmute::<usize, extern "C" fn() -> &'static Descriptor>(entry)() }
}

#[test]
fn mach_o_links_and_runs() {
    link_for_macos(
        "arm64",
        "aarch64-apple-darwin",
        Target::baseline(Cpu::Aarch64),
    );
    let contents = link_for_macos("x86_64", "x86_64-apple-darwin", native_target());
    // SAFETY: the model was compiled just now, and macOS has the calling convention of Linux.
    let model = unsafe { Model::linked(describe(&contents)) }.unwrap();
    let mut session = model.session().unwrap();
    assert_eq!(run(&mut session, &[vector(&[1; 999])]), Ok(vec![4; 999]));
    assert_eq!(run_scalar(session.select("add").unwrap(), 2), Ok(vec![12]));
    assert_eq!(
        run_scalar(session.select("take").unwrap(), 2),
        Ok(vec![1, 2])
    );
}

type Task = extern "win64" fn(*const c_void, i64, i64, i64);
type Call = extern "win64" fn(&Context, &*const i64, &i64, &mut *mut i64, &mut i64) -> Status;

extern "win64" fn in_halves(
    _: *mut c_void,
    task: Task,
    job: *const c_void,
    tasks: i64,
    workers: i64,
) {
    task(job, tasks / 2, tasks, workers - 1);
    task(job, 0, tasks / 2, 0);
}

#[test]
fn coff_links_and_runs() {
    use std::mem::transmute;
    use tensorlift_runtime::abi::ParallelFor;

    let flags = "-flavor link /machine:x64 /subsystem:console /fixed /base:0x200000000 \
                 /entry:model_describe /out:linked.exe";
    let model = describe(&link("x86_64-pc-windows-msvc", native_target(), flags));
    let (mut scratch, mut state) = (vec![0_u8; 1 << 14], vec![0_u8; model.state_bytes]);
    let (x, mut y, mut extent) = ([2_i64; 999], [0_i64; 999], 0);
    // SAFETY: these have the interface's types, in the convention of Windows.
    let (init, call, parallel_for) = unsafe {
        (
            transmute::<*const (), extern "win64" fn(*mut u8)>(model.init_state as _),
            transmute::<CallFn, Call>((*model.entries.items).call),
            transmute::<*const (), ParallelFor>(in_halves as _),
        )
    };
    init(state.as_mut_ptr());
    let context = Context {
        scratch: scratch.as_mut_ptr().cast(),
        scratch_bytes: scratch.len(),
        state: state.as_mut_ptr().cast(),
        workers: 2,
        parallel_for: Some(parallel_for),
        ..Context::default()
    };
    let status = call(
        &context,
        &x.as_ptr(),
        &999,
        &mut y.as_mut_ptr(),
        &mut extent,
    );
    assert_eq!((status, extent, y), (0, 999, [7; 999]));
}
