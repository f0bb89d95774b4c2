"""Write SmolLM2 to runs/smol, under llama.py's names. Run it as `python -m docs.smol`."""

import llama
import numpy as np

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
shape = dict(n_vocab=49152, n_ctx=1024, n_layer=30, n_embd=576, n_head=9, group=3)
config = llama.Config(**shape, rotary_base=100_000.0)
theirs = {path.removeprefix("model."): A for path, A in llama.load_weights(name).items()}
sources = {  # each of a block's variables -> the arrays that it joins
    "ln_1": ["input_layernorm"],
    "attn.c_attn": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attn.c_proj": ["self_attn.o_proj"],
    "ln_2": ["post_attention_layernorm"],
    "mlp.gate": ["mlp.gate_proj"],
    "mlp.c_fc": ["mlp.up_proj"],
    "mlp.c_proj": ["mlp.down_proj"],
}
variables = {"wte.weight": theirs["embed_tokens.weight"], "ln_f.weight": theirs["norm.weight"]}
for i in range(config.n_layer):
    for ours, parts in sources.items():
        joined = np.concatenate([theirs[f"layers.{i}.{part}.weight"] for part in parts])
        variables[f"h.{i}.{ours}.weight"] = joined.T  # PyTorch has outputs first
llama.save_model("runs/smol", config, variables, llama.load_tokenizer(name))
