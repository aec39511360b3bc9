import copy
import pickle
from functools import partial

import numpy as np
import pytest

import deltaprop as dp
from deltaprop import layers
from tests.exchange.pytorch.cases import (
    F,
    Model,
    TwoArgumentModel,
    assert_close,
    assert_equal_parameters,
    generate_rows,
    nn,
    predict_with_torch,
    randomize,
    torch,
    train_both,
)


def create_mlp(*hidden_modules):
    return nn.Sequential(nn.Linear(5, 6), *hidden_modules, nn.Linear(6, 3))


def create_block(function, **members):
    """Return an MLP around `function`. Its module has the members `a` and `b`, which are Linear(6, 6) by default."""
    return create_mlp(Model(function, **{"a": nn.Linear(6, 6), "b": nn.Linear(6, 6)} | members))


def create_tabular_model(function, *tail):
    """Columns 0 and 3 of the 5 are indices."""
    model = Model(function, first=nn.Embedding(4, 2), second=nn.Embedding(30, 3, sparse=True))
    return nn.Sequential(model, *tail, nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 3))


def embed_before_numbers(self, x):
    return torch.cat([self.second(x[:, 3].long()), self.first(x[:, :1].long()).flatten(1), x[:, [1, 2]], x[:, 4:]], 1)


def add_inplace(self, x):
    y = self.b(F.gelu(self.a(x)))
    y += x
    return y.relu_()


def add_to_alias(self, x):
    alias = x = x.clone()
    x += self.a(x.tanh())
    return alias


def gate_chunks(self, x):
    gate, linear = self.a(x).chunk(2, dim=-1)
    return F.silu(gate) * linear


def normalize_by_hand(self, x):
    return self.gains * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.01)).type_as(x)


def embed_beside_batch_norm(self, x):
    """As in fastai's TabularModel."""
    vectors = torch.cat([table(x[:, 3 * index].long()) for index, table in enumerate(self.tables)], 1)
    return self.head(torch.cat([vectors.tanh(), self.norm(x[:, [1, 2, 4]])], 1))


def check_shape(self, x):
    assert x.shape[1] == 6
    return self.a(x.flatten(1) if x.dim() > 2 else x.reshape(len(x), -1))


def freeze(module, *names):
    for name in names:
        module.get_parameter(name).requires_grad_(False)
    return module


ACTIVATIONS = [
    nn.ReLU(inplace=True), nn.LeakyReLU(0.3), nn.ELU(0.7), nn.SELU(), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Mish(),
    nn.Softplus(), nn.Sigmoid(), nn.Tanh(), nn.Softmax(-1), nn.Identity(),
]  # fmt: skip
FUNCTIONS = {
    "leaky_relu": lambda x: F.leaky_relu(x, 0.2),
    "tanh_gelu": lambda x: F.gelu(x, approximate="tanh"),
    "methods": lambda x: x.sigmoid().tanh().softmax(1).exp(),
    "sine": lambda x: torch.sin(3 * x),
    "negative_frequency": lambda x: torch.sin(x * -2),
    "swish": lambda x: torch.sigmoid(x) * x,
    "constants": lambda x: (1 - x / 3) * torch.arange(6.0) + 0.5,
    "permutation": lambda x: x.tanh()[:, [2, 0, 1, 5, 3, 4]],
    "duplicate_columns": lambda x: x[:, [0, 0, 1, 2, 3, 3]],
    "cosine": lambda x: torch.cos(2 * x),
    "doubled": lambda x: x + x,
    "rms_by_division": lambda x: x / (torch.mean(x * x, dim=1, keepdim=True) + 0.1).sqrt(),
    "activation_of_some_columns": lambda x: torch.cat([x[:, :2], F.softplus(x[:, 2:])], 1),
    "inactive_dropout": lambda x: F.dropout(x, 0.5, training=False),
}
MODULES = {
    **{str(module): partial(create_mlp, module) for module in ACTIVATIONS},
    **{name: partial(create_block, lambda self, x, f=function: f(x)) for name, function in FUNCTIONS.items()},
    "linear": lambda: nn.Linear(5, 3, bias=False),
    "matmul": lambda: Model(
        lambda self, x: F.linear((x @ self.w + self.b).tanh(), self.v.T),
        w=nn.Parameter(torch.empty(5, 5)),
        b=nn.Parameter(torch.empty(5)),
        v=nn.Parameter(torch.empty(5, 3)),
    ),
    "layer_norm": lambda: create_mlp(nn.LayerNorm(6, eps=1e-2), nn.ReLU(), nn.LayerNorm(6, bias=False)),
    "rms_norm": lambda: create_mlp(nn.RMSNorm(6, eps=1e-2), nn.Tanh(), nn.RMSNorm(6)),
    "batch_norm": lambda: create_mlp(nn.BatchNorm1d(6, eps=1e-2, momentum=0.3), nn.ReLU()),
    "no_affine": lambda: create_mlp(
        nn.BatchNorm1d(6, affine=False), nn.LayerNorm(6, elementwise_affine=False), nn.RMSNorm(6, None, False)
    ),
    "frozen_batch_norm": lambda: create_mlp(nn.BatchNorm1d(6).eval(), nn.Dropout().eval()),
    "frozen_parameters": lambda: freeze(create_mlp(nn.LayerNorm(6)), "0.weight", "1.bias", "2.bias"),
    "residual": lambda: create_block(lambda self, x: x + self.b(self.a(self.norm(x)).tanh()), norm=nn.LayerNorm(6)),
    "nested_residual": lambda: create_block(lambda self, x: torch.add(self.b((y := x.tanh()) + self.a(y)), x)),
    "in_place_addition": lambda: create_block(add_inplace),
    "in_place_alias": lambda: create_block(add_to_alias),
    "in_place_relu_changes_skip": lambda: create_block(lambda self, x: x + self.a(F.relu(x, inplace=True))),
    "scaled_residual": lambda: create_block(lambda self, x: sum([x - 0.5 * self.a(x)])),
    "residual_of_inputs": lambda: Model(lambda self, x: x + self.a(x).tanh(), a=nn.Linear(5, 5)),
    "swiglu": lambda: create_block(lambda self, x: F.silu(self.a(x)) * self.b(x)),
    "gate_without_one_bias": lambda: create_block(
        lambda self, x: self.a(x) * self.b(x).sigmoid(), a=nn.Linear(6, 6, bias=False)
    ),
    "gate_chunks": lambda: create_block(gate_chunks, a=nn.Linear(6, 12)),
    "glu": lambda: create_mlp(nn.Linear(6, 12), nn.GLU()),
    "rms_norm_by_hand": lambda: create_block(normalize_by_hand, gains=nn.Parameter(torch.empty(6))),
    "shape_conditions": lambda: create_block(check_shape),
    "projection_shortcut": lambda: create_block(lambda self, x: self.a(x).tanh() + self.b(x) + x),
    "skip_concatenation": lambda: Model(
        lambda self, x: self.b(torch.cat([x, self.a(x).tanh()], -1)), a=nn.Linear(5, 4), b=nn.Linear(9, 3)
    ),
    "two_towers": lambda: Model(
        lambda self, x: torch.cat([self.a(x[:, :2]), self.b(x[:, 2:])], 1), a=nn.Linear(2, 1), b=nn.Linear(3, 1)
    ),
    "positional_encoding": lambda: Model(
        lambda self, x: self.a(torch.cat([x, *(f(k * x) for k in (1, 2) for f in (torch.sin, torch.cos))], 1)),
        a=nn.Linear(25, 3),
    ),
    "broadcast_frequencies": lambda: Model(
        lambda self, x: self.a(
            (x.detach().requires_grad_()[..., None] * self.frequencies).transpose(1, 2).flatten(1).sin()
        ),
        frequencies=torch.tensor([1.0, 3.0]),
        a=nn.Linear(10, 3),
    ),
    "learned_frequencies": lambda: create_block(
        lambda self, x: torch.cat([(angles := self.a(x)).sin(), angles.cos(), x[:, :2]], 1), a=nn.Linear(6, 2)
    ),
    "embedding_beside_batch_norm": lambda: Model(
        embed_beside_batch_norm,
        tables=nn.ModuleList([nn.Embedding(4, 2), nn.Embedding(3, 3)]),
        norm=nn.BatchNorm1d(3),
        head=nn.Linear(8, 2),
    ),
    "embedding_with_offsets": lambda: Model(
        lambda self, x: self.a(torch.cat([self.table(x[:, ::3].long() + self.offsets).flatten(1), x[:, 4:]], 1)),
        table=nn.Embedding(7, 2),
        offsets=torch.tensor([0, 4]),
        a=nn.Linear(5, 2),
    ),
    "trailing_norm": lambda: nn.Sequential(nn.Linear(5, 3), nn.LayerNorm(3), nn.Tanh()),
    "squeezed_output": lambda: Model(lambda self, x: self.a(x).squeeze(-1), a=nn.Linear(5, 1)),
    "flatten": lambda: nn.Sequential(nn.Flatten(), create_mlp(nn.ReLU())),
    "view": lambda: Model(lambda self, x: self.mlp(x.view(x.size(0), -1).reshape(-1, 5)), mlp=create_mlp()),
    "input_scaling": lambda: Model(lambda self, x: self.mlp(2 * (x - torch.arange(5.0)) / 7 + 1), mlp=create_mlp()),
    "input_scaling_with_one_output": lambda: Model(lambda self, x: self.a(x - torch.arange(5.0)), a=nn.Linear(5, 1)),
    "unused_input": lambda: Model(lambda self, x: self.a(x[:, 2:]), a=nn.Linear(3, 3)),
    "embedding": lambda: create_tabular_model(embed_before_numbers),
    "embedding_and_norm": lambda: create_tabular_model(embed_before_numbers, nn.BatchNorm1d(8), nn.ReLU()),
    "embedding_and_residual": lambda: create_tabular_model(
        embed_before_numbers, Model(lambda self, x: x + self.a(x), a=nn.Linear(8, 8))
    ),
}
X = generate_rows(5, level_counts={0: 4, 3: 3})


@pytest.mark.parametrize("name", MODULES)
def test_network_predicts_and_trains_like_the_module(name):
    module = randomize(MODULES[name]())
    network, initial = dp.from_torch(module, device="numpy"), predict_with_torch(copy.deepcopy(module), X)
    assert_close(network.predict(X), initial)
    train_both(module, network, X)
    assert_equal_parameters(network, dp.from_torch(module))
    assert_close(network.predict(X), predict_with_torch(module, X))
    assert abs(network.predict(X) - initial).max() > 1e-3


def test_compiled_classifier_reaches_pytorchs_weights():
    block = Model(lambda self, x: x + F.glu(self.a(self.norm(x))), norm=nn.LayerNorm(8), a=nn.Linear(8, 16))
    module = randomize(create_tabular_model(embed_before_numbers, nn.Linear(8, 8), nn.BatchNorm1d(8), block))
    network = dp.from_torch(module, output="softmax")
    train_both(module, network, X, F.cross_entropy, y=np.arange(len(X)) % 3)
    assert_equal_parameters(network, dp.from_torch(module, output="softmax"))
    assert_close(network.weights[-1], module[-1].weight.detach().numpy())
    assert_close(network.parameters["embeddings.1"], module[0].second.weight.detach().numpy())
    assert_close(network.parameters["running_variances.0"], module[2].running_var.numpy())


def test_common_blocks_become_layers_without_extra_matrices():
    block = Model(
        lambda self, x: self.dropout(self.b(torch.sin(30 * self.a(self.norm(x))))) + x,
        norm=nn.RMSNorm(6, 1e-6),
        a=nn.Linear(6, 9),
        b=nn.Linear(9, 6, bias=False),
        dropout=nn.Dropout(0.25),
    )
    module = nn.Sequential(
        nn.Linear(5, 12), nn.GLU(), block, Model(lambda self, x: F.dropout(x, 0.1, self.training)), nn.Linear(6, 3)
    )
    branch = [layers.RMSNorm(1e-6), layers.Dense(9, "sine"), layers.Dense(6, bias=False), layers.Dropout(0.25)]
    network = dp.from_torch(module.eval(), "softmax")
    assert list(network.layers) == [
        layers.GatedDense(6, "sigmoid"), layers.Residual(branch), layers.Dropout(0.1), layers.Dense(3, "softmax")
    ]  # fmt: skip
    assert not network.frozen


@pytest.mark.parametrize(
    ("tail", "output", "transform"),
    [
        (nn.Identity(), "softmax", partial(torch.softmax, dim=1)),
        (nn.Softmax(1), None, torch.clone),
        (nn.Softmax(1), "softmax", torch.clone),
        (nn.LogSoftmax(1), "softmax", torch.exp),
        (nn.Sigmoid(), None, torch.clone),
        (nn.Sigmoid(), "identity", torch.clone),
        (nn.ReLU(), "softmax", partial(torch.softmax, dim=1)),
        (nn.LayerNorm(3), "sigmoid", torch.sigmoid),
    ],
)
def test_output_activation_follows_the_module_and_selects_the_cost(tail, output, transform):
    module = randomize(nn.Sequential(nn.Linear(5, 3), tail))
    network = dp.from_torch(module, output, device="numpy")
    assert_close(network.predict(X), transform(torch.tensor(predict_with_torch(module, X))).numpy())
    assert network.architecture.cost == dp.CrossEntropy()


@pytest.mark.parametrize("name", ["embedding_and_norm", "rms_norm", "constants", "tanh_gelu"])
def test_float32_module_becomes_a_float32_network_that_can_be_saved(name, tmp_path):
    module = randomize(nn.Sequential(Model(lambda self, x: x.float()), MODULES[name]()), torch.float32)
    dp.from_torch(module).save(tmp_path / "model.safetensors")
    network = dp.load(tmp_path / "model.safetensors")
    network.device = "numpy"
    assert network.dtype == np.float32
    assert_close(network.predict(X), predict_with_torch(module, X), 1e-5)


def test_arguments_are_concatenated_in_order():
    def embed_columns(self, indices, numbers):
        return self.a(torch.cat([numbers, *(table(indices[:, i]) for i, table in enumerate(self.tables))], dim=1))

    tables = nn.ModuleList([nn.Embedding(4, 2), nn.Embedding(9, 3)])
    module = randomize(TwoArgumentModel(embed_columns, tables=tables, a=nn.Linear(8, 4)))
    x = generate_rows(5, level_counts={0: 4, 1: 9})
    expected = module(torch.tensor(x[:, :2]).long(), torch.tensor(x[:, 2:])).detach().numpy()
    assert_close(dp.from_torch(module, device="numpy").predict(x), expected)


def test_index_vectors_are_one_column_each():
    def embed_pair(self, users, items):
        return self.a(torch.cat((self.users(users), self.items(items)), 1))

    module = TwoArgumentModel(embed_pair, users=nn.Embedding(4, 2), items=nn.Embedding(9, 3), a=nn.Linear(5, 2))
    x = generate_rows(2, level_counts={0: 4, 1: 9})
    expected = randomize(module)(*torch.tensor(x).long().T).detach().numpy()
    assert_close(dp.from_torch(module, device="numpy").predict(x), expected)


def test_optional_argument_and_loop_over_columns_are_inferred():
    class TabularModel(Model):
        def forward(self, indices, numbers=None):
            return self.a(torch.cat([*(self.tables[i](indices[:, i]) for i in range(indices.size(1))), numbers], 1))

    tables = nn.ModuleList([nn.Embedding(4, 1), nn.Embedding(9, 3)])
    module = randomize(TabularModel(None, tables=tables, a=nn.Linear(7, 4)))
    x = generate_rows(5, level_counts={0: 4, 1: 9})
    expected = module(torch.tensor(x[:, :2]).long(), torch.tensor(x[:, 2:])).detach().numpy()
    assert_close(dp.from_torch(module, device="numpy").predict(x), expected)


def test_argument_widths_are_required_only_if_they_change_the_function():
    mlp, arguments = randomize(create_mlp()), torch.tensor(X).split([2, 3], 1)
    ordered = TwoArgumentModel(lambda self, state, action: self.mlp(torch.cat([state, action], 1)), mlp=mlp)
    assert_close(dp.from_torch(ordered, device="numpy").predict(X), predict_with_torch(mlp, X))
    swapped = TwoArgumentModel(lambda self, state, action: self.mlp(torch.cat([action, state], 1)), mlp=mlp)
    with pytest.raises(ValueError, match="could have rows of shapes .* Pass example_inputs"):
        dp.from_torch(swapped)
    network = dp.from_torch(swapped, example_inputs=arguments, device="numpy")
    assert_close(network.predict(X), swapped(*arguments).detach().numpy())


def test_returned_tensors_are_concatenated_in_order():
    def predict_heads(self, x):
        return self.mean(hidden := self.body(x).tanh()).squeeze(1), self.scale(hidden).exp()

    module = randomize(Model(predict_heads, body=nn.Linear(5, 4), mean=nn.Linear(4, 1), scale=nn.Linear(4, 2)))
    expected = torch.column_stack(module(torch.tensor(X))).detach().numpy()
    assert_close(dp.from_torch(module, device="numpy").predict(X), expected)


@pytest.mark.parametrize("device", ["numpy", "cpu"])
def test_padding_row_is_not_trained(device):
    module = create_embedding_model(lambda table, x: table(x[:, 0].long()), padding_idx=2).double()
    network, x = dp.from_torch(module, device=device), X[:, :1]
    train_both(module, network, x)
    assert_close(network.parameters["embeddings.0"], module.table.weight.detach().numpy())
    assert dp.from_torch(dp.to_torch(network)).layers == network.layers


def test_data_parallel_wrapper_is_removed():
    module = randomize(create_mlp())
    assert_close(dp.from_torch(nn.DataParallel(module), device="numpy").predict(X), predict_with_torch(module, X))


@pytest.mark.parametrize("name", ["projection_shortcut", "two_towers", "embedding_beside_batch_norm"])
def test_branches_survive_a_round_trip(name):
    network = dp.from_torch(randomize(MODULES[name]()), device="numpy")
    assert_close(predict_with_torch(dp.to_torch(network), X), network.predict(X))
    assert_equal_parameters(dp.from_torch(dp.to_torch(network)), network)


def test_example_inputs_give_shapes_that_cannot_be_inferred():
    def crop_image(self, x):
        row_count, _, _ = x.shape
        return self.a(x[:, 1:, :2].reshape(row_count, -1))

    module, x = randomize(Model(crop_image, a=nn.Linear(4, 2))), generate_rows(12)
    with pytest.raises(ValueError, match="pass example_inputs"):
        dp.from_torch(module)
    network = dp.from_torch(module, example_inputs=torch.zeros(1, 3, 4), device="numpy")
    assert_close(network.predict(x), predict_with_torch(module, x.reshape(-1, 3, 4)))


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("is_training", [False, True])
def test_module_and_random_state_are_unchanged(context, is_training):
    module = create_mlp(nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 6).requires_grad_(False)).train(is_training)
    attributes, state = [list(vars(child)) for child in module.modules()], copy.deepcopy(module.state_dict())
    random_state = torch.get_rng_state()
    with context():
        network = dp.from_torch(module, device="numpy")
    assert set(network.frozen) == {"weights.1", "biases.1"}
    network.fit(X, X[:, :3], epochs=1)
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
    assert [list(vars(child)) for child in module.modules()] == attributes
    assert {child.training for child in module.modules()} == {is_training}
    assert torch.equal(torch.get_rng_state(), random_state)
    assert b"torch" not in pickle.dumps(network)


def test_module_that_stores_its_activations_is_imported():
    def store_hidden(self, x):
        self.hidden = self.a(x)
        return self.hidden

    module = randomize(Model(store_hidden, a=nn.Linear(5, 3)))
    expected = module(torch.tensor(X))
    assert_close(dp.from_torch(module, device="numpy").predict(X), expected.detach().numpy())
    assert module.hidden is expected


def test_parameters_that_are_views_of_one_vector_are_not_shared_weights():
    module = randomize(create_mlp(nn.Tanh()))
    nn.utils.vector_to_parameters(2 * nn.utils.parameters_to_vector(module.parameters()), module.parameters())
    assert_close(dp.from_torch(module, device="numpy").predict(X), predict_with_torch(module, X))


class DoubleGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


def modify(module, function):
    function(module)
    return module


def tie_weights(block, transform):
    block[1].b.weight = transform(block[1].a.weight)
    return block


def apply_both(self, x):
    return self.b(self.a(x))


def modify_view(self, x):
    x[:, :2].relu_()
    return x


def create_embedding_model(function, **options):
    return Model(
        lambda self, x: self.a(function(self.table, x)), table=nn.Embedding(9, 4, **options), a=nn.Linear(4, 2)
    )


UNSUPPORTED_FUNCTIONS = {
    r"tan in module.1 \(Model\): deltaprop has no": lambda self, x: torch.tan(x),
    "supported only in x . rsqrt": lambda self, x: x**2,
    "detach in": lambda self, x: x.detach(),
    "the attribute data": lambda self, x: x.data,
    "cast to torch.float16": lambda self, x: x.to(torch.float16).float(),
    "cast to an integer": lambda self, x: x.long().float(),
    "unexpected keyword argument 'alpha'": lambda self, x: torch.add(x, self.a(x), alpha=2),
    "softmax in .* not dim=0": lambda self, x: x.softmax(0),
    "softplus in .* beta=2": lambda self, x: F.softplus(x, beta=2),
    "log_softmax is supported only as the last": lambda self, x: x.log_softmax(1),
    "add in .* module.1.a.weight is in two": lambda self, x: x + (y := self.a(x)) + self.b(y),
    "a Dropout is in two": lambda self, x: x + (y := F.dropout(x, 0.5, self.training)) + self.b(y),
    "mul in .* a product must": lambda self, x: self.a(x).tanh() * self.b(x).sigmoid(),
    "mul in .* same weights": lambda self, x: (y := self.a(x))[:, :4].tanh() * y[:, 2:],
    "cat in .* tensors that depend on": lambda self, x: torch.cat([x[:, 1:], torch.ones((x.size(0), 1))], 1),
    "indexes the batch dimension": lambda self, x: x[:100],
    "reshape in .* changes the batch": lambda self, x: x.reshape(-1, 3).reshape(-1, 6),
    "linear in .* rows of shape": lambda self, x: self.a(torch.stack([x, x], 1))[:, 0],
    "or the batch size": lambda self, x: x.tanh() if len(x) > 1 else x,
    r"sum in module.1 \(Model\): .* Control flow may depend on shapes": lambda self, x: x if x.sum() > 0 else -x,
    "disables gradients": torch.no_grad()(lambda self, x: self.a(x)),
    "autograd.Function": lambda self, x: DoubleGradient.apply(x),
    "module.1.a.weight is used more than once": lambda self, x: self.a(self.a(x)),
    "a.weight is used more than once": lambda self, x: self.a(x) @ self.a.weight,
    "computed from a parameter": lambda self, x: F.linear(x, 2 * self.a.weight),
    "detaches a trainable parameter": lambda self, x: self.a(x) + self.a.bias.data,
    "mul in .* trainable parameter": lambda self, x: x * self.a.bias,
    "may be random": lambda self, x: F.dropout(x, 0.5),
    "depend on the mode": lambda self, x: x.relu() if self.training else x,
    "the batch size": lambda self, x: x / x.size(0),
    "modify a view": modify_view,
}
UNSUPPORTED_MODULES = {
    **{message: partial(create_block, function) for message, function in UNSUPPORTED_FUNCTIONS.items()},
    r"module.1 \(PReLU\)": lambda: create_mlp(nn.PReLU()),
    r"module.0 \(Conv2d\)": lambda: nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(8, 2)),
    r"module.1 \(BatchNorm1d\): track_running_stats": lambda: create_mlp(nn.BatchNorm1d(6, track_running_stats=False)),
    "momentum=None": lambda: create_mlp(nn.BatchNorm1d(6, momentum=None)),
    'output="softmax"': lambda: nn.Sequential(nn.Linear(5, 3), nn.LogSoftmax(1)),
    "used more than once": lambda: tie_weights(create_block(apply_both), lambda weight: weight),
    "share memory": lambda: tie_weights(create_block(apply_both), lambda weight: nn.Parameter(weight.T)),
    r"module.0 \(Linear\) has the hook print": lambda: modify(
        create_mlp(), lambda m: m[0].register_forward_hook(print)
    ),
    "the hook print": lambda: modify(create_mlp(), lambda m: m.register_full_backward_hook(print)),
    "module.0.bias has a gradient hook": lambda: modify(create_mlp(), lambda m: m[0].bias.register_hook(print)),
    "parametrization of weight": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(5, 3)),
    "uninitialized": lambda: nn.LazyLinear(3),
    "meta device": lambda: nn.Linear(5, 3, device="meta"),
    "torch.bfloat16": lambda: create_mlp().bfloat16(),
    "no parameters": nn.ReLU,
    "not a dict": lambda: Model(lambda self, x: {"logits": self.a(x)}, a=nn.Linear(5, 3)),
    "torch.nn.Module, not dict": dict,
    "padding_idx=0 must be zero": lambda: randomize(
        create_embedding_model(lambda table, x: table(x[:, 0].long()), padding_idx=0)
    ),
    r"module.1 \(Linear\): expected .* \(3,\)": lambda: nn.Sequential(
        create_embedding_model(lambda table, x: table(x)), nn.Linear(3, 1)
    ),
    "max_norm=1": lambda: create_embedding_model(lambda table, x: table(x), max_norm=1),
    "2 columns use one table": lambda: Model(
        lambda self, x: self.a(self.table(x[:, 1:3]).flatten(1)), table=nn.Embedding(9, 4), a=nn.Linear(8, 2)
    ),
    "columns use one table": lambda: nn.Sequential(nn.Embedding(9, 4), nn.Flatten(), nn.Linear(12, 2)),
    "indices must be a column": lambda: create_embedding_model(lambda table, x: table((x[:, 0] + 1).long())),
    "column 0 is scaled or embedded in more than one way": lambda: create_embedding_model(
        lambda table, x: torch.cat([table(x[:, 0].long())[:, :3], x[:, :1]], 1)
    ),
}


@pytest.mark.parametrize("message", UNSUPPORTED_MODULES)
def test_module_without_an_exact_equivalent_is_rejected_by_name(message):
    torch.manual_seed(0)
    with pytest.raises(ValueError, match=message):
        dp.from_torch(UNSUPPORTED_MODULES[message]())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output": "sofmax"}, "not 'sofmax'"),
        ({"example_inputs": (5,)}, "example_inputs must be a tensor"),
        ({"example_inputs": torch.zeros(1, 4)}, r"module.0 \(Linear\): expected .* \(5,\), but .* \(4,\)"),
    ],
)
def test_invalid_argument_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        dp.from_torch(create_mlp(), **options)


def test_public_names_do_not_import_pytorch(run_python):
    script = "import sys, deltaprop as dp; dp.from_torch, dp.to_torch; print('torch' in sys.modules)"
    assert run_python(script) == "False\n"
