"""Post each row of a CSV file to an API. Kill it at any time, and run it again.

python dataframe.py rows.csv results.csv https://api.example.com/classify
"""

import sys

import pandas as pd
import requests

from runpool import Adaptive, Retry, check_response, sync

source, target, url = sys.argv[1:]


def call(row):
    return check_response(requests.post(url, json=row, timeout=30)).json()["result"]


frame = pd.read_csv(source, dtype=str, keep_default_na=False)  # "007" and "NA" stay as they are
with sync.stream_settled(
    call,
    frame.to_dict("records"),
    concurrency=Adaptive(max=32),
    retry=Retry(),
    checkpoint=f"{target}.db",
    progress=True,
) as results:
    rows = list(results)

frame["result"] = ["" if row.error else row.value for row in rows]
frame["error"] = [row.error for row in rows]
frame.to_csv(target, index=False)
