"""Measures recordio and its baselines, each in a separate process, and prints the results.

    python benchmarks [--only REGEX] [--photos DIR] [--write-docs]

Reading order: comparisons.py lists the rows of the result tables. recordio_benchmarks.py,
tensorflow_baselines.py and other_baselines.py implement them, with the data of workloads.py and the
timing method of timing.py. system_metrics.py has the results that aren't rates, and report.py
formats all results.
"""

import argparse
import json
import os
import re
import sys
from pathlib import Path

from measurement import run_child_process, run_measurement

sys.path.insert(1, str(Path(__file__).absolute().parents[1] / "tests"))  # for support.servers
os.environ.update(
    TF_CPP_MIN_LOG_LEVEL="3", RAY_USAGE_STATS_ENABLED="0", AWS_EC2_METADATA_DISABLED="true"
)
# Startup is timed with cached bytecode, which an installed package has.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def run_benchmarks(name_pattern, write_docs):
    """Run the comparisons and the groups of metrics whose names match `name_pattern`."""
    # Imported here, so that a child process loads only the module that it measures.
    import report
    import workloads
    from comparisons import list_comparisons
    from system_metrics import METRIC_GROUPS
    from timing import warm_page_cache

    os.environ["RECORDIO_CACHE"] = str(workloads.DATA_DIRECTORY / "cache")
    # A partial run replaces the results that it measures, for recordio and the baseline together,
    # and retains the others.
    results_path = workloads.DATA_DIRECTORY / "results.json"
    saved_results = json.loads(results_path.read_text()) if results_path.exists() else {}

    def save_result(name, value):
        saved_results[name] = value
        results_path.write_text(json.dumps(saved_results))

    comparisons = list_comparisons()
    for comparison in comparisons:
        if re.search(name_pattern, comparison.name):
            if comparison.workload_name:
                warm_page_cache(workloads.ensure_shards(comparison.workload_name))
            measurements = [
                run_measurement(comparison.recordio_call),
                run_measurement(comparison.baseline_call),
            ]
            save_result(comparison.name, measurements)
            print(report.format_result_row(report.Result(comparison, *measurements)), flush=True)

    for group_name, measure_group in METRIC_GROUPS.items():
        if re.search(name_pattern, group_name):
            save_result(group_name, list(measure_group()))
            for label, value in saved_results[group_name]:
                print(report.format_metric_row(label, value), flush=True)

    if write_docs:
        results = [
            report.Result(comparison, *saved_results[comparison.name])
            for comparison in comparisons
            if comparison.name in saved_results
        ]
        metrics = [metric for name in METRIC_GROUPS for metric in saved_results.get(name, ())]
        report.write_docs(results, metrics)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--only",
        default="",
        metavar="REGEX",
        help="run only the benchmarks whose group, label or baseline matches",
    )
    parser.add_argument(
        "--photos", metavar="DIR", help="a directory of JPEGs to use instead of generated ones"
    )
    parser.add_argument(
        "--write-docs", action="store_true", help="update the tables and the chart in docs/"
    )
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        run_child_process(options.child)
        return
    if options.photos:
        os.environ["BENCH_PHOTOS"] = os.path.abspath(options.photos)
    run_benchmarks(options.only, options.write_docs)


if __name__ == "__main__":
    main()
