"""Looks for a key in Parquet files: erased_rows.py KEY EXPORT FOLDER...

It prints how many rows Polars reads from the export, how many of those have the key, and how many files in the export
and the folders have it in a cell or in their footers.
"""

import sys
from pathlib import Path

import polars
import pyarrow.parquet

key, *folders = sys.argv[1:]
keys = polars.read_parquet(folders[0])["_key"].to_list()
files = [file for folder in folders for file in Path(folder).rglob("*.parquet")]
found = [
    file
    for file in files
    if key.encode() in file.read_bytes() or key in repr(pyarrow.parquet.ParquetFile(file).read().to_pylist())
]
print(len(keys), keys.count(key.encode()), len(found))
