"""Writing data sets."""

import datasets
import pyarrow as pa
import pyarrow.parquet as pq


def clock(seconds, mark=","):
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{mark}{milliseconds:03}"


def write_srt(path, cues):
    blocks = (f"{n}\n{clock(start)} --> {clock(end)}\n{text}\n\n" for n, (start, end, text) in enumerate(cues, 1))
    path.write_text("".join(blocks))
    return path


def write_parquet(path, recordings, embed=True, labels=None, rows_in_a_group=3, **columns):
    """A shard with the schema that `datasets` gives. Its `Audio` would need a decoder to take the cells itself."""
    audio = [
        {"bytes": file.read_bytes(), "path": file.name} if embed else {"bytes": None, "path": str(file)}
        for file in recordings
    ]
    features = {"audio": datasets.Audio(), **{name: datasets.Value("string") for name in columns}}
    if labels:
        features["label"] = datasets.ClassLabel(names=labels)
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.Table.from_pydict({"audio": audio, **columns}, datasets.Features(features).arrow_schema)
    pq.write_table(table, path, row_group_size=rows_in_a_group)
    return path
