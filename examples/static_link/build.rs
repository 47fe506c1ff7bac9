//! Compiles the model to a static library for the target that Cargo builds for.
#![forbid(unsafe_code)]

use std::env::var;

use tensorlift::{Cpu, Options};

const MODEL: &str = "../shapes/model.onnx";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (folder, target) = (var("OUT_DIR")?, var("TARGET")?);
    // The program may run on another machine than this one, so ask for little.
    let arm = var("CARGO_CFG_TARGET_ARCH")? == "aarch64";
    let cpu = if arm { Cpu::Aarch64 } else { Cpu::X86V2 };
    let options = Options::default().name("shapes").target(&target).cpu(cpu);
    tensorlift::build(MODEL, &options)?.save(format!("{folder}/libshapes.a"))?;

    println!("cargo::rerun-if-changed={MODEL}");
    println!("cargo::rustc-link-search=native={folder}");
    println!("cargo::rustc-link-lib=static=shapes");
    Ok(())
}
