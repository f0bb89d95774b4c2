"""Move SmolLM2's weights between transformers' names and llama.py's.

python -m docs.smol                    download the model, and write it to runs/smol
python -m docs.smol runs/chat FOLDER   write a fine-tune of it to FOLDER, for transformers
"""

import json
import sys
from pathlib import Path

import llama
import numpy as np

from gpt2_extras.model import hub
from gpt2_extras.model.safetensors import pack_tensors
from gpt2_extras.system.files import Pieces, read_json, write_files
from tpu_utils import UserError, require

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The model can take a context of 8,192. We give it less, so that fine-tuning stays light.
SHAPE = dict(n_vocab=49152, n_ctx=1024, n_layer=30, n_embd=576, n_head=9, group=3)
IN_A_BLOCK = {  # each of our variables -> the arrays of theirs that it joins
    "ln_1": ["input_layernorm"],
    "attn.c_attn": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attn.c_proj": ["self_attn.o_proj"],
    "ln_2": ["post_attention_layernorm"],
    "mlp.gate": ["mlp.gate_proj"],
    "mlp.c_fc": ["mlp.up_proj"],
    "mlp.c_proj": ["mlp.down_proj"],
}
OUTSIDE = {"wte.weight": "model.embed_tokens.weight", "ln_f.weight": "model.norm.weight"}
JOINED = {
    f"h.{i}.{ours}.weight": [f"model.layers.{i}.{part}.weight" for part in parts]
    for i in range(SHAPE["n_layer"])
    for ours, parts in IN_A_BLOCK.items()
}


def there() -> None:
    theirs = llama.load_weights(NAME)
    variables = {ours: theirs[name] for ours, name in OUTSIDE.items()}
    for ours, parts in JOINED.items():
        joined = np.concatenate([theirs[part] for part in parts])
        variables[ours] = joined.T  # PyTorch has outputs first
    config = llama.Config(**SHAPE, rotary_base=100_000.0)
    llama.save_model("runs/smol", config, variables, llama.load_tokenizer(NAME))


def back(run: str, folder: Path) -> None:
    """The weights are the run's. The config, tokenizer and chat template are the original's."""
    require(not any(folder.glob("*")), f"{folder} is not empty: name a new folder")
    variables = llama.load_weights(run)
    require(set(variables) == {*OUTSIDE, *JOINED}, f"{run} is no fine-tune of runs/smol")
    width = SHAPE["n_embd"]
    theirs = {name: variables[ours] for ours, name in OUTSIDE.items()}
    for ours, parts in JOINED.items():
        cuts = [width, width + width // SHAPE["group"]] if len(parts) == 3 else []
        theirs |= zip(parts, np.split(variables[ours].T, cuts), strict=True)

    with hub.opened(NAME, any_kind=True) as original:
        config = read_json(original / "config.json")
        options = read_json(original / "tokenizer_config.json")
        tokenizer = (original / "tokenizer.json").read_bytes()
    config |= {"dtype": "float32", "torch_dtype": "float32"}  # bfloat16 would round off the changes
    options["tokenizer_class"] = "PreTrainedTokenizerFast"  # GPT-2's ignores the rule for digits
    files: dict[str, Pieces] = {
        "config.json": [json.dumps(config, indent=1)],
        "tokenizer_config.json": [json.dumps(options, indent=1)],
        "tokenizer.json": [tokenizer],
        "model.safetensors": pack_tensors(theirs),
    }
    write_files(folder, files)


if __name__ == "__main__":
    try:
        if len(sys.argv) == 1:
            there()
        elif len(sys.argv) == 3:
            back(sys.argv[1], Path(sys.argv[2]))
        else:
            sys.exit(__doc__)
    except UserError as error:
        sys.exit(f"error: {error}")
