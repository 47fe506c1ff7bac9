//! Lets a short kernel use threads if its data lies in their caches.
//!
//! On one thread it would fetch that data, and the next kernel would fetch it back. Between distant
//! cores that takes about a cycle a byte, far longer than the kernel's own work.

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
    // A buffer is spread over no more threads than its heaviest kernel has. These are estimates,
    // since another launch's sizes may have no value yet.
    let mut spread = vec![0.0_f64; buffers.len()];
    for (launch, _) in &mut launches {
        launch.cycles = schedules[launch.kernel].cycles.clone();
        let cycles = estimate(&launch.cycles);
        for buffer in touched(launch) {
            if buffers[buffer].is_computed() {
                spread[buffer] = cycles
                    .min(estimate(&buffers[buffer].bytes))
                    .max(spread[buffer]);
            }
        }
    }
    // What a loop reads again and again stays in the cache of the thread that runs it.
    for (launch, _) in launches.into_iter().filter(|(_, in_loop)| !in_loop) {
        let most = touched(launch)
            .into_iter()
            .map(|buffer| spread[buffer])
            .fold(0.0, f64::max);
        if most.min(estimate(&launch.traffic)) > estimate(&launch.cycles) {
            launch.cycles = launch.cycles.maximum(launch.traffic.minimum(most as i64));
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
