//! Models that pass a limit, or would swell without one.

use expect_test::expect;
use tensorlift_graph::Op;

use super::*;
use crate::{MAX_NESTING, MAX_NODES};

#[test]
fn nesting_is_limited() {
    let nested = |depth: usize| {
        let wrap = |inner, _| {
            graph(
                &[],
                [node("If c -> y").branches(inner, graph(&[], [], &["c"]))],
                &["y"],
            )
        };
        let outer = (0..depth).fold(graph(&[], [], &["c"]), wrap);
        model(GraphProto {
            input: vec![input("c: bool")],
            ..outer
        })
    };
    let deepest = import(&nested(MAX_NESTING), &Options::default()).unwrap();
    assert_eq!(run(&deepest, &[Array::scalar(true)]), [Array::scalar(true)]);
    refused(
        &nested(MAX_NESTING + 1),
        expect!["unsupported model: subgraphs and functions nest more than 24 deep"],
    );
}

/// Function `level` calls the one below it twice, and the lowest calls `bottom`.
fn doubling_functions(levels: usize, bottom: &str) -> ModelProto {
    let call = |name: &str, text: &str| NodeProto {
        op_type: name.into(),
        ..node(text)
    };
    let function = |level: usize| {
        let below = if level == 0 {
            bottom.into()
        } else {
            format!("F{}", level - 1)
        };
        let node = vec![call(&below, "F x -> t"), call(&below, "F t -> y")];
        FunctionProto {
            name: format!("F{level}"),
            input: vec!["x".into()],
            output: vec!["y".into()],
            node,
            ..Default::default()
        }
    };
    ModelProto {
        functions: (0..levels).map(function).collect(),
        ..of_x([call(&format!("F{}", levels - 1), "F x -> y")])
    }
}

#[test]
fn functions_cannot_recurse_or_explode() {
    import(&doubling_functions(3, "Neg"), &Options::default()).unwrap();
    refused(
        &doubling_functions(3, "F2"),
        expect!["unsupported model: subgraphs and functions nest more than 24 deep"],
    );
    refused(
        &doubling_functions(23, "Neg"),
        expect!["unsupported model: it has more than 500000 nodes"],
    );
}

#[test]
fn the_node_count_is_limited_before_decoding() {
    // A graph of empty nodes, which take two bytes each.
    let nodes = [0x0a, 0].repeat(MAX_NODES + 1);
    let mut file = vec![0x3a];
    prost::encode_length_delimiter(nodes.len(), &mut file).unwrap();
    file.extend(nodes);
    expect!["unsupported model: it has more than 500000 nodes"]
        .assert_eq(&Model::from_bytes(file).err().unwrap().to_string());
}

#[test]
fn a_long_unsorted_chain_needs_no_stack() {
    const LENGTH: usize = 20_001;
    let nodes = (0..LENGTH)
        .rev()
        .map(|step| node(&format!("Neg v{step} -> v{}", step + 1)));
    let chain = model(graph(&["v0: f32 1"], nodes, &[&format!("v{LENGTH}")]));
    assert_eq!(
        run(
            &import(&chain, &Options::default()).unwrap(),
            &[vector(&[2.0])]
        ),
        [vector(&[-2.0])]
    );
}

#[test]
fn loops_that_each_need_a_second_translation_are_limited() {
    let wrap = |inner: NodeProto, _| {
        let body = graph(
            &["i: i64", "go: bool"],
            [node("And c y -> more"), inner],
            &["more", "more"],
        );
        let body = AttributeProto {
            g: Some(Box::new(GraphProto {
                input: [body.input, vec![input("v: bool")]].concat(),
                ..body
            })),
            ..Default::default()
        };
        node("Loop count yes c -> y").with("body", body)
    };
    let nested = |depth: usize| {
        let constants = [
            node("Constant -> count").int("value_int", 1),
            node("Cast count -> yes").int("to", 9),
        ];
        let outer = (0..depth).fold(node("Identity c -> y"), wrap);
        import(
            &model(graph(
                &["c: bool"],
                constants.into_iter().chain([outer]),
                &["y"],
            )),
            &Options::default(),
        )
    };
    assert_eq!(
        run(&nested(4).unwrap(), &[Array::scalar(true)]),
        [Array::scalar(true)]
    );
    let error = nested(20).unwrap_err().to_string();
    assert!(error.contains("expand to too many nodes"), "{error}");
}

#[test]
fn extents_stay_short_along_a_chain() {
    // Each step keeps all elements but the first, by an extent that mentions the previous one twice.
    const LENGTH: usize = 60;
    let list = |name, value| node(&format!("Constant -> {name}")).ints("value_ints", vec![value]);
    let steps = (0..LENGTH).map(|step| node(&format!("Slice v{step} one end -> v{}", step + 1)));
    let nodes = steps.chain([list("one", 1), list("end", i64::MAX)]);
    let chain = import(
        &model(graph(&["v0: f32 n"], nodes, &[&format!("v{LENGTH}")])),
        &Options::default(),
    )
    .unwrap();
    let counting: Vec<f32> = (0..62_u8).map(f32::from).collect();
    assert_eq!(run(&chain, &[vector(&counting)]), [vector(&[60.0, 61.0])]);
    assert_eq!(run(&chain, &[vector(&counting[..5])]), [vector(&[])]);
}

#[test]
fn packed_lists_count_as_what_they_decode_to() {
    let field = |tag: u8, contents: Vec<u8>| {
        let mut field = vec![tag << 3 | 2];
        prost::encode_length_delimiter(contents.len(), &mut field).unwrap();
        [field, contents].concat()
    };
    // The extents of an initializer.
    let file = field(7, field(5, field(1, vec![1; (1 << 26) + 1])));
    expect!["unsupported model: its structure takes more than 512 MiB, weights aside"]
        .assert_eq(&Model::from_bytes(file).err().unwrap().to_string());
}

#[test]
fn a_rank_from_a_long_list_is_refused_briefly() {
    let inputs = ["x: f32 1", "shape: i64 5000"];
    refused(
        &model(graph(&inputs, [node("Reshape x shape -> y")], &["y"])),
        expect![[r#"
            invalid model: node `y` (Reshape, opset 18): a tensor may have at most 32 axes, found 5000
              `x`: f32[1]
              `shape`: i64[5000]"#]],
    );
}

/// An input with this many unknown extents.
fn unknown(rank: usize) -> String {
    String::from("x: f32") + &String::from_iter((0..rank).map(|axis| format!(" n{axis}")))
}

#[test]
fn sizes_of_many_padded_axes_stay_short() {
    let pads = node("Constant -> pads").ints("value_ints", vec![1; 20]);
    let flat = node("Flatten wide -> y").int("axis", 0);
    let nodes = [pads, node("Pad x pads -> wide"), flat];
    let padded = model(graph(&[&unknown(10)], nodes, &["y"]));
    let graph = import(&padded, &Options::default()).unwrap();
    assert!(
        graph
            .values()
            .all(|value| graph.ty(value).size().term_count() <= 64)
    );
    let outputs = run(&graph, &[vector(&[7.0]).reshape(&[1; 10]).unwrap()]);
    let elements = outputs[0].values::<f32>().unwrap();
    assert_eq!((elements.len(), elements[59_049 / 2]), (59_049, 7.0));
}

#[test]
fn a_size_of_too_many_terms_is_refused() {
    let pool = node("MaxPool x -> y").ints("kernel_shape", vec![3; 24]);
    let pool = pool.ints("pads", vec![1; 48]);
    let pooled = model(graph(&[&unknown(26)], [pool], &["y"]));
    let error = import(&pooled, &Options::default())
        .unwrap_err()
        .to_string();
    assert!(error.contains("at most 16384 terms"), "{error}");
}

#[test]
fn folding_stops_before_it_outgrows_the_weights() {
    const LENGTH: usize = 301;
    let ones = [1.0; 1024];
    let doublings = (0..6).map(|step| node(&format!("Concat v{step} v{step} -> v{}", step + 1)));
    let negations = (6..6 + LENGTH).map(|step| node(&format!("Neg v{step} -> v{}", step + 1)));
    let nodes = doublings.map(|node| node.int("axis", 0)).chain(negations);
    let chain = model(GraphProto {
        initializer: vec![stored("v0", &[1024], &ones)],
        ..graph(&[], nodes, &[&format!("v{}", 6 + LENGTH)])
    });
    let graph = import(&chain, &Options::default()).unwrap();
    let stored = graph.values().map(|value| match &graph[value].op {
        Op::Constant(array) => array.bytes().len(),
        _ => 0,
    });
    assert!(stored.sum::<usize>() < 17 << 20);
    assert_eq!(run(&graph, &[]), [vector(&vec![-1.0; 1 << 16])]);
}
