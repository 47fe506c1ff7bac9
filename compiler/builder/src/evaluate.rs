//! Computes values while a graph is being built, for initial weights.

use std::collections::BTreeSet;

use tensorlift_graph::{Array, Op};

use crate::error::{ensure, invalid};
use crate::replay::Replay;
use crate::{Builder, Result, Tensor};

impl Builder {
    /// Builds a graph without inputs and interprets it at once, for example to draw initial weights.
    pub fn evaluate(body: impl for<'g> FnOnce(&'g Builder) -> Tensor<'g>) -> Result<Array> {
        let builder = Builder::new();
        builder.output("value", body(&builder));
        let outputs = tensorlift_interpreter::interpret(&builder.finish()?, &[]);
        Ok(outputs.map_err(|error| invalid!("{error}"))?.remove(0))
    }
}

impl Tensor<'_> {
    /// The elements of a tensor of any size that is computed from constants alone.
    pub(crate) fn evaluate(self) -> Result<Array> {
        if let Some(array) = self.ok()?.as_array() {
            return Ok(array);
        }
        let graph = &self.builder().inner.borrow().graph;
        let root = self.value()?;
        let (mut needed, mut pending) = (BTreeSet::new(), vec![root]);
        while let Some(value) = pending.pop() {
            let op = &graph[value].op;
            let fixed = op.is_pure()
                && !matches!(op, Op::Result(_))
                && op.dims().iter().all(|dim| dim.as_constant().is_some());
            ensure!(
                fixed,
                "the value must be computed from constants alone; `Builder::evaluate` draws random ones"
            );
            if needed.insert(value) {
                pending.extend(&graph[value].operands);
            }
        }
        let (nodes, complex): (Vec<_>, _) = (needed.into_iter().collect(), self.is_complex());
        Builder::evaluate(|builder| {
            let mut replay = Replay::foreign(builder, graph, Vec::new());
            replay.nodes(&nodes).map_or_else(
                |error| builder.fail(error),
                |()| replay.tensor(root).flagged(complex),
            )
        })
    }
}
