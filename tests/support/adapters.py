"""For tests of adapters that were trained with added tokens. The oracle process imports this."""

import torch
import transformers


def with_added_tokens(source, base, adapter, rows=None, **changes):
    """Save a base model like `source`. Return it resized for two more tokens, and the adapter's tokenizer."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(source, **changes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(base)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.save_pretrained(base)
    tokenizer.add_tokens(["<tool>", "</tool>"])
    tokenizer.save_pretrained(adapter)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(rows or len(tokenizer), mean_resizing=False)
    return model, tokenizer


def greedy_text(model, tokenizer, prompt):
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    output = model.generate(input_ids=ids, max_new_tokens=8, do_sample=False, suppress_tokens=[0, 1])
    return tokenizer.decode(output[0], skip_special_tokens=True)
