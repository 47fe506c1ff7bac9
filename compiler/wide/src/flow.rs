//! What selection needs to know about the input as a whole: block order, copies and uses.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use cranelift_codegen::entity::SecondaryMap;
use cranelift_codegen::ir::{Block, BlockCall, Function, Value};
use smallvec::SmallVec;

/// The way from a block to one of its successors, by position in its branch.
pub type Edge = (Block, usize);

/// A block of the output.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Node {
    Block(Block),
    /// Holds the moves of an edge from a branch to a block with several predecessors.
    Edge(Edge),
}

pub struct Flow<'f> {
    function: &'f Function,
    /// The reachable blocks, each after its dominators and otherwise in layout order.
    pub nodes: Vec<Node>,
    /// The one value that a block parameter can take, where there is only one.
    copies: SecondaryMap<Value, Option<Value>>,
    pub uses: SecondaryMap<Value, u32>,
    /// The blocks marked as cold, and those that are entered only from cold ones.
    cold: SecondaryMap<Block, bool>,
    /// Whether a value is passed to a block parameter.
    pub carried: SecondaryMap<Value, bool>,
}

impl<'f> Flow<'f> {
    pub fn new(function: &'f Function, entry: Block) -> Self {
        let mut flow = Self {
            function,
            nodes: Vec::new(),
            copies: SecondaryMap::new(),
            uses: SecondaryMap::new(),
            cold: SecondaryMap::new(),
            carried: SecondaryMap::new(),
        };
        let order = flow.order(entry);
        let mut incoming: SecondaryMap<Block, SmallVec<[Edge; 2]>> = SecondaryMap::new();
        for &block in &order {
            // Only the edges from earlier blocks are known yet, so a loop takes after its entry.
            let inherits = incoming[block].iter().all(|edge| flow.cold[edge.0]);
            flow.cold[block] = block != entry && (inherits || function.layout.is_cold(block));
            for position in 0..flow.successors(block).len() {
                incoming[flow.target((block, position))].push((block, position));
            }
        }
        flow.find_copies(&order, &incoming);
        flow.count_uses(&order);
        flow.place_edges(&order, &incoming);
        flow
    }

    /// The value that `value` is another name for.
    pub fn resolve(&self, value: Value) -> Value {
        let mut value = self.function.dfg.resolve_aliases(value);
        while let Some(original) = self.copies[value] {
            value = original;
        }
        value
    }

    pub fn is_cold(&self, node: Node) -> bool {
        match node {
            Node::Block(block) => self.cold[block],
            Node::Edge(edge) => self.cold[edge.0] || self.cold[self.target(edge)],
        }
    }

    pub fn target(&self, (block, position): Edge) -> Block {
        self.successors(block)[position].block(&self.function.dfg.value_lists)
    }

    /// The parameters of `block` that are not copies.
    pub fn parameters(&self, block: Block) -> impl Iterator<Item = Value> {
        let parameters = self.function.dfg.block_params(block).iter().copied();
        parameters.filter(|&parameter| self.copies[parameter].is_none())
    }

    /// What `edge` passes to [`Self::parameters`].
    pub fn arguments(&self, edge: Edge) -> Vec<Value> {
        let parameters = self.function.dfg.block_params(self.target(edge));
        (self.all_arguments(edge).zip(parameters))
            .filter(|&(_, &parameter)| self.copies[parameter].is_none())
            .map(|(argument, _)| argument)
            .collect()
    }

    fn all_arguments(&self, (block, position): Edge) -> impl Iterator<Item = Value> {
        let arguments = self.successors(block)[position].args(&self.function.dfg.value_lists);
        arguments.filter_map(|argument| Some(self.resolve(argument.as_value()?)))
    }

    fn successors(&self, block: Block) -> &'f [BlockCall] {
        let dfg = &self.function.dfg;
        self.function.layout.last_inst(block).map_or(&[], |last| {
            dfg.insts[last].branch_destination(&dfg.jump_tables, &dfg.exception_tables)
        })
    }

    fn order(&self, entry: Block) -> Vec<Block> {
        let layout = &self.function.layout;
        let mut rank = SecondaryMap::new();
        for (position, block) in layout.blocks().enumerate() {
            rank[block] = position;
        }
        let mut seen = SecondaryMap::new();
        seen[entry] = true;
        let mut ready = BinaryHeap::from([Reverse((rank[entry], entry))]);
        let mut order = Vec::new();
        while let Some(Reverse((_, block))) = ready.pop() {
            order.push(block);
            for position in 0..self.successors(block).len() {
                let target = self.target((block, position));
                if !std::mem::replace(&mut seen[target], true) {
                    ready.push(Reverse((rank[target], target)));
                }
            }
        }
        order
    }

    /// Such parameters would hide constants and masks from selection.
    fn find_copies(
        &mut self,
        order: &[Block],
        incoming: &SecondaryMap<Block, SmallVec<[Edge; 2]>>,
    ) {
        let mut changed = true;
        while std::mem::take(&mut changed) {
            for &block in &order[1..] {
                let passed: Vec<Vec<Value>> = (incoming[block].iter())
                    .map(|&edge| self.all_arguments(edge).collect())
                    .collect();
                for (index, &parameter) in self.function.dfg.block_params(block).iter().enumerate()
                {
                    if self.copies[parameter].is_some() {
                        continue;
                    }
                    let mut others = (passed.iter())
                        .filter_map(|arguments| Some(self.resolve(*arguments.get(index)?)))
                        .filter(|&argument| argument != parameter);
                    let first = others.next();
                    if first.is_some() && others.all(|other| Some(other) == first) {
                        self.copies[parameter] = first;
                        changed = true;
                    }
                }
            }
        }
    }

    fn count_uses(&mut self, order: &[Block]) {
        for &block in order {
            for instruction in self.function.layout.block_insts(block) {
                for &argument in self.function.dfg.inst_args(instruction) {
                    let argument = self.resolve(argument);
                    self.uses[argument] += 1;
                }
            }
            for position in 0..self.successors(block).len() {
                for argument in self.arguments((block, position)) {
                    self.uses[argument] += 1;
                    self.carried[argument] = true;
                }
            }
        }
    }

    /// Puts a back edge after its source and any other edge before its target, so that a loop is
    /// contiguous and holds none of the moves that enter or leave it.
    fn place_edges(
        &mut self,
        order: &[Block],
        incoming: &SecondaryMap<Block, SmallVec<[Edge; 2]>>,
    ) {
        let mut placed = SecondaryMap::<Block, bool>::new();
        for &block in order {
            for &edge in incoming[block].iter().rev() {
                if placed[edge.0] && self.successors(edge.0).len() > 1 && incoming[block].len() > 1
                {
                    self.nodes.push(Node::Edge(edge));
                }
            }
            self.nodes.push(Node::Block(block));
            placed[block] = true;
            let count = self.successors(block).len();
            for position in 0..count {
                if count > 1 && placed[self.target((block, position))] {
                    self.nodes.push(Node::Edge((block, position)));
                }
            }
        }
    }
}
