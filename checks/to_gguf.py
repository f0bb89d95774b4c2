"""Write a GPT-2 folder as one float32 file for llama.cpp, a peer in benchmark.py.

python checks/to_gguf.py FOLDER OUT.gguf
"""

import sys

import gguf
import numpy as np

import jax_transformer as jt


def _main(folder: str, out: str) -> None:
    config, variables, tokenizer = jt.load_model(folder)
    writer = gguf.GGUFWriter(out, "gpt2")
    writer.add_context_length(config.n_ctx)
    writer.add_embedding_length(config.n_embd)
    writer.add_feed_forward_length(4 * config.n_embd)
    writer.add_block_count(config.n_layer)
    writer.add_head_count(config.n_head)
    writer.add_layer_norm_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(tokenizer.vocab, key=tokenizer.vocab.__getitem__))
    writer.add_token_merges([" ".join(pair) for pair in tokenizer.ranks])
    writer.add_eos_token_id(tokenizer.end)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, config.n_layer)
    for path, W in variables.items():
        A = np.asarray(W).T if path.startswith("h.") else W  # its matrices are [out, in]
        writer.add_tensor(names.get_name(path, (".weight", ".bias")), np.ascontiguousarray(A))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    _main(*sys.argv[1:])
