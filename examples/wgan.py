"""A WGAN with gradient penalty on a folder of 3-D .npy volumes. Needs Pillow.

    DDP_RUN_DIR=runs/wgan mpirun -n 4 python examples/wgan.py volumes --make-data

The networks grow from 8 to 16 voxels a side. Run it again to resume. At the end, samples.png in
the run folder shows the middle slice of 16 generated volumes.
"""

import argparse
import os
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import ddp

LATENT, WIDTH, PENALTY = 16, 16, 10.0


class Volumes:
    """Each is resized to `side`, and scaled to lie between -1 and 1."""

    def __init__(self, files: list[Path], side: int) -> None:
        self.files, self.side = files, side

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> torch.Tensor:
        volume = torch.from_numpy(np.load(self.files[index]).astype("float32"))
        volume = nn.functional.adaptive_avg_pool3d(volume[None], self.side)
        return 2 * (volume - volume.min()) / (volume.max() - volume.min() + 1e-8) - 1


def make_balls(folder: Path, count: int = 100) -> None:
    folder.mkdir(parents=True)
    grid, chance = np.indices((16, 16, 16)).transpose(1, 2, 3, 0), np.random.default_rng(0)
    for number in range(count):
        distances = np.linalg.norm(grid - chance.uniform(6, 10, 3), axis=-1)
        np.save(folder / f"{number}.npy", distances < chance.uniform(3, 6))


def smallest_networks() -> tuple[nn.Sequential, nn.Sequential]:
    """For 4 voxels a side."""
    generator = nn.Linear(LATENT, WIDTH * 64), nn.Unflatten(1, (WIDTH, 4, 4, 4)), nn.LeakyReLU(0.2)
    critic = nn.Conv3d(1, WIDTH, 1), nn.LeakyReLU(0.2), nn.Flatten(), nn.Linear(WIDTH * 64, 1)
    return nn.Sequential(*generator, nn.Conv3d(WIDTH, 1, 1), nn.Tanh()), nn.Sequential(*critic)


def grow(generator: nn.Sequential, critic: nn.Sequential) -> None:
    """Double the side."""
    up, down = nn.ConvTranspose3d(WIDTH, WIDTH, 4, 2, 1), nn.Conv3d(WIDTH, WIDTH, 4, 2, 1)
    generator.insert(len(generator) - 2, nn.Sequential(up, nn.LeakyReLU(0.2)))
    critic.insert(2, nn.Sequential(down, nn.LeakyReLU(0.2)))


def critic_losses(critic: nn.Module, real: torch.Tensor, fake: torch.Tensor) -> torch.Tensor:
    between = torch.lerp(real, fake, torch.rand(len(real), 1, 1, 1, 1)).requires_grad_()
    (slopes,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
    penalties = (slopes.flatten(1).norm(dim=1, keepdim=True) - 1).square()
    return critic(fake) - critic(real) + PENALTY * penalties


def train(networks: tuple[nn.Module, ...], volumes: Volumes, epochs: int, folder: Path) -> None:
    generator, critic = map(ddp.DistributedDataParallel, networks)  # again after each growth
    adams = [torch.optim.Adam(n.parameters(), 1e-3, betas=(0.0, 0.9)) for n in networks]
    loader = ddp.DataLoader(volumes, batch_size=16)
    state = {"generator": generator, "critic": critic, "data": loader}
    state |= {"generator's adam": adams[0], "critic's adam": adams[1]}
    with ddp.Checkpoints(state, every_steps=5, folder=folder) as checkpoints:
        for epoch in loader.epochs(epochs):
            total = torch.zeros(())
            for batch in loader:
                weight = comm.size / batch.global_size  # for sums, since a share may be empty
                fake = generator(torch.randn(batch.size, LATENT))
                adams[1].zero_grad()
                loss = critic_losses(critic, batch.data, fake.detach()).sum()
                (loss * weight).backward()
                adams[1].step()
                total += loss.detach()

                adams[0].zero_grad()
                critic.requires_grad_(False)
                (-critic(fake).sum() * weight).backward()
                critic.requires_grad_(True)
                adams[0].step()
                checkpoints.step()
            mean = comm.allreduce(total, label="loss") / len(volumes)
            if comm.rank == 0:
                print(f"side {volumes.side}  epoch {epoch}  critic loss {mean:.3f}", flush=True)


@torch.no_grad()
def save_grid(generator: nn.Module, path: Path) -> None:
    volumes = generator(torch.randn(16, LATENT, generator=torch.Generator().manual_seed(0)))
    slices = nn.functional.pad(volumes[:, 0, volumes.shape[2] // 2], (1, 1, 1, 1))
    grid = torch.cat([torch.cat(list(row), dim=1) for row in slices.split(4)])
    picture = Image.fromarray((127.5 * (grid + 1)).byte().numpy())
    picture.resize((576, 576), Image.Resampling.NEAREST).save(path)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path)
parser.add_argument("--make-data", action="store_true", help="of balls, if there is no such folder")
parser.add_argument("--epochs", type=int, default=30, help="at each size")
options = parser.parse_args()

run_dir = Path(os.environ.setdefault("DDP_RUN_DIR", "runs/wgan"))
comm = ddp.init()
if comm.rank == 0 and options.make_data and not options.data.exists():
    make_balls(options.data)
comm.barrier("data")
if not (files := sorted(options.data.glob("*.npy"))):
    sys.exit(2 if comm.rank else f"{options.data} has no .npy files. Try --make-data.")

torch.manual_seed(comm.rank)  # each rank draws its own noise; wrapping copies rank 0's weights
networks = smallest_networks()
for side in (8, 16):
    with ddp.phase(f"side {side}"):
        grow(*networks)
        train(networks, Volumes(files, side), options.epochs, run_dir / f"checkpoints-{side}")
if comm.rank == 0:
    save_grid(networks[0], run_dir / "samples.png")
    print(f"Samples: {run_dir / 'samples.png'}")
