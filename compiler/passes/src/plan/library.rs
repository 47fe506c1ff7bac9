//! The kernels and weights that entry points share, each kept once.

use rayon::prelude::*;
use rustc_hash::FxHashMap;
use tensorlift_graph::{Array, Graph, Op};
use tensorlift_kernel::{Kernel, Packing, Precision, Schedule, schedule};
use tensorlift_loops::{ALIGNMENT, Function, Target, Weight};

/// Distinct kernels, numbered in order of first use.
#[derive(Default)]
pub(super) struct Library(FxHashMap<Kernel, usize>);

/// The same, scheduled, with the weights that they have asked for so far.
pub(super) struct Scheduled {
    pub schedules: Vec<Schedule>,
    weights: Vec<Weight>,
    weight_bytes: usize,
    /// By where the source's bytes lie, which identifies them without reading them.
    offsets: FxHashMap<(*const u8, usize, Option<Packing>), usize>,
}

impl Library {
    pub fn add(&mut self, kernel: Kernel) -> usize {
        let next = self.0.len();
        *self.0.entry(kernel).or_insert(next)
    }

    pub fn schedule(self, graph: &Graph, target: &Target, precision: Precision) -> Scheduled {
        let mut kernels: Vec<(Kernel, usize)> = self.0.into_iter().collect();
        kernels.sort_by_key(|kernel| kernel.1);
        let bytes = |value| {
            if let Op::Constant(array) = &graph[value].op {
                array.bytes().len()
            } else {
                0
            }
        };
        let weight_bytes = graph.values().map(bytes).sum();
        let schedules = kernels
            .par_iter()
            .map(|kernel| schedule(&kernel.0, target, precision, weight_bytes))
            .collect();
        Scheduled {
            schedules,
            weights: Vec::new(),
            weight_bytes: 0,
            offsets: FxHashMap::default(),
        }
    }
}

impl Scheduled {
    /// The offset of a constant. Weights lie in the order of their first use, so fetching past one fetches the next.
    pub fn weight(&mut self, source: &Array, packing: Option<&Packing>) -> usize {
        let key = (
            source.bytes().as_ptr(),
            source.bytes().len(),
            packing.cloned(),
        );
        *self.offsets.entry(key).or_insert_with(|| {
            let (source, packing, offset) = (source.clone(), packing.cloned(), self.weight_bytes);
            let bytes = packing
                .as_ref()
                .map_or(source.bytes().len(), |packing| packing.bytes(&source));
            let fill = Box::new(move |destination: &mut [u8]| match &packing {
                Some(packing) => packing.fill(&source, destination),
                None => destination.copy_from_slice(source.bytes()),
            });
            self.weights.push(Weight {
                offset,
                bytes,
                fill,
            });
            self.weight_bytes += bytes.next_multiple_of(ALIGNMENT);
            offset
        })
    }

    pub fn finish(self) -> (Vec<Function>, Vec<Weight>, usize) {
        (
            self.schedules
                .into_iter()
                .map(|schedule| schedule.function)
                .collect(),
            self.weights,
            self.weight_bytes,
        )
    }
}
