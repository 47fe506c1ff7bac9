//! Copies the thin factor of a product so that it runs along the sum, as the other factor does.
//!
//! A few columns would leave most lanes of a register tile empty.

use tensorlift_graph::{Dim, Symbol};

use super::{Nest, only_product};
use crate::cost::volume;
use crate::generator::{Generator, Span};
use crate::{Expr, Id, Store, estimate, extent};

pub(super) struct Turned {
    factor: Id,
    column: Symbol,
    depth: Symbol,
}

impl Turned {
    pub fn find(generator: &Generator, root: Id, axes: &[Symbol]) -> Option<Turned> {
        let formula = &generator.formula;
        let (_, [depth], factors) = only_product(generator, root)? else {
            return None;
        };
        let runs_along = |id: Id| match &formula[id] {
            Expr::Load { at, .. } if at.lookups.is_empty() => Some(at.value.slope(depth)? == 1),
            _ => None,
        };
        let (factor, other) = match (runs_along(factors[0])?, runs_along(factors[1])?) {
            (true, false) => (factors[1], factors[0]),
            (false, true) => (factors[0], factors[1]),
            _ => return None,
        };
        let own = axes.iter().filter(|axis| formula.depends(factor, axis));
        let [column] = Vec::from_iter(own)[..] else {
            return None;
        };
        let suits = extent(column).bounds().1 <= generator.lanes as i64
            && formula.depends(factor, depth)
            && !formula.depends(other, column)
            && generator.linear_constant(factor).is_none();
        suits.then(|| Turned {
            factor,
            column: column.clone(),
            depth: depth.clone(),
        })
    }

    fn position(&self, generator: &Generator) -> Dim {
        extent(&self.depth).round_up(generator.lanes) * &self.column + &self.depth
    }

    /// `store`, with the factor read from its copy in `buffer`.
    fn reading(&self, generator: &mut Generator, store: &Store, buffer: usize) -> Store {
        let (at, formula) = (self.position(generator), &mut generator.formula);
        let copy = formula.load(buffer, at, formula.dtype(self.factor));
        Store {
            value: formula.replace(store.value, self.factor, copy),
            ..store.clone()
        }
    }

    /// A store that costs as much as `store` would with the copy, and the cycles of copying.
    pub fn likeness(
        &self,
        generator: &mut Generator,
        store: &Store,
        axes: &[Symbol],
    ) -> (Store, f64) {
        let elements = estimate(&volume([&self.column, &self.depth]));
        // Where the choice matters, a symbolic number of rows is far above its likely value.
        let rows = volume(axes.iter().filter(|&axis| *axis != self.column));
        let each = if rows.bounds().1 > i64::from(u16::MAX) {
            0.25
        } else {
            2.0
        };
        (
            self.reading(generator, store, store.buffer),
            each * elements,
        )
    }

    /// Makes room for the copy. Gives its buffer, and `store` reading from it.
    pub fn place(&self, generator: &mut Generator, store: &Store) -> (usize, Store) {
        let elements = extent(&self.depth).round_up(generator.lanes) * extent(&self.column);
        let buffer = generator.local_buffer(&elements, generator.formula.dtype(self.factor));
        (buffer, self.reading(generator, store, buffer))
    }

    /// Copies the factor, unless an earlier task of this call has.
    pub fn copy(&self, generator: &mut Generator, buffer: usize) {
        let (at, value) = (self.position(generator).into(), self.factor);
        let spans = [&self.column, &self.depth].map(Span::whole);
        generator.unless_prepared(&Dim::ONE, |generator| {
            Nest::writing(generator, &[], Store { buffer, at, value }, &self.depth)
                .run(generator, &spans);
        });
    }
}
