import json
import random
from pathlib import Path

import pytest
import torch
from helpers import LANGUAGE_MODELS, random_model
from torch import nn

import smallforge
from smallforge.config.settings import DataSettings
from smallforge.data.readers.prompts import read_prompts
from smallforge.data.tokenization.tokenizer import Tokenizer
from smallforge.inference.decoding import complete, complete_many
from smallforge.inference.sampling import Sampling
from smallforge.layers.cache import Cache
from smallforge.models.custom.custom_model import CustomModel
from smallforge.models.huggingface.pretrained import from_description

SHAPE = {"vocab_size": 23, "hidden_size": 16, "num_hidden_layers": 2, "initializer_range": 0.5}
HEADS = {"num_attention_heads": 2, "max_position_embeddings": 64}
OUTSIDE = {
    "gpt2": SHAPE | HEADS,
    "mamba": SHAPE | {"state_size": 4},
    "mistral": SHAPE
    | HEADS
    | {"num_key_value_heads": 1, "intermediate_size": 8, "sliding_window": 6},
}


class Recurrent(nn.Module):
    """Its state has the batch second, so it could not be cut by rows."""

    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(23, 16), nn.Linear(16, 23)
        self.gru = nn.GRU(16, 16, batch_first=True)

    def forward(self, ids, state=None):
        x, state = self.gru(self.tokens(ids), state)
        return self.head(x), state


class Stateless(Recurrent):
    def forward(self, ids):
        return super().forward(ids)[0]


def build(name):
    torch.manual_seed(0)
    if isinstance(name, type):
        return CustomModel(name(), 23, 64, translates=False).eval()
    if name == "counting":
        return random_model("gpt", count_order=3, count_rows=64, recall=64)
    if name.startswith("hub-"):
        return from_description({"model_type": name[4:], **OUTSIDE[name[4:]]}, 0).eval()
    return random_model(name, **{"ngram_order": 3} if name == "gpt" else {})


@pytest.mark.parametrize(
    "name",
    [*LANGUAGE_MODELS, "counting", "hub-gpt2", "hub-mamba", "hub-mistral", Recurrent, Stateless],
)
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_batch_gives_what_each_prompt_gives_alone(name, temperature):
    model, tokenizer, rng = build(name), Tokenizer.of_ids(23), random.Random(0)
    lengths = (1, 0, 4, 4, 9, 55, 58, 70)  # the last three go past the context
    prompts = [[5, 6, 7, *rng.choices(range(23), k=length)] for length in lengths]
    stop = [
        complete(model, tokenizer, prompts[0], Sampling(4, temperature, seed=7), []).token_ids[3]
    ]
    alone = [
        complete(model, tokenizer, prompt, Sampling(10, temperature, seed=7 + number), stop)
        for number, prompt in enumerate(prompts)
    ]
    assert (
        complete_many(model, tokenizer, prompts, Sampling(10, temperature, seed=7), stop, 5)
        == alone
    )
    assert alone[0].finish_reason == "stop"


@pytest.mark.parametrize("name", OUTSIDE)
def test_a_library_model_goes_on_from_its_own_cache(name):
    model, ids, cache = build(f"hub-{name}"), torch.arange(20).view(2, 10), Cache()
    pieces = [model(piece, cache).logits for piece in ids.split([4, 1, 5], dim=1)]
    torch.testing.assert_close(torch.cat(pieces, 1), model.core(ids).logits, atol=1e-4, rtol=1e-4)
    assert cache.foreign is not None


def test_a_shared_beginning_is_read_once_and_nothing_is_padded():
    model, read = random_model("gpt"), []
    model.embedding.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].numel()))
    prompts = [[1] * 20 + [number] * number for number in (2, 3, 4)]
    complete_many(model, Tokenizer.of_ids(23), prompts, Sampling(5, 0), [])
    assert sum(read) == 20 + (2 + 3 + 4) + 3 * 4


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_input_gives_a_json_line_for_each_prompt_in_order(trained, cli, command):
    prompts, greedy = ["the old cat", "a", "", "red dog"], {"temperature": 0, "max_new_tokens": 6}
    Path("prompts.txt").write_text("\n".join(prompts) + "\n\n")
    method = getattr(smallforge.load(trained), command)
    if command == "chat":  # the markers of a template need more than this run's characters
        trained = smallforge.finetune(trained, prompts_as_rows(), max_steps=2).run_dir
        method = smallforge.load(trained).chat
    lines = cli(command, trained, input="prompts.txt", **greedy).out.splitlines()
    texts = [json.loads(line)["text"] for line in lines]
    assert texts == [method(prompt, **greedy) for prompt in prompts] == method(prompts, **greedy)
    assert cli(command, trained, input="prompts.txt", prompt="a").status == 2


def prompts_as_rows():
    return [{"prompt": "a" * n, "completion": "red"} for n in range(1, 9)]


@pytest.mark.parametrize(
    ("name", "content", "column"),
    [
        ("a.txt", "\ufeffone, two\r\nthree\r\n", None),
        ("a.csv", "Requests\n\nID;Prompt;Completion\n1;one, two;x\n;;\n2;three;y\n", None),
        ("a.tsv", "id\tQuestion\n1\tone, two\n2\tthree\n", "question"),
        ("a.json", '["one, two", {"instruction": "three", "output": "x"}]', None),
        (
            "a.jsonl",
            '{"text": "one, two"}\n\n{"messages": [{"role": "user", "content": "three"}, '
            '{"role": "assistant", "content": "x"}]}\n',
            None,
        ),
    ],
)
def test_prompts_are_read_from_lines_and_tables_without_their_answers(name, content, column):
    Path(name).write_bytes(content.encode())
    found = read_prompts(Path(name), DataSettings(prompt_column=column))
    assert [each.messages for each in found] == [
        [{"role": "user", "content": text}] for text in ("one, two", "three")
    ]


def test_a_table_without_prompts_names_its_columns():
    Path("a.csv").write_text("id,topic\n1,why\n")
    with pytest.raises(smallforge.InputError, match=r"id, topic.*--prompt-column"):
        read_prompts(Path("a.csv"), DataSettings())
