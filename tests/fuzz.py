"""Gives the project's parsers its own sample files, damaged at random.

Each input must be read, or refused with an error that says where, in little time and memory.
An input depends only on its parser's name and its number, so a failure can be repeated.

    python tests/fuzz.py SECONDS              every parser, for this long in all
    python tests/fuzz.py SECONDS text 1234    one, from this input on
"""

import contextlib
import faulthandler
import io as streams
import itertools
import json
import random
import re
import shutil
import sys
import tempfile
import time
import tracemalloc
import warnings
import zlib
from pathlib import Path

import numpy as np
from crc32c import crc32c

from mpicoll import CheckpointError, io, params
from mpicoll._core import text
from mpicoll._runtime.trace_format import RECORDS
from mpicoll._tools.cli import main as command

DATA = Path(__file__).parent / "data"
MOST_MEMORY, MOST_SECONDS = 64 << 20, 60  # For one input. No sample has 100 KiB.

TEXTS = [
    b"1.5 -2 30\n4 .25 6e3 # note\n\n1.0D+00 1.0+100 nan\n",
    b'date,site,rain\n,,-\n2024-01-05,"Oslo,\n""N""",1.5\n2024-01-06,Bergen,"1,013.2"\nTotal,,3\n',
    b'Run 42\r\n\r\n"site";"rain";"wind"\r\nm;mm;m/s\r\n1,5;-2;1.013,2\r\n;;\r\n#N/A;0,25;NA\r\n',
    b"# site\train\twind\n1\t\t3\n4\t5\t6\n",
    b"\xef\xbb\xbfrain\n3\n\n1 234\n-9223372036854775808\n\xe2\x88\x924\n\n",
    "rain,wind\r1,2\r3,4\r".encode("utf-16"),
]
PIECES = [
    *(bytes([byte]) for byte in b'\0\t\n\r\x1a "#+,-.09;[\\]e{}\xff'),
    *(b'""', b'"\n"', b"\r\n", b",000", b" 000", b"#DIV/0!", b"1e999", b"NaN", b"\xc2\xa0"),
]
INTEGERS = [0, 1, -1, 65, 2**24, 2**31, 2**32, 2**40, 2**62, 2**63, 2**64, 10**400]
FLOATS = [0.0, -1.0, 0.5, 5e-324, 1e30, 1e308, -1e308, float("inf"), float("nan")]
WORDS = ["", "\0", "\ud800", "../x", "O", "|V0", "<U999999999", "f8,f8", "(9999999999,)f8"]
DEEP = "a list in a list, thousands deep"


def damaged_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        start = rng.randrange(len(data) + 1)
        part = slice(start, start + rng.choice([0, 0, 1, 1, 4, 20]))
        match rng.randrange(8):
            case 0:
                del data[part]
            case 1:
                del data[start:]
            case 2:
                data[part] = rng.randbytes(len(data[part]))
            case 3:
                data[part] = (data[part] or rng.choice(PIECES)) * rng.choice([2, 50, 3000])
            case _:
                data[part] = rng.choice(PIECES)
    return bytes(data)


def damaged_json(rng, document):
    """Still JSON, with values replaced or removed, so that the damage gets past the syntax."""

    def places(holder):
        for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
            yield holder, key
            if isinstance(holder[key], dict | list):
                yield from places(holder[key])

    for _ in range(rng.choice([1, 1, 2])):
        everywhere = list(places(document))
        (holder, key), (other, other_key) = rng.choices(everywhere, k=2)
        value = holder[key]
        others = [None, True, {}, [], [value], [value] * 70, DEEP, other[other_key]]
        alike = {int: INTEGERS, float: FLOATS, str: WORDS}.get(type(value), others)
        if rng.random() < 0.1:
            del holder[key]
        else:
            value = rng.choice(rng.choice([alike, alike, others, INTEGERS + FLOATS + WORDS]))
            holder[key] = json.loads(json.dumps(value))
    return document


def spelled(rng, document):
    depth = rng.choice([40, 600, 5000])
    return json.dumps(document).replace(f'"{DEEP}"', "[" * depth + "]" * depth).encode()


def is_read(work, error, *places):
    try:
        work()
    except error as refusal:
        assert any(str(place) in str(refusal) for place in places), "the error names no place"
        return False
    return True


def fuzz_text(rng, folder):
    path = folder / "x.csv"
    path.write_bytes(damaged_bytes(rng, rng.choice(TEXTS)))
    options = {
        "columns": rng.choice([None, None, ["rain"], [0], [-1]]),
        "dtype": rng.choice(["f8", "f8", "f2", "i8", "u1"]),
        "missing": rng.choice([None, 0]),
        "decimal": rng.choice([None, None, ".", ","]),
        "skip_lines": rng.choice([0, 0, 0, 1, 9]),
    }
    dims = {"x": rng.choice([(), (), 3])}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*skipped as part of the header")
        return is_read(lambda: list(io.feed({"x": path}, dims, 1000, **options)), ValueError, path)


def fuzz_parser(rng, folder):
    """The C++ parser, in any dialect, gives the same from whole text as from pieces of it."""
    sample = rng.choice(TEXTS)
    rows = re.sub(rb"\A[^\d]*\n", b"", sample)
    content = damaged_bytes(rng, rows * rng.choice([1, 1, 200]))
    width = rng.choice([1, 3, 3])
    columns = tuple(rng.sample(range(width), rng.randint(0, width)))
    dialect = tuple(rng.random() < 0.5 for _ in range(9))
    limits = rng.random() < 0.2, np.inf, 2**63, 2**63 - 1, rng.choice([None, 0, 0])
    table = width, rng.choice([*(each for each in "\t,;" if each.encode() in sample), " "]), columns

    def parse(step):
        parser = text.Parser(dialect, limits, (0, 1, 1), (1, 0), table)
        values, start, stop = b"", 0, step
        while True:
            # Each in an allocation of just its size, so that AddressSanitizer sees any overrun.
            piece, out = np.frombuffer(content[start:stop], "u1").copy(), np.empty(step, "u8")
            final = stop >= len(content)
            used, stored, fault = parser.parse(piece, final, parser.count + step, out)
            values, start = values + out[:stored].tobytes(), start + used
            if fault or (final and start == len(content) and not parser.has_backlog):
                return values, fault
            stop += step if stored < step else 0

    whole = parse(len(content) + 1)
    assert parse(rng.choice([1, 2, 7]) + len(content) // 50) == whole
    return whole[1] is None


def fuzz_manifest(rng, folder):
    name = rng.choice(["checkpoint-v1", "checkpoint-v2", "checkpoint-v3"])
    if not (folder / name).exists():
        shutil.copytree(DATA / name, folder / name)
    content = (DATA / name / "manifest.json").read_bytes()
    if rng.random() < 0.2:
        content = damaged_bytes(rng, content)
    else:
        document = json.loads(content)
        del document["crc32c"]
        damaged_json(rng, document)
        checked = json.dumps(document, sort_keys=True, separators=(",", ":")).encode()
        content = spelled(rng, {**document, "crc32c": crc32c(checked)})
    (folder / name / "manifest.json").write_bytes(content)
    places = folder / name, "' cannot be read"  # The latter follows a value's name.
    is_read(lambda: io.info(None, folder / name), CheckpointError, *places)
    return is_read(lambda: io.load(None, folder / name), CheckpointError, *places)


def fuzz_program(rng, folder):
    content, path = (DATA / "program-v1/program.json").read_bytes(), folder / "program.json"
    if rng.random() < 0.3:
        path.write_bytes(damaged_bytes(rng, content))
    else:
        path.write_bytes(spelled(rng, damaged_json(rng, json.loads(content))))
    return is_read(lambda: params.Program.load(folder), ValueError, path)


def fuzz_trace(rng, folder):
    shutil.copytree(DATA / "trace-v1", folder, dirs_exist_ok=True)
    path = folder / f"rank-0000{rng.randrange(2)}.trace"
    header, opening, data = path.read_bytes().split(b"\n", 2)
    if (version := rng.choice(list(RECORDS))) > 1:
        batch = json.loads(opening) | {"waits": [[0, 1e6, 2e6]], "unchecked": {"MPI_Send": 1}}
        records = np.zeros(batch["count"], RECORDS[version])
        records[list(RECORDS[1].names)] = np.frombuffer(data, RECORDS[1], batch["count"])
        header = json.dumps(json.loads(header) | {"version": version}).encode()
        opening = json.dumps(batch | {"crc32": zlib.crc32(records)}).encode()
        path.write_bytes(b"\n".join([header, opening, data := records.tobytes()]))
    match rng.randrange(4):
        case 0:
            path.write_bytes(damaged_bytes(rng, path.read_bytes()))
        case 1:
            header = spelled(rng, damaged_json(rng, json.loads(header)))
            path.write_bytes(b"\n".join([header, opening, data]))
        case 2:
            opening = spelled(rng, damaged_json(rng, json.loads(opening)))
            path.write_bytes(b"\n".join([header, opening, data]))
        case 3:
            batch = json.loads(opening)
            records = np.frombuffer(data, RECORDS[version], batch["count"]).copy()
            field = records[rng.choice(records.dtype.names)]
            odd = rng.choice(FLOATS if field.dtype.kind == "f" else INTEGERS[:-2])
            field[rng.randrange(len(field)) :] = np.array(odd).astype(field.dtype)
            opening = spelled(rng, {**batch, "crc32": zlib.crc32(records)})
            path.write_bytes(b"\n".join([header, opening, records.tobytes()]))

    def not_json(word):
        raise AssertionError(f"the output has {word}, which is not JSON")

    options = rng.choice([[], ["--json"]])
    out, errors = streams.TextIOWrapper(streams.BytesIO(), "utf-8"), streams.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(errors):
        status = command(["trace", str(folder), *options])
    if status:
        assert str(path) in errors.getvalue(), "the error does not name the file"
        return False
    out.seek(0)
    for written in [(folder / "timeline.json").read_text(), *[out.read()] * len(options)]:
        json.loads(written, parse_constant=not_json)
    return True


PARSERS = {
    "text": fuzz_text,
    "parser": fuzz_parser,
    "manifest": fuzz_manifest,
    "program": fuzz_program,
    "trace": fuzz_trace,
}


def attempt(name, number, folder):
    """Whether this input was read, and not refused."""
    tracemalloc.start()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", RuntimeWarning)
            was_read = PARSERS[name](random.Random(f"{name} {number}"), folder)
        assert (peak := tracemalloc.get_traced_memory()[1]) < MOST_MEMORY, f"it took {peak} bytes"
    except Exception as error:
        error.add_note(f"To repeat it: python tests/fuzz.py 0 {name} {number}")
        raise
    finally:
        tracemalloc.stop()
    return was_read


def main(seconds, only=None, first=0):
    names = [only] if only else list(PARSERS)
    for name in names:
        stop, outcomes = time.monotonic() + float(seconds) / len(names), []
        with tempfile.TemporaryDirectory() as folder:
            for number in itertools.count(int(first)):
                faulthandler.dump_traceback_later(MOST_SECONDS, exit=True)
                outcomes.append(attempt(name, number, Path(folder)))
                if time.monotonic() > stop:
                    break
        print(f"{name}: {sum(outcomes)} inputs read, {outcomes.count(False)} refused", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
