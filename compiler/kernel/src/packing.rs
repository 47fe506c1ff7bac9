//! Rearranges constants at compile time into the order in which a kernel reads them.

use tensorlift_graph::Array;

/// An axis of the source: how many elements it has, and how far apart they are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Run {
    pub extent: usize,
    pub stride: i64,
}

/// Lays a strided view out as `[outer.., panel, inner.., width]`, where the panels cut `column`.
/// The last panel is padded with zeros.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Packing {
    pub(crate) start: i64,
    pub(crate) outer: Vec<Run>,
    pub(crate) column: Run,
    pub(crate) inner: Vec<Run>,
    pub(crate) width: usize,
}

fn offsets(runs: &[Run]) -> Vec<i64> {
    runs.iter().fold(vec![0], |starts, run| {
        starts
            .iter()
            .flat_map(|start| (0..run.extent as i64).map(move |step| start + step * run.stride))
            .collect()
    })
}

impl Packing {
    /// The size of the packed form of `source`.
    pub fn bytes(&self, source: &Array) -> usize {
        let lines: usize = self
            .outer
            .iter()
            .chain(&self.inner)
            .map(|run| run.extent)
            .product();
        lines * self.column.extent.next_multiple_of(self.width) * source.dtype().size()
    }

    /// Fills `packed`, which is zeroed.
    pub fn fill(&self, source: &Array, packed: &mut [u8]) {
        match source.dtype().size() {
            1 => self.copy::<1>(source.bytes(), packed),
            2 => self.copy::<2>(source.bytes(), packed),
            4 => self.copy::<4>(source.bytes(), packed),
            _ => self.copy::<8>(source.bytes(), packed),
        }
    }

    fn copy<const SIZE: usize>(&self, source: &[u8], packed: &mut [u8]) {
        let source = source.as_chunks::<SIZE>().0;
        let mut lines = packed
            .as_chunks_mut::<SIZE>()
            .0
            .chunks_exact_mut(self.width);
        let Run { extent, stride } = self.column;
        let inner = offsets(&self.inner);
        for outer in offsets(&self.outer) {
            for first in (0..extent).step_by(self.width) {
                let count = self.width.min(extent - first);
                for (offset, line) in inner.iter().zip(&mut lines) {
                    let start = self.start + outer + first as i64 * stride + offset;
                    if stride == 1 {
                        line[..count].copy_from_slice(&source[start as usize..][..count]);
                        continue;
                    }
                    for (lane, element) in line[..count].iter_mut().enumerate() {
                        *element = source[(start + lane as i64 * stride) as usize];
                    }
                }
            }
        }
    }
}
