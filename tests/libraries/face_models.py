"""Small networks with random weights, and the interfaces of insightface's own.

Those are not on the hub, and their licence is for research only.
"""

import onnx

from tests.models import model, noise

STRIDES, ANCHORS = (8, 16, 32), 2
# Of each kind of the detector's output: the values for one anchor, and what follows the layer.
HEADS = {"score": (1, "Sigmoid({})"), "box": (4, "Abs({}) + 1.0"), "points": (10, "{}")}


def save_face_models(folder):
    onnx.save(_detector(), folder / "detector.onnx")
    onnx.save(_classifier(112, 128), folder / "recogniser.onnx")
    onnx.save(_classifier(96, 3), folder / "attributes.onnx")


def _filters(outputs, inputs, seed):
    return noise(outputs, inputs, 3, 3, seed=seed) / (9 * inputs) ** 0.5


def _trunk():
    """`f2` to `f32`, each named after its stride."""
    lines, weights = [], {"slope": noise(16, 1, 1)}
    for stride in (2, 4, *STRIDES):
        source, inputs = (f"f{stride // 2}", 16) if stride > 2 else ("x", 3)
        weights[f"W{stride}"] = _filters(16, inputs, stride)
        layer = f"Conv({source}, W{stride}, strides=[2, 2], pads=[1, 1, 1, 1])"
        lines.append(f"f{stride} = PRelu({layer}, slope)")
    return lines, weights


def _detector():
    """As in SCRFD's files, the height and the width share a name, and the outputs claim 640²."""
    lines, weights, shapes = *_trunk(), []
    for head, (width, activation) in HEADS.items():
        for stride in STRIDES:
            weights[name := f"{head}{stride}"] = _filters(ANCHORS * width, 16, width + stride)
            layer = f"Transpose(Conv(f{stride}, {name}, pads=[1, 1, 1, 1]), perm=[2, 3, 0, 1])"
            lines.append(f"y_{name} = " + activation.format(f"Reshape({layer}, [-1, {width}])"))
            shapes.append([(640 // stride) ** 2 * ANCHORS, width])
    detector = model("\n".join(lines), 11, x="float32[1, 3, h, w]", **weights)
    for axis in detector.graph.input[0].type.tensor_type.shape.dim[2:]:
        axis.dim_param = "?"
    return _declaring(detector, shapes)


def _classifier(side, outputs):
    """As in ArcFace's files, the input takes any batch, and the output claims one row."""
    lines, weights = _trunk()
    lines.append("y = Gemm(Flatten(f32), D)")
    weights["D"] = noise(16 * (-(-side // 32)) ** 2, outputs) / 16
    network = model("\n".join(lines), 11, x=f"float32[n, 3, {side}, {side}]", **weights)
    return _declaring(network, [[1, outputs]])


def _declaring(network, shapes):
    for output, shape in zip(network.graph.output, shapes, strict=True):
        output.type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, shape))
    return network
