//! Drops copies, by having the kernels before them write to where the copy would.
//!
//! So a state or a carried value is updated in place, and a scatter into one touches only its rows.

use std::ops::Range;

use super::Outline;
use crate::plan::fused::Fused;

pub(super) fn drop_copies(kernels: &mut [Option<Fused>], outline: &Outline) {
    let mut users = vec![Vec::new(); outline.buffers.len()];
    for (number, fused) in kernels.iter().flatten().enumerate() {
        fused
            .buffers
            .iter()
            .for_each(|&buffer| users[buffer].push(number));
    }
    let mut mover = Mover {
        kernels,
        outline,
        users,
    };
    for run in &outline.runs {
        run.clone()
            .for_each(|number| _ = mover.drop_copy(number, run));
    }
}

struct Mover<'a> {
    kernels: &'a mut [Option<Fused>],
    outline: &'a Outline<'a>,
    /// The kernels that use each buffer, in order.
    users: Vec<Vec<usize>>,
}

impl Mover<'_> {
    /// If a kernel copies all of a buffer that lives within `run`, puts its destination in that one's place.
    fn drop_copy(&mut self, number: usize, run: &Range<usize>) -> Option<()> {
        let copy = self.kernels[number].as_ref()?;
        let (source, destination) = (copy.copied_buffer()?, copy.destination());
        let bytes = copy.volume() * copy.kernel.formula.dtype(copy.kernel.store.value).size();
        let (&first, &last) = (self.users[source].first()?, self.users[source].last()?);
        let is_whole = bytes == self.outline.buffers[source].bytes;
        (self.outline.is_private(source) && is_whole && run.contains(&first) && last == number)
            .then_some(())?;

        // The old elements must have had their last use by the time that the first new one is written.
        let position = self.users[destination].partition_point(|&user| user < number);
        let previous = self.users[destination][..position].last().copied();
        let writer = self.kernels[first].as_ref()?;
        let takes_over = previous == Some(first)
            && writer.destination() == source
            && writer.can_overwrite(destination);
        (previous < Some(first) || takes_over).then_some(())?;

        let mut moved = std::mem::take(&mut self.users[source]);
        for &user in &moved {
            let Some(fused) = &mut self.kernels[user] else {
                continue;
            };
            for buffer in fused.buffers.iter_mut().filter(|buffer| **buffer == source) {
                *buffer = destination;
            }
            self.kernels[user].take_if(|fused| fused.copied_buffer() == Some(fused.destination()));
        }
        moved.retain(|&user| Some(user) != previous && user != number);
        self.users[destination].splice(position..position, moved);
        Some(())
    }
}
