"""Changes that people make to a model between requests. The oracle's process makes the same."""

import peft
import torch

from .models import load
from .prompts import batch
from .steering import direction


def _noise(tensor, seed):
    values = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(seed))
    return 0.3 * values.to(tensor.device)


def _projection(model):
    return model.get_submodule("model.layers.0.self_attn.v_proj")


def load_state(model, seed):
    state = model.state_dict()
    model.load_state_dict(
        {name: old + _noise(old, seed) if "k_proj" in name else old for name, old in state.items()}
    )


def optimizer_step(model, seed):
    weight = _projection(model).weight
    weight.grad = _noise(weight, seed)
    torch.optim.SGD([weight], lr=1).step()
    weight.grad = None


def through_data(model, seed):
    weight = _projection(model).weight
    weight.data += _noise(weight, seed)


def one_element(model, seed):
    _projection(model).weight.data[5, 7 + seed % 9] += 20


def new_storage(model, seed):
    weight = _projection(model).weight
    weight.data = weight.data + _noise(weight, seed)


def merge_a_lora(model, seed):
    torch.manual_seed(seed)
    config = peft.LoraConfig(target_modules=["k_proj", "v_proj"], init_lora_weights=False, lora_alpha=32)
    peft.get_peft_model(model, config).merge_and_unload().eval()


WRITES = {change.__name__: change for change in (load_state, optimizer_step, through_data, one_element)}


class Changing:
    """A PEFT model with two adapters, and all that may be done to it. A change is a name and a seed."""

    def __init__(self, model):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False, lora_alpha=32)
        self.model = model
        self.peft = peft.get_peft_model(model, config, "first")
        self.peft.add_adapter("second", config)
        self.peft.eval()
        self.strength = torch.zeros((), device=model.device)
        self._hook = None

    def change(self, name, seed):
        WRITES[name](self.model, seed) if name in WRITES else getattr(self, name)(seed)

    def switch_adapter(self, seed):
        self.peft.set_adapter(("first", "second")[seed % 2])

    def toggle_adapters(self, seed):
        tuner = self.peft.base_model
        tuner.disable_adapter_layers() if seed % 2 else tuner.enable_adapter_layers()

    def change_a_number(self, seed):
        self.model.model.layers[0].self_attn.scaling = 0.2 + seed % 3

    def change_eos(self, seed):
        self.model.generation_config.eos_token_id = [3 + (seed + 7 * step) % 90 for step in range(6)]

    def change_hook(self, seed):
        strength, vector = self.strength, direction(self.model)
        hooks = [
            lambda _, args, states: states + (1 + strength) * vector,
            lambda _, args, states: states + (3 + strength) * vector if states.shape[1] == 1 else states,
        ]
        if self._hook is not None:
            self._hook.remove()
        self._hook = (
            self.model.model.layers[0].mlp.register_forward_hook(hooks[seed % 2]) if seed % 3 else None
        )

    def write_hooks_tensor(self, seed):
        self.strength.data.fill_(seed % 5)


CHANGES = [
    *WRITES,
    *(
        "switch_adapter",
        "toggle_adapters",
        "change_a_number",
        "change_eos",
        "change_hook",
        "write_hooks_tensor",
    ),
]


def answers_in_turn(path, changes, questions):
    """A question has a version, a prompt, its most new tokens, and the version whose EOS ids end it.

    A version is a number of changes.
    """
    changing, answers, eos = Changing(load(path)), {}, []
    for done in range(len(changes) + 1):
        eos.append(changing.model.generation_config.eos_token_id)
        for key, (version, prompt, tokens, arrival) in questions.items():
            if version == done:
                options = {"max_new_tokens": tokens, "eos_token_id": eos[arrival]}
                answers[key] = changing.model.generate(**batch([prompt]), **options)[
                    0, len(prompt) :
                ].tolist()
        if done < len(changes):
            changing.change(*changes[done])
    return answers
