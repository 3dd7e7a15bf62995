"""Times the beam search of an encoder-decoder model."""

import time

from optimum_gen_hpu.tools.bench.spec import OURS, Measurement

from .contender import Contender
from .generate_timing import inputs, options, own_stats
from .measurement import Measure, check_lengths


def beam_search(contender: Contender, prompt: list[int], length: int, beams: int) -> Measure:
    """EOS is banned and not ignored, since optimum-habana's search always takes it for a beam's end."""
    if not contender.network.config.is_encoder_decoder:
        raise RuntimeError("--beam_model must be an encoder-decoder model")
    settings = options(contender, eos=True)
    settings.update(num_beams=beams, min_new_tokens=length, max_new_tokens=length)

    def run() -> Measurement:
        started = time.perf_counter()
        output = contender.network.generate(**inputs(contender, [prompt]), **settings).tolist()
        total = time.perf_counter() - started
        tokens = [row[1:] for row in output]  # after the decoder's start token
        check_lengths(tokens, [length])
        sample = {"ms": 1000 * total, "tokens": tokens}
        if contender.name == OURS:
            sample["decode steps"] = own_stats(contender).decode_steps
        return sample

    run()
    return run
