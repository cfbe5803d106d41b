"""Server optimisers and SCAFFOLD on Fashion-MNIST, split among 100 clients by Dirichlet(0.1).

Each method's server rate is chosen by validation on the first seed, then run on three seeds.
"""

from __future__ import annotations

import common
from matplotlib.figure import Figure

import fedtrain

METHODS = {
    "FedAvg": ({}, [0.5, 1, 2]),
    "FedAvgM": ({"server_optimizer": "momentum"}, [0.1, 0.3, 1]),
    "FedAdagrad": ({"server_optimizer": "adagrad"}, [0.01, 0.03, 0.1]),
    "FedAdam": ({"server_optimizer": "adam"}, [0.003, 0.01, 0.03]),
    "FedYogi": ({"server_optimizer": "yogi"}, [0.003, 0.01, 0.03]),
    "SCAFFOLD": ({"algorithm": "scaffold"}, [0.25, 0.5, 1]),
}


def main() -> None:
    args = common.arguments("server-optimizers", __doc__, fashion=True)
    figure = Figure((6, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, (method, rates) in list(METHODS.items())[-2 if args.quick else 0 :]:
        options = {
            "data": args.data, "partition": "dirichlet", "dirichlet_alpha": 0.1, "num_clients": 100,
            "model": "mlp", "hidden_units": 200, "batch_size": 20, "eval_every": 5,
            "rounds": 60 if args.quick else 100, "checkpoint_every": 0,
            "run_dir": args.output / name, **method,
        }  # fmt: skip
        rates, seeds = (rates[-1:], [0]) if args.quick else (rates, [0, 1, 2])
        tuned = fedtrain.sweep({"server_learning_rate": rates, "seed": [0]}, **options)
        best = tuned.runs[0][0].summary["options"]["server_learning_rate"]
        swept = fedtrain.sweep({"server_learning_rate": [best], "seed": seeds}, **options)
        runs = common.results(swept).result
        common.plot_mean(axes, runs, "validation", "accuracy", label=name)
        print(f"{name:11} server rate {best:<6g} test accuracy {common.accuracy(runs)}", flush=True)
    axes.set(xlabel="round", ylabel="validation accuracy", ylim=(0.5, 0.88))
    axes.legend(loc="lower right", ncols=2)
    common.save(figure, args.output)


if __name__ == "__main__":
    main()
