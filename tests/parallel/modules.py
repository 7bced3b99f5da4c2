"""Modules that are no transformers models, each with a way in which rows, ranks or layers could go wrong."""

import dataclasses
import random
import types

import torch
import torch.nn.functional as F
from torch import nn

from tests import zoo

WIDTH = 12
BOARD = {}
PHASE = 0


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.inner = nn.Sequential(
            nn.Linear(WIDTH, 2 * WIDTH), nn.Dropout(dropout), nn.Tanh(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, x):
        return x + self.inner(x)


class Tower(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(3))
        self.norm = nn.BatchNorm1d(WIDTH)
        self.unused = nn.Linear(2, 2)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.norm(x)


def contrastive(left, right, scale=5.0):
    logits = scale * F.normalize(left) @ F.normalize(right).T
    return F.cross_entropy(logits, torch.arange(len(logits)))


class Pairs(nn.Module):
    """It returns embeddings, and leaves the loss to its caller."""

    def __init__(self):
        super().__init__()
        self.tower = Tower()
        self.scale = nn.Parameter(torch.tensor(3.0))

    def forward(self, x, y):
        return self.tower(x), self.tower(y)


class Contrastive(Pairs):
    def forward(self, x, y):
        return {"loss": contrastive(*super().forward(x, y), self.scale)}


@dataclasses.dataclass
class Scores:
    logits: torch.Tensor
    loss: torch.Tensor


class Wrapper(nn.Module):
    """A head on a decoder, which makes a cache. Its loss weighs the rows by their labels."""

    def __init__(self):
        super().__init__()
        self.body = zoo.build("LlamaModel")
        self.head = nn.Linear(36, 3)

    def forward(self, input_ids, attention_mask, labels):
        logits = self.head(self.body(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state)
        loss = F.cross_entropy(logits.transpose(1, 2), labels, torch.tensor([1.0, 2.0, 7.0]))
        return Scores(logits, loss)


class Coupled(nn.Module):
    """Each part looks as if it gave a result for each row, and only `plain` does."""

    class Centre(Block):
        def forward(self, x):
            return self.inner(x - x.mean(0) if self.training else x)

    class Positions(Block):
        def forward(self, x):
            return self.inner(x + torch.arange(len(x))[:, None])

    class Penalty(Block):
        def forward(self, x):
            x = self.inner(x)
            self.penalty = x.square().mean()
            return x

    class NormAndActivation(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x).relu()

    class Noting(Block):
        def forward(self, x, notes):
            notes.append(self.inner(x).square().mean())
            return x * 2

    class Posting(Block):
        def forward(self, x):
            BOARD["last"] = self.inner(x)
            return x * 2

    class Memory(Block):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(WIDTH))
            self.calls = 0

        def forward(self, x):
            self.calls += 1
            x = self.inner(x) * self.calls
            self.seen += x.detach().sum(0)
            return x

    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict(
            {kind.__name__: kind() for kind in (self.Centre, self.Positions, self.Penalty, self.Memory)}
        )
        self.parts["norm"] = nn.Sequential(Block(), self.NormAndActivation(WIDTH))
        self.plain = Block()
        self.noting = self.Noting()
        self.posting = self.Posting()
        self.hooked = Block()
        self.hooked.register_forward_hook(lambda _, args, output: BOARD.update(hooked=output))

    def forward(self, x, y):
        loss = sum(F.mse_loss(self.plain(part(x)), y) for part in self.parts.values())
        notes = []
        self.hooked(self.posting(self.noting(x, notes)))
        kept = [self.parts["Penalty"].penalty, *notes, BOARD["last"].std(), BOARD["hooked"].std()]
        return loss + sum(kept)


class Occasional(Block):
    """It mixes its rows only when `mixes` says so."""

    def __init__(self):
        super().__init__()
        self.calls = 0
        self.settings = types.SimpleNamespace(epoch=0)
        self.register_buffer("clock", torch.zeros(()))

    def forward(self, x, late):
        return self.inner(x + x.roll(1, 0) if self.mixes(x, late) else x)


class ByCount(Occasional):
    def mixes(self, x, late):
        self.calls += 1
        return self.calls == 15


class BySchedule(Occasional):
    """It counts its calls in another object, which a trial must leave as it was."""

    def mixes(self, x, late):
        self.settings.calls = getattr(self.settings, "calls", 0) + 1
        return self.settings.calls == 15


class ByArgument(Occasional):
    def mixes(self, x, late):
        return late


class BySetting(Occasional):
    def mixes(self, x, late):
        return self.settings.epoch == 14


class ByGlobal(Occasional):
    def mixes(self, x, late):
        return PHASE == 14


class ByBuffer(Occasional):
    def mixes(self, x, late):
        return self.clock == 14


class InPairs(Occasional):
    def forward(self, x, late):
        partners = (torch.arange(len(x)) ^ 1).clamp(max=len(x) - 1)
        return self.inner(x + x[partners])


class ByPythonsChance(Occasional):
    def mixes(self, x, late):
        BOARD["rows"] = len(x)
        return random.random() < 1e-9


class ByTorchsChance(Occasional):
    def mixes(self, x, late):
        BOARD["rows"] = len(x)
        return torch.rand(1).item() < 1e-9


OCCASIONAL = (ByCount, BySchedule, ByArgument, BySetting, ByGlobal, ByBuffer, InPairs)


class Around(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.inner = kind()

    def forward(self, x, y, late):
        return F.mse_loss(self.inner(x, late), y)


class Routed(nn.Module):
    """Ranks run other experts, and it reads a weight without calling its module."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(Block() for _ in range(3))
        self.attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True)

    def forward(self, x):
        x = self.attention(*[x[:, None]] * 3)[0][:, 0]
        choices = x[:, :3].argmax(1)
        outputs = x @ self.experts[0].inner[0].weight[:WIDTH]
        for index in choices.unique().tolist():
            outputs[choices == index] += self.experts[index](x[choices == index])
        return outputs


def sequential():
    return nn.Sequential(nn.Linear(WIDTH, 20), nn.ReLU(inplace=True), nn.BatchNorm1d(3), nn.Linear(20, WIDTH))


def unet():
    from diffusers import UNet2DModel

    return UNet2DModel(
        8, 2, 2, layers_per_block=1, block_out_channels=(4, 8), norm_num_groups=2, attention_head_dim=4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"), up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )  # fmt: skip


def build(make):
    torch.manual_seed(0)
    return make()


def pairs(rows, seed):
    x, y = torch.randn(2, rows, WIDTH, generator=torch.Generator().manual_seed(seed))
    return {"x": x, "y": y}


def sequences(rows, seed):
    batch = pairs(3 * rows, seed)
    return {"input": batch["x"].view(rows, 3, -1), "y": batch["y"].view(rows, 3, -1)}


def tokens(rows, seed):
    return zoo.batch_for("LlamaForTokenClassification", seed, rows)


def images(rows, seed):
    sample, noise = torch.randn(2, rows, 2, 8, 8, generator=torch.Generator().manual_seed(seed))
    return {"sample": sample, "timestep": torch.arange(rows) * 70, "noise": noise}
