"""`--batch-hooks`: several requests' unchanged hooks run overlapped, so that their model calls share batches.

Each runs in a thread of its own until it calls a model, and waits there. When all are waiting, the worker's own thread
runs their rows together, and lets them go on one by one.
"""
