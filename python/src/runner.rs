//! The base class of `tensorlift.Model`, which holds all that a call passes through.

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyKeyError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList, PyMapping, PyString};
use smallvec::SmallVec;
use tensorlift::Pool;
use tensorlift::runtime::{EntryInfo, Extent, TensorInfo};

use crate::arrays::{Port, element_name};
use crate::code::Code;
use crate::errors::{InputError, raise};
use crate::sessions::Sessions;

/// Holds a usual number of inputs or outputs without allocating.
type Few<T> = SmallVec<[T; 4]>;

/// One entry point of compiled code, with its threads, scratch memory and states.
#[pyclass(frozen, subclass, module = "tensorlift._native")]
pub struct Runner {
    #[pyo3(get, name = "_code")]
    code: Py<Code>,
    #[pyo3(get, name = "_threads")]
    threads: usize,
    entry: EntryInfo,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    sessions: Sessions,
}

#[pymethods]
impl Runner {
    /// No threads stands for the process's common pool.
    #[new]
    fn new(
        py: Python<'_>,
        code: Py<Code>,
        threads: usize,
        entry: Option<&str>,
    ) -> PyResult<Runner> {
        let model = code.get().0.clone();
        let description = model.description();
        let index = entry.map_or(Ok(0), |name| description.entry_index(name));
        let entry = description.entries[index.map_err(raise)?].clone();
        let ports = |tensors: &[TensorInfo]| -> PyResult<Vec<Port>> {
            tensors.iter().map(|tensor| Port::new(py, tensor)).collect()
        };
        let pool = if threads == 0 {
            Pool::global()
        } else {
            Pool::new(threads)
        };
        Ok(Runner {
            inputs: ports(&entry.inputs)?,
            outputs: ports(&entry.outputs)?,
            sessions: Sessions::new(model, pool, entry.name.clone()),
            code,
            threads,
            entry,
        })
    }

    /// Computes the named outputs, or all of them, from a mapping of input names to arrays.
    ///
    /// As in ONNX Runtime, the result is a list of new arrays. `run_options` is ignored.
    #[pyo3(signature = (output_names, input_feed, run_options = None))]
    fn run<'py>(
        &self,
        output_names: Option<Vec<Bound<'py, PyString>>>,
        input_feed: &Bound<'py, PyMapping>,
        run_options: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyList>> {
        let (py, _) = (input_feed.py(), run_options);
        let mut wanted = Few::new();
        for name in output_names.iter().flatten() {
            wanted.push(self.entry.output_index(name.to_str()?).map_err(raise)?);
        }
        let mut arrays = Few::new();
        for (index, port) in self.inputs.iter().enumerate() {
            let value = input_feed.as_any().get_item(&port.name);
            arrays
                .push(port.accept(value.map_err(|error| self.missing(index, input_feed, error))?)?);
        }
        if input_feed.len()? != arrays.len() {
            self.refuse_unknown_names(input_feed)?;
        }

        let pairs = self.inputs.iter().zip(&arrays);
        // SAFETY: each array was accepted by its port just now.
        let inputs: Few<_> = pairs
            .map(|(port, array)| unsafe { port.borrow(array) })
            .collect();
        let outputs = self.sessions.with(py, |session| {
            let mut call = session.prepare(inputs.as_slice()).map_err(raise)?;
            py.detach(|| call.run()).map_err(raise)?;
            let mut outputs = Few::new();
            for (index, port) in self.outputs.iter().enumerate() {
                let buffer = call.take_output(index).expect("no buffer was supplied");
                let shape = call.output_shape(index).expect("the call has run");
                // SAFETY: the call filled this buffer with the output of that port and shape.
                outputs.push(unsafe { port.present(py, shape, buffer) }?);
            }
            Ok(outputs)
        })?;
        match wanted.is_empty() {
            true => PyList::new(py, outputs),
            false => PyList::new(py, wanted.iter().map(|&index| &outputs[index])),
        }
    }

    /// The entry point's name, inputs and outputs. Each is a name, an element type and a shape.
    fn _signature<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let extent = |extent: &Extent| match extent {
            Extent::Fixed(size) => size.into_py_any(py),
            Extent::Symbolic(formula) => formula.into_py_any(py),
        };
        let describe = |tensor: &TensorInfo| {
            let shape: PyResult<Vec<_>> = tensor.shape.iter().map(extent).collect();
            (&tensor.name, element_name(tensor), shape?).into_py_any(py)
        };
        let all =
            |tensors: &[TensorInfo]| tensors.iter().map(describe).collect::<PyResult<Vec<_>>>();
        let entry = &self.entry;
        (&entry.name, all(&entry.inputs)?, all(&entry.outputs)?).into_bound_py_any(py)
    }

    fn _snapshot<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        self.sessions
            .with(py, |session| Ok(PyBytes::new(py, session.snapshot())))
    }

    fn _restore(&self, py: Python<'_>, snapshot: &[u8]) -> PyResult<()> {
        self.sessions
            .with(py, |session| session.restore(snapshot).map_err(raise))
    }
}

impl Runner {
    fn refuse_unknown_names(&self, feed: &Bound<'_, PyMapping>) -> PyResult<()> {
        for name in feed.keys()? {
            self.entry
                .input_index(name.str()?.to_str()?)
                .map_err(raise)?;
        }
        Ok(())
    }

    /// A misspelt name is the likelier cause of a missing input, so that is reported first.
    #[cold]
    fn missing(&self, index: usize, feed: &Bound<'_, PyMapping>, error: PyErr) -> PyErr {
        if !error.is_instance_of::<PyKeyError>(feed.py()) {
            return error;
        }
        let input = &self.entry.inputs[index];
        let missing = || InputError::new_err(format!("input `{}`: {input} is missing", input.name));
        self.refuse_unknown_names(feed)
            .err()
            .unwrap_or_else(missing)
    }
}
