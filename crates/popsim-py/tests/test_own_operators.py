"""Operators of one's own, from Python."""

import numpy as np
import onnxruntime
import popsim
import pytest
from models import FLOAT, model
from onnx import helper, numpy_helper
from popsim import poplar
from popsim.poplar import poplin, popops

RNG = np.random.default_rng(0)
X, W, TARGET = (RNG.standard_normal(shape, np.float32) for shape in [(8, 6), (6, 6), (8, 6)])


@popsim.register_operator("test", "Affine")
class Affine(popsim.Operator):
    """It gives x × w × factor + offset, and x."""

    batched_inputs = (0,)

    def __init__(self, factor, offset):
        self.factor, self.offset = factor, offset

    def infer(self, x, w):
        return popsim.TensorType(x.dtype, (x.shape[0], w.shape[1])), x

    def lower(self, cx, x, w):
        offset = cx.graph.add_constant(self.offset)
        return popops.map(cx, lambda y, offset: y * self.factor + offset, poplin.matmul(cx, x, w), offset), x

    def lower_gradient(self, cx, operands):
        x, w = operands.inputs
        scaled = popops.map(cx, lambda gradient: gradient * self.factor, operands.output_gradients[0])
        of_x = popops.map(cx, lambda a, b: a + b, poplin.matmul(cx, scaled, w.T), operands.output_gradients[1])
        return of_x, poplin.matmul(cx, x.T, scaled) if operands.wanted[1] else None


def around(middle):
    nodes = [helper.make_node("MatMul", ["x", "first"], ["h"]), *middle, helper.make_node("Mul", ["a", "b"], ["y"])]
    return model(nodes, [("x", FLOAT, ["batch", 6])], [("y", FLOAT, ["batch", 6])], {"first": W.T / 4, "w": W / 4})


def own(name="Affine", **attributes):
    return around([helper.make_node(name, ["h", "w"], ["a", "b"], "mine", domain="test", **attributes)])


OFFSET = numpy_helper.from_array(np.arange(6, dtype=np.float32))
SPELLED_OUT = around(
    [
        helper.make_node("Constant", [], ["offset"], value=OFFSET),
        helper.make_node("Gemm", ["h", "w", "offset"], ["a"], alpha=0.5),
        helper.make_node("Identity", ["h"], ["b"]),
    ]
)


@pytest.mark.parametrize("options", [{}, {"executor": "strict"}, {"replicas": 2}, {"freeze": ["w"]}])
def test_it_runs_and_trains_as_built_in_operators_do(options):
    mine = own(factor=0.5, offset=OFFSET)
    expected = onnxruntime.InferenceSession(SPELLED_OUT.SerializeToString()).run(None, {"x": X})
    np.testing.assert_allclose(popsim.InferenceSession(mine, tiles=8).run(None, {"x": X}), expected, atol=1e-5)
    sessions = [popsim.TrainingSession(each, loss="mse", tiles=8, **options) for each in (mine, SPELLED_OUT)]
    np.testing.assert_allclose(*([each.step({"x": X, "labels": TARGET}) for _ in range(4)] for each in sessions), 1e-5)
    kinds = {op["name"]: op["kind"] for op in sessions[0].profile().ops}
    assert kinds["mine"] == kinds["Gradient___mine"] == "test.Affine"


class Failing(poplar.Codelet):
    y = poplar.Output()

    def compute(self, y):
        raise ZeroDivisionError("in compute")

    def estimate(self, graph, y):
        return 1


@pytest.mark.parametrize("place", ["__init__", "infer", "lower", "compute"])
def test_an_exception_comes_back_as_it_is(place):
    def check(here):
        if here == place:
            raise ZeroDivisionError(f"in {place}")

    @popsim.register_operator("test", "Faulty")
    class Faulty(popsim.Operator):
        def __init__(self):
            check("__init__")

        def infer(self, x, w):
            check("infer")
            return x, x

        def lower(self, cx, x, w):
            check("lower")
            y = cx.graph.add_variable_like(x)
            cx.elementwise(Failing(), y=y)
            return y, x

    with pytest.raises(ZeroDivisionError, match=f"in {place}"):
        popsim.InferenceSession(own("Faulty"), tiles=4).run(None, {"x": X})


def test_what_it_does_not_know_is_refused():
    with pytest.raises(TypeError, match="colour"):
        popsim.profile(own(factor=0.5, offset=OFFSET, colour="red"), batch_size=1)
    with pytest.raises(popsim.InvalidError, match="Unknown of domain test"):
        popsim.InferenceSession(own("Unknown"))


@pytest.mark.parametrize("writes_in", ["lower", "lower_gradient"])
def test_an_operator_that_overwrites_an_operand_is_refused(writes_in):
    @popsim.register_operator("test", f"Overwriting_{writes_in}")
    class Overwriting(Affine):
        def lower(self, cx, x, w):
            if writes_in == "lower":
                popops.map_in_place(cx, lambda w: 2 * w, w)
            return super().lower(cx, x, w)

        def lower_gradient(self, cx, operands):
            cx.program.add(poplar.Program.copy(*operands.output_gradients))
            return super().lower_gradient(cx, operands)

    trainer = popsim.TrainingSession(own(f"Overwriting_{writes_in}", factor=0.5, offset=OFFSET), loss="mse", tiles=4)
    with pytest.raises(popsim.InvalidError, match="writes to a tensor that it is given"):
        trainer.step({"x": X, "labels": TARGET})
