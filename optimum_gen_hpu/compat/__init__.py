"""All that exists only for transformers 4.55, or to correct optimum-habana.

optimum-habana needs transformers 4.55, so its parts can go first, or together with the rest. Each module
stands on the level of the code that it serves, as the contracts in pyproject.toml list.

For optimum-habana:

- `unpatched` rebuilds transformers' own classes and loops where they have been patched, and makes *twins*:
  stock models on a patched model's weights. With it go `stock_code` and the twin in `models.backends.select`
  and `models.verified`, `copy_hooks` in `models.code`, and every use of `is_gaudi_class`.
- `gaudi_backend` runs the forward pass of its plain decoders in the step. With it go the "gaudi" candidate in
  `models.backends.select`, and the change of backend for drafts, beams and chunks in `generation`.
- `gaudi_loop` leaves a call that the step refuses in its own loop. With it go `is_refused` and the first try
  in `generation.delegation`.
- `gaudi_history` shows processors, criteria and streamers the true history inside that loop, and lets other
  loops call its patched criteria.
- `gaudi_faults` lists what its classes compute wrongly, and corrects some of that.
- `hpu_mixin` has the public `HpuGenerationMixin`. With it goes the choice of mixin in `generation.enable`.

For transformers 4.55:

- `mixers` restates its recurrent layers on our states. Version 5 needs only `gated_scan` and what that calls,
  which would move to `models.patches.scans`.
- `moe_layouts` recognises its MoE layers. Hub code that was written for 4.55 has these layouts too.
- `versions` names each difference from version 5. Each name would give way to its value there.

The options of `generate()` that bear optimum-habana's names are our own API, and stay.
"""
