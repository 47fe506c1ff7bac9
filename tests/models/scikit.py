"""Check scikit-learn's estimators and pipelines, as skl2onnx converts them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from folders import Case, main
from skl2onnx import to_onnx
from sklearn import (
    calibration,
    cluster,
    compose,
    datasets,
    decomposition,
    ensemble,
    feature_selection,
    impute,
    linear_model,
    mixture,
    naive_bayes,
    neighbors,
    neural_network,
    preprocessing,
    svm,
    tree,
)
from sklearn.pipeline import make_pipeline

Data = tuple[np.ndarray, np.ndarray]


def classes(count: int, samples: int = 1500) -> Data:
    x, y = datasets.make_classification(
        samples, 20, n_informative=8, n_classes=count, random_state=0
    )
    return x.astype(np.float32), y * 3 + 1


def quantities(targets: int = 1, dtype: type = np.float32) -> Data:
    x, y = datasets.make_regression(1500, 20, n_targets=targets, noise=5, random_state=0)
    return x.astype(dtype), y


def with_gaps(data: Data) -> Data:
    x, y = data
    return np.where(np.random.default_rng(0).random(x.shape) < 0.1, np.float32("nan"), x), y


def with_categories(data: Data) -> Data:
    x, y = data
    x[:, :3] = np.clip(x[:, :3].round(), -1, 1)
    return x, y


def fitted(estimator: Any, data: Callable[[], Data], **options: Any) -> Case:
    """Trains on two thirds of the samples, and checks on one and on all of the others."""
    (x, y), opsets = data(), {"": 21, "ai.onnx.ml": 3}
    seeds = {name: 0 for name in estimator.get_params() if name.endswith("random_state")}
    seen = 2 * len(x) // 3
    estimator.set_params(**seeds).fit(x[:seen], y[:seen])
    model = to_onnx(estimator, x[:1], options=options or None, target_opset=opsets)
    return Case(model, [{"X": x[seen:]}, {"X": x[-1:]}])


two, five = partial(classes, 2), partial(classes, 5)
columns = compose.make_column_transformer(
    (preprocessing.OneHotEncoder(handle_unknown="ignore"), [0, 1, 2]),
    (preprocessing.RobustScaler(), list(range(3, 12))),
    (preprocessing.Binarizer(), [12, 13]),
    (preprocessing.PolynomialFeatures(), [14, 15]),
    (preprocessing.KBinsDiscretizer(encode="onehot-dense"), [16, 17]),
)
cleaned = make_pipeline(
    impute.SimpleImputer(),
    preprocessing.StandardScaler(),
    feature_selection.SelectKBest(k=12),
    decomposition.PCA(8),
    preprocessing.Normalizer(),
    linear_model.LogisticRegression(),
)
voters = [("tree", tree.DecisionTreeClassifier()), ("bayes", naive_bayes.GaussianNB())]

ESTIMATORS: dict[str, tuple[Any, Callable[[], Data]]] = {
    "forest_binary": (ensemble.RandomForestClassifier(), two),
    "forest_classes": (ensemble.RandomForestClassifier(), five),
    "forest_gaps": (ensemble.RandomForestClassifier(), lambda: with_gaps(five())),
    "forest_large": (ensemble.RandomForestClassifier(), partial(classes, 3, 15000)),
    "forest_regressor": (ensemble.RandomForestRegressor(30), quantities),
    "extra_trees_targets": (ensemble.ExtraTreesRegressor(20), partial(quantities, 3)),
    "boosting_binary": (ensemble.GradientBoostingClassifier(), two),
    "boosting_classes": (ensemble.GradientBoostingClassifier(n_estimators=30), five),
    "boosting_regressor": (ensemble.GradientBoostingRegressor(), quantities),
    "histogram_boosting": (ensemble.HistGradientBoostingClassifier(), lambda: with_gaps(two())),
    "ada_boost": (ensemble.AdaBoostClassifier(n_estimators=10), five),
    "isolation_forest": (ensemble.IsolationForest(n_estimators=10), two),
    "voting": (ensemble.VotingClassifier(voters, voting="soft", flatten_transform=False), five),
    "pipeline_logistic": (cleaned, lambda: with_gaps(five())),
    "pipeline_columns": (
        make_pipeline(columns, ensemble.RandomForestClassifier(20)),
        lambda: with_categories(two()),
    ),
    "logistic_binary": (linear_model.LogisticRegression(), two),
    "ridge": (linear_model.Ridge(), partial(quantities, 3)),
    "ridge_double": (linear_model.Ridge(), partial(quantities, 1, np.float64)),
    "calibrated": (calibration.CalibratedClassifierCV(svm.LinearSVC(), cv=2), five),
    "svc_binary": (svm.SVC(), two),
    "svc_classes": (svm.SVC(kernel="poly"), five),
    "svc_probabilities": (svm.SVC(probability=True), five),
    "svr": (svm.SVR(), quantities),
    "perceptron": (neural_network.MLPClassifier(max_iter=20), five),
    "neighbours": (neighbors.KNeighborsClassifier(), five),
    "k_means": (cluster.KMeans(4), five),
    "mixture": (mixture.GaussianMixture(3, reg_covar=0.1), five),
}

if __name__ == "__main__":
    main(__doc__, {name: partial(fitted, *pair) for name, pair in ESTIMATORS.items()})
