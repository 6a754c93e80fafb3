"""Running a list of measurements, and showing and saving their rows."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvgrove.bench.report import Row, check_output, write_csv, write_json
from kvgrove.cli.terminal import progress, say, show_table

if TYPE_CHECKING:
    import torch

Columns = Mapping[str, tuple[str, str]]  # a row's key -> its header, and its format

TIMING_COLUMNS: Columns = {
    "device_us": ("device us", ",.1f"),
    "wall_us": ("wall us", ",.1f"),
    "gb_per_s": ("GB/s", ",.1f"),
    "share_of_copy": ("of copy", ".0%"),
}


def measure_all(
    device: "torch.device",
    measurements: Sequence[Callable[[], Row]],
    columns: Columns,
    json_path: Path | None = None,
    csv_path: Path | None = None,
) -> list[Row]:
    """Run each measurement, print the table, and write the files that were asked for."""
    import torch

    from kvgrove.runtime.timing import describe_machine

    check_output(json_path, csv_path)
    try:
        rows = [measure() for measure in progress(measurements, "Measuring")]
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "can't allocate" not in str(error):
            raise
        raise ValueError(f"these sizes need more memory than {device} has") from None
    machine = describe_machine(device)
    say(", ".join(f"{key}: {value}" for key, value in machine.items()))
    shown = [key for key in columns if any(row[key] is not None for row in rows)]
    show_table(
        [columns[key][0] for key in shown],
        ([_cell(row[key], columns[key][1]) for key in shown] for row in rows),
    )
    if json_path is not None:
        write_json(json_path, {"machine": machine, "results": rows})
    if csv_path is not None:
        write_csv(csv_path, rows)
    return rows


def _cell(value: Any, style: str) -> str:
    return "-" if value is None else format(value, style)
