//! Random operators: their distributions and their seeds.

use tensorlift_interpreter::Interpreter;

use super::*;

const DRAWS: usize = 4000;

/// The mean and the variance of what a node draws from an input with these rows.
fn moments(node: NodeProto, row: &[f32]) -> (f64, f64) {
    let ratio = super::node("Constant -> ratio").float("value_float", 0.75);
    let nodes = [
        ratio,
        super::node("Cast ratio -> training").int("to", DType::Bool as i64),
        node,
    ];
    let model = model(graph(&["x: f32 rows columns"], nodes, &["y"]));
    let graph = import(
        &model,
        &Options {
            seed: Some(1),
            ..Options::default()
        },
    )
    .unwrap();
    let drawn = run(
        &graph,
        &[vector(&row.repeat(DRAWS))
            .reshape(&[DRAWS, row.len()])
            .unwrap()],
    )
    .remove(0);
    let mean = |function: &dyn Fn(f64) -> f64| {
        drawn
            .bits()
            .map(|bits| function(drawn.dtype().decode(bits)))
            .sum::<f64>()
            / DRAWS as f64
    };
    let centre = mean(&|value| value);
    (centre, mean(&|value| (value - centre).powi(2)))
}

#[test]
fn draws_have_the_stated_moments() {
    let cases: [(NodeProto, &[f32], f64, f64); 5] = [
        (
            node("RandomUniformLike x -> y")
                .float("low", 2.0)
                .float("high", 8.0),
            &[0.0],
            5.0,
            3.0,
        ),
        (
            node("RandomNormalLike x -> y")
                .float("mean", -1.0)
                .float("scale", 2.0),
            &[0.0],
            -1.0,
            4.0,
        ),
        (node("Bernoulli x -> y"), &[0.2], 0.2, 0.16),
        (
            node("Multinomial x -> y"),
            &[0.0, f32::NEG_INFINITY, 3_f32.ln()],
            1.5,
            0.75,
        ),
        (node("Dropout x ratio training -> y"), &[1.0], 1.0, 3.0),
    ];
    for (node, row, mean, variance) in cases {
        let (name, found) = (node.op_type.clone(), moments(node, row));
        let standard_error = (variance / DRAWS as f64).sqrt();
        assert!(
            (found.0 - mean).abs() < 4.0 * standard_error,
            "{name}: {found:?}"
        );
        assert!((found.1 / variance - 1.0).abs() < 0.1, "{name}: {found:?}");
    }
}

#[test]
fn a_seed_repeats_the_stream_and_the_option_overrides_it() {
    let two_runs = |own: Option<f32>, seed: Option<u64>| {
        let draw = own
            .into_iter()
            .fold(node("RandomUniformLike x -> y"), |draw, own| {
                draw.float("seed", own)
            });
        let model = model(graph(&["x: f32 8"], [draw], &["y"]));
        let mut interpreter = Interpreter::new(
            import(
                &model,
                &Options {
                    seed,
                    ..Options::default()
                },
            )
            .unwrap(),
        );
        [(); 2].map(|()| interpreter.run(0, &[vector(&[0.0; 8])]).unwrap())
    };
    let seeded = two_runs(Some(1.0), None);
    assert_ne!(seeded[0], seeded[1]);
    assert_eq!(seeded, two_runs(Some(1.0), None));
    assert_ne!(seeded, two_runs(Some(2.0), None));
    assert_ne!(two_runs(None, None), two_runs(None, None));
    assert_eq!(two_runs(Some(1.0), Some(5)), two_runs(None, Some(5)));
    assert_ne!(two_runs(None, Some(5)), two_runs(None, Some(6)));
}
