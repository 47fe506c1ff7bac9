//! Random numbers, against TensorFlow's outputs in `rng_vectors.json`.

use serde_json::Value as Json;
use tensorlift::builder::{Algorithm, Builder, Dim, Rng, Tensor};
use tensorlift::{Array, DType, Graph, Pool};

use crate::support::{Engine, Feed, assert_within, build, numbers, vector};

fn dtype(name: &Json) -> DType {
    *DType::ALL
        .iter()
        .find(|dtype| *name == dtype.name())
        .unwrap()
}

fn words(list: &Json) -> impl Iterator<Item = u64> {
    list.as_array()
        .unwrap()
        .iter()
        .map(|word| u64::from_str_radix(word.as_str().unwrap(), 16).unwrap())
}

fn state(list: &Json) -> Array {
    vector(&words(list).map(|word| word as i64).collect::<Vec<_>>())
}

fn integer(number: &Json) -> u64 {
    number
        .as_u64()
        .unwrap_or_else(|| number.as_i64().unwrap() as u64)
}

fn parameter<'g>(g: &'g Builder, value: &Json, dtype: DType) -> Tensor<'g> {
    match value {
        Json::Array(items) => g.stack(
            &items
                .iter()
                .map(|item| parameter(g, item, dtype))
                .collect::<Vec<_>>(),
            0,
        ),
        number if dtype.is_float() => g.constant_as(number.as_f64().unwrap(), dtype),
        number => g.constant(Array::from_bits(dtype, &[], [integer(number)]).unwrap()),
    }
}

/// The graph of a case. It takes a tensor only for its shape.
fn draw(case: &Json, model: &Array, feed: Feed) -> Graph {
    let graph = build(std::slice::from_ref(model), feed, &|g, inputs| {
        let algorithm = if case["algorithm"] == "philox" {
            Algorithm::Philox
        } else {
            Algorithm::ThreeFry
        };
        let (rng, shape): (_, Vec<Dim>) = (
            Rng::new(algorithm, g.state("state", state(&case["state"]))),
            inputs[0].shape(),
        );
        let (result, given) = (
            || dtype(&case["dtype"]),
            |name: &str, dtype| parameter(g, &case[name], dtype),
        );
        vec![match case["op"].as_str().unwrap() {
            "StatefulUniform" => rng.uniform(shape, result()),
            "StatefulUniformFullInt" => rng.uniform_full_int(shape, result()),
            "StatefulUniformInt" => {
                rng.uniform_int(shape, given("minval", result()), given("maxval", result()))
            }
            "StatefulStandardNormalV2" => rng.normal(shape, result()),
            "StatefulTruncatedNormal" => rng.truncated_normal(shape, result()),
            "StatefulRandomBinomial" => rng.binomial(
                shape,
                given("counts", dtype(&case["param_dtype"])),
                given("probs", dtype(&case["param_dtype"])),
                result(),
            ),
            "RngReadAndSkip" => rng.read_and_skip(given("delta", DType::U64)),
            name => {
                assert_eq!(name, "RngSkip");
                rng.skip(given("delta", DType::I64));
                return Vec::new();
            }
        }]
    });
    graph.unwrap_or_else(|error| panic!("{error}"))
}

fn check_call(case: &Json, call: &Json, found: &Array, shape: &[usize], context: &str) {
    let (dtype, shape) = case
        .get("dtype")
        .map_or((DType::I64, &[3][..]), |name| (dtype(name), shape));
    let bits: Vec<u64> = match call.get("bits") {
        Some(bits) => words(bits).collect(),
        None => call["values"]
            .as_array()
            .unwrap()
            .iter()
            .map(integer)
            .collect(),
    };
    let expected = Array::from_bits(dtype, shape, bits).unwrap();
    if !case["op"].as_str().unwrap().contains("Normal") {
        return assert_eq!(*found, expected, "{context}");
    }
    let tolerance = match dtype {
        DType::F64 => 1e-14,
        DType::F32 => 2e-6,
        DType::F16 => 2f64.powi(-10),
        _ => 2f64.powi(-7),
    };
    assert_within(found, &expected, tolerance, context);
}

fn check_vectors(feed: Feed) {
    let file: Json = serde_json::from_str(include_str!("rng_vectors.json")).unwrap();
    let cases = file["cases"].as_array().unwrap();
    assert_eq!(cases.len(), 180);
    for (number, case) in cases.iter().enumerate() {
        let shape: Vec<usize> = case
            .get("shape")
            .map(|shape| serde_json::from_value(shape.clone()).unwrap())
            .unwrap_or_default();
        let model = Array::new(&shape, vec![false; shape.iter().product()]).unwrap();
        let mut engines = Engine::both(&draw(case, &model, feed));
        if let Engine::Compiled(session) = &engines[1] {
            let threaded = session.model().session_with(Pool::new(3)).unwrap();
            engines.push(Engine::Compiled(Box::new(threaded)));
        }
        for mut engine in engines {
            let context = format!("case {number}, {}, {}", case["op"], engine.name());
            for call in case["calls"].as_array().unwrap() {
                let outputs = engine.run(std::slice::from_ref(&model));
                outputs
                    .iter()
                    .for_each(|found| check_call(case, call, found, &shape, &context));
                assert_eq!(
                    engine.state("state"),
                    state(&call["state_after"]),
                    "{context}"
                );
            }
        }
    }
}

#[test]
fn tensorflow_vectors() {
    check_vectors(Feed::Sized);
}

#[test]
fn tensorflow_vectors_with_unknown_extents() {
    check_vectors(Feed::Symbolic);
}

#[test]
fn large_draws_do_not_depend_on_the_thread_count() {
    let graph = build(
        &[],
        Feed::Sized,
        body!(
            |g| [Algorithm::Philox, Algorithm::ThreeFry].map(|algorithm| {
                let rng = Rng::new(
                    algorithm,
                    g.state(&format!("{algorithm:?}"), vector(&[-7i64, 0, 9])),
                );
                [
                    rng.normal(300_001, DType::F32),
                    rng.truncated_normal(100_000, DType::F32),
                    rng.uniform_full_int([301, 997], DType::U64),
                ]
            })
        ),
    )
    .unwrap();
    let alone = Engine::compiled(&graph, 1).run(&[]);
    for threads in [2, 5] {
        assert!(
            Engine::compiled(&graph, threads).run(&[]) == alone,
            "{threads} threads"
        );
    }
    let normals = numbers(&alone[0]);
    let moment =
        |power| normals.iter().map(|value| value.powi(power)).sum::<f64>() / normals.len() as f64;
    assert!(moment(1).abs() < 0.01 && (moment(2) - 1.0).abs() < 0.01);
}

/// The first uniforms that TensorFlow draws from a zero state.
const FIRST: [f32; 4] = [0.31179297, 0.8263413, 0.6849456, 0.006709099];

#[test]
fn a_tagged_state_keeps_its_other_words() {
    let graph = build(
        &[],
        Feed::Sized,
        body!(
            |g| Rng::tagged(g.state("state", vector(&[3i64, 0, 0, 0, 77]))).uniform(4, DType::F32)
        ),
    )
    .unwrap();
    for mut engine in Engine::both(&graph) {
        assert_eq!(engine.run(&[]), [vector(&FIRST)]);
        assert_eq!(engine.state("state"), vector(&[3i64, 1024, 0, 0, 77]));
    }
}

#[test]
fn scaled_draws_and_dropout() {
    let expected = [
        vector(&FIRST.map(|u| 2.0 + 3.0 * u)),
        vector(&[1.0 - 2.0 * 1.3544159f32]),
        vector(&[0f32, 4.0, 6.0, 0.0]),
    ];
    crate::support::check_against(
        &[vector(&[1f32, 2.0, 3.0, 4.0])],
        &expected,
        Feed::Symbolic,
        body!(|g, x| {
            g.set_seed(0);
            [
                g.random_uniform(4, 2, 5, Some(g.seeded_rng("a", 0))),
                g.random_normal(1, 1, 2, Some(g.seeded_rng("b", 0))),
                x.dropout(0.5, None),
            ]
        }),
    );
}

#[test]
fn entropy_differs_between_draws_runs_and_instances() {
    let graph = build(
        &[],
        Feed::Sized,
        body!(|g| {
            [
                g.non_deterministic_ints(4, DType::I32),
                g.non_deterministic_ints(4, DType::I32),
                g.random_uniform(8, 0, 1, None),
            ]
        }),
    )
    .unwrap();
    let mut seen = std::collections::HashSet::new();
    for mut engine in Engine::both(&graph).into_iter().chain(Engine::both(&graph)) {
        assert!(
            [engine.run(&[]), engine.run(&[])]
                .concat()
                .into_iter()
                .all(|draw| seen.insert(
                    numbers(&draw)
                        .iter()
                        .map(|x| x.to_bits())
                        .collect::<Vec<_>>()
                ))
        );
    }
}

#[test]
fn a_generator_made_before_an_entry_point_is_seeded_in_it() {
    let g = Builder::new();
    let rng = g.rng();
    g.entry("draw");
    g.output("bits", rng.uniform_full_int(2, DType::U64));
    let graph = g.finish().unwrap();
    assert_eq!(graph.entries.len(), 1);
    let draws: Vec<_> = Engine::both(&graph)
        .iter_mut()
        .map(|engine| engine.call("draw", &[]).unwrap())
        .collect();
    assert_ne!(draws[0], draws[1]);
}

#[test]
fn an_unused_draw_advances_and_a_refused_one_does_not() {
    let graph = build(
        &[Array::scalar(0i64)],
        Feed::Sized,
        body!(|g, max| _ = g.seeded_rng("state", 0).uniform_int(2, 0, max)),
    )
    .unwrap();
    for mut engine in Engine::both(&graph) {
        assert!(
            engine
                .call("main", &[Array::scalar(0i64)])
                .unwrap_err()
                .contains("min must be less than max")
        );
        assert_eq!(engine.state("state"), vector(&[0i64; 3]));
        engine.run(&[Array::scalar(5i64)]);
        assert_eq!(engine.state("state"), vector(&[512i64, 0, 0]));
    }
}

#[test]
fn binomials_of_degenerate_parameters() {
    let inputs = [
        vector(&[0.0, 5.0, 5.0, f64::NAN, f64::NAN]),
        vector(&[f64::NAN, 0.0, 1.5, 0.5, -1.0]),
    ];
    let expected = [vector(&[0.0, 0.0, 5.0, f64::NAN, 0.0])];
    crate::support::check_against(
        &inputs,
        &expected,
        Feed::Sized,
        body!(|g, n, p| g.seeded_rng("state", 1).binomial(5, n, p, DType::F64)),
    );
}
