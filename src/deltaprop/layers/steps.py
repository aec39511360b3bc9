"""Complete steps, from the caller's arrays through the layer tree and back. A back end compiles each to a program."""

from functools import lru_cache
from typing import Any, NamedTuple, cast

from deltaprop.backends.ir.recorder import Recorder
from deltaprop.backends.ops import Matrix, Ops, Region
from deltaprop.layers import updates
from deltaprop.layers.architecture import Architecture
from deltaprop.layers.autoencoder import Autoencoder, SparseCodeAutoencoder
from deltaprop.layers.base import BatchSum, Context, Deferred, Gradients, Materialized
from deltaprop.layers.base import StepConfig as StepConfig
from deltaprop.layers.gated import GatedDense
from deltaprop.layers.sparse_coding import MEAN_ACTIVATION

INTERMEDIATES = "z", "a", "delta"
"""What `store_intermediates` stores for dense layer l, in the arrays "z.l" and so on."""


class InputSpec(NamedTuple):
    """The format of the arrays "x", "y" and "sample_weight"."""

    has_class_indices: bool = False  # Whether y is a column of class indices.
    weighted: bool = False
    sparse_capacity: int = 0  # If x is sparse, the maximum number of entries in a batch.


def predict(ops: Ops, net: Architecture, spec: InputSpec, layer: int) -> None:
    """Store the activations of `net.dense_layers[layer]` in "outputs"."""
    context = Context(ops)
    net.root.forward(context, _gather_inputs(ops, net, spec))
    ops.store("outputs", context.intermediates["a", net.dense_layers[layer].index])


def compute_costs(ops: Ops, net: Architecture, spec: InputSpec) -> None:
    """Store each sample's cost in "costs". Recording back ends drop the unused backward pass."""
    _backpropagate(Context(ops), net, spec)


def evaluate(ops: Ops, net: Architecture, spec: InputSpec) -> None:
    """Store "costs" and "outputs"."""
    _backpropagate(context := Context(ops), net, spec)
    ops.store("outputs", context.intermediates["a", net.dense_layers[-1].index])


def train_step(
    ops: Ops, net: Architecture, spec: InputSpec, config: StepConfig, update: updates.UpdateConfig, reports_norm: bool
) -> None:
    """Update the parameters from one batch. With `reports_norm`, each row of "squares" gets Σw² before the update."""
    if reports_norm:
        norm, rows = (
            ops.squared_norm([weights.bind(ops) for weights in net.decayed_parameters]),
            ops.random_uniform(1, 0),
        )
        ops.store("squares", ops.map(lambda xp, norm, rows: norm + 0 * rows, norm, rows)[0])
    context = _create_training_context(ops, net, config)
    updates.apply_gradients(ops, _backpropagate(context, net, spec)[1], update)
    for update_state in context.state_updates:
        update_state()


def sum_gradients(ops: Ops, net: Architecture, spec: InputSpec, config: StepConfig) -> None:
    """Add the rows' gradients to GRADIENT."""
    updates.accumulate_gradients(ops, _backpropagate(_create_training_context(ops, net, config), net, spec)[1])


@lru_cache(maxsize=64)
def list_batch_sums(net: Architecture) -> list[BatchSum]:
    """Return the calls of `Context.sum_batch` in a training step, in order."""
    if net.is_mlp or isinstance(net, Autoencoder):
        return []
    context = Context(cast(Ops, Recorder(net.dtype.itemsize)), StepConfig(is_training=True))
    _backpropagate(context, net, InputSpec())
    return context.batch_sums


def accumulate_batch_sum(ops: Ops, net: Architecture, spec: InputSpec, config: StepConfig, index: int) -> None:
    """Add the rows' terms to the array of `list_batch_sums(net)[index]`. The arrays before it must be complete."""
    _backpropagate(context := _create_training_context(ops, net, config), net, spec)
    call = context.batch_sums[index]
    for row, matrix in enumerate(call.matrices):
        _accumulate_columns(ops, matrix, ops.bind_matrix(call.array, call.get_region(row)))


def update_running_statistics(ops: Ops, net: Architecture, spec: InputSpec, config: StepConfig) -> None:
    """Run the layers' state updates, from the complete arrays of `accumulate_batch_sum`."""
    net.root.forward(context := _create_training_context(ops, net, config), _gather_inputs(ops, net, spec))
    for update_state in context.state_updates:
        update_state()


def apply_summed_gradients(ops: Ops, net: Architecture, spec: InputSpec, update: updates.UpdateConfig) -> None:
    """Update the parameters and state from GRADIENT, after a batch took several steps of `sum_gradients`."""
    sums: Gradients = {p: Materialized(ops, p.bind(ops, updates.GRADIENT)) for p in net.parameters}
    updates.apply_gradients(ops, {p: total for p, total in sums.items() if p.spec.trainable}, update)
    for layer in net.root.walk():
        layer.update_state(ops, sums)


def store_intermediates(ops: Ops, net: Architecture, spec: InputSpec) -> None:
    """Add the rows' gradients to GRADIENT, and store every dense layer's z, a and δ."""
    context = Context(ops)
    updates.accumulate_gradients(ops, _backpropagate(context, net, spec)[1])
    for name in INTERMEDIATES:
        for l, layer in enumerate(net.dense_layers):
            ops.store(f"{name}.{l}", context.intermediates[name, layer.index])


def compute_input_gradient(ops: Ops, net: Architecture, spec: InputSpec) -> None:
    _store_input_gradient(ops, net, _backpropagate(Context(ops), net, spec)[0])


def compute_reverse_jacobian(ops: Ops, net: Architecture, spec: InputSpec) -> None:
    """Run one forward pass, then one backward pass per sample and output."""
    context, output_size = Context(ops), net.root.output_size
    _, saved = net.root.forward(context, _gather_inputs(ops, net, spec))
    repeated: dict[int, Matrix] = {}  # By id, because one layer's saved output is the next one's saved input.

    def repeat_rows(state: Any) -> Any:
        if type(state) is tuple:
            return tuple(map(repeat_rows, state))
        if id(state) not in repeated:
            repeated[id(state)] = ops.repeat_rows(state, output_size)
        return repeated[id(state)]

    identities = Materialized(ops, ops.tile_identity(output_size))
    _store_input_gradient(ops, net, net.root.backward(context, repeat_rows(saved), identities)[0])


def compute_forward_jacobian(ops: Ops, net: Architecture, spec: InputSpec) -> None:
    """Store the transposed Jacobian, with one tangent per input. It requires `net.supports_forward_mode`."""
    context, tangents = Context(ops), ops.tile_identity(net.input_size)
    net.root.forward(context, _gather_inputs(ops, net, spec))
    if net.scales_input:
        (tangents,) = ops.map(lambda xp, tangent, factor: tangent * factor, tangents, _bind_input_factors(ops, net))
    for layer in net.dense_layers:
        z, a = (ops.repeat_rows(context.intermediates[name, layer.index], net.input_size) for name in ("z", "a"))
        (tangents,) = ops.matmul(tangents, layer.weights.bind(ops), layer.activation.backward, z, a)
    ops.store("outputs", tangents)


def sum_latents(ops: Ops, net: Autoencoder, spec: InputSpec) -> None:
    """Add the rows' latents to MEAN_ACTIVATION."""
    a, _ = net.encoder.forward(Context(ops), _gather_inputs(ops, net, spec))
    _accumulate_columns(ops, a, ops.bind_matrix(MEAN_ACTIVATION, net.latent_row))


def select_top_scores(ops: Ops, net: SparseCodeAutoencoder, spec: InputSpec, k: int) -> None:
    """Store each row's k largest training scores above FLOOR in "values"."""
    offsets = net.encoder.bind_offsets(ops)
    scores = net.encoder.compute_scores(ops, _gather_inputs(ops, net, spec), *offsets)
    ops.store("values", ops.top_k(scores, net.encoder.bind_floors(ops, *offsets), k))


def encode(ops: Ops, net: SparseCodeAutoencoder, spec: InputSpec) -> None:
    """Store each row's active latents in "values", "columns" and "counts"."""
    a, _ = net.encoder.forward(Context(ops), _gather_inputs(ops, net, spec))
    columns, counts = ops.map(lambda xp, a, j: (j, xp.row_sum(a > 0)), a, ops.column_indices(net.encoder.units))
    for name, matrix in (("values", a), ("columns", columns), ("counts", counts)):
        ops.store(name, matrix)


def transcode(ops: Ops, net: SparseCodeAutoencoder, spec: InputSpec) -> None:
    """Store the decoder's outputs plus the skip term in "outputs"."""
    x = _gather_inputs(ops, net, spec)
    ops.store("outputs", net.decoder.add_skip_term(ops, x, net.root.forward(Context(ops), x)[0]))


def reconstruct(ops: Ops, net: Autoencoder, spec: InputSpec) -> None:
    """Store each row's cost without penalties in "costs", and add the latents' activity to "activation_counts"."""
    costs, activity = net.measure_reconstruction(Context(ops), *_gather_samples(ops, net, spec))
    ops.store("costs", costs)
    _accumulate_columns(ops, activity, ops.bind_matrix("activation_counts", net.latent_row))


def _create_training_context(ops: Ops, net: Architecture, config: StepConfig) -> Context:
    scale = [ops.load_coefficient(updates.REGULARIZATION_SCALE)] if config.scheduled else []
    dropout = {layer.index: config.dropout for layer in net.dense_layers[:-1]}
    for layer in net.root.walk():
        if isinstance(layer, GatedDense):  # The gate's mask already applies to the product.
            del dropout[layer.linear.index]
    return Context(ops, config, scale, dropout)


def _backpropagate(context: Context, net: Architecture, spec: InputSpec) -> tuple[Deferred, Gradients]:
    x, y = _gather_samples(context.ops, net, spec)
    return net.backpropagate(context, x, y, *[context.ops.gather("sample_weight", 1)] if spec.weighted else [])


def _gather_samples(ops: Ops, net: Architecture, spec: InputSpec) -> tuple[Matrix, Matrix]:
    x = _gather_inputs(ops, net, spec)
    if not isinstance(net, Autoencoder):
        return x, _gather_targets(ops, net, spec)
    return x, ops.gather("y", net.sizes[-1], ("target_shift", "target_factor")) if net.has_targets else x


def _gather_inputs(ops: Ops, net: Architecture, spec: InputSpec) -> Matrix:
    if spec.sparse_capacity:
        if not (layer := net.root.layers[0]).accepts_sparse_inputs:
            raise ValueError(f"x is sparse, but {layer.qualified_name} needs dense inputs. Pass x.toarray().")
        return ops.gather_sparse("x", net.input_size, spec.sparse_capacity)
    return ops.gather("x", net.input_size, ("input_shift", "input_factor") if net.scales_input else None)


def _gather_targets(ops: Ops, net: Architecture, spec: InputSpec) -> Matrix:
    if not spec.has_class_indices:
        return ops.gather("y", net.loss.target_size)
    labels, classes = ops.gather("y", 1), ops.column_indices(net.loss.target_size)
    return ops.map(lambda xp, label, index: xp.where(label == index, 1, 0), labels, classes)[0]


def _bind_input_factors(ops: Ops, net: Architecture) -> Matrix:
    return ops.bind_matrix("input_slope", Region.create_padded(0, 1, net.input_size, net.dtype))


def _store_input_gradient(ops: Ops, net: Architecture, gradient: Deferred) -> None:
    if net.scales_input:
        gradient = gradient.compose(lambda xp, gradient, factor: gradient * factor, _bind_input_factors(ops, net))
    ops.store("outputs", gradient.materialize())


def _accumulate_columns(ops: Ops, matrix: Matrix, total: Matrix) -> None:
    ops.column_sums(matrix, lambda xp, block, total: total + block, total, out=[total])
