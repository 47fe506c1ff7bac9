//! Gives a kernel further schedules for short values of its symbolic sizes, picked at run time.
//!
//! The general schedule takes each size to fill a few vectors. The cost model is asked again with
//! one size bounded, and where it then prefers another schedule by far, the kernel branches on
//! that size. The choice depends on sizes alone, so results do not depend on the threads.

use tensorlift_graph::{Dim, Symbol};

use crate::cost::{cheapest, volume};
use crate::generator::{Generator, is_at_most};
use crate::product::Product;
use crate::{Action, Expr, Id, Store, estimate, extent, nest};

/// How many times faster a schedule must promise to be, to be worth its code.
const GAIN: f64 = 1.5;

/// It must also save this many cycles, unless the other sizes can make the saving grow.
const SAVED_CYCLES: f64 = 500.0;

/// The most schedules besides the general one.
const MOST_VARIANTS: usize = 3;

/// No size above this counts as short.
const LONGEST: i64 = 512;

/// A sum of this many products counts as long.
const LONG_SUM: i64 = 192;

/// What a kernel does, in terms of its generator's formula.
#[derive(Clone)]
pub(crate) struct Job {
    pub axes: Vec<Symbol>,
    pub store: Store,
    pub action: Action,
}

/// What sets a schedule apart. Axes are given by their positions in the job.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Choice {
    Nest { lane: Option<usize> },
    Staged { lane: usize },
    Product { column: usize, in_place: bool },
}

/// A job for the calls in which some sizes lie within tighter bounds.
struct Variant {
    /// Each such size, and the symbol with those bounds that stands for it.
    bounded: Vec<(Symbol, Symbol)>,
    job: Job,
}

/// A variant that pays for the values of one size up to `bound`.
struct Found {
    variant: Variant,
    choice: Choice,
    bound: i64,
    /// How many times as fast as the general schedule it is at best.
    gain: f64,
}

/// Writes the code of one schedule, and returns its name.
type Generate = fn(&mut Generator, &Job) -> &'static str;

/// Generates `job` and its variants, and returns the name of the general schedule.
pub(crate) fn generate(generator: &mut Generator, job: &Job, one: Generate) -> &'static str {
    let variants = find(generator, job).unwrap_or_default();
    generate_each(generator, &variants, job, one)
}

fn generate_each(
    generator: &mut Generator,
    variants: &[Variant],
    general: &Job,
    one: Generate,
) -> &'static str {
    let Some((variant, others)) = variants.split_first() else {
        return one(generator, general);
    };
    let mut name = "";
    generator.either(&variant.condition(), &mut |generator, holds| {
        if holds {
            generator.with_bounded(&variant.bounded, |generator| {
                _ = one(generator, &variant.job)
            });
        } else {
            name = generate_each(generator, others, general, one);
        }
    });
    name
}

/// The variants that pay, the most valuable first.
fn find(generator: &mut Generator, job: &Job) -> Option<Vec<Variant>> {
    let formula = &generator.formula;
    let nodes = formula.reach(&job.store.operands());
    let folded = nodes.iter().flat_map(|&id| formula[id].bound_axes());
    let extents: Vec<Dim> = folded.chain(&job.axes).map(extent).collect();
    let sizes = extents.iter().flat_map(Dim::symbols);
    let mut sizes: Vec<Symbol> = sizes.collect();
    sizes.sort();
    sizes.dedup();
    let flexible = matches!(job.action, Action::Write | Action::Scan { .. })
        && !nodes.iter().any(|&id| is_settled(generator, id));
    (flexible && !sizes.is_empty()).then_some(())?;

    let depth = nodes.iter().find_map(|&id| match &formula[id] {
        Expr::Contract { axes, .. } => volume(axes).as_symbol().cloned(),
        _ => None,
    });
    let general = Variant {
        bounded: Vec::new(),
        job: job.clone(),
    };
    let (usual, _) = cheapest(job.choices(generator))?;
    let mut found = Vec::new();
    // A size that is always multiplied by another makes no axis short.
    let is_alone = |size: &&Symbol| {
        extents
            .iter()
            .any(|extent| extent.symbols() == [(*size).clone()])
    };
    for size in sizes.iter().filter(is_alone) {
        let short = best_variant(generator, &general, usual, size, sizes.len() > 1);
        // A thin product may be best done another way once its sums are long.
        if let Some(depth) = depth.as_ref().filter(|&depth| depth != size)
            && depth.highest().bounds().1 > LONG_SUM
        {
            let lowest = depth.lowest().max(LONG_SUM);
            let long = general.within(generator, depth, lowest, depth.highest().clone());
            let is_new = |both: &Found| {
                let same = |short: &Found| short.choice == both.choice && short.bound >= both.bound;
                !short.as_ref().is_some_and(same)
            };
            let both = best_variant(generator, &long, usual, size, true).filter(is_new);
            // It is the narrower case, so it must be tried first.
            let least = short.as_ref().map_or(0.0, |short| short.gain);
            found.extend(both.map(|both| Found {
                gain: both.gain.max(least),
                ..both
            }));
        }
        found.extend(short);
    }
    found.sort_by(|a, b| b.gain.total_cmp(&a.gain));
    let best = found.into_iter().take(MOST_VARIANTS);
    Some(best.map(|found| found.variant).collect())
}

/// Whether a kernel with this expression keeps to one schedule. Attention has no other, and each
/// schedule would store weights again in an order of its own.
fn is_settled(generator: &Generator, id: Id) -> bool {
    let formula = &generator.formula;
    let is_large = |(_, offset): (usize, &Dim)| {
        estimate(&volume(&offset.symbols())) * formula.dtype(id).size() as f64
            > generator.target.l1_bytes as f64
    };
    match &formula[id] {
        Expr::Attend { .. } => true,
        Expr::Contract { left, right, .. } => (formula.reach(&[*left, *right]).into_iter())
            .any(|factor| generator.linear_constant(factor).is_some()),
        _ => generator.linear_constant(id).is_some_and(is_large),
    }
}

/// `base` for short values of `size`, if another schedule than the `general` one pays there.
fn best_variant(
    generator: &mut Generator,
    base: &Variant,
    general: Choice,
    size: &Symbol,
    can_grow: bool,
) -> Option<Found> {
    let shortest = (generator.lanes as i64 / 4).max(2);
    let bounds = std::iter::successors(Some(shortest), |bound| Some(2 * bound))
        .skip_while(|&bound| bound < size.lowest())
        .take_while(|&bound| bound <= LONGEST && bound < size.highest().bounds().1);
    let mut best: Option<Found> = None;
    for bound in bounds {
        let variant = base.within(generator, size, size.lowest(), bound.into());
        let choices = variant.job.choices(generator);
        let usual = choices.iter().find(|choice| choice.0 == general);
        let usual = usual.map_or(f64::INFINITY, |choice| choice.1);
        let (choice, cycles) = cheapest(choices)?;
        let pays = usual >= GAIN * cycles && (can_grow || usual - cycles >= SAVED_CYCLES);
        let gain = match &best {
            None if pays => usual / cycles,
            Some(shorter) if shorter.choice == choice => shorter.gain,
            _ => break,
        };
        best = Some(Found {
            variant,
            choice,
            bound,
            gain,
        });
    }
    best
}

impl Job {
    /// Each schedule that could be chosen, and its cycles.
    fn choices(&self, generator: &mut Generator) -> Vec<(Choice, f64)> {
        let mut choices = nest::choices(generator, &self.axes, &self.store, &self.action);
        choices.extend(Product::choices(generator, &self.axes, &self.store));
        choices
    }
}

impl Variant {
    /// 1 for the calls that it serves, and otherwise 0.
    fn condition(&self) -> Dim {
        let holds = |(size, bounded): &(Symbol, Symbol)| {
            let size = Dim::from(size);
            is_at_most(&bounded.lowest().into(), &size) * is_at_most(&size, bounded.highest())
        };
        self.bounded.iter().map(holds).product()
    }

    /// The same, for calls in which `size` has these bounds too.
    fn within(
        &self,
        generator: &mut Generator,
        size: &Symbol,
        lowest: i64,
        highest: Dim,
    ) -> Variant {
        let (job, bounded) = (
            &self.job,
            Symbol::new(size.id(), size.name(), lowest, highest),
        );
        let formula = &mut generator.formula;
        let nodes = formula.reach(&job.store.operands());
        let mut locals = job.axes.clone();
        for expr in nodes.iter().map(|&id| &formula[id]) {
            let lookups = expr.position().into_iter().flat_map(|at| &at.lookups);
            locals.extend(
                lookups
                    .map(|lookup| &lookup.0)
                    .chain(expr.bound_axes())
                    .cloned(),
            );
        }
        locals.sort();
        locals.dedup();
        locals.retain(|local| local.highest().mentions(size));
        // Axes carry their extents, so those that depend on the size are made anew.
        let mut renamed = vec![(size.clone(), bounded.clone())];
        for local in locals {
            let highest = local.highest().with(size, &Dim::from(&bounded));
            renamed.push((local.clone(), formula.symbol(local.lowest(), highest)));
        }
        let new = |symbol: &Symbol| renamed.iter().find(|pair| pair.0 == *symbol);
        let rename = |symbol: &mut Symbol| {
            if let Some(pair) = new(symbol) {
                *symbol = pair.1.clone();
            }
        };
        let rename_in = |dim: &mut Dim| {
            *dim = dim.substitute(&|symbol| new(symbol).map(|pair| Dim::from(&pair.1)));
        };

        let mut job = job.clone();
        job.axes.iter_mut().for_each(rename);
        if let Action::Scan { axis, .. } = &mut job.action {
            rename(axis);
        }
        rename_in(&mut job.store.at.value);
        job.store.value = formula.rewrite(job.store.value, &mut |formula, id, mut expr| {
            if let Some(at) = expr.position_mut() {
                rename_in(&mut at.value);
                at.lookups
                    .iter_mut()
                    .for_each(|lookup| rename(&mut lookup.0));
            } else if let Expr::Reduce { axes, .. } | Expr::Contract { axes, .. } = &mut expr {
                axes.iter_mut().for_each(rename);
            }
            formula.add(expr, formula.dtype(id))
        });
        Variant {
            bounded: [&self.bounded[..], &[(size.clone(), bounded)]].concat(),
            job,
        }
    }
}
