"""TweetEval's sentiment task on 3 workers and 2 parameter servers: MiniLM into a 256-128 MLP.

The val_* and test_* tweets are pooled and split anew, so the figures are not TweetEval's benchmark.
"""

from __future__ import annotations

from pathlib import Path

import common
import pandas as pd

import fedtrain


def lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8").removesuffix("\n").split("\n")


def main() -> None:
    args = common.arguments(
        "tweet-sentiment", __doc__, "holds mapping.txt, *_text.txt, *_labels.txt"
    )
    names = dict(line.split("\t") for line in lines(args.folder / "mapping.txt"))
    tweets = pd.concat(
        pd.DataFrame(
            {"text": lines(path), "y": lines(path.with_name(path.name.replace("text", "labels")))}
        )
        for path in sorted(args.folder.glob("*_text.txt"))
    )
    result = fedtrain.train(
        backend="parameter_server", num_workers=3, num_ps=2,
        data=tweets, label="y", label_map=names, text_columns="text",
        text_encoder=None if args.quick else "Xenova/all-MiniLM-L6-v2",
        model="mlp", hidden_units=[256, 128], dropout=0.5,
        steps=30 if args.quick else 3000, eval_every=200, early_stopping=3,
        run_dir=args.output / "run",
    )  # fmt: skip
    print(f"accuracy {result.test['accuracy']:.3f}, macro recall {result.test['recall']:.3f}")
    classes = result.summary["classes"]
    print("Confusion matrix (rows are true classes)")
    print(pd.DataFrame(result.test["confusion_matrix"], classes, classes))


if __name__ == "__main__":
    main()
