//! Fetches what the loops of a nest will soon read or write.

use tensorlift_graph::{DType, Dim};
use tensorlift_loops::{Locality, Statement};

use super::access::Spread;
use super::{Generator, is_at_most};
use crate::cost::SHORT_STRIDE;
use crate::{Position, estimate, extent};

pub(crate) const CACHE_LINE: usize = 64;

/// How far ahead of a stream to fetch, in bytes.
const STREAM_DISTANCE: usize = 2048;

/// The same, when an inner loop runs across rows, all of which then wait in the cache.
const STRIP_DISTANCE: usize = 256;

/// In a row of at most this many bytes, much of what lies ahead is past its end.
const SHORT_ROW: usize = 4 * STREAM_DISTANCE;

/// Which contiguous accesses fetch ahead, because they stream through more than the cache holds.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Streaming {
    Nothing,
    /// The loads whose rows follow each other without a gap.
    Runs,
    /// All, as there is no loop but those over rows and along them.
    Rows,
}

impl Generator {
    pub(super) fn fetch_ahead(
        &mut self,
        buffer: usize,
        offset: &Dim,
        spread: &Spread,
        dtype: DType,
    ) {
        if self.streaming != Streaming::Nothing
            && !self.is_local(buffer)
            && let Spread::Stride(stride) = spread
            && let Some(stride @ 1..=SHORT_STRIDE) = stride.as_usize()
            && let Some(distance) =
                self.distance_ahead(&(offset * dtype.size()), stride * dtype.size())
        {
            let bytes = self.element_address(buffer, offset, dtype) + distance;
            self.prefetch(&bytes, self.width() * stride * dtype.size(), Locality::L1);
        }
    }

    /// How far from `bytes` to fetch, if at all, where the lanes lie `step` bytes apart.
    fn distance_ahead(&self, bytes: &Dim, step: usize) -> Option<Dim> {
        let lane = &self.scope.chunk.as_ref()?.axis;
        let axes = self.scope.axes.iter().rev();
        let mut loops = axes
            .filter(|bound| bound.1.as_constant().is_none())
            .map(|bound| &bound.0);
        let all = self.streaming == Streaming::Rows;
        if loops.next() != Some(lane) {
            let across_rows = loops.any(|axis| axis == lane);
            let distance = if across_rows {
                STRIP_DISTANCE
            } else {
                STREAM_DISTANCE
            };
            return all.then(|| distance.into());
        }
        let length = extent(lane) * step;
        let Some(pitch) = loops.next().and_then(|row| bytes.slope(row)) else {
            return all.then(|| STREAM_DISTANCE.into());
        };
        if pitch == length && self.rows_together == 1 {
            return Some(STREAM_DISTANCE.into());
        }
        // A short row fetches its own columns of a later row.
        let rows = Dim::from(STREAM_DISTANCE).ceil_div(length.maximum(1));
        let later = &pitch * rows.maximum(self.rows_together);
        // What is fetched waits in the first-level cache, beside the present rows.
        let longest = SHORT_ROW.min(self.target.l1_bytes / 3 / self.rows_together);
        let is_short = is_at_most(&length, &longest.into());
        let distance = &is_short * later + (-is_short + 1) * STREAM_DISTANCE;
        ((all || pitch == length) && distance != 0).then_some(distance)
    }

    /// While the lanes look up elements of the row at `start`, fetches the next row. The processor
    /// foresees no such access, and a gather that misses the cache holds up all that follows it.
    pub(super) fn fetch_next_row(
        &mut self,
        buffer: usize,
        at: &Position,
        start: &Dim,
        dtype: DType,
    ) -> Option<()> {
        let lane = self.scope.chunk.as_ref()?.axis.clone();
        let mut varying = at.lookups.iter().filter(|lookup| self.varies(lookup.1));
        let (column, _) = varying.next().filter(|_| varying.next().is_none())?;
        let density = (estimate(&extent(column)) / estimate(&extent(&lane))).ceil() as usize;
        let worthwhile = at.value.slope(column)? == 1
            && density <= SHORT_STRIDE
            && !start.mentions(&lane)
            && !self.is_local(buffer)
            && start.bounds().1 > (self.target.l1_bytes / dtype.size()) as i64;
        worthwhile.then_some(())?;
        let (row, _) = (self.scope.axes.iter()).rfind(|bound| start.mentions(&bound.0))?;
        let ahead = start + start.slope(row)? + Dim::from(&lane) * density;
        let bytes = self.element_address(buffer, &ahead, dtype);
        self.prefetch(&bytes, self.width() * density * dtype.size(), Locality::L1);
        Some(())
    }

    pub(super) fn fetch_destination(&mut self) {
        if let Some((buffer, offset, dtype)) = self.destination.clone()
            && offset.symbols().iter().all(|symbol| self.is_bound(symbol))
        {
            let bytes = self.element_address(buffer, &offset, dtype);
            self.prefetch(&bytes, self.width() * dtype.size(), Locality::L2);
        }
    }

    /// Fetches `length` bytes.
    pub fn prefetch(&mut self, start: &Dim, length: usize, locality: Locality) {
        for offset in (0..length).step_by(CACHE_LINE) {
            let address = self.address(&(start + offset));
            self.push(Statement::Prefetch(address, locality));
        }
    }
}
