//! Lets a short kernel use threads if its data lies in their caches.
//!
//! On one thread it would fetch that data, and the next kernel would fetch it back. Between distant
//! cores that takes about a cycle a byte, far longer than the kernel's own work.

use tensorlift_graph::Dim;
use tensorlift_kernel::{Schedule, estimate};
use tensorlift_loops::{Launch, Place, Step};

use super::memory::Buffer;

/// Sets the cycles of a draft's launches, by which the number of their threads is chosen.
pub(super) fn set_cycles(steps: &mut [Step], buffers: &[Buffer], schedules: &[Schedule]) {
    let mut launches = Vec::new();
    gather(steps, false, &mut launches);
    let touched = |launch: &Launch| -> Vec<usize> {
        let number = |place: &Place| match place {
            &Place::Heap(buffer) => Some(buffer),
            _ => None,
        };
        launch.buffers.iter().filter_map(number).collect()
    };
    // A buffer is spread over no more threads than its heaviest kernel has.
    let mut heaviest: Vec<Option<(f64, &Dim)>> = vec![None; buffers.len()];
    for (launch, _) in &mut launches {
        let cycles = &schedules[launch.kernel].cycles;
        launch.cycles = cycles.clone();
        let likely = estimate(cycles);
        for buffer in touched(launch) {
            if buffers[buffer].is_computed() && heaviest[buffer].is_none_or(|old| old.0 < likely) {
                heaviest[buffer] = Some((likely, cycles));
            }
        }
    }
    // What a loop reads again and again stays in the cache of the thread that runs it.
    for (launch, _) in launches.into_iter().filter(|(_, in_loop)| !in_loop) {
        let own = estimate(&launch.cycles);
        let spread = touched(launch).into_iter().filter_map(|buffer| {
            let (_, cycles) = heaviest[buffer].filter(|heaviest| heaviest.0 > own)?;
            let bounds = [cycles, &buffers[buffer].bytes, &launch.traffic];
            let likely = bounds.map(estimate).into_iter().fold(f64::MAX, f64::min);
            (likely > own).then_some((likely, bounds))
        });
        if let Some((_, [cycles, bytes, traffic])) = spread.max_by(|a, b| a.0.total_cmp(&b.0)) {
            let moving = cycles.minimum(bytes).minimum(traffic);
            launch.cycles = launch.cycles.maximum(moving);
        }
    }
}

/// Lists each launch, and whether it is in a loop.
fn gather<'a>(steps: &'a mut [Step], in_loop: bool, found: &mut Vec<(&'a mut Launch, bool)>) {
    for step in steps {
        match step {
            Step::Launch(launch) => found.push((launch, in_loop)),
            Step::If {
                then, otherwise, ..
            } => {
                gather(then, in_loop, found);
                gather(otherwise, in_loop, found);
            }
            Step::Loop { body, .. } => gather(body, true, found),
            _ => {}
        }
    }
}
