"""Data sets for the contract tests, with transformations whose effect on a fit is known."""

import numpy as np
import pandas as pd

import vbjax as vb
from tests.support import (
    make_panel,
    make_regression,
    make_var,
    to_long_table,
)


def pad_rows(values, rows):
    padded = np.full((len(rows), *values.shape[1:]), np.inf)
    padded[rows] = values
    return padded


class RegressionDataset:
    """How to transform regression data, and what that should do to the outputs."""

    make_data = staticmethod(make_regression)
    order = np.array([2, 0, 3, 1])
    positions = (("term", order),)

    @staticmethod
    def get_outcome(data):
        return data.y

    @staticmethod
    def pad_data(data, rows):
        y = np.full(len(rows), np.inf)
        X = np.full((len(rows), data.X.shape[1]), np.nan)
        y[rows], X[rows] = data.y, data.X
        return vb.RegressionData(y, X, rows), {"time": rows}

    @staticmethod
    def rescale_data(data, factor):
        columns = np.array([2.0, 1e6, -1e-3, 1.0])
        factors = {"coef": factor / columns, "variance": factor**2}
        return vb.RegressionData(factor * data.y, data.X * columns), factors

    @classmethod
    def reorder_data(cls, data):
        return vb.RegressionData(data.y, data.X[:, cls.order])

    @staticmethod
    def fit_dataframe(model, data, **options):
        frame = pd.DataFrame(data.X[:, 1:], columns=list("abc")).assign(y=data.y).reset_index()
        return vb.estimate(model, frame[::-1], "y ~ a + b + c", time="index", **options)


class SeriesDataset:
    """The same for series that are modelled together."""

    make_data = staticmethod(make_var)
    order = np.array([2, 0, 1])
    positions = (("series", order), ("other", order), ("term", np.append(0, 1 + order)))

    @staticmethod
    def get_outcome(data):
        return data.Y

    @staticmethod
    def pad_data(data, rows):
        Y = np.full((len(rows), data.Y.shape[1]), np.inf)
        Y[rows] = data.Y
        return vb.SeriesData(Y, valid=rows), {"time": rows}

    @staticmethod
    def rescale_data(data, factor):
        units = np.array([factor, 1e3, 1.0])
        factors = {
            "coef": units[:, None] / np.append(1, units),
            "covariance": np.outer(units, units),
        }
        return vb.SeriesData(data.Y * units), factors

    @classmethod
    def reorder_data(cls, data):
        return vb.SeriesData(data.Y[:, cls.order])

    @staticmethod
    def fit_dataframe(model, data):
        frame = pd.DataFrame(data.Y, columns=list("abc"))
        return vb.estimate(model, frame.reset_index()[::-1], time="index")


class PanelDataset:
    """The same for panels."""

    make_data = staticmethod(make_panel)
    order = np.array([3, 5, 0, 1, 4, 2])
    positions = (("unit", order),)

    @staticmethod
    def get_outcome(data):
        return data.Y

    @staticmethod
    def pad_data(data, rows):
        columns = np.insert(np.ones(data.Y.shape[1], bool), [0, 3], False)
        valid = rows[:, None] & columns
        Y = np.full(valid.shape, np.inf)
        treated = np.ones(valid.shape, bool)
        Y[valid] = data.Y.ravel()
        treated[valid] = data.treated.ravel()
        return vb.PanelData(Y, treated, valid), {"time": rows, "unit": columns}

    @staticmethod
    def rescale_data(data, factor):
        names = ["counterfactual", "average_counterfactual", "cumulative", "att", "trend", "delta"]
        factors = dict.fromkeys(names, factor)
        return vb.PanelData(factor * data.Y, data.treated), factors | {"loss": factor**2}

    @classmethod
    def reorder_data(cls, data):
        return vb.PanelData(data.Y[:, cls.order], data.treated[:, cls.order])

    @staticmethod
    def fit_dataframe(model, data):
        return vb.counterfactual(
            to_long_table(data)[::-1], "y", "i", "t", treatment="d", method=model
        )
