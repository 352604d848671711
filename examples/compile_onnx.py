"""Compiles an ONNX model that has a deformable convolution, and runs it at two sizes."""

import numpy as np
import onnx
import onnx.reference

import tvmops
import tvmops.relax

MODEL = """
<ir_version: 9, opset_import: ["": 19]>
layer (float[1, 8, height, width] x) => (float[1, 8, height, width] y) {
    offset = Conv <pads = [1, 1, 1, 1]> (x, predictor)
    sampled = DeformConv <pads = [1, 1, 1, 1]> (x, weight, offset)
    y = Relu (sampled)
}
"""


def main() -> None:
    model, rng = onnx.parser.parse_model(MODEL), np.random.default_rng(0)
    for name, outputs in (("predictor", 18), ("weight", 8)):
        values = rng.normal(0, 0.1, (outputs, 8, 3, 3)).astype("float32")
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))

    compiled = tvmops.relax.compile(tvmops.relax.from_onnx(model), tvmops.host_target())

    for size in ((6, 6), (5, 9)):
        x = rng.normal(size=(1, 8, *size)).astype("float32")
        y = np.from_dlpack(compiled(x))
        (expected,) = onnx.reference.ReferenceEvaluator(model).run(None, {"x": x})
        np.testing.assert_allclose(y, expected, atol=1e-5)
        print(f"{x.shape} -> {y.shape}, as ONNX's reference has it")


if __name__ == "__main__":
    main()
