import argparse
import json
from itertools import zip_longest
from pathlib import Path

from avvp_zoo.cli.score import (
    PREDICTION_FORMS,
    add_annotation_options,
    open_annotations,
    resolve_predictions_path,
)

DESCRIPTION = (
    "Break down where predictions lose their score: wrong boundaries, wrong modality, wrong class, false "
    "events and missed events. The command reads the same predictions and ground truth as `avvp score`, "
    "and can show two models side by side. It prints a summary and writes an HTML report, by default "
    "errors.html."
)
EXAMPLES = (
    "avvp errors work_dirs/tencats_demo --dataset demo",
    "avvp errors han.npz coleaf.npz --dataset llp --out comparison.html",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "predictions", nargs="+",
        help=f"the predictions of one model, or of two to compare. Each is {PREDICTION_FORMS}",
    )  # fmt: skip
    add(
        "--out", type=Path, metavar="FILE",
        help="the HTML report to write (default: errors.html, or no report with --json)",
    )  # fmt: skip
    add(
        "--json", action="store_true",
        help="print the numbers as one JSON object; with two models, it has one entry for each",
    )  # fmt: skip
    add_annotation_options(parser)


def _shorten_paths(paths: list[str]) -> list[str]:
    """Return the last component in which `paths` differ, for each of them."""
    components = zip_longest(*(Path(path).parts[::-1] for path in paths), fillvalue=".")
    return next((list(names) for names in components if len(set(names)) == len(paths)), paths)


def run(args: argparse.Namespace) -> None:
    from avvp_zoo.errors import AVVPError
    from avvp_zoo.evaluation.diagnosis import Diagnosis
    from avvp_zoo.evaluation.score_table import describe_scope
    from avvp_zoo.evaluation.scoring import evaluate_predictions
    from avvp_zoo.utils.console import logger
    from avvp_zoo.utils.writing import write_text

    if len(args.predictions) > 2:
        raise AVVPError(
            f"{len(args.predictions)} sets of predictions were given. Give one, or two to compare."
        )
    if args.out and args.out.suffix.lower() not in (".html", ".htm"):
        raise AVVPError(
            f"--out is {args.out}, but the report is an HTML file. Give a name that ends in .html."
        )
    paths = [resolve_predictions_path(argument, args.split) for argument in args.predictions]
    dataset = open_annotations(args, paths)
    diagnoses = {}
    for argument, path in zip(args.predictions, paths):
        evaluation = evaluate_predictions(
            path,
            dataset,
            args.split,
            args.skip_missing,
            min_score=args.min_score,
            segment_seconds=args.segment_seconds,
        )
        diagnoses[f"{argument} again" if argument in diagnoses else argument] = Diagnosis(
            evaluation, dataset, args.split
        )
    if len({tuple(diagnosis.evaluation.names) for diagnosis in diagnoses.values()}) > 1:
        raise AVVPError(
            "The two sets of predictions cover different videos, so they cannot be compared. Run both "
            "models on the same videos."
        )
    if len({diagnosis.evaluation.modality for diagnosis in diagnoses.values()}) > 1:
        raise AVVPError(
            "The two sets of predictions have different modalities, so they cannot be compared. Run the "
            "command on each of them separately."
        )
    scopes = {name: describe_scope(diagnosis.evaluation) for name, diagnosis in diagnoses.items()}
    if len(set(scopes.values())) == 1:
        scope = scopes[args.predictions[0]]
    else:
        scope = " ".join(f"{name}: {text}" for name, text in scopes.items() if text)
    if scope:
        logger.info(scope)
    summaries = {name: diagnosis.compute_summary() for name, diagnosis in diagnoses.items()}
    report_path = args.out or (None if args.json else Path("errors.html"))
    # The report is written first, so that a closed pipe, as with `head`, does not lose it.
    if report_path:
        from avvp_zoo.reports.error_report import format_errors, render_report

        names = _shorten_paths(list(diagnoses))
        diagnoses = dict(zip(names, diagnoses.values()))
        by_short_name = dict(zip(names, summaries.values()))
        coverage = (
            f"{len(evaluation.names):,} of {len(dataset.videos(args.split).names):,} {args.split} videos"
        )
        source = "synthetic demo data" if dataset.synthetic else args.dataset or dataset.root.name
        subtitle = f"{coverage} of {source}" + (f". {scope}" if scope else "")
        write_text(report_path, render_report(diagnoses, by_short_name, subtitle))
    if args.json:
        print(json.dumps(summaries if len(summaries) > 1 else summaries[args.predictions[0]], indent=2))
    else:
        print(format_errors(by_short_name), flush=True)
    if report_path:
        logger.info(f"The report is in {report_path}.")
