"""Training scripts as people write them for torchrun: `unedited_scripts.py NAME WEIGHTS_FILE`."""

import gc
import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.nn  # if it came after the default group, it would keep that alive
from torch import nn


class TinyGpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(16, 32), nn.Embedding(8, 32)
        self.block = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True, norm_first=True)
        self.head = nn.Linear(32, 16, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, text):
        hidden = self.tokens(text[:, :-1]) + self.places.weight
        hidden = self.block(hidden, nn.Transformer.generate_square_subsequent_mask(8))
        return nn.functional.cross_entropy(self.head(hidden).mT, text[:, 1:])


def gpt():
    """Accumulation, clipping, tied weights, and an evaluation on rank 0 alone."""
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model = nn.parallel.DistributedDataParallel(TinyGpt())
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for step in range(10):
        if step % 5 == 0 and dist.get_rank() == 0:
            with torch.no_grad():
                print(f"loss {model.module(torch.randint(16, (4, 9))):.3f}")
        for part in range(2):
            model.require_backward_grad_sync = part == 1
            model(torch.randint(16, (4, 9))).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model.module


def hugging_face():
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_embd=16, n_layer=1, n_head=2))
    samples = [{"input_ids": ids, "labels": ids} for ids in torch.randint(16, (40, 6))]
    arguments = TrainingArguments("out", use_cpu=True, ddp_backend="gloo", report_to="none")
    trainer = Trainer(model, arguments, train_dataset=samples)
    trainer.train()
    trainer.evaluate(samples)
    assert arguments.world_size == 2
    return model


def lightning():
    """With no launcher: rank 0 starts the other."""
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = TinyGpt()

        def training_step(self, batch):
            loss = self.model(batch)
            self.log("loss", loss, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    lightning.seed_everything(0)
    module, texts = Module(), torch.randint(16, (40, 9))
    trainer = lightning.Trainer(accelerator="cpu", strategy="ddp", devices=2, max_epochs=2)
    trainer.fit(module, torch.utils.data.DataLoader(texts, batch_size=4))
    return module


weights = globals()[sys.argv[1]]().state_dict()
# Gloo's threads need the GIL to free a tensor. Unwatched, a rank may hang if the model's wrapper is
# the one to end them, or abort if they last until Python shuts down.
gc.collect()
dist.destroy_process_group()
gc.collect()
if os.environ.get("LOCAL_RANK", "0") == "0":
    # Whether the run was watched is saved too, or equal weights would prove nothing.
    recorder = sys.modules.get("ddp_watchdog.recorders.torch_distributed.recorder")
    calls = recorder.Recorder.current.journal.thread_log().number if recorder else 0
    torch.save((weights, calls), sys.argv[2])
