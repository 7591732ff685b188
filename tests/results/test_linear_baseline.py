"""The linear baselines against scikit-learn's."""

import numpy as np
import pytest
from sklearn import datasets
from sklearn.linear_model import LogisticRegressionCV, RidgeCV
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import scale

from flwr_faaa.results import linear_baseline
from flwr_faaa.results.linear_baseline import fit_logistic_regression, fit_ridge_regression
from flwr_faaa.tasks.classification import softmax


def test_ridge_equals_scikit_learns():
    x, y = datasets.load_diabetes(return_X_y=True)
    expected = RidgeCV(np.logspace(4, -3, 15)).fit(scale(x), y)
    weights = fit_ridge_regression(scale(x), y)[:, 0]
    np.testing.assert_allclose(weights, [expected.intercept_, *expected.coef_], atol=1e-8)


@pytest.mark.parametrize("load", [datasets.load_breast_cancer, datasets.load_digits])
def test_logistic_regression_is_as_good_as_scikit_learns(load):
    x, y = load(return_X_y=True)
    x, test_x, y, test_y = train_test_split(scale(x), y, test_size=0.5, random_state=0)
    expected = LogisticRegressionCV(scoring="neg_log_loss", max_iter=1000).fit(x, y)
    weights = fit_logistic_regression(x, y, y.max() + 1)
    predicted = softmax(test_x @ weights[1:] + weights[0])
    assert np.mean(predicted.argmax(axis=1) == test_y) > expected.score(test_x, test_y) - 0.01
    assert log_loss(test_y, predicted) < 1.15 * log_loss(test_y, expected.predict_proba(test_x))


def test_logistic_regression_with_more_columns_than_are_rotated(monkeypatch):
    x, y = datasets.load_breast_cancer(return_X_y=True)
    x = scale(x)
    expected = fit_logistic_regression(x, y, 2)
    monkeypatch.setattr(linear_baseline, "_MAX_ROTATED_COLUMNS", 7)
    np.testing.assert_allclose(fit_logistic_regression(x, y, 2), expected, atol=0.02)
