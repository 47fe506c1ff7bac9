//! Makes a failing case as small as it can be while it still fails.

use proptest::strategy::ValueTree;
use tensorlift_graph::{Array, Entry, Graph, Op, Pass, Port, Rebuild, Value};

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

#[derive(Clone, Copy)]
enum Attempt {
    DropCall(usize),
    DropEntry(usize),
    Node(Edit, Value),
}

/// A round drops calls and entry points, and then tries each of these on every node.
const EDITS: [Edit; 7] = [
    Edit::Output,
    Edit::Remove,
    Edit::Cut,
    Edit::Bypass(0),
    Edit::Bypass(1),
    Edit::Remove,
    Edit::Flatten,
];

const ROUNDS: usize = 3;

/// Offers proptest one smaller graph after another. One that is not valid must not count as failing.
pub struct Shrinker {
    /// The smallest graph that is known to fail.
    best: Graph,
    offered: Option<(Attempt, Graph)>,
    /// What is left of the present stage, next last.
    pending: Vec<Attempt>,
    /// How many stages have begun, over all rounds.
    stages: usize,
    /// Whether the present round has found a smaller graph.
    advanced: bool,
}

impl Shrinker {
    pub fn new(best: Graph) -> Shrinker {
        Shrinker {
            best,
            offered: None,
            pending: Vec::new(),
            stages: 0,
            advanced: true,
        }
    }

    fn begin_stage(&mut self) -> bool {
        let (round, stage) = (
            self.stages / (EDITS.len() + 1),
            self.stages % (EDITS.len() + 1),
        );
        if let Some(index) = stage.checked_sub(1) {
            let attempts = self
                .best
                .values()
                .map(|value| Attempt::Node(EDITS[index], value));
            self.pending = attempts.collect();
            // Early outputs and late cuts remove the most.
            if EDITS[index] == Edit::Output {
                self.pending.reverse();
            }
        } else if round < ROUNDS && std::mem::take(&mut self.advanced) {
            let entries = (0..self.best.entries.len()).map(Attempt::DropEntry);
            let calls = (0..Call::all(&self.best).len()).map(Attempt::DropCall);
            self.pending = entries.chain(calls).collect();
        } else {
            return false;
        }
        self.stages += 1;
        true
    }
}

impl ValueTree for Shrinker {
    type Value = Graph;

    fn current(&self) -> Graph {
        let offered = self.offered.as_ref();
        offered.map_or(&self.best, |(_, graph)| graph).clone()
    }

    fn simplify(&mut self) -> bool {
        if let Some((attempt, smaller)) = self.offered.take() {
            (self.best, self.advanced) = (smaller, true);
            if let Attempt::Node(Edit::Output, _) = attempt {
                self.pending.clear();
            }
        }
        self.complicate()
    }

    fn complicate(&mut self) -> bool {
        self.offered = None;
        while self.offered.is_none() && (!self.pending.is_empty() || self.begin_stage()) {
            let attempt = self.pending.pop();
            self.offered = attempt.and_then(|attempt| Some((attempt, attempt.on(&self.best)?)));
        }
        self.offered.is_some()
    }
}

impl Attempt {
    fn on(self, graph: &Graph) -> Option<Graph> {
        let (mut calls, mut smaller) = (Call::all(graph), graph.clone());
        match self {
            Attempt::Node(edit, value) => return apply(smaller, value, edit),
            Attempt::DropCall(call) => drop(calls.remove(call)),
            Attempt::DropEntry(entry) => {
                calls.retain(|call| call.entry_in(graph) != entry);
                smaller.entries.remove(entry);
            }
        }
        Call::store(&calls, &mut smaller);
        (!calls.is_empty()).then(|| Rebuild::new(&smaller).run())
    }
}

fn apply(mut graph: Graph, value: Value, edit: Edit) -> Option<Graph> {
    (value.index() < graph.values().len()).then_some(())?;
    let node = graph[value].clone();
    // Entry points take their nodes one after another.
    let reaches = |entry: &Entry| {
        let mut members = entry.body.parameters.iter().chain(&entry.body.nodes);
        members.any(|&member| member >= value)
    };
    let owner = graph.entries.iter().position(reaches)?;
    let entry = &mut graph.entries[owner];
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
    let inputs = &mut edited.entries[owner].inputs;
    if edit == Edit::Cut && editor.live[value.index()] {
        let mut names = (0..).map(|index| Port::named(format!("y{index}")));
        inputs.push(names.find(|name| !inputs.contains(name))?);
    }
    let parameters = &graph.entries[owner].body.parameters;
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
    let mut regions = Vec::from_iter(graph.entries.iter().map(|entry| &entry.body));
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
