"""--query renames, recodes, converts and filters a table, and reaches nothing else."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedtrain
from fedtrain import UserError
from fedtrain.data import readers
from fedtrain.data.reading import Reading
from fedtrain.main import main
from tests.studies.cohort import cohort

QUERY = (
    "SELECT \"Alter (Monate)\" / 12 AS age, CASE stadium WHEN 1 THEN 'I' WHEN 2 THEN 'II' WHEN 3 "
    "THEN 'III' END AS stage, smoker, ill FROM data WHERE year(seen) >= 2020"
)


def result_of(query, data="rows.csv", **options):
    config = fedtrain.Config.from_options(query=query, **options).resolved()
    return readers.read(data, config.select(Reading))


def test_a_query_gives_the_model_of_the_file_that_it_makes(train, capsys):
    frame = cohort()[["age", "stage", "smoker", "ill"]]
    is_late = np.arange(len(frame)) % 4 > 0
    own = frame.drop(columns=["age", "stage"]).assign(
        **{"Alter (Monate)": 12 * frame.age},
        stadium=frame.stage.map({"I": 1, "II": 2, "III": 3}),
        seen=np.where(is_late, "17.05.2021", "31.12.2019"),
    )
    own.to_csv("rows.csv", index=False, sep=";", decimal=",", na_rep="?")
    clean = train(data=frame[is_late], label="ill", backend="newton")
    queried = train(data="rows.csv", query=QUERY, label="ill", backend="newton")
    tables = [pd.read_csv(run.run_dir / "coefficients.csv") for run in (clean, queried)]
    pd.testing.assert_frame_equal(*tables, rtol=1e-9)
    assert queried.summary["classes"] == ["no", "yes"]
    left_out = {"missing_feature": int(frame[is_late].isna().any(axis=1).sum())}
    flow = {"read": 480, "after_query": 360, "left_out": left_out, "rounded_to": 1}
    assert queried.summary["data"]["flow"] == flow
    assert "<td>Left by the query</td><td>360</td>" in (queried.run_dir / "report.html").read_text()

    model, expected = (fedtrain.load_model(run.run_dir) for run in (queried, clean))
    for call in (model.predict, model.evaluate):
        with pytest.raises(UserError, match="trained on the result of a --query"):
            call(frame)
    wanted = expected.predict(frame[is_late]).reset_index(drop=True)
    pd.testing.assert_frame_equal(model.predict("rows.csv", query=QUERY), wanted)
    frame[is_late].to_csv("clean.csv", index=False)
    flags = [f"--run_dir={queried.run_dir}", "--data=clean.csv", "--query=", "--output=out.csv"]
    assert main(["predict", *flags]) == 0
    np.testing.assert_allclose(pd.read_csv("out.csv").probability_yes, wanted.probability_yes)


def test_it_sees_typed_columns_and_leaves_the_others_as_they_are():
    Path("rows.csv").write_text(
        "dose,code,record,when,flag,note\n"
        + "".join(
            f"{'<' * (n == 2)}{n}.5,{'0' * (n % 2)}42,{2**60 + n},{n + 12}/05/2021,"
            f"{'yn'[n % 2]},01/02/2020\n"
            for n in range(1, 7)
        )
    )
    frame = result_of(
        """SELECT * REPLACE (dose * 2 AS dose), flag::INT + 1 AS one,
        date_diff('day', DATE '2021-05-12', "when") AS days
        FROM data WHERE code IS NOT NULL AND record IS NOT NULL AND flag"""
    ).frame
    assert frame.dose.tolist() == [5, 9, 13] and frame.days.tolist() == [2, 4, 6]
    assert frame.record.tolist() == [str(2**60 + n) for n in (2, 4, 6)]
    assert frame[["code", "flag", "note", "one"]].iloc[0].tolist() == ["42", "y", "01/02/2020", 2]


def test_files_that_are_clients_are_each_queried_alone():
    Path("rows").mkdir()
    for site, rows in cohort().groupby("site"):
        rows.to_csv(f"rows/{site}.csv", index=False)
    table = result_of("SELECT age FROM data ORDER BY age LIMIT 4", "rows", partition="files")
    assert pd.Series(table.files).value_counts().tolist() == [4, 4, 4]
    assert len(result_of("SELECT age FROM data LIMIT 4", "rows")) == 4


@pytest.mark.parametrize(
    "query, message",
    [
        ("SELECT agee FROM data", 'Referenced column "agee" not found'),
        ("SELEC * FROM data", "syntax error"),
        ("SELECT * FROM data WHERE age > 500", "gives no rows, of the 480"),
        ("SELECT stage::INT FROM data", "Could not convert string"),
        ("SELECT *, age + 1 AS age FROM data", "gives 'age' twice"),
        ("SELECT * FROM 'other.csv'", "disabled"),
        ("SELECT * FROM read_text('other.csv')", "disabled"),
        ("SELECT * FROM glob('*')", "disabled"),
        ("SELECT * FROM statements", "does not exist"),
        ("COPY data TO 'copy.csv'", "must be one SELECT"),
        ("SET enable_external_access = true; SELECT * FROM 'other.csv'", "must be one SELECT"),
    ],
)
def test_a_query_that_fails_or_reaches_out_is_refused_with_the_reason(query, message):
    for name in ("rows.csv", "other.csv"):
        cohort().to_csv(name, index=False)
    with pytest.raises(UserError, match=message):
        fedtrain.train(data="rows.csv", label="ill", query=query, run_dir="run")
    assert sorted(path.name for path in Path().iterdir()) == ["other.csv", "rows.csv"]
