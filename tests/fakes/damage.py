"""Ways to spoil a dataset that was written whole."""

import json
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_table(path, rows=slice(None), **columns):
    """Keep some rows of a parquet file, and then replace or add columns. None drops one."""
    table = pq.read_table(path)
    table = table.take(np.arange(len(table))[rows])
    merged = dict(zip(table.column_names, table.columns, strict=True)) | columns
    pq.write_table(pa.table({k: v for k, v in merged.items() if v is not None}), path)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)
