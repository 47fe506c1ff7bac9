//! Evaluates decision trees with gathers, for all samples and trees at once.
//!
//! Every test is rewritten as `feature <= threshold`. The two children of a split lie in adjacent
//! slots of a table, so a step down adds the test's outcome to the first one's position. A leaf's
//! slot fails its test and leads to itself, so all trees take as many steps as the deepest.

use tensorlift_builder::Step;

use super::{integers, vector};
use crate::ops::prelude::*;

/// Deeper forests are descended in a loop, so that their code stays small.
const UNROLLED_LEVELS: usize = 32;
const LEVELS_PER_ITERATION: usize = 8;
/// The most numbers in the table of leaves, which is dense though the file's list is not.
const MAX_WEIGHTS: usize = 1 << 28;

#[derive(Clone, Copy)]
pub enum Child {
    Split(usize),
    Leaf(usize),
}

/// In the order in which `TreeEnsemble` numbers them.
#[derive(Clone, Copy, PartialEq)]
pub enum Test {
    LessEqual,
    Less,
    GreaterEqual,
    Greater,
    Equal,
    NotEqual,
    Member,
}

/// A node as a file describes it.
pub struct Branch {
    pub feature: usize,
    pub test: Test,
    /// The threshold, or the members of a set.
    pub values: Vec<f64>,
    /// Whether NaN passes the test.
    pub missing_passes: bool,
    /// For failing and for passing.
    pub children: [Child; 2],
}

/// Passes if the feature, negated if need be, is at most the threshold. So NaN always fails.
#[derive(Clone, Copy)]
struct Split {
    feature: usize,
    negated: bool,
    threshold: f64,
    children: [Child; 2],
}

/// The threshold at which `<=` means what `<` does at `value`.
fn below(value: f64) -> f64 {
    if value == f64::NEG_INFINITY {
        f64::NAN
    } else {
        value.next_down()
    }
}

/// The threshold in `dtype` that the same values of `dtype` pass.
fn rounded_down(threshold: f64, dtype: DType) -> f64 {
    let nearest = threshold as f32;
    match dtype {
        DType::F64 => threshold,
        _ if f64::from(nearest) > threshold => nearest.next_down().into(),
        _ => nearest.into(),
    }
}

impl Branch {
    /// The same decision as a split. Any further splits that it needs are appended to `splits`.
    fn lower(&self, splits: &mut Vec<Split>) -> Split {
        let (feature, [fail, pass]) = (self.feature, self.children);
        let split = |negated, threshold, children| Split {
            feature,
            negated,
            threshold,
            children,
        };
        if matches!(self.test, Test::Equal | Test::NotEqual | Test::Member) {
            let mut members: Vec<f64> = self
                .values
                .iter()
                .copied()
                .filter(|value| !value.is_nan())
                .collect();
            members.sort_by(f64::total_cmp);
            let outcomes = if self.test == Test::NotEqual {
                [pass, fail]
            } else {
                [fail, pass]
            };
            let present = self.search(&members, outcomes, splits);
            let missing = if self.missing_passes || self.test == Test::NotEqual {
                pass
            } else {
                fail
            };
            return split(false, f64::INFINITY, [missing, present]);
        }
        let negated = matches!(self.test, Test::GreaterEqual | Test::Greater);
        let bound = if negated {
            -self.values[0]
        } else {
            self.values[0]
        };
        let strict = matches!(self.test, Test::Less | Test::Greater);
        match (self.missing_passes, bound.is_nan()) {
            (false, _) => split(
                negated,
                if strict { below(bound) } else { bound },
                [fail, pass],
            ),
            (true, false) => split(
                !negated,
                if strict { -bound } else { below(-bound) },
                [pass, fail],
            ),
            (true, true) => split(false, f64::INFINITY, [pass, fail]),
        }
    }

    /// A binary search for the feature among sorted members.
    fn search(
        &self,
        members: &[f64],
        [absent, found]: [Child; 2],
        splits: &mut Vec<Split>,
    ) -> Child {
        let (lower, [middle, higher @ ..]) = members.split_at(members.len() / 2) else {
            return absent;
        };
        let [lower, higher] =
            [lower, higher].map(|half| self.search(half, [absent, found], splits));
        let mut add = |threshold, children| {
            splits.push(Split {
                feature: self.feature,
                negated: false,
                threshold,
                children,
            });
            Child::Split(splits.len() - 1)
        };
        let up_to_middle = add(below(*middle), [found, lower]);
        add(*middle, [higher, up_to_middle])
    }
}

/// Which targets the leaves beneath a node have weights for.
#[derive(Clone, Copy, Default, PartialEq)]
enum Targets {
    #[default]
    None,
    One(usize),
    Several,
}

impl Targets {
    fn union(self, other: Targets) -> Targets {
        match (self, other) {
            (Targets::None, only) | (only, Targets::None) => only,
            _ if self == other => self,
            _ => Targets::Several,
        }
    }
}

/// Trees that may share nodes. Each child and each target is in range.
pub struct Forest {
    pub roots: Vec<Child>,
    pub branches: Vec<Branch>,
    /// Each leaf's weights, with the target that each is for.
    pub leaves: Vec<Vec<(usize, f64)>>,
    pub targets: usize,
}

impl Forest {
    /// Combines the weights that each sample reaches into `[samples, targets]`, in `f64` if `x` has
    /// that type and else in `f32`. A target without weights scores zero.
    pub fn scores<'g>(&self, node: &Node<'g>, x: Tensor<'g>, monoid: Monoid) -> Result<Tensor<'g>> {
        let x = if x.dtype() == DType::F64 {
            x
        } else {
            x.to_f32()
        };
        ensure!(
            !self.roots.is_empty() && self.targets > 0,
            "there must be a tree and a target"
        );
        let unset = Split {
            feature: 0,
            negated: false,
            threshold: 0.0,
            children: [Child::Leaf(0); 2],
        };
        let mut splits = vec![unset; self.branches.len()];
        for (position, branch) in self.branches.iter().enumerate() {
            splits[position] = branch.lower(&mut splits);
        }
        let (depths, targets): (Vec<usize>, Vec<Targets>) =
            self.survey(&splits)?.into_iter().unzip();

        // Boosted trees score one target each, so their leaves need only one number.
        let grouped = self.grouped_roots(&targets);
        let width = if grouped.is_some() { 1 } else { self.targets };
        let mut slots = grouped.unwrap_or_else(|| self.roots.iter().copied().map(Some).collect());
        let trees = slots.len();
        slots.extend(splits.iter().flat_map(|split| split.children.map(Some)));
        if slots.len().saturating_mul(width) > MAX_WEIGHTS {
            return Err(unsupported!(
                "the trees need a table of more than {MAX_WEIGHTS} weights"
            ));
        }
        let reached = descend(
            node,
            x,
            &splits,
            &slots,
            trees,
            depths.into_iter().max().unwrap_or(0),
        )?;

        let identity = DType::F64.decode(monoid.identity(DType::F64));
        let mut weights = vec![identity; slots.len() * width];
        for (slot, row) in slots.iter().zip(weights.chunks_mut(width)) {
            let Some(Child::Leaf(leaf)) = slot else {
                continue;
            };
            for &(target, weight) in &self.leaves[*leaf] {
                let total = &mut row[target % width];
                *total = match monoid {
                    Monoid::Sum => *total + weight,
                    Monoid::Product => *total * weight,
                    Monoid::Min => total.min(weight),
                    Monoid::Max => total.max(weight),
                };
            }
        }
        let weights = vector(node, x.dtype(), weights);
        let (terms, axis) = match width {
            1 => (
                weights.gathered(0, &[reached]).reshape((
                    x.dim(0),
                    self.targets,
                    trees / self.targets,
                )),
                2,
            ),
            _ => (
                weights
                    .reshape([slots.len(), width])
                    .gathered(0, &[reached]),
                1,
            ),
        };
        let totals = node
            .builder()
            .primitive(
                tensorlift_graph::Op::Reduce {
                    monoid,
                    axes: vec![axis],
                },
                &[terms],
            )
            .squeeze(axis);
        Ok(if monoid == Monoid::Sum {
            totals
        } else {
            totals.select(totals.not_equal(identity), 0)
        })
    }

    /// The depth and the targets of each tree.
    fn survey(&self, splits: &[Split]) -> Result<Vec<(usize, Targets)>> {
        let of_leaf = |leaf: &Vec<(usize, f64)>| {
            leaf.iter().fold(Targets::None, |all, &(target, _)| {
                all.union(Targets::One(target))
            })
        };
        let leaves: Vec<Targets> = self.leaves.iter().map(of_leaf).collect();
        let (mut known, mut entered) = (vec![None; splits.len()], vec![false; splits.len()]);
        let find = |known: &[Option<(usize, Targets)>], child| match child {
            Child::Leaf(leaf) => Some((0, leaves[leaf])),
            Child::Split(split) => known[split],
        };
        let mut path = self.roots.clone();
        while let Some(&top) = path.last() {
            let (Child::Split(split), None) = (top, find(&known, top)) else {
                path.pop();
                continue;
            };
            entered[split] = true;
            let children = splits[split].children;
            match children.map(|child| find(&known, child)) {
                [Some(first), Some(second)] => {
                    known[split] = Some((first.0.max(second.0) + 1, first.1.union(second.1)))
                }
                [first, _] => {
                    let next = children[usize::from(first.is_some())];
                    ensure!(
                        !matches!(next, Child::Split(next) if entered[next]),
                        "a tree has a cycle"
                    );
                    path.push(next);
                }
            }
        }
        Ok(self
            .roots
            .iter()
            .filter_map(|&root| find(&known, root))
            .collect())
    }

    /// The roots in equal groups, one for each target, if each tree scores only one target and few
    /// empty trees are needed to fill the groups.
    fn grouped_roots(&self, targets: &[Targets]) -> Option<Vec<Option<Child>>> {
        let room = 2 * self.roots.len();
        let mut groups = vec![Vec::new(); (self.targets <= room).then_some(self.targets)?];
        for (&root, targets) in self.roots.iter().zip(targets) {
            match *targets {
                Targets::None => {}
                Targets::One(target) => groups[target].push(Some(root)),
                Targets::Several => return None,
            }
        }
        let size = groups.iter().map(Vec::len).max()?.max(1);
        (size * self.targets <= room).then(|| {
            groups
                .iter()
                .flat_map(|group| (0..size).map(|tree| *group.get(tree)?))
                .collect()
        })
    }
}

/// The slot at which each sample ends in each tree. The first `trees` slots are the roots, and those
/// after them are the children of each split in turn.
fn descend<'g>(
    node: &Node<'g>,
    x: Tensor<'g>,
    splits: &[Split],
    slots: &[Option<Child>],
    trees: usize,
    depth: usize,
) -> Result<Tensor<'g>> {
    let (builder, shape) = (node.builder(), [x.dim(0), trees.into()]);
    let mut reached = builder.iota(trees, DType::I32).broadcast_to(shape.clone());
    let Some(features) = splits.iter().map(|split| split.feature + 1).max() else {
        return Ok(reached);
    };
    builder.require(
        x.dim(1) - features,
        &format!("the trees read {features} features, and the input has fewer"),
    );
    let x = x.narrow(1, 0, features);
    let columns = if splits.iter().any(|split| split.negated) {
        x.concat(-x, 1)
    } else {
        x
    };

    // One word holds a slot's column and the position of its children, which saves a gather.
    let column_bits = (2 * features).next_power_of_two().ilog2();
    let word = if slots.len() << column_bits <= i32::MAX as usize {
        DType::I32
    } else {
        DType::I64
    };
    let entry = |(position, slot): (usize, &Option<Child>)| match *slot {
        Some(Child::Split(number)) => {
            let Split {
                feature,
                negated,
                threshold,
                ..
            } = splits[number];
            let column = feature + usize::from(negated) * features;
            (
                ((trees + 2 * number) << column_bits | column) as i64,
                rounded_down(threshold, x.dtype()),
            )
        }
        _ => ((position << column_bits) as i64, f64::NAN),
    };
    let (words, thresholds): (Vec<i64>, Vec<f64>) = slots.iter().enumerate().map(entry).unzip();
    let (words, thresholds) = (
        integers(node, word, words),
        vector(node, x.dtype(), thresholds),
    );
    let sample = builder
        .iota(x.dim(0), DType::I32)
        .expand_dims(1)
        .broadcast_to(shape);
    let step = |slot: Tensor<'g>, _| {
        let word = words.gathered(0, &[slot]);
        let feature = columns.gathered(
            0,
            &[
                sample,
                word.bitwise_and((1_i64 << column_bits) - 1).to_i32(),
            ],
        );
        word.shift_right(i64::from(column_bits)).to_i32()
            + feature.less_equal(thresholds.gathered(0, &[slot])).to_i32()
    };
    if depth <= UNROLLED_LEVELS {
        return Ok((0..depth).fold(reached, step));
    }
    let iterations = depth.div_ceil(LEVELS_PER_ITERATION).into();
    reached = builder
        .repeat(Some(iterations), false, &[reached], &mut |_, carried| {
            Ok(Step {
                next: vec![(0..LEVELS_PER_ITERATION).fold(carried[0], step)],
                stacked: Vec::new(),
            })
        })?
        .last[0];
    Ok(reached)
}
