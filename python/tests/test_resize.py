import numpy as np
import onnx.parser

import tensorlift

SHIFTING = """
<ir_version: 8, opset_import: ["" : 12]>
resize (float[n, m] x, int64[2] sizes) => (float[?, ?] y) <float[0] none = {}> {
    y = Resize <
        coordinate_transformation_mode = "tf_half_pixel_for_nn", nearest_mode = "round_prefer_ceil"
    > (x, none, none, sizes)
}
"""


def test_an_axis_that_keeps_its_extent_in_a_call_is_not_shifted():
    model = tensorlift.compile(onnx.parser.parse_model(SHIFTING).SerializeToString())
    x = np.float32([[1, 2], [3, 4]])
    [y] = model.run(None, {"x": x, "sizes": np.int64([2, 4])})
    np.testing.assert_array_equal(y, [[1, 2, 2, 2], [3, 4, 4, 4]])
