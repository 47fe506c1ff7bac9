//! The memory that a kernel touches: its arguments, packed constants and the worker's workspace.

use tensorlift_graph::{DType, Dim, Symbol};
use tensorlift_loops::{ALIGNMENT, Instruction, IntegerOp, Kind, Register, Statement};

use super::Generator;
use crate::packing::Run;
use crate::{Argument, Expr, Id, Packing, extent};

pub(super) struct Buffer {
    argument: Argument,
    /// Whether it can be repacked.
    constant: bool,
    /// Whether it has room for whole vectors wherever a chunk starts.
    padded: bool,
    address: Option<Dim>,
}

impl Buffer {
    pub fn given(index: usize, constant: bool) -> Buffer {
        Buffer {
            argument: Argument::Buffer(index),
            constant,
            padded: false,
            address: None,
        }
    }
}

impl Generator {
    /// A symbol for an address that is known on entry.
    fn pointer(&mut self) -> (Dim, Register) {
        let (symbol, register) = (
            self.formula.symbol(0, i64::MAX.into()),
            self.register(Kind::Integer),
        );
        self.symbols.insert(symbol.clone(), (register, 0));
        (Dim::from(&symbol), register)
    }

    /// The address of an element.
    pub fn element_address(&mut self, buffer: usize, offset: &Dim, dtype: DType) -> Dim {
        if self.buffers[buffer].address.is_none() {
            let (address, register) = self.pointer();
            self.arguments
                .push((self.buffers[buffer].argument.clone(), register));
            self.buffers[buffer].address = Some(address);
        }
        offset * dtype.size()
            + self.buffers[buffer]
                .address
                .as_ref()
                .expect("it was set above")
    }

    /// A buffer of the worker's own.
    pub fn local_buffer(&mut self, elements: &Dim, dtype: DType) -> usize {
        if self.workspace.is_none() {
            self.workspace = Some(self.pointer().0);
        }
        let address = self
            .workspace
            .as_ref()
            .map(|start| start + &self.workspace_bytes);
        self.workspace_bytes =
            &self.workspace_bytes + (elements * dtype.size()).round_up(ALIGNMENT);
        self.buffers.push(Buffer {
            argument: Argument::Workspace,
            constant: false,
            padded: false,
            address,
        });
        self.buffers.len() - 1
    }

    /// The same, where the unused lanes of a chunk may be written and read too.
    pub fn padded_buffer(&mut self, elements: &Dim, dtype: DType) -> usize {
        let buffer = self.local_buffer(&elements.round_up(self.lanes), dtype);
        self.buffers[buffer].padded = true;
        buffer
    }

    pub(super) fn is_padded(&self, buffer: usize) -> bool {
        self.buffers[buffer].padded
    }

    pub fn is_local(&self, buffer: usize) -> bool {
        self.buffers[buffer].argument == Argument::Workspace
    }

    /// The function's body, after statements that find this worker's part of the workspace.
    pub(super) fn finish_workspace(&mut self, bytes: &Dim) -> Vec<Statement> {
        let body = std::mem::take(&mut self.blocks[0]).statements;
        if let Some(own) = self
            .workspace
            .as_ref()
            .and_then(Dim::as_symbol)
            .map(|symbol| self.symbols[symbol].0)
        {
            let first = self.register(Kind::Integer);
            self.arguments.push((Argument::Workspace, first));
            let (worker, bytes) = (
                self.define(Kind::Integer, Instruction::Worker),
                self.evaluate(bytes),
            );
            let offset = self.define(
                Kind::Integer,
                Instruction::Arithmetic(IntegerOp::Mul, worker, bytes),
            );
            self.push(Statement::Define(
                own,
                Instruction::Arithmetic(IntegerOp::Add, first, offset),
            ));
        }
        std::mem::take(&mut self.blocks[0].statements)
            .into_iter()
            .chain(body)
            .collect()
    }

    /// The buffer and offset of a load from a constant, if it has fixed strides along axes of fixed extent.
    pub fn linear_constant(&self, id: Id) -> Option<(usize, &Dim)> {
        let Expr::Load { buffer, at } = &self.formula[id] else {
            return None;
        };
        let is_fixed = |symbol: &Symbol| {
            self.formula.depends(id, symbol)
                && extent(symbol).as_usize().is_some_and(|extent| extent > 0)
                && at
                    .value
                    .slope(symbol)
                    .is_some_and(|slope| slope.as_constant().is_some())
        };
        let linear = at.lookups.is_empty() && !at.value.any_symbol(&mut |symbol| !is_fixed(symbol));
        (self.buffers[*buffer].constant && linear).then_some((*buffer, &at.value))
    }

    /// Describes how to lay out a [`Generator::linear_constant`], given axes that all have fixed extents.
    pub fn packing(
        &self,
        id: Id,
        outer: &[Symbol],
        column: &Symbol,
        inner: &[Symbol],
        width: usize,
    ) -> Packing {
        let (_, offset) = self.linear_constant(id).expect("the caller checked");
        let run = |axis: &Symbol| Run {
            extent: extent(axis).as_usize().expect("the extent is fixed"),
            stride: offset
                .slope(axis)
                .and_then(|slope| slope.as_constant())
                .expect("the stride is fixed"),
        };
        let runs = |axes: &[Symbol]| axes.iter().map(run).collect();
        Packing {
            start: offset.offset(),
            outer: runs(outer),
            column: run(column),
            inner: runs(inner),
            width,
            recoding: None,
        }
    }

    /// A buffer that holds the constant which `id` loads from, rearranged.
    pub fn packed_buffer(&mut self, id: Id, packing: Packing) -> usize {
        let (source, _) = self.linear_constant(id).expect("the caller checked");
        self.packed_bytes += packing.bytes(self.formula.dtype(id));
        self.buffers.push(Buffer {
            argument: Argument::Packed(source, packing),
            constant: false,
            padded: false,
            address: None,
        });
        self.buffers.len() - 1
    }
}
