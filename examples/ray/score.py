"""Keep the reviews that a model finds negative, with Ray Data: python score.py MODEL INPUT OUTPUT

INPUT is a folder of Parquet files with a column `review`. To score files and do nothing else, there is no need for a
program: `sagemaker-hf transform MODEL INPUT --column review --output OUTPUT --ray`.
"""

import sys

import ray

from sagemaker_hf_inference import Scorer

model, source, output = sys.argv[1:]
ray.init()  # which joins the cluster in RAY_ADDRESS, or else starts one

scored = ray.data.read_parquet(source).map_batches(
    Scorer,
    fn_constructor_args=[model],  # every node must be able to read it, as a Hub id or an s3:// URI
    fn_constructor_kwargs={"column": "review", "parameters": {"truncation": True}},
    batch_size=256,
    batch_format="pyarrow",
    num_cpus=1,  # or num_gpus=1
    compute=ray.data.ActorPoolStrategy(min_size=1),
)
scored.filter(lambda row: row["label"] != "POSITIVE").write_parquet(output)  # with the rows that have an error
