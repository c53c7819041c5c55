"""Number formats against ml_dtypes, and quantized and fused operators against onnxruntime."""

import ml_dtypes
import numpy as np
import onnxruntime
import popsim
import pytest
from models import MICROSOFT, one_node, simulated
from onnx import TensorProto, helper, numpy_helper, parser

RNG = np.random.default_rng(20)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def scales(*shape):
    return RNG.uniform(0.01, 0.05, shape).astype(np.float32)


def codes(dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return np.asarray(RNG.integers(limits.min, limits.max + 1, shape)).astype(dtype)


def int32(*values):
    return np.array(values, np.int32)


def contributed(op, inputs, **more):
    return one_node(op, inputs, domain=MICROSOFT, **more)


def attention(mask=None, past=None, bias=None, **more):
    inputs = [normal(2, 5, 16), normal(16, 48) / 4, normal(48), mask, past, bias]
    return contributed("Attention", inputs, outputs=1 if past is None else 2, num_heads=2, **more)


def grouped(steps, held, lengths, packed=False, **more):
    batch = len(lengths)
    new = [normal(batch, steps, 128), None, None] if packed else [normal(batch, steps, w) for w in (64, 32, 32)]
    past = [normal(batch, 2, held, 16) for _ in range(2)]
    angles = normal(16, 8)
    caches = [np.cos(angles), np.sin(angles)] if "do_rotary" in more else []
    inputs = [*new, *past, int32(*lengths) - 1, np.int32(max(lengths)), *caches]
    return contributed("GroupQueryAttention", inputs, outputs=3, fed=5, num_heads=4, kv_num_heads=2, **more)


def n_bits(bits, k, zero_points):
    blocks = -(-k // 32)
    zeros = {
        None: None,
        "packed": codes(np.uint8, 40, -(-blocks * bits // 8)),
        "floats": scales(40, blocks) * 200,
    }[zero_points]
    inputs = [normal(2, 3, k), codes(np.uint8, 40, blocks, 4 * bits), scales(40, blocks), zeros, None, normal(40)]
    return contributed("MatMulNBits", inputs, K=k, N=40, bits=bits, block_size=32)


def rotary(x, positions, half, **more):
    angles = normal(12, half)
    return contributed("RotaryEmbedding", [x, np.array(positions), np.cos(angles), np.sin(angles)], fed=2, **more)


PADDING = int32([1, 1, 1, 1, 1], [1, 1, 1, 0, 0])
IDS = RNG.integers(0, 30, (2, 5))
CASES = {
    "quantize by ragged blocks": one_node(
        "QuantizeLinear", [normal(70, 50), scales(70, 4), codes(np.uint8, 70, 4)], block_size=16
    ),
    "dequantize int4 by blocks": one_node(
        "DequantizeLinear",
        [codes(ml_dtypes.int4, 64, 33), scales(4, 33), codes(ml_dtypes.int4, 4, 33)],
        fed=0,
        axis=0,
        block_size=16,
    ),
    "dynamic quantize": one_node("DynamicQuantizeLinear", [normal(90, 70)], outputs=3),
    "dynamic quantize of zeros": one_node("DynamicQuantizeLinear", [np.zeros(5, np.float32)], outputs=3),
    "linear product": one_node(
        "QLinearMatMul",
        [codes(np.uint8, 2, 9, 700), scales(), np.uint8(120), codes(np.uint8, 700, 8), scales(8)]
        + [codes(np.uint8, 8), np.float32(9), np.uint8(101)],
    ),
    "dynamic product": contributed(
        "DynamicQuantizeMatMul", [normal(2, 9, 40), codes(np.uint8, 40, 8), scales(8), codes(np.uint8, 8), normal(8)]
    ),
    "integers to float": contributed(
        "MatMulIntegerToFloat",
        [codes(np.uint8, 9, 40), codes(np.uint8, 40, 8), scales(1), scales(8), codes(np.uint8, 1), None, normal(8)],
    ),
    "4 bits": n_bits(4, 96, None),
    "4 bits with a short block": n_bits(4, 80, "packed"),
    "4 bits with float zero points": n_bits(4, 64, "floats"),
    "2 bits": n_bits(2, 96, "packed"),
    "8 bits": n_bits(8, 96, None),
    **{
        f"bnb4 of type {kind}": contributed(
            "MatMulBnb4", [normal(3, 35), codes(np.uint8, 368), scales(23)], K=35, N=21, block_size=32, quant_type=kind
        )
        for kind in (0, 1)
    },
    "lookup of int4": contributed(
        "GatherBlockQuantized",
        [codes(ml_dtypes.int4, 30, 64), IDS, scales(30, 2), codes(ml_dtypes.int4, 30, 2)],
        fed=0,
        block_size=32,
    ),
    "lookup of uint4": contributed(
        "GatherBlockQuantized", [codes(ml_dtypes.uint4, 30, 48), IDS, scales(30, 2)], fed=0, block_size=32
    ),
    "lookup of bytes": contributed(
        "GatherBlockQuantized", [codes(np.uint8, 30, 32), IDS, scales(30, 2)], fed=0, block_size=32
    ),
    "lookup of bytes with zero points": contributed(
        "GatherBlockQuantized",
        [codes(np.uint8, 30, 48), IDS, scales(30, 3), codes(np.uint8, 30, 2)],
        fed=0,
        block_size=32,
    ),
    "attention": attention(PADDING),
    "attention by lengths": attention(int32(5, 2), scale=0.2),
    "attention by ends and starts": attention(int32(5, 4, 0, 2)),
    "attention with a bias": attention(
        RNG.integers(0, 2, (2, 5, 5), np.int32) | np.eye(5, dtype=np.int32), None, normal(1, 2, 5, 5)
    ),
    "attention with a past": attention(None, normal(2, 2, 2, 3, 8), unidirectional=1),
    "attention of three widths": attention(qkv_hidden_sizes=[12, 12, 24]),
    "multi-head": contributed(
        "MultiHeadAttention",
        [normal(2, 3, 16), normal(2, 5, 16), normal(2, 5, 8), normal(40), PADDING, normal(2, 1, 3, 5)],
        num_heads=2,
    ),
    "multi-head with a past": contributed(
        "MultiHeadAttention",
        [
            normal(2, 3, 16),
            normal(2, 3, 16),
            normal(2, 3, 16),
            None,
            None,
            None,
            normal(2, 2, 4, 8),
            normal(2, 2, 4, 8),
        ],
        outputs=3,
        num_heads=2,
        unidirectional=1,
    ),
    "multi-head of cached keys": contributed(
        "MultiHeadAttention", [normal(2, 3, 16), normal(2, 2, 5, 8), normal(2, 2, 5, 8), normal(48)], num_heads=2
    ),
    "grouped prompt": grouped(6, 0, [6, 6], do_rotary=1),
    "grouped packed prompt in a window": grouped(6, 0, [6], packed=True, local_window_size=3, softcap=2.0),
    "grouped step": grouped(1, 7, [8, 4], do_rotary=1, rotary_interleaved=1),
    "grouped step with room to spare": grouped(1, 12, [8, 4]),
    "grouped later prompt": grouped(3, 4, [7], do_rotary=1),
    "rotary from an offset": rotary(normal(2, 4, 16), [3], 4),
    "rotary of part of a head": rotary(
        normal(2, 2, 4, 8), [[0, 1, 2, 3], [5, 6, 7, 9]], 2, interleaved=1, num_heads=2, rotary_embedding_dim=4
    ),
    "embedding": contributed(
        "EmbedLayerNormalization",
        [
            IDS.astype(np.int32),
            None,
            normal(30, 8),
            normal(9, 8),
            None,
            normal(8),
            normal(8),
            PADDING,
            int32([4, 3, 2, 1, 0]),
        ],
        outputs=3,
    ),
    "skip norm": contributed("SkipLayerNormalization", [normal(2, 9, 32), normal(1, 9, 32), normal(32)]),
    "skip rms norm": contributed(
        "SkipSimplifiedLayerNormalization", [normal(2, 9, 32), normal(2, 9, 32), normal(32), normal(32)]
    ),
    "rms norm": one_node("SimplifiedLayerNormalization", [normal(2, 9, 32), normal(32)]),
    "quick gelu": contributed("QuickGelu", [normal(50, 40)]),
    "fused product": contributed("FusedMatMul", [normal(2, 7, 5), normal(2, 6, 7)], transA=1, transB=1, alpha=0.3),
    "fused product of batches": contributed(
        "FusedMatMul", [normal(5, 2, 7), normal(7, 2, 6)], transBatchA=1, transBatchB=1
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_an_operator_gives_what_onnxruntime_does(name):
    model, feed = CASES[name]
    expected = onnxruntime.InferenceSession(model).run(None, feed)
    for actual, wanted in zip(simulated(model, feed), expected, strict=True):
        assert actual.dtype == wanted.dtype
        np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=2e-5 * np.abs(wanted).max())


@pytest.mark.parametrize("options", [{}, {"half": True, "partials": "f16", "stochastic_rounding": True}])
def test_sums_of_integers_are_exact_beyond_the_digits_of_float32(options):
    a, b = codes(np.uint8, 5, 3000) | 192, codes(np.uint8, 3000, 7) | 192
    zeros = [np.arange(5, dtype=np.uint8), np.arange(7, dtype=np.uint8)]
    [product] = simulated(*one_node("MatMulInteger", [a, b, *zeros]), **options)
    np.testing.assert_array_equal(product, (a.astype(int) - zeros[0][:, None]) @ (b.astype(int) - zeros[1]))

    for channels, side in [(70, 3), (2, 20)]:
        x, weights = codes(np.uint8, 1, 2 * channels, 21, 21) | 192, codes(np.uint8, 4, channels, side, side) | 192
        model, feed = one_node("ConvInteger", [x, weights, np.uint8(3)], group=2, pads=[1, 0, 1, 0])
        [expected] = onnxruntime.InferenceSession(model).run(None, feed)
        assert expected.max() > 2**24
        np.testing.assert_array_equal(simulated(model, feed, **options)[0], expected)


def test_half_precision_leaves_the_rescaling_of_integer_sums_in_float32():
    x, weights, scale = normal(6, 400), codes(np.int8, 400, 9), np.float32(2e-4)
    text = """<ir_version: 10, opset_import: ["" : 21]> dense (float[6, 400] x) => (float[6, 9] y) {
        q, x_scale, zero = DynamicQuantizeLinear(x)
        sums = MatMulInteger(q, weights, zero)
        floats = Cast<to = 1>(sums)
        both = Mul(x_scale, scale)
        y = Mul(floats, both)
    }"""
    model = parser.parse_model(text)
    model.graph.initializer.extend(map(numpy_helper.from_array, [weights, np.asarray(scale)], ["weights", "scale"]))
    np.testing.assert_allclose(simulated(model, {"x": x}, half=True)[0], x @ weights * scale, atol=0.01)


def test_rotary_tables_are_not_quantized():
    model, feed = CASES["rotary from an offset"]
    np.testing.assert_array_equal(simulated(model, feed, weights="int4")[0], simulated(model, feed)[0])


def test_an_embedding_table_of_one_number_is_refused():
    inputs = [IDS.astype(np.int32), None, normal(), normal(9, 8), None, normal(8), normal(8)]
    with pytest.raises(popsim.InvalidError, match="has no axis 0"):
        simulated(*contributed("EmbedLayerNormalization", inputs))


FLOATS = ["bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float4_e2m1fn"]


@pytest.mark.parametrize("name", FLOATS)
def test_every_code_and_every_boundary_converts_as_in_ml_dtypes(name):
    dtype = np.dtype(name)
    every = np.arange(2 ** ml_dtypes.finfo(dtype).bits).astype(f"u{dtype.itemsize}").view(dtype)
    values = every.astype(np.float32)
    np.testing.assert_array_equal(simulated(*one_node("Cast", [every], to=TensorProto.FLOAT))[0], values)

    finite = np.unique(values[np.isfinite(values)])
    ties = finite[:-1] / 2 + finite[1:] / 2
    beyond = np.float32([np.inf, -np.inf, 3.4e38, -3.4e38])
    numbers = np.concatenate([finite, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), beyond])
    to = helper.np_dtype_to_tensor_dtype(dtype)
    for saturate in (0, 1):
        held = np.clip(numbers, finite[0], finite[-1]) if saturate and name != "bfloat16" else numbers
        [actual] = simulated(*one_node("Cast", [numbers], to=to, saturate=saturate))
        assert actual.dtype == dtype
        np.testing.assert_array_equal(actual.astype(np.float32), held.astype(dtype).astype(np.float32))


def test_arithmetic_on_bfloat16_is_rounded_to_it():
    a, b = (normal(40, 40).astype(ml_dtypes.bfloat16) for _ in range(2))
    np.testing.assert_array_equal(simulated(*one_node("Mul", [a, b]))[0], a * b)


X, Y = RNG.standard_normal((2, 60, 60))


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        (one_node("MatMul", [X, Y]), X @ Y),
        (one_node("Div", [X, Y]), X / Y),
        (one_node("Sin", [X]), np.sin(X)),
        (one_node("Less", [X, np.nextafter(X, Y)]), X < Y),
        (one_node("ReduceMean", [X], keepdims=0), X.mean()),
        (one_node("ReduceL2", [X], keepdims=0), np.linalg.norm(X)),
        (one_node("CumSum", [X, np.int64(0)]), X.cumsum(0)),
        (one_node("Softmax", [X]), np.exp(X) / np.exp(X).sum(1, keepdims=True)),
        (one_node("TopK", [1 + X * 1e-10, np.array([3])], outputs=2), -np.sort(-(1 + X * 1e-10))[:, :3]),
    ],
)
def test_float64_keeps_its_digits(node, expected):
    np.testing.assert_allclose(simulated(*node)[0], expected, rtol=1e-13, atol=1e-13)


def test_the_comparison_gives_the_error_that_the_outputs_have():
    weights = normal(64, 48)
    model, feed = one_node("MatMul", [normal(8, 64), weights])
    exact = feed["in0"] @ weights
    for options in [{"weights": "int4"}, {"half": True}, {"fp8": True, "target": "ipu21"}]:
        error = np.linalg.norm(simulated(model, feed, **options)[0] - exact) / np.linalg.norm(exact)
        comparison = popsim.compare_f32(model, feed, tiles=24, **options)
        assert comparison.outputs[0]["relative"] == pytest.approx(error, rel=0.01)
        assert [node["kind"] for node in comparison.nodes] == ["MatMul"]
    with pytest.raises(popsim.InvalidError, match="ipu2.*no fp8 unit"):
        popsim.profile(model, fp8=True)
