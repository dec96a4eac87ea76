"""Generate text with SmolLM2. A static cache gives every decode step the same shape, and so one executable."""

import sys
import time

import torch
import xla_backend
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
model.forward = torch.compile(model.forward, backend="xla")

question = " ".join(sys.argv[1:]) or "Why is the sky blue?"
prompt = tokenizer.apply_chat_template(
    [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
)
for label in ("compiling", "warm"):
    start = time.perf_counter()
    tokens = model.generate(**prompt, max_new_tokens=64, do_sample=False, cache_implementation="static")
    answer = tokens[0, prompt["input_ids"].shape[1] :]
    print(f"{label}: {len(answer) / (time.perf_counter() - start):.1f} tokens a second")
print(tokenizer.decode(answer, skip_special_tokens=True))
print(xla_backend.stats())
