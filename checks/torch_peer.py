"""The peer in benchmark.py: transformers' GPT-2 in PyTorch, on a GPU if there is one.

It uses PyTorch's fused attention, GELU and AdamW, and evaluates only once, at the end. With no
flags, `train` is nanoGPT's recipe for a CPU. It prints progress in the product's words.
"""

import argparse
import math
import time
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _train(flags: argparse.Namespace) -> None:
    torch.manual_seed(0)
    alphabet, ids = np.unique(np.fromfile(flags.source, np.uint8), return_inverse=True)
    text, split, n_ctx = torch.tensor(ids, device=_DEVICE), len(ids) * 9 // 10, flags.n_ctx
    shape = dict(n_layer=flags.n_layer, n_head=flags.n_head, n_embd=flags.n_embd, n_positions=n_ctx)
    plain = dict(attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0, bos_token_id=0, eos_token_id=0)
    config = GPT2Config(vocab_size=flags.n_vocab or len(alphabet), **shape, **plain)
    config.activation_function, config.use_cache = "gelu", False
    model = GPT2LMHeadModel(config).to(_DEVICE)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == ndim], "weight_decay": decay}
        for ndim, decay in [(1, 0.0), (2, 0.1)]
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)

    def loss(rows: Any) -> Any:
        with torch.autocast(_DEVICE, torch.bfloat16, enabled=_DEVICE == "cuda"):
            logits = model(rows[:, :-1]).logits
            return torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())

    training_loss = torch.compile(loss) if flags.compile else loss
    windows, since = text[:split].unfold(0, n_ctx + 1, 1), time.monotonic()
    for step in range(1, flags.steps + 1):
        cosine = 0.55 + 0.45 * math.cos(math.pi * (step - 100) / max(flags.steps - 100, 1))
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * (step / 100 if step < 100 else cosine)
        value = training_loss(windows[torch.randint(len(windows), (flags.batch_size,))])
        value.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % flags.log_every == 0:
            shown, seconds = value.item(), time.monotonic() - since
            speed = flags.log_every * flags.batch_size * n_ctx / seconds
            print(f"step {step} loss {shown:.4f} {speed:.0f} tokens/s", flush=True)
            since = time.monotonic()
    with torch.inference_mode():
        held_out = text[split:].unfold(0, n_ctx + 1, n_ctx)
        total = sum(loss(rows).item() * len(rows) for rows in held_out.split(flags.batch_size))
    print(f"val_loss {total / len(held_out):.4f}")


def _on_gpt2(flags: argparse.Namespace) -> None:
    """The work of timed_gpt2.py."""
    plain = dict(attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    model = GPT2LMHeadModel.from_pretrained(
        flags.source, activation_function="gelu_pytorch_tanh", **plain
    ).to(_DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    tokens, times = 520 if flags.command == "prompt" else 1024, []
    ids = torch.randint(50000, (1, tokens), device=_DEVICE)
    for _ in range(6):
        with torch.inference_mode(flags.command != "tune"):
            if flags.command == "prompt":
                result = model.generate(ids, max_new_tokens=1)[0, -1]
            else:
                result = model(ids, labels=ids, use_cache=False).loss
        if flags.command == "tune":
            result.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        result.item()
        times.append(time.monotonic())
    print(f"{tokens / np.median(np.diff(times[1:])):.1f} tokens/s")


def _examples(flags: argparse.Namespace) -> None:
    """Fine-tune distilgpt2 to give each message's label. A batch is padded to its own longest."""
    name, plain = "distilbert/distilgpt2", dict(attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    model = GPT2LMHeadModel.from_pretrained(name, activation_function="gelu_pytorch_tanh", **plain)
    model.to(_DEVICE).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    tokenizer, rng = AutoTokenizer.from_pretrained(name), np.random.default_rng(0)
    records = (line.split("\t") for line in flags.source.read_text().splitlines())
    rows = [tokenizer.encode(f"{text}:{label}<|endoftext|>") for label, text in records]
    order = (i for _ in count() for i in rng.permutation(len(rows)))
    for step in range(1, flags.steps + 1):
        batch = [torch.tensor(rows[i]) for i in islice(order, flags.batch_size)]
        ids = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True).to(_DEVICE)
        labels = torch.full_like(ids, -100)
        for i, row in enumerate(batch):
            labels[i, len(row) - 2 : len(row)] = row[-2:]
        model(ids, labels=labels, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}", flush=True)


def _main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["train", "prompt", "score", "tune", "examples"])
    parser.add_argument("source", type=Path, help="the text, or the model's folder")
    parser.add_argument("--compile", action="store_true")
    numbers = {"n-layer": 4, "n-head": 4, "n-embd": 128, "n-ctx": 64, "n-vocab": 0}
    for name, default in (numbers | {"batch-size": 12, "steps": 2000, "log-every": 100}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    flags = parser.parse_args()
    {"train": _train, "examples": _examples}.get(flags.command, _on_gpt2)(flags)


if __name__ == "__main__":
    _main()
