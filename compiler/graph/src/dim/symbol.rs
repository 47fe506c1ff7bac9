//! Named integers whose value is known only at run time.

use std::cmp::Ordering;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::Dim;

/// The largest value of a symbol that stands for an extent.
pub const MAX_EXTENT: i64 = i32::MAX as i64;

/// An unknown integer with inclusive bounds. Its name is only for people.
#[derive(Clone, Debug)]
pub struct Symbol(Arc<Data>);

#[derive(Debug)]
struct Data {
    id: u32,
    name: Box<str>,
    min: i64,
    max: Dim,
    /// The upper bound of `max`, kept so that chains of symbols are not walked again and again.
    ceiling: i64,
}

/// Each symbol of a chain may be the last owner of the one before it, so this must not recurse.
impl Drop for Data {
    fn drop(&mut self) {
        let mut pending = std::mem::take(&mut self.max).symbols();
        while let Some(symbol) = pending.pop() {
            if let Some(mut last) = Arc::into_inner(symbol.0) {
                let earlier = std::mem::take(&mut last.max).symbols();
                pending.extend(earlier);
            }
        }
    }
}

impl Symbol {
    /// `max` may mention only symbols with a lower `id`.
    pub fn new(id: u32, name: &str, min: i64, max: Dim) -> Symbol {
        Symbol(Arc::new(Data {
            id,
            name: name.into(),
            min,
            ceiling: max.bounds().1,
            max,
        }))
    }

    pub fn id(&self) -> u32 {
        self.0.id
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub fn lowest(&self) -> i64 {
        self.0.min
    }

    pub fn highest(&self) -> &Dim {
        &self.0.max
    }

    pub(super) fn bounds(&self) -> (i64, i64) {
        (self.0.min, self.0.ceiling)
    }
}

impl Ord for Symbol {
    fn cmp(&self, other: &Symbol) -> Ordering {
        if Arc::ptr_eq(&self.0, &other.0) {
            return Ordering::Equal;
        }
        (self.0.id, self.0.min, &self.0.max).cmp(&(other.0.id, other.0.min, &other.0.max))
    }
}

impl PartialOrd for Symbol {
    fn partial_cmp(&self, other: &Symbol) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Symbol {
    fn eq(&self, other: &Symbol) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Symbol {}

impl Hash for Symbol {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.id.hash(state);
    }
}
