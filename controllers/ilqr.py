"""`ILQR`: the iterative linear-quadratic regulator, with limits on actions (Tassa, Mansard and Todorov, 2014)."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

import difflab as dl
from difflab import arguments
from difflab.controllers.ilqr_cost import Cost
from difflab.controllers.ilqr_search import Parameters, Plan, Problem, Search
from difflab.interfaces.policies import action_range_of, checked_range
from difflab.language import Quantity
from difflab.quantities import size
from difflab.torch_modes import full_precision


class ILQR:
    """Finds the actions with the least cost over a horizon, for each environment of a batch by itself.

    Args:
        sim: The model.
        cost: `cost(state, action)` gives (batch,) for each step, from the state before it. It is torch code with
            second derivatives. Its batch mixes steps and environments: `dl.age(state)` is the time of each.
        horizon: In steps.
        final_cost: `final_cost(state)`, of the state after the last step.
        action_range: The least and the greatest action, which may be infinite. By default the simulator's.
        iterations: The most that one solve or one call takes.
        tolerance: A solve ends once the model promises less than this share of the cost.
    """

    def __init__(
        self,
        sim: dl.Simulator,
        cost: Callable[..., Tensor],
        horizon: int,
        *,
        final_cost: Callable[..., Tensor] | None = None,
        action_range: tuple[Quantity, Quantity] | None = None,
        iterations: int = 100,
        tolerance: float = 1e-6,
    ) -> None:
        if not isinstance(sim, dl.Simulator):
            raise TypeError(f"ILQR takes a simulator, a cost and a horizon. The first is a {type(sim).__name__}.")
        if not sim.action_size:
            raise ValueError(f"This {type(sim).__name__} has no actions to plan. Give it actuators, or an action_size.")
        self.sim, self.horizon = sim, arguments.count("horizon", horizon)
        self.iterations, self.tolerance = arguments.count("iterations", iterations, 0), size("tolerance", tolerance)
        self.plan: Plan | None = None  # of the last call
        self._cost, self._final_cost = (
            Cost("cost", cost),
            None if final_cost is None else Cost("final_cost", final_cost),
        )
        self._range = None if action_range is None else checked_range("action_range", action_range, sim.action_size)

    def solve(
        self,
        state: dl.State,
        actions: Quantity | None = None,
        *,
        goal: Quantity | None = None,
        parameters: Mapping[str, Quantity] | None = None,
        iterations: int | None = None,
    ) -> Plan:
        """Plan from `state`.

        Args:
            actions: The first guess, (horizon, batch, action_size), which is clipped to the range. By default the
                simulator's `neutral_action`, or zero.
            goal: (batch, k), or (horizon + 1, batch, k). Both costs then take it as their last argument.
            parameters: As for `rollout`.
            iterations: In place of the constructor's.
        """
        with torch.inference_mode(False), torch.no_grad(), full_precision(self.sim.device):
            search = Search(self._problem(), state, goal, parameters)
            return search.improve(search.first_guess(actions), self._most(iterations))

    def __call__(
        self,
        state: dl.State,
        *,
        goal: Quantity | None = None,
        parameters: Mapping[str, Quantity] | None = None,
        iterations: int | None = None,
    ) -> Tensor:
        """The action to take now, (batch, action_size), for control with a receding horizon. Call it once a step.

        It solves from the rest of the last call's `plan`, if that had the same batch.
        """
        with torch.inference_mode(False), torch.no_grad(), full_precision(self.sim.device):
            search = Search(self._problem(), state, goal, parameters)
            guess = None if self.plan is None else search.continued(self.plan)
            self.plan = search.improve(guess or search.first_guess(None), self._most(iterations))
            return self.plan.path.actions[0].clone()

    def reset(self) -> None:
        """Forget the last call's plan, as for a new episode."""
        self.plan = None

    def step(self, state: dl.State, action: Tensor, parameters: Parameters) -> dl.State:
        """The model's next state. Override this or `linearise` to plan with another model of the same states."""
        if parameters:
            return dl.rollout(self.sim, state, 1, actions=action[None], parameters=parameters)[-1]
        after: dl.State = self.sim(state, action)
        return after

    def linearise(self, state: dl.State, action: Tensor, parameters: Parameters) -> tuple[Tensor, ...]:
        """The model's A and B, in the simulator's tangent space. The batch has all the steps of all environments."""
        return dl.linearise(self.sim, state, action, parameters=parameters, tangent_space=True)

    def _problem(self) -> Problem:
        limits = action_range_of(self.sim) if self._range is None else self._range
        costs = self._cost, self._final_cost
        return Problem(self.sim, self.horizon, *costs, limits, self.tolerance, self.step, self.linearise)

    def _most(self, iterations: int | None) -> int:
        return self.iterations if iterations is None else arguments.count("iterations", iterations, least=0)
