//! The stress cases in `tests/cases`, and the models that `export.py` writes from `models`.

use std::io::{Write, stderr};
use std::path::Path;

use tensorlift::{Cpu, Target};

use crate::folder::{Engine, Outcome, Tolerance, folders, run};

const TOLERANCE: Tolerance = Tolerance {
    relative: 1e-3,
    absolute: 1e-5,
};

/// Each folder of test folders, and the least number that it must hold.
const SUITES: [(&str, usize); 2] = [("tests/cases", 28), ("target/model-tests", 50)];

fn check(engine: Engine) {
    let mut cases = Vec::new();
    for (suite, least) in SUITES {
        let found = folders(&Path::new(env!("CARGO_MANIFEST_DIR")).join(suite));
        assert!(
            found.len() >= least,
            "{suite} holds only {} folders; run scripts/setup",
            found.len()
        );
        cases.extend(found);
    }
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
