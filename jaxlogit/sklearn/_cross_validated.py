"""The estimator that chooses its penalty by cross-validation."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import sklearn
from sklearn.metrics import get_scorer
from sklearn.model_selection import check_cv
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing

from jaxlogit._src.aliases import Bounds, Features, Labels, Numbers
from jaxlogit._src.host.inputs.labels import refuse_masked
from jaxlogit.sklearn import _parameters
from jaxlogit.sklearn._base import BEFORE_1_10, LinearClassifier, row_weights
from jaxlogit.sklearn._parameters import ClassWeight, Folds, Scoring, Seed
from jaxlogit.sklearn._problem import Problem, Solution
from jaxlogit.sklearn._scoring import at_rows, fold_scorer
from jaxlogit.sklearn._single import LogisticRegression

_SHARED_PARAMETERS = (
    "fit_intercept", "class_weight", "solver", "tol", "max_iter", "standardize", "bounds",
)  # fmt: skip


class LogisticRegressionCV(LinearClassifier):
    """scikit-learn's `LogisticRegressionCV`. The other arguments are `LogisticRegression`'s.

    Args:
        Cs, alphas: The grid, as values or as a count between 1e-4 and 1e4. Set at most one.
        l1_ratios: The L1 shares, each crossed with the grid. None is pure L2.
        cv: A number of stratified folds, a splitter, or `(train, test)` pairs. None is 5 folds,
            or fewer if no class has as many rows.
        scoring: A scorer or its name. None is accuracy. It is given a fitted `LogisticRegression`,
            the held-out rows as an array, and their labels.
        refit: Fit all rows at the best mean score. If false, average each fold's best fit.
        use_legacy_attributes: Whether the attributes have the shapes of scikit-learn 1.9 and
            earlier. None follows the installed scikit-learn.

    Attributes:
        C_, alpha_, l1_ratio_: The chosen penalty.
        Cs_, alphas_, l1_ratios_: The grid.
        scores_, n_iter_: `(folds, l1_ratios, grid)`.
        coefs_paths_: `(folds, l1_ratios, grid, classes, features + 1)`, intercept last.

    >>> X, y = np.linspace(0, 1, 30)[:, None], ["no"] * 15 + ["yes"] * 15
    >>> LogisticRegressionCV(Cs=[1.0, 10.0], cv=3).fit(X, y).predict([[0.1], [0.9]]).tolist()
    ['no', 'yes']
    """

    # `score` only hands its weights on, so it is for the scorer to request them.
    __metadata_request__score: ClassVar = {"sample_weight": False}

    def __init__(
        self,
        *,
        Cs: int | Numbers = 10,
        alphas: int | Numbers = 10,
        l1_ratios: Numbers | None = None,
        fit_intercept: bool = True,
        cv: Folds = None,
        dual: bool = False,
        penalty: str = "deprecated",
        scoring: Scoring = None,
        solver: str = "lbfgs",
        tol: float = 1e-4,
        max_iter: int = 100,
        class_weight: ClassWeight = None,
        n_jobs: int | None = None,
        verbose: int = 0,
        refit: bool = True,
        intercept_scaling: float = 1.0,
        random_state: Seed = None,
        use_legacy_attributes: bool | None = None,
        standardize: bool = False,
        bounds: Bounds | None = None,
    ) -> None:
        self.standardize, self.bounds = standardize, bounds
        self.penalty, self.Cs, self.alphas, self.l1_ratios = penalty, Cs, alphas, l1_ratios
        self.cv, self.scoring, self.refit = cv, scoring, refit
        self.fit_intercept, self.class_weight = fit_intercept, class_weight
        self.tol, self.max_iter = tol, max_iter
        self.use_legacy_attributes = use_legacy_attributes
        self.solver, self.dual, self.intercept_scaling = solver, dual, intercept_scaling
        self.random_state, self.verbose, self.n_jobs = random_state, verbose, n_jobs

    def fit(
        self, X: Features, y: Labels, sample_weight: Numbers | None = None, **params: object
    ) -> Self:
        """Under metadata routing, `params` (such as `groups`) go to the splitter and the scorer."""
        refuse_masked(**params)
        self._check_routing(params, "fit")
        if self.penalty is None:
            raise ValueError("`penalty=None` leaves nothing to choose. Use LogisticRegression.")
        self.Cs_, self.alphas_ = _parameters.grid(self.Cs, self.alphas)
        ratios = _parameters.given(self.l1_ratios, None)
        self.l1_ratios_ = _parameters.l1_shares(ratios, "l1_ratios", self.penalty, 1)
        matrix, codes, weights = self._training_data(X, y, sample_weight)
        if self.class_weight is not None and not BEFORE_1_10:
            params["sample_weight"] = weights
        elif sample_weight is not None:
            params["sample_weight"] = row_weights(sample_weight, len(codes))
        for_splitter, for_scorer = self._route("fit", params)
        y = self.classes_[codes]
        # scikit-learn's default of five folds needs five rows of some class.
        default = int(np.clip(np.bincount(codes).max(), 2, 5))
        splitter = check_cv(default if self.cv is None else self.cv, y, classifier=True)

        problem, paths, scores = Problem(self, matrix, codes, weights), [], []
        scorer = fold_scorer(self._scoring, self.classes_)
        for train, test in splitter.split(matrix, y, **for_splitter):
            # A fold is a set of weights on the whole X, so folds of any size share compiled code.
            times_drawn = np.bincount(np.arange(len(codes))[train], minlength=len(codes))
            held_out = matrix[test], y[test]
            keywords = {name: at_rows(value, test, len(y)) for name, value in for_scorer.items()}
            for ratio in self.l1_ratios_:
                paths.append(problem.solve(weights * times_drawn, self.alphas_, ratio))
                models = self._fitted_along(paths[-1], ratio)
                scores.append([scorer(model, *held_out, **keywords) for model in models])
        if not paths:
            raise ValueError("`cv` gave no folds. If it is a generator, pass `list(cv)`.")

        def by_fold(values: Sequence[np.ndarray] | list[list[float]]) -> np.ndarray:
            return np.reshape(values, (-1, len(self.l1_ratios_), *np.shape(values[0])))

        coefs, intercepts, n_iter = (by_fold(part) for part in zip(*paths, strict=True))
        self.scores_: Any = by_fold(scores)
        self.n_iter_ = n_iter
        self.coefs_paths_: Any = (
            np.concatenate([coefs, intercepts[..., None]], axis=-1) if self.fit_intercept else coefs
        )
        ratio, index = self._choose()
        self.l1_ratio_: Any = float(self.l1_ratios_[ratio].mean())
        if self.refit:
            coef, intercept, _ = problem.solve(weights, self.alphas_[index[0]], self.l1_ratio_)
        else:
            chosen = np.arange(len(coefs)), ratio, index
            coef, intercept = coefs[chosen].mean(axis=0), intercepts[chosen].mean(axis=0)
        self.C_: Any = float(self.Cs_[index].mean())
        self.alpha_: Any = float(self.alphas_[index].mean())
        self.coef_ = coef.astype(matrix.dtype, order="C")
        self.intercept_ = intercept.astype(matrix.dtype)

        legacy = _parameters.given(self.use_legacy_attributes, None)
        if BEFORE_1_10 if legacy is None else legacy:
            self._use_legacy_shapes(has_ratios=ratios is not None)
        return self

    def _fitted_along(self, path: Solution, l1_ratio: float) -> Iterator[LogisticRegression]:
        """A fitted estimator for each penalty in the grid."""
        shared = {name: getattr(self, name) for name in _SHARED_PARAMETERS}
        for C, coef, intercept, n_iter in zip(self.Cs_, *path, strict=True):
            model = LogisticRegression(C=float(C), l1_ratio=float(l1_ratio), **shared)
            model.classes_, model.n_features_in_ = self.classes_, self.n_features_in_
            model.coef_, model.intercept_, model.n_iter_ = coef, intercept, n_iter.reshape(1)
            yield model

    def _fitted_penalty(self) -> tuple[float, float]:
        return float(np.ravel(self.alpha_)[0]), float(np.ravel(self.l1_ratio_)[0])

    def _choose(self) -> tuple[np.ndarray, np.ndarray]:
        """Indices into `l1_ratios_` and the grid: one pair, or without `refit` one a fold."""
        scores = self.scores_
        if self.refit:
            # A fold on which the score is undefined says nothing about the penalty.
            scores = scores[~np.isnan(scores).all(axis=(1, 2))]
            scores = scores.sum(axis=0, keepdims=True) if len(scores) else self.scores_
        if np.isnan(scores).all(axis=(1, 2)).any():
            raise ValueError("The held-out scores are NaN. Change `scoring`, or use fewer folds.")
        # A tie goes to the earliest of the grid, and then to the earliest ratio.
        best = np.nanargmax(scores.swapaxes(1, 2).reshape(len(scores), -1), axis=1)
        index, ratio = np.divmod(best, len(self.l1_ratios_))
        return ratio, index

    def _use_legacy_shapes(self, has_ratios: bool) -> None:
        """Reshape the attributes as in scikit-learn 1.9.

        Each gets a value or a dictionary entry for each class. The axis of the L1 ratios follows
        that of the grid, or is dropped if no ratios were given.
        """

        def reordered(array: np.ndarray) -> np.ndarray:
            return array.swapaxes(1, 2) if has_ratios else array[:, 0]

        labels = self.classes_[-len(self.coef_) :]
        paths = np.moveaxis(reordered(self.coefs_paths_), -2, 0)
        self.coefs_paths_ = dict(zip(labels, paths, strict=True))
        self.scores_ = {label: reordered(self.scores_).copy() for label in labels}
        self.n_iter_ = reordered(self.n_iter_)[None]
        self.C_, self.alpha_, self.l1_ratio_ = (
            np.full(len(labels), value) for value in (self.C_, self.alpha_, self.l1_ratio_)
        )

    @property
    def _scoring(self) -> Scoring:
        return _parameters.given(self.scoring, None) or "accuracy"

    def score(
        self, X: Features, y: Labels, sample_weight: Numbers | None = None, **params: object
    ) -> float:
        """The score by `scoring`."""
        refuse_masked(y=y, sample_weight=sample_weight, **params)
        self._check_routing(params, "score")
        if sample_weight is not None:
            params["sample_weight"] = sample_weight
        return get_scorer(self._scoring)(self, X, y, **self._route("score", params)[1])

    def _check_routing(self, params: dict[str, object], method: str) -> None:
        """Refuse keywords if routing is off, in scikit-learn's words, which code may match."""
        if params and not sklearn.get_config()["enable_metadata_routing"]:
            raise ValueError(
                f"Passing extra keyword arguments to {type(self).__name__}.{method} is only "
                "supported if enable_metadata_routing=True, which you can set using "
                "`sklearn.set_config`. See the User Guide "
                "<https://scikit-learn.org/stable/metadata_routing.html> for more details. "
                f"Extra parameters passed are: {set(params)}"
            )

    def _route(
        self, method: str, params: dict[str, object]
    ) -> tuple[dict[str, object], dict[str, object]]:
        """The keywords for the splitter and for the scorer."""
        if sklearn.get_config()["enable_metadata_routing"]:
            routed = process_routing(self, method, **params)
            return routed.splitter.split if method == "fit" else {}, routed.scorer.score
        return {}, params

    def get_metadata_routing(self) -> MetadataRouter:
        """Where `fit` and `score` send their keywords."""
        splitting, scoring = MethodMapping().add(caller="fit", callee="split"), MethodMapping()
        for caller in ("fit", "score"):
            scoring.add(caller=caller, callee="score")
        router = MetadataRouter(owner=self).add_self_request(self)
        router.add(splitter=self.cv, method_mapping=splitting)
        return router.add(scorer=get_scorer(self._scoring), method_mapping=scoring)
