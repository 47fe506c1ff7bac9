//! Makes a failing case as small as it can be while it still fails.

use tensorlift_graph::{Array, Graph, Op, Pass, Port, Rebuild, Value};

use crate::case::Call;

#[derive(Clone, Copy, PartialEq)]
enum Edit {
    /// Makes the node the only output.
    Output,
    /// Removes a node that nothing reads.
    Remove,
    /// Makes the node an input.
    Cut,
    /// Replaces the node by its operand at this position.
    Bypass(usize),
    /// Fills a constant with one element, so that it prints briefly.
    Flatten,
}

/// `fails` must give `false` for a graph that is not valid.
pub fn shrink(mut graph: Graph, fails: &mut dyn FnMut(&Graph) -> bool) -> Graph {
    let edits = [
        Edit::Output,
        Edit::Remove,
        Edit::Cut,
        Edit::Bypass(0),
        Edit::Bypass(1),
        Edit::Remove,
        Edit::Flatten,
    ];
    for _ in 0..3 {
        let before = graph.to_string();
        graph = shrink_calls(graph, fails);
        for edit in edits {
            // Early outputs and late cuts remove the most.
            let mut values: Vec<Value> = graph.values().collect();
            if edit != Edit::Output {
                values.reverse();
            }
            for value in values {
                let edited =
                    (value.index() < graph.values().len()).then(|| apply(&graph, value, edit));
                if let Some(smaller) = edited.flatten().filter(|smaller| fails(smaller)) {
                    graph = smaller;
                    if edit == Edit::Output {
                        break;
                    }
                }
            }
        }
        if graph.to_string() == before {
            break;
        }
    }
    graph
}

fn shrink_calls(mut graph: Graph, fails: &mut dyn FnMut(&Graph) -> bool) -> Graph {
    let mut attempt = |graph: &mut Graph, change: &dyn Fn(&mut Vec<Call>)| {
        let (mut calls, mut smaller) = (Call::all(graph), graph.clone());
        change(&mut calls);
        Call::store(&calls, &mut smaller);
        if !calls.is_empty() && fails(&smaller) {
            *graph = smaller;
        }
    };
    for call in (0..Call::all(&graph).len()).rev() {
        attempt(&mut graph, &|calls| drop(calls.remove(call)));
    }
    graph
}

fn apply(graph: &Graph, value: Value, edit: Edit) -> Option<Graph> {
    let (mut graph, node) = (graph.clone(), &graph[value]);
    let entry = &mut graph.entries[0];
    let is_outermost = entry.body.nodes.contains(&value);
    let possible = match edit {
        Edit::Output => is_outermost && node.op.gives_tensor() && entry.body.results != [value],
        Edit::Remove => !node.op.gives_tensor() || entry.body.parameters.contains(&value),
        Edit::Cut => is_outermost && node.op.gives_tensor(),
        Edit::Bypass(position) => node.op.is_pure() && position < node.operands.len(),
        Edit::Flatten => matches!(&node.op, Op::Constant(array) if array.size() > 8),
    };
    possible.then_some(())?;
    if edit == Edit::Output {
        (entry.body.results, entry.outputs) = (vec![value], vec![Port::named("output0")]);
    }
    let live = liveness(&graph, value, edit);
    match edit {
        Edit::Remove if live[value.index()] => return None,
        Edit::Bypass(position) if *graph.ty(node.operands[position]) != node.ty => return None,
        _ => {}
    }
    let mut editor = Editor {
        rebuild: Rebuild::new(&graph),
        live,
        value,
        edit,
    };
    let mut edited = editor.run();
    let inputs = &mut edited.entries[0].inputs;
    if edit == Edit::Cut && editor.live[value.index()] {
        let mut names = (0..).map(|index| Port::named(format!("y{index}")));
        inputs.push(names.find(|name| !inputs.contains(name))?);
    }
    let parameters = &graph.entries[0].body.parameters;
    if let Some(position) = parameters
        .iter()
        .position(|parameter| !editor.live[parameter.index()])
    {
        inputs.remove(position);
    }
    Some(edited)
}

/// Which nodes remain after the edit. Parameters and statements stay unless it removes them.
fn liveness(graph: &Graph, edited: Value, edit: Edit) -> Vec<bool> {
    let mut live = vec![false; graph.values().len()];
    let stays = |&value: &Value| {
        let op = &graph[value].op;
        (!op.gives_tensor() || matches!(op, Op::Parameter(_)))
            && (value, edit) != (edited, Edit::Remove)
    };
    let mut regions = vec![&graph.entries[0].body];
    while let Some(region) = regions.pop() {
        let members = region.parameters.iter().chain(&region.nodes).copied();
        let mut pending: Vec<Value> = members
            .filter(stays)
            .chain(region.results.clone())
            .collect();
        while let Some(value) = pending.pop() {
            if !std::mem::replace(&mut live[value.index()], true) {
                regions.extend(graph[value].op.regions());
                match edit {
                    Edit::Cut if value == edited => {}
                    Edit::Bypass(position) if value == edited => {
                        pending.push(graph[value].operands[position])
                    }
                    _ => pending.extend(&graph[value].operands),
                }
            }
        }
    }
    live
}

struct Editor<'a> {
    rebuild: Rebuild<'a>,
    live: Vec<bool>,
    value: Value,
    edit: Edit,
}

impl<'a> Pass<'a> for Editor<'a> {
    fn rebuild(&mut self) -> &mut Rebuild<'a> {
        &mut self.rebuild
    }

    fn visit(&mut self, old: Value) {
        if !self.live[old.index()] {
            return;
        }
        let node = &self.rebuild.source[old];
        let new = match (Some(self.edit).filter(|_| old == self.value), &node.op) {
            (Some(Edit::Cut), _) => self
                .rebuild
                .replace(old, Op::Parameter(node.ty.clone()), &[]),
            (Some(Edit::Bypass(position)), _) => self.rebuild.get(node.operands[position]),
            (Some(Edit::Flatten), Op::Constant(array)) => {
                let bits = std::iter::repeat_n(array.dtype().encode(3.0), array.size());
                let flat = Array::from_bits(array.dtype(), array.shape(), bits).unwrap();
                self.rebuild.replace(old, Op::Constant(flat), &[])
            }
            _ => self.copy(old),
        };
        self.rebuild.set(old, new);
    }
}
