"""Sizes that depend on data, sequences, and training through branches and loops."""

import numpy as np
import onnxruntime
import popsim
import pytest
from onnx import numpy_helper, parser

RNG = np.random.default_rng(23)
EXECUTORS = ["fast", "strict"]


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def parsed(text, **weights):
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    return model.SerializeToString()


def assert_follows(model, feeds, executor):
    """One session gives onnxruntime's answer to each feed in turn."""
    session = popsim.InferenceSession(model, tiles=24, executor=executor)
    for feed in feeds:
        expected = onnxruntime.InferenceSession(model).run(None, feed)
        for ours, theirs in zip(session.run(None, feed), expected, strict=True):
            assert type(ours) is type(theirs)
            for one, other in zip(ours, theirs, strict=True) if isinstance(ours, list) else [(ours, theirs)]:
                np.testing.assert_allclose(one, other, rtol=1e-5, atol=1e-6, strict=True)
    return session


POSITIVES = """g (float[2000] x) => (float[n] y) <float zero = {0}> {
    mask = Greater(x, zero)
    [keep] kept = Compress(x, mask)
    also = Compress(x, mask)
    y = Mul(kept, also)
}"""
DYNAMIC = {
    "selection": POSITIVES,
    "range": """g (float[2000] x) => (float[n] y) <float zero = {0}, float step = {0.1}> {
        top = ReduceMax<keepdims = 0>(x)
        y = Range(zero, top, step)
    }""",
    "expansion": """g (float[2000] x) => (float[n, 2000] y) <int64[1] one = {1}> {
        top = ReduceMax(x)
        size = Abs(top)
        rows = Cast<to = 7>(size)
        shape = Concat<axis = 0>(rows, one)
        y = Expand(x, shape)
    }""",
    "branches of two shapes": """g (float[2000] x) => (float[n] y) <float zero = {0}> {
        sum = ReduceSum<keepdims = 0>(x)
        up = Greater(sum, zero)
        y = If(up) <
            then_branch = a () => (float[m] u) { u = Concat<axis = 0>(x, x) },
            else_branch = b () => (float[m] v) { v = Neg(x) }>
    }""",
    "selection inside a branch": """g (float[2000] x) => (float y) <float zero = {0}> {
        sum = ReduceSum<keepdims = 0>(x)
        up = Greater(sum, zero)
        y = If(up) <
            then_branch = a () => (float u) { m = Greater(x, zero)  k = Compress(x, m)  u = ReduceMin<keepdims = 0>(k) },
            else_branch = b () => (float v) { v = Neg(zero) }>
    }""",
    "stacking loop": """g (float[2000] x) => (float[2000] last, float[n, 2000] y) <bool yes = {1}, float limit = {40}> {
        last, y = Loop("", yes, x) <body = b (int64 i, bool on, float[2000] v) => (bool more, float[2000] w, float[2000] s) {
            w = Add(v, v)
            s = Sin(v)
            length = Abs(w)
            top = ReduceMax<keepdims = 0>(length)
            more = Less(top, limit)
        }>
    }""",
    "list built until a condition": """g (float[2000] x) => (float[n] y) <bool yes = {1}, float limit = {40}> {
        empty = SequenceEmpty()
        last, list = Loop("", yes, x, empty)
            <body = b (int64 i, bool on, float[2000] v, seq(float[2000]) l) => (bool more, float[2000] w, seq(float[2000]) m) {
            w = Add(v, v)
            m = SequenceInsert(l, v)
            length = Abs(w)
            top = ReduceMax<keepdims = 0>(length)
            more = Less(top, limit)
        }>
        y = ConcatFromSequence<axis = 0>(list)
    }""",
}


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("name", DYNAMIC)
def test_sizes_follow_the_data_up_and_down(name, executor):
    feeds = [{"x": normal(2000) * scale + shift} for scale, shift in [(1, 0.5), (0.1, -2), (4, 1), (1, 0.5)]]
    assert_follows(parsed(DYNAMIC[name]), feeds, executor)


def test_the_profile_names_the_size():
    session = popsim.InferenceSession(parsed(POSITIVES), tiles=24)
    for count in (7, 1500):
        session.run(None, {"x": np.where(np.arange(2000) < count, 1, -1).astype(np.float32)})
        assert any(f"`keep` {count}," in note for note in session.profile().notes)


def test_the_device_decides_a_size_where_it_rounds_otherwise():
    x = np.r_[np.full(1000, 1e-9), np.full(1000, 3)].astype(np.float32)
    (y,) = popsim.InferenceSession(parsed(POSITIVES), tiles=24, half=True).run(None, {"x": x})
    np.testing.assert_array_equal(y, np.full(1000, 9))


def test_sizes_that_follow_from_each_other_agree_after_such_a_rounding():
    model = parsed("""g (float[2000] x) => (float[2, 2000] y) {
        top = ReduceMax(x)
        end = Cast<to = 7>(top)
        start = Constant<value_ints = [0]>()
        head = Slice(x, start, end)
        whole = Shape(x)
        taken = Shape(head)
        again = Add(taken, end)
        twice = Add(end, end)
        same = Sub(again, twice)
        filled = Sub(whole, end)
        rest = Add(filled, same)
        zeros = ConstantOfShape(rest)
        padded = Concat<axis = 0>(head, zeros)
        shape = Constant<value_ints = [2, 2000]>()
        y = Expand(padded, shape)
    }""")
    x = np.full(2000, 599.99, np.float32)
    (y,) = popsim.InferenceSession(model, tiles=24, half=True).run(None, {"x": x})
    assert np.count_nonzero(y[0]) == 600


def test_a_size_needs_values_and_a_whole_batch():
    with pytest.raises(popsim.PopsimError, match=r"`keep`.*input `x`: its values decide a shape"):
        popsim.profile(parsed(POSITIVES))
    with pytest.raises(popsim.PopsimError, match=r"`keep`.*depends on data"):
        popsim.InferenceSession(parsed(POSITIVES), accumulate=2).run(None, {"x": normal(2000)})


@pytest.mark.parametrize("executor", EXECUTORS)
def test_sequences_and_optionals_are_lists_and_none(executor):
    model = parsed("""g (seq(float[n, 30]) xs, optional(float[30]) bias) => (seq(float[n, 30]) ys, int64 len, float[m, 30] all)
        <int64 first = {0}> {
        has = OptionalHasElement(bias)
        add = If(has) <
            then_branch = a () => (float[k] u) { u = OptionalGetElement(bias) },
            else_branch = b () => (float[k] v) { v = Constant<value = float[1] {5}>() }>
        moved = SequenceMap(xs, add) <body = f (float[n, 30] x, float[k] c) => (float[n, 30] y) { y = Add(x, c) }>
        head = SequenceAt(xs, first)
        rest = SequenceErase(moved, first)
        ys = SequenceInsert(rest, head)
        len = SequenceLength(ys)
        pair = SequenceConstruct(head, head)
        all = ConcatFromSequence<axis = 0>(pair)
    }""")
    xs = [normal(rows, 30) for rows in (70, 1, 45)]
    feeds = [{"xs": xs, "bias": normal(30)}, {"xs": xs, "bias": None}, {"xs": xs[:2]}]
    session = assert_follows(model, feeds, executor)
    assert [each.type for each in session.get_inputs()] == ["seq(tensor(float))", "optional(tensor(float))"]


def test_one_name_may_stand_for_two_sizes():
    model = parsed("g (float[n] a, float[n] b) => (float[m] y) { y = Concat<axis = 0>(a, b) }")
    assert_follows(model, [{"a": normal(3), "b": normal(5)}], "fast")


STEPS = 5


def cell(x, old, new):
    return f"{new}a = MatMul({x}, w)  {new}b = MatMul({old}, u)  {new}c = Add({new}a, {new}b)  {new} = Tanh({new}c)"


def recurrence(nodes):
    """`nodes` make the `states` of all steps, and the `last`, from `xs` and `h0`."""
    return f"""g (float[{STEPS}, 6, 16] x) => (float loss) <int64 steps = {{{STEPS}}}, bool yes = {{1}}, int64[1] axes = {{0}}> {{
        xs = MatMul(x, before)
        h0 = Identity(first)
        {nodes}
        both = Mul(states, last)
        loss = ReduceMean<keepdims = 0>(both)
    }}"""


def as_loop(inputs, more):
    return f"""last, states = Loop({inputs}, h0)
        <body = b (int64 i, bool on, float[6, 16] h) => (bool more, float[6, 16] next, float[6, 16] item) {{
            row = Gather(xs, i)  {cell("row", "h", "next")}  item = Identity(next)  {more}
        }}>"""


UNROLLED = " ".join(
    f"i{t} = Constant<value_int = {t}>()  x{t} = Gather(xs, i{t})  {cell(f'x{t}', f'h{t}', f'h{t + 1}')}"
    f"  s{t} = Unsqueeze(h{t + 1}, axes)"
    for t in range(STEPS)
)
UNROLLED += f" states = Concat<axis = 0>({', '.join(f's{t}' for t in range(STEPS))})  last = Identity(h{STEPS})"
ON_THE_DEVICE = {
    "Scan": f"""last, states = Scan(h0, xs) <num_scan_inputs = 1,
        body = b (float[6, 16] h, float[6, 16] row) => (float[6, 16] next, float[6, 16] item) {{
            {cell("row", "h", "next")}  item = Identity(next)
        }}>""",
    "Scan around a branch around a loop": f"""last, states = Scan(h0, xs) <num_scan_inputs = 1,
        body = b (float[6, 16] h, float[6, 16] row) => (float[6, 16] next, float[6, 16] item) {{
            top = ReduceMax<keepdims = 0>(row)  low = ReduceMin<keepdims = 0>(row)  varies = Less(low, top)
            next = If(varies) <else_branch = e () => (float[6, 16] n) {{ n = Neg(h) }},
                then_branch = t () => (float[6, 16] twice) {{
                    {cell("row", "h", "new")}  two = Constant<value_int = 2>()
                    twice = Loop(two, "", new) <body = f (int64 i, bool on, float[6, 16] v) => (bool go, float[6, 16] m) {{
                        go = Identity(on)  m = Neg(v)
                    }}>
                }}>
            item = Identity(next)
        }}>""",
    "Loop": as_loop("steps, yes", "more = Identity(on)"),
    "Loop with a condition": as_loop('"", yes', f"end = Constant<value_int = {STEPS - 1}>()  more = Less(i, end)"),
}


def trained(model, feeds, **options):
    session = popsim.TrainingSession(model, loss="loss", optimizer="sgd", lr=0.5, train=["*"], tiles=24, **options)
    for feed in feeds:
        session.step(feed)
    return session.read_weights()


def assert_weights_agree(actual, expected, first):
    assert actual.keys() == expected.keys() == first.keys()
    for name, values in first.items():
        assert np.abs(expected[name] - values).max() > 1e-3
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-5)


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("form", ON_THE_DEVICE)
def test_a_recurrent_cell_trains_as_its_unrolled_form_does(form, executor):
    weights = {name: normal(16, 16) / 4 for name in ("before", "w", "u")} | {"first": normal(6, 16)}
    feeds = [{"x": normal(STEPS, 6, 16)} for _ in range(4)]
    expected = trained(parsed(recurrence(UNROLLED), **weights), feeds)
    actual = trained(parsed(recurrence(ON_THE_DEVICE[form]), **weights), feeds, executor=executor)
    assert_weights_agree(actual, expected, weights)


@pytest.mark.parametrize(
    "selecting",
    [
        "kept = Compress(y, mask)",
        """sum = ReduceSum<keepdims = 0>(y)  any = Greater(sum, far)
        kept = If(any) <
            then_branch = a () => (float[2000] u) { u = Where(mask, y, zero) },
            else_branch = b () => (float[2000] v) { v = Exp(y) }>""",
    ],
)
def test_training_follows_what_the_data_selects(selecting):
    def model(nodes):
        text = f"""g (float[2000] x) => (float loss) {{
            zero = Constant<value_float = 0.0>()  far = Constant<value_float = -1e9>()
            y = Mul(x, w)  mask = Greater(y, zero)  {nodes}  loss = ReduceSum<keepdims = 0>(kept)
        }}"""
        return parsed(text, **weights)

    weights, feeds = {"w": normal(2000)}, [{"x": normal(2000)} for _ in range(4)]
    assert_weights_agree(trained(model(selecting), feeds), trained(model("kept = Relu(y)"), feeds), weights)
