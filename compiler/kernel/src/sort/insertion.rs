//! Sorts many short lines at once, one in each lane, with the first few of each in registers.

use tensorlift_graph::{DType, Dim, Scalar, Symbol};

use super::{Line, position};
use crate::cost::cheapest;
use crate::generator::{Generator, Span};
use crate::{estimate, extent};

/// More places than this would spill on any target.
const MOST_PLACES: usize = 16;

pub(super) struct Across<'a> {
    lane: &'a Symbol,
    places: usize,
}

impl<'a> Across<'a> {
    /// The best of the `others` to put in the lanes, and the cycles that one line then takes.
    pub fn choose(
        generator: &Generator,
        line: &Line,
        others: &[&'a Symbol],
        kept: Option<usize>,
    ) -> Option<(Across<'a>, f64)> {
        let count = extent(line.axis);
        let places = kept
            .or(count.as_usize())
            .filter(|&places| places <= MOST_PLACES)?;
        cheapest(others.iter().filter_map(|&lane| {
            let axes = std::slice::from_ref(lane);
            let vectors = generator.trips(axes, Some(lane));
            let reading = generator.loop_cycles(axes, line.key, Some(lane));
            // A line of unknown length may be long, and then a gather for each element is too dear.
            let adjacent = generator.stride_along(line.key, lane) <= 1.0;
            (adjacent || count.as_usize().is_some()).then_some(())?;
            let writing = places as f64 * generator.access_cycles(&line.store.at, Some(lane));
            let inserting = 2.0 * places as f64 * vectors;
            let cycles = estimate(&count) * (reading + inserting) + writing * vectors;
            Some((
                Across { lane, places },
                cycles / estimate(&extent(lane)).max(1.0),
            ))
        }))
    }

    pub fn generate(&self, generator: &mut Generator, line: &Line, others: &[&Symbol]) {
        let (count, lanes) = (extent(line.axis), generator.lanes);
        let outer: Vec<Symbol> = others
            .iter()
            .filter(|&&axis| axis != self.lane)
            .map(|&axis| axis.clone())
            .collect();
        let position = position(generator, line.axis);
        generator.each_block_task(&outer, self.lane, lanes, |generator, lines: Span| {
            generator.bind_lanes(&lines, lanes);
            let dtypes = [generator.formula.dtype(line.key), DType::I32];
            let empty = dtypes.map(|dtype| generator.number(f64::INFINITY, dtype, lanes));
            let places: Vec<_> = (0..self.places)
                .map(|_| empty.map(|value| generator.variable(value)))
                .collect();
            // Going backward, an element comes before its equals, and those include the empty places.
            generator.repeat(&count, |generator, done| {
                generator.bind(line.axis, &(&count - 1 - done));
                let new = [line.key, position].map(|id| generator.value(id));
                let mut displaced = new;
                for place in &places {
                    let old = place.map(|variable| generator.read(variable));
                    let yields = generator.map(Scalar::LessEqual, &[new[0], old[0]]);
                    for side in 0..2 {
                        let kept =
                            generator.map(Scalar::Select, &[yields, displaced[side], old[side]]);
                        displaced[side] =
                            generator.map(Scalar::Select, &[yields, old[side], new[side]]);
                        generator.assign(place[side], kept);
                    }
                }
            });
            for (number, place) in places.iter().enumerate() {
                generator.branch_less(&number.into(), &count, &mut |generator, exists| {
                    if exists {
                        generator.bind(line.axis, &Dim::from(number));
                        let position = generator.read(place[1]);
                        let position = generator.map(Scalar::Cast(DType::I64), &[position]);
                        generator.store(line.store.buffer, &line.store.at, position);
                    }
                });
            }
        });
    }
}
