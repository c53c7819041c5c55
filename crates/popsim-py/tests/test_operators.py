"""Vision, signal and selecting operators over many tiles, against onnxruntime, NumPy and ONNX's reference."""

import itertools

import numpy as np
import onnx
import onnxruntime
import popsim
import pytest
from models import one_node, simulated
from onnx import TensorProto, parser
from onnx.reference import ReferenceEvaluator

RNG = np.random.default_rng(22)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def uniform(low, high, *shape):
    return np.asarray(RNG.uniform(low, high, shape), np.float32)


def ints(*values):
    return np.array(values, np.int64)


def assert_same(actual, expected):
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if ours.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4 * np.abs(theirs).max(initial=0))
        else:
            np.testing.assert_array_equal(ours, theirs)


def boxes(*outer):
    corners = uniform(0, 40, *outer, 2)
    return np.concatenate([corners, corners + uniform(-12, 12, *outer, 2)], -1)


def regions(**more):
    corners = uniform(-6, 30, 19, 2)
    inputs = [normal(2, 9, 15, 21), np.hstack([corners, corners + uniform(0, 24, 19, 2)]), RNG.integers(0, 2, 19)]
    return one_node("RoiAlign", inputs, fed=3, output_height=3, output_width=5, spatial_scale=0.5, **more)


def suppression(*settings, **more):
    return one_node("NonMaxSuppression", [boxes(2, 301), uniform(0, 1, 2, 3, 301), *settings], fed=2, **more)


def few_values(*shape):
    return RNG.integers(-1, 2, shape).astype(np.float32)


WINDOW = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 2, 3]}
IN_ONNXRUNTIME = {
    f"GridSample {mode} {padding} {aligns}": one_node(
        "GridSample",
        [normal(2, 5, 13, 17), uniform(-2.5, 2.5, 2, 21, 19, 2)],
        fed=2,
        mode=mode,
        padding_mode=padding,
        align_corners=aligns,
    )
    for mode, padding, aligns in itertools.product(
        ["linear", "nearest", "cubic"], ["zeros", "border", "reflection"], [0, 1]
    )
} | {
    "GridSample of a volume": one_node("GridSample", [normal(2, 3, 5, 6, 7), uniform(-1.2, 1.2, 2, 9, 8, 7, 3)], fed=2),
    "AffineGrid": one_node("AffineGrid", [normal(3, 2, 3), ints(3, 1, 37, 29)]),
    "AffineGrid of a volume": one_node("AffineGrid", [normal(2, 3, 4), ints(2, 1, 7, 11, 13)], align_corners=1),
    "RoiAlign": regions(),
    "RoiAlign of fixed samples": regions(sampling_ratio=2, coordinate_transformation_mode="output_half_pixel"),
    "RoiAlign of maxima": regions(mode="max", sampling_ratio=1),
    "Col2Im": one_node("Col2Im", [normal(2, 5 * 6, 12 * 18), ints(22, 19), ints(2, 3)], **WINDOW),
    "MaxUnpool": one_node(
        "MaxUnpool",
        [normal(2, 3, 14, 15), RNG.permutation(6 * 29 * 31)[:1260].reshape(2, 3, 14, 15), ints(2, 3, 29, 31)],
        fed=2,
        kernel_shape=[2, 2],
        strides=[2, 2],
    ),
    "CenterCropPad": one_node("CenterCropPad", [normal(40, 7, 31), ints(36, 33)], axes=[-1, 0]),
    "NonZero": one_node("NonZero", [few_values(7, 31, 13)]),
    "NonZero of zeros": one_node("NonZero", [np.zeros((70, 31), bool)]),
    "Compress": one_node("Compress", [normal(5, 700, 3), normal(650) > 0], fed=2, axis=1),
    "Unique": one_node("Unique", [RNG.integers(0, 500, (30, 70))], outputs=4, sorted=0),
    "Unique rows": one_node("Unique", [few_values(5, 600)], outputs=4, axis=1),
    "NonMaxSuppression": suppression(ints(2**62), uniform(0.2, 0.2, 1), uniform(0.3, 0.3, 1)),
    "NonMaxSuppression of few": suppression(ints(9), uniform(0.5, 0.5, 1)),
    "NonMaxSuppression of none": suppression(ints(9), uniform(0.5, 0.5, 1), uniform(2, 2, 1)),
    "STFT": one_node("STFT", [normal(2, 3000, 1), np.int64(160), normal(400)]),
    "HannWindow": one_node("HannWindow", [np.int64(3001)], periodic=0),
    "HammingWindow": one_node("HammingWindow", [np.int64(3001)]),
    "BlackmanWindow": one_node("BlackmanWindow", [np.int64(3001)]),
    "MelWeightMatrix": one_node("MelWeightMatrix", [*ints(80, 400, 16000), np.float32(20), np.float32(7600)]),
    "GlobalLpPool": one_node("GlobalLpPool", [normal(3, 17, 9, 9)], p=3),
    "Det": one_node("Det", [normal(3, 17, 9, 9)]),
    "TensorScatter": one_node(
        "TensorScatter", [normal(3, 4, 50, 8), normal(3, 4, 7, 8), ints(0, 47, 111)], fed=3, opset=24, mode="circular"
    ),
}


def linear_attention(heads, decay, beta, **more):
    queries, keys, values = heads
    inputs = [normal(2, 9, queries * 8), normal(2, 9, keys * 8) / 3, normal(2, 9, values * 6), normal(2, values, 8, 6)]
    inputs += [uniform(-1, 0, 2, 9, decay), uniform(0, 1, 2, 9, beta)]
    return one_node("LinearAttention", inputs, fed=6, opset=29, q_num_heads=queries, kv_num_heads=keys, **more)


def newest(op, inputs, **more):
    return one_node(op, inputs, fed=len(inputs), opset=29, **more)


SOFT_CAP = parser.parse_graph("cap (float[b, h, q, k] scores) => (float[b, h, q, k] y) { y = Tanh(scores) }")
IN_THE_REFERENCE = {
    "DeformConv": newest(
        "DeformConv",
        [normal(2, 8, 9, 7), normal(6, 4, 2, 3), normal(2, 48, 6, 6), normal(6), uniform(0, 1, 2, 24, 6, 6)],
        group=2,
        offset_group=4,
        **WINDOW,
    ),
    "LinearAttention": linear_attention([8, 4, 4], 32, 1, outputs=2),
    "LinearAttention of more values": linear_attention([2, 2, 6], 6, 6, outputs=3, v_num_heads=6),
    "CausalConvWithState": newest(
        "CausalConvWithState",
        [normal(2, 37, 50), normal(37, 1, 4), normal(37), normal(2, 37, 6)],
        outputs=2,
        dilation=2,
        activation="silu",
    ),
    "FlexAttention": newest(
        "FlexAttention",
        [normal(2, 4, 21, 8), normal(2, 2, 33, 8), normal(2, 2, 33, 5)],
        domain="ai.onnx.preview",
        score_mod=SOFT_CAP,
    ),
    "BitCast": newest("BitCast", [normal(50, 71)], to=TensorProto.INT32),
    "Log1p": newest("Log1p", [uniform(-0.5, 2, 3000)]),
    "Expm1": newest("Expm1", [normal(3000) / 1e6]),
    "SwiGLU": newest("SwiGLU", [normal(3000), normal(3000)], alpha=1.7),
    "GeGLU": newest("GeGLU", [normal(3000), normal(3000)], approximate="tanh"),
    "Gemm of a batch": newest("Gemm", [normal(3, 20, 30), normal(17, 20), normal(17)], transA=1, transB=1, alpha=0.5),
    "SpaceToDepth": newest("SpaceToDepth", [normal(2, 3, 20, 30)], blocksize=2, mode="CRD"),
    "HammingWindow of opset 29": newest("HammingWindow", [np.int64(301)], beta=0.3),
    "MeanVarianceNormalization": newest("MeanVarianceNormalization", [normal(2, 3, 20, 30)], epsilon=0.25),
    "Mod of floats": newest("Mod", [normal(3000) * 5, normal(3000)]),
    **{
        f"BitShift {way}": newest(
            "BitShift", [RNG.integers(-128, 128, 3000, np.int8), RNG.integers(-3, 11, 3000, np.int8)], direction=way
        )
        for way in ("LEFT", "RIGHT")
    },
}


@pytest.mark.parametrize("name", IN_ONNXRUNTIME)
def test_an_operator_agrees_with_onnxruntime(name):
    model, feed = IN_ONNXRUNTIME[name]
    assert_same(simulated(model, feed), onnxruntime.InferenceSession(model).run(None, feed))


@pytest.mark.parametrize("name", IN_THE_REFERENCE)
def test_an_operator_agrees_with_the_reference(name):
    model, feed = IN_THE_REFERENCE[name]
    assert_same(simulated(model, feed), ReferenceEvaluator(onnx.load_from_string(model)).run(None, feed))


@pytest.mark.parametrize("length", [1, 2, 31, 37, 60, 2 * 41, 400, 2048])
def test_transforms_agree_with_numpy(length):
    def transformed(x, **more):
        y = simulated(*one_node("DFT", [x, np.int64(length), np.int64(1)], **more))[0]
        return y[..., 0] + (1j * y[..., 1] if y.shape[-1] == 2 else 0)

    x = normal(2, 300, 3, 2)
    signal = x[..., 0] + 1j * x[..., 1]
    for ours, theirs in [
        (transformed(x), np.fft.fft(signal, length, 1)),
        (transformed(x, inverse=1), np.fft.ifft(signal, length, 1)),
        (transformed(x[..., :1], onesided=1), np.fft.rfft(signal.real, length, 1)),
        (transformed(x, inverse=1, onesided=1), np.fft.irfft(signal, length, 1)),
    ]:
        np.testing.assert_allclose(ours, theirs, atol=1e-5 * np.abs(theirs).max())


def test_a_transform_takes_far_fewer_operations_than_a_matrix_would():
    model, _ = one_node("DFT", [normal(1, 16384, 2)])
    assert popsim.profile(model).flops < 8 * 16384**2 / 100


def test_draws_follow_their_chances():
    chances = np.array([0, 0.1, 0.6, 0.3, 0], np.float32)
    ones = simulated(*one_node("Bernoulli", [np.tile(chances, (4000, 1))]))[0]
    np.testing.assert_allclose(ones.mean(0), chances, rtol=0.15)
    with np.errstate(divide="ignore"):
        logits = np.log([chances, chances[::-1]]) + 3
    classes = simulated(*one_node("Multinomial", [logits], sample_size=4000))[0]
    np.testing.assert_allclose([np.bincount(row, minlength=5) / 4000 for row in classes], np.exp(logits - 3), rtol=0.15)


def test_what_has_no_place_on_an_ipu_is_listed_in_one_message():
    model = parser.parse_model("""<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 4]>
        g (uint8[9] x) => (float[9] y) { image = ImageDecoder(x)  y = ai.onnx.ml.Scaler(image) }""")
    with pytest.raises(popsim.PopsimError, match=r"ImageDecoder, Scaler .* no place on an IPU"):
        popsim.InferenceSession(model)
