//! How a kernel gets from its own index to the index at which it reads a value.

use rustc_hash::FxHashMap;
use tensorlift_graph::{Dim, Movement, Value};

use super::repeated_axes;

/// A chain of steps from a kernel's root. Equal paths read the same element.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Path(Option<usize>);

impl Path {
    pub const ROOT: Path = Path(None);
}

/// The rows of a tensor: its shape, and the axes that run along a row.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Rows {
    shape: Vec<Dim>,
    axes: Vec<usize>,
}

impl Rows {
    pub fn new(shape: &[Dim], axes: impl Iterator<Item = usize>) -> Rows {
        Rows {
            shape: shape.to_vec(),
            axes: axes.filter(|&axis| shape[axis] != 1).collect(),
        }
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Step {
    Reshape {
        from: Vec<Dim>,
        to: Vec<Dim>,
    },
    /// A permutation or a slice.
    View(Movement),
    /// From an element of a row to the value that is broadcast along it.
    OutOf(Rows),
    /// From the result of a reduction to the elements of its row.
    Into(Rows),
    /// To an operand of this node, of which each element is read about once.
    Irregular(Value),
}

struct Link {
    parent: Path,
    step: Step,
    /// How many steps up to here read an element more than once.
    repeats: usize,
    /// Whether the kernel's axes are still whole axes here, so that its loops can follow the rows.
    aligned: bool,
}

#[derive(Default)]
pub(super) struct Paths {
    links: Vec<Link>,
    known: FxHashMap<(Path, Step), Path>,
}

impl Paths {
    fn link(&self, path: Path) -> Option<&Link> {
        path.0.map(|index| &self.links[index])
    }

    fn extend(&mut self, mut parent: Path, mut step: Step) -> Path {
        match (self.link(parent), &mut step) {
            (
                Some(Link {
                    parent: before,
                    step: Step::Reshape { from: first, .. },
                    ..
                }),
                Step::Reshape { from, .. },
            ) => {
                (parent, *from) = (*before, first.clone());
            }
            (
                Some(Link {
                    parent,
                    step: Step::OutOf(left),
                    ..
                }),
                Step::Into(rows),
            )
            | (
                Some(Link {
                    parent,
                    step: Step::Into(left),
                    ..
                }),
                Step::OutOf(rows),
            ) if left == rows => {
                return *parent;
            }
            _ => {}
        }
        let (repeats, aligned) = self
            .link(parent)
            .map_or((0, true), |link| (link.repeats, link.aligned));
        let (repeats, aligned) = match &step {
            Step::Reshape { from, to } if from == to => return parent,
            Step::OutOf(rows) | Step::Into(rows) if rows.axes.is_empty() => return parent,
            Step::Reshape { from, to } => {
                let long = |extent: &&Dim| **extent != 1;
                (
                    repeats,
                    aligned && from.iter().filter(long).eq(to.iter().filter(long)),
                )
            }
            Step::OutOf(_) => (repeats + 1, aligned),
            Step::View(Movement::Slice(strides)) => {
                let stalls = strides
                    .iter()
                    .any(|stride| stride.step.as_constant().is_none_or(|step| step == 0));
                (repeats + usize::from(stalls), false)
            }
            Step::View(_) | Step::Into(_) => (repeats, aligned),
            Step::Irregular(_) => (repeats, false),
        };
        *self.known.entry((parent, step.clone())).or_insert_with(|| {
            self.links.push(Link {
                parent,
                step,
                repeats,
                aligned,
            });
            Path(Some(self.links.len() - 1))
        })
    }

    pub fn through_view(&mut self, path: Path, movement: &Movement, source: &[Dim]) -> Path {
        let step = match movement {
            Movement::Reshape(shape) => Step::Reshape {
                from: shape.clone(),
                to: source.to_vec(),
            },
            Movement::Broadcast(shape) => {
                Step::OutOf(Rows::new(shape, repeated_axes(source, shape)))
            }
            Movement::Permute(_) | Movement::Slice(_) => Step::View(movement.clone()),
        };
        self.extend(path, step)
    }

    pub fn enter_rows(&mut self, path: Path, rows: &Rows) -> Path {
        self.extend(path, Step::Into(rows.clone()))
    }

    pub fn irregular(&mut self, path: Path, node: Value) -> Path {
        self.extend(path, Step::Irregular(node))
    }

    pub fn reads_once(&self, path: Path) -> bool {
        self.link(path).is_none_or(|link| link.repeats == 0)
    }

    /// Whether `path` keeps each element's row-major position.
    pub fn only_reshapes(&self, path: Path) -> bool {
        self.link(path).is_none_or(|link| {
            link.parent == Path::ROOT && matches!(link.step, Step::Reshape { .. })
        })
    }

    /// Whether `path` repeats elements only along `rows`, where the kernel's loops can compute them once.
    pub fn repeats_along(&self, path: Path, rows: &Rows) -> bool {
        self.link(path).is_some_and(|link| match &link.step {
            Step::Reshape { .. } => self.repeats_along(link.parent, rows),
            Step::OutOf(repeated) => repeated == rows && link.repeats == 1 && link.aligned,
            Step::View(_) | Step::Into(_) | Step::Irregular(_) => false,
        })
    }
}
