"""Small language models, in the ways that exporters write them."""

import zlib

import numpy as np
from onnx import TensorProto, helper, numpy_helper

WORDS, HEADS, SIZE, POSITIONS, LAYERS = 61, 2, 8, 64, 2
WIDTH = HEADS * SIZE
FLOAT, INT64 = TensorProto.FLOAT, TensorProto.INT64


class Graph:
    def __init__(self, prefix=""):
        self.prefix, self.nodes, self.stored, self.inputs, self.outputs = prefix, [], {}, {}, []

    def op(self, kind, *inputs, outputs=None, **attributes):
        names = [each if isinstance(each, str) else self.constant(np.asarray(each)) for each in inputs]
        made = outputs or [f"{self.prefix}{kind}{len(self.nodes)}"]
        self.nodes.append(helper.make_node(kind, names, made, **attributes))
        return made[0]

    def constant(self, values):
        return self.op("Constant", value=numpy_helper.from_array(values))

    def weight(self, name, *shape):
        values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
        self.stored[name] = numpy_helper.from_array(values / 2, name)
        return name

    def input(self, name, dtype, *shape):
        self.inputs[name] = helper.make_tensor_value_info(name, dtype, shape)
        return name

    def output(self, value, name, *shape):
        self.op("Identity", value, outputs=[self.prefix + name])
        self.outputs.append(helper.make_tensor_value_info(self.prefix + name, FLOAT, shape or None))

    def size(self, value, axis):
        return self.op("Gather", self.op("Shape", value), axis)

    def dense(self, x, name, outputs=WIDTH):
        return self.op("MatMul", x, self.weight(name, WIDTH, outputs))

    def heads(self, x, name):
        return self.op("Transpose", self.op("Reshape", self.dense(x, name), [0, 0, HEADS, SIZE]), perm=[0, 2, 1, 3])

    def attend(self, q, k, v, bias):
        keys = self.op("Mul", self.op("Transpose", k, perm=[0, 1, 3, 2]), np.float32(SIZE**-0.5))
        weights = self.op("Softmax", self.op("Add", self.op("MatMul", q, keys), bias))
        return self.op("Reshape", self.op("Transpose", self.op("MatMul", weights, v), perm=[0, 2, 1, 3]), [0, 0, WIDTH])

    def barring(self, is_allowed):
        return self.op("Where", is_allowed, np.float32(0), np.float32(-np.inf))

    def tokens_of(self, name, length):
        return self.op("Unsqueeze", self.op("Cast", self.input(name, INT64, "batch", length), to=9), [1, 2])

    def model(self):
        graph = helper.make_graph(self.nodes, "lm", list(self.inputs.values()), self.outputs, self.stored.values())
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8)


def past(g, layer, kind, length="past"):
    return g.input(f"past_key_values.{layer}.{kind}", FLOAT, "batch", HEADS, length, SIZE)


def decoder(positions="input", has_mask=True, has_past=True, has_encoder=False, prefix=""):
    """`positions` come from an `input`, a `range`, a `slice` of their table, or only as `distances` in a bias."""
    g, own = Graph(prefix), "decoder." if has_encoder else ""
    ids = g.input("input_ids", INT64, "batch", "new")
    before = g.size(past(g, 0, f"{own}key"), 2) if has_past else g.constant(np.array(0))
    total = g.op("Add", before, g.size(ids, 1))
    queries, keys = g.op("Range", before, total, 1), g.op("Range", 0, total, 1)
    x, table = g.op("Gather", g.weight("words", WORDS, WIDTH), ids), g.weight("positions", POSITIONS, WIDTH)
    if positions == "slice":
        x = g.op("Add", x, g.op("Slice", table, g.op("Unsqueeze", before, [0]), g.op("Unsqueeze", total, [0])))
    elif positions != "distances":
        given = g.input("position_ids", INT64, "batch", "new") if positions == "input" else queries
        x = g.op("Add", x, g.op("Gather", table, given))
    distances = g.op("Sub", g.op("Unsqueeze", queries, [1]), keys)
    is_allowed = g.op("GreaterOrEqual", distances, 0)
    bias = g.barring(g.op("And", is_allowed, g.tokens_of("attention_mask", "total")) if has_mask else is_allowed)
    if positions == "distances":
        bias = g.op("Add", bias, g.op("Gather", g.weight("bias", POSITIONS), g.op("Abs", distances)))
    for layer in range(LAYERS):
        q, *cached = (g.heads(x, f"{layer}.{kind}") for kind in ("query", "key", "value"))
        for number, kind in enumerate((f"{own}key", f"{own}value")):
            if has_past:
                cached[number] = g.op("Concat", past(g, layer, kind), cached[number], axis=2)
            g.output(cached[number], f"present.{layer}.{kind}")
        x = g.op("Tanh", g.op("Add", x, g.attend(q, *cached, bias)))
        if has_encoder:
            x = g.op("Add", x, attend_to_encoder(g, x, layer, has_past))
    g.output(g.dense(x, "head", WORDS), "logits", "batch", "new", WORDS)
    return g


def attend_to_encoder(g, x, layer, has_past):
    cached = []
    for kind in ("encoder.key", "encoder.value"):
        if has_past:
            cached.append(past(g, layer, kind, "source"))
        else:
            cached.append(g.heads(g.input("encoder_hidden_states", FLOAT, "batch", "source", WIDTH), f"{layer}.{kind}"))
        g.output(cached[-1], f"present.{layer}.{kind}")
    return g.attend(g.heads(x, f"{layer}.cross"), *cached, g.barring(g.tokens_of("encoder_attention_mask", "source")))


def merged(**style):
    g, branches = Graph(), {}
    for name, has_past in (("then_branch", True), ("else_branch", False)):
        branch = decoder(**style, has_past=has_past, prefix=name)
        branches[name] = helper.make_graph(branch.nodes, name, [], branch.outputs)
        g.inputs |= branch.inputs
        g.stored |= branch.stored
    names = [output.name.removeprefix("else_branch") for output in branch.outputs]
    g.op("If", g.input("use_cache_branch", TensorProto.BOOL, 1), outputs=names, **branches)
    g.outputs = [helper.make_tensor_value_info(name, FLOAT, None) for name in names]
    return g


def encoder():
    g = Graph()
    x = g.op("Gather", g.weight("words", WORDS, WIDTH), g.input("input_ids", INT64, "batch", "source"))
    q, k, v = (g.heads(x, kind) for kind in ("query", "key", "value"))
    g.output(g.op("Add", x, g.attend(q, k, v, g.barring(g.tokens_of("attention_mask", "source")))), "last_hidden_state")
    return g


def grouped():
    """With onnxruntime's GroupQueryAttention, which counts and rotates for itself."""
    g = Graph()
    x = g.op("Gather", g.weight("words", WORDS, WIDTH), g.input("input_ids", INT64, "batch", "new"))
    mask = g.input("attention_mask", INT64, "batch", "total")
    last = g.op("Cast", g.op("Sub", g.op("ReduceSum", mask, [1], keepdims=0), 1), to=TensorProto.INT32)
    total = g.op("Cast", g.size(mask, 1), to=TensorProto.INT32)
    angles = np.outer(np.arange(POSITIONS), 0.5 ** np.arange(8)).astype(np.float32)
    for layer in range(LAYERS):
        operands = [g.dense(x, f"{layer}.{kind}", size) for kind, size in (("q", 64), ("k", 32), ("v", 32))]
        pasts = [g.input(f"past_key_values.{layer}.{kind}", FLOAT, "batch", 2, "past", 16) for kind in ("key", "value")]
        made = [f"mixed{layer}", f"present.{layer}.key", f"present.{layer}.value"]
        settings = {"domain": "com.microsoft", "num_heads": 4, "kv_num_heads": 2, "do_rotary": 1}
        rest = [last, total, np.cos(angles), np.sin(angles)]
        mixed = g.op("GroupQueryAttention", *operands, *pasts, *rest, outputs=made, **settings)
        g.outputs += [helper.make_tensor_value_info(name, FLOAT, None) for name in made[1:]]
        x = g.op("Tanh", g.op("Add", x, g.op("MatMul", mixed, g.weight(f"{layer}.out", 64, WIDTH))))
    g.output(g.dense(x, "head", WORDS), "logits", "batch", "new", WORDS)
    return g
