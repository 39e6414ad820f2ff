"""The peer of whole_tasks.py's `text`: Hugging Face's Trainer, with the same work and settings."""

import csv
import sys
from pathlib import Path
from typing import Any

import transformers

folder, name, seed = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
transformers.set_seed(seed)
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
tables = {
    split: list(csv.DictReader((folder / f"{split}.csv").open(newline="")))
    for split in ("train", "val", "test")
}
labels = sorted({row["label"] for row in tables["train"]})
sets = {
    split: [
        {**tokenizer(row["text"], truncation=True), "labels": labels.index(row["label"])}
        for row in rows
    ]
    for split, rows in tables.items()
}


def accuracy(found: Any) -> dict[str, float]:
    return {"accuracy": (found.predictions.argmax(1) == found.label_ids).mean()}


arguments = transformers.TrainingArguments(
    str(folder / f"theirs-{seed}"),
    use_cpu=True,
    ddp_backend="gloo",
    ddp_find_unused_parameters=False,
    seed=seed,
    eval_strategy="epoch",
    save_strategy="epoch",
    save_only_model=True,
    load_best_model_at_end=True,
    metric_for_best_model="val_loss",
    disable_tqdm=True,
    report_to="none",
)
trainer = transformers.Trainer(
    transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(labels)),
    arguments,
    train_dataset=sets.pop("train"),
    eval_dataset=sets,
    processing_class=tokenizer,
    compute_metrics=accuracy,
)
trainer.train()
result = trainer.evaluate()
if trainer.is_world_process_zero():
    print(f"accuracy {100 * result['eval_test_accuracy']:.2f}")
