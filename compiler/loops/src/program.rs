//! A planned model: kernels, weights, and the steps of each entry point.

use std::sync::Arc;

use tensorlift_graph::{Dim, Port, State, Symbol, Type};

use crate::{Function, Target};

/// The alignment, in bytes, of weights, states, scratch and heap blocks.
pub const ALIGNMENT: usize = 64;

/// Everything that the back end needs.
pub struct Program {
    pub target: Target,
    pub kernels: Vec<Function>,
    /// In order of offset.
    pub weights: Vec<Weight>,
    pub weight_bytes: usize,
    pub states: Vec<StateSlot>,
    pub state_bytes: usize,
    pub procedures: Vec<Procedure>,
    pub metadata: Vec<(String, String)>,
}

/// One constant. It is packed straight into the place where it will be used or written out.
pub struct Weight {
    pub offset: usize,
    pub bytes: usize,
    pub fill: Box<Fill>,
}

/// Writes a weight into a zeroed, aligned slice of its length.
type Fill = dyn Fn(&mut [u8]) + Send + Sync;

/// Where a state lies in an instance's state memory, in row-major order.
pub struct StateSlot {
    pub state: State,
    pub offset: usize,
}

/// An entry point.
///
/// It first binds each symbol of its inputs' shapes, and fails unless the extents are within the
/// symbols' bounds and agree with each other and with the constant ones.
pub struct Procedure {
    pub name: String,
    pub inputs: Vec<Slot>,
    pub outputs: Vec<Slot>,
    /// A multiple of [`ALIGNMENT`] that depends on the inputs' symbols only.
    pub scratch_bytes: Dim,
    /// Scratch for each worker, on top of `scratch_bytes`. Likewise aligned and known from the inputs.
    pub workspace_bytes: Dim,
    /// How many [`Place::Heap`] blocks there are. All start empty and are freed at the end, unless they are outputs.
    pub heap_blocks: usize,
    pub steps: Vec<Step>,
}

/// A row-major input or output.
pub struct Slot {
    pub port: Port,
    pub ty: Type,
    /// For an output whose size depends on data, the heap block that is handed to the caller.
    pub heap_block: Option<usize>,
}

/// An address.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    Input(usize),
    Output(usize),
    /// Bytes from the start of the weights.
    Weights(usize),
    /// Bytes from the start of the instance's state.
    State(usize),
    /// Bytes from the start of the scratch.
    Scratch(Dim),
    /// The start of the first worker's workspace, which follows `scratch_bytes`.
    Workspace,
    /// A block from the caller's allocator, for sizes that depend on data.
    Heap(usize),
}

/// Evaluating any [`Dim`] of a step fails the call if it overflows. Those of consecutive launches
/// are all evaluated before the first one runs.
#[derive(Clone, Debug)]
pub enum Step {
    Launch(Launch),
    /// Fails unless `margin >= 0`.
    Require {
        margin: Dim,
        message: Arc<str>,
    },
    /// Fails unless the byte at `condition` is nonzero.
    Check {
        condition: Place,
        message: Arc<str>,
    },
    /// Reads an `i64` into a symbol, and fails if it is outside the symbol's bounds.
    Bind {
        symbol: Symbol,
        source: Place,
        message: Arc<str>,
    },
    /// Gives symbols new values, all at once.
    Assign(Vec<(Symbol, Dim)>),
    /// Makes a heap block hold at least `bytes`, plus `bytes_per_worker` for each worker. If it must
    /// grow, its first `keep` bytes are preserved, and if there are any it at least doubles.
    Reserve {
        block: usize,
        bytes: Dim,
        bytes_per_worker: Dim,
        keep: Dim,
    },
    /// Fills `bytes` from the operating system's entropy.
    Entropy {
        destination: Place,
        bytes: Dim,
    },
    /// Runs `then` if the byte at `condition` is nonzero.
    If {
        condition: Place,
        then: Vec<Step>,
        otherwise: Vec<Step>,
    },
    /// Counts `counter` from 0 while it is below `limit` and the byte at `condition`, if any, is nonzero.
    /// Afterwards `trips`, if any, is the number of iterations.
    Loop {
        counter: Symbol,
        limit: Dim,
        condition: Option<Place>,
        trips: Option<Symbol>,
        body: Vec<Step>,
    },
}

/// One call of a kernel, whose arguments are the `buffers` and then the `sizes`.
#[derive(Clone, Debug)]
pub struct Launch {
    pub kernel: usize,
    pub buffers: Vec<Place>,
    pub sizes: Vec<Dim>,
    /// Tasks may run in any order, on any workers. The kernel is not called for none.
    pub tasks: Dim,
    /// Roughly how many cycles all tasks take together, to judge whether threads would pay.
    pub cycles: Dim,
    /// Floating-point or integer operations, for profiles.
    pub operations: Dim,
    /// Bytes read and written, for profiles.
    pub traffic: Dim,
    /// The names of the user's operators that were fused here.
    pub labels: Vec<Arc<str>>,
}
