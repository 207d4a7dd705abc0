"""Any format under any collator, and each batch layout under a model of its paper's convention."""

from functools import cache

import fakes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import all_samples, assert_same, trainer
from lightning.pytorch import LightningModule
from torch import nn

from robofeed import collate
from robofeed.cli import main
from robofeed.datamodules import create, detect
from robofeed.demo.record import WRITERS
from robofeed.episodes import DatasetError

STEPS = sum(fakes.LENGTHS)
REWARDS = {"rewards": np.arange(STEPS, dtype=np.float32), "terminals": np.arange(STEPS) % 7 == 4}
# They have more transitions than the others. TransitionContract checks their values.
WITH_FINAL_OBSERVATIONS = ("d4rl", "maniskill", "minari")
COLLATORS = {
    "window": collate.WindowCollator(2, 3),
    "act": collate.ActCollator(4),
    "sequence": collate.SequenceCollator(3, 2, 2, use_img=True),
    "transition": collate.TransitionCollator(2, use_img=True, get_mc_return=True),
    "slice": collate.SliceCollator(3, 2, future_conditional=True, future_seq_len=2),
    "horizon": collate.HorizonCollator(4, 1, 2),
    "lerobot": collate.LeRobotCollator(
        {"action": [0, 0.1], "observation.images.0": [-1 / 30, 0]}, 30
    ),
    "maskgit": collate.MaskGitCollator(3, 1, num_prompt_frames=1),
}


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    """The same episodes in each format, with rewards where the format has a place for them."""
    folder = tmp_path_factory.mktemp("formats")
    extras = {"stitched": REWARDS, "zarr": {"extra": {f"data/{k}": v for k, v in REWARDS.items()}}}
    # Written on demand, so that a writer whose package is absent skips only its own tests.
    return cache(lambda name: fakes.WRITERS[name](folder / name, **extras.get(name, {})))


@pytest.mark.parametrize("collator", COLLATORS)
@pytest.mark.parametrize("name", fakes.WRITERS)
def test_a_pair_gives_the_same_batches_or_names_what_it_lacks(roots, name, collator):
    def batches(name, **options):
        module = create(
            name, root=roots(name), collate=COLLATORS[collator], **{"batch_size": 5} | options
        )
        module.setup("fit")
        return [*module.train_dataloader(), *module.val_dataloader()]

    lacks = None
    if collator == "transition" and name in WITH_FINAL_OBSERVATIONS:
        chunks = sum(length - 1 for length in fakes.LENGTHS)
        assert sum(len(batch.actions) for batch in batches(name, batch_size=1)) == chunks
        return
    if collator == "maskgit":
        lacks = "observation.latent"
    elif collator == "transition" and name not in ("stitched", "zarr"):
        lacks = "next.reward"
    elif name == "memmap" and collator in ("act", "sequence"):
        lacks = "observation.state"
    if lacks:
        with pytest.raises(DatasetError, match=f"Collator needs the feature '{lacks}'"):
            batches(name)
    options = {"cameras": ["0"]} if name == "memmap" or collator == "maskgit" else {}
    if collator == "maskgit":
        options["encoder"] = nn.MaxPool2d(4)
    elif lacks:
        return
    found, expected = batches(name, **options), batches("stitched", **options)
    if isinstance(expected[0], dict):
        shared = [
            key
            for key in expected[0]
            if key != "domain"
            and not key.startswith("next.")
            and not (name == "memmap" and "state" in key)
        ]
        found, expected = (
            [{key: batch[key] for key in shared} for batch in side] for side in (found, expected)
        )
    assert_same(found, expected)


@pytest.mark.parametrize("name", WRITERS)
def test_the_demo_records_the_same_task_in_each_format(name):
    for folder, chosen in (("demo", name), ("reference", "aloha")):
        assert (
            main(
                [
                    "demo",
                    "--format",
                    chosen,
                    "--out",
                    folder,
                    "--episodes=3",
                    "--epochs=1",
                    "--trials=1",
                ]
            )
            == 0
        )
    assert detect("demo/data") == name
    found, expected = (
        all_samples(n, f"{f}/data", collate=collate.SliceCollator())
        for n, f in ((name, "demo"), ("aloha", "reference"))
    )
    assert_same(found, expected)


def mlp(inputs, outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, outputs))


class Act(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = mlp(3 + 6, 4 * 2)

    def forward(self, qpos, image, actions, is_pad):
        predicted = self.head(torch.cat([qpos, image.mean(dim=(3, 4)).flatten(1)], 1)).view_as(
            actions
        )
        return {
            "loss": (F.l1_loss(actions, predicted, reduction="none") * ~is_pad.unsqueeze(-1)).mean()
        }


class Dppo(nn.Module):
    def __init__(self):
        super().__init__()
        self.denoiser, self.critic = mlp(6 + 6 + 6, 6), mlp(3 + 4, 1)

    def loss(self, x, cond):
        noise, rgb = torch.randn_like(x), (cond["rgb"][:, -1] / 255 - 0.5).mean(dim=(2, 3))
        inputs = torch.cat([(x + noise).flatten(1), cond["state"].flatten(1), rgb], 1)
        return F.mse_loss(self.denoiser(inputs), noise.flatten(1))

    def loss_critic(self, actions, conditions, rewards, dones, reward_to_gos):
        def value(state):
            return self.critic(torch.cat([state.flatten(1), actions.flatten(1)], 1))

        target = rewards + 0.5 * (1 - dones) * value(conditions["next_state"]).detach()
        return F.mse_loss(value(conditions["state"]), torch.minimum(target, reward_to_gos))


class Hma(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleDict({"stitched": mlp(3 * 12 * 3 + 6, 3 * 12 * 3)})

    def forward(self, input_ids, labels, action_ids, masked_tokens_indicator, domain, h, w):
        masked = masked_tokens_indicator.view(len(input_ids), 3 * h[0] * w[0])
        input_ids[masked] = 0
        predicted = self.heads[domain[0]](
            torch.cat([input_ids.flatten(1), action_ids.flatten(1)], 1)
        )
        return F.mse_loss(predicted.view_as(labels)[masked], labels[masked])


class VqBet(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = mlp(5 * 2 * 3, 2 * 2)

    def forward(self, obs_seq, goal_seq, action_seq):
        predicted = self.head(torch.cat([goal_seq, obs_seq], 1)).view_as(action_seq)
        return predicted, F.l1_loss(predicted, action_seq), {}


class Wrapped(LightningModule):
    def __init__(self, model, call):
        super().__init__()
        self.model, self.call, self.losses = model, call, []

    def training_step(self, batch, batch_idx):
        loss = self.call(self.model, batch)
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2)


POOLED = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())


@pytest.mark.parametrize(
    ("collator", "model", "call", "options"),
    [
        ("act", Act, lambda m, b: m(b[1], b[0], b[2], b[3])["loss"], {}),
        ("sequence", Dppo, lambda m, b: m.loss(*b), {}),
        ("transition", Dppo, lambda m, b: m.loss_critic(*b), {}),
        ("maskgit", Hma, lambda m, b: m(**b), {"encoder": nn.MaxPool2d(4), "cameras": ["0"]}),
        ("slice", VqBet, lambda m, b: m(b[0], b[2], b[1])[1], {"encoder": POOLED}),
    ],
)
def test_a_model_in_its_papers_convention_learns(roots, collator, model, call, options):
    torch.manual_seed(0)
    modes = dict.fromkeys(["observation.state", "action"], "min_max")
    data = create(
        "stitched",
        root=roots("stitched"),
        collate=COLLATORS[collator],
        normalize=modes,
        val_fraction=0,
        **options,
    )
    trainer(max_steps=120, limit_val_batches=0).fit(wrapped := Wrapped(model(), call), data)
    assert np.mean(wrapped.losses[-10:]) < 0.5 * np.mean(wrapped.losses[:3])
