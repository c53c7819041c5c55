"""Graphs, codelets and the op libraries from Python."""

import runpy
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import popsim
import pytest
from popsim import poplar
from popsim.poplar import Program, poplin, popnn, popops, popsparse

EXAMPLES = Path(__file__).parents[1] / "examples"
EXECUTORS = ["fast", "strict"]
RNG = np.random.default_rng(0)


def random(*shape):
    return RNG.standard_normal(shape, np.float32)


def computed(build, *arrays, executor="strict"):
    graph = poplar.Graph(tiles=12)
    cx = poplar.Cx(graph)
    graph.create_host_read("result", build(cx, *map(graph.add_constant, arrays)))
    engine = poplar.Engine(graph, cx.program, executor=executor)
    engine.run()
    return engine.read("result")


class Sum(poplar.Codelet):
    x = poplar.Input()
    out = poplar.Output()

    def compute(self, x, out):
        if (x < -100).any():
            raise KeyError("too small")
        out[...] = x.sum()

    def estimate(self, graph, x, out):
        return poplar.Cost(1000 * x.size, flops=x.size)


def suffix_sums(codelet=None, dtype=np.float32, **options):
    graph = poplar.Graph(tiles=4)
    x, out = (graph.add_variable(dtype, 4, name, tile=0) for name in ["x", "out"])
    sums = graph.add_compute_set("sums")
    for tile in range(4):
        graph.set_tile_mapping(x[tile], tile)
        graph.add_vertex(sums, tile, codelet or Sum(), x=x[tile:], out=out[tile])
    graph.create_host_write("x", x)
    graph.create_host_read("out", out)
    return poplar.Engine(graph, sums, **options)


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int32, np.int8])
def test_vertices_compute_and_are_charged(executor, dtype):
    engine = suffix_sums(dtype=dtype, executor=executor)
    engine.write("x", [1, 2, 3, -1])
    engine.run()
    assert engine.read("out").tolist() == [5, 4, 2, -1]
    profile = engine.profile()
    assert 4000 <= profile.cycles["compute"] < 5000
    assert profile.flops == 10
    # The tiles fetch 3, 2 and 1 elements, and three send their sums.
    assert profile.exchange_bytes == 9 * np.dtype(dtype).itemsize


@pytest.mark.parametrize("executor", EXECUTORS)
def test_an_exception_comes_back_with_its_vertex_and_tile_and_the_engine_goes_on(executor):
    class Picky(Sum):
        def compute(self, x, out):
            super().compute(x[:1], out)

    engine = suffix_sums(Picky(), executor=executor)
    engine.write("x", [1, 2, -300, 4])
    with pytest.raises(KeyError, match="too small") as raised:
        engine.run()
    assert (raised.value.vertex, raised.value.tile) == ("Picky", 2)
    assert raised.value.__notes__ == ["in the vertex Picky on tile 2, in the step `sums`"]
    assert raised.traceback[-1].name == "compute"
    engine.write("x", [1, 2, 3, 4])
    engine.run()
    assert engine.read("out").tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize(
    ("mistake", "error", "cause"),
    [
        (lambda x, out: None, popsim.InvalidError, "must write every element of the output `out`"),
        (lambda x, out: out.__iadd__(x.sum()), popsim.InvalidError, "make it InOut"),
        (lambda x, out: x.fill(0), ValueError, "read-only"),
    ],
)
def test_a_codelet_that_misuses_a_field_is_stopped(dtype, mistake, error, cause):
    engine = suffix_sums(type("Wrong", (Sum,), {"compute": staticmethod(mistake)})(), dtype)
    engine.write("x", [1, 2, 3, 4])
    with pytest.raises(error, match=cause):
        engine.run()


def test_mistakes_in_a_graph_name_their_cause():
    class Typed(Sum):
        x = poplar.Input(np.int32)

    graph = poplar.Graph(tiles=2)
    x, step = graph.add_variable(np.float32, [2, 3]), graph.add_compute_set()
    for call, cause in [
        (lambda: graph.add_vertex(step, 0, Sum(), x=x), "field `out` is not connected"),
        (lambda: graph.add_vertex(step, 0, Sum(), x=x, outt=x), "the nearest is `out`"),
        (lambda: graph.add_vertex(step, 0, Typed(), x=x, out=x), "holds int32"),
        (lambda: graph.add_vertex(step, 2, Sum(), x=x, out=x), "has 2 tiles"),
        (lambda: graph.add_variable(np.complex64, 1), "complex64: is not supported"),
        (lambda: graph.add_constant([2**40]), "do not fit int32"),
        (lambda: x.reshape(4), "4"),
        (lambda: popops.reduce(poplar.Cx(graph), x, 2), "axis 2"),
        (lambda: poplar.Engine(graph, Program.copy(x, x[0])), "copy"),
    ]:
        with pytest.raises(popsim.InvalidError, match=cause):
            call()
    big = graph.add_variable(np.float32, 10**6, "big", tile=0)
    with pytest.raises(popsim.DoesNotFitError):
        poplar.Engine(graph, Program.print_tensor("big", big))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[1],
        lambda x: x[-1, 1:, ::2],
        lambda x: x[..., ::-1][None, :, 3:0:-2],
        lambda x: x[:, 9:],
        lambda x: x[:, :, 0:3:-1],
        lambda x: x.transpose(2, 0, -2).reshape(-1, 4).T,
        lambda x: x.flatten()[7],
    ],
)
def test_views_are_numpys(view):
    x = random(3, 4, 5)
    np.testing.assert_array_equal(computed(lambda cx, x: view(x), x), view(x), strict=True)


def test_programs_loop_branch_and_stream(capsys):
    graph = poplar.Graph(tiles=4)
    value, going = graph.add_variable(np.int32, []), graph.add_variable(bool, [])
    start, trail = graph.add_input_stream("start", np.int32, []), graph.add_output_stream("trail", np.int32, [])
    test, step, halve, triple = (poplar.Cx(graph) for _ in range(4))
    test.add(Program.copy(popops.map(test, lambda n: n != 1, value), going))
    popops.map_in_place(halve, lambda n: n / 2, value)
    popops.map_in_place(triple, lambda n: 3 * n + 1, value)
    step.add(Program.switch(popops.map(step, lambda n: n % 2, value), {0: halve.program}, triple.program))
    step.add(Program.copy_to_host(value, trail))
    loop = Program.repeat_while(test.program, going, step.program)
    after = Program.if_else(going, Program(), Program.print_tensor("end", value))
    engine = poplar.Engine(graph, Program.repeat(2, Program(Program.copy_from_host(start, value), loop, after)))
    for first in [3, 4]:
        engine.feed("start", first)
    engine.run()
    assert [int(item) for item in engine.drain("trail")] == [10, 5, 16, 8, 4, 2, 1, 2, 1]
    assert capsys.readouterr().out == "end: 1\n" * 2


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def windows(x):
    return np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))


A, B, IMAGE, KERNEL = random(6, 8), random(8, 5), random(2, 3, 6, 6), random(4, 3, 3, 3)
ROWS = np.array([4, 0, 4], np.int32)


@pytest.mark.parametrize(
    ("build", "arrays", "expected"),
    [
        (lambda cx, a, b: poplin.matmul(cx, a, b), [A, B], A @ B),
        (
            lambda cx, x, w: poplin.convolution(cx, x, w, stride=2, padding=1),
            [IMAGE, KERNEL],
            np.einsum("nchwij,ocij->nohw", windows(IMAGE)[:, :, ::2, ::2], KERNEL),
        ),
        (
            lambda cx, a: popops.map(cx, lambda x, y: (x > y).select(x.exp(), 1 - y), a, a[0]),
            [A],
            np.where(A > A[0], np.exp(A), 1 - A[0]),
        ),
        (lambda cx, a: popops.reduce(cx, a, -1, "max"), [A], A.max(1)),
        (lambda cx, a: popops.cumulative(cx, a, 0), [A], A.cumsum(0)),
        (lambda cx, a: popops.sort(cx, a)[0], [A], np.sort(A)),
        (lambda cx, a: popops.top_k(cx, a, 2)[1], [A], np.argsort(-A)[:, :2]),
        (popops.arg_max, [A], A.argmax(1)),
        (popops.gather, [A, ROWS], A[ROWS]),
        (
            lambda cx, a, rows: popops.scatter(cx, popops.zeros(cx, a.dtype, a.shape), rows, a[:3], op="sum"),
            [A, ROWS],
            np.eye(6)[ROWS].T @ A[:3],
        ),
        (lambda cx: popops.cast(cx, popops.iota(cx, np.int32, 5), np.float32), [], np.arange(5)),
        (popnn.softmax, [A], softmax(A)),
        (popnn.log_softmax, [A], np.log(softmax(A))),
        (
            lambda cx, a: popnn.layer_norm(cx, a, a[0], epsilon=0),
            [A],
            (A - A.mean(1, keepdims=True)) / A.std(1, keepdims=True) * A[0],
        ),
        (lambda cx, x: popnn.pool(cx, x, "average", 2), [IMAGE], IMAGE.reshape(2, 3, 3, 2, 3, 2).mean((3, 5))),
    ],
)
def test_the_op_libraries_compute_what_numpy_does(build, arrays, expected):
    np.testing.assert_allclose(computed(build, *arrays), expected, atol=1e-4)


def test_a_sparse_product_takes_only_its_blocks():
    matrix = random(8, 8) * np.kron([[0, 1], [1, 1]], np.ones((4, 4), np.float32)).astype(np.float32)
    pattern = popsparse.Pattern(matrix, block=4)
    assert pattern.positions.tolist() == [[0, 1], [1, 0], [1, 1]]
    found = computed(lambda cx, *operands: popsparse.matmul(cx, pattern, *operands), pattern.blocks_of(matrix), B)
    np.testing.assert_allclose(found, matrix @ B, atol=1e-5)


def test_elementwise_vertices_stay_with_their_data():
    class Double(poplar.Codelet):
        x = poplar.InOut()

        def compute(self, x):
            x *= 2

        def estimate(self, graph, x):
            return graph.worker_cycles(x.size)

    graph = poplar.Graph(tiles=7)
    values = random(30, 50)
    x = graph.add_variable(np.float32, values.shape)
    graph.set_initial_value(x, values)
    graph.create_host_read("x", x)
    cx = poplar.Cx(graph)
    cx.elementwise(Double(), x=x.T)
    engine = poplar.Engine(graph, Program.repeat(3, cx.program))
    engine.run()
    np.testing.assert_array_equal(engine.read("x"), 8 * values)
    assert (engine.profile().exchange_bytes, engine.profile().tiles_used) == (0, len(graph.tile_mapping(x)))


def test_the_notebook_runs_and_shows_the_report():
    notebook = nbformat.read(EXAMPLES / "matrix_vector.ipynb", 4)
    nbclient.execute(notebook)
    assert "popsim report" in notebook.cells[-1].outputs[0].data["text/html"]


def test_the_example_with_its_own_operator_learns(capsys):
    losses = runpy.run_path(EXAMPLES / "own_operator.py")["main"]()
    assert losses[-1] < losses[0] / 50
    assert "Gradient___snake takes" in capsys.readouterr().out


@pytest.mark.parametrize("shapes", [((3,), (3,)), ((2, 3), (3,)), ((3,), (4, 3, 2)), ((2, 1, 5, 3), (4, 3, 2))])
def test_a_product_takes_vectors_and_broadcasts(shapes):
    lhs, rhs = (random(*shape) for shape in shapes)
    np.testing.assert_allclose(computed(poplin.matmul, lhs, rhs), lhs @ rhs, atol=1e-6, strict=True)


def test_a_codelet_that_returns_its_result_is_refused():
    class Double(poplar.Codelet):
        x = poplar.InOut(np.float32)

        def compute(self, x):
            return 2 * x

        def estimate(self, graph, x):
            return 1

    def doubled(cx, x):
        copy = popops.map(cx, lambda x: x + 0, x)
        cx.elementwise(Double(), x=copy)
        return copy

    with pytest.raises(popsim.InvalidError, match="in place"):
        computed(doubled, random(4))
