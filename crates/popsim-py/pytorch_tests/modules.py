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
