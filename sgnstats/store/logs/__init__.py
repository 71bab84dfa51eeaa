"""Training logs, from a file to the values of each run.

A reader (``events``, ``json_records``, ``numpy_arrays``, ``parquet``, ``printed``, or
``store.tables`` for delimited text) gives a ``batches.Table``. ``choice`` finds the column in it,
``values`` reads that column, and ``runs`` parts its rows into runs.
"""
