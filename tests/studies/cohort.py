"""Made-up patients, and what statsmodels and lifelines make of them."""

import warnings

import numpy as np
import pandas as pd

FEATURES = ["age", "platelets", "troponin", "stage", "smoker"]
FORMULA = "age + platelets + troponin + C(stage) + C(smoker)"
MODELS = {
    "logistic": {"label": "ill"},
    "linear": {"label": "pressure"},
    "poisson": {"label": "falls", "exposure_column": "years"},
    "cox": {"label": "months", "event_column": "died"},
}
OUTCOMES = ("ill", "pressure", "falls", "years", "months", "died")


def cohort(rows=480, seed=0, sites=("east", "north", "south")):
    """It has tied times, missing values, very different scales, and a stage that east lacks."""
    rng = np.random.default_rng(seed)
    site = rng.choice(sites, rows)
    stage = rng.choice(["I", "II", "III"], rows)
    frame = pd.DataFrame(
        {
            "site": site,
            "age": rng.normal(60, 10, rows).round(),
            "platelets": rng.normal(2.5e11, 6e10, rows).round(-6),
            "troponin": rng.lognormal(-11, 0.5, rows),
            "stage": np.where((site == "east") & (stage == "III"), "II", stage),
            "smoker": rng.choice(["yes", "no"], rows),
        }
    )
    score = (frame.age - 60) / 20 + 0.6 * (frame.stage == "III") + 0.4 * (frame.smoker == "yes")
    score += (frame.platelets - 2.5e11) / 2e11 + 0.5 * (site == "north")
    lived, followed = rng.exponential(24 * np.exp(-score)), rng.uniform(6, 60, rows)
    frame["ill"] = np.where(rng.logistic(size=rows) < score - 0.5, "yes", "no")
    frame["pressure"] = (130 + 10 * score + rng.normal(0, 12, rows)).round(1)
    frame["years"] = rng.uniform(0.2, 5, rows).round(2)
    frame["falls"] = rng.poisson(frame.years * np.exp(score - 1))
    frame["months"], frame["died"] = np.ceil(np.minimum(lived, followed)), (lived < followed) * 1
    frame.loc[rng.random(rows) < 0.06, "age"] = np.nan
    frame.loc[rng.random(rows) < 0.06, "stage"] = None
    return frame


def options_for(model):
    """Returns the flags of one of the four models, which leave the other outcomes out."""
    ignored = [name for name in OUTCOMES if name not in MODELS[model].values()]
    return {"backend": "newton", "ignore_columns": ignored, **MODELS[model]}


def references():
    """Imports the libraries, whose own warnings are not this project's matter."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import lifelines
        import statsmodels.formula.api
    return statsmodels.formula.api, lifelines


def reference_fit(model, frame, formula=FORMULA, weights=None, clusters=None):
    """Returns the fitted model of statsmodels or lifelines. Cox's is stratified by site."""
    formulas, lifelines = references()
    import statsmodels.api as sm

    # Both libraries lose digits on columns of such scales, so they get them in other units.
    frame = frame.dropna(subset=FEATURES).reset_index(drop=True)
    frame = frame.assign(platelets=frame.platelets / 1e11, troponin=frame.troponin * 1e5)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if model == "cox":
            return lifelines.CoxPHFitter().fit(
                frame, "months", "died", formula=formula.replace("C(", "("),
                strata=["site"] if "site" in frame else None, weights_col=weights,
                cluster_col=clusters, robust=bool(weights or clusters),
                fit_options={"precision": 1e-12, "r_precision": 1e-16},
            )  # fmt: skip
        errors = {"cov_type": "HC0"} if weights else {}
        if clusters:
            errors = {"cov_type": "cluster", "cov_kwds": {"groups": frame[clusters]}}
        each = frame[weights] if weights else np.ones(len(frame))
        if model == "linear":
            return formulas.wls(f"pressure ~ {formula}", frame, weights=each).fit(**errors)
        label, family, more = "I(1 * (ill == 'yes'))", sm.families.Binomial(), {}
        if model == "poisson":
            label, family, more = "falls", sm.families.Poisson(), {"exposure": frame.years}
        glm = formulas.glm(f"{label} ~ {formula}", frame, family=family, var_weights=each, **more)
        return glm.fit(tol=1e-13, **errors)


def reference_table(*arguments, **options):
    """Returns what coefficients.csv should hold, by term."""
    fit = reference_fit(*arguments, **options)
    if hasattr(fit, "params_"):
        names = ["coef", "se(coef)", "p", "coef lower 95%", "coef upper 95%"]
        table = fit.summary[names]
    else:
        table = pd.concat([fit.params, fit.bse, fit.pvalues, fit.conf_int()], axis=1)
    table = table.set_axis(["estimate", "std_error", "p_value", "low", "high"], axis=1)
    terms = table.index.str.replace(r"(?:C\()?(\w+).*\[T\.(.*)\]", r"\1=\2", regex=True)
    table = table.set_axis(terms).rename({"Intercept": "intercept", "smoker=yes": "smoker=true"})
    for name, unit in (("platelets", 1e-11), ("troponin", 1e5)):
        table.loc[name, ["estimate", "std_error", "low", "high"]] *= unit
    return table


def assert_same_estimates(run_dir, expected):
    """Everything agrees to a thousandth of a standard error."""
    found = pd.read_csv(f"{run_dir}/coefficients.csv", index_col="term")
    assert list(found) == list(expected) and sorted(found.index) == sorted(expected.index)
    gaps = (found - expected).drop(columns="p_value").div(expected.std_error, axis=0)
    assert gaps.abs().to_numpy().max() < 1e-3, gaps
    np.testing.assert_allclose(found.p_value[expected.index], expected.p_value, 2e-2, 1e-12)


KEYS = ["column", "level", "client", "group"]


def read_description(folder):
    table = pd.read_csv(f"{folder}/description.csv", dtype=dict.fromkeys(KEYS, str))
    return table.fillna(dict.fromkeys(KEYS, "")).set_index(KEYS).astype(float)


def by_pandas(frame, group_by):
    """Returns what description.csv should hold for a table whose clients are in `site`."""
    records = []
    for client in ("", *frame.site.unique()):
        for group in ("", *frame[group_by].dropna().unique()):
            rows = frame[
                ((frame.site == client) | (not client)) & ((frame[group_by] == group) | (not group))
            ]
            for name, values in rows.drop(columns="site").items():
                common = {
                    "column": name,
                    "client": client,
                    "group": group,
                    "missing": values.isna().sum(),
                }
                if pd.api.types.is_numeric_dtype(values):
                    figures = values.describe()[["count", "mean", "std", "25%", "50%", "75%"]]
                    figures.index = ["count", "mean", "sd", "q1", "median", "q3"]
                    records.append(common | {"level": "", **figures})
                    continue
                for level in frame[name].dropna().unique():
                    shown = {"yes": "true", "no": "false"}.get(level, level)
                    records.append(common | {"level": shown, "count": (values == level).sum()})
    figures = ["count", "missing", "mean", "sd", "q1", "median", "q3"]
    return pd.DataFrame(records).set_index(KEYS)[figures].astype(float)
