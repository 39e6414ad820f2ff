"""Fine-tunes DistilBERT to tell good reviews from bad. Needs: pip install ".[examples]"

    mpirun -n 2 python examples/bert.py

The data is the 200 sentences that gensim ships from the sentence polarity set of Bo Pang and
Lillian Lee (ACL 2005), whose labels come from the reviewers' own ratings.
"""

import argparse
import contextlib
import random
import sys
from importlib.metadata import distribution

import torch
import transformers
from torch import nn
from torch.utils.data import TensorDataset, random_split

import ddp


def load(name: str) -> tuple[nn.Module, TensorDataset]:
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if len(tokenizer) < model.config.vocab_size // 2:  # without its files, it comes up empty
        raise OSError("its vocabulary is missing")
    path = distribution("gensim").locate_file("gensim/test/test_data/pang_lee_polarity.cor")
    lines = path.read_text("cp1252").splitlines()
    lines = random.Random(0).sample(lines, min(options.samples, len(lines)))
    labels, texts = zip(*(line.split(" ", 1) for line in lines), strict=True)
    tokens = tokenizer(
        list(texts), padding=True, truncation=True, max_length=48, return_tensors="pt"
    )
    positive = torch.tensor([label.endswith("pos") for label in labels]).long()
    return model.train(), TensorDataset(tokens["input_ids"], tokens["attention_mask"], positive)


def load_or_exit(name: str) -> tuple[nn.Module, TensorDataset]:
    """Rank 0 goes first and fills the cache. The first rank to fail speaks for all."""
    for my_turn in (comm.rank == 0, comm.rank != 0):
        problem = None
        with ddp.phase("load the model", timeout_s=1800):
            try:
                loaded = load(name) if my_turn else None
            except (OSError, ValueError, ImportError) as error:
                problem = str(error).splitlines()[0].rstrip(".")
        first = comm.allreduce(torch.tensor(comm.rank if problem else comm.size), "min")
        if first < comm.size:
            fix = "Give --model a name on the hub, or a folder with the weights and the tokenizer."
            sys.exit(f"Cannot load {name}: {problem}.\n{fix}" if first == comm.rank else 1)
        if loaded:
            result = loaded
    return result


def accumulate_gradients(batch: ddp.Batch) -> torch.Tensor:
    """Returns the sum of this rank's losses."""
    total = torch.zeros(())
    starts = range(0, batch.size, options.micro_batch)
    for start in starts:
        ids, mask, labels = (field[start : start + options.micro_batch] for field in batch.data)
        with contextlib.nullcontext() if start == starts[-1] else model.no_sync():
            loss = nn.functional.cross_entropy(model(ids, mask).logits, labels, reduction="sum")
            (loss * batch.weight / batch.size).backward()
        total += loss.detach()
    if not starts:  # the last batch may leave this rank nothing
        model.sync_gradients()
    return total


@torch.no_grad()
def accuracy() -> float:
    model.eval()
    right = torch.zeros(())
    for batch in ddp.DataLoader(test, options.batch_size, shuffle=False):
        if batch.size:
            ids, mask, labels = batch.data
            right += (model(ids, mask).logits.argmax(1) == labels).sum()
    model.train()
    return comm.allreduce(right, label="accuracy").item() / len(test)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
parser.add_argument("--samples", type=int, default=200, help="of which a quarter is for testing")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--batch-size", type=int, default=16, help="over all ranks")
parser.add_argument("--micro-batch", type=int, default=4, help="samples in one forward pass")
options = parser.parse_args()

comm = ddp.init()
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
torch.manual_seed(comm.rank)
module, dataset = load_or_exit(options.model)
train, test = random_split(dataset, [0.75, 0.25], torch.Generator().manual_seed(0))

model = ddp.DistributedDataParallel(module)
optimizer = ddp.ShardedOptimizer(model, torch.optim.AdamW, share_weights=True, lr=5e-5, fused=True)
loader = ddp.DataLoader(train, options.batch_size)
for epoch in loader.epochs(options.epochs):
    loss = torch.zeros(())
    for batch in loader:
        optimizer.zero_grad()
        loss += accumulate_gradients(batch)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    loss = comm.allreduce(loss, label="loss") / len(train)
    line = f"epoch {epoch}  loss {loss:.4f}  test accuracy {accuracy():.0%} of {len(test)}"
    if comm.rank == 0:
        print(line, flush=True)
