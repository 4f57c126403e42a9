"""MoQ on a torch optimizer. The schedule and the rounding are the code that optax runs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from jquant.config.training import DeepSpeedConfig, PowerIteration, read_moq
from jquant.training import schedule
from jquant.training.grids import group_size, round_to_grid
from jquant.training.packing import pack_matrix
from torch_bridge.conversion import convert, is_transposed, tied_groups
from torch_bridge.jax_arrays import to_jax, to_torch


class MoQ:
    """Rounds the model's matrices in place after each step of `optimizer`, until `remove`.

    A step that `GradScaler` skips does not count.

    Args:
        model: The float model. Only the matrices that `optimizer` trains are rounded.
        optimizer: Gets a hook before its step, and one after.
        config: A DeepSpeed config, as `jquant.training.moq` takes.
        **options: The keywords of `jquant.training.moq`, such as `target_bits` and `period`.

    Attributes:
        bits: The width of each tensor, by its name in `named_parameters`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        config: DeepSpeedConfig | None = None,
        **options: Any,
    ) -> None:
        self._model = model
        self._moq = moq = read_moq(config, options)
        trained = {id(p) for group in optimizer.param_groups for p in group["params"]}
        self._params = {
            n: p for n, p in model.named_parameters() if id(p) in trained and p.requires_grad
        }
        self._seats = schedule.seats(moq, {n: tuple(p.shape) for n, p in self._params.items()})
        self._clock, self._steps = schedule.start(moq), 0
        self._eigenvalues: np.ndarray | None = None
        self._floats: dict[str, Tensor] = {}
        self._grids: dict[str, dict[str, Tensor]] = {}
        self.bits = {name: int(self._clock.widths[s.track]) for name, s in self._seats.items()}
        self._handles = [
            optimizer.register_step_pre_hook(self._before),
            optimizer.register_step_post_hook(self._after),
        ]

    @property
    def any_precision_switch(self) -> bool:
        """Whether the next step will drop a width."""
        return bool(schedule.will_switch(self._moq, self._clock))

    def update_eigenvalues(self, source: Callable[[], Tensor] | Any) -> None:
        """Updates the eigenvalues that slow the schedules of `blocks`. Call it before each step.

        Args:
            source: One eigenvalue for each block; or a function of no arguments that computes the
                loss, which is called only when a width is about to fall.
        """
        moq, due = self._moq, (self._steps + 1) % self._moq.eigenvalue_every == 0
        if not callable(source):
            self._eigenvalues = schedule.relative(np, moq, torch.as_tensor(source).tolist())
        elif self.any_precision_switch and due:
            self.update_eigenvalues(self._measure(source()))
        elif self._eigenvalues is None:
            self._eigenvalues = np.zeros(len(moq.blocks), np.float32)

    def state_dict(self) -> dict[str, Any]:
        """All that resuming needs, beside the model's and the optimizer's own state."""
        return {
            "clock": [np.asarray(field).tolist() for field in self._clock],
            "steps": self._steps,
            "bits": dict(self.bits),
            "eigenvalues": None if self._eigenvalues is None else self._eigenvalues.tolist(),
            "floats": dict(self._floats),
            "grids": dict(self._grids),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resumes from a saved state.

        Args:
            state: What `state_dict` gave, for the same model and the same schedule.
        """
        pairs = zip(state["clock"], schedule.start(self._moq), strict=True)
        clock = schedule.Clock(*(np.asarray(field, like.dtype) for field, like in pairs))
        if state["bits"].keys() != self.bits.keys() or len(clock.widths) != len(self._moq.tracks):
            raise ValueError("The state is of another model or schedule. Build MoQ as it was.")
        self._clock, self._steps, self.bits = clock, state["steps"], dict(state["bits"])
        self._eigenvalues = state["eigenvalues"] and np.array(state["eigenvalues"], np.float32)
        self._floats, self._grids = dict(state["floats"]), dict(state["grids"])

    def remove(self) -> None:
        """Takes the hook off the optimizer. The weights stay as they are."""
        for handle in self._handles:
            handle.remove()

    def pack(self) -> nn.Module:
        """Ends training: converts the model as `quantize_model` does, but with no further loss.

        Each `Linear`, `Embedding` and `Conv1D` keeps the grid that its weight was last rounded to.

        Returns:
            The model, converted in place. The hook is off the optimizer.
        """
        names = {id(self._params[name]): name for name in self._grids}
        groups = [list(group.values()) for group in tied_groups(self._model)]
        groups = [layers for layers in groups if id(layers[0].weight) in names]
        if not groups:
            raise ValueError("MoQ has rounded no layer yet. Train until the offset has passed.")
        weights = [self._packed(names[id(layer.weight)], layer) for layer, *_ in groups]
        self.remove()
        for layers, weight in zip(groups, weights, strict=True):
            for layer in layers:
                layer.weight = weight
        convert(self._model, {})
        return self._model

    def _packed(self, name: str, layer: Any) -> nn.Parameter:
        w, grid = to_jax((layer.weight.detach(), self._grids[name]))
        size = group_size(w.shape, schedule.form_of(self._moq))
        q = pack_matrix(name, w, is_transposed(layer), bits=self.bits[name], size=size, **grid)
        return nn.Parameter(to_torch(q).to(layer.weight.device), requires_grad=False)

    @torch.no_grad()
    def _before(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if self._moq.blocks and self._eigenvalues is None:
            raise ValueError("With blocks, MoQ needs update_eigenvalues(loss) before each step.")
        for name, value in self._floats.items() if not self._skips(optimizer) else ():
            self._params[name].copy_(value)

    @torch.no_grad()
    def _after(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if self._skips(optimizer):
            return
        moq, before = self._moq, self._clock
        self._clock, self._steps = schedule.tick(np, moq, before), self._steps + 1
        seats = {} if self._clock.waiting else self._seats
        for index, (name, seat) in enumerate(seats.items()):
            self._clock = schedule.visit(np, moq, self._clock, seat, self._eigenvalues)
            self.bits[name] = int(self._clock.widths[seat.track])
            self._round(name, index)
        if moq.verbose:
            schedule.report(moq, self._steps, before, self._clock, self._eigenvalues)

    def _skips(self, optimizer: torch.optim.Optimizer) -> bool:
        """`GradScaler` calls a fused optimizer whatever the gradients, and leaves it this flag."""
        return bool(getattr(optimizer, "found_inf", False)) and not self._moq.blocks

    def _round(self, name: str, index: int) -> None:
        moq, param = self._moq, self._params[name]
        if moq.keep_floats:
            self._floats[name] = param.detach().clone()
        x, noise = param.float(), None
        if moq.stochastic:
            noise = torch.rand(x.shape, generator=self._generator(x, index), device=x.device)
        bits = torch.tensor(self.bits[name], device=x.device)
        values, step, low = round_to_grid(torch, x, bits, schedule.form_of(moq), noise)
        self._grids[name] = {"step": step} if moq.symmetric else {"step": step, "low": low}
        if moq.change_ratio is not None:
            values = values.lerp(x, float(self._clock.ratio))
        param.copy_(values)

    def _measure(self, loss: Tensor) -> list[float]:
        homes, found = schedule.block_of(self._params, self._moq.blocks), []
        for block in range(len(self._moq.blocks)):
            params = [self._params[name] for name, home in homes.items() if home == block]
            generator = self._generator(params[0], block)
            found.append(_eigenvalue(loss, params, generator, self._moq.iteration))
        return found

    def _generator(self, like: Tensor, index: int) -> torch.Generator:
        """Seeded by the step, so that a resumed run and every replica draw the same numbers."""
        seed = np.random.SeedSequence([self._moq.seed, self._steps, index]).generate_state(1)
        return torch.Generator(like.device).manual_seed(int(seed[0]))


def _eigenvalue(
    loss: Tensor, params: Sequence[Tensor], generator: torch.Generator, settings: PowerIteration
) -> float:
    def flat_grad(y: Tensor, **options: Any) -> Tensor:
        grads = torch.autograd.grad(y, params, materialize_grads=True, **options)
        return torch.cat([grad.flatten().float() for grad in grads])

    gradient, value = flat_grad(loss, create_graph=True), float("inf")
    image = torch.randn(gradient.shape, generator=generator, device=gradient.device)
    for _ in range(settings.max_iter):
        vector = image / (image.norm() + settings.stability)
        image = flat_grad(gradient @ vector, retain_graph=True).nan_to_num(0, 0, 0)
        value, last = float(image @ vector), value
        if value == 0 or abs(value - last) < settings.tol * abs(value):
            break
    return value
