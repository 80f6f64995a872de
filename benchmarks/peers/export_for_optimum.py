"""Copy a model's folder, and add the ONNX graph that Optimum exports. It runs in Infinity's environment."""

import shutil
import sys

from optimum.exporters.onnx import main_export

model, folder, task = sys.argv[1:]
shutil.copytree(model, folder)
main_export(model, folder, task, library_name="transformers", do_validation=False)
