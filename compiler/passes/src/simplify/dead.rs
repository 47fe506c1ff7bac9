//! Removes what no output, check or state depends on, including results of branches and loops.

use tensorlift_graph::{Dim, Graph, Op, Pass, Rebuild, Region, Symbol, Type, Value};

pub fn remove(graph: &Graph) -> Graph {
    let count = graph.values().len();
    let mut liveness = Liveness {
        graph,
        owners: vec![None; count],
        binders: vec![Vec::new(); graph.symbols().len()],
        live: vec![false; count],
        results: vec![Vec::new(); count],
        pending: Vec::new(),
    };
    for entry in &graph.entries {
        liveness.survey(&entry.body, None);
        liveness
            .pending
            .extend(entry.body.parameters.iter().chain(&entry.body.results));
    }
    while let Some(value) = liveness.pending.pop() {
        liveness.mark(value);
    }
    Sweep {
        rebuild: Rebuild::new(graph),
        live: &liveness.live,
        results: &liveness.results,
    }
    .run()
}

struct Liveness<'a> {
    graph: &'a Graph,
    /// The `If` or `Loop` that holds each node.
    owners: Vec<Option<Value>>,
    /// For each symbol not yet needed, the `If`s and `Loop`s that bind it, and through which result.
    binders: Vec<Vec<(Value, Option<usize>)>>,
    live: Vec<bool>,
    /// Which results of each `If` and `Loop` are needed.
    results: Vec<Vec<bool>>,
    pending: Vec<Value>,
}

fn stands_in(symbol: &Symbol, ty: &Type) -> bool {
    ty.shape
        .iter()
        .any(|extent| extent.as_symbol() == Some(symbol))
}

impl Liveness<'_> {
    fn survey(&mut self, region: &Region, owner: Option<Value>) {
        for &value in region.parameters.iter().chain(&region.nodes) {
            let op = &self.graph[value].op;
            self.owners[value.index()] = owner;
            if op.regions().is_empty() {
                self.pending.extend((!op.gives_tensor()).then_some(value));
                continue;
            }
            let types = self.graph.result_types(op);
            self.results[value.index()] = vec![false; types.len()];
            for symbol in op.bound_symbols() {
                let is_trips =
                    matches!(op, Op::Loop(repeat) if repeat.trips.as_ref() == Some(symbol));
                let position = types
                    .iter()
                    .position(|ty| !is_trips && stands_in(symbol, ty));
                self.binders[symbol.id() as usize].push((value, position));
            }
            op.regions()
                .into_iter()
                .for_each(|nested| self.survey(nested, Some(value)));
        }
    }

    fn mark(&mut self, value: Value) {
        if std::mem::replace(&mut self.live[value.index()], true) {
            return;
        }
        let (node, owner) = (&self.graph[value], self.owners[value.index()]);
        self.pending.extend(owner);
        if let Op::Loop(repeat) = &node.op {
            if repeat.trips.is_some() {
                self.need_result(value, 0);
            }
        } else {
            self.pending.extend(&node.operands);
        }
        if let Op::Result(position) = node.op {
            self.need_result(node.operands[0], position);
        }
        if let (Op::Parameter(_), Some(owner)) = (&node.op, owner) {
            let parameters = &self.graph[owner].op.regions()[0].parameters;
            let position = parameters.iter().position(|&other| other == value);
            self.need_result(
                owner,
                position.expect("a parameter is listed by its region"),
            );
        }
        if !matches!(node.op, Op::If(_)) {
            node.op
                .dims()
                .into_iter()
                .for_each(|dim| self.need_symbols(dim));
        }
    }

    fn need_result(&mut self, owner: Value, position: usize) {
        if std::mem::replace(&mut self.results[owner.index()][position], true) {
            return;
        }
        let node = &self.graph[owner];
        for region in node.op.regions() {
            self.pending.push(region.results[position]);
            self.pending.extend(region.parameters.get(position));
        }
        match &node.op {
            Op::If(branch) => branch.results[position]
                .shape
                .iter()
                .for_each(|dim| self.need_symbols(dim)),
            _ => self.pending.extend(node.operands.get(position)),
        }
    }

    fn need_symbols(&mut self, dim: &Dim) {
        for symbol in dim.symbols() {
            for (owner, position) in std::mem::take(&mut self.binders[symbol.id() as usize]) {
                self.pending.push(owner);
                position
                    .into_iter()
                    .for_each(|position| self.need_result(owner, position));
                self.need_symbols(symbol.highest());
            }
        }
    }
}

struct Sweep<'a> {
    rebuild: Rebuild<'a>,
    live: &'a [bool],
    results: &'a [Vec<bool>],
}

fn kept<T: Clone>(items: &[T], needed: &[bool]) -> Vec<T> {
    let pairs = items.iter().zip(needed);
    pairs
        .filter(|(_, needed)| **needed)
        .map(|(item, _)| item.clone())
        .collect()
}

impl<'a> Pass<'a> for Sweep<'a> {
    fn rebuild(&mut self) -> &mut Rebuild<'a> {
        &mut self.rebuild
    }

    fn visit(&mut self, old: Value) {
        if !self.live[old.index()] {
            return;
        }
        let (source, needed) = (self.rebuild.source, &self.results[old.index()]);
        let node = &source[old];
        let mut operands = node.operands.clone();
        let mut op = node.op.map_regions(|region| {
            self.region(&Region {
                results: kept(&region.results, needed),
                ..region.clone()
            })
        });
        let types = kept(&source.result_types(&node.op), needed);
        let is_used = |symbol: &Symbol| types.iter().any(|ty| stands_in(symbol, ty));
        if let Op::If(branch) = &mut op {
            branch.varying.retain(is_used);
            branch.results = types;
        } else if let Op::Loop(repeat) = &mut op {
            repeat.varying.retain(is_used);
            operands = kept(&operands, needed);
        } else if let Op::Result(position) = &mut op {
            let earlier = &self.results[operands[0].index()][..*position];
            *position = earlier.iter().filter(|&&needed| needed).count();
        }
        self.rebuild
            .replace(old, op, &self.rebuild.get_all(&operands));
    }
}
