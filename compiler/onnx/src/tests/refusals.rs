//! Each way in which a model's structure is refused.

use expect_test::expect;

use super::*;
use crate::{MAX_NESTING, MAX_NODES};

fn of_x(nodes: impl IntoIterator<Item = NodeProto>) -> ModelProto {
    model(graph(&["x: f32 batch 3"], nodes, &["y"]))
}

#[test]
fn names_must_be_defined_once_and_without_cycles() {
    refused(
        &of_x([node("Add x ghost -> y")]),
        expect![[r#"
        invalid model: node `y` (Add, opset 18): nothing defines `ghost`
          `x`: f32[batch, 3]"#]],
    );
    refused(&of_x([]), expect!["invalid model: nothing defines `y`"]);
    refused(
        &of_x([node("Relu x -> y"), node("Neg x -> y")]),
        expect!["invalid model: `y` is computed twice"],
    );
    refused(
        &of_x([node("Neg w -> x"), node("Relu x -> y"), node("Neg x -> w")]),
        expect!["invalid model: the graph has a cycle: node `x` depends on its own output"],
    );
    refused(
        &of_x([node("Add x y -> y")]),
        expect!["invalid model: the graph has a cycle: node `y` depends on its own output"],
    );
    refused(
        &model(graph(&["x: f32"], [], &[])),
        expect!["invalid model: it has no outputs"],
    );
}

#[test]
fn a_cycle_through_a_capture_is_found() {
    let branch = || graph(&[], [], &["y"]);
    refused(
        &model(graph(
            &["c: bool"],
            [node("If c -> y").branches(branch(), branch())],
            &["y"],
        )),
        expect!["invalid model: the graph has a cycle: node `y` depends on its own output"],
    );
}

#[test]
fn unsupported_operators_are_listed_at_once() {
    let foreign = |text| NodeProto {
        domain: "org.example".into(),
        ..node(text)
    };
    let branch = || graph(&[], [node("Hidden x -> inner")], &["inner"]);
    let nodes = [
        foreign("Warp x -> a"),
        foreign("Warp a -> b"),
        foreign("Warp b -> c"),
        foreign("Warp c -> d"),
        node("If d -> e").branches(branch(), graph(&[], [], &["x"])),
        // This operator came at a later opset.
        node("Gelu e -> y"),
        node("Unneeded x -> dead"),
    ];
    refused(
        &of_x(nodes),
        expect![[r#"
        unsupported model: 3 operators are not supported
          Gelu (ai.onnx, opset 18) at `y`
          Hidden (ai.onnx, opset 18) at `inner`
          Warp (org.example) at `a`, `b`, `c`, and 1 more"#]],
    );
}

#[test]
fn nothing_in_a_node_is_ignored() {
    refused(
        &of_x([node("Relu x -> y").float("leak", 0.1)]),
        expect![[r#"
        unsupported model: node `y` (Relu, opset 18): the attribute `leak` is not supported
          `x`: f32[batch, 3]"#]],
    );
    refused(
        &of_x([node("Relu x x -> y")]),
        expect![[r#"
        unsupported model: node `y` (Relu, opset 18): input 1 is not supported
          `x`: f32[batch, 3]
          `x`: f32[batch, 3]"#]],
    );
    refused(
        &of_x([node("Relu x -> spare y")]),
        expect![[r#"
        invalid model: node `spare` (Relu, opset 18): the operator has no output 1 here
          `x`: f32[batch, 3]"#]],
    );
    refused(
        &of_x([node("Add x _ -> y")]),
        expect![[r#"
        invalid model: node `y` (Add, opset 18): input 1 is missing
          `x`: f32[batch, 3]"#]],
    );
    refused(
        &of_x([node("Concat x x -> y")]),
        expect![[r#"
        invalid model: node `y` (Concat, opset 18): the attribute `axis` is missing
          `x`: f32[batch, 3]
          `x`: f32[batch, 3]"#]],
    );
    refused(
        &of_x([node("Softmax x -> y").float("axis", 1.0)]),
        expect![[r#"
            invalid model: node `y` (Softmax, opset 18): the attribute `axis` must be an integer
              `x`: f32[batch, 3]"#]],
    );
}

#[test]
fn a_shape_error_lists_the_operands() {
    let product = NodeProto {
        name: "encoder/fc1".into(),
        ..node("MatMul hidden weight -> y")
    };
    refused(
        &model(graph(
            &["hidden: f32 batch 128 768", "weight: f32 3072 768"],
            [product],
            &["y"],
        )),
        expect![[r#"
            invalid model: node `encoder/fc1` (MatMul, opset 18): contracted axes must have equal extents, found 768 and 3072
              `hidden`: f32[batch, 128, 768]
              `weight`: f32[3072, 768]"#]],
    );
}

#[test]
fn control_characters_in_names_are_escaped() {
    let relu = NodeProto {
        input: vec!["a\n\u{1b}[2J".into()],
        ..node("Relu -> y")
    };
    refused(
        &of_x([relu]),
        expect![[r#"invalid model: node `y` (Relu, opset 18): nothing defines `a\n\u{1b}[2J`"#]],
    );
}

#[test]
fn opsets_must_be_known() {
    let mut model = of_x([node("Relu x -> y")]);
    model.opset_import[0].version = 30;
    refused(
        &model,
        expect!["unsupported model: it uses opset 30 of ai.onnx, and the newest known is 29"],
    );
    model.opset_import[0].domain = "org.example".into();
    refused(
        &model,
        expect!["invalid model: the file is truncated, or names no opset for ai.onnx"],
    );
}

#[test]
fn ports_must_be_tensors_of_numbers() {
    let mut model = of_x([node("SequenceConstruct x -> y")]);
    refused(
        &model,
        expect![
            "unsupported model: output `y` is a sequence or an optional, and outputs must be tensors"
        ],
    );
    let mut retyped = |tensor| {
        model.graph.as_mut().unwrap().input[0].ty = Some(TypeProto {
            tensor,
            ..Default::default()
        });
        model.clone()
    };
    refused(
        &retyped(None),
        expect![
            "unsupported model: input `x`: it is a map, an optional or sparse, and inputs must be tensors"
        ],
    );
    refused(
        &retyped(Some(TensorType {
            elem_type: 8,
            shape: None,
        })),
        expect!["unsupported model: input `x`: string tensors are not supported"],
    );
    refused(
        &retyped(Some(TensorType {
            elem_type: 1,
            shape: None,
        })),
        expect![
            "unsupported model: input `x`: its rank is not declared; give its shape with --shape"
        ],
    );
}

#[test]
fn sizes_must_fit_their_data() {
    refused(
        &holding(stored("w", &[2, 3], &[1.0; 5])),
        expect![
            "invalid model: initializer `w`: f32[2, 3] needs 24 bytes of data, but there are 20"
        ],
    );
    refused(
        &holding(stored("w", &[1 << 40], &[1.0])),
        expect![
            "invalid model: initializer `w`: f32[1099511627776] needs 4398046511104 bytes of data, but there are 4"
        ],
    );
    refused(
        &holding(stored("w", &[1 << 40, 1 << 40], &[])),
        expect![
            "invalid model: initializer `w`: the shape [1099511627776, 1099511627776] is too large"
        ],
    );
    refused(
        &holding(stored("w", &[-1], &[])),
        expect!["invalid model: initializer `w`: the shape [-1] has a negative extent"],
    );
    refused(
        &holding(stored("w", &[1; 33], &[1.0])),
        expect!["unsupported model: initializer `w`: it has 33 axes, and the limit is 32"],
    );
}

#[test]
fn a_branch_that_does_not_fit_fails_only_when_taken() {
    let (bad, good) = (
        graph(&[], [node("Add x z -> sum")], &["sum"]),
        graph(&[], [], &["x"]),
    );
    let choose = |then, otherwise| {
        model(graph(
            &["c: bool", "x: f32 2", "z: f32 3"],
            [node("If c -> y").branches(then, otherwise)],
            &["y"],
        ))
    };
    let imported = import(&choose(bad.clone(), good), &Options::default()).unwrap();
    let inputs = |taken| [Array::scalar(taken), vector(&[1.0, 2.0]), vector(&[0.0; 3])];
    assert_eq!(run(&imported, &inputs(false)), [vector(&[1.0, 2.0])]);
    let failure = tensorlift_interpreter::interpret(&imported, &inputs(true)).unwrap_err();
    expect![[r#"
        y: invalid model: node `sum` (Add, opset 18): the shapes [[2], [3]] do not broadcast
          `x`: f32[2]
          `z`: f32[3]"#]]
    .assert_eq(&failure.to_string());
    refused(
        &choose(bad.clone(), bad),
        expect![[r#"
        invalid model: node `y` (If, opset 18): node `sum` (Add, opset 18): the shapes [[2], [3]] do not broadcast
          `x`: f32[2]
          `z`: f32[3]"#]],
    );
}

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
    let list = |name: &str, value: i64| {
        node(&format!("Constant -> {name}")).with(
            "value_ints",
            AttributeProto {
                ints: vec![value],
                ..Default::default()
            },
        )
    };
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
