"""Redraw the study's figures, rewrite the shipped hyperparameters, and print the manual's tables.

python docs/images/publish_study.py DIRECTORY    # The output of `lyapjax study DIRECTORY`.
"""

import json
import sys
from pathlib import Path

import lyapjax as lj
from lyapjax.surrogates.replication import figures, tables
from lyapjax.surrogates.replication.experiments import (
    SAVED_SHUFFLE,
    generate_dataset,
    generate_shuffled_split,
)
from lyapjax.surrogates.replication.protocol import ALGORITHMS, StudyProtocol
from lyapjax.surrogates.replication.records import StudyResults

IMAGE_DIRECTORY = Path(__file__).parent
TUNED_PATH = IMAGE_DIRECTORY.parents[1] / "lyapjax/surrogates/replication/tuned.json"


def write_tuned_hyperparameters(results: StudyResults) -> None:
    by_system = {}
    for record in results["configurations"]:
        by_model = by_system.setdefault(record["system"], {}).setdefault(record["history"], {})
        by_model[ALGORITHMS[record["algorithm"]].__name__] = record["settings"]
    TUNED_PATH.write_text(json.dumps(by_system, indent=1) + "\n")


def save_figures(results: StudyResults, study_directory: Path) -> None:
    def predict(model_name, data):
        return lj.surrogates.load(study_directory / "models" / f"{model_name}.npz").predict(data)

    protocol, records = StudyProtocol(**results["protocol"]), results["configurations"]
    *_, lorenz = generate_shuffled_split(protocol, "lorenz63", history=6, shuffle=SAVED_SHUFFLE)
    rossler = generate_dataset("rossler", protocol.examples, protocol.seed + 1)
    rossler_predictions = {
        "MLP": predict("rossler-MLP-1", rossler),
        "Streaming": predict("rossler-streaming", rossler),
    }
    figures_by_name = {
        "scores": figures.plot_scores(records),
        "sizes": figures.plot_learning_curves(records),
        "errors": figures.plot_errors(
            predict("lorenz63-MLP-6", lorenz), lorenz, "lorenz63", "Lorenz 63, 6 states, MLP"
        ),
        "agreement": figures.plot_agreement(
            rossler_predictions, rossler.targets, "Rössler, one state"
        ),
    }
    for name, figure in figures_by_name.items():
        figure.savefig(IMAGE_DIRECTORY / f"study-{name}.png", dpi=80)


def print_markdown_tables(results: StudyResults) -> None:
    for tabulate in (
        tables.tabulate_scores,
        tables.tabulate_hyperparameters,
        tables.tabulate_extensions,
        tables.tabulate_engine_costs,
    ):
        header, *rows = tabulate(results)
        for row in [header, ["---"] * len(header), *rows]:
            print(f"| {' | '.join(row)} |")
        print()


def main() -> None:
    study_directory = Path(sys.argv[1])
    results = json.loads((study_directory / "results.json").read_text())
    write_tuned_hyperparameters(results)
    save_figures(results, study_directory)
    print_markdown_tables(results)


if __name__ == "__main__":
    main()
