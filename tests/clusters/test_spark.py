"""examples/spark, on a local Spark with two cores."""

import os
import sys

import psutil
import pyarrow.parquet

from tests.support import models
from tests.support.servers import assert_on_loopback, eventually
from tests.support.services import close_to

ON_LOOPBACK = "--master local[2] --conf spark.ui.enabled=false --conf spark.driver.bindAddress=127.0.0.1 pyspark-shell"


def test_spark_gives_the_servers_rows(bert, reviews, from_server, tmp_path):
    command = [sys.executable, models.EXAMPLES / "spark/score.py", bert, reviews, tmp_path / "out"]
    environ = {"PYSPARK_SUBMIT_ARGS": ON_LOOPBACK, "SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
    with psutil.Popen(command, env=os.environ | environ, cwd=tmp_path) as process:
        eventually(lambda: (tmp_path / "out").exists() or process.poll() is not None, 120)
        assert_on_loopback(process)
    rows = pyarrow.parquet.read_table(tmp_path / "out").to_pylist()
    assert (process.returncode, sorted(rows, key=lambda row: row["id"])) == (0, close_to(from_server))
