"""A network's history, as CSV and as TensorBoard events. Both are rewritten whole, so resuming repeats no line."""

import time
from pathlib import Path
from typing import Any

from qpnet.data.sheets import write_csv
from qpnet.runs.files import staged


def write_history(run: Path, history: list[dict[str, Any]]) -> None:
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.proto.summary_pb2 import Summary
    from tensorboardX.record_writer import RecordWriter

    lines = [
        {key: value for key, value in record.items() if key != "projection"}
        | {f"projection_{key}": value for key, value in record.get("projection", {}).items()}
        for record in history
    ]
    header = list(dict.fromkeys(key for line in lines for key in line))
    write_csv(run / "history.csv", header, ([line.get(key) for key in header] for line in lines))

    with staged(run / "tensorboard" / "events.out.tfevents.qpnet") as place:
        writer = RecordWriter(str(place))
        writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        for line in lines:
            values = [
                Summary.Value(tag=key.replace("_", "/", 1), simple_value=value)
                for key, value in line.items()
                if isinstance(value, float)
            ]
            writer.write(
                Event(wall_time=time.time(), step=line["epoch"], summary=Summary(value=values)).SerializeToString()
            )
        writer.close()
