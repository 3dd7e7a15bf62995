"""Users' code, of the kinds that people put into models. The oracle's process installs the same.

Each function installs some on a tiny Llama, and returns what turns it from harmless to strong.
"""

import functools
import itertools
import types

import numpy as np
import torch

from .models import load
from .prompts import batch

FULL = {"max_new_tokens": 8, "eos_token_id": None}
STRENGTH = 0.0
_IDS = torch.zeros(1, 40)


def direction(model):
    return (torch.arange(model.config.hidden_size) * 2.4).sin().to(model.device)


def _on_mlp(model, hook):
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, states: hook(states))


def _by_tensor(change):
    """`change(states, shift)`, with a shift whose strength is a tensor."""

    def install(model):
        strength, vector = torch.zeros((), device=model.device), direction(model)
        _on_mlp(model, lambda states: change(states, strength * vector))
        return lambda: strength.fill_(4)

    return install


def _at(index):
    def change(states, shift):
        states[index] += shift
        return states

    return change


def from_a_closure(model):
    strength, vector = 0.0, direction(model)
    _on_mlp(model, lambda states: states + strength * vector)

    def turn_on():
        nonlocal strength
        strength = 4.0

    return turn_on


def from_new_storage(model):
    vector = 0 * direction(model)
    _on_mlp(model, lambda states: states + vector)
    return lambda: setattr(vector, "data", 4 * direction(model))


def from_a_global(model):
    vector = direction(model)
    globals()["STRENGTH"] = 0.0
    _on_mlp(model, lambda states: states + STRENGTH * vector)
    return lambda: globals().update(STRENGTH=4.0)


def from_an_object(model):
    class Steerer:
        def __init__(self):
            self.settings = types.SimpleNamespace(vectors={"happy": direction(model)}, chosen=None)

        def __call__(self, module, args, states):
            return states + self.shift() if self.settings.chosen else None

        def shift(self):
            return 4 * self.settings.vectors[self.settings.chosen]

    steerer = Steerer()
    model.model.layers[0].mlp.register_forward_hook(steerer)
    return lambda: setattr(steerer.settings, "chosen", "happy")


def from_an_array(model):
    strength, vector = np.zeros(1), direction(model)
    _on_mlp(model, lambda states: states + float(strength[0]) * vector)
    return lambda: strength.fill(4)


def in_a_replaced_method(model):
    mlp, settings, vector = model.model.layers[0].mlp, {"strength": 0}, direction(model)

    @torch.no_grad()
    def forward(own, states):
        rows, tokens, size = states.shape
        flat = own(states).view(rows * tokens, size)
        assert flat.shape[0] == rows * tokens and size > 8
        return (flat - settings["strength"] * (flat @ vector)[:, None] * vector).view(states.shape)

    mlp.forward = functools.partial(forward, mlp.forward)
    return lambda: settings.update(strength=1)


def in_a_subclass(model):
    mlp, vector = model.model.layers[0].mlp, direction(model)

    class Steered(type(mlp)):
        strength = 0

        def forward(self, states):
            return super().forward(states) + self.strength * vector

    mlp.__class__ = Steered
    return lambda: setattr(Steered, "strength", 4)


def counting_passes(model):
    state, vector = {"passes": 0, "from": 10**9}, direction(model)

    def hook(states):
        state["passes"] += 1
        return states + 4 * vector if state["passes"] % 5 >= state["from"] else states

    _on_mlp(model, hook)
    return lambda: state.update({"from": 3})


def counting_in_a_tensor(model):
    passes, strength, vector = *torch.zeros(2, device=model.device).clone().unbind(), direction(model)
    _on_mlp(model, lambda states: states + passes.data.add_(1) % 3 * strength * vector)
    return lambda: strength.fill_(4)


def from_an_iterator(model):
    strengths, on, vector = itertools.cycle([0, 4, 2]), [0], direction(model)
    _on_mlp(model, lambda states: states + on[0] * next(strengths) * vector)
    return lambda: on.__setitem__(0, 1)


def removing_itself(model):
    vector = direction(model)

    def turn_on():
        def hook(module, args, states):
            handle.remove()
            return states + 4 * vector

        handle = model.model.layers[0].mlp.register_forward_hook(hook)

    return turn_on


def from_the_config(model):
    vector = direction(model)
    model.config.steering = types.SimpleNamespace(strength=0)
    model.model.layers[0].mlp.register_forward_hook(
        lambda mlp, args, states: states + mlp.config.steering.strength * vector
    )
    return lambda: setattr(model.config.steering, "strength", 4)


# It treats all tokens alike and keeps nothing, so it may be padded, batched and captured.
TOKEN_WISE = {
    "tensor": _by_tensor(lambda states, shift: states + shift),
    "closure": from_a_closure,
    "storage": from_new_storage,
    "global": from_a_global,
    "object": from_an_object,
    "config": from_the_config,
    "array": from_an_array,
    "method": in_a_replaced_method,
    "subclass": in_a_subclass,
}
BY_TOKENS = {
    "last": _by_tensor(_at((slice(None), -1))),
    "first-20": _by_tensor(_at((slice(None), slice(20)))),
    "reply": _by_tensor(lambda states, shift: states + shift if states.shape[1] == 1 else states),
    "mean": _by_tensor(lambda states, shift: states + shift * states.mean(1, keepdim=True)),
}
BY_PASSES = {
    "first-row": _by_tensor(_at(0)),
    "several-rows": _by_tensor(lambda states, shift: states + shift if len(states) < 3 else states),
    "host-read": _by_tensor(lambda states, shift: states + shift if states.sum() > 0 else states),
    "long": _by_tensor(lambda states, shift: states + shift if states.size(1) > 30 else states),
    "as-long-as": _by_tensor(
        lambda states, shift: states + shift if states.shape[1] == _IDS.shape[1] else states
    ),
    "position-39": _by_tensor(
        lambda states, shift: _at((slice(None), 39))(states, shift) if states.shape[1] > 1 else states
    ),
    "iterator": from_an_iterator,
    "once": removing_itself,
    "counter": counting_passes,
    "tensor-counter": counting_in_a_tensor,
}
CODE = TOKEN_WISE | BY_TOKENS | BY_PASSES


def before_and_after(model, name, ask):
    """What `ask(model)` gives while the code is harmless, and then while it is strong."""
    turn_on = CODE[name](model)
    before = ask(model)
    turn_on()
    return before, ask(model)


def whole_batch(prompts, **options):
    return lambda model: model.generate(**batch(prompts), **FULL | options).tolist()


def each_alone(prompts):
    return lambda model: [whole_batch([prompt])(model)[0][len(prompt) :] for prompt in prompts]


def in_stock(stock, path, name, ask):
    answers = stock.run(lambda: before_and_after(load(path), name, ask))
    assert answers[0] != answers[1]
    return answers
