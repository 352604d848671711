"""Calls an exported library from Python, without TVM's compiler.

python -m tvmops.export kernels.so --function blur depthwise_conv2d_nhwc channels=16,size=any
python examples/call_library.py kernels.so
"""

import sys

import numpy as np

import tvmops.export


def main(path: str) -> None:
    blur = tvmops.export.load(path)["blur"]
    image, weight = np.ones((1, 5, 7, 16), "float32"), np.ones((16, 1, 3, 3), "float32")
    out = np.empty_like(image)
    blur(image, weight, out)
    print(f"corner {out[0, 0, 0, 0]:g}, middle {out[0, 2, 3, 0]:g}")


if __name__ == "__main__":
    main(sys.argv[1])
