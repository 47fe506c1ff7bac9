//! A Rust function over tensors, compiled once for each signature that it is called with.

use std::collections::BTreeMap;

use tensorlift_builder::{Builder, Tensor};

use crate::{Array, DType, Input, Options, Result, Session, compile, weights};

/// The element type and the shape of each input.
type Signature = Vec<(DType, Vec<usize>)>;

/// Traces and compiles a closure when it meets new input types or shapes, so that one closure
/// serves every rank. Variables of one name keep their value from one signature to the next.
///
/// ```
/// use tensorlift::{Array, Function};
///
/// let mut energy = Function::new(|_, inputs| vec![inputs[0].square().reduce_sum(..)]);
/// assert_eq!(energy.call(&[Array::new(&[2], vec![3, 4])?])?, [Array::scalar(25)]);
/// assert_eq!(energy.call(&[Array::scalar(1.5)])?, [Array::scalar(2.25)]);
/// # Ok::<(), tensorlift::Error>(())
/// ```
pub struct Function<F> {
    body: F,
    options: Options,
    sessions: BTreeMap<Signature, Session>,
    /// The signature whose session holds the present values of its variables.
    latest: Option<Signature>,
    /// The values of all variables when the signature last changed.
    variables: BTreeMap<String, Array>,
}

impl<F: for<'g> FnMut(&'g Builder, &[Tensor<'g>]) -> Vec<Tensor<'g>>> Function<F> {
    /// `body` gets a builder and one tensor per input, and gives the outputs.
    pub fn new(body: F) -> Function<F> {
        Function {
            body,
            options: Options::default(),
            sessions: BTreeMap::new(),
            latest: None,
            variables: BTreeMap::new(),
        }
    }

    /// Sets how later signatures are compiled.
    pub fn options(self, options: Options) -> Function<F> {
        Function { options, ..self }
    }

    /// Runs the function, after compiling it if the inputs' types or shapes are new.
    pub fn call(&mut self, inputs: &[Array]) -> Result<Vec<Array>> {
        let signature: Signature = inputs
            .iter()
            .map(|input| (input.dtype(), input.shape().to_vec()))
            .collect();
        if !self.sessions.contains_key(&signature) {
            let session = self.trace(&signature)?;
            self.sessions.insert(signature.clone(), session);
        }
        let changed = self.latest.as_ref() != Some(&signature);
        if let Some(latest) = self.latest.as_ref().filter(|_| changed) {
            self.variables
                .extend(weights::states(&self.sessions[latest])?);
        }
        let session = self
            .sessions
            .get_mut(&signature)
            .expect("the signature was just traced");
        if changed {
            let mut own = self.variables.clone();
            own.retain(|name, _| session.model().description().state_index(name).is_ok());
            weights::set_states(session, &own)?;
            self.latest = Some(signature);
        }
        Ok(session.run(&inputs.iter().map(Input::from).collect::<Vec<_>>())?)
    }

    fn trace(&mut self, signature: &Signature) -> Result<Session> {
        let builder = Builder::new();
        let inputs: Vec<Tensor<'_>> = signature
            .iter()
            .map(|(dtype, shape)| builder.placeholder(shape, *dtype))
            .collect();
        for (position, output) in (self.body)(&builder, &inputs).into_iter().enumerate() {
            builder.output(&format!("output{position}"), output);
        }
        Ok(compile(builder.finish()?, &self.options)?.session()?)
    }
}
