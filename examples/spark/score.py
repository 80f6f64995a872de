"""Add a label and a score to each review, with Spark: python score.py MODEL INPUT OUTPUT

INPUT is a folder of Parquet files with a column `review`. The executors need sagemaker-hf-inference too, and must be
able to read MODEL, as a Hub id or an s3:// URI.
"""

import sys

from pyspark.sql import SparkSession

from sagemaker_hf_inference import Scorer

model, source, output = sys.argv[1:]
spark = SparkSession.builder.appName("score reviews").getOrCreate()

reviews = spark.read.parquet(source)
scorer = Scorer(model, column="review", parameters={"truncation": True})
reviews.mapInArrow(scorer, scorer.schema(reviews.schema)).write.parquet(output)
