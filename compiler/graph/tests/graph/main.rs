//! Tests of the graph IR.
#![forbid(unsafe_code)]

mod dim;
mod movement;
mod text;
mod verify;

/// Seeded, so that a run fails or passes the same way everywhere.
fn config(cases: u32) -> proptest::test_runner::Config {
    let default = proptest::test_runner::Config::default();
    proptest::test_runner::Config {
        cases: cases * (default.cases / 256).max(1),
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..default
    }
}
