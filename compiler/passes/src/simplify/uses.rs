//! Who uses each value, and whether they would magnify a difference in rounding.

use tensorlift_graph::{Graph, Op, Scalar, Value};

/// What a last-place change in a value can do to the elementwise functions that follow it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sensitivity {
    Smooth,
    /// It may flip a comparison.
    Compared,
    /// It may reach another whole number.
    Rounded,
}

pub struct Uses {
    users: Vec<Vec<Value>>,
    is_result: Vec<bool>,
    sensitivities: Vec<Sensitivity>,
}

impl Uses {
    /// `graph` must be free of dead nodes.
    pub fn of(graph: &Graph) -> Uses {
        let count = graph.values().len();
        let mut uses = Uses {
            users: vec![Vec::new(); count],
            is_result: vec![false; count],
            sensitivities: vec![Sensitivity::Smooth; count],
        };
        let nested = graph.values().flat_map(|value| graph[value].op.regions());
        for region in nested.chain(graph.entries.iter().map(|entry| &entry.body)) {
            region
                .results
                .iter()
                .for_each(|result| uses.is_result[result.index()] = true);
        }
        for value in graph.values().rev() {
            let passed_on = match graph[value].op {
                Op::Map(function) => sensitivity(function).max(uses.sensitivity(value)),
                Op::View(_) => uses.sensitivity(value),
                _ => Sensitivity::Smooth,
            };
            for operand in &graph[value].operands {
                uses.users[operand.index()].push(value);
                uses.sensitivities[operand.index()] = uses.sensitivity(*operand).max(passed_on);
            }
        }
        uses
    }

    /// One entry for each use as an operand, unless the value is also a result of a region.
    pub fn users(&self, value: Value) -> Option<&[Value]> {
        (!self.is_result[value.index()]).then(|| &self.users[value.index()][..])
    }

    pub fn only_user(&self, value: Value) -> Option<Value> {
        <[Value; 1]>::try_from(self.users(value)?)
            .ok()
            .map(|[user]| user)
    }

    pub fn sensitivity(&self, value: Value) -> Sensitivity {
        self.sensitivities[value.index()]
    }
}

fn sensitivity(function: Scalar) -> Sensitivity {
    match function {
        Scalar::Floor
        | Scalar::Ceil
        | Scalar::Trunc
        | Scalar::Round
        | Scalar::Rem
        | Scalar::Bitcast(_) => Sensitivity::Rounded,
        Scalar::Cast(to) if !to.is_float() => Sensitivity::Rounded,
        Scalar::Equal | Scalar::Less | Scalar::LessEqual => Sensitivity::Compared,
        _ => Sensitivity::Smooth,
    }
}
