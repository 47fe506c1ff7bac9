//! Recurrent layers with one packed weight: single steps, and passes over sequences.

use tensorlift_graph::Dim;

use super::recurrent::{GruGates, LstmGates};
use crate::checks::equality_margin;
use crate::error::{ensure, invalid};
use crate::{Result, Tensor};

/// The kind of a recurrent cell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RnnMode {
    /// Gate blocks in the order input, candidate, forget, output. The state is the cell and then the output.
    Lstm,
    /// Gate blocks in the order update, reset, candidate.
    Gru,
    /// A GRU that applies its reset gate after the candidate's recurrent product.
    GruLbr,
}

/// The weights and settings of a recurrent cell of width `H`, for inputs of width `I` and outputs of width `P`.
#[derive(Clone, Copy, Debug)]
pub struct RnnParameters<'g> {
    /// `[4H, I + P]` for an LSTM and `[3H, I + H]` for a GRU.
    pub weight: Tensor<'g>,
    /// One per row of the weight. For [`RnnMode::GruLbr`] a fourth block may bias the candidate's recurrent product.
    pub bias: Option<Tensor<'g>>,
    /// `[P, H]`: projects an LSTM's output.
    pub projection: Option<Tensor<'g>>,
    /// `[P]`: is added after the projection.
    pub projection_bias: Option<Tensor<'g>>,
    /// The share of the previous cell that an LSTM's state keeps.
    pub zoneout_cell: f64,
    /// The share of the previous output that an LSTM's state keeps.
    pub zoneout_output: f64,
    /// Is added to an LSTM's forget gate. The default is 1.
    pub forget_bias: f64,
}

impl<'g> RnnParameters<'g> {
    /// A weight and perhaps a bias, with default settings.
    pub fn new(weight: impl Into<Tensor<'g>>, bias: Option<Tensor<'g>>) -> RnnParameters<'g> {
        RnnParameters {
            weight: weight.into(),
            bias,
            projection: None,
            projection_bias: None,
            zoneout_cell: 0.0,
            zoneout_output: 0.0,
            forget_bias: 1.0,
        }
    }
}

/// From this batch size on, a step's recurrent product costs clearly more than that of one row.
const MANY_ROWS: i64 = 8;

/// A cell whose parameters are checked.
#[derive(Clone)]
struct Layer<'g> {
    mode: RnnMode,
    parameters: RnnParameters<'g>,
    /// The columns of the weight that multiply the input, and those for the previous output.
    forward: Tensor<'g>,
    recurrent: Tensor<'g>,
    bias: Option<Tensor<'g>>,
    candidate_bias: Option<Tensor<'g>>,
    /// The width of each part of the state.
    widths: Vec<Dim>,
}

impl<'g> Layer<'g> {
    fn new(mode: RnnMode, inputs: Tensor<'g>, parameters: RnnParameters<'g>) -> Result<Layer<'g>> {
        let RnnParameters {
            weight,
            mut bias,
            projection,
            projection_bias,
            zoneout_cell,
            zoneout_output,
            forget_bias,
        } = parameters;
        let (builder, is_lstm) = (inputs.builder(), mode == RnnMode::Lstm);
        let [rows, _] = inputs
            .expect_float()?
            .peer(weight)?
            .expect_shape("the weight")?;
        ensure!(
            is_lstm || (projection.is_none() && zoneout_cell == 0.0 && zoneout_output == 0.0),
            "only an LSTM takes a projection or zoneout"
        );
        ensure!(
            projection.is_some() || projection_bias.is_none(),
            "a projection bias needs a projection"
        );
        ensure!(
            [zoneout_cell, zoneout_output]
                .iter()
                .all(|rate| (0.0..=1.0).contains(rate)),
            "zoneout rates must lie in [0, 1]"
        );
        let width = weight
            .split_axis(0, Some(if is_lstm { 4 } else { 3 }), None)?
            .extent(1);
        let (input_width, output_width) = (
            inputs.dim(-1),
            projection.map_or(width.clone(), |projection| projection.dim(0)),
        );
        projection.inspect(|projection| {
            _ = projection.with_shape(&[output_width.clone(), width.clone()])
        });
        let parts = weight.split_sizes(&[input_width, output_width.clone()], 1);
        let mut candidate_bias = None;
        if let Some(given) =
            bias.filter(|bias| mode == RnnMode::GruLbr && bias.shape() != [rows.clone()])
        {
            let [length] = given.expect_shape("the bias")?;
            let fits =
                equality_margin(&length, &rows).maximum(equality_margin(&length, &(&width * 4)));
            builder.demand(fits, || {
                format!("the bias must have 3 or 4 blocks of {width}, found {length} elements")
            })?;
            let both = given.pad_axis(0, 0, &width * 4 - length, 0);
            (bias, candidate_bias) = (
                Some(both.blocks(0, 0, 3, &width)),
                Some(both.blocks(0, 3, 1, &width)),
            );
        }
        if is_lstm && forget_bias != 0.0 {
            let extra = builder
                .constant_as([0.0, 0.0, forget_bias, 0.0], inputs.dtype())
                .repeated(1, width.clone())
                .flatten()
                .retyped(std::slice::from_ref(&rows));
            bias = Some(bias.map_or(extra, |bias| bias.with_shape(&[rows]) + extra));
        }
        let widths = if is_lstm {
            vec![width, output_width]
        } else {
            vec![width]
        };
        Ok(Layer {
            mode,
            parameters,
            forward: parts[0],
            recurrent: parts[1],
            bias,
            candidate_bias,
            widths,
        })
    }

    /// The parts of a `[batch, total width]` state, or zeros.
    fn states(&self, state: Option<Tensor<'g>>, batch: Dim) -> Result<Vec<Tensor<'g>>> {
        let shape = [batch, self.widths.iter().sum()];
        let state = state.unwrap_or_else(|| {
            self.forward
                .builder()
                .zeros(&shape[..], self.forward.dtype())
        });
        Ok(self
            .forward
            .peer(state)?
            .with_shape(&shape)
            .split_sizes(&self.widths, 1))
    }

    /// The products of inputs, which need no state, plus the bias.
    fn project(&self, inputs: Tensor<'g>) -> Result<Tensor<'g>> {
        inputs.project(self.forward).plus_bias(self.bias, -1)
    }

    /// Steps through `[T, B, I]` inputs. Gives all outputs and the last states.
    fn run(
        &self,
        inputs: Tensor<'g>,
        initial: &[Tensor<'g>],
        reverse: bool,
    ) -> Result<(Tensor<'g>, Vec<Tensor<'g>>)> {
        let items = self.project(inputs)?;
        let cell = |item, states: &[_]| self.step(item, states);
        inputs.builder().recur(items, initial, None, reverse, &cell)
    }

    /// The same from a zero state, for at least two inputs.
    ///
    /// That state is the same in all rows, so the first step multiplies one, and adds nothing to the
    /// recurrent weight's gradient.
    fn run_from_zero(
        &self,
        inputs: Tensor<'g>,
        reverse: bool,
    ) -> Result<(Tensor<'g>, Vec<Tensor<'g>>)> {
        let others = inputs.extent(0) - 1;
        let (first, second) = if reverse {
            (others.clone(), 0)
        } else {
            (Dim::ZERO, 1)
        };
        let opening = Layer {
            recurrent: self.recurrent.stop_gradient(),
            ..self.clone()
        };
        let (output, states) = opening.step(
            self.project(inputs.picked(0, &first))?,
            &self.states(None, Dim::ONE)?,
        );
        let (outputs, states) = self.run(inputs.narrowed(0, second, others), &states, reverse)?;
        let mut parts = [output.expand_dims(0), outputs];
        parts.rotate_left(usize::from(reverse));
        Ok((inputs.builder().concat(&parts, 0), states))
    }

    fn step(&self, projected: Tensor<'g>, states: &[Tensor<'g>]) -> (Tensor<'g>, Vec<Tensor<'g>>) {
        let (recurrent, parameters) = (self.recurrent, &self.parameters);
        if self.mode != RnnMode::Lstm {
            let gates = GruGates {
                recurrent,
                linear_before_reset: self.mode == RnnMode::GruLbr,
                candidate_bias: self.candidate_bias,
                activations: [&Tensor::sigmoid, &Tensor::tanh],
            };
            let output = gates.step(projected, states[0]);
            return (output, vec![output]);
        }
        let gates = LstmGates {
            recurrent,
            blocks: [0, 1, 2, 3],
            peepholes: None,
            coupled: false,
            activations: [&Tensor::sigmoid, &Tensor::tanh, &Tensor::tanh],
        };
        let (cell, output) = gates.step(projected, states[0], states[1]);
        let output = parameters.projection.map_or(output, |projection| {
            output.fully_connected(projection.transpose(..), parameters.projection_bias)
        });
        let blend = |new: Tensor<'g>, old: Tensor<'g>, rate: f64| {
            if rate == 0.0 {
                new
            } else {
                new * (1.0 - rate) + old * rate
            }
        };
        (
            output,
            vec![
                blend(cell, states[0], parameters.zoneout_cell),
                blend(output, states[1], parameters.zoneout_output),
            ],
        )
    }
}

impl<'g> Tensor<'g> {
    /// Defines an operator that gives an output and a state.
    #[track_caller]
    fn recurrent(
        self,
        name: &'static str,
        body: impl FnOnce() -> Result<(Tensor<'g>, Tensor<'g>)>,
    ) -> (Tensor<'g>, Tensor<'g>) {
        self.builder()
            .attempt(name, &[self], body)
            .unwrap_or([self.builder().failed(); 2].into())
    }

    /// One step on a `[B, I]` input. Gives the output and the new state.
    #[track_caller]
    pub fn rnn_cell(
        self,
        mode: RnnMode,
        state: Tensor<'g>,
        parameters: RnnParameters<'g>,
    ) -> (Tensor<'g>, Tensor<'g>) {
        self.recurrent("rnn_cell", || {
            let [batch, _] = self.expect_shape("the input")?;
            let layer = Layer::new(mode, self, parameters)?;
            let states = layer.states(Some(state), batch)?;
            let (output, states) = layer.step(layer.project(self)?, &states);
            Ok((output, self.builder().concat(&states, 1)))
        })
    }

    /// [`Tensor::rnn_cell`] of an LSTM, whose state is `[B, H + P]`.
    #[track_caller]
    pub fn lstm_cell(
        self,
        state: Tensor<'g>,
        parameters: RnnParameters<'g>,
    ) -> (Tensor<'g>, Tensor<'g>) {
        self.recurrent("lstm_cell", || {
            Ok(self.rnn_cell(RnnMode::Lstm, state, parameters))
        })
    }

    /// [`Tensor::rnn_cell`] of a GRU, whose state is `[B, H]`.
    #[track_caller]
    pub fn gru_cell(
        self,
        state: Tensor<'g>,
        weight: impl Into<Tensor<'g>>,
        bias: Option<Tensor<'g>>,
        linear_before_reset: bool,
    ) -> (Tensor<'g>, Tensor<'g>) {
        let mode = if linear_before_reset {
            RnnMode::GruLbr
        } else {
            RnnMode::Gru
        };
        self.recurrent("gru_cell", || {
            Ok(self.rnn_cell(mode, state, RnnParameters::new(weight, bias)))
        })
    }

    /// Steps through `[B, T, I]`, or `[T, I]` as one item, from a zero state by default. Gives all
    /// outputs, `[B, T, P]`, and the last state.
    #[track_caller]
    pub fn rnn(
        self,
        mode: RnnMode,
        parameters: RnnParameters<'g>,
        initial: Option<Tensor<'g>>,
    ) -> (Tensor<'g>, Tensor<'g>) {
        self.recurrent("rnn", || self.pass(mode, parameters, initial, false))
    }

    /// Two passes of [`Tensor::rnn`] from zero states, the second backward in time. Outputs and states are joined.
    #[track_caller]
    pub fn bidirectional_rnn(
        self,
        mode: RnnMode,
        forward: RnnParameters<'g>,
        backward: RnnParameters<'g>,
    ) -> (Tensor<'g>, Tensor<'g>) {
        self.recurrent("bidirectional_rnn", || {
            let (forward, backward) = (
                self.pass(mode, forward, None, false)?,
                self.pass(mode, backward, None, true)?,
            );
            Ok((
                forward.0.concat(backward.0, 2),
                forward.1.concat(backward.1, 1),
            ))
        })
    }

    fn pass(
        self,
        mode: RnnMode,
        parameters: RnnParameters<'g>,
        initial: Option<Tensor<'g>>,
        reverse: bool,
    ) -> Result<(Tensor<'g>, Tensor<'g>)> {
        let time_first = match self.rank() {
            2 => self.expand_dims(1),
            3 => self.permuted([1, 0, 2]),
            _ => return Err(invalid!("the input must have rank 2 or 3")),
        };
        let layer = Layer::new(mode, time_first, parameters)?;
        let (steps, batch) = (time_first.extent(0), time_first.extent(1));
        let opens_apart = steps.bounds().0 > 1 && batch.bounds().1 >= MANY_ROWS;
        let (outputs, states) = if initial.is_none() && opens_apart {
            layer.run_from_zero(time_first, reverse)?
        } else {
            layer.run(time_first, &layer.states(initial, batch)?, reverse)?
        };
        Ok((
            outputs.permuted([1, 0, 2]),
            self.builder().concat(&states, 1),
        ))
    }
}
