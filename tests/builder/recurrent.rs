//! Large batches, whose first step from a zero state is built apart from the loop.

use tensorlift::builder::{Builder, RnnMode, RnnParameters, Tensor};
use tensorlift::{Array, interpret};

use crate::gradients;
use crate::support::{Body, Feed, build, check_against};

const BATCH: usize = 9;
const MODES: [RnnMode; 3] = [RnnMode::Lstm, RnnMode::Gru, RnnMode::GruLbr];

/// Sequences of three steps, a weight and a bias.
fn operands(mode: RnnMode) -> [Array; 3] {
    let rows = if mode == RnnMode::Lstm { 8 } else { 6 };
    [&[BATCH, 3, 4][..], &[rows, 4 + 2], &[rows]].map(|shape| {
        let values = (1..=shape.iter().product()).map(|position: usize| (position as f64).sin());
        Array::new(shape, values.collect()).unwrap()
    })
}

fn both_ways<'g>(mode: RnnMode, sequences: Tensor<'g>, inputs: &[Tensor<'g>]) -> [Tensor<'g>; 2] {
    let parameters = RnnParameters::new(inputs[1], Some(inputs[2]));
    sequences
        .bidirectional_rnn(mode, parameters, parameters)
        .into()
}

#[test]
fn a_batch_gives_what_its_items_give_alone() {
    for mode in MODES {
        let inputs = operands(mode);
        let alone: Body<'_> = &|g: &Builder, inputs| {
            let item = |item| both_ways(mode, inputs[0].narrow(0, item, 1), inputs);
            let items: Vec<_> = (0..BATCH).map(item).collect();
            let joined = |side| g.concat(&Vec::from_iter(items.iter().map(|item| item[side])), 0);
            [0, 1].map(joined).to_vec()
        };
        let graph = build(&inputs, Feed::Sized, alone).unwrap();
        let expected = interpret(graph, &Default::default(), &inputs).unwrap();
        check_against(&inputs, &expected, Feed::Sized, &|_, inputs| {
            both_ways(mode, inputs[0], inputs).to_vec()
        });
    }
}

#[test]
fn a_batch_has_the_gradients_of_finite_differences() {
    for mode in MODES {
        gradients::check(&operands(mode), &[Feed::Sized], &|_, inputs| {
            both_ways(mode, inputs[0], inputs).to_vec()
        });
    }
}
