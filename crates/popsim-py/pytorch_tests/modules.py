"""Small PyTorch models whose exported files merge, fold or drop parameters. Each comes with an input."""

import torch
from torch import nn


class Formula(nn.Module):
    """A model of one expression. A tensor is a parameter, unless its name begins with `buffer`."""

    def __init__(self, formula, **members):
        super().__init__()
        self.formula = formula
        for name, member in members.items():
            if name.startswith("buffer"):
                self.register_buffer(name, member)
            else:
                setattr(self, name, member if isinstance(member, nn.Module) else nn.Parameter(member))

    def forward(self, x):
        return self.formula(self, x)


def encoder():
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), torch.randn(4, 5, 16)


def lora_of_layers():
    def layer():
        up = nn.Linear(2, 8, bias=False)
        nn.init.zeros_(up.weight)
        down = nn.Linear(8, 2, bias=False)
        return Formula(lambda m, x: m.base(x) + 2.0 * m.up(m.down(x)), base=nn.Linear(8, 8), down=down, up=up)

    return nn.Sequential(layer(), nn.Tanh(), layer(), layer())


def lora():
    return lora_of_layers(), torch.randn(4, 8)


def lora_on_sequences():
    return lora_of_layers(), torch.randn(4, 3, 8)


def lora_of_matrices():
    def layer():
        members = {"base": nn.Linear(8, 8), "a": torch.randn(2, 8), "b": torch.zeros(8, 2)}
        return Formula(lambda m, x: m.base(x) + x @ m.a.T @ m.b.T, **members)

    return nn.Sequential(layer(), nn.Tanh(), layer(), layer()), torch.randn(4, 8)


def two_adapters_in_one_layer():
    members = {"a1": torch.randn(2, 8), "b1": torch.zeros(8, 2), "a2": torch.randn(2, 8), "b2": torch.zeros(8, 2)}
    return Formula(lambda m, x: (x @ m.a1.T @ m.b1.T).sin() + x @ m.a2.T @ m.b2.T, **members), torch.randn(4, 8)


def tie(model):
    model.head.weight = model.table.weight
    return model


def tied_head():
    members = {"table": nn.Embedding(11, 8), "norm": nn.LayerNorm(8), "head": nn.Linear(8, 11, bias=False)}
    return tie(Formula(lambda m, ids: m.head(m.norm(m.table(ids))), **members)), torch.randint(11, (4, 5))


def buffer_exponent_and_tied_head():
    def formula(m, ids):
        hidden = (m.table(ids) + m.buffer_positions) * m.buffer_ones * m.gain
        pooled = hidden.abs().clamp(min=1e-3).pow(m.power).mean(1, keepdim=True).pow(1 / m.power)
        return m.head(pooled + 3.0 * hidden.clamp(max=m.level)) / 8

    model = Formula(
        formula,
        table=nn.Embedding(11, 8),
        head=nn.Linear(8, 11, bias=False),
        buffer_positions=torch.randn(5, 8),
        buffer_ones=torch.ones(8),
        gain=torch.ones(8),
        power=torch.tensor(3.0),
        level=torch.tensor(3.0),
    )
    return tie(model), torch.randint(11, (4, 5))


def clipping_levels():
    def formula(m, x):
        above = torch.clamp(2 * x, torch.zeros(()), m.a) + torch.min(x.sin().relu(), m.b)
        return above + x.cos().clamp(min=0).minimum(m.c) + torch.clamp(x.tanh(), -m.d, m.d)

    levels = {name: torch.tensor(level) for name, level in zip("abcd", [1.5, 0.5, 0.5, 0.7])}
    return Formula(formula, **levels), torch.randn(4, 8)


def folded_views_and_functions():
    def formula(m, x):
        tokens = x * m.gain.view(1, 1, -1) + m.positions[:, :3]
        return torch.cat([m.token.expand(x.shape[0], -1, -1), tokens], 1) * m.scale.exp()

    members = {"token": torch.randn(1, 1, 8), "gain": torch.ones(8), "positions": torch.randn(1, 7, 8)}
    return Formula(formula, scale=torch.tensor(0.3), **members), torch.randn(4, 3, 8)


def layer_used_twice():
    return Formula(lambda m, x: m.layer(m.layer(x).tanh()), layer=nn.Linear(8, 8)), torch.randn(4, 3, 8)


def layers_that_share_a_weight():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    model[2].weight = model[0].weight
    return model, torch.randn(4, 3, 8)


def norms():
    layers = [nn.Conv1d(4, 4, 1), nn.GroupNorm(2, 4), nn.PReLU(4), nn.BatchNorm1d(4), nn.Tanh(), nn.BatchNorm1d(4)]
    nn.init.zeros_(layers[0].bias)
    return nn.Sequential(*layers, nn.GroupNorm(1, 4), nn.LayerNorm(8, bias=False)).eval(), torch.randn(4, 4, 8)


def batch_statistics():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.BatchNorm1d(8)), torch.randn(4, 8)


def convolution_with_batch_norm():
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Tanh()).eval(), torch.randn(4, 2, 6, 6)


def factor_of_one():
    model = Formula(lambda m, x: m.layer(x) * m.factor + 1, layer=nn.Linear(8, 8), factor=torch.tensor(1.0))
    return model, torch.randn(4, 8)


def equal_layers_on_one_input():
    def formula(m, x):
        return m.drop(m.first(x)).sin() + m.drop(m.second(x)).cos()

    return Formula(formula, first=nn.LayerNorm(8), second=nn.LayerNorm(8), drop=nn.Dropout(0.0)), torch.randn(4, 8)


def unused_layer():
    members = {"layer": nn.Linear(8, 8), "drop": nn.Dropout(0.0), "spare": nn.Linear(8, 8)}
    return Formula(lambda m, x: m.drop(m.layer(x)).sin(), **members), torch.randn(4, 8)


def straight_through():
    def formula(m, x):
        hidden = m.layer(x)
        return hidden + (hidden.round() - hidden).detach() + hidden * hidden.detach()

    return Formula(formula, layer=nn.Linear(8, 8)), torch.randn(4, 8)


def padding_row():
    return nn.Sequential(nn.Embedding(5, 8, padding_idx=0), nn.Linear(8, 2)), torch.randint(5, (4, 6))


def recurrent():
    return Formula(lambda m, x: m.lstm(x)[0], lstm=nn.LSTM(8, 8, batch_first=True)), torch.randn(4, 3, 8)


def cross_attention():
    layer = nn.TransformerDecoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    return Formula(lambda m, x: m.decoder(x, x.sin()), decoder=nn.TransformerDecoder(layer, 2)), torch.randn(4, 3, 8)


def with_layers(formula, **members):
    return Formula(formula, first=nn.Linear(8, 8), second=nn.Linear(8, 8), **members), torch.randn(4, 8)


def last_divisor_of_one():
    return with_layers(lambda m, x: m.second(m.first(x)) / m.temperature, temperature=torch.tensor(1.0))


def last_term_of_zero():
    return with_layers(lambda m, x: m.second(m.first(x)) + m.offset, offset=torch.tensor(0.0))


def last_factor_that_is_also_a_term():
    return with_layers(lambda m, x: (m.second(m.first(x)).sin() + m.gain) * m.gain, gain=torch.tensor(1.0))


class DetachedCopy(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        features = self.first(x).detach().clone()
        return self.second(features)


def detached_copy():
    return DetachedCopy(), torch.randn(4, 8)


class DetachedBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 8)
        self.block = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.0), nn.Linear(8, 8))

    def forward(self, x):
        features = self.first(x)
        return features + self.block(features.detach())


def detached_block():
    return DetachedBlock(), torch.randn(4, 8)


def function_of_both_a_value_and_its_detached_twin():
    return with_layers(lambda m, x: m.second((hidden := m.first(x)).tanh() * hidden.detach().tanh()))


def backbone_without_gradients():
    def formula(m, x):
        with torch.no_grad():
            features = m.first(x).relu()
        return m.second(features)

    return with_layers(formula)


def table_without_gradients():
    def formula(m, x):
        with torch.no_grad():
            table = x.cos()
        return m.second(m.first(x) * table)

    return with_layers(formula)


def symmetric_matrix_used_both_ways():
    return Formula(lambda m, x: (x @ m.matrix).tanh() @ m.matrix.T, matrix=torch.eye(8)), torch.randn(4, 8)


def shared_weight_with_equal_biases():
    model, x = layers_that_share_a_weight()
    for layer in model[::2]:
        nn.init.zeros_(layer.bias)
    return model, x


def shared_weight_and_bias():
    model, x = layers_that_share_a_weight()
    model[2].bias = model[0].bias
    return model, x


def masked_weight():
    def formula(m, x):
        return nn.functional.linear(x, m.layer.weight * m.buffer_mask, m.layer.bias)

    return Formula(formula, layer=nn.Linear(8, 8), buffer_mask=torch.ones(8, 8).tril()), torch.randn(4, 3, 8)


def positions_with_padding():
    table = nn.Embedding(4, 8, padding_idx=1)
    return Formula(lambda m, x: x + m.table(torch.arange(4)), table=table), torch.randn(4, 8)


def reversed_positions():
    table = nn.Embedding(4, 8)
    return Formula(lambda m, x: x + m.table(torch.arange(3, -1, -1)), table=table), torch.randn(4, 8)


def bounds_at_a_tie():
    def formula(m, x):
        saturated = nn.functional.relu6(20 * m.second(m.first(x)))
        return (saturated.clamp(max=m.level) + saturated.sin()) / 4

    return with_layers(formula, level=torch.tensor(6.0))


def minimum_at_a_tie():
    model = Formula(lambda m, x: x.maximum(torch.tensor(-1.0)).minimum(m.level), level=torch.tensor(2.0))
    return model, torch.full((4, 8), 2.0)


def lora_scaled_by_buffers():
    def layer():
        members = {"a": torch.randn(2, 8), "b": torch.zeros(8, 2), "buffer_scale": torch.tensor(2.0)}
        return Formula(lambda m, x: x + x @ m.a.T @ m.b.T * m.buffer_scale, **members)

    return nn.Sequential(layer(), nn.Tanh(), layer()), torch.randn(4, 8)


def exponents_in_two_shapes():
    def formula(m, x):
        return (x.abs() + 0.1).pow(m.power.view(1, 1, -1)).mean(1).pow(1 / m.power.view(1, -1))

    return Formula(formula, power=torch.full((8,), 3.0)), torch.randn(4, 3, 8)
