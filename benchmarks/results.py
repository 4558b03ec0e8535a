"""The JSON file that a command writes, and Markdown tables made from it."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

Record = dict[str, Any]


def merge_into(record: Record, update: Record) -> None:
    """Add `update` to `record`, keeping what nested records already hold."""
    for key, value in update.items():
        if isinstance(value, dict) and isinstance(record.get(key), dict):
            merge_into(record[key], value)
        else:
            record[key] = value


def save(run: Record, path: Path) -> None:
    """Replace the file in one step, so that a run which is killed leaves valid JSON."""
    draft = path.with_suffix(".part")
    draft.write_text(json.dumps(run, indent=1) + "\n")
    draft.replace(path)


def load(path: Path) -> Record:
    """Read a saved run, or end the program with the cause."""
    try:
        run = json.loads(path.read_text())
    except (OSError, ValueError) as error:
        raise SystemExit(f"cannot read {path}: {error}") from error
    if not isinstance(run, dict) or not {"command", "machine", "rows"} <= run.keys():
        raise SystemExit(f"{path} is not the JSON file of a benchmark run")
    return run


def cell(value: object, form: str = "") -> str:
    """A value as a table shows it: on one line, and blank where it was not measured."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    return " ".join(format(value, form).split()).replace("|", "\\|")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A Markdown table, without the columns that are blank throughout."""
    body = list(rows)
    shown = [column for column in range(len(header)) if any(row[column] for row in body)]
    if not shown:
        return ""
    lines = [header, ["---"] * len(header), *body]
    return "\n".join("| " + " | ".join(line[column] for column in shown) + " |" for line in lines)


def provenance(run: Record) -> str:
    """The command and the machine that a run's figures come from."""
    machine = ", ".join(str(part) for part in run["machine"].values())
    return f"`{run['command']}` on {machine}"


def failures(run: Record) -> list[str]:
    """One line for each step that failed. The JSON file has the whole tracebacks."""
    return [
        f"FAILED {name}, {step}: {error['message'][:200]}"
        for name, row in run["rows"].items()
        for step, error in row.get("errors", {}).items()
    ]
