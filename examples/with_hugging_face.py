"""Hugging Face's Trainer on our backend. Needs: pip install ".[examples]"

mpirun -n 2 python examples/with_hugging_face.py
"""

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

import ddp

ddp.torch_backend.init_process_group()  # before TrainingArguments, which then finds it started

torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
model = BertForSequenceClassification(
    BertConfig(vocab_size=8, num_attention_heads=2, **sizes, **no_dropout)
)
samples = [{"input_ids": ids, "labels": ids[0] % 2} for ids in torch.randint(8, (64, 6))]

arguments = TrainingArguments(
    "runs/hugging-face",
    use_cpu=not torch.cuda.is_available(),
    per_device_train_batch_size=16 // torch.distributed.get_world_size(),
    num_train_epochs=5,
    learning_rate=0.003,
    average_tokens_across_devices=False,  # this model's loss is a mean over its own samples
    ddp_find_unused_parameters=False,
    disable_tqdm=True,
    report_to="none",
)
trainer = Trainer(model, arguments, train_dataset=samples)
trainer.train()
loss = trainer.evaluate(samples)["eval_loss"]
if trainer.is_world_process_zero():
    print(
        f"{trainer.state.global_step} steps on {arguments.world_size} ranks, final loss {loss:.6f}"
    )
