//! A test case is a graph whose metadata lists the calls to make, so its text form is all of it.
//!
//! `metadata call = "7 n=3 m=0"` stands for inputs with those extents and elements drawn from seed 7.

use tensorlift_array::Array;
use tensorlift_graph::{Graph, Symbol};

use crate::dice::Dice;

#[derive(Clone)]
pub struct Call {
    pub seed: u64,
    pub extents: Vec<(String, i64)>,
}

impl Call {
    pub fn all(graph: &Graph) -> Vec<Call> {
        let parse = |(_, text): &(String, String)| {
            let mut words = text.split(' ');
            let seed = words.next().unwrap().parse().unwrap();
            let pairs = words.map(|word| word.split_once('=').unwrap());
            let extents = pairs.map(|(name, value)| (name.into(), value.parse().unwrap()));
            Call {
                seed,
                extents: extents.collect(),
            }
        };
        graph
            .metadata
            .iter()
            .filter(|(key, _)| key == "call")
            .map(parse)
            .collect()
    }

    pub fn store(calls: &[Call], graph: &mut Graph) {
        let spell = |call: &Call| {
            let extents = call
                .extents
                .iter()
                .map(|(name, value)| format!(" {name}={value}"));
            (
                "call".into(),
                format!("{}{}", call.seed, extents.collect::<String>()),
            )
        };
        graph.metadata = calls.iter().map(spell).collect();
    }

    pub fn extent(&self, symbol: &Symbol) -> Option<i64> {
        Some(
            self.extents
                .iter()
                .find(|(name, _)| name == symbol.name())?
                .1,
        )
    }

    /// An input's elements depend on its name, not its position, so they survive shrinking.
    pub fn inputs(&self, graph: &Graph) -> Vec<Array> {
        let entry = &graph.entries[0];
        let inputs = entry
            .inputs
            .iter()
            .zip(&entry.body.parameters)
            .map(|(port, &parameter)| {
                let extents = graph
                    .shape(parameter)
                    .iter()
                    .map(|dim| dim.evaluate(&|symbol| self.extent(symbol)));
                let shape: Vec<usize> = extents.map(|extent| extent.unwrap() as usize).collect();
                let seed = port
                    .name
                    .bytes()
                    .fold(self.seed, |seed, byte| Dice(seed ^ u64::from(byte)).word());
                Dice(seed).array(graph.dtype(parameter), &shape, self.seed.is_multiple_of(3))
            });
        inputs.collect()
    }
}
