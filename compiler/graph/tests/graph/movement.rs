//! Index arithmetic of views against counting.

use proptest::prelude::*;
use tensorlift_graph::{Dim, Graph, Movement, Stride, flatten_index, unflatten_index};

fn dims(numbers: &[usize]) -> Vec<Dim> {
    numbers.iter().map(|&number| number.into()).collect()
}

/// Every index of `shape`, in row-major order.
fn indices(shape: &[usize]) -> Vec<Vec<usize>> {
    shape.iter().fold(vec![Vec::new()], |prefixes, &extent| {
        let extend =
            |prefix: Vec<usize>| (0..extent).map(move |last| [&prefix[..], &[last]].concat());
        prefixes.into_iter().flat_map(extend).collect()
    })
}

/// Multiplies each factor into the axis that it is assigned to.
fn group(factors: &[Dim], axes: &[usize], rank: usize) -> Vec<Dim> {
    let mut shape = vec![Dim::ONE; rank];
    for (factor, axis) in factors.iter().zip(axes) {
        shape[axis % rank] = &shape[axis % rank] * factor;
    }
    shape
}

proptest! {
    #![proptest_config(crate::config(300))]

    #[test]
    fn reshapes_keep_row_major_order(
        factors in prop::collection::vec((1_usize..4, any::<bool>()), 0..5),
        axes in prop::array::uniform2(prop::array::uniform4(0_usize..12)),
        ranks in prop::array::uniform2(1_usize..5),
    ) {
        let (mut graph, mut values) = (Graph::default(), Vec::new());
        let factors: Vec<Dim> = factors.into_iter().map(|(value, symbolic)| {
            if !symbolic {
                return value.into();
            }
            values.push(value as i64);
            (&graph.extent_symbol("n")).into()
        }).collect();
        let [source, target] = [0, 1].map(|side| group(&factors, &axes[side], ranks[side]));
        let index: Vec<Dim> = target.iter().map(|extent| (&graph.symbol("i", 0, extent - 1)).into()).collect();
        let moved = Movement::Reshape(target.clone()).source_index(&source, &index);
        let at = |dims: &[Dim], index: &[usize]| -> Vec<usize> {
            let all: Vec<i64> = values.iter().copied().chain(index.iter().map(|&i| i as i64)).collect();
            dims.iter().map(|dim| dim.evaluate(&|symbol| Some(all[symbol.id() as usize])).unwrap() as usize).collect()
        };
        for (from, to) in indices(&at(&source, &[])).into_iter().zip(indices(&at(&target, &[]))) {
            prop_assert_eq!(at(&moved, &to), from, "{:?} from {:?} to {:?}", moved, source, target);
        }
    }

    #[test]
    fn flattening_counts(shape in prop::collection::vec(1_usize..4, 0..4)) {
        for (position, index) in indices(&shape).iter().enumerate() {
            prop_assert_eq!(flatten_index(&dims(index), &dims(&shape)), Dim::from(position));
            prop_assert_eq!(unflatten_index(&position.into(), &dims(&shape)), dims(index));
        }
    }
}

#[test]
fn permutes_move_axes_and_invert() {
    let (source, permute) = (dims(&[2, 3, 4]), Movement::Permute(vec![2, 0, 1]));
    assert_eq!(permute.shape(&source), dims(&[4, 2, 3]));
    assert_eq!(
        permute.source_index(&source, &dims(&[3, 1, 2])),
        dims(&[1, 2, 3])
    );
    assert_eq!(
        permute.inverse(&source),
        Some(Movement::Permute(vec![1, 2, 0]))
    );
}

#[test]
fn slices_step_from_their_start() {
    let backward = Stride {
        start: 8.into(),
        step: (-3).into(),
        extent: 3.into(),
    };
    let slice = Movement::Slice(vec![Stride::range(2, 4), backward]);
    assert_eq!(
        slice.source_index(&dims(&[9, 9]), &dims(&[1, 2])),
        dims(&[3, 2])
    );
}

#[test]
fn a_symbolic_extent_broadcasts_only_when_it_is_one() {
    let mut graph = Graph::default();
    let n = graph.extent_symbol("n");
    let moved =
        Movement::Broadcast(dims(&[5, 5])).source_index(&[(&n).into(), 1.into()], &dims(&[3, 3]));
    for (extent, expected) in [(1, 0), (5, 3)] {
        assert_eq!(moved[0].with(&n, &extent.into()), expected);
    }
    assert_eq!(moved[1], 0);
}
