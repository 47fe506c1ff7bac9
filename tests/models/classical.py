"""Check each operator of the domain ai.onnx.ml."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx
from folders import Case, main, noise, session, single_node

node = partial(single_node, domain="ai.onnx.ml", version=3)
classifier = partial(node, outputs=(0, 1))

MODES = ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"]
SPECIAL = [-np.inf, -1, 0, 0.5, 1, np.inf]
"""Thresholds that samples hit exactly."""


def floats(count: int, seed: int = 0) -> list[float]:
    return [float(number) for number in noise(count, seed=seed)]


def samples(count: int, dtype: Any = np.float32) -> np.ndarray:
    values = [*SPECIAL, -0.0, np.nan, -2, 0.7, np.nextafter(np.float32(1), 0), 3]
    return np.random.default_rng(0).choice(values, (count, 4)).astype(dtype)


def forest(
    prefix: str, scored: list[list[int]], depth: int, modes: int = 6, positive: bool = False
) -> dict[str, Any]:
    """Lopsided trees, each with weights for one list of targets. The first is a lone leaf."""
    random, nodes, weights = np.random.default_rng(depth), [], []
    for tree, targets in enumerate(scored):
        depths = [0]
        for number, level in enumerate(depths):
            grows = number % 2 or number == 0 or (level < 5 and random.random() < 0.7)
            if tree and level < depth and grows and len(depths) < 8 * depth:
                mode, children = (
                    f"BRANCH_{random.choice(MODES[:modes])}",
                    [len(depths), len(depths) + 1],
                )
                depths += [level + 1] * 2
            else:
                mode, children = "LEAF", [0, 0]
                drawn = random.uniform(0 if positive else -1, 1, len(targets)) / len(scored)
                weights += [(tree, number, *pair) for pair in zip(targets, drawn, strict=True)]
            test = int(random.integers(4)), float(random.choice(SPECIAL)), int(random.integers(2))
            nodes.append((tree, number, mode, *children, *test))
    names = (
        "treeids nodeids modes truenodeids falsenodeids featureids values missing_value_tracks_true"
    )
    columns = [f"nodes_{name}" for name in names.split()]
    columns += [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    return dict(zip(columns, [*zip(*nodes, strict=True), *zip(*weights, strict=True)], strict=True))


def staircase(steps: int, last: int) -> Case:
    """One long chain of tests, at each of which some sample leaves. The node `last` ends it."""
    branches, leaves = range(steps), range(steps, 2 * steps + 1)
    return node(
        "TreeEnsembleRegressor",
        [np.arange(-1, steps + 1, dtype=np.float32)[:, None]],
        n_targets=1,
        nodes_treeids=[0] * leaves.stop,
        nodes_featureids=[0] * leaves.stop,
        nodes_nodeids=range(leaves.stop),
        nodes_modes=["BRANCH_LEQ"] * steps + ["LEAF"] * len(leaves),
        nodes_values=[float(number) for number in range(leaves.stop)],
        nodes_truenodeids=[*leaves[:-1], *[0] * len(leaves)],
        nodes_falsenodeids=[*branches[1:], last, *[0] * len(leaves)],
        target_treeids=[0] * len(leaves),
        target_ids=[0] * len(leaves),
        target_nodeids=leaves,
        target_weights=floats(len(leaves)),
    )


def trees(count: int) -> dict[str, Case]:
    regressor = partial(node, "TreeEnsembleRegressor", [samples(count)])
    classify = partial(classifier, "TreeEnsembleClassifier", [samples(count)])
    mixed, by_turns = [[0, 2], [1], [0, 1, 2], [2]] * 3, [[0], [1], [2]] * 3 + [[1]]
    precise = forest("target", [[0]] * 20, 4)
    nudged = np.array(precise.pop("nodes_values")) - 1e-12
    precise["nodes_values_as_tensor"] = onnx.numpy_helper.from_array(nudged)
    precise["target_weights_as_tensor"] = onnx.numpy_helper.from_array(
        np.array(precise.pop("target_weights"))
    )
    named = classify(classlabels_int64s=[0, 1, 2], **forest("class", [[0, 1, 2]] * 5, 3))
    return {
        **{
            f"trees_{function.lower()}": regressor(
                n_targets=4,
                aggregate_function=function,
                base_values=[*floats(3), 0.0],
                **forest("target", mixed, 6),
            )
            for function in ("SUM", "AVERAGE", "MIN", "MAX")
        },
        "trees_one_target": regressor(n_targets=1, **forest("target", [[0]] * 70, 12)),
        "trees_one_mode": regressor(n_targets=1, **forest("target", [[0]] * 9, 5, modes=1)),
        "trees_only_leaves": regressor(n_targets=2, **forest("target", [[0], [0, 1]], 0)),
        "trees_double": node(
            "TreeEnsembleRegressor", [samples(count, np.float64)], n_targets=1, **precise
        ),
        "trees_deep": staircase(101, 202),
        "trees_cycle": replace(staircase(5, 2), message="a tree has a cycle"),
        "trees_missing_node": replace(staircase(5, 11), message="tree 0 has no node 11"),
        "trees_missing_target": replace(
            regressor(n_targets=2, **forest("target", mixed, 1)),
            message="for target 2, and there are 2",
        ),
        "trees_missing_feature": replace(
            node(
                "TreeEnsembleRegressor", [samples(count)[:, :3]], **forest("target", [[0]] * 9, 5)
            ),
            message="the trees read 4 features",
        ),
        "trees_boosted": classify(
            classlabels_int64s=[7, 3, 5],
            post_transform="SOFTMAX",
            base_values=floats(3),
            **forest("class", by_turns, 4),
        ),
        "trees_binary_votes": classify(
            classlabels_int64s=[4, 9], **forest("class", [[0]] * 9, 4, positive=True)
        ),
        "trees_binary_margin": classify(classlabels_int64s=[4, 9], **forest("class", [[0]] * 9, 4)),
        "trees_binary_logistic": classify(
            classlabels_int64s=[4, 9],
            post_transform="LOGISTIC",
            base_values=[0.1],
            **forest("class", [[0]] * 9, 4),
        ),
        "trees_string_labels": replace(
            classify(classlabels_strings=["a", "b", "c"], **forest("class", [[0, 1, 2]] * 5, 3)),
            expected=session(named.model).run(None, named.calls[0]),
        ),
    }


def linear() -> dict[str, Case]:
    x = [noise(40, 4)]
    three: dict[str, Any] = {"coefficients": floats(12), "intercepts": floats(3)}
    one = {"coefficients": floats(4), "intercepts": [0.3], "classlabels_ints": [5, 2]}
    radial = {"kernel_type": "RBF", "kernel_params": [0.3, 0.0, 3.0], "support_vectors": floats(28)}
    machine = partial(classifier, "SVMClassifier", x, **radial)
    four = {
        "classlabels_ints": [1, 2, 3, 4],
        "vectors_per_class": [2, 1, 3, 1],
        "coefficients": floats(21),
        "rho": floats(6),
    }
    regression = partial(
        node, "SVMRegressor", x, **radial, n_supports=7, coefficients=floats(7), rho=[0.1]
    )
    return {
        **{
            f"linear_{transform.lower()}": classifier(
                "LinearClassifier", x, classlabels_ints=[5, 2, 9], post_transform=transform, **three
            )
            for transform in ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO")
        },
        "linear_binary": classifier("LinearClassifier", x, **one),
        "linear_binary_logistic": classifier(
            "LinearClassifier", x, post_transform="LOGISTIC", **one
        ),
        "linear_regression": node("LinearRegressor", x, targets=3, **three),
        "linear_probit": node(
            "LinearRegressor",
            [x[0] / 30],
            coefficients=floats(4),
            intercepts=[0.5],
            post_transform="PROBIT",
        ),
        "svm_votes": machine(**four),
        "svm_probabilities": machine(**four, prob_a=floats(6, 1), prob_b=floats(6, 2)),
        "svm_binary": machine(
            classlabels_ints=[3, 8], vectors_per_class=[3, 4], coefficients=floats(7), rho=[0.1]
        ),
        "svm_polynomial": regression(kernel_type="POLY"),
        "svm_sigmoid": regression(kernel_type="SIGMOID"),
        "svm_one_class": regression(one_class=1),
    }


def features() -> dict[str, Case]:
    x, whole = noise(5, 4), np.array([[3, 1, 7], [0, 3, -2]])
    x[2] = 0
    return {
        **{
            f"normalizer_{norm.lower()}": node("Normalizer", [x], norm=norm)
            for norm in ("MAX", "L1", "L2")
        },
        "scaler": node("Scaler", [x], offset=floats(4), scale=floats(4, 1)),
        "scaler_integers": node("Scaler", [whole], offset=[1.5], scale=[2.0]),
        "imputer": node(
            "Imputer", [samples(30)], imputed_value_floats=floats(4), replaced_value_float=np.nan
        ),
        "imputer_integers": node(
            "Imputer", [whole], imputed_value_int64s=[9], replaced_value_int64=3
        ),
        "binarizer": node("Binarizer", [x], threshold=0.3),
        "extractor": node("ArrayFeatureExtractor", [x, np.array([[3], [0]])], fed=(0, 1)),
        "extractor_vector": node("ArrayFeatureExtractor", [x[0], np.array([3, 0, 3])], fed=(1,)),
        "vectorizer": node("FeatureVectorizer", [x, -x], inputdimensions=[6, 2]),
        "one_hot": node("OneHotEncoder", [whole], cats_int64s=[7, 3, 1]),
        "label_encoder": node(
            "LabelEncoder", [whole], keys_int64s=[3, 7], values_floats=[0.5, 2.0], default_float=9.0
        ),
        "zip_map_labels": replace(
            node("ZipMap", [x[:, :2]], classlabels_strings=["a", 'b"']), message=r'["a","b\""]'
        ),
        "zip_map": node("ZipMap", [x], classlabels_int64s=[1, 2, 3, 4]),
    }


if __name__ == "__main__":
    cases = (
        trees(300)
        | {f"{name}_few": case for name, case in trees(11).items()}
        | linear()
        | features()
    )
    main(__doc__, {name: partial(replace, case) for name, case in cases.items()})
