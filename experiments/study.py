"""The whole study of docs/study.md: four hospitals join once, and every command follows."""

from __future__ import annotations

import base64
import contextlib
import io
import json
import re
import shlex
import subprocess
import tempfile
from pathlib import Path

import common
import launch
import pandas as pd
from PIL import Image

import fedtrain

COLUMNS = "age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,num"
QUERY = """SELECT age, ['female', 'male'][sex + 1] AS sex,
    ['typical', 'atypical', 'non-anginal', 'none'][cp] AS pain,
    nullif(chol, 0) AS cholesterol, thalach AS top_pulse, exang = 1 AS angina,
    oldpeak AS st_depression, num > 0 AS disease FROM data"""
MODEL = "--label=disease --ignore_columns=cholesterol"
COMMANDS = [
    "describe --group_by=disease --run_dir=table1",
    f"serve --backend=newton {MODEL} --reference=pain:typical --run_dir=odds",
    "evaluate --run_dir=odds --group_by=sex --output=by-sex",
    f"sweep {MODEL} --model=mlp --hidden_units=16 --rounds=20 --grid=learning_rate=0.01,0.1 "
    "--run_dir=tuning",
    f"sweep --backend=newton {MODEL} --min_sites=3 --grid=test_clients={{sites}} "
    "--run_dir=left-out",
]
# Each figure of the page is made of some charts of one report.
FIGURES = {
    "distributions": ("table1", ["pain", "cholesterol"]),
    "forest": ("odds", ["Forest plot"]),
    "decisions": ("by-sex", ["Calibration", "Decision curve"]),
}


def save_charts(report: Path, titles: list[str], path: Path) -> None:
    found = dict(re.findall(r'alt="(.*?)" src="data:image/png;base64,(.*?)"', report.read_text()))
    charts = [Image.open(io.BytesIO(base64.b64decode(found[title]))) for title in titles]
    height = max(chart.height for chart in charts)
    figure = Image.new("RGB", (sum(chart.width for chart in charts), height), "white")
    for place, chart in enumerate(charts):
        figure.paste(chart, (place * chart.width, height - chart.height))
    figure.save(path)


def main() -> None:
    args = common.arguments("study", __doc__, "holds the UCI's processed.*.data files")
    files = {path.name.split(".")[1]: path for path in sorted(args.folder.glob("processed.*.data"))}
    folder = Path(tempfile.mkdtemp(dir=args.output)).absolute()
    address = f"127.0.0.1:{launch.free_port()}"
    invitations = fedtrain.invite(federation=folder / "fed", address=address, sites=list(files))
    with contextlib.ExitStack() as sites:
        for site, path in files.items():
            join = [
                *launch.FEDTRAIN, "join", "--stay", "--yes", "--min_sites=3", f"--data={path}",
                f"--invitation={invitations[site]}", f"--site_dir={folder / site}",
                f"--column_names={COLUMNS}", f"--query={QUERY}",
            ]  # fmt: skip
            sites.enter_context(launch.running(join, folder / f"{site}.log"))
        for command in COMMANDS[: 3 if args.quick else None]:
            words = [*shlex.split(command.format(sites=",".join(files))), "--federation=fed"]
            run = subprocess.run(
                [*launch.FEDTRAIN, *words], cwd=folder, capture_output=True, text=True
            )
            if run.returncode:
                raise SystemExit(run.stderr)
            print(f"$ fedtrain {shlex.join(words)}\n{run.stdout}", flush=True)
    for name, (run_dir, titles) in FIGURES.items():
        save_charts(folder / run_dir / "report.html", titles, args.output / f"study-{name}.png")
    shown = ["num_examples", "auc", "calibration_slope", "calibration_intercept", "intervals"]
    for path in sorted(folder.glob("left-out/*/summary.json")):
        print(path.parent.name, pd.Series(json.loads(path.read_text())["test"])[shown].to_dict())


if __name__ == "__main__":
    main()
