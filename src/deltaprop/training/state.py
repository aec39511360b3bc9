"""Everything that training changes, and the minimal model that holds it."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from deltaprop.backends import HOST
from deltaprop.backends.device import Buffer, Device
from deltaprop.training.engine import Engine
from deltaprop.training.history import History


@dataclass(frozen=True)
class EarlyStoppingState:
    """The scores that `EarlyStopping` has seen. A second fit resumes from it.

    Attributes:
        uses_validation: Whether the score is that of validation data, or else the negated training cost.
        best_score: The highest score so far.
        stale_epochs: The consecutive epochs without an improvement.
        learning_rate_divisor: The product of all reductions of the learning rate.
        best: The parameters with the best validation score.
        latest: The parameters that training had reached, while the model holds `best`.
        data_fingerprint: Identifies the training data, if the scores are its costs.
    """

    uses_validation: bool = False
    best_score: float = -math.inf
    stale_epochs: int = 0
    learning_rate_divisor: float = 1.0
    best: dict[str, Buffer] | None = None
    latest: dict[str, Buffer] | None = None
    data_fingerprint: int | None = None


@dataclass(frozen=True)
class DataCursor:
    """The position of a step-based fit in its shuffled data.

    Attributes:
        seed: The shuffle seed.
        steps: The steps taken in all fits.
        rows: The rows of those steps.
        passes: The completed passes over the data.
        row_in_pass: The rows consumed in the current pass.
        passes_before_fit: `passes` at the start of a fit that has not finished.
        batches: Describes the row count and batch size. A pass restarts if it changes.
        unlogged_rows: The rows since the last history entry.
        unlogged_cost: The sum of their costs.
    """

    seed: int = 0
    steps: int = 0
    rows: int = 0
    passes: int = 0
    row_in_pass: int = 0
    passes_before_fit: int | None = None
    batches: str = ""
    unlogged_rows: int = 0
    unlogged_cost: float = 0.0


@dataclass
class TrainState:
    """The parameters, the optimizer's state and the position in the data.

    Attributes:
        parameters: A buffer for each parameter.
        random_state: The state of the PCG64 generator that shuffles epochs.
        dropout_counter: The offset into dropout's random stream, which advances by one for each row.
        optimizer: The class name of the optimizer that `moments` and `steps` belong to.
        schedule: The class name of the schedule that `scheduled_epochs` and `scheduled_rows` belong to.
        device: The owner of all buffers, including those of `early_stopping`.
    """

    parameters: dict[str, Buffer]
    random_state: dict[str, Any]
    dropout_counter: int
    optimizer: str = ""
    moments: dict[str, Buffer] = field(default_factory=dict)
    steps: int = 0
    schedule: str = ""
    scheduled_epochs: int = 0
    scheduled_rows: int = 0
    early_stopping: EarlyStoppingState = EarlyStoppingState()
    cursor: DataCursor = DataCursor()
    device: Device = field(default=HOST, repr=False)

    @classmethod
    def create_initial(cls, parameters: dict[str, Buffer], rng: np.random.Generator) -> Self:
        """Return the state of an untrained model. Shuffling and dropout continue from `rng`, a PCG64."""
        dropout_counter = int(rng.integers(1 << 32))
        return cls(parameters, dict(rng.bit_generator.state), dropout_counter)

    @property
    def buffers(self) -> dict[str, Buffer]:
        """The buffers that a training step updates."""
        return self.parameters | self.moments

    def replace(self, **changes: Any) -> Self:
        """As `dataclasses.replace`, but cheap enough for a one-step `partial_fit`."""
        state = object.__new__(type(self))
        vars(state).update(vars(self), **changes)
        return state

    def copy(self) -> Self:
        """Return a state with copies of `buffers`, on the same device."""
        return self.replace(parameters=self.copy_buffers(self.parameters), moments=self.copy_buffers(self.moments))

    def copy_buffers(self, buffers: dict[str, Buffer]) -> dict[str, Buffer]:
        return {name: self.device.copy(buffer) for name, buffer in buffers.items()}

    def move_to(self, device: Device) -> Self:
        """Return the state in the memory of `device`. If it is already there, that is `self`."""
        if device.memory_name == self.device.memory_name:
            return self

        def transfer(buffers: Any) -> Any:
            return buffers and {name: device.to_device(self.device.to_host(b)) for name, b in buffers.items()}

        stopping = self.early_stopping
        return self.replace(
            parameters=transfer(self.parameters),
            moments=transfer(self.moments),
            early_stopping=replace(stopping, best=transfer(stopping.best), latest=transfer(stopping.latest)),
            device=device,
        )

    def is_finite(self) -> bool:
        return self.device.is_finite(self.buffers.values())


@dataclass(eq=False)
class TrainableModel:
    """What `Trainer` needs of a model. After a fit, `train_state` stays on the device until the host reads it."""

    engine: Engine
    train_state: TrainState
    history: History = field(default_factory=History)

    def get_host_state(self) -> TrainState:
        """Move `train_state` to the host.

        Returns:
            That state. Edits to its arrays apply to the next training step.
        """
        if self.train_state.device is not HOST:
            self.train_state = self.train_state.move_to(HOST)
        return self.train_state
