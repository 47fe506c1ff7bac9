//! Moves each map up to an earlier one over the same elements, and makes one kernel of the two.

use std::cell::OnceCell;

use tensorlift_graph::Dim;
use tensorlift_kernel::estimate;
use tensorlift_loops::Target;

use super::Outline;
use super::map::Map;
use crate::plan::fused::Fused;
use crate::plan::memory::Storage;

/// How many kernels a map looks back over.
const REACH: usize = 16;

/// Up to this many vectors, launching a map costs about as much as running it.
const FEW_VECTORS: usize = 4;

/// More stores than this would push each other's lines out of the cache.
const MOST_STREAMS: usize = 12;

/// The same, for maps of a few vectors.
const MOST_STORES: usize = 32;

/// One kernel, or several that were merged.
struct Group {
    /// That of the first kernel, whose place the group takes.
    number: usize,
    volume: Dim,
    reads: Vec<usize>,
    writes: Vec<usize>,
    /// Is made when there is another group to merge with.
    map: OnceCell<Option<Map>>,
    is_merged: bool,
}

impl Group {
    fn of(number: usize, fused: &Fused) -> Group {
        // A scatter keeps or reads what is there.
        let updated = (!fused.kernel.store.at.lookups.is_empty()).then(|| fused.destination());
        Group {
            number,
            volume: fused.volume(),
            reads: fused.loads().map(|load| load.1).chain(updated).collect(),
            writes: vec![fused.destination()],
            map: OnceCell::new(),
            is_merged: false,
        }
    }

    fn changes(&self, other: &Group) -> bool {
        let is_used = |buffer| other.reads.contains(buffer) || other.writes.contains(buffer);
        self.writes.iter().any(is_used)
    }
}

struct Merger<'a> {
    kernels: &'a mut [Option<Fused>],
    lanes: usize,
}

pub(super) fn merge(kernels: &mut [Option<Fused>], outline: &Outline, target: &Target) {
    let mut merger = Merger {
        kernels,
        lanes: target.lanes(),
    };
    let mut groups = Vec::new();
    for run in &outline.runs {
        let mut in_run = Vec::new();
        for number in run.clone() {
            let Some(fused) = &merger.kernels[number] else {
                continue;
            };
            in_run.push(Group::of(number, fused));
            // What a group gained may relate it to a still earlier one.
            let mut position = in_run.len() - 1;
            while let Some(earlier) = merger.merge_upward(&mut in_run, position) {
                position = earlier;
            }
        }
        groups.append(&mut in_run);
    }

    let mut is_read = vec![false; outline.buffers.len()];
    for &buffer in groups.iter().flat_map(|group| &group.reads) {
        is_read[buffer] = true;
    }
    let is_needed = |buffer: usize| is_read[buffer] || !outline.is_private(buffer);
    let is_constant =
        |buffer: usize| matches!(outline.buffers[buffer].storage, Storage::Constant(_));
    for group in groups.into_iter().filter(|group| group.is_merged) {
        let map = group.map.into_inner().flatten();
        kernels[group.number] = map.and_then(|map| map.finish(&is_needed, &is_constant));
    }
}

impl Merger<'_> {
    /// Merges the group at `position` into an earlier one, and gives that one's position.
    fn merge_upward(&mut self, groups: &mut Vec<Group>, position: usize) -> Option<usize> {
        let later = &groups[position];
        for (found, earlier) in groups[..position].iter().enumerate().rev().take(REACH) {
            if let Some(map) = self.merged(earlier, later) {
                self.kernels[groups.remove(position).number] = None;
                let group = &mut groups[found];
                (group.reads, group.writes) = (map.reads(), map.writes());
                (group.map, group.is_merged) = (Some(map).into(), true);
                return Some(found);
            } else if earlier.changes(later) || later.changes(earlier) {
                break;
            }
        }
        None
    }

    fn merged(&self, earlier: &Group, later: &Group) -> Option<Map> {
        (earlier.volume == later.volume).then_some(())?;
        let is_small = estimate(&later.volume) <= (FEW_VECTORS * self.lanes) as f64
            && later.volume.as_constant().is_some();
        let (second, first) = (self.map(later)?, self.map(earlier)?);
        (is_small || first.shares_stream(second)).then_some(())?;
        let most = if is_small { MOST_STORES } else { MOST_STREAMS };
        first.followed_by(second, most)
    }

    fn map<'g>(&self, group: &'g Group) -> Option<&'g Map> {
        let map = || Map::of(self.kernels[group.number].as_ref()?, self.lanes);
        group.map.get_or_init(map).as_ref()
    }
}
