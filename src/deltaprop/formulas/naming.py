"""Serializable names of formulas: a registered name for built-in ones, and a trace digest for custom ones."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from typing import cast

from deltaprop.formulas.activations import ACTIVATIONS, Activation
from deltaprop.formulas.composite_costs import GaussianNLL, MaskedCost, WeightedCost, list_cost_chain
from deltaprop.formulas.costs import COSTS, Cost
from deltaprop.formulas.math import REDUCTIONS
from deltaprop.formulas.tracing import trace

_NAMED_COSTS = {**COSTS, "gaussian_nll": GaussianNLL()}
_WRAPPED_COST = re.compile(r"(?:masked|weighted(?P<weights>\[[^]]*\])):(?P<cost>.+)")


def get_formula_name(formula: Activation | Cost) -> str:
    """Return the name that model files store, such as "relu", 'huber{"delta": 2.0}' or "Softsign#<digest>"."""
    if isinstance(formula, MaskedCost):
        return f"masked:{get_formula_name(formula.cost)}"
    if isinstance(formula, WeightedCost):
        return f"weighted{json.dumps(formula.output_weights)}:{get_formula_name(formula.cost)}"
    for name, built_in in (ACTIVATIONS if isinstance(formula, Activation) else _NAMED_COSTS).items():
        if type(formula) is type(built_in):
            return name if formula == built_in else name + json.dumps(vars(formula))
    if isinstance(formula, Activation):
        traced = trace(lambda xp, z, a, gradient: (formula.value(xp, z), formula.backward(xp, gradient, z, a)), 3)
    else:
        traced = trace(lambda xp, a, y: (formula.value(xp, a, y), formula.slope(xp, a, y)), 2)
    if any(traced.nodes[output][0] in REDUCTIONS for output in traced.outputs):
        raise TypeError(f"{type(formula).__name__} must return a value for each unit, not a reduction over the row.")
    return f"{type(formula).__name__}#{hashlib.sha256(json.dumps(traced).encode()).hexdigest()[:32]}"


def resolve_formula[F: Activation | Cost](argument: str, value: str | F, cls: type, registry: Mapping[str, F]) -> F:
    """Return the formula for `value`, which is a key of `registry` or an instance of `cls`."""
    if isinstance(value, str) and value in registry:
        return registry[value]
    if isinstance(value, str) or not isinstance(value, cls):
        names = ", ".join(map(repr, registry))
        raise ValueError(f"{argument} must be one of {names}, or an instance of {cls.__name__}, not {value!r}.")
    return value


def parse_formula_name(name: str, custom_formulas: Iterable[Activation | Cost]) -> Activation | Cost:
    """Invert `get_formula_name`. A custom formula matches by its digest, so its class may have been renamed."""
    if match := _WRAPPED_COST.fullmatch(name):
        cost = cast(Cost, parse_formula_name(match["cost"], custom_formulas))  # The wrapper validates it.
        return WeightedCost(cost, json.loads(match["weights"])) if match["weights"] else MaskedCost(cost)
    registry: dict[str, Activation | Cost] = {**ACTIVATIONS, **_NAMED_COSTS}
    for formula in custom_formulas:
        if not isinstance(formula, Activation | Cost):
            raise ValueError(f"formulas must contain instances of Activation or Cost, not {formula!r}.")
        unwrapped = list_cost_chain(formula)[-1] if isinstance(formula, Cost) else formula
        registry[get_formula_name(unwrapped).rpartition("#")[2]] = unwrapped
    class_name, _, key = name.rpartition("#")
    if key in registry:
        return registry[key]
    base_name, brace, fields = key.partition("{")
    if base_name in registry:
        return type(registry[base_name])(**json.loads(brace + fields))
    if not class_name:
        raise ValueError(f"The model uses {name!r}, which this version of deltaprop does not support. Upgrade it.")
    raise ValueError(
        f"The model uses a custom formula. Load it in Python with formulas=[{class_name}(...)], "
        "with the same code and field values as when it was saved."
    )
