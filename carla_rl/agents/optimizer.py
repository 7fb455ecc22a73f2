"""Adam, without the second that torch's optimizers take to import its compiler."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam


class Adam(torch.optim.Optimizer):
    """Takes the steps of `torch.optim.Adam(fused=True)`."""

    def __init__(self, parameters: Iterable[Tensor], learning_rate: float) -> None:
        super().__init__(parameters, {"lr": learning_rate, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        given = param_group["params"]
        parameters = [given] if isinstance(given, Tensor) else list(given)
        self.param_groups.append({**self.defaults, **param_group, "params": parameters})

    def keep_rates_in_tensors(self) -> None:
        """A captured step would hold a float as a constant."""
        for group in self.param_groups:
            device = group["params"][0].device
            precision = torch.float64 if device.type == "cpu" else torch.float32  # as each kernel reads it
            group.setdefault("initial_lr", group["lr"])
            group["lr"] = torch.tensor(group["lr"], dtype=precision, device=device)

    def anneal(self, fraction: float) -> None:
        """Sets each learning rate to this fraction of its initial value."""
        for group in self.param_groups:
            rate = group.setdefault("initial_lr", group["lr"]) * fraction
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self._parameters():
            if set_to_none:
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad.zero_()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else torch.enable_grad()(closure)()
        self._step()
        return loss

    @torch.no_grad()
    def _step(self) -> None:
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            states = [self._state_of(parameter) for parameter in parameters]
            adam(
                parameters,
                [parameter.grad for parameter in parameters],
                [state["exp_avg"] for state in states],
                [state["exp_avg_sq"] for state in states],
                [],
                [state["step"] for state in states],
                fused=True,
                amsgrad=False,
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                lr=group["lr"],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                maximize=False,
            )

    def snapshot(self) -> dict[str, Tensor]:
        """The moments and step counts, named as in `3.exp_avg`, by the position of their parameter."""
        arrays = {}
        for position, parameter in enumerate(self._parameters()):
            for name, value in self.state.get(parameter, {}).items():
                arrays[f"{position}.{name}"] = value
        return arrays

    def restore(self, arrays: Mapping[str, Tensor]) -> None:
        self.state.clear()
        parameters = self._parameters()
        for key, value in arrays.items():
            position, name = key.split(".")
            self._state_of(parameters[int(position)])[name].copy_(value)

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _state_of(self, parameter: Tensor) -> dict[str, Tensor]:
        state = self.state[parameter]
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
            state["exp_avg"] = torch.zeros_like(parameter)
            state["exp_avg_sq"] = torch.zeros_like(parameter)
        return state
