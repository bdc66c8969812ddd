"""The interfaces between models, inference methods and the driver."""

import abc
import copy
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, Self, final

import equinox as eqx
import numpy as np
from jaxtyping import PRNGKeyArray

from vbjax.backend.buckets import Sizes
from vbjax.backend.control_flow import tree_where
from vbjax.backend.conversion import cast_tree
from vbjax.errors import InputError
from vbjax.posterior.fit import ObjectiveKind, Status, Uncertainty
from vbjax.posterior.outputs import Posterior
from vbjax.typing import Flag, Scalar
from vbjax.validation import Check, Labels, require_count, require_number

MAX_STEPS = 1_000_000


class PreviousState(NamedTuple):
    """The state of the fit in `init=`, and whether it had the same data and model options."""

    state: Any
    is_same_problem: Flag


class LoopInputs(NamedTuple):
    """What a compiled loop needs of a model and its problem, and the sizes to pad them to."""

    model: Any
    problem: Any
    sizes: Sizes


@final
class _HiddenHooksMeta(type(eqx.Module)):  # type: ignore[misc]
    """Omits methods from `dir` and `help`. Users pass these objects to `fit`, which calls them."""

    def __dir__(cls) -> list[str]:
        fields = getattr(cls, "__dataclass_fields__", {})
        public_fields = [name for name in fields if name in inspect.signature(cls).parameters]
        return ["__init__", *public_fields]


class AbstractModel(eqx.Module, metaclass=_HiddenHooksMeta):
    """A prior and a likelihood. Numeric options are leaves, and structural options are static.

    A model holds no data.

    Attributes
    ----------
    data_type : type
        The data container that the model is fitted to.
    dataframe_adapter : str
        The "module:function" that `vb.estimate` calls. It is a name, so pandas loads on demand.
    dims : mapping of str to tuple of str
        The dimension names of each output, which are used to label results.
    uncertainty, objective_kind : str
        Interpretation of the intervals and of the objective.
    has_numpy_stages : bool
        Whether the code before and after the loop of coordinate ascent or Gibbs sampling also runs
        in NumPy. A concrete fit then compiles only the loop, with the inputs of `prepare_loop`.
    """

    data_type: ClassVar[type]
    dataframe_adapter: ClassVar[str] = "vbjax.models.regression.frame:estimate"
    dims: ClassVar[Mapping[str, tuple[str, ...]]]
    uncertainty: ClassVar[Uncertainty]
    objective_kind: ClassVar[ObjectiveKind] = "none"
    has_numpy_stages: ClassVar[bool] = False

    @abc.abstractmethod
    def get_default_method(self) -> "AbstractMethod":
        """Return the method that `fit` uses if `method` is None."""

    def bind_data(self, data: Any, dtype: np.dtype, labels: Labels) -> tuple[Self, Any]:
        """Return the model with the structure that `data` imply, and `data` cast to `dtype`.

        `labels` name the data's axes in a dataframe call, for options that refer to columns.
        """
        return self, cast_tree(data, dtype)

    def resolve_method(self, method: "AbstractMethod | None") -> "AbstractMethod":
        """Return the method that runs when the user requests `method`."""
        return self.get_default_method() if method is None else method

    def generate_checks(self, data: Any) -> Iterator[Check]:
        """Raise on invalid shapes and options, and yield the checks on values."""
        yield from data.generate_checks()

    def preprocess_data(
        self, method: "AbstractMethod", data: Any, key: PRNGKeyArray | None
    ) -> tuple[Self, Any]:
        """Return the model and the data that `method` receives, after the checks have passed.

        Concrete data are NumPy arrays here. Sorting, padding to a common shape and pilot fits
        that choose a static option belong in this hook.
        """
        return self, data

    def prepare_loop(self, problem: Any) -> LoopInputs:
        """Return the inputs of a concrete fit's loop, for a method with NumPy stages.

        The driver pads the problem and the state with zeros to `sizes`; see `backend.buckets`.
        Any shape or static option that is left in the inputs needs a program of its own.
        """
        return LoopInputs(self, problem, {})


class AbstractMethod(eqx.Module, metaclass=_HiddenHooksMeta):
    """An algorithm: `init`, then `step` until the change is below `tol`, then `finalize`.

    The *problem* is constant during the iteration, such as the standardised data. The *state* is
    updated by each step. `model_type` is the class of models that the method accepts. If
    `is_unrolled`, the method takes all `max_steps`, and derivatives pass through each of them.
    """

    max_steps: eqx.AbstractVar[int]
    tol: eqx.AbstractVar[Any]
    model_type: ClassVar[type]
    status_at_max_steps: ClassVar[Status] = Status.MAX_STEPS
    is_unrolled: ClassVar[bool] = False

    @abc.abstractmethod
    def init(self, model: Any, data: Any, key: PRNGKeyArray | None) -> tuple[Any, Any]:
        """Return the problem and the initial state."""

    @abc.abstractmethod
    def step(self, model: Any, problem: Any, state: Any) -> tuple[Any, Scalar]:
        """Return the next state, and a dimensionless measure of its change."""

    @abc.abstractmethod
    def finalize(self, model: Any, problem: Any, state: Any) -> Posterior:
        """Return the outputs at `state`, in the data's units."""

    def get_target_model(self, model: Any) -> AbstractModel:
        """Return the model that is fitted when the user requests `model`."""
        return model

    def runs_in_numpy(self, model: Any) -> bool:
        """Return whether a concrete fit runs its steps from Python, without a compiled loop."""
        return False

    def has_numpy_stages(self, model: Any) -> bool:
        """Return whether a concrete fit runs `init` and `finalize` in NumPy."""
        return False

    def prepare_loop(self, model: Any, problem: Any) -> LoopInputs:
        """Return `model.prepare_loop` of the model's part of `problem`, with the method's part."""
        loop_inputs: LoopInputs = model.prepare_loop(problem)
        return loop_inputs

    def resume_state(
        self, model: Any, problem: Any, first_state: Any, previous: PreviousState
    ) -> Any:
        """Return the initial state under `init=`. `first_state` is the result of `self.init`.

        A state can hold objective values and discrete choices that are valid only for the problem
        that produced it. By default `previous` is therefore used only for the same problem.
        """
        return tree_where(previous.is_same_problem, previous.state, first_state)

    def get_result_kinds(self, model: AbstractModel) -> tuple[Uncertainty, ObjectiveKind]:
        """Return the `uncertainty` and the `objective_kind` of the fit."""
        return model.uncertainty, model.objective_kind

    def compute_objective(self, model: Any, problem: Any, state: Any) -> Scalar | None:
        """Return the objective at `state`, or None if there is none."""
        return None

    def fixed_point_map(self, model: Any, problem: Any, state: Any) -> Any:
        """Return a smooth update that leaves a converged `state` fixed, for differentiation."""
        model_name, method_name = type(model).__name__, type(self).__name__
        raise InputError(f"A fit of {model_name} by {method_name} has no derivatives.")


def require_stopping_rule(max_steps: int, tol: Scalar | float) -> None:
    """Raise `InputError` unless `max_steps` and `tol` are in range."""
    require_count("max_steps", max_steps, MAX_STEPS)
    require_number("tol", tol, "a number of at least 0", lambda value: value >= 0)


def replace_static_fields[Module](module: Module, **fields: Any) -> Module:
    """Return a copy of `module` with new static `fields`, which `eqx.tree_at` cannot set."""
    result = copy.copy(module)
    for name, value in fields.items():
        object.__setattr__(result, name, value)
    return result
