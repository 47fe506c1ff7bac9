//! The schedule for all but large products: a loop nest with one axis in the lanes.

mod bitwise;
mod jam;
mod loops;
mod prepare;
mod rows;
mod scan;
mod scatter;
mod staged;
mod turned;

use tensorlift_graph::{Dim, Scalar, Symbol};

pub(crate) use self::loops::Nest;
pub(crate) use self::prepare::{sum_of_products, with_packed_constants};
use self::rows::Rows;
use self::staged::Staged;
use self::turned::Turned;
use crate::cost::{cheapest, volume};
use crate::generator::{Generator, Span};
use crate::variants::Choice;
use crate::{Action, Expr, Id, Store, estimate, extent};

/// A task should take at least this long, so that finding its indices costs little.
const TASK_CYCLES: f64 = 1500.0;

/// A short kernel is still cut in two down to this length, so that threads can keep to their own data.
const SHORTEST_TASK_CYCLES: f64 = 150.0;

/// Staging makes much more code, so it must promise a clear gain.
const STAGING_MARGIN: f64 = 0.8;

/// Generates a whole kernel, and returns its name.
pub(crate) fn generate(
    generator: &mut Generator,
    axes: &[Symbol],
    store: &Store,
    action: &Action,
) -> &'static str {
    let mut store = Store {
        value: sum_of_products(&mut generator.formula, store.value),
        ..store.clone()
    };
    let reduces = !reductions(generator, store.value).is_empty();
    let (lane, cycles) = best_lane(generator, axes, &store, action);
    let name = match action {
        Action::Scatter { .. } => "scatter",
        Action::Scan { .. } => "scan",
        _ if reduces => "reduce",
        _ => "map",
    };
    if let Some((staged, staged_cycles)) = cheapest(Staged::all(generator, axes, &store, action))
        && staged_cycles < STAGING_MARGIN * cycles
    {
        staged.generate(generator, &store, action);
        return name;
    }
    let turned = Turned::find(generator, store.value, axes);
    let turned = turned
        .filter(|_| lane.is_none() && *action == Action::Write)
        .map(|turned| {
            let buffer;
            (buffer, store) = turned.place(generator, &store);
            (turned, buffer)
        });
    let begin = |generator: &mut Generator| {
        if let Some((turned, buffer)) = &turned {
            turned.copy(generator, *buffer);
        }
    };
    store.value = prepare::for_reductions(generator, store.value, lane);
    if let Some(lane) = lane {
        store.value = prepare::for_lane(generator, store.value, lane);
    }
    let (mut order, parallel) = loop_order(generator, axes, &store, action, lane);
    let together = if *action != Action::Write || parallel == 0 {
        None
    } else if lane.is_none()
        && let Some((rows, _)) = Rows::of_factors(generator, store.value, axes)
    {
        order.sort_by_key(|axis| rows.0.iter().position(|row| row.0 == *axis));
        Some((rows, Dim::ONE))
    } else {
        Rows::along(generator, store.value, &order[parallel - 1], lane)
    };
    let (mut rows, suits) = together.map_or((None, Dim::ZERO), |(rows, suits)| (Some(rows), suits));
    generator.either(&suits, &mut |generator, together| {
        let mut nest = Nest::new(
            generator,
            axes,
            store.clone(),
            action.clone(),
            lane.cloned(),
        );
        if let Some(rows) = rows.take_if(|_| together) {
            nest = nest.with_rows(rows);
        } else if let Some(lane) = lane {
            generator.plan_stashes(store.value, lane, &extent(lane));
        }
        run_tasks(generator, &nest, order.clone(), parallel, cycles, &begin);
    });
    name
}

/// Divides the first `parallel` axes of `order` among tasks, for a nest that takes `cycles` in all.
/// Each task starts with `begin`.
fn run_tasks(
    generator: &mut Generator,
    nest: &Nest,
    mut order: Vec<Symbol>,
    mut parallel: usize,
    cycles: f64,
    begin: &dyn Fn(&mut Generator),
) {
    // An axis that one step covers has no loop, and nothing to give to tasks. It stays outside the
    // loops along a row, which would otherwise repeat the row's reductions at each step.
    if let Some(position) = order.iter().position(|axis| nest.covers(axis)) {
        let end = if position < parallel {
            parallel
        } else {
            order.len()
        };
        order[position..end].rotate_left(1);
        parallel -= usize::from(position < parallel);
    }

    // Tasks take the outer axes whole, and pieces of the first axis whose steps are short enough.
    let task_cycles = match volume(&order).as_constant() {
        Some(_) => (cycles / 2.0).clamp(SHORTEST_TASK_CYCLES, TASK_CYCLES),
        None => TASK_CYCLES,
    };
    let (mut whole, mut step_cycles) = (0, cycles);
    while whole < parallel {
        step_cycles /= estimate(&extent(&order[whole])).max(1.0);
        if step_cycles < task_cycles {
            break;
        }
        whole += 1;
    }
    let whole = whole.min(parallel.saturating_sub(1));
    let mut spans: Vec<Span> = order.iter().map(Span::whole).collect();
    if parallel == 0 {
        begin(generator);
        nest.run(generator, &spans);
    } else {
        let whole = order[..whole]
            .iter()
            .take_while(|axis| nest.step(generator, axis) == 1)
            .count();
        let step_cycles = order[..=whole].iter().fold(cycles, |cycles, axis| {
            cycles / estimate(&extent(axis)).max(1.0)
        });
        let size = ((task_cycles / step_cycles).ceil() as usize)
            .clamp(1, 1 << 20)
            .next_multiple_of(nest.step(generator, &order[whole]));
        generator.each_block_task(&order[..whole], &order[whole], size, |generator, block| {
            begin(generator);
            spans[whole] = block;
            nest.run(generator, &spans[whole..]);
        });
    }
    generator.skip_if_empty(&order[if parallel == 0 { 0 } else { whole }..]);
}

/// Each way in which [`generate`] could go, and the cycles that it reckons with.
pub(crate) fn choices(
    generator: &mut Generator,
    axes: &[Symbol],
    store: &Store,
    action: &Action,
) -> Vec<(Choice, f64)> {
    let store = Store {
        value: sum_of_products(&mut generator.formula, store.value),
        ..store.clone()
    };
    let position = |lane: &Symbol| axes.iter().position(|axis| axis == lane);
    let plain = all_lanes(generator, axes, &store, action).into_iter();
    let plain = plain.map(|(lane, cycles)| {
        (
            Choice::Nest {
                lane: lane.and_then(position),
            },
            cycles,
        )
    });
    let staged = Staged::all(generator, axes, &store, action).into_iter();
    let staged = staged.filter_map(|(staged, cycles)| {
        let lane = position(&staged.lane)?;
        Some((Choice::Staged { lane }, cycles / STAGING_MARGIN))
    });
    plain.chain(staged).collect()
}

fn reductions(generator: &Generator, root: Id) -> Vec<Id> {
    let formula = &generator.formula;
    formula
        .reach(&[root])
        .into_iter()
        .filter(|&id| matches!(formula[id], Expr::Reduce { .. }))
        .collect()
}

/// The one reduction of `root`, its axes and its factors, if it folds products.
fn only_product(generator: &Generator, root: Id) -> Option<(Id, &[Symbol], &[Id])> {
    if let [sum] = reductions(generator, root)[..]
        && let Expr::Reduce { axes, body, .. } = &generator.formula[sum]
        && let Expr::Map(Scalar::Mul, factors) = &generator.formula[*body]
    {
        return Some((sum, axes, factors));
    }
    None
}

/// The axis to put in the lanes, and the cycles that the kernel then takes.
pub(crate) fn best_lane<'a>(
    generator: &mut Generator,
    axes: &'a [Symbol],
    store: &Store,
    action: &Action,
) -> (Option<&'a Symbol>, f64) {
    cheapest(all_lanes(generator, axes, store, action)).expect("there is a choice")
}

fn all_lanes<'a>(
    generator: &mut Generator,
    axes: &'a [Symbol],
    store: &Store,
    action: &Action,
) -> Vec<(Option<&'a Symbol>, f64)> {
    let turned = Turned::find(generator, store.value, axes).filter(|_| *action == Action::Write);
    let turned = turned.map(|turned| turned.likeness(generator, store, axes));
    let generator = &*generator;
    let allowed = |axis: &&Symbol| match action {
        // Lanes must not collide, and are written or dropped together.
        Action::Scatter { valid, .. } => {
            store.at.value.mentions(axis) && !generator.formula.depends(*valid, axis)
        }
        Action::Scan { axis: scanned, .. } => scanned != *axis,
        _ => true,
    };
    let cycles = |lane: Option<&Symbol>| {
        let (store, copying) = match &turned {
            Some((store, copying)) if lane.is_none() => (store, *copying),
            _ => (store, 0.0),
        };
        // A scattered store costs more than a gathered load.
        let woven = lane
            .filter(|_| *action == Action::Write)
            .and_then(|lane| jam::woven(generator, &store.at, axes, lane));
        let each = woven.map_or(2.0 * generator.access_cycles(&store.at, lane), |jam| {
            jam.copies[0] as f64
        });
        let storing = each * generator.trips(axes, lane);
        let saved = match lane {
            _ if *action != Action::Write => 0.0,
            Some(lane) => jam::saved_by_transposing(generator, axes, store.value, lane),
            None => Rows::of_factors(generator, store.value, axes).map_or(0.0, |found| found.1),
        };
        copying + storing + generator.loop_cycles(axes, store.value, lane) - saved
    };
    let lanes = axes.iter().rev().filter(allowed).map(Some).chain([None]);
    lanes.map(|lane| (lane, cycles(lane))).collect()
}

/// The axes from the outermost loop in, and how many of them may be divided among tasks.
fn loop_order(
    generator: &Generator,
    axes: &[Symbol],
    store: &Store,
    action: &Action,
    lane: Option<&Symbol>,
) -> (Vec<Symbol>, usize) {
    let mut order = axes.to_vec();
    if matches!(action, Action::Scatter { .. }) {
        order.sort_by_key(|axis| Some(axis) == lane);
        return (order, 0);
    }
    // A row's reductions are done before the loops along that row start.
    let reductions = reductions(generator, store.value);
    let along_row = |axis: &Symbol| match action {
        Action::Scan { axis: scanned, .. } => scanned == axis,
        _ => {
            !reductions.is_empty()
                && !reductions
                    .iter()
                    .any(|&id| generator.formula.depends(id, axis))
        }
    };
    let stride = |axis: &Symbol| {
        store
            .at
            .value
            .slope(axis)
            .map_or(0.0, |slope| estimate(&slope).abs())
    };
    order.sort_by_key(|axis| (along_row(axis), Some(axis) == lane, -stride(axis) as i64));
    let parallel = order.iter().filter(|axis| !along_row(axis)).count();
    (order, parallel)
}
