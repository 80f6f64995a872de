"""The folder that `optimize` writes, in this process and for one engine, as trying all of them takes long."""

from functools import partial

from sagemaker_hf_inference.engines.compile.compiler import Compiler
from sagemaker_hf_inference.handler import acceleration
from sagemaker_hf_inference.models import optimized
from sagemaker_hf_inference.models.source import LocalModel
from sagemaker_hf_inference.tasks.standalone import record
from sagemaker_hf_inference.tools.standalone_check import checked_parts


def write_optimized(load, source, output, task=None, engine="onnx", precision="fp32"):
    service, options = load(source, SAGEMAKER_HF_ENGINE="torch", HF_TASK=task or ""), acceleration.options()
    complete = partial(record.write, checked_parts(service, options), engine, precision)
    ((model, samples),) = service.task.encoders(options)
    compiled = Compiler((engine,), model, samples, precision, options).compile()
    optimized.write(
        LocalModel(str(source)), output, [compiled], [], complete, engine=engine, precision=precision, task=task
    )
    return output
