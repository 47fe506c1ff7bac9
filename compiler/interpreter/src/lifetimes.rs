//! When each value can be freed.

use tensorlift_graph::{Graph, Region, Value};

/// For each node, the values of its own region that are dead once it has run.
///
/// A use inside a nested region counts as a use by the node that holds the region.
pub fn deaths(graph: &Graph, body: &Region) -> Vec<Vec<Value>> {
    let count = graph.values().len();
    let mut walk = Walk {
        graph,
        running: Vec::new(),
        depth: vec![0; count],
        last_user: vec![None; count],
    };
    walk.region(body);
    let mut deaths = vec![Vec::new(); count];
    for (value, user) in graph.values().zip(walk.last_user) {
        if let Some(user) = user {
            deaths[user.index()].push(value);
        }
    }
    deaths
}

struct Walk<'a> {
    graph: &'a Graph,
    /// The present node of each enclosing region.
    running: Vec<Value>,
    depth: Vec<usize>,
    /// `None` for a value that lives to the end of its region.
    last_user: Vec<Option<Value>>,
}

impl Walk<'_> {
    fn region(&mut self, region: &Region) {
        for value in region.parameters.iter().chain(&region.nodes) {
            self.depth[value.index()] = self.running.len();
        }
        for &value in &region.nodes {
            let node = &self.graph[value];
            self.running.push(value);
            self.touch(&[value]);
            self.touch(&node.operands);
            for nested in node.op.regions() {
                self.region(nested);
            }
            self.running.pop();
        }
        self.touch(&region.results);
    }

    fn touch(&mut self, values: &[Value]) {
        for value in values {
            self.last_user[value.index()] = self.running.get(self.depth[value.index()]).copied();
        }
    }
}
