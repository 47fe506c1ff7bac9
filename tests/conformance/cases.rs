//! The stress cases in `tests/cases`.

use std::io::{Write, stderr};
use std::path::Path;

use tensorlift::{Cpu, Target};

use crate::folder::{Engine, Outcome, Tolerance, folders, run};

const TOLERANCE: Tolerance = Tolerance {
    relative: 1e-3,
    absolute: 1e-5,
};

fn check(engine: Engine) {
    let cases = folders(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cases"));
    assert!(cases.len() >= 28, "found only {} cases", cases.len());
    let outcomes = cases
        .iter()
        .map(|(name, folder)| (name, run(folder, engine, TOLERANCE)));
    let failures: Vec<String> = outcomes
        .filter(|(_, outcome)| *outcome != Outcome::Passed)
        .map(|(name, outcome)| format!("{name}: {outcome:?}"))
        .collect();
    assert!(
        failures.is_empty(),
        "with {engine:?}:\n{}",
        failures.join("\n")
    );
}

#[test]
fn cases_pass_interpreted() {
    check(Engine::Interpreter);
}

#[test]
fn cases_pass_at_each_level() {
    let native = tensorlift_codegen::native_target().cpu;
    for cpu in [Cpu::X86V2, Cpu::X86V3, Cpu::X86V4, Cpu::Aarch64] {
        let runs = cpu == native || (native != Cpu::Aarch64 && (cpu as u8) < native as u8);
        if runs {
            check(Engine::Compiled(Some(Target::baseline(cpu))));
        } else {
            // Unlike `eprintln!`, this is shown when the test passes.
            writeln!(
                stderr(),
                "the cases do not run for {cpu:?} on this processor"
            )
            .unwrap();
        }
    }
}
