"""The VLA collators with a tokenizer or a processor. Those are real classes with small vocabularies."""

import json
import string
from pathlib import Path

import fakes
import numpy as np
import pytest
import torch
from helpers import all_samples, assert_same, everything

from robofeed.cli.tools import parse, tool_parser
from robofeed.collate import Gr00tCollator, OpenPiCollator, OpenVlaCollator
from robofeed.datamodules import MixtureDataModule, create, detect
from robofeed.episodes import ACTION, STATE, DatasetError
from robofeed.transforms import Processor, Runner

transformers = pytest.importorskip("transformers")

TASKS = ["Stack, THEN stop.", "wipe"]
ROADS = [{}, {"device": "cpu"}, {"images_on_device": True}]
ROADS += [{"device": "cuda"}] * torch.cuda.is_available()
TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }} {% for part in turn.content %}"
    "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{% endif %}"
)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """As in OpenVLA's, the last 256 tokens are single rare letters, and the pad token lies beyond."""
    letters = [*"▁\n", *string.ascii_letters, *string.digits, *string.punctuation]
    tokens = ["<unk>", "<s>", "</s>", *letters, "▁t", "▁to", *map(chr, range(0x4E00, 0x4F00))]
    vocabulary = {token: place for place, token in enumerate(tokens)}
    tokenizer = transformers.LlamaTokenizer(
        vocab=vocabulary, merges=[("▁", "t"), ("▁t", "o")], add_bos_token=True
    )
    tokenizer.add_special_tokens({"pad_token": "<PAD>"})
    tokenizer.save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    # OpenVLA's folder names code of its own, which its tokenizer does not need.
    config = {"model_type": "openvla", "auto_map": {"AutoConfig": "own.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text("raise SystemExit('The code of a model was run.')")
    return str(folder)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    special = ["im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad"]
    tokens = ["<|endoftext|>", "Ġ", *string.ascii_lowercase, *string.digits]
    tokenizer = transformers.Qwen2Tokenizer(vocab={t: i for i, t in enumerate(tokens)}, merges=[])
    tokenizer.add_tokens([f"<|{name}|>" for name in special], special_tokens=True)
    images = transformers.Qwen2VLImageProcessor(
        patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3
    )
    videos = transformers.Qwen3VLVideoProcessor()
    processor = transformers.Qwen3VLProcessor(images, tokenizer, videos, chat_template=TEMPLATE)
    processor.save_pretrained(folder := tmp_path_factory.mktemp("qwen"))
    return str(folder)


def tokenizer_in(folder):
    return transformers.LlamaTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for number, episode in enumerate(fakes.episodes([4, 3])):
        fakes.write_aloha_file(folder / f"{number}.hdf5", episode, attrs={"task": TASKS[number]})
    return folder


def one_batch(root, collate, **options):
    data = create("aloha", root=root, collate=collate, val_fraction=0, **options)
    (batch,) = data.predict_dataloader()
    batch = data.finish_batch(batch) if "images_on_device" in options else batch
    return {key: own.cpu() if torch.is_tensor(own) else own for key, own in batch.items()}


def oft_tokens(tokenizer, prompts, chunks, length=0):
    """By way of text, as the model's own training: the bins become letters of the answer."""
    edges, rows = np.linspace(-1, 1, 256).tolist(), []
    for prompt, chunk in zip(prompts, chunks, strict=True):
        bins = [sum(edge <= max(value, -1) for edge in edges) for value in chunk.flatten().tolist()]
        answer = tokenizer.decode([tokenizer.vocab_size - own for own in bins])
        rows.append(tokenizer(f"{prompt}{answer}</s>").input_ids)
    length, taught = length or max(map(len, rows)), chunks[0].numel() + 1
    ids = torch.tensor([row + [tokenizer.pad_token_id] * (length - len(row)) for row in rows])
    labels = torch.full_like(ids, -100)
    for own, row in zip(labels, rows, strict=True):
        own[len(row) - taught : len(row)] = torch.tensor(row[-taught:])
    return {"input_ids": ids, "attention_mask": ids != tokenizer.pad_token_id, "labels": labels}


def pi05_text(task, state):
    bins = [sum(-1 + edge / 128 <= value for edge in range(256)) - 1 for value in state.tolist()]
    return f"Task: {task}, State: {' '.join(map(str, bins))};\nAction: "


def with_backbone_inputs(folder, plain):
    """What the processor makes of a batch without it, with the chat spelled out."""
    processor = transformers.AutoProcessor.from_pretrained(folder)
    processor.tokenizer.padding_side = "left"
    rest = dict(plain)
    video, texts = rest.pop("video"), rest.pop("language")
    pictures = "<|vision_start|><|image_pad|><|vision_end|>" * video.shape[2]
    chats = [f"<|im_start|>user {pictures}{text}<|im_end|>" for text in texts]
    frames = [frame.numpy() for sample in video for frame in sample[0]]
    return rest | dict(processor(text=chats, images=frames, padding=True, return_tensors="pt"))


@pytest.mark.parametrize("road", ROADS)
@pytest.mark.parametrize("length", [None, 90])
def test_ofts_tokens(root, llama, road, length):
    plain = one_batch(root, OpenVlaCollator(2), **road)
    batch = one_batch(root, OpenVlaCollator(2, tokenizer=llama, max_tokens=length), **road)
    tokens = oft_tokens(tokenizer_in(llama), plain["prompt"], plain["actions"], length)
    assert_same(batch, plain | tokens)
    assert batch["attention_mask"][:, -1].tolist() == [not length] * 3 + [False] * 2


def test_ofts_bins_at_and_beside_every_edge(tmp_path, llama):
    edges = np.linspace(-1, 1, 256).astype(np.float32)
    values = [-7, 7, *edges, *np.nextafter(edges, -2), *np.nextafter(edges, 2)]
    (episode,) = fakes.episodes([2], cameras=1)
    episode.actions = np.float32(values).reshape(2, -1)
    fakes.write_aloha_file(tmp_path / "0.hdf5", episode, attrs={"task": "wipe"})
    tokenizer = tokenizer_in(llama)
    batch = one_batch(tmp_path, OpenVlaCollator(2, tokenizer=tokenizer), normalize={})
    assert_same(batch, batch | oft_tokens(tokenizer, batch["prompt"], batch["actions"]))
    taught = batch["labels"][batch["labels"] != -100].tolist()
    size = tokenizer.vocab_size
    assert (taught[:2], taught[-1], len(taught)) == ([size - 1, size - 256], 2, 771)


@pytest.mark.parametrize("road", [*ROADS, {"image_dtype": "float32"}])
def test_gr00ts_backbone_inputs(root, qwen, road):
    plain = one_batch(root, Gr00tCollator(2), **{} if "image_dtype" in road else road)
    processor = transformers.AutoProcessor.from_pretrained(qwen)
    batch = one_batch(root, Gr00tCollator(2, processor=processor), **road)
    assert_same(batch, with_backbone_inputs(qwen, plain))
    assert batch["attention_mask"][:, 0].tolist() == [1] * 4 + [0] * 3
    assert batch["image_grid_thw"].tolist() == [[1, 16, 16]] * 14
    assert batch["pixel_values"].shape == (14 * 256, 1536)
    assert processor.tokenizer.padding_side == "right"


def test_a_qwen3_vl_model_takes_gr00ts_batch(root, qwen):
    processor = transformers.AutoProcessor.from_pretrained(qwen)
    small = {"hidden_size": 16, "intermediate_size": 16}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    text = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    text |= {"head_dim": 8, "vocab_size": len(processor.tokenizer), "rope_parameters": rope}
    vision = {"depth": 1, "num_heads": 2, "out_hidden_size": 16, "deepstack_visual_indexes": [0]}
    config = transformers.Qwen3VLConfig(
        text_config=small | text,
        vision_config=small | vision,
        image_token_id=processor.image_token_id,
    )
    batch = one_batch(root, Gr00tCollator(2, processor=qwen))
    inputs = {key: batch[key] for key in batch.keys() & set(processor.model_input_names)}
    states = transformers.Qwen3VLModel(config)(**inputs).last_hidden_state
    assert states.shape == (*batch["input_ids"].shape, 16)


@pytest.mark.parametrize("road", ROADS[:2])
def test_pi05s_prompt_holds_the_state_without_its_padding(root, road):
    collate = OpenPiCollator(tokenizer=lambda text: list(text.encode()), state_bins=256)

    def texts(batch):
        rows = zip(batch["tokenized_prompt"], batch["tokenized_prompt_mask"], strict=True)
        return [bytes(ids[is_real].tolist()).decode() for ids, is_real in rows]

    batch = one_batch(root, collate, **road)
    assert texts(batch) == list(map(pi05_text, batch["prompt"], batch["state"][:, :3]))
    assert batch["tokenized_prompt"].shape == (7, 200)
    assert_same(batch["state"], one_batch(root, collate, normalize={STATE: "quantile"})["state"])
    raw = one_batch(root, collate, normalize={}, keys={STATE: "action"}, **road)
    assert texts(raw)[4] == "Task: wipe, State: 0 192;\nAction: "


def collator(name, llama, qwen):
    return {
        "pi0.5": OpenPiCollator(None, 2, tokenizer=llama, state_bins=256),
        "gr00t": Gr00tCollator(2, processor=qwen),
        "openvla": OpenVlaCollator(2, tokenizer=llama),
    }[name]


@pytest.mark.parametrize("name", ["pi0.5", "gr00t", "openvla"])
def test_replay(root, llama, qwen, name):
    options = {"normalize": {STATE: "min_max", ACTION: "min_max"}, "val_fraction": 0}
    data = create("aloha", root=root, collate=collator(name, llama, qwen), batch_size=1, **options)
    batches, key = iter(data.predict_dataloader()), "action" if name == "gr00t" else "actions"

    def policy(seen):
        trained = next(batches)
        chunk = trained.pop(key)
        if name == "openvla":  # The model blanks the action tokens, and needs only their places.
            zeros = torch.zeros_like(chunk)
            trained |= oft_tokens(tokenizer_in(llama), trained["prompt"], zeros)
        assert_same(seen, trained | {k: seen[k] for k in trained.keys() & {"action_mask"}})
        return chunk

    data.processor().save("processor.json")
    runner, episode = Runner(Processor.load("processor.json"), policy, 1), data.episode("0.hdf5")
    for step in range(3):
        live = {own: episode[own][step] for own in (STATE, *data.data.cameras)}
        command = runner.step(live | {"task": TASKS[0]})
        np.testing.assert_allclose(command, fakes.action(0, step), atol=1e-5)


@pytest.mark.parametrize("name", ["pi0.5", "gr00t", "openvla"])
def test_a_worker_gives_the_same_batches(root, llama, qwen, name):
    collate = collator(name, llama, qwen)
    assert_same(one_batch(root, collate, num_workers=1), one_batch(root, collate))


def halves(root):
    return {name: create("aloha", root=root, include=[f"{name}.hdf5"]) for name in "01"}


def test_tokens_of_one_length_join_in_a_mixtures_batch(root, llama):
    collate = OpenVlaCollator(2, tokenizer=llama, max_tokens=90)
    data = MixtureDataModule(halves(root), collate=collate, val_fraction=0)
    batch = everything(data.train_dataloader())
    assert_same(
        batch, batch | oft_tokens(tokenizer_in(llama), batch["prompt"], batch["actions"], 90)
    )
    assert (set(batch["dataset_index"].tolist()), collate.why_batches_cannot_join) == ({0, 1}, None)


@pytest.mark.parametrize("name", ["gr00t", "openvla"])
def test_other_batches_need_their_datasets_kept_apart(root, llama, qwen, name):
    collate = collator(name, llama, qwen)
    with pytest.raises(DatasetError, match="the collator's `.*`, or set mix_batches=False"):
        MixtureDataModule(halves(root), collate=collate, pad=True).train_dataloader()
    options = {"collate": collate, "val_fraction": 0, "normalize": {}}
    data = MixtureDataModule(halves(root), mix_batches=False, **options)
    for own, batch in zip("01", data.predict_dataloader(), strict=True):
        del batch["dataset_index"]
        assert_same(batch, all_samples("aloha", root, include=[f"{own}.hdf5"], **options))


def test_wrong_tokenizers_and_processors_are_refused(root, llama, qwen):
    config = {"processor_class": "Own", "auto_map": {"AutoProcessor": "own.Own"}}
    Path("coded").mkdir()
    Path("coded/processor_config.json").write_text(json.dumps(config))
    Path("coded/own.py").write_text("raise SystemExit('The code of a model was run.')")
    for collate, message in [
        (OpenVlaCollator(2, tokenizer=list), "an end and a pad token, found vocab_size=None"),
        (OpenVlaCollator(2, tokenizer=qwen), "over 256 tokens, .* found vocab_size=38"),
        (OpenVlaCollator(2, tokenizer=llama, max_tokens=9), "up to 9 tokens, found .* Raise `max"),
        (Gr00tCollator(processor=tokenizer_in(llama)), "found a LlamaTokenizer without image_proc"),
        (Gr00tCollator(processor="coded"), "processor: expected .* found 'coded': .*custom code"),
    ]:
        with pytest.raises(DatasetError, match=message):
            one_batch(root, collate)
    with pytest.raises(DatasetError, match="state_bins: expected a tokenizer"):
        OpenPiCollator(state_bins=256)


@pytest.mark.parametrize(
    "sample", ["rlds-bridge-octo", "lerobot-v30-cosmos-droid", "lerobot-v20-gr00t-picknplace"]
)
@pytest.mark.parametrize("config", ["pi0", "pi0.5", "gr00t", "openvla_oft"])
def test_the_shipped_configs_give_their_models_tokens_from_real_data(
    reference, llama, qwen, config, sample
):
    root = reference / "samples" / sample
    flags = [config.removesuffix(".5"), "--data", detect(root), f"--data.root={root}"]
    if "gr00t" in sample and "pi0" in config:  # This robot has 44 joints, and pi0 room for 32.
        keys = {name: f"{name}[*_arm, *_hand]" for name in (STATE, ACTION)}
        flags += [f"--data.keys={json.dumps(keys)}"]

    def first_batch(**options):
        own = [f"--data.collate.{name}={value}" for name, value in options.items()]
        _, data = parse(tool_parser("inspect", ""), [*flags, "--data.batch_size=2", *own])
        return data, next(iter(data.train_dataloader()))

    if config == "gr00t":
        (_, batch), (_, plain) = first_batch(processor=qwen), first_batch()
        assert_same(batch, with_backbone_inputs(qwen, plain))
    elif config == "openvla_oft":
        _, batch = first_batch(tokenizer=llama)
        tokens = oft_tokens(tokenizer_in(llama), batch["prompt"], batch["actions"])
        assert_same(batch, batch | tokens)
    else:
        bins = {"state_bins": 256} if config == "pi0.5" else {}
        data, batch = first_batch(tokenizer=llama, max_tokens=400, **bins)
        states = batch["state"][:, : data.data.features[STATE].size]
        for row, (task, state) in enumerate(zip(batch["prompt"], states, strict=True)):
            task = task.strip().replace("_", " ")
            ids = tokenizer_in(llama)(pi05_text(task, state) if bins else f"{task}\n").input_ids
            assert batch["tokenized_prompt"][row].tolist() == ids + [0] * (400 - len(ids))
