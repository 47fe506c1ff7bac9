//! Copies a graph node by node, so that a pass has only to say what it does differently.

use crate::{Entry, Graph, Op, Region, Value};

/// A graph under construction, and what stands in it for each value of the source.
pub struct Rebuild<'a> {
    pub source: &'a Graph,
    pub target: Graph,
    values: Vec<Option<Value>>,
}

impl<'a> Rebuild<'a> {
    /// The target starts with the source's symbols, states and metadata.
    pub fn new(source: &'a Graph) -> Self {
        Rebuild {
            source,
            target: source.without_nodes(),
            values: vec![None; source.values().len()],
        }
    }

    /// What stands for `old`, if it was visited and not dropped.
    pub fn find(&self, old: Value) -> Option<Value> {
        self.values[old.index()]
    }

    /// What stands for `old`, which must have been set.
    pub fn get(&self, old: Value) -> Value {
        self.find(old).expect("a value is rebuilt before its users")
    }

    pub fn get_all(&self, old: &[Value]) -> Vec<Value> {
        old.iter().map(|&value| self.get(value)).collect()
    }

    /// Lets `new`, which has the same type, stand for `old`.
    pub fn set(&mut self, old: Value, new: Value) {
        self.values[old.index()] = Some(new);
    }

    /// Adds a node that stands for `old` and has its label. Panics if it is not well typed.
    pub fn replace(&mut self, old: Value, op: Op, operands: &[Value]) -> Value {
        let added = self
            .target
            .add(op, operands, self.source[old].label.clone());
        let new = added.unwrap_or_else(|error| panic!("a pass broke a type rule: {error}"));
        self.set(old, new);
        new
    }
}

/// A walk over a graph in running order. Without overrides it copies the nodes that are in a region.
pub trait Pass<'a> {
    fn rebuild(&mut self) -> &mut Rebuild<'a>;

    /// Handles one node or parameter. It must [set](Rebuild::set) `old` if that is used later.
    fn visit(&mut self, old: Value) {
        self.copy(old);
    }

    /// Adds `old` as it is, after visiting its regions.
    fn copy(&mut self, old: Value) -> Value {
        let node = &self.rebuild().source[old];
        let op = node.op.map_regions(|region| self.region(region));
        let operands = self.rebuild().get_all(&node.operands);
        self.rebuild().replace(old, op, &operands)
    }

    /// Visits a region's nodes, but not its parameters, into the open region, and gives its results.
    fn inline(&mut self, region: &Region) -> Vec<Value> {
        region.nodes.iter().for_each(|&old| self.visit(old));
        self.rebuild().get_all(&region.results)
    }

    fn region(&mut self, region: &Region) -> Region {
        self.rebuild().target.open();
        region.parameters.iter().for_each(|&old| self.visit(old));
        let results = self.inline(region);
        self.rebuild().target.close(results)
    }

    /// Rebuilds every entry point, and takes the finished graph.
    fn run(&mut self) -> Graph {
        for entry in &self.rebuild().source.entries {
            let body = self.region(&entry.body);
            self.rebuild().target.entries.push(Entry {
                name: entry.name.clone(),
                inputs: entry.inputs.clone(),
                outputs: entry.outputs.clone(),
                body,
            });
        }
        std::mem::take(&mut self.rebuild().target)
    }
}

impl<'a> Pass<'a> for Rebuild<'a> {
    fn rebuild(&mut self) -> &mut Rebuild<'a> {
        self
    }
}
