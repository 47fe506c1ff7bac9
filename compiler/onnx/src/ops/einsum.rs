//! Sums of products in Einstein's notation.

use std::collections::BTreeMap;

use super::prelude::*;
use crate::error::Quoted;

pub const ROWS: &[Import] = &[Import::since(12, "Einsum", einsum)];

/// Sorts as the axes of an output that the equation leaves out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    /// An axis under the ellipsis, counted back from its end.
    Elided(isize),
    Letter(char),
}

/// The labels of one term, in which an ellipsis stands for `elided` axes.
fn parse(term: &str, elided: usize) -> Result<Vec<Label>> {
    let (before, after, elided) = term
        .split_once("...")
        .map_or((term, "", 0), |(before, after)| (before, after, elided));
    let valid = before
        .chars()
        .chain(after.chars())
        .all(|letter| letter.is_ascii_alphabetic());
    ensure!(
        valid && term.len() <= MAX_RANK + 3,
        "{} is not a term of an equation",
        Quoted(term)
    );
    let middle = (-(elided as isize)..0).map(Label::Elided);
    Ok(before
        .chars()
        .map(Label::Letter)
        .chain(middle)
        .chain(after.chars().map(Label::Letter))
        .collect())
}

/// A tensor with one label for each axis.
struct Factor<'g> {
    tensor: Tensor<'g>,
    labels: Vec<Label>,
}

impl<'g> Factor<'g> {
    fn axes(&self, labels: &[Label]) -> Vec<usize> {
        labels
            .iter()
            .filter_map(|label| self.labels.iter().position(|own| own == label))
            .collect()
    }

    fn labels_where(&self, test: impl Fn(&Label) -> bool) -> Vec<Label> {
        self.labels.iter().copied().filter(test).collect()
    }

    fn arranged(&self, groups: &[&[Label]]) -> Tensor<'g> {
        self.tensor.transpose(self.axes(&groups.concat()))
    }

    /// Takes the diagonal of the axes that share a label.
    fn without_repeats(mut self) -> Factor<'g> {
        let repeat = |labels: &[Label]| {
            (0..labels.len()).find_map(|second| {
                Some((
                    labels[..second]
                        .iter()
                        .position(|label| *label == labels[second])?,
                    second,
                ))
            })
        };
        while let Some((first, second)) = repeat(&self.labels) {
            let diagonal = self
                .tensor
                .builder()
                .iota(self.tensor.dim(first as i64), DType::I64);
            self.tensor = self
                .tensor
                .move_axis(second as i64, first as i64)
                .gathered(first, &[diagonal; 2]);
            self.labels.remove(second);
        }
        self
    }

    /// Sums over the labels that are not needed.
    fn summed(self, needed: impl Fn(&Label) -> bool) -> Factor<'g> {
        let spare = self.axes(&self.labels_where(|label| !needed(label)));
        Factor {
            tensor: self.tensor.reduce_sum(spare),
            labels: self.labels_where(needed),
        }
    }

    /// Multiplies, and sums over the labels that are not `needed` afterwards.
    fn times(self, other: Factor<'g>, needed: &[Label]) -> Factor<'g> {
        let left = self.summed(|label| needed.contains(label) || other.labels.contains(label));
        let right = other.summed(|label| needed.contains(label) || left.labels.contains(label));
        let batch =
            left.labels_where(|label| right.labels.contains(label) && needed.contains(label));
        let depth = left.labels_where(|label| !needed.contains(label));
        let rows = left.labels_where(|label| !right.labels.contains(label));
        let columns = right.labels_where(|label| !left.labels.contains(label));
        let (a, b) = (
            left.arranged(&[&batch, &rows, &depth]),
            right.arranged(&[&batch, &depth, &columns]),
        );
        let (outer, inner) = (batch.len() + rows.len(), batch.len() + depth.len());
        let shape: Vec<Dim> = a
            .shape()
            .into_iter()
            .take(outer)
            .chain(b.shape().into_iter().skip(inner))
            .collect();
        let matrices = |x: Tensor<'g>, cut: usize| x.merged(cut..x.rank()).merged(batch.len()..cut);
        let tensor = matrices(a, outer).matmul(matrices(b, inner)).reshape(shape);
        Factor {
            tensor,
            labels: [batch, rows, columns].concat(),
        }
    }
}

fn einsum<'g>(node: &Node<'g>) -> Result<Outputs<'g>> {
    let equation = node.attr::<&str>("equation")?.replace(' ', "");
    let (terms, output) = equation
        .split_once("->")
        .map_or((&*equation, None), |(terms, output)| (terms, Some(output)));
    ensure!(
        terms.split(',').count() == node.input_count(),
        "the equation needs one term for each input"
    );
    // Each label's extent, and the number of axes that bear it.
    let (mut factors, mut uses) = (Vec::new(), BTreeMap::<Label, (Dim, usize)>::new());
    for (position, term) in terms.split(',').enumerate() {
        let tensor = node.input(position)?.wide();
        let labels = parse(term, tensor.rank().saturating_sub(parse(term, 0)?.len()))?;
        ensure!(
            labels.len() == tensor.rank(),
            "the term {} does not fit {}",
            Quoted(term),
            tensor.ty()
        );
        for (&label, own) in labels.iter().zip(tensor.shape()) {
            let (extent, count) = uses.entry(label).or_insert((Dim::ONE, 0));
            *extent = node
                .builder()
                .broadcast_shapes(&[vec![extent.clone()], vec![own]])?
                .remove(0);
            *count += 1;
        }
        factors.push(Factor { tensor, labels });
    }
    let is_elided = |label: &&Label| matches!(label, Label::Elided(_));
    let output = match output {
        Some(term) => parse(term, uses.keys().filter(is_elided).count())?,
        None => uses
            .keys()
            .filter(|label| is_elided(label) || uses[label].1 == 1)
            .copied()
            .collect(),
    };
    ensure!(
        output.iter().all(|label| uses.contains_key(label)),
        "the output has a label that no input has"
    );

    let mut result: Option<Factor> = None;
    for Factor { tensor, labels } in factors {
        let shape: Vec<Dim> = labels.iter().map(|label| uses[label].0.clone()).collect();
        labels
            .iter()
            .for_each(|label| uses.entry(*label).or_default().1 -= 1);
        let factor = Factor {
            tensor: tensor.broadcast_to(shape),
            labels,
        }
        .without_repeats();
        let needed: Vec<Label> = uses
            .keys()
            .filter(|label| uses[label].1 > 0 || output.contains(label))
            .copied()
            .collect();
        result = Some(match result {
            Some(earlier) => earlier.times(factor, &needed),
            None => factor.summed(|label| needed.contains(label)),
        });
    }
    let result = result.ok_or_else(|| invalid!("input 0 is missing"))?;
    Ok(result
        .arranged(&[&output])
        .cast(node.input(0)?.dtype())
        .into())
}
