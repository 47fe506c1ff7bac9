//! Emits code for [`Dim`]s, with checks for overflow, and computes each subexpression once.

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::{InstBuilder, Value};
use rustc_hash::FxHashMap;
use tensorlift_graph::{Atom, Dim, DimFunction, Symbol, Term};
use tensorlift_runtime::abi::Status;

use super::assembler::Assembler;
use super::frame::{self, Operand};

/// An expression. Equal expressions are the same node.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Node(usize);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Operation {
    Add,
    Multiply,
    Apply(DimFunction),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Kind {
    Constant(i64),
    /// Is given its value from outside.
    Variable,
    Binary(Operation, Node, Node),
}

struct Entry {
    kind: Kind,
    /// Whether the code emitted so far has the present value, on every path to here.
    known: bool,
    slot: Option<usize>,
    /// The value, where there is no frame.
    value: Option<Value>,
    /// The nodes that were computed from this one.
    users: Vec<Node>,
}

/// Keeps values in the frame, so that no value is live across kernels and register allocation stays
/// linear. Code without a frame must be straight, and has its values in registers.
#[derive(Default)]
pub struct Dims {
    frame: Option<Value>,
    pub frame_bytes: usize,
    entries: Vec<Entry>,
    nodes: FxHashMap<Kind, Node>,
    symbols: FxHashMap<Symbol, Node>,
    /// The sums of terms seen so far, by address: hashing nested dims would take quadratic time.
    /// Each keeps its dim alive, so that the address is not used again.
    sums: FxHashMap<*const Term, (Node, Dim)>,
    /// The computed nodes, in order, to forget those of a branch when it ends.
    computed: Vec<Node>,
    /// Nonzero if something has overflowed since the last check.
    overflow: Option<Value>,
}

impl Dims {
    /// Takes slots from `frame_bytes` on.
    pub fn in_frame(frame: Value, frame_bytes: usize) -> Dims {
        Dims {
            frame: Some(frame),
            frame_bytes,
            ..Dims::default()
        }
    }

    fn push(&mut self, kind: Kind) -> Node {
        self.entries.push(Entry {
            kind,
            known: matches!(kind, Kind::Constant(_)),
            slot: None,
            value: None,
            users: Vec::new(),
        });
        Node(self.entries.len() - 1)
    }

    fn intern(&mut self, kind: Kind) -> Node {
        if let Some(&node) = self.nodes.get(&kind) {
            return node;
        }
        let node = self.push(kind);
        self.nodes.insert(kind, node);
        node
    }

    pub fn variable(&mut self) -> Node {
        self.push(Kind::Variable)
    }

    /// A variable that is already in a slot, and never changes.
    pub fn fixed(&mut self, slot: usize) -> Node {
        let node = self.variable();
        (self.entries[node.0].slot, self.entries[node.0].known) = (Some(slot), true);
        node
    }

    pub fn symbol(&mut self, symbol: &Symbol) -> Node {
        if let Some(&node) = self.symbols.get(symbol) {
            return node;
        }
        let node = self.variable();
        self.symbols.insert(symbol.clone(), node);
        node
    }

    pub fn is_known(&self, node: Node) -> bool {
        self.entries[node.0].known
    }

    pub fn constant(&mut self, constant: i64) -> Node {
        self.intern(Kind::Constant(constant))
    }

    pub fn add(&mut self, a: Node, b: Node) -> Node {
        match (self.entries[a.0].kind, self.entries[b.0].kind) {
            (Kind::Constant(0), _) => b,
            (_, Kind::Constant(0)) => a,
            _ => self.intern(Kind::Binary(Operation::Add, a, b)),
        }
    }

    pub fn multiply(&mut self, a: Node, b: Node) -> Node {
        match (self.entries[a.0].kind, self.entries[b.0].kind) {
            (Kind::Constant(1), _) | (_, Kind::Constant(0)) => b,
            (_, Kind::Constant(1)) => a,
            _ => self.intern(Kind::Binary(Operation::Multiply, a, b)),
        }
    }

    pub fn node(&mut self, dim: &Dim) -> Node {
        let (terms, constant) = (self.terms(dim), self.constant(dim.offset()));
        self.add(terms, constant)
    }

    /// The part of `dim` that is not constant.
    pub fn terms(&mut self, dim: &Dim) -> Node {
        if let Some(&(node, _)) = self.sums.get(&dim.terms().as_ptr()) {
            return node;
        }
        let mut sum = self.constant(0);
        for term in dim.terms() {
            let mut product = self.constant(1);
            for factor in &term.factors {
                let factor = match factor {
                    Atom::Symbol(symbol) => self.symbol(symbol),
                    Atom::Apply(call) => {
                        let (a, b) = (self.node(&call.1), self.node(&call.2));
                        self.intern(Kind::Binary(Operation::Apply(call.0), a, b))
                    }
                };
                product = self.multiply(product, factor);
            }
            let coefficient = self.constant(term.coefficient);
            let product = self.multiply(product, coefficient);
            sum = self.add(sum, product);
        }
        self.sums.insert(dim.terms().as_ptr(), (sum, dim.clone()));
        sum
    }

    /// Gives a variable a new value.
    pub fn set(&mut self, code: &mut Assembler<'_>, node: Node, value: Value) {
        self.forget_users(node);
        self.keep(code, node, value);
    }

    /// Forgets all that was computed from a variable.
    pub fn forget_users(&mut self, node: Node) {
        let mut stale = std::mem::take(&mut self.entries[node.0].users);
        while let Some(node) = stale.pop() {
            self.entries[node.0].known = false;
            stale.append(&mut self.entries[node.0].users);
        }
    }

    /// Marks the start of code that may not run, for [`Dims::leave`].
    pub fn enter(&self) -> usize {
        self.computed.len()
    }

    pub fn leave(&mut self, mark: usize) {
        for node in self.computed.drain(mark..) {
            self.entries[node.0].known = false;
        }
    }

    fn keep(&mut self, code: &mut Assembler<'_>, node: Node, value: Value) {
        let entry = &mut self.entries[node.0];
        entry.known = true;
        let Some(frame) = self.frame else {
            entry.value = Some(value);
            return;
        };
        let slot = *entry.slot.get_or_insert_with(|| {
            self.frame_bytes += 8;
            self.frame_bytes - 8
        });
        code.store(frame, slot, value);
    }

    fn read(&self, code: &mut Assembler<'_>, node: Node) -> Value {
        let entry = &self.entries[node.0];
        match (entry.kind, self.frame.zip(entry.slot)) {
            (Kind::Constant(constant), _) => code.word(constant),
            (_, Some((frame, slot))) => code.load(frame, slot),
            _ => entry.value.expect("the node is known"),
        }
    }

    fn compute(&mut self, code: &mut Assembler<'_>, root: Node) {
        let mut pending = vec![root];
        while let Some(&node) = pending.last() {
            if self.is_known(node) {
                pending.pop();
                continue;
            }
            let Kind::Binary(operation, a, b) = self.entries[node.0].kind else {
                let symbol = self.symbols.iter().find(|(_, other)| **other == node);
                panic!(
                    "the program uses {:?} before it has a value",
                    symbol.map(|pair| pair.0)
                );
            };
            if !self.is_known(a) || !self.is_known(b) {
                pending.extend([b, a]);
                continue;
            }
            let operands = (self.read(code, a), self.read(code, b));
            let value = self.operate(code, operation, operands, self.entries[b.0].kind);
            self.keep(code, node, value);
            self.computed.push(node);
            self.entries[a.0].users.push(node);
            self.entries[b.0].users.push(node);
        }
    }

    fn operate(
        &mut self,
        code: &mut Assembler<'_>,
        operation: Operation,
        (a, b): (Value, Value),
        second: Kind,
    ) -> Value {
        let (value, overflow) = match operation {
            Operation::Add => code.builder.ins().sadd_overflow(a, b),
            Operation::Multiply => code.builder.ins().smul_overflow(a, b),
            Operation::Apply(DimFunction::Min) => return code.min(a, b),
            Operation::Apply(DimFunction::Max) => return code.max(a, b),
            Operation::Apply(DimFunction::Broadcast) => {
                let is_one = code.compare(a, IntCC::Equal, 1);
                return code.select(is_one, b, a);
            }
            Operation::Apply(DimFunction::FloorDiv) => return floor_divide(code, a, b, second),
        };
        self.overflow = Some(match self.overflow {
            Some(earlier) => code.builder.ins().bor(earlier, overflow),
            None => overflow,
        });
        value
    }

    /// The value is meaningless until [`Dims::check`] has passed.
    pub fn value(&mut self, code: &mut Assembler<'_>, node: Node) -> Value {
        self.compute(code, node);
        self.read(code, node)
    }

    pub fn evaluate(&mut self, code: &mut Assembler<'_>, dim: &Dim) -> Value {
        let node = self.node(dim);
        self.value(code, node)
    }

    /// Where the launcher finds a node's value.
    pub fn operand(&mut self, code: &mut Assembler<'_>, node: Node) -> Operand {
        self.compute(code, node);
        match &self.entries[node.0] {
            &Entry {
                kind: Kind::Constant(offset),
                ..
            } => Operand {
                slot: frame::ZERO,
                offset,
            },
            entry => Operand::at(entry.slot.expect("there is a frame")),
        }
    }

    /// Takes the place of [`Dims::check`] for values that the size query has already computed.
    pub fn assume_checked(&mut self) {
        self.overflow = None;
    }

    /// Emits code that fails if anything has overflowed since the last check.
    pub fn check(&mut self, code: &mut Assembler<'_>, status: impl FnOnce() -> Status) {
        if let Some(overflow) = self.overflow.take() {
            code.fail_if(overflow, status());
        }
    }
}

fn floor_divide(code: &mut Assembler<'_>, dividend: Value, divisor: Value, known: Kind) -> Value {
    if let Kind::Constant(divisor @ 1..) = known
        && divisor.count_ones() == 1
    {
        return code.shift_right(dividend, i64::from(divisor.ilog2()));
    }
    // For a negative dividend the quotient is `!(!dividend / divisor)`.
    let sign = code.shift_right(dividend, 63);
    let (magnitude, safe) = (
        code.builder.ins().bxor(dividend, sign),
        code.max(divisor, 1),
    );
    let quotient = code.builder.ins().udiv(magnitude, safe);
    let quotient = code.builder.ins().bxor(quotient, sign);
    let positive = code.compare(divisor, IntCC::SignedGreaterThan, 0);
    code.select(positive, quotient, 0)
}
