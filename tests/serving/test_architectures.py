"""Exports of real architectures against ONNX Runtime, and a real client with our module in its place."""

import io
import subprocess
import sys

import pytest
import torch

from onnx_models import runtime_session
from slidewin._bench.networks import architectures
from slidewin._bench.networks.agreement import difference
from slidewin._bench.networks.cases import KINDS
from slidewin.onnx import InferenceSession

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

ALWAYS = {"shufflenet_v2_x0_5", "mobilevit_xxs", "lraspp_mobilenet_v3_large", "fasterrcnn_mobilenet_v3_large_320_fpn"}


def export(network, batch=1, dynamo=False, **options):
    arguments = network.model, (network.input(batch),)
    if dynamo:
        program = torch.onnx.export(*arguments, input_names=["x"], verbose=False, **options)
        return program.model_proto.SerializeToString()
    torch.onnx.export(*arguments, file := io.BytesIO(), input_names=["x"], dynamo=False, **options)
    return file.getvalue()


def assert_agree(model, inputs, is_detector=False):
    ours, theirs = InferenceSession(model), runtime_session(model)
    for x in inputs:
        actual, expected = (session.run(None, {"x": x.numpy()}) for session in (ours, theirs))
        if is_detector:  # near-ties may reorder its boxes
            expected = [dict(enumerate(expected))]
        assert difference(actual, expected) is None


@pytest.mark.parametrize(
    "name", [name if name in ALWAYS else pytest.param(name, marks=pytest.mark.zoo) for name in KINDS]
)
def test_an_export_agrees_with_onnx_runtime(name, watched):
    network, is_detector = architectures.build(name), KINDS[name] == "detector"
    assert_agree(export(network, opset_version=17), [network.input(1)], is_detector)
    assert is_detector or (len(watched.networks), watched.in_numpy) == (1, [])


@pytest.mark.parametrize("dynamo", [False, True])
def test_both_exporters_with_symbolic_sizes(dynamo, watched):
    network, sizes = architectures.build("convnext_atto"), {0: "n", 2: "h", 3: "w"}
    options = {"dynamic_shapes": (sizes,)} if dynamo else {"dynamic_axes": {"x": sizes}, "opset_version": 11}
    assert_agree(export(network, 2, dynamo, **options), [torch.randn(1, 3, 64, 97), torch.randn(3, 3, 70, 64)])
    assert (len(watched.networks), watched.in_numpy) == (2, [])


OCR = """
import sys
import numpy, cv2
if sys.argv[1] == "slidewin":
    import slidewin.onnx
    sys.modules["onnxruntime"] = slidewin.onnx
from rapidocr import RapidOCR

page = numpy.full((150, 520, 3), 255, numpy.uint8)
for row, line in enumerate(["Sliding windows 2048", "pool and convolve"]):
    cv2.putText(page, line, (20, 55 + 60 * row), cv2.FONT_HERSHEY_SIMPLEX, 1.2, (0, 0, 0), 2, cv2.LINE_AA)
print(RapidOCR()(page).txts, "onnxruntime.capi" in sys.modules)
"""


def test_rapidocr_reads_the_same_text():
    """Its three models come with the package."""
    for side in "slidewin", "onnxruntime":
        printed = subprocess.check_output([sys.executable, "-c", OCR, side], text=True).splitlines()[-1]
        assert printed == f"('Sliding windows 2048', 'pool and convolve') {side == 'onnxruntime'}"
