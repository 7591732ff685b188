"""Link files: TOML `[[link]]` tables, and CSV files of recorded telemetry."""

import csv
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path

from flwr_faaa.channel.links import DepolarizingLink, FiberLink, RecordedLink, TeleportationLink
from flwr_faaa.channel.schedule import LinkSchedule
from flwr_faaa.config.toml_files import read_toml
from flwr_faaa.errors import InputError

_UNAVAILABLE_LINK = DepolarizingLink(depolarizing=1, copies=2, outage=1)


def read_schedule(path: Path) -> LinkSchedule:
    """Read a link file. The result is cached until the file changes."""
    status = path.stat()
    return _read_cached(path.resolve(), (status.st_mtime_ns, status.st_size))


@lru_cache(maxsize=32)
def _read_cached(path: Path, signature: tuple[int, int]) -> LinkSchedule:
    is_csv = path.suffix.lower() in (".csv", ".tsv")
    return _read_telemetry(path) if is_csv else _read_link_file(path)


def _read_link_file(path: Path) -> LinkSchedule:
    document = read_toml(path)
    tables = document.pop("link", None)
    if document or not tables or not isinstance(tables, list):
        found = f" Found instead: {', '.join(document)}." if document else ""
        raise InputError(f"{path} must hold one [[link]] table per client and nothing else.{found}")
    fiber_keys = FiberLink.model_fields.keys() - TeleportationLink.model_fields.keys()
    links: list[TeleportationLink] = []
    for number, table in enumerate(tables, 1):
        keys = {key.replace("-", "_") for key in table} if isinstance(table, dict) else set()
        link_class = FiberLink if keys & fiber_keys else DepolarizingLink
        links.append(link_class.parse(table, f"{path}, link {number}"))
    return LinkSchedule([links])


def _read_telemetry(path: Path) -> LinkSchedule:
    recorded: dict[int, dict[str, TeleportationLink]] = {}
    clients: dict[str, None] = {}
    for line, cells in _read_telemetry_rows(path):
        location = f"{path}, line {line}"
        server_round, client = cells.pop("round", ""), cells.pop("client", "")
        if not server_round.isdecimal() or not client:
            raise InputError(f"{location}: a row needs a whole number for round, and a client.")
        links = recorded.setdefault(int(server_round), {})
        if client in links:
            raise InputError(f"{location}: client {client} has two rows for round {server_round}.")
        clients[client] = None
        links[client] = (
            RecordedLink.parse(cells, location) if "fidelity" in cells else _UNAVAILABLE_LINK
        )
    if not recorded:
        raise InputError(f"{path} has no rows of telemetry.")
    ordered = sorted(clients, key=lambda name: (not name.isdecimal(), name.zfill(20)))
    return LinkSchedule(
        [[recorded[r].get(c, _UNAVAILABLE_LINK) for c in ordered] for r in sorted(recorded)]
    )


def _read_telemetry_rows(path: Path) -> list[tuple[int, dict[str, str]]]:
    """Each row's line number and non-empty cells, below the first line that names the columns."""
    required_columns = {"round", "client", "fidelity"}
    known_columns = required_columns | {"latency", "instability", "copies"}
    lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    for header_line, line in enumerate(lines, 1):  # noqa: B007
        delimiter = max(",;\t", key=line.count)
        header = [cell.strip().lower() for cell in next(csv.reader([line], delimiter=delimiter))]
        if required_columns <= set(header):
            break
    else:
        raise InputError(f"{path} needs a header with the columns round, client and fidelity.")
    for column in sorted(known_columns - set(header)):
        if similar := [c for c in header if column in c or get_close_matches(c, [column], 1, 0.8)]:
            raise InputError(
                f"{path}, line {header_line}: is the column {similar[0]!r} meant as {column!r}? "
                "Rename or remove it. Latency is in seconds per qubit."
            )
    rows = []
    reader = csv.reader(lines[header_line:], delimiter=delimiter)
    for number, row in enumerate(reader, header_line + 1):
        if any(row[len(header) :]):
            raise InputError(f"{path}, line {number}: there are more cells than columns.")
        cells = {
            column: cell.strip() if column == "copies" else cell.strip().replace(",", ".")
            for column, cell in zip(header, row, strict=False)
            if column in known_columns and cell.strip()
        }
        if cells:
            rows.append((number, cells))
    return rows
