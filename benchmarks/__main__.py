"""The command line: measure, report, or keep a network up for a profiler."""

import argparse
import shlex
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import ROOT, chart, machine, results, table
from benchmarks.delay import DistantRig
from benchmarks.model import Scenario, measure
from benchmarks.rig import MAX_HOSTS, Rig
from benchmarks.running import BadRun
from benchmarks.scenarios import SCENARIOS

_SMOKE_HOSTS = 4


def main() -> int:
    options = _parse()
    # So that the hosts' folders are removed as after Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if options.hold:
        _hold(options.hold, options.delay)
        return 0
    if options.smoke and not options.output:
        with tempfile.TemporaryDirectory() as folder:
            return _benchmark(options, Path(folder), Path(folder))
    if options.output:
        options.output.mkdir(parents=True, exist_ok=True)
    return _benchmark(options, options.output or ROOT / "benchmarks", options.output or ROOT / "docs")


def _parse() -> argparse.Namespace:
    listing = [
        f"  {name:10} {scenario.title.replace('`', '')}{'' if scenario.by_default else ' (long: only if named)'}"
        for name, scenario in SCENARIOS.items()
    ]
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Measure sshlaunch against its peers, merge the figures into benchmarks/results.json,\n"
        "draw docs/performance.svg and print a table. Measuring needs root and an idle machine.",
        epilog="\n".join(["scenarios:", *listing]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="the scenarios to run")
    add("--repeat", type=int, metavar="N", help="runs of each contender (default: the scenario's own)")
    add("--report", action="store_true", help="print and draw the stored results without measuring")
    add("--output", type=Path, metavar="DIR", help="keep the results and the chart here instead")
    add("--smoke", action="store_true", help=f"one cold run on at most {_SMOKE_HOSTS} hosts, not kept")
    add("--hold", type=int, metavar="HOSTS", help="only keep a network up, until Ctrl-C")
    add("--delay", type=int, metavar="MS", help="with --hold: delay the launcher's link, each way")
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.names if name not in SCENARIOS]:
        parser.error(f"no scenario {', '.join(unknown)}; choose from {', '.join(SCENARIOS)}")
    if options.repeat is not None and options.repeat < 1:
        parser.error("--repeat must be at least 1")
    if options.hold is not None and not 1 <= options.hold <= MAX_HOSTS:
        parser.error(f"--hold takes 1 to {MAX_HOSTS} hosts")
    if options.delay is not None and (options.delay < 0 or not options.hold):
        parser.error("--delay goes with --hold, and cannot be negative")
    return options


def _benchmark(options: argparse.Namespace, results_folder: Path, chart_folder: Path) -> int:
    path = results_folder / "results.json"
    failed = []
    if not options.report:
        chosen = [SCENARIOS[name] for name in options.names] or [
            s for s in SCENARIOS.values() if s.by_default
        ]
        _require([program for scenario in chosen for program in scenario.needs])
        failed = [scenario.name for scenario in chosen if not _run(scenario, options, path)]
    stored = results.load(path)
    if stored:
        (chart_folder / "performance.svg").write_text(chart.render(stored))
    shown = {name: stored[name] for name in options.names or stored if name in stored and name not in failed}
    print(table.render(shown) if shown else "There are no results.")
    if options.smoke:
        print(f"This was a smoke test on at most {_SMOKE_HOSTS} hosts: its figures mean nothing.")
    if failed:
        print(f"Could not measure: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed or not shown else 0


def _run(scenario: Scenario, options: argparse.Namespace, path: Path) -> bool:
    started = time.monotonic()
    try:
        samples = measure(
            scenario,
            options.repeat or (1 if options.smoke else scenario.repeat),
            warm_up=scenario.warm_up and not options.smoke,
            max_hosts=_SMOKE_HOSTS if options.smoke else MAX_HOSTS,
        )
    except BadRun as error:
        print(f"{scenario.name} failed: {error}", file=sys.stderr)
        return False
    results.merge(path, scenario.name, samples, machine.describe())
    print(f"{scenario.name} took {time.monotonic() - started:.0f} s", file=sys.stderr)
    return True


def _hold(hosts: int, delay_ms: int | None) -> None:
    _require([] if delay_ms is None else ["vde_switch", "wirefilter"])
    with Rig(hosts) if delay_ms is None else DistantRig(hosts, delay_ms) as rig:
        enter = rig.folder / "enter"
        env = [f"{name}={value}" for name, value in rig.env.items()]
        enter.write_text(f'#!/bin/sh\nexec {shlex.join([*rig.prefix, "env", "-i", *env])} "$@"\n')
        enter.chmod(0o755)
        example = f"sshlaunch -H {rig.write_hostfile(2)} -F {rig.ssh_config} --launcher direct"
        print(f"{hosts} hosts are up until Ctrl-C. To run a command on their launching machine:")
        print(f"{enter} {example} {ROOT}/benchmarks/workloads/empty.py", flush=True)
        signal.pause()


def _require(programs: list[str]) -> None:
    if problems := machine.problems(programs):
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
