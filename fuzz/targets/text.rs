//! Any text is refused, or parses as a valid graph whose printed form parses again.
#![no_main]

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use tensorlift_fuzz::{check_graph, mutate, words};
use tensorlift_graph::Graph;

fuzz_target!(|text: &str| {
    let Ok(graph) = text.parse::<Graph>() else {
        return;
    };
    let printed = graph.to_string();
    if let Err(error) = printed.parse::<Graph>() {
        panic!("the printed graph does not parse: {error}\n{printed}");
    }
    check_graph(&graph);
});

fuzz_mutator!(|buffer: &mut [u8], size: usize, limit: usize, seed: u32| {
    mutate(words::mutate, buffer, size, limit, seed)
});
