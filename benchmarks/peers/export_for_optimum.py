"""Copy a model's folder twice, with the ONNX graph that Optimum exports. It runs in Infinity's environment.

One graph has its operators fused, which Infinity would do itself, but fails to with this release of Optimum.
"""

import shutil
import sys
from contextlib import suppress
from pathlib import Path

from optimum.exporters.onnx import main_export
from optimum.onnxruntime import OptimizationConfig, ORTOptimizer

model, folder, task = sys.argv[1:]
plain = shutil.copytree(model, Path(folder, "plain"))
main_export(model, plain, task, library_name="transformers", do_validation=False)
fused = shutil.copytree(plain, Path(folder, "fused"))
with suppress(NotImplementedError):  # for this architecture
    ORTOptimizer.from_pretrained(plain).optimize(OptimizationConfig(optimization_level=99), fused, file_suffix="")
