//! Counts runs of tokens.

use super::prelude::*;

pub const ROWS: &[Import] =
    &[Import::since(9, "TfIdfVectorizer", count_ngrams).limited("no strings")];

#[derive(Clone, Copy)]
enum Weighting {
    Count,
    Presence,
    WeightedCount,
}

/// How often each of the `[count, size]` grams occurs in each row, with up to `skips` tokens
/// between neighbours.
fn occurrences<'g>(rows: Tensor<'g>, grams: Tensor<'g>, size: usize, skips: usize) -> Tensor<'g> {
    let (builder, length) = (rows.builder(), rows.dim(1));
    let distances = if size == 1 {
        Dim::ONE
    } else {
        length.minimum(skips + 1)
    };
    // The axes are the gram, the distance, the start and the position in the gram.
    let counting = |count: &Dim, axis: usize| positions_along(builder, count, axis, 4);
    let positions =
        counting(&length, 2) + (counting(&distances, 1) + 1) * counting(&size.into(), 3);
    let matches = rows
        .gathered(1, &[positions])
        .equal(grams.regrouped(1..1, &[Dim::ONE, Dim::ONE]))
        & positions.less(length);
    matches.reduce_all(4).reduce_sum([2, 3]).to_f32()
}

fn count_ngrams<'g>(node: &Node<'g>) -> Result<Outputs<'g>> {
    let (builder, x) = (node.builder(), node.input(0)?);
    let rows = x.to_i64().merged(0..x.axis(-1)?);
    let pool: Vec<i64> = node
        .optional_attr("pool_int64s")?
        .ok_or_else(|| unsupported!("string tensors are not supported"))?;
    let (starts, slots): (Vec<usize>, Vec<usize>) =
        (node.attr("ngram_counts")?, node.attr("ngram_indexes")?);
    let sizes = node.attr("min_gram_length")?..=node.attr("max_gram_length")?;
    let (skips, width) = (
        node.attr("max_skip_count")?,
        slots.iter().max().map_or(0, |last| last + 1),
    );
    let (mut counts, mut slots) = (builder.zeros((rows.dim(0), width), DType::F32), &slots[..]);
    for (size, &start) in (1..).zip(&starts) {
        let misfit = || invalid!("`ngram_counts` and `ngram_indexes` do not fit the pool");
        let grams = pool
            .get(start..starts.get(size).copied().unwrap_or(pool.len()))
            .ok_or_else(misfit)?;
        let own = slots.split_off(..grams.len() / size).ok_or_else(misfit)?;
        if sizes.contains(&size) && !own.is_empty() {
            let grams = builder
                .constant_as(grams, DType::I64)
                .reshape((own.len(), size));
            counts = counts.scattered(
                1,
                &[builder.constant(own)],
                occurrences(rows, grams, size, skips),
                Some(Monoid::Sum),
            );
        }
    }
    let weights = builder
        .constant(node.attr_or("weights", vec![1_f32])?)
        .broadcast_to(width);
    let result = match node.choice(
        "mode",
        &[
            ("TF", Weighting::Count),
            ("IDF", Weighting::Presence),
            ("TFIDF", Weighting::WeightedCount),
        ],
    )? {
        Weighting::Count => counts,
        Weighting::Presence => counts.minimum(1) * weights,
        Weighting::WeightedCount => counts * weights,
    };
    Ok(result.regrouped(0..1, &x.shape()[..x.axis(-1)?]).into())
}
