"""Let Python add to the logits inside OpenVINO GenAI's step, before its sampler sees them.

Its own grammars have another dialect than llguidance's, ignore some keywords, and start again with each segment. It
takes no logits processor, but it does take a graph with an operation of ours. That is added as the graph is opened, so
a stored graph needs nothing but OpenVINO.
"""

import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement, parse

import openvino
from openvino import opset13 as ops

from sagemaker_hf_inference.generation.generators.openvino_graph import GRAPH

Filler = Callable[[Any, Any], None]  # gets a step's rows of logits, and as many rows of zeros to change

_numbers = count()
# By the name of a node, as OpenVINO makes and copies the nodes itself.
_fillers: weakref.WeakValueDictionary[str, Filler] = weakref.WeakValueDictionary()


class LogitBias(openvino.Op):
    class_type_info = openvino.DiscreteTypeInfo("LogitBias", "extension")

    def __init__(self, inputs: Any = None) -> None:
        super().__init__(self, inputs)

    def validate_and_infer_types(self) -> None:
        self.set_output_type(0, self.get_input_element_type(0), self.get_input_partial_shape(0))

    def clone_with_new_inputs(self, inputs: Any) -> Any:
        """Each step makes a copy only to learn the output's shape, and an operation in Python is never freed."""
        (logits,) = inputs
        return ops.subtract(logits, logits) if logits.get_partial_shape().is_static else LogitBias(inputs)

    def get_type_info(self) -> Any:
        return self.class_type_info

    def visit_attributes(self, visitor: Any) -> bool:
        return True

    def has_evaluate(self) -> bool:
        return True

    def evaluate(self, outputs: Any, inputs: Any) -> bool:
        (logits,), (bias,) = inputs, outputs
        bias.shape = logits.shape
        bias.data.fill(0)
        _fillers[self.get_friendly_name()](logits.data[:, 0], bias.data[:, 0])
        return True


EXTENSION = openvino.OpExtension(LogitBias)


@contextmanager
def with_bias(folder: Path, filler: Filler) -> Iterator[str]:
    """A folder to open with `EXTENSION`, whose graph calls `filler` at each step. The caller keeps that alive."""
    name = f"bias-{next(_numbers)}"
    _fillers[name] = filler
    tree = parse(folder / GRAPH)
    _add_bias(tree.getroot(), name)
    with tempfile.TemporaryDirectory() as scratch:
        tree.write(graph := Path(scratch, GRAPH))
        graph.with_suffix(".bin").symlink_to((folder / GRAPH).with_suffix(".bin").resolve())
        yield scratch


def _add_bias(net: Element, name: str) -> None:
    """Edit the XML, as OpenVINO would write all weights again.

    The bias goes through a sum, since OpenVINO GenAI then still finds the head, and runs it on last positions only.
    """
    (layers,), (edges,) = net.findall("layers"), net.findall("edges")
    (result,) = layers.findall("layer[@type='Result']")
    (last,) = edges.findall(f"edge[@to-layer='{result.get('id')}']")
    head = {key: last.attrib[key] for key in ("from-layer", "from-port")}
    (logits,) = layers.findall(f"layer[@id='{head['from-layer']}']/output/port")

    def add(kind: str, version: str, name: str, sources: list[dict[str, str]], names: str = "") -> dict[str, str]:
        number, output = str(len(layers)), str(len(sources))
        layer = SubElement(layers, "layer", id=number, name=name, type=kind, version=version)
        inputs = SubElement(layer, "input")
        for port, source in enumerate(sources):
            SubElement(inputs, "port", id=str(port), precision="FP32").extend(logits)
            SubElement(edges, "edge", source | {"to-layer": number, "to-port": str(port)})
        SubElement(SubElement(layer, "output"), "port", id=output, precision="FP32", names=names).extend(logits)
        return {"from-layer": number, "from-port": output}

    bias = add("LogitBias", "extension", name, [head])
    last.attrib |= add("Add", "opset1", "biased", [head, bias], logits.attrib.pop("names"))
