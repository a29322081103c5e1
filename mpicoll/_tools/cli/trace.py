"""Explain where a traced job waited.

First run the job with MPICOLL_TRACE=FOLDER, or with `mpicoll run --trace FOLDER`. This shows how
each rank spent its time, whom the others waited for, and the costliest lines. It also writes a
timeline that Perfetto (ui.perfetto.dev) opens.
"""

import argparse
import dataclasses
import json
import sys
from pathlib import Path

from mpicoll._tools.cli import _pictures
from mpicoll._tools.trace.reading import Trace, TraceError
from mpicoll._tools.trace.summary import summarise
from mpicoll._tools.trace.timeline import write_timeline


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, help="where the job wrote its trace")
    add("--top", type=_positive, default=10, metavar="N", help="rows in each table (default: 10)")
    add("--json", action="store_true", help="print every row, as JSON")
    add("--plot", type=Path, metavar="FILE", help="save a picture: .png, .svg or .pdf")
    add("--timeline", type=Path, metavar="FILE", help="default: FOLDER/timeline.json")
    add(
        "--timeline-calls",
        type=_positive,
        default=200_000,
        metavar="N",
        help="the most calls in the timeline, from the job's start (default: 200000)",
    )


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"needs a whole number from 1 up, not {text!r}")
    return int(text)


def run(args: argparse.Namespace) -> int:
    from mpicoll._tools.trace import report

    try:
        if args.plot:
            _pictures.check(args.plot)
        trace = Trace(args.folder)
        summary = summarise(trace)
        if args.plot:
            from mpicoll._tools.trace import plot

            plot.save(summary, args.top, args.plot)
    except (TraceError, _pictures.PlotError, OSError) as error:
        print(f"mpicoll trace: {error}", file=sys.stderr)
        return 1

    timeline = args.timeline or args.folder / "timeline.json"
    try:
        if left_out := write_timeline(trace, timeline, args.timeline_calls):
            summary.notes.append(
                f"The timeline lacks the last {left_out:,} calls; see --timeline-calls."
            )
    except OSError as error:
        print(
            f"mpicoll trace: cannot write {timeline}: {error.strerror}. Give another --timeline.",
            file=sys.stderr,
        )
        timeline = None

    if args.json:
        whole = {
            "version": 1,
            **dataclasses.asdict(summary),
            "timeline": timeline and str(timeline),
        }
        print(json.dumps(whole, indent=2))
    else:
        report.show(summary, args.top)
        if timeline:
            print(f"Timeline for ui.perfetto.dev: {timeline}")
    return 0 if timeline else 1
