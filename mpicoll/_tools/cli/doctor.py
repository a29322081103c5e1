"""Check that jobs will run here, and say how to fix what is wrong.

Run it alone, or under the launcher and options of your job: `srun -N 2 mpicoll doctor`. The status
is 1 if there is a problem. Warnings do not change it.
"""

import argparse
import dataclasses
import json
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mpicoll._tools.doctor.checks import Finding

_STYLES = {"ok": "green", "warning": "yellow", "problem": "bold red"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def run(args: argparse.Namespace) -> int:
    from mpicoll._tools.doctor.examine import examine

    findings, reports = examine()
    # Only the process that reports may fail: a launcher would kill it for another's failure.
    if not reports:
        return 0
    healthy = all(finding.status != "problem" for finding in findings)
    if args.json:
        rows = [dataclasses.asdict(finding) for finding in findings]
        print(json.dumps({"version": 1, "ok": healthy, "findings": rows}, indent=2))
    else:
        _show(findings)
    return 0 if healthy else 1


def _show(findings: "list[Finding]") -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, show_header=False, pad_edge=False)
    table.add_column(no_wrap=True)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for finding in findings:
        status = Text(finding.status, _STYLES[finding.status])
        table.add_row(status, finding.topic, finding.detail)
        if finding.fix:
            table.add_row("", "", f"Fix: {finding.fix}")
    width = None if sys.stdout.isatty() else 1000
    console = Console(highlight=False, markup=False, emoji=False, width=width)
    with console.capture() as captured:
        console.print(table)
    print(*(line.rstrip() for line in captured.get().splitlines()), sep="\n")
    statuses = [finding.status for finding in findings]
    print(f"\n{statuses.count('problem')} problem(s), {statuses.count('warning')} warning(s)")
