//! Writes loop IR for a formula. Schedules drive it by opening loops and asking for values.

mod access;
mod buffers;
mod control;
mod fetch;
mod integers;
mod reduce;
mod tasks;
mod transpose;
mod values;

use rustc_hash::FxHashMap;
use tensorlift_graph::{DType, Dim, Scalar, Symbol};
use tensorlift_loops::{
    ALIGNMENT, Function, Instruction, Kind, Register, Statement, Target, Variable,
};

use self::buffers::Buffer;
pub(crate) use self::control::Span;
pub(crate) use self::fetch::{CACHE_LINE, Streaming};
pub(crate) use self::integers::{index_dtype, is_at_most, split_varying};
use crate::cost::Work;
use crate::{Argument, Clip, Formula, Id, Precision, Schedule};

pub(crate) struct Generator {
    pub formula: Formula,
    pub target: Target,
    pub precision: Precision,
    /// Lanes of one machine vector.
    pub lanes: usize,
    function: Function,
    /// The blocks being written, outermost first.
    blocks: Vec<Block>,
    /// The register of each counter, address and size, and the depth of the block that defines it.
    symbols: FxHashMap<Symbol, (Register, usize)>,
    scope: Scope,
    buffers: Vec<Buffer>,
    arguments: Vec<(Argument, Register)>,
    sizes: Vec<(Symbol, Register)>,
    workspace: Option<Dim>,
    workspace_bytes: Dim,
    tasks: Dim,
    call: tasks::Call,
    /// Values that one loop over a row saves for later ones.
    stashes: FxHashMap<Id, reduce::Stash>,
    /// For a load at a short stride, those that are needed too and fill the gaps between its lanes.
    neighbours: FxHashMap<Id, Vec<Id>>,
    /// How many rows are folded side by side, each with that many times fewer vectors at once.
    pub rows_together: usize,
    pub streaming: Streaming,
    /// Where a long row's results will go. Its costly loop fetches that, so the last need not wait.
    pub destination: Option<(usize, Dim, DType)>,
    /// Whether the model has more weights than the caches keep from one call to the next.
    pub cold_weights: bool,
    /// The size of the constants that it has packed so far.
    pub packed_bytes: usize,
    /// How many bytes of the weights after those it should fetch for the next kernel.
    pub next_weight_bytes: usize,
    /// Which taps of the kernel's convolution meet only zeros.
    pub skippable: Vec<Clip>,
}

#[derive(Default)]
struct Block {
    statements: Vec<Statement>,
    integers: FxHashMap<Dim, Register>,
    /// By how many lanes are chosen, and of how many.
    masks: FxHashMap<(Dim, usize), Register>,
}

/// What is known at the present point of the code.
#[derive(Clone, Default)]
struct Scope {
    /// The value of each axis in terms of counters. For the lane axis, that of the first lane.
    axes: Vec<(Symbol, Dim)>,
    chunk: Option<Chunk>,
    values: FxHashMap<Id, Register>,
}

/// The run of one axis that the lanes hold.
#[derive(Clone)]
struct Chunk {
    axis: Symbol,
    width: usize,
    /// How many lanes are in use and their mask, unless all are.
    partial: Option<(Dim, Register)>,
}

impl Generator {
    pub fn new(
        formula: Formula,
        constant: &[bool],
        target: Target,
        precision: Precision,
    ) -> Generator {
        Generator {
            formula,
            target,
            precision,
            lanes: target.lanes(),
            function: Function::default(),
            blocks: vec![Block::default()],
            symbols: FxHashMap::default(),
            scope: Scope::default(),
            buffers: constant
                .iter()
                .enumerate()
                .map(|(index, &constant)| Buffer::given(index, constant))
                .collect(),
            arguments: Vec::new(),
            sizes: Vec::new(),
            workspace: None,
            workspace_bytes: Dim::ZERO,
            tasks: Dim::ONE,
            call: tasks::Call::default(),
            stashes: FxHashMap::default(),
            neighbours: FxHashMap::default(),
            rows_together: 1,
            destination: None,
            streaming: Streaming::Nothing,
            cold_weights: false,
            packed_bytes: 0,
            next_weight_bytes: 0,
            skippable: Vec::new(),
        }
    }

    pub fn finish(mut self, name: &str, work: Work) -> Schedule {
        let workspace_bytes = self.workspace_bytes.round_up(ALIGNMENT);
        let body = self.finish_workspace(&workspace_bytes);
        let words = self
            .arguments
            .iter()
            .map(|argument| argument.1)
            .chain(self.sizes.iter().map(|size| size.1));
        let loads = words
            .enumerate()
            .map(|(word, register)| Statement::Define(register, Instruction::Argument(word)));
        Schedule {
            function: Function {
                name: name.into(),
                body: loads.chain(body).collect(),
                ..self.function
            },
            arguments: self
                .arguments
                .into_iter()
                .map(|argument| argument.0)
                .collect(),
            sizes: self.sizes.into_iter().map(|size| size.0).collect(),
            tasks: self.tasks,
            workspace_bytes,
            packed_bytes: self.packed_bytes,
            cycles: work.cycles,
            operations: work.operations,
        }
    }

    fn register(&mut self, kind: Kind) -> Register {
        self.function.register(kind)
    }

    fn depth(&self) -> usize {
        self.blocks.len() - 1
    }

    fn define_at(&mut self, depth: usize, kind: Kind, instruction: Instruction) -> Register {
        let register = self.register(kind);
        self.blocks[depth]
            .statements
            .push(Statement::Define(register, instruction));
        register
    }

    pub fn define(&mut self, kind: Kind, instruction: Instruction) -> Register {
        self.define_at(self.depth(), kind, instruction)
    }

    pub fn push(&mut self, statement: Statement) {
        let depth = self.depth();
        self.blocks[depth].statements.push(statement);
    }

    pub fn kind(&self, register: Register) -> Kind {
        self.function.kind(register)
    }

    /// The element type and lanes of a vector register.
    pub fn shape(&self, register: Register) -> (DType, usize) {
        self.function.shape(register)
    }

    pub fn vector(&mut self, dtype: DType, lanes: usize, instruction: Instruction) -> Register {
        self.define(Kind::Vector { dtype, lanes }, instruction)
    }

    pub fn number(&mut self, value: f64, dtype: DType, lanes: usize) -> Register {
        self.vector(dtype, lanes, Instruction::Constant(dtype.encode(value)))
    }

    pub fn map(&mut self, function: Scalar, operands: &[Register]) -> Register {
        if function == Scalar::Cast(self.shape(operands[0]).0) {
            return operands[0];
        }
        let kind = self.function.result_kind(function, operands);
        self.define(kind, Instruction::Map(function, operands.to_vec()))
    }

    /// Picks lanes of `operands`, joined end to end.
    pub fn shuffle(
        &mut self,
        operands: &[Register],
        pattern: impl IntoIterator<Item = usize>,
    ) -> Register {
        let pattern: Vec<u16> = pattern.into_iter().map(|lane| lane as u16).collect();
        let dtype = self.shape(operands[0]).0;
        self.vector(
            dtype,
            pattern.len(),
            Instruction::Shuffle {
                operands: operands.to_vec(),
                pattern,
            },
        )
    }

    /// Lane 0 of an integer or `bool` vector, as an integer.
    pub fn first_lane(&mut self, vector: Register) -> Register {
        self.define(Kind::Integer, Instruction::Extract { vector, lane: 0 })
    }

    /// Repeats a vector until it has `lanes` lanes.
    pub fn widen(&mut self, value: Register, lanes: usize) -> Register {
        let present = self.shape(value).1;
        if present == lanes {
            value
        } else {
            self.shuffle(&[value], (0..lanes).map(|lane| lane % present))
        }
    }

    pub fn variable(&mut self, initial: Register) -> Variable {
        let variable = self.function.declare(self.kind(initial));
        self.assign(variable, initial);
        variable
    }

    pub fn assign(&mut self, variable: Variable, value: Register) {
        self.push(Statement::Assign(variable, value));
    }

    pub fn read(&mut self, variable: Variable) -> Register {
        self.define(
            self.function.variables[variable.0 as usize],
            Instruction::Read(variable),
        )
    }

    /// Assigns `function(operands.., variable)`.
    pub fn update(&mut self, variable: Variable, function: Scalar, operands: &[Register]) {
        let old = self.read(variable);
        let new = self.map(function, &[operands, &[old]].concat());
        self.assign(variable, new);
    }
}
