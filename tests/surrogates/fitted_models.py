"""Surrogates of the Hénon map, each fitted once per process."""

import functools

from sklearn.linear_model import LinearRegression
from sklearn.tree import DecisionTreeRegressor

import lyapjax as lj
from lyapjax.surrogates import (
    CNN,
    LSTM,
    MLP,
    BoostedTrees,
    RegressionTree,
    dataset,
    fit,
)

MODELS = {
    "MLP": MLP(layers=2, units=32, epochs=40),
    "CNN": CNN(layers=1, units=32, filters=8, epochs=40),
    "LSTM": LSTM(units=12, epochs=20, learning_rate=0.03),
    "tree": RegressionTree(),
    "boosting": BoostedTrees(max_iter=50),
    "sklearn tree": DecisionTreeRegressor(max_leaf_nodes=100),
    "linear": LinearRegression(),
}


@functools.cache
def get_henon_dataset(seed=0, **parameters):
    return dataset(lj.systems.henon(**parameters), examples=10_000, history=3, seed=seed)


@functools.cache
def get_surrogate(name):
    return fit(MODELS[name], *get_henon_dataset().split()[:2])
