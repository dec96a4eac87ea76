"""Fine-tune DistilBERT on a toy sentiment task, with the model and the optimizer's step compiled."""

import itertools

import torch
import xla_backend
from transformers import AutoModelForSequenceClassification, AutoTokenizer

NAME = "distilbert/distilbert-base-uncased"
STEPS = 20
SUBJECTS = ("The film", "This book", "Our dinner", "The concert")
VERDICTS = {"dull": 0, "awful": 0, "a waste of time": 0, "wonderful": 1, "a real joy": 1, "superb": 1}

torch.manual_seed(0)
examples = [
    (f"{subject} was {verdict}.", VERDICTS[verdict]) for subject, verdict in itertools.product(SUBJECTS, VERDICTS)
]
texts, labels = zip(*examples, strict=True)
data = {**AutoTokenizer.from_pretrained(NAME)(texts, padding=True, return_tensors="pt"), "labels": torch.tensor(labels)}

model = AutoModelForSequenceClassification.from_pretrained(NAME, problem_type="single_label_classification").train()
optimizer = torch.optim.AdamW(model.parameters(), lr=torch.tensor(5e-5))
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, STEPS)
forward = torch.compile(model, backend="xla")
update = torch.compile(optimizer.step, backend="xla")

for step in range(STEPS):
    rows = torch.randperm(len(examples))[:8]
    loss = forward(**{name: data[name][rows] for name in ("input_ids", "attention_mask", "labels")}).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    update()
    optimizer.zero_grad()
    schedule.step()
    print(f"step {step:2}: loss {loss.item():.3f}")
print(xla_backend.stats())
