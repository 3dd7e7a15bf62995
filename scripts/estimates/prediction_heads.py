"""Prints the modelled figures of docs/decoding.md: what a round of decoding costs with a prediction head.

It needs transformers 5. A plain round gives a row one token, and one with a draft 1 + the acceptance.
"""

import functools
from dataclasses import replace
from unittest import mock

from optimum_gen_hpu.tools.estimate.cards import CARDS, start_emulator

ROWS, CONTEXT, ACCEPTANCE = 4, 1000, 0.8
_GLM = {"num_hidden_layers": 46, "head_dim": 128, "attention_bias": True}
_QWEN = {"hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 64, "head_dim": 256}
_QWEN |= {"num_attention_heads": 24, "num_key_value_heads": 4, "linear_num_value_heads": 48}
# What a shape leaves out is the default of transformers, which is that model's. Then the card, and how many.
CASES = {
    "DeepSeek-V3": ("deepseek_v3", {}, "gaudi3", 8),
    "GLM-4.5-Air": ("glm4_moe", _GLM, "gaudi2", 2),
    "Qwen3.5-27B": ("qwen3_5_text", _QWEN, "gaudi2", 1),
}


def round_seconds(model_type, settings, card_name, cards, use_mtp):
    """For each number of drafts that a step can check. The weights are in FP8."""
    from transformers import AutoConfig

    from optimum_gen_hpu.checkpoint.prediction_head import empty_head, placed_head
    from optimum_gen_hpu.emulator.weightless.card import weightless_card
    from optimum_gen_hpu.engine import checked_model
    from optimum_gen_hpu.engine.sizes import EngineSizes
    from optimum_gen_hpu.execution.drafts.speculation import Proposal
    from optimum_gen_hpu.execution.plans import Sampling, Step, StepRow
    from optimum_gen_hpu.runtime.tracing import noting_regions
    from optimum_gen_hpu.tools.estimate import engine_loop, model, setup
    from optimum_gen_hpu.tools.estimate.loads import Lengths, Load
    from optimum_gen_hpu.tools.estimate.run import Memory, Run
    from optimum_gen_hpu.tools.estimate.timeline import CACHE, Prices, Timeline

    spec = CARDS[card_name]
    with (
        model.first_of(cards),
        setup._on_meta() as runtime,
        weightless_card(spec.memory) as card,
        noting_regions(card.end_recipe),
    ):
        placed = model.placed_model(AutoConfig.for_model(model_type, **settings), runtime, cards, True, False)
        head = empty_head(placed)
        model._defer_weights(head, None)
        head = placed_head(head, placed, runtime, to_fp8=True)
        card.start({*placed.parameters(), *placed.buffers(), *head.parameters(), *head.buffers()})
        load = Load([Lengths(CONTEXT, 1)] * ROWS, ROWS, 2 * CONTEXT)
        run = Run(card, load, Memory(spec.memory, card.allocated))
        wanted = replace(
            EngineSizes.wanted(ROWS, load.context, 128, 2048), drafts=int(use_mtp), has_head=use_mtp
        )
        with mock.patch.object(checked_model, "load_head", lambda *_: head):
            core = engine_loop.build_engine(placed, runtime, wanted, None, "auto", run, only_sizes=True)
        runner, launch, variant = core.runner, core.step_launch, core.variants[0]
        runner.insert({}, variant, padding=ROWS)
        blocks = CONTEXT // 128 + 1
        rows = [
            StepRow(slot, range(slot * blocks, (slot + 1) * blocks), CONTEXT, CONTEXT) for slot in range(ROWS)
        ]
        seconds = {}
        for width in core.sizes.step_widths:
            step = Step(rows, core.sizes.step_shapes.shape(ROWS, width, ROWS * blocks, []))
            sampling = Sampling([], ROWS, width, variant, CONTEXT)
            launches = [functools.partial(runner.step, step), functools.partial(runner.sample, sampling)]
            if use_mtp:
                proposer = core.loop.speculation.proposer
                proposer._step = runner.step
                launches.append(functools.partial(proposer.note_draws, rows, sampling))
                if width > 1:
                    launches.append(functools.partial(proposer.propose, Proposal(step, sampling, {})))
            run.timeline = Timeline()
            for _ in range(100):  # the host runs ahead of the card
                for number, each in enumerate(launches):
                    core.loop.runner._launch(
                        CACHE, (width, number), functools.partial(each, launch.uncaptured()), launch
                    )
            seconds[width - 1] = run.timeline.play(Prices(spec, cards=cards)).finished[-1] / 100
    return seconds


def main():
    start_emulator("lazy")
    for name, case in CASES.items():
        plain, drafting = round_seconds(*case, use_mtp=False)[0], round_seconds(*case, use_mtp=True)
        print(
            f"{name}: a plain round takes {1e3 * plain:.1f} ms, one with a draft {drafting[1] / plain:.2f} "
            f"times that, and one that is backed off {drafting[0] / plain:.3f} times. "
            f"At {ACCEPTANCE:.0%} acceptance, the gain is {(1 + ACCEPTANCE) * plain / drafting[1]:.2f}.",
            flush=True,
        )


if __name__ == "__main__":
    main()
