"""The batches of openpi, SmolVLA, GR00T and OpenVLA-OFT."""

import fakes
import numpy as np
import pytest
import torch
from helpers import all_samples, everything, pixels

from robofeed.cli.tools import parse, tool_parser
from robofeed.collate import Gr00tCollator, OpenPiCollator, OpenVlaCollator
from robofeed.datamodules import MixtureDataModule, create, detect
from robofeed.episodes import ACTION, STATE, DatasetError
from robofeed.transforms import Processor, Runner

SLOTS = ["base_0_rgb", "left_wrist_0_rgb", "right_wrist_0_rgb"]
MODEL = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return fakes.write_lerobot(tmp_path_factory.mktemp("data"), fakes.episodes([6, 3]))


@pytest.mark.parametrize("road", [{}, {"device": "cpu"}])
def test_openpis_batch(root, road):
    collate = OpenPiCollator({SLOTS[0]: "1", SLOTS[2]: "0"}, action_steps=4, width=5)
    batch = all_samples("lerobot", root, collate=collate, **road)
    assert list(batch) == ["image", "image_mask", "state", "actions", "prompt"]
    assert batch["state"][7].tolist() == [1, 1, 101, 0, 0]
    assert batch["actions"][7].tolist() == [[-1, step, 0, 0, 0] for step in (1.5, 2.5, 2.5, 2.5)]
    assert batch["prompt"] == ["task 0"] * 4 + ["task 1"] * 5
    assert [batch["image_mask"][slot].tolist() for slot in SLOTS] == [
        [real] * 9 for real in (True, False, True)
    ]
    base, left, right = (batch["image"][slot] for slot in SLOTS)
    assert (base.shape, base.dtype, left.shape) == ((9, 224, 224, 3), torch.uint8, base.shape)
    assert base[7, [27, 195, 196], -1].tolist() == [[0, 0, 0], [20, 15, 120], [0, 0, 0]]
    assert (right[7, 100, 100].tolist(), left.max()) == ([20, 15, 40], 0)


def test_each_distinct_text_is_tokenized_once(root):
    calls = []

    def tokenizer(text):
        calls.append(text)
        return list(text.encode())

    collate = OpenPiCollator(None, tokenizer=tokenizer, max_tokens=8)
    data = create("lerobot", root=root, collate=collate, batch_size=2)
    batch, _ = everything(data.predict_dataloader()), list(data.train_dataloader())
    assert calls == ["task 0\n", "task 1\n"]
    assert batch["tokenized_prompt"].dtype == torch.int32
    assert batch["tokenized_prompt"][0].tolist() == [*b"task 0\n", 0]
    assert batch["tokenized_prompt_mask"][0].tolist() == [True] * 7 + [False]
    data.collate.max_tokens, data.collate.tokenizer = 3, lambda text: list(text.encode())
    with pytest.warns(UserWarning, match="has 7 tokens, and is cut to max_tokens=3"):
        list(data.predict_dataloader())


def test_a_mixture_of_other_widths_and_cameras_needs_no_padding_of_its_own(root, tmp_path):
    other = fakes.write_aloha(tmp_path, fakes.episodes([2], cameras=1, size=(8, 8)))
    datasets = {
        "a": create("lerobot", root=root, collate=OpenPiCollator({SLOTS[1]: "1"})),
        "b": create(
            "aloha",
            root=other,
            collate=OpenPiCollator(),
            keys={ACTION: "qpos"},
            default_task="wipe",
        ),
    }
    batch = everything(MixtureDataModule(datasets, val_fraction=0).predict_dataloader())
    assert batch["image_mask"][SLOTS[0]].tolist() == [False] * 9 + [True] * 2
    assert (batch["actions"].shape, batch["prompt"][-1]) == ((11, 50, 32), "wipe")
    with pytest.raises(DatasetError, match="an instruction, found none. Set `default_task`"):
        all_samples("aloha", other, collate=OpenPiCollator())


def test_gr00ts_and_openvlas_batches(tmp_path):
    root, task = (
        fakes.write_aloha(tmp_path, fakes.episodes([3])),
        {"default_task": "Stack, THEN stop."},
    )
    batch = all_samples("aloha", root, collate=Gr00tCollator(3, 4), **task)
    assert batch["action_mask"][1].tolist() == [[1, 1, 0, 0], [1, 1, 0, 0], [0, 0, 0, 0]]
    assert batch["video"][2, 0, :, -1, -1].tolist() == [[10, 25, 40], [10, 25, 120]]
    assert (batch["language"][0], batch["state"][2].tolist()) == ("stack then stop", [[0, 2, 2, 0]])
    batch = all_samples("aloha", root, collate=OpenVlaCollator(2), **task)
    assert batch["actions"][:, :, 1].tolist() == [[0.5, 1.5], [1.5, 2.5]]
    assert (
        batch["prompt"][0] == "In: What action should the robot take to stack, then stop.?\nOut: "
    )
    colour = np.array([10, 5, 120]) / 255
    expected = [*(colour - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225], *(2 * colour - 1)]
    np.testing.assert_allclose(batch["pixel_values"][0, 6:, -1, -1], expected, atol=1e-6)


@pytest.mark.parametrize(
    "sample", ["rlds-bridge-octo", "lerobot-v30-cosmos-droid", "lerobot-v20-gr00t-picknplace"]
)
@pytest.mark.parametrize("config", ["pi0", "smolvla", "gr00t", "openvla_oft"])
def test_the_shipped_configs_give_their_models_inputs_from_real_data(reference, config, sample):
    root = reference / "samples" / sample
    flags = [config, "--data", detect(root), f"--data.root={root}", "--data.batch_size=2"]
    # This robot has 44 joints, and pi0 room for 32.
    arms = (
        "{observation.state: 'observation.state[*_arm, *_hand]', action: 'action[*_arm, *_hand]'}"
    )
    flags += [f"--data.keys={arms}"] * ("gr00t" in sample and config == "pi0")
    _, data = parse(tool_parser("inspect", ""), flags)
    batch, cameras = next(iter(data.train_dataloader())), data.data.cameras
    state, action = (data.data.features[name].size for name in (STATE, ACTION))
    shapes = {key: tuple(value.shape[1:]) for key, value in batch.items() if torch.is_tensor(value)}
    assert {
        "pi0": {"state": (32,), "actions": (50, 32)},
        "smolvla": {STATE: (state,), ACTION: (50, action), "action_is_pad": (50,)},
        "gr00t": {
            "state": (1, 132),
            "action_mask": (40, 132),
            "video": (1, len(cameras), 256, 256, 3),
        },
        "openvla_oft": {
            "pixel_values": (6 * len(cameras), 224, 224),
            "actions": (8, action),
            "proprio": (state,),
        },
    }[config].items() <= shapes.items()
    texts = batch[{"smolvla": "task", "gr00t": "language"}.get(config, "prompt")]
    assert [type(text) for text in texts] == [str, str]
    if config == "pi0":
        assert batch["image_mask"][SLOTS[0]].all()
        assert batch["image"][SLOTS[0]].float().std() > 10
        assert not batch["actions"][..., action:].any()
    elif config == "smolvla":
        (stored,) = data.data.keys[cameras[0]]
        frames = batch[stored if "lerobot" in sample else cameras[0]]
        assert pixels(frames).shape == (2, *data.features[cameras[0]].shape)
    else:
        assert (
            batch["action" if config == "gr00t" else "actions"][..., : action - 1].abs().max() <= 1
        )


def test_a_policy_with_a_pretrained_text_encoder_follows_its_instruction(tmp_path):
    transformers = pytest.importorskip("transformers")
    try:
        encoder = transformers.AutoModel.from_pretrained(MODEL).eval()
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be had: {error}")
    ways = {"left": [-1, 0], "right": [1, 0], "up": [0, 1], "down": [0, -1]}
    wordings = ["move {}", "go {}", "push the block {}", "slide it {} please", "{}"]
    wordings += [
        "move it {}",
        "shift the cube {}",
        "the block goes {}",
        "move the cup {}",
        "{} now",
    ]
    for number, (word, wording) in enumerate((word, own) for word in ways for own in wordings):
        (episode,) = fakes.episodes([2], cameras=1)
        episode.actions[:] = ways[word]
        fakes.write_aloha_file(
            tmp_path / f"{number}.hdf5", episode, attrs={"task": wording.format(word)}
        )
    collate = OpenPiCollator(action_steps=2, width=4, tokenizer=MODEL, max_tokens=12)
    data = create("aloha", root=tmp_path, collate=collate, val_fraction=0, batch_size=40)
    torch.manual_seed(0)
    head = torch.nn.Linear(encoder.config.hidden_size, 8)
    optimizer = torch.optim.Adam(head.parameters(), 0.02)

    def policy(batch):
        mask = batch["tokenized_prompt_mask"]
        with torch.no_grad():
            states = encoder(batch["tokenized_prompt"].long(), mask.long()).last_hidden_state
        return head((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)).unflatten(
            1, (2, 4)
        )

    for batch in (batch for _ in range(40) for batch in data.train_dataloader()):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(policy(batch), batch["actions"]).backward()
        optimizer.step()
    data.processor().save("processor.json")
    runner = Runner(Processor.load("processor.json"), policy)
    live = {STATE: fakes.state(0, 0), "observation.images.0": fakes.frame(0, 0)}
    for word, way in ways.items():
        runner.reset()
        command = runner.step(live | {"task": f"move the block {word}"})
        assert max(ways.values(), key=command.dot) == way
