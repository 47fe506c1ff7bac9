//! Makes one kernel of a loop whose body is a product of a carried row and a map over its results.

use tensorlift_graph::{Dim, Symbol};
use tensorlift_kernel::{Action, Expr, Formula, Id, Kernel, Store, extent};
use tensorlift_loops::{Step, Target};

use super::Outline;
use crate::plan::fused::Fused;

/// With fewer steps, setting out costs more than the steps save.
const FEWEST_STEPS: i64 = 3;

pub(super) fn join_all(
    steps: &mut [Step],
    kernels: &mut [Option<Fused>],
    outline: &Outline,
    target: &Target,
) {
    let mut users = vec![0_usize; outline.buffers.len()];
    for fused in kernels.iter().flatten() {
        fused.buffers.iter().for_each(|&buffer| users[buffer] += 1);
    }
    let mut joiner = Joiner {
        kernels,
        outline,
        users,
        target,
    };
    joiner.walk(steps);
}

struct Joiner<'a> {
    kernels: &'a mut [Option<Fused>],
    outline: &'a Outline<'a>,
    /// How many kernels use each buffer.
    users: Vec<usize>,
    target: &'a Target,
}

impl Joiner<'_> {
    fn walk(&mut self, steps: &mut [Step]) {
        for step in steps {
            if let Step::Loop {
                counter,
                limit,
                condition: None,
                trips: None,
                body,
            } = step
                && let Some(launch) = self.join(counter, limit, body)
            {
                *step = launch;
            } else if let Step::Loop { body, .. } = step {
                self.walk(body);
            } else if let Step::If {
                then, otherwise, ..
            } = step
            {
                self.walk(then);
                self.walk(otherwise);
            }
        }
    }

    /// The launch that does all of a loop's work.
    fn join(&mut self, counter: &Symbol, limit: &Dim, body: &[Step]) -> Option<Step> {
        let mut launches = Vec::new();
        for step in body {
            match step {
                Step::Launch(launch) => launches.extend(
                    self.kernels[launch.kernel]
                        .as_ref()
                        .map(|fused| (launch, fused)),
                ),
                Step::Reserve { block, .. } if self.outline.is_scratch(*block) => {}
                _ => return None,
            }
        }
        let [(first, product), (second, map)] = launches[..] else {
            return None;
        };
        // A product that nothing else reads need not be stored.
        let passed = product.destination();
        let is_kept = self.users[passed] > 2 || !self.outline.is_private(passed);
        let mut joined =
            substitute(product, map, is_kept).filter(|_| limit.bounds().1 >= FEWEST_STEPS)?;
        joined.kernel = joined.kernel.recurring(counter, limit, self.target)?;
        self.kernels[first.kernel] = Some(joined);
        self.kernels[second.kernel] = None;
        Some(Step::Launch(first.clone()))
    }
}

/// `map`, with the formula of `product` wherever it loads that one's result.
fn substitute(product: &Fused, map: &Fused, is_kept: bool) -> Option<Fused> {
    let ([column], [unit]) = (&product.kernel.axes[..], &map.kernel.axes[..]) else {
        return None;
    };
    let (source, store, passed) = (
        &product.kernel.formula,
        &product.kernel.store,
        product.destination(),
    );
    let start = &store.at.value - column;
    let only_write = [product, map]
        .iter()
        .all(|fused| fused.kernel.action == Action::Write);
    (only_write && !start.mentions(column) && product.loads().all(|load| load.1 != passed))
        .then_some(())?;

    let (mut buffers, mut constant) = (map.buffers.clone(), map.kernel.constant.clone());
    let mut renumber = |own: usize| {
        let known = buffers
            .iter()
            .position(|&buffer| buffer == product.buffers[own]);
        known.unwrap_or_else(|| {
            buffers.push(product.buffers[own]);
            constant.push(product.kernel.constant[own]);
            buffers.len() - 1
        })
    };
    let mut formula = map.kernel.formula.clone();
    let depth = formula.axis(extent(unit));
    let summed = source
        .reach(&[store.value])
        .into_iter()
        .flat_map(|id| source[id].bound_axes());
    let [summed] = summed.collect::<Vec<_>>()[..] else {
        return None;
    };
    (extent(summed) == extent(unit)).then_some(())?;
    let mut result_at = |formula: &mut Formula, position: &Dim| -> Option<Id> {
        let moved = |symbol: &Symbol| match symbol {
            _ if symbol == column => Some(position.clone()),
            _ => (symbol == summed).then(|| Dim::from(&depth)),
        };
        position.is_below(&extent(column)).then_some(())?;
        let copies = formula.import(source, &[store.value], &mut |formula, mut expr, dtype| {
            match &mut expr {
                Expr::Load { buffer, .. } => *buffer = renumber(*buffer),
                Expr::Contract { axes, .. } => *axes = vec![depth.clone()],
                Expr::Write { .. } | Expr::Reduce { .. } | Expr::Attend { .. } => return None,
                _ => {}
            }
            if let Some(at) = expr.position_mut() {
                at.lookups.is_empty().then_some(())?;
                at.value = at.value.substitute(&moved);
            }
            Some(formula.add(expr, dtype))
        });
        Some(copies?[0])
    };
    // A map that works in place may know a buffer by two numbers.
    let first_name = |own: usize| {
        map.buffers
            .iter()
            .position(|&buffer| buffer == map.buffers[own])
    };
    let last = Store {
        buffer: first_name(map.kernel.store.buffer)?,
        ..map.kernel.store.clone()
    };
    let mut value = formula.import(
        &map.kernel.formula,
        &[map.kernel.store.value],
        &mut |formula, mut expr, dtype| match &mut expr {
            Expr::Load { buffer, at } if map.buffers[*buffer] == passed => {
                (at.lookups.is_empty() && dtype == source.dtype(store.value)).then_some(())?;
                result_at(formula, &(&at.value - &start))
            }
            Expr::Write { buffer, .. } if map.buffers[*buffer] == passed => None,
            Expr::Load { buffer, .. } | Expr::Write { buffer, .. } => {
                *buffer = first_name(*buffer)?;
                Some(formula.add(expr, dtype))
            }
            _ => (!expr.is_fold()).then(|| formula.add(expr, dtype)),
        },
    )?[0];
    if is_kept {
        (extent(column) == extent(unit)).then_some(())?;
        let kept = Store {
            buffer: map.buffers.iter().position(|&buffer| buffer == passed)?,
            at: (start + unit).into(),
            value: result_at(&mut formula, &unit.into())?,
        };
        value = formula
            .store_all(&[
                kept,
                Store {
                    value,
                    ..last.clone()
                },
            ])
            .value;
    }
    (map.destination() != passed).then(|| Fused {
        kernel: Kernel {
            formula,
            store: Store { value, ..last },
            constant,
            ..map.kernel.clone()
        },
        buffers,
        labels: [&product.labels[..], &map.labels].concat(),
    })
}
