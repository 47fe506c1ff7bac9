//! Plans memory: buffers whose lifetimes do not overlap share a slot of the scratch, or a heap block.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rustc_hash::FxHashSet;
use tensorlift_graph::{Array, Dim, Symbol};
use tensorlift_kernel::{Argument, estimate};
use tensorlift_loops::{ALIGNMENT, Launch, Place, Procedure, Slot, Step};

use super::library::Scheduled;
use super::{PlanError, affinity};

/// How many of the most recently freed slots a buffer chooses from. They are the likeliest to be in cache.
const CANDIDATE_SLOTS: usize = 32;

/// The most scratch that a procedure may need.
const MAX_SCRATCH_BYTES: i64 = 1 << 47;

pub(super) enum Storage {
    Fixed(Place),
    Constant(Array),
    Scratch,
    /// Its size depends on data.
    Heap,
    /// The same, for a buffer that is handed to the caller.
    Output,
}

pub(super) struct Buffer {
    pub storage: Storage,
    pub bytes: Dim,
}

impl Buffer {
    /// Whether it holds what kernels of the same call write.
    pub fn is_computed(&self) -> bool {
        !matches!(
            self.storage,
            Storage::Constant(_) | Storage::Fixed(Place::Input(_) | Place::State(_))
        )
    }
}

/// A procedure in which `Place::Heap` and heap blocks number `buffers`, and launches lack what
/// their schedules decide.
pub(super) struct Draft {
    pub name: String,
    pub inputs: Vec<Slot>,
    pub outputs: Vec<Slot>,
    pub buffers: Vec<Buffer>,
    /// The symbols that the inputs' shapes bind.
    pub given: FxHashSet<Symbol>,
    pub steps: Vec<Step>,
}

pub(super) fn finish(draft: Draft, library: &mut Scheduled) -> Result<Procedure, PlanError> {
    let Draft {
        name,
        inputs,
        mut outputs,
        buffers,
        given,
        mut steps,
    } = draft;
    affinity::set_cycles(&mut steps, &buffers, &library.schedules);
    let mut lifetimes = Lifetimes {
        spans: vec![None; buffers.len()],
        clock: 0,
        touched: Vec::new(),
    };
    lifetimes.walk(&steps);
    let mut places: Vec<Option<Place>> = vec![None; buffers.len()];

    let mut slots = lifetimes.share(&buffers, |storage| matches!(storage, Storage::Scratch));
    // Slots of fixed size go first, so that their offsets are constants.
    slots.sort_by_key(|slot| {
        slot.iter()
            .any(|&buffer| buffers[buffer].bytes.as_constant().is_none())
    });
    let mut scratch_bytes = Dim::ZERO;
    for slot in slots {
        let slot_bytes = largest(slot.iter().map(|&buffer| &buffers[buffer].bytes));
        for buffer in slot {
            // With a common middle, a thread's part of each buffer lies where its cache holds the last one's.
            let spare = (&slot_bytes - &buffers[buffer].bytes)
                .as_usize()
                .unwrap_or(0);
            let margin = spare / (2 * ALIGNMENT) * ALIGNMENT;
            places[buffer] = Some(Place::Scratch(&scratch_bytes + margin));
        }
        scratch_bytes = scratch_bytes + slot_bytes.round_up(ALIGNMENT);
        if scratch_bytes.bounds().0 > MAX_SCRATCH_BYTES {
            return Err(PlanError(format!(
                "`{name}` needs more than 2^47 bytes of scratch memory"
            )));
        }
    }
    let mut blocks = lifetimes.share(&buffers, |storage| matches!(storage, Storage::Heap));
    for block in outputs
        .iter_mut()
        .filter_map(|output| output.heap_block.as_mut())
    {
        blocks.push(vec![std::mem::replace(block, blocks.len())]);
    }
    for (block, members) in blocks.iter().enumerate() {
        members
            .iter()
            .for_each(|&buffer| places[buffer] = Some(Place::Heap(block)));
    }

    let mut linker = Linker {
        buffers,
        places,
        given,
        library,
        workspaces: Vec::new(),
        workspace_block: None,
        heap_blocks: blocks.len(),
    };
    let steps = linker.link(steps);
    let workspace_bytes = largest(&linker.workspaces).round_up(ALIGNMENT);
    Ok(Procedure {
        name,
        inputs,
        outputs,
        scratch_bytes,
        workspace_bytes,
        heap_blocks: linker.heap_blocks,
        steps,
    })
}

/// The maximum, and at least 0: a size in a branch that is not taken may be negative.
fn largest<'a>(sizes: impl IntoIterator<Item = &'a Dim>) -> Dim {
    let mut sizes: Vec<&Dim> = sizes.into_iter().collect();
    sizes.sort();
    sizes.dedup();
    let mut sizes: Vec<Dim> = sizes.into_iter().cloned().chain([Dim::ZERO]).collect();
    while sizes.len() > 1 {
        sizes = sizes
            .chunks(2)
            .map(|pair| pair[0].maximum(&pair[pair.len() - 1]))
            .collect();
    }
    sizes.remove(0)
}

/// The first and last step that touch each buffer.
struct Lifetimes {
    spans: Vec<Option<(usize, usize)>>,
    clock: usize,
    touched: Vec<usize>,
}

impl Lifetimes {
    fn touch(&mut self, place: &Place) {
        if let &Place::Heap(buffer) = place {
            self.spans[buffer].get_or_insert((self.clock, 0)).1 = self.clock;
            self.touched.push(buffer);
        }
    }

    fn walk(&mut self, steps: &[Step]) {
        for step in steps {
            self.clock += 1;
            match step {
                Step::Launch(launch) => launch.buffers.iter().for_each(|place| self.touch(place)),
                Step::Check {
                    condition: place, ..
                }
                | Step::Bind { source: place, .. }
                | Step::Entropy {
                    destination: place, ..
                } => self.touch(place),
                Step::Reserve { block, .. } => self.touch(&Place::Heap(*block)),
                Step::If {
                    condition,
                    then,
                    otherwise,
                } => {
                    self.touch(condition);
                    self.walk(then);
                    self.walk(otherwise);
                }
                Step::Loop {
                    condition, body, ..
                } => {
                    let (start, earlier) = (self.clock, self.touched.len());
                    condition.iter().for_each(|place| self.touch(place));
                    self.walk(body);
                    // What the loop found in memory must still be there for its next iteration.
                    for &buffer in &self.touched[earlier..] {
                        if let Some(span) =
                            self.spans[buffer].as_mut().filter(|span| span.0 <= start)
                        {
                            span.1 = self.clock;
                        }
                    }
                }
                Step::Require { .. } | Step::Assign(_) => {}
            }
        }
    }

    /// Divides the chosen buffers into groups that can share memory.
    fn share(&self, buffers: &[Buffer], chosen: impl Fn(&Storage) -> bool) -> Vec<Vec<usize>> {
        let used = |(buffer, span): (usize, &Option<(usize, usize)>)| {
            Some((span.filter(|_| chosen(&buffers[buffer].storage))?, buffer))
        };
        let mut order: Vec<((usize, usize), usize)> =
            self.spans.iter().enumerate().filter_map(used).collect();
        order.sort_unstable();
        let (mut slots, mut sizes): (Vec<Vec<usize>>, Vec<f64>) = (Vec::new(), Vec::new());
        let (mut busy, mut free) = (BinaryHeap::new(), Vec::<usize>::new());
        for ((first, last), buffer) in order {
            while let Some(&Reverse((_, slot))) =
                busy.peek().filter(|Reverse((until, _))| *until < first)
            {
                busy.pop();
                free.push(slot);
            }
            // The smallest slot that is large enough, or else the largest.
            let needed = estimate(&buffers[buffer].bytes);
            let misfit = |&position: &usize| {
                (
                    sizes[free[position]] < needed,
                    (sizes[free[position]] - needed).abs() as u64,
                )
            };
            let best = (0..free.len())
                .rev()
                .take(CANDIDATE_SLOTS)
                .min_by_key(misfit);
            let slot = best.map_or(slots.len(), |position| free.remove(position));
            if slot == slots.len() {
                slots.push(Vec::new());
                sizes.push(0.0);
            }
            slots[slot].push(buffer);
            sizes[slot] = sizes[slot].max(needed);
            busy.push(Reverse((last, slot)));
        }
        slots
    }
}

/// Replaces buffer numbers by places, and completes launches from their schedules.
struct Linker<'a> {
    buffers: Vec<Buffer>,
    places: Vec<Option<Place>>,
    given: FxHashSet<Symbol>,
    library: &'a mut Scheduled,
    workspaces: Vec<Dim>,
    /// Holds the workspaces whose size depends on data.
    workspace_block: Option<usize>,
    heap_blocks: usize,
}

impl Linker<'_> {
    fn buffer(place: &Place) -> usize {
        let Place::Heap(buffer) = place else {
            unreachable!("a draft numbers its buffers")
        };
        *buffer
    }

    fn place(&mut self, draft: &Place) -> Place {
        match &self.buffers[Self::buffer(draft)].storage {
            Storage::Fixed(place) => place.clone(),
            Storage::Constant(array) => Place::Weights(self.library.weight(array, None)),
            Storage::Scratch | Storage::Heap | Storage::Output => self.places[Self::buffer(draft)]
                .clone()
                .expect("a step touches it"),
        }
    }

    fn link(&mut self, steps: Vec<Step>) -> Vec<Step> {
        let mut linked = Vec::with_capacity(steps.len());
        for mut step in steps {
            match &mut step {
                Step::Launch(launch) => self.complete(launch, &mut linked),
                Step::Check {
                    condition: place, ..
                }
                | Step::Bind { source: place, .. }
                | Step::Entropy {
                    destination: place, ..
                } => *place = self.place(place),
                Step::Reserve { block, .. } => match self.place(&Place::Heap(*block)) {
                    Place::Heap(shared) => *block = shared,
                    // It only marked the start of a lifetime.
                    _ => continue,
                },
                Step::If {
                    condition,
                    then,
                    otherwise,
                } => {
                    *condition = self.place(condition);
                    (*then, *otherwise) = (
                        self.link(std::mem::take(then)),
                        self.link(std::mem::take(otherwise)),
                    );
                }
                Step::Loop {
                    condition, body, ..
                } => {
                    *condition = condition.as_ref().map(|place| self.place(place));
                    *body = self.link(std::mem::take(body));
                }
                Step::Require { .. } | Step::Assign(_) => {}
            }
            linked.push(step);
        }
        linked
    }

    fn complete(&mut self, launch: &mut Launch, earlier: &mut Vec<Step>) {
        let schedule = &self.library.schedules[launch.kernel];
        launch.sizes = schedule.sizes.iter().map(Dim::from).collect();
        (launch.tasks, launch.operations) = (schedule.tasks.clone(), schedule.operations.clone());
        let (arguments, workspace_bytes) =
            (schedule.arguments.clone(), schedule.workspace_bytes.clone());
        let place = |argument: &Argument| match argument {
            Argument::Buffer(buffer) => self.place(&launch.buffers[*buffer]),
            Argument::Packed(buffer, packing) => {
                let Storage::Constant(array) =
                    &self.buffers[Self::buffer(&launch.buffers[*buffer])].storage
                else {
                    unreachable!("only constants are packed")
                };
                Place::Weights(self.library.weight(array, Some(packing)))
            }
            Argument::Workspace => self.workspace(&workspace_bytes, earlier),
        };
        launch.buffers = arguments.iter().map(place).collect();
    }

    fn workspace(&mut self, bytes: &Dim, earlier: &mut Vec<Step>) -> Place {
        if !bytes.any_symbol(&mut |symbol| !self.given.contains(symbol)) {
            self.workspaces.push(bytes.clone());
            return Place::Workspace;
        }
        let block = *self.workspace_block.get_or_insert(self.heap_blocks);
        self.heap_blocks = block + 1;
        earlier.push(Step::Reserve {
            block,
            bytes: Dim::ZERO,
            bytes_per_worker: bytes.clone(),
            keep: Dim::ZERO,
        });
        Place::Heap(block)
    }
}
