//! What the fuzz targets share.
#![forbid(unsafe_code)]

pub mod protobuf;
pub mod words;

use fastrand::Rng;
use tensorlift_graph::Graph;

/// Sizes and axes at which arithmetic tends to go wrong.
const EXTREMES: [i64; 8] = [
    33,
    1 << 16,
    i32::MAX as i64,
    1 << 32,
    1 << 46,
    i64::MAX,
    i64::MIN,
    i32::MIN as i64,
];

fn number(random: &mut Rng) -> i64 {
    match random.u8(..4) {
        0 => EXTREMES[random.usize(..EXTREMES.len())],
        1 => random.i64(0..30),
        _ => random.i64(-3..6),
    }
}

/// Gives a changed input that keeps its structure, if it finds any.
pub type Mutator = fn(&[u8], &mut Rng) -> Option<Vec<u8>>;

/// Mutates the first `size` bytes of `buffer` as libFuzzer asks, and gives their new number.
pub fn mutate(mutator: Mutator, buffer: &mut [u8], size: usize, limit: usize, seed: u32) -> usize {
    let mut random = Rng::with_seed(seed.into());
    // Plain mutations test the syntax, and few of them get past it.
    if random.u8(..4) != 0
        && let Some(mutant) = mutator(&buffer[..size], &mut random)
        && mutant.len() <= limit
    {
        buffer[..mutant.len()].copy_from_slice(&mutant);
        return mutant.len();
    }
    libfuzzer_sys::fuzzer_mutate(buffer, size, limit)
}

/// Takes a graph that a parser accepted as far as the planner's door.
///
/// # Panics
///
/// If it is not valid, before or after it is simplified.
pub fn check_graph(graph: &Graph) {
    graph.verify().expect("an accepted graph is valid");
    let simplified = tensorlift_passes::simplify(graph);
    simplified.verify().expect("a simplified graph is valid");
}
