//! Recurrent layers.

use tensorlift_builder::{GruGates, LstmGates};

use super::activation::GATE_FUNCTIONS;
use super::prelude::*;
use crate::error::Quoted;

pub const ROWS: &[Import] = &[
    Import::since(7, "RNN", |node| {
        layer(node, Cell::Simple, node.input(1)?, node.input(2)?)
    }),
    Import::since(7, "GRU", |node| {
        layer(node, Cell::Gru, node.input(1)?, node.input(2)?)
    }),
    Import::since(7, "LSTM", |node| {
        layer(node, Cell::Lstm, node.input(1)?, node.input(2)?)
    }),
];

#[derive(Clone, Copy, PartialEq)]
pub enum Cell {
    Simple,
    Gru,
    Lstm,
}

impl Cell {
    /// The number of blocks in the weights, the number of states, and the default activations.
    fn describe(self) -> (usize, usize, &'static [&'static str]) {
        match self {
            Cell::Simple => (1, 1, &["Tanh"]),
            Cell::Gru => (3, 1, &["Sigmoid", "Tanh"]),
            Cell::Lstm => (4, 2, &["Sigmoid", "Tanh", "Tanh"]),
        }
    }
}

type Function<'g> = Box<dyn Fn(Tensor<'g>) -> Tensor<'g>>;

/// The activations of each direction in turn. Those that take parameters consume the node's lists.
fn activations<'g>(node: &Node<'g>, cell: Cell, directions: usize) -> Result<Vec<Function<'g>>> {
    let defaults = cell.describe().2.repeat(directions);
    let names = node.attr_or("activations", defaults.clone())?;
    ensure!(
        names.len() >= defaults.len(),
        "the attribute `activations` needs {} names",
        defaults.len()
    );
    let mut lists = [
        node.attr_or("activation_alpha", Vec::<f32>::new())?
            .into_iter(),
        node.attr_or("activation_beta", Vec::new())?.into_iter(),
    ];
    let clip: Option<f64> = node.optional_attr("clip")?;
    let function = |(position, name): (usize, &str)| -> Result<Function<'g>> {
        let activation = GATE_FUNCTIONS
            .iter()
            .find(|activation| activation.name.eq_ignore_ascii_case(name));
        let activation =
            activation.ok_or_else(|| invalid!("{} is not an activation", Quoted(name)))?;
        let mut values = [0.0; 2];
        for ((value, list), &(_, default)) in
            values.iter_mut().zip(&mut lists).zip(activation.parameters)
        {
            *value = list.next().unwrap_or(default).into();
        }
        // An LSTM's cell is not clipped on its way out.
        let clip = clip.filter(|_| cell != Cell::Lstm || position % 3 != 2);
        Ok(Box::new(move |x| {
            activation.apply(clip.map_or(x, |clip| x.clip(-clip, clip)), values)
        }))
    };
    names.into_iter().enumerate().map(function).collect()
}

/// Runs a layer whose weights are `[directions, blocks * width, ...]`. Its other inputs are ONNX's.
pub fn layer<'g>(
    node: &Node<'g>,
    cell: Cell,
    weights: Tensor<'g>,
    recurrences: Tensor<'g>,
) -> Result<Outputs<'g>> {
    let (builder, x, (blocks, states, names)) = (node.builder(), node.input(0)?, cell.describe());
    let reversed: &[bool] = node.choice(
        "direction",
        &[
            ("forward", &[false][..]),
            ("reverse", &[true]),
            ("bidirectional", &[false, true]),
        ],
    )?;
    let batch_first = node.attr_or("layout", false)?;
    let oriented = |x: Tensor<'g>| if batch_first { x.move_axis(0, 1) } else { x };
    let items = oriented(x.wide());
    let [_, batch, _] = items.expect_shape("the input")?;
    let width = node
        .optional_attr::<usize>("hidden_size")?
        .map_or_else(|| recurrences.dim(-1), Dim::from);
    let (directions, rows) = (Dim::from(reversed.len()), &width * blocks);
    let weights = weights
        .wide()
        .with_shape(&[directions.clone(), rows.clone(), weights.dim(-1)]);
    let recurrences =
        recurrences
            .wide()
            .with_shape(&[directions.clone(), rows.clone(), width.clone()]);
    let (functions, lengths) = (activations(node, cell, reversed.len())?, node.optional(4)?);
    let linear_before_reset = cell == Cell::Gru && node.attr_or("linear_before_reset", false)?;
    let coupled = cell == Cell::Lstm && node.attr_or("input_forget", false)?;

    // The outputs of each step, then each last state; all for each direction.
    let mut results = vec![Vec::new(); 1 + states];
    for ((direction, &reverse), functions) in reversed
        .iter()
        .enumerate()
        .zip(functions.chunks(names.len()))
    {
        let own = |x: Tensor<'g>| x.wide().with_extent(0, &directions).gather(direction, 0);
        let (recurrent, mut candidate_bias) = (own(recurrences), None);
        let mut projected = items.matmul(own(weights).transpose(..));
        if let Some(biases) = node.optional(3)?.map(own) {
            let [input_bias, mut recurrent_bias] =
                [0, 1].map(|half| biases.reshape((2, &rows)).gather(half, 0));
            if linear_before_reset {
                candidate_bias = Some(recurrent_bias.narrow(0, &width * 2, &width));
                recurrent_bias = recurrent_bias
                    .narrow(0, 0, &width * 2)
                    .pad_axis(0, 0, &width, 0);
            }
            projected = projected + (input_bias + recurrent_bias);
        }
        let shape = [batch.clone(), width.clone()];
        let state = |state: usize| {
            Ok(node.optional(5 + state)?.map_or_else(
                || builder.zeros(&shape[..], items.dtype()),
                |given| own(oriented(given)).with_shape(&shape),
            ))
        };
        let initial = (0..states).map(state).collect::<Result<Vec<_>>>()?;
        // ONNX orders an LSTM's blocks input, output, forget, candidate.
        let peepholes = if cell == Cell::Lstm {
            node.optional(7)?
        } else {
            None
        };
        let peepholes = peepholes
            .map(|all| [0, 2, 1].map(|block| own(all).reshape((3, &width)).gather(block, 0)));
        let step = |item: Tensor<'g>, states: &[Tensor<'g>]| {
            let next = match cell {
                Cell::Simple => vec![functions[0](
                    item + states[0].matmul(recurrent.transpose(..)),
                )],
                Cell::Gru => {
                    let activations = [0, 1].map(|position| &*functions[position]);
                    vec![
                        GruGates {
                            recurrent,
                            linear_before_reset,
                            candidate_bias,
                            activations,
                        }
                        .step(item, states[0]),
                    ]
                }
                Cell::Lstm => {
                    let activations = [0, 1, 2].map(|position| &*functions[position]);
                    let gates = LstmGates {
                        recurrent,
                        blocks: [0, 3, 2, 1],
                        peepholes,
                        coupled,
                        activations,
                    };
                    let (memory, output) = gates.step(item, states[1], states[0]);
                    vec![output, memory]
                }
            };
            (next[0], next)
        };
        let (outputs, last) = builder.recur(projected, &initial, lengths, reverse, &step)?;
        for (all, result) in results.iter_mut().zip([outputs].into_iter().chain(last)) {
            all.push(result);
        }
    }
    let joined = |directions: &Vec<Tensor<'g>>| builder.stack(directions, -3).cast(x.dtype());
    Ok(Outputs::of(results.iter().map(joined).map(|all| {
        if batch_first {
            all.move_axis(-2, 0)
        } else {
            all
        }
    })))
}
