//! Names for results, and reports of their values for debugging.

use tensorlift_graph::Array;

use crate::{Builder, Error, Result, Tensor};

/// Starts the names of the outputs that tracing adds.
const PREFIX: &str = "trace:";

impl Builder {
    /// While on, each result that is [named](Tensor::named) becomes one more output, after the declared
    /// ones. [`trace_report`] summarises those.
    pub fn set_trace(&self, on: bool) {
        self.inner.borrow_mut().tracing = on;
    }

    /// Declares the traced results of the entry point that is ending.
    pub(crate) fn output_traced(&self) -> Result<()> {
        let traced = std::mem::take(&mut self.inner.borrow_mut().traced);
        for (name, value, complex) in traced {
            let value = value.map(|value| self.tensor(value).flagged(complex));
            self.output(
                &name,
                value
                    .or_else(|| self.find_variable(&name).map(Tensor::from))
                    .unwrap_or(self.failed()),
            );
        }
        self.status()
    }
}

impl<'g> Tensor<'g> {
    /// Names the result, for profiles, pictures of the graph and [traces](Builder::set_trace).
    ///
    /// A trace shows the last value of a result in a loop, and zeros for one in a branch that did not run.
    #[track_caller]
    pub fn named(self, name: &str) -> Tensor<'g> {
        let builder = self.builder();
        self.operator("named", || {
            if builder.inner.borrow().tracing {
                self.trace(format!("{PREFIX}{name}"))?;
            }
            Ok(self.named_untraced(name))
        })
    }

    /// Like [`Tensor::named`], but exempt from tracing.
    pub fn named_untraced(self, name: &str) -> Tensor<'g> {
        if let Ok(value) = self.value() {
            self.builder()
                .inner
                .borrow_mut()
                .graph
                .relabel(value, Some(name.into()));
        }
        self
    }

    fn trace(self, name: String) -> Result<()> {
        let builder = self.builder();
        let nested = builder.inner.borrow().level() > 0;
        let known = builder
            .inner
            .borrow()
            .traced
            .iter()
            .any(|(other, ..)| *other == name);
        if nested {
            // A variable carries the value out of the regions around it.
            let shape = self.ty().static_shape().ok_or_else(|| Error::unsupported("a traced result in a branch or a loop needs a known shape; use `named_untraced`"))?;
            let zeros = builder.at_level(0, || builder.zeros(shape, self.dtype()));
            let carrier = builder
                .find_variable(&name)
                .unwrap_or_else(|| builder.state(&name, zeros));
            if !known {
                builder.at_level(0, || carrier.assign(zeros));
            }
            carrier.assign(self);
        }
        if !(nested && known) {
            let value = if nested {
                None
            } else {
                Some(builder.reach(self)?)
            };
            builder
                .inner
                .borrow_mut()
                .traced
                .push((name, value, self.is_complex()));
        }
        Ok(())
    }
}

/// The [summary](Array::summary) of each traced result among a run's outputs, given the names of all outputs.
pub fn trace_report<'a>(
    names: impl IntoIterator<Item = &'a str>,
    outputs: &[Array],
) -> Vec<String> {
    names
        .into_iter()
        .zip(outputs)
        .filter_map(|(name, output)| Some(output.summary(name.strip_prefix(PREFIX)?)))
        .collect()
}
