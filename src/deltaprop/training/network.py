"""The feed-forward network."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from deltaprop.backends import DEVICES
from deltaprop.backends.ops import Array
from deltaprop.formulas.activations import Activation
from deltaprop.formulas.costs import Cost
from deltaprop.formulas.optimizers import LBFGS, Adam, Optimizer
from deltaprop.layers import Layer
from deltaprop.layers.architecture import Architecture
from deltaprop.layers.encoding import encode_layers, iterate_formulas
from deltaprop.layers.summary import create_layer_table, describe_layer
from deltaprop.serialization.codec import SerializableModel
from deltaprop.training import arguments, saving
from deltaprop.training.batches import Shuffler
from deltaprop.training.callbacks import Callback
from deltaprop.training.config import BatchPenalty, TrainingConfig
from deltaprop.training.distributed import get_process_group, write_on_rank_zero
from deltaprop.training.engine import Engine, Evaluation, Gradient
from deltaprop.training.finiteness import ParameterValidator, validate_results
from deltaprop.training.fitting import NetworkFit
from deltaprop.training.history import History
from deltaprop.training.locking import get_training_lock
from deltaprop.training.parameters import INITIALIZERS, ParameterDict, ParameterList, resolve_frozen_names
from deltaprop.training.results import Backprop, create_snapshot
from deltaprop.training.samples import Samples
from deltaprop.training.schedules import Schedule
from deltaprop.training.state import TrainableModel, TrainState
from deltaprop.training.stopping import EarlyStopping
from deltaprop.validation import validate_choice, validate_integer, validate_n_jobs


class Network(SerializableModel, TrainableModel):
    """Dense layers, trained by backpropagation. Rows are samples.

    Args:
        sizes: The number of inputs, then of each layer's units.
        activation: The hidden activation: a name, an `Activation`, or a list with one for each layer.
        output: The last layer's activation.
        cost: A name or a `Cost`. By default "cross_entropy" for a softmax or sigmoid output, and else "quadratic".
        init: "fan_in" draws weights from N(0, 1 / fan_in), or twice that under ReLU variants, with zero biases.
            "normal" draws weights and biases from N(0, 1), and "small" from N(0, 0.01²). "zeros" draws nothing.
        input_shift: A scalar, or one value for each input. It is subtracted from x, in float64.
        input_scale: A scalar, or one value for each input. The first layer gets (x - input_shift) / input_scale.
        classes: Names for the class indices, kept with the model.
        dtype: "float32" or "float64".
        seed: Seeds the initial weights and every shuffle.
        device: "cpu", "cuda", or "numpy" for the reference implementation.
        n_jobs: The maximum thread count. By default, every core that the process may use. It changes no result.

    Examples:
        >>> x, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
        >>> net = Network([2, 8, 2], activation="tanh", seed=0)
        >>> history = net.fit(x, y, optimizer=Adam(0.05), epochs=200)
        >>> net.predict(x).argmax(axis=1).tolist()
        [0, 1, 1, 0]
    """

    _model_type = "network"
    _excluded_attributes = "engine", "train_state", "history", "classes", "_validator"
    _write_archive = write_on_rank_zero

    def __init__(
        self,
        sizes: Iterable[int],
        activation: str | Activation | Sequence[str | Activation] = "relu",
        output: str | Activation = "softmax",
        cost: str | Cost | None = None,
        *,
        init: str = "fan_in",
        input_shift: ArrayLike | None = None,
        input_scale: ArrayLike | None = None,
        classes: Iterable[str | float] | None = None,
        dtype: DTypeLike = "float32",
        seed: int | None = None,
        device: str = "cpu",
        n_jobs: int | None = None,
    ) -> None:
        scales_input = input_shift is not None or input_scale is not None
        net = arguments.create_architecture(sizes, activation, output, cost, dtype, scales_input)
        self._configure(net, input_shift, input_scale, classes, device, n_jobs)
        self._initialize_state(init, seed)

    @classmethod
    def from_layers(
        cls,
        layers: Sequence[Layer],
        input_size: int,
        cost: str | Cost | None = None,
        *,
        frozen: Iterable[int | str] = (),
        init: str = "fan_in",
        input_shift: ArrayLike | None = None,
        input_scale: ArrayLike | None = None,
        classes: Iterable[str | float] | None = None,
        dtype: DTypeLike = "float32",
        seed: int | None = None,
        device: str = "cpu",
        n_jobs: int | None = None,
    ) -> Self:
        """Create a network from the layers of `deltaprop.layers`, or your own.

        Args:
            layers: In forward order. The last is a `Dense`, whose activation is the output's.
            input_size: The number of input columns.
            cost: As in `Network`.
            frozen: Indices into `layers`, and names of parameters, that `fit` does not change.
            init: As in `Network`. It applies to dense layers only.
            input_shift: As in `Network`.
            input_scale: As in `Network`.
            classes: As in `Network`.
            dtype: As in `Network`.
            seed: As in `Network`.
            device: As in `Network`.
            n_jobs: As in `Network`.

        Returns:
            An untrained network.

        Raises:
            ValueError: If an argument is invalid, or the sizes of a residual branch differ.

        Examples:
            >>> from deltaprop.layers import Dense, LayerNorm, Residual
            >>> net = Network.from_layers([Residual([LayerNorm(), Dense(4, "gelu")]), Dense(2, "softmax")], 4)
            >>> list(net.parameters)
            ['weights.0', 'biases.0', 'weights.1', 'biases.1', 'gains.0', 'shifts.0']
        """
        scales_input, network = input_shift is not None or input_scale is not None, object.__new__(cls)
        net = arguments.create_layered_architecture(layers, input_size, cost, dtype, scales_input)
        network._configure(net, input_shift, input_scale, classes, device, n_jobs)
        network.frozen = frozen
        network._initialize_state(init, seed)
        return network

    def _configure(
        self, net: Architecture, input_shift: ArrayLike | None, input_scale: ArrayLike | None,
        classes: Iterable[str | float] | None, device: str, n_jobs: int | None,
    ) -> None:  # fmt: skip
        self.engine = Engine(net, arguments.create_input_scaling(input_shift, input_scale, net), "cpu", None)
        self.device, self.n_jobs = device, n_jobs
        self.classes = arguments.validate_class_names(classes, net.sizes[-1])
        self._validator = ParameterValidator()

    def _initialize_state(self, init: str, seed: int | None) -> None:
        net, self.history = self.architecture, History()
        random = np.random.Generator(np.random.PCG64(seed if seed is None else validate_integer("seed", seed, 0)))
        parameters = net.initialize_parameters(random, INITIALIZERS[validate_choice("init", init, INITIALIZERS)])
        self.train_state = TrainState.create_initial(parameters, random)

    @property
    def architecture(self) -> Architecture:
        """The sizes, formulas and dtype."""
        return self.engine.net

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of inputs, then of each layer's units."""
        return self.architecture.sizes

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the weights and of all arithmetic."""
        return self.architecture.dtype

    @property
    def input_shift(self) -> Array | None:
        """The offset subtracted from each input, or None."""
        return self.engine.scaling.get("input_shift")

    @property
    def input_scale(self) -> Array | None:
        """The divisor of each shifted input, or None."""
        return self.engine.scaling.get("input_scale")

    @property
    def device(self) -> str:
        """The device of the next call. It may be set at any time."""
        return self.engine.device_name

    @device.setter
    def device(self, device: str) -> None:
        self.engine = replace(self.engine, device_name=validate_choice("device", device, DEVICES))

    @property
    def n_jobs(self) -> int | None:
        """The maximum thread count of the next call. It may be set at any time."""
        return self.engine.n_jobs

    @n_jobs.setter
    def n_jobs(self, n_jobs: int | None) -> None:
        self.engine = replace(self.engine, n_jobs=validate_n_jobs(n_jobs))

    @property
    def layers(self) -> tuple[Layer, ...]:
        """The top-level layers, as `from_layers` takes them. They hold no parameter values."""
        return tuple(self.architecture.layers)

    @property
    def frozen(self) -> tuple[str, ...]:
        """The names of the parameters that `fit` does not change. Assign names, or indices into `layers`."""
        return self.architecture.frozen

    @frozen.setter
    def frozen(self, frozen: Iterable[int | str]) -> None:
        net = self.architecture
        self.engine = replace(self.engine, net=replace(net, frozen=resolve_frozen_names(net, frozen)))

    @property
    def parameters(self) -> ParameterDict:
        """Every array by name, including non-trainable state such as running means. Entries can be assigned."""
        return ParameterDict(self.architecture, lambda: self.get_host_state().parameters, self._validator)

    @property
    def weights(self) -> ParameterList:
        """Each layer's (fan_out, fan_in) matrix. Training replaces these arrays and never overwrites them."""
        return ParameterList(self.architecture, "weights", lambda: self.get_host_state().parameters, self._validator)

    @weights.setter
    def weights(self, weights: Iterable[ArrayLike]) -> None:
        self.weights.assign_all(weights)

    @property
    def biases(self) -> ParameterList:
        """Each layer's (fan_out,) vector."""
        return ParameterList(self.architecture, "biases", lambda: self.get_host_state().parameters, self._validator)

    @biases.setter
    def biases(self, biases: Iterable[ArrayLike]) -> None:
        self.biases.assign_all(biases)

    def samples(self, x: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Samples:
        """Validate data against the network, without copying it.

        Args:
            x: Inputs, (rows, inputs).
            y: Targets, (rows, outputs), or 1-D class indices.
            sample_weight: One weight per row.

        Returns:
            The validated samples.

        Raises:
            ValueError: If the data is invalid.
        """
        return self._validate_inputs(x).with_targets(self.engine.net, y, sample_weight)

    def _validate_inputs(self, x: ArrayLike) -> Samples:
        return Samples.from_inputs(self.engine.net, self.engine.scaling, x)

    def _get_finite_parameters(self) -> dict[str, Array]:
        parameters = self.get_host_state().parameters
        self._validator.validate(self.engine.net, parameters)
        return parameters

    def _validate_results(self, results: Array, result_name: str) -> Array:
        return validate_results(self.engine.net, self.get_host_state().parameters, results, result_name)

    def predict(self, x: ArrayLike, layer: int = -1) -> Array:
        """Run the forward pass.

        Args:
            x: Inputs, (rows, inputs).
            layer: The index in `weights` of the layer to return.

        Returns:
            That layer's activations, (rows, units).

        Raises:
            ValueError: If the data is invalid or a weight is not finite.
        """
        layer_count = len(self.engine.net.activations)
        if layer != -1 and validate_integer("layer", layer, -layer_count) >= layer_count:
            raise ValueError(f"layer must be from {-layer_count} to {layer_count - 1}, not {layer}.")
        return self.engine.predict(self._get_finite_parameters(), self._validate_inputs(x), layer)

    def jacobian(self, x: ArrayLike) -> Array:
        """Differentiate the outputs with respect to the unscaled inputs.

        Args:
            x: Inputs, (rows, inputs).

        Returns:
            ∂output/∂x, (rows, outputs, inputs).

        Raises:
            ValueError: If the data is invalid or a weight is not finite.
        """
        jacobian = self.engine.compute_jacobian(self._get_finite_parameters(), self._validate_inputs(x))
        return self._validate_results(jacobian, "Jacobian")

    def input_gradient(self, x: ArrayLike, y: ArrayLike) -> Array:
        """Backpropagate to the input (BP2).

        Args:
            x: Inputs, (rows, inputs).
            y: Targets, (rows, outputs), or 1-D class indices.

        Returns:
            Each sample's ∂C/∂x, (rows, inputs).

        Raises:
            ValueError: If the data is invalid or a weight is not finite.
        """
        gradients = self.engine.compute_input_gradient(self._get_finite_parameters(), self.samples(x, y))
        return self._validate_results(gradients, "input gradient")

    def costs(self, x: ArrayLike, y: ArrayLike) -> Array:
        """Compute the loss of each sample.

        Args:
            x: Inputs, (rows, inputs).
            y: Targets, (rows, outputs), or 1-D class indices.

        Returns:
            C, (rows,).

        Raises:
            ValueError: If the data is invalid or a weight is not finite.
        """
        costs = self.engine.compute_costs(self._get_finite_parameters(), self.samples(x, y))
        return self._validate_results(costs, "cost")

    def cost(
        self, x: ArrayLike, y: ArrayLike, weight_decay: float = 0.0, sample_weight: ArrayLike | None = None
    ) -> float:
        """Compute the objective.

        Args:
            x: Inputs, (rows, inputs).
            y: Targets, (rows, outputs), or 1-D class indices.
            weight_decay: λ of the L2 penalty.
            sample_weight: One weight per row.

        Returns:
            J = the mean of C + (weight_decay / 2) Σ w².

        Raises:
            ValueError: If the data is invalid or a weight is not finite.
        """
        parameters, samples = self._get_finite_parameters(), self.samples(x, y, sample_weight)
        cost = self.engine.compute_cost(parameters, samples, weight_decay)
        if not math.isfinite(cost):
            self._validate_results(self.engine.compute_costs(parameters, samples), "cost")
        return cost

    def evaluate(self, x: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Evaluation:
        """Score the network on labeled data.

        Args:
            x: Inputs, (rows, inputs).
            y: Targets, (rows, outputs), or 1-D class indices.
            sample_weight: One weight per row.

        Returns:
            `.cost` without weight decay, and `.accuracy` if the targets are classes.

        Raises:
            ValueError: If the data is invalid or a weight is not finite.
        """
        samples = self.samples(x, y, sample_weight)
        samples.validate_distributions(self.architecture)
        evaluation, outputs, costs = self.engine.evaluate(self._get_finite_parameters(), samples)
        self._validate_results(outputs, "output")
        self._validate_results(costs, "cost")
        return evaluation

    def gradient(
        self, x: ArrayLike, y: ArrayLike, weight_decay: float = 0.0, sample_weight: ArrayLike | None = None
    ) -> Gradient:
        """Differentiate the objective, one block of rows at a time.

        Args:
            x: Inputs, (rows, inputs).
            y: Targets, (rows, outputs), or 1-D class indices.
            weight_decay: λ of the L2 penalty.
            sample_weight: One weight per row.

        Returns:
            J and its gradient.

        Raises:
            ValueError: If the data is invalid or a weight is not finite.
        """
        return self.engine.compute_gradient(
            self._get_finite_parameters(), self.samples(x, y, sample_weight), weight_decay
        )

    def backprop(self, x: ArrayLike, y: ArrayLike, weight_decay: float = 0.0) -> Backprop:
        """Run the forward and backward passes, without updating the network.

        Args:
            x: Inputs, (rows, inputs).
            y: Targets, (rows, outputs), or 1-D class indices.
            weight_decay: λ of the L2 penalty.

        Returns:
            J and its gradient, with every layer's z, a and δ for every row.

        Raises:
            ValueError: If the data is invalid or a weight is not finite.
        """
        parameters, samples = self._get_finite_parameters(), self.samples(x, y)
        costs, (z, a, delta), sums = self.engine.compute_intermediates(parameters, samples)
        cost, grad_weights, grad_biases = self.engine.compute_gradient(parameters, samples, weight_decay, (costs, sums))
        snapshot = create_snapshot(self.engine, parameters, samples, weight_decay)
        return Backprop(cost, z, a, delta, grad_weights, grad_biases, snapshot)

    def fit(
        self,
        x: ArrayLike | Iterable[Sequence[ArrayLike]],
        y: ArrayLike | None = None,
        *,
        optimizer: Optimizer | LBFGS = Adam(),  # noqa: B008
        batch_size: int | None = 64,
        epochs: int = 10,
        sample_weight: ArrayLike | None = None,
        weight_decay: float | BatchPenalty = 0.0,
        decoupled_weight_decay: float = 0.0,
        dropout: float = 0.0,
        clip_norm: float | None = None,
        schedule: Schedule | None = None,
        stopping: EarlyStopping | None = None,
        validation: Sequence[ArrayLike] | None = None,
        scorer: Callable[[Array, Array], float] | None = None,
        shuffle: bool | Shuffler = True,
        callbacks: Sequence[Callback] = (),
        record_layers: bool = False,
        progress: bool | Callable[[float], object] | None = None,
    ) -> History:
        """Train, and return this call's history. `self.history` has every call's.

        A second call resumes the weights, the shuffling and, for the same optimizer type, its moments. In a
        `torch.distributed` process group, every rank makes the same call and takes its shard of each batch.
        Calls from several threads run one at a time.

        Args:
            x: (rows, inputs), of any real dtype and strides, or SciPy sparse. It is read a batch at a time.
                Or an iterable of (x, y) batches, with `y=None`.
            y: (rows, outputs), or class indices. With one output, a 1-D `y` holds the targets themselves.
            optimizer: `SGD`, `Adam`, or `LBFGS`, which is always full-batch.
            batch_size: None for full-batch training. An epoch's last batch may be short.
            epochs: The maximum number of passes over the data.
            sample_weight: The objective is the mean cost of all rows under these weights. Their scale is irrelevant.
            weight_decay: λ. λw is added to the gradient of each weight, and never of a bias.
            decoupled_weight_decay: As in AdamW: each step multiplies the weights by 1 - learning rate × this.
            dropout: The probability of dropping each hidden unit in training.
            clip_norm: The maximum global L2 norm of the gradient.
            schedule: `Cosine` or `InverseScaling`.
            stopping: An `EarlyStopping`.
            validation: (x, y) or (x, y, sample_weight), to evaluate after each epoch.
            scorer: `scorer(y, outputs)` scores the validation outputs. Higher is better.
            shuffle: Whether to shuffle the rows in each epoch.
            callbacks: Called with the network after each epoch, and may return True to stop. `Checkpoint` is one.
            record_layers: Whether the history also gets each layer's statistics, from 64 to 256 of the rows.
            progress: Whether to show a progress bar on standard error, by default only in a terminal. Or a function
                to call with the fraction of the fit that is done.

        Returns:
            This call's history.

        Raises:
            ValueError: If the data or an argument is invalid. The network is unchanged.
            DivergenceError: If the cost overflows. The network keeps its last finite weights.
            KeyboardInterrupt: The network keeps the completed updates.
        """
        with get_training_lock(self), get_process_group() as group:
            config = TrainingConfig(optimizer, weight_decay, decoupled_weight_decay, dropout, clip_norm, group=group)
            fit = NetworkFit(
                self, config, batch_size, epochs, schedule, stopping, scorer, shuffle,
                callbacks, record_layers, progress,
            )  # fmt: skip
            return fit.run(x, y, sample_weight, validation)

    def state(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """Export everything except `device` and `n_jobs`.

        Returns:
            A JSON-compatible config and named arrays, for `from_state`.
        """
        net, scaling = self.architecture, self.engine.scaling
        training, arrays = saving.serialize_state(net, self.get_host_state(), self.history)
        config = {
            "sizes": list(net.sizes),
            "activations": list(net.formula_names[:-1]),
            "cost": net.formula_names[-1],
            "dtype": net.dtype.name,
            "classes": self.classes and list(self.classes),
        }
        if not net.is_mlp:
            config |= {"layers": encode_layers(net.layers), "frozen": list(net.frozen)}
        return config | training, arrays | {name: scaling[name] for name in ("input_shift", "input_scale") if scaling}

    @classmethod
    def from_state(
        cls,
        config: Mapping[str, Any],
        arrays: Mapping[str, Array],
        *,
        formulas: Iterable[Activation | Cost | Layer] = (),
        device: str = "cpu",
        n_jobs: int | None = None,
    ) -> Self:
        """Restore a model from the result of `state`.

        Args:
            config: The config from `state`.
            arrays: The arrays from `state`.
            formulas: Any custom activations, costs and layers.
            device: "cpu", "cuda" or "numpy".
            n_jobs: The maximum number of threads.

        Returns:
            The model.

        Raises:
            ValueError: If the arrays do not match the config.
        """
        network, shift, scale = object.__new__(cls), arrays.get("input_shift"), arrays.get("input_scale")
        net = saving.deserialize_architecture(config, arrays, list(formulas))
        network._configure(net, shift, scale, config["classes"], device, n_jobs)
        network.frozen = config.get("frozen", ())
        network.train_state, network.history = saving.deserialize_state(network.architecture, config, arrays)
        return network

    def copy(self, dtype: DTypeLike | None = None) -> Self:
        """Copy the network, with its training state and device.

        Args:
            dtype: The dtype of the copy. By default, this network's.

        Returns:
            An independent network.
        """
        if dtype is None:
            state, stopping = self.get_host_state().copy(), self.train_state.early_stopping
            best, latest = (weights and state.copy_buffers(weights) for weights in (stopping.best, stopping.latest))
            state.early_stopping = replace(stopping, best=best, latest=latest)
            clone = object.__new__(type(self))
            vars(clone).update(vars(self), history=deepcopy(self.history), train_state=state)
            clone._validator = ParameterValidator()
            return clone
        config, arrays = self.state()
        config["dtype"] = dtype
        return self.from_state(config, arrays, formulas=self._formulas, device=self.device, n_jobs=self.n_jobs)

    @property
    def _formulas(self) -> list[Activation | Cost | Layer]:
        return [*iterate_formulas(self.layers), self.architecture.cost]

    def __deepcopy__(self, memo: object) -> Self:
        return self.copy()

    def _get_restore_options(self) -> dict[str, Any]:
        return {"formulas": self._formulas}

    def __str__(self) -> str:
        return create_layer_table(self.architecture).text()

    def __repr__(self) -> str:
        if not self.architecture.is_mlp:
            layers = ", ".join(map(describe_layer, self.layers))
            return f"<Network of {self.sizes[0]} inputs and layers [{layers}], {self.dtype.name}>"
        *hidden, output, cost = (name.partition("#")[0] for name in self.architecture.formula_names)
        activation = f"activation={hidden[0] if len(set(hidden)) == 1 else hidden!r}, " if hidden else ""
        return f"Network({list(self.sizes)}, {activation}output={output!r}, cost={cost!r}, dtype={self.dtype.name!r})"
