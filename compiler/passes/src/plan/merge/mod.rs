//! Merges the kernels of a procedure, once their buffers and addresses are known.
//!
//! Fusion gives each stored value a kernel, and lowering adds copies. Here copies give way to
//! writing in place, and maps over the same elements become one kernel with several stores.

mod in_place;
mod map;
mod recurrence;
mod siblings;

use std::ops::Range;

use tensorlift_graph::Dim;
use tensorlift_loops::{Place, Step, Target};

use super::fused::Fused;
use super::library::Library;
use super::memory::{Buffer, Draft, Storage};

/// Merges `kernels`, which the launches of `draft` number in order, and moves them to the library.
pub(super) fn finish(
    draft: &mut Draft,
    kernels: Vec<Fused>,
    library: &mut Library,
    target: &Target,
) {
    let mut outline = Outline {
        buffers: &draft.buffers,
        runs: Vec::new(),
        interrupted: true,
        seen_elsewhere: vec![false; draft.buffers.len()],
        binds_sizes: false,
    };
    outline.walk(&draft.steps, &kernels);
    let mut kernels: Vec<Option<Fused>> = kernels.into_iter().map(Some).collect();
    in_place::drop_copies(&mut kernels, &outline);
    siblings::merge(&mut kernels, &outline, target);
    recurrence::join_all(&mut draft.steps, &mut kernels, &outline, target);
    in_place::reuse_operands(&mut kernels, &outline);

    let mut used = outline.seen_elsewhere;
    for &buffer in kernels.iter().flatten().flat_map(|fused| &fused.buffers) {
        used[buffer] = true;
    }
    let mut filler = Filler {
        kernels,
        buffers: &draft.buffers,
        used,
        library,
    };
    filler.fill(&mut draft.steps);
}

/// What the steps other than launches mean for the kernels.
struct Outline<'a> {
    buffers: &'a [Buffer],
    /// Kernels that follow each other with nothing in between that could branch or fail.
    runs: Vec<Range<usize>>,
    interrupted: bool,
    /// The buffers that such steps read or write.
    seen_elsewhere: Vec<bool>,
    /// Whether there are sizes that depend on data.
    binds_sizes: bool,
}

impl Outline<'_> {
    fn walk(&mut self, steps: &[Step], kernels: &[Fused]) {
        for step in steps {
            match step {
                Step::Launch(launch) => {
                    self.add(launch.kernel, &kernels[launch.kernel]);
                    continue;
                }
                // It only marks the start of a lifetime.
                Step::Reserve { block, .. } if self.is_scratch(*block) => continue,
                Step::Reserve { block, .. } => self.see(&Place::Heap(*block)),
                Step::Check {
                    condition: place, ..
                }
                | Step::Entropy {
                    destination: place, ..
                } => self.see(place),
                Step::Bind { source, .. } => {
                    self.binds_sizes = true;
                    self.see(source);
                }
                Step::Assign(_) => self.binds_sizes = true,
                Step::Require { .. } => {}
                Step::If {
                    condition,
                    then,
                    otherwise,
                } => {
                    self.see(condition);
                    for side in [then, otherwise] {
                        self.interrupted = true;
                        self.walk(side, kernels);
                    }
                }
                Step::Loop {
                    condition,
                    trips,
                    body,
                    ..
                } => {
                    condition.iter().for_each(|place| self.see(place));
                    self.binds_sizes |= trips.is_some();
                    self.interrupted = true;
                    self.walk(body, kernels);
                }
            }
            self.interrupted = true;
        }
    }

    fn add(&mut self, number: usize, fused: &Fused) {
        // A workspace whose size depends on data is allocated before its launch, which can fail.
        // So states are then written after all other kernels, as they were lowered.
        let storage = &self.buffers[fused.destination()].storage;
        let waits = self.binds_sizes && matches!(storage, Storage::Fixed(Place::State(_)));
        if std::mem::take(&mut self.interrupted) || waits {
            self.runs.push(number..number);
        }
        self.runs.last_mut().expect("a run has begun").end = number + 1;
    }

    fn see(&mut self, place: &Place) {
        if let Place::Heap(buffer) = place {
            self.seen_elsewhere[*buffer] = true;
        }
    }

    fn is_scratch(&self, buffer: usize) -> bool {
        matches!(self.buffers[buffer].storage, Storage::Scratch)
    }

    /// Whether only kernels can tell what `buffer` holds.
    fn is_private(&self, buffer: usize) -> bool {
        self.is_scratch(buffer) && !self.seen_elsewhere[buffer]
    }
}

/// Describes each kernel in its launch, and removes the steps of what was merged away.
struct Filler<'a> {
    kernels: Vec<Option<Fused>>,
    buffers: &'a [Buffer],
    used: Vec<bool>,
    library: &'a mut Library,
}

impl Filler<'_> {
    fn fill(&mut self, steps: &mut Vec<Step>) {
        steps.retain_mut(|step| {
            match step {
                Step::Launch(launch) => {
                    let Some(fused) = self.kernels[launch.kernel].take() else {
                        return false;
                    };
                    let bytes = |buffer: usize| -> Dim {
                        self.buffers[fused.buffers[buffer]].bytes.clone()
                    };
                    launch.traffic = fused.kernel.traffic(bytes);
                    launch.kernel = self.library.add(fused.kernel);
                    launch.buffers = fused.buffers.into_iter().map(Place::Heap).collect();
                    launch.labels = fused.labels;
                }
                Step::Reserve { block, .. } => return self.used[*block],
                Step::If {
                    then, otherwise, ..
                } => {
                    self.fill(then);
                    self.fill(otherwise);
                }
                Step::Loop { body, .. } => self.fill(body),
                Step::Require { .. }
                | Step::Check { .. }
                | Step::Bind { .. }
                | Step::Assign(_)
                | Step::Entropy { .. } => {}
            }
            true
        });
    }
}
