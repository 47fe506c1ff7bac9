//! Classification losses.

use super::prelude::*;

pub const ROWS: &[Import] = &[
    Import::since(12, "NegativeLogLikelihoodLoss", |node| {
        Ok(loss(node, node.input(0)?)?.into())
    }),
    Import::since(12, "SoftmaxCrossEntropyLoss", softmax_cross_entropy),
];

#[derive(Clone, Copy)]
enum Reduction {
    Mean,
    Sum,
    None,
}

/// Classes lie along the second axis. The result has the type of input 0.
fn loss<'g>(node: &Node<'g>, log_probabilities: Tensor<'g>) -> Result<Tensor<'g>> {
    let (builder, scores, labels) = (
        node.builder(),
        log_probabilities.wide(),
        node.input(1)?.to_i64(),
    );
    let counted = match node.optional_attr::<i64>("ignore_index")? {
        Some(ignored) => labels.not_equal(ignored),
        None => builder.ones(labels.shape(), DType::Bool),
    };
    let classes = labels.select(counted, 0);
    let weights = node.optional(2)?.map_or_else(
        || builder.ones((), scores.dtype()),
        |weights| weights.wide().gather(classes, 0),
    );
    let losses = (-scores.gather_elements(classes.expand_dims(1), 1).squeeze(1) * weights)
        .select(counted, 0);
    let reductions = [
        ("mean", Reduction::Mean),
        ("sum", Reduction::Sum),
        ("none", Reduction::None),
    ];
    let result = match node.choice("reduction", &reductions)? {
        Reduction::Mean => losses.reduce_sum(..) / weights.select(counted, 0).reduce_sum(..),
        Reduction::Sum => losses.reduce_sum(..),
        Reduction::None => losses,
    };
    Ok(result.cast(node.input(0)?.dtype()))
}

fn softmax_cross_entropy<'g>(node: &Node<'g>) -> Result<Outputs<'g>> {
    let scores = node.input(0)?;
    let log_probabilities = scores.wide().log_softmax(1);
    Ok(Outputs::of([
        loss(node, log_probabilities)?,
        log_probabilities.cast(scores.dtype()),
    ]))
}
