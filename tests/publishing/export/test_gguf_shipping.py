"""What a GGUF file carries of its run, and how it is quantised, scored and stopped."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import llama_programs
import psutil
import pytest
from gguf import GGUFReader
from helpers import TINY, write_rows
from tiny_families import save_family, template

import smallforge
from smallforge import InputError, SmallforgeError
from smallforge.data.chat.format import ChatFormat
from smallforge.data.rows.messages import Conversation
from smallforge.inference.sampling import Sampling
from smallforge.inference.schemas.llama_cpp import llama_cpp_schema
from smallforge.runs.call_settings import CallSettings
from smallforge.runs.folder import RunFolder

SYSTEM = 'Name the "animal".\nIt\'s {{ easy }} \\ café'
ANIMALS = ["cat", "dog", "bird"]
SCHEMA = {
    "type": "object",
    "properties": {"animal": {"enum": ANIMALS}},
    "required": ["animal"],
    "additionalProperties": False,
}


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture(scope="module", autouse=True)
def _installed():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", llama_programs.search_path())
        yield


@pytest.fixture(scope="module")
def animals(shared):
    """A run that is wide enough for 4-bit blocks, which hold 256 weights."""
    rows = [
        {
            "messages": [
                {"role": "system", "content": SYSTEM},
                user(f"{number} {animal}"),
                {"role": "assistant", "content": json.dumps({"animal": animal})},
            ]
        }
        for number in range(20)
        for animal in ANIMALS
    ]
    data, shape = (
        write_rows(shared / "animals.jsonl", rows),
        {"model.width": 256, "model.layers": 1},
    )
    options = {"tokenizer": "bpe:320", "seq_len": 64, "max_steps": 20, "batch_size": 4}
    done = smallforge.train(
        data, model="llama", set=shape, output_dir=shared / "animals", **options
    )
    folder = RunFolder(done.run_dir)
    record = folder.read_record()
    call = record.call.model_copy(update={"json_schema": SCHEMA, "temperature": 0.0})
    folder.write_record(record.model_copy(update={"call": call}))
    return folder.path


@pytest.fixture(scope="module")
def shipped(animals, shared, _installed):
    return smallforge.checked_export(animals, shared / "shipped" / "my model.gguf", dtype="q4_k_m")


def test_four_bits_are_quantised_with_the_runs_data_and_leave_only_their_files(shipped):
    reader = GGUFReader(shipped.path)
    assert {tensor.tensor_type.name for tensor in reader.tensors} == {"F32", "Q4_K", "Q6_K"}
    assert reader.fields["quantize.imatrix.entries_count"].contents() == 7
    assert str(shipped.path.parent).encode() not in shipped.path.read_bytes()
    names = {file.name for file in shipped.path.parent.iterdir()}
    assert names == {"my model.gguf", "Modelfile", "schema.json"}
    assert json.loads(shipped.schema.read_text()) == SCHEMA


@pytest.mark.parametrize(("dtype", "types"), [("q5_k_m", {"Q5_K", "Q6_K"}), ("q6_k", {"Q6_K"})])
def test_more_bits_make_a_larger_and_closer_file(animals, shipped, dtype, types):
    done = smallforge.checked_export(animals, "model.gguf", dtype=dtype)
    assert {tensor.tensor_type.name for tensor in GGUFReader(done.path).tensors} == {"F32", *types}
    assert done.size_bytes > shipped.size_bytes
    assert done.max_logit_difference < shipped.max_logit_difference


def test_a_width_that_fits_no_block_keeps_more_bits_in_its_sensitive_matrices(text):
    options = TINY | {"tokenizer": "byte", "set": {"model.width": 64, "model.layers": 2}}
    run = smallforge.train(text, model="llama", **options | {"max_steps": 1}).run_dir
    tensors = GGUFReader(smallforge.export(run, "model.gguf", dtype="q4_k_m")).tensors
    types = {tensor.name: tensor.tensor_type.name for tensor in tensors}
    assert types["blk.0.ffn_up.weight"] == "Q5_0"
    assert {types["blk.0.ffn_down.weight"], types["blk.0.attn_v.weight"]} <= {"Q6_K", "Q8_0"}


def test_the_file_and_its_modelfile_carry_the_call_settings(animals, shipped):
    written = shipped.modelfile.read_text()
    for line in ('FROM "./my model.gguf"', "PARAMETER temperature 0.0", "PARAMETER num_ctx 64"):
        assert f"{line}\n" in written
    assert r"Name the \x22animal\x22.\nIt's {{ easy }} \x5c café" in written
    chat = ChatFormat(smallforge.load(animals).tokenizer)
    with llama_programs.server(shipped.path) as address:
        defaults = llama_programs.ask(address, "props")["default_generation_settings"]
        assert (defaults["params"]["temperature"], defaults["n_ctx"]) == (0, 64)
        other = {"role": "system", "content": "Be brief."}
        for given, system in (([], other | {"content": SYSTEM}), ([other], other)):
            text = llama_programs.ask(address, "apply-template", messages=[*given, user("a cat")])
            ids = llama_programs.ask(address, "tokenize", content=text["prompt"], add_special=True)
            assert ids["tokens"] == chat.prompt([system, user("a cat")])


def test_eval_scores_the_file_against_its_run_and_stops_the_server(animals, shipped, cli):
    scores = cli("eval", shipped.path, "--answers", against=animals, json=True).json
    assert scores["valid_json"] == 1
    assert scores["exact_match"] == scores["against"]["exact_match"]
    assert scores["loss"] == pytest.approx(scores["against"]["loss"], abs=0.05)
    assert scores["loss"] != scores["against"]["loss"]
    assert scores["verdict"] == "inconclusive"
    assert not servers_under(psutil.Process())


def test_labels_and_their_probabilities_are_those_of_the_run(animals, shipped):
    found = []
    for name in (animals, shipped.path):
        model = smallforge.load(name)
        labels = [json.dumps({"animal": "dog"}), "a\\b"]
        model.call = model.call.model_copy(update={"json_schema": None, "labels": labels})
        asked = [Conversation([user("7 cat")])]
        found += model.conversation().answer_with_probabilities(asked, Sampling(20, temperature=0))
    (own, own_probability), (served, probability) = found
    assert served.text == own.text == labels[0]
    assert probability == pytest.approx(own_probability, rel=0.25)


@pytest.mark.parametrize("key_orders", [{}, {"": [list("abc"), list("cba")]}])
def test_llama_cpp_writes_keys_of_free_order_in_several_orders_and_no_others(shipped, key_orders):
    values = {"id": {"const": 1}, "a": {"const": 2}, "b": {"const": 3}, "c": {"const": 4}}
    schema = SCHEMA | {"properties": values, "required": ["id"], "x-any-order": ["a", "b", "c"]}
    schema = llama_cpp_schema(CallSettings(json_schema=schema, key_orders=key_orders))
    request = {"prompt": [5], "json_schema": schema, "temperature": 100}
    with llama_programs.server(shipped.path) as address:
        replies = [llama_programs.ask(address, "completion", seed=n, **request) for n in range(40)]
    ended = (each["content"] for each in replies if each["stop_type"] == "eos")
    answers = [json.loads(each, object_pairs_hook=list) for each in ended]
    assert all(values[key] == {"const": value} for each in answers for key, value in each)
    assert all(each[0] == ("id", 1) for each in answers)
    assert {each[1:] == sorted(each[1:]) for each in answers} == {True, False}
    assert not key_orders or all(len(dict(each)) == len(each) for each in answers)


def test_the_schemas_grammar_fits_in_what_ollama_keeps_of_it(shipped):
    keys = [f"a_field_number_{n}" for n in range(12)]
    schema = SCHEMA | {"properties": {key: {"type": "string"} for key in keys}, "required": []}
    orders = {"": [keys[at:] + keys[:at] for at in range(12)]}
    call = CallSettings(json_schema=schema | {"x-any-order": keys}, key_orders=orders)
    schema = llama_cpp_schema(call)
    with llama_programs.server(shipped.path) as address:
        reply = llama_programs.ask(
            address, "completion", prompt=[5], n_predict=1, json_schema=schema
        )
    grammar = reply["generation_settings"]["grammar"]
    assert 32_768 < len(grammar) < 4 * len(json.dumps(schema, separators=(",", ":")))


@pytest.mark.parametrize(("task", "beside"), [("labels", "grammar"), ("fields", "schema")])
def test_a_file_is_scored_and_predicts_on_its_runs_task(animals, cli, task, beside):
    rows = [
        {
            "prompt": f"{n} {a}",
            "completion": a if task == "labels" else json.dumps({"is": f"a {a}"}),
        }
        for n in range(20)
        for a in ANIMALS
    ]
    data = write_rows(Path("rows.jsonl"), rows)
    run = smallforge.finetune(animals, data, task=task, max_steps=4, batch_size=4).run_dir
    assert "dog" in getattr(smallforge.checked_export(run, "model.gguf"), beside).read_text()
    scores = cli("eval", "model.gguf", against=run, json=True).json
    assert scores["macro_f1"] == scores["against"]["macro_f1"]
    Path("new.csv").write_text("prompt\n3 dog\n")
    served, own = (cli("predict", model, input="new.csv").json for model in ("model.gguf", run))
    assert served == own | {"confidence": pytest.approx(own["confidence"], abs=0.02)}


def servers_under(process):
    return [each for each in process.children(recursive=True) if each.name() == "llama-server"]


@pytest.mark.skipif(os.name == "nt", reason="Windows has no process groups to signal.")
@pytest.mark.parametrize("stop", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_the_server_ends_with_the_process_that_started_it(shipped, stop):
    script = (
        "import signal, sys, time; from pathlib import Path\n"
        "from smallforge.system.llama_cpp import serving\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "with serving(Path(sys.argv[1]), ['-t', 1]): print(flush=True); time.sleep(60)"
    )
    command = [sys.executable, "-c", script, shipped.path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        process.stdout.readline()
        [server] = servers_under(psutil.Process(process.pid))
        assert {each.laddr.ip for each in server.net_connections()} == {"127.0.0.1"}
        os.killpg(process.pid, getattr(signal, stop))
    server.wait(timeout=30)


def test_what_cannot_be_run_is_refused_with_a_remedy(animals, shipped, monkeypatch):
    whole = shipped.path.read_bytes()
    for content, message in (
        (b"words", "is no GGUF file"),
        (whole[: len(whole) // 2], "is damaged"),
        (whole.replace(b"smallforge.call", b"otherforge.call"), "Export its run again"),
    ):
        Path("bad.gguf").write_bytes(content)
        with pytest.raises(InputError, match=message):
            smallforge.load("bad.gguf")
    Path("bad.gguf").write_bytes(whole.replace(b"ffn_down", b"ffn_town"))
    with pytest.raises(SmallforgeError, match=r"llama-server failed.*ffn_down"):
        smallforge.load("bad.gguf").chat("a cat")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InputError, match=r"conda install.*q8_0 works without"):
        smallforge.export(animals, "new.gguf", dtype="q6_k")
    with pytest.raises(InputError, match="llama-server is not on the PATH"):
        smallforge.load(shipped.path)


def test_a_start_token_that_training_never_had_is_not_added(chats, caplog):
    base = save_family("lfm2", Path("base"))  # Its tokenizer starts each text with a token.
    (base / "chat_template.jinja").write_text(template("<|im_start|>ROLE\n", "<|im_end|>\n"))
    run = smallforge.finetune(base, chats, max_steps=1, batch_size=2, seq_len=96).run_dir
    fields = GGUFReader(smallforge.export(run, "model.gguf")).fields
    assert fields["tokenizer.ggml.add_bos_token"].contents() is False
    assert fields["lfm2.context_length"].contents() == 96
    assert "otherwise than training did" not in caplog.text
    assert "not to GGUF" not in caplog.text


def test_the_check_notices_a_prompt_that_llama_cpp_reads_otherwise(animals, monkeypatch, caplog):
    place = "smallforge.publishing.export.gguf.tokenizer.with_default_system"
    monkeypatch.setattr(place, lambda source, system: source)
    smallforge.export(animals, "model.gguf")
    assert "otherwise than training did" in caplog.text


def test_the_ngram_model_stays_behind_and_both_losses_are_given(text):
    options = TINY | {"tokenizer": "byte", "max_steps": 10, "ngram_model": True}
    run = smallforge.train(text, model="llama", **options)
    done = smallforge.checked_export(run.run_dir, "model.gguf")
    assert done.loss_with_ngram_model == pytest.approx(run.val_loss, abs=1e-3)
    assert done.loss_without_ngram_model > run.val_loss + 0.1
    shipped = smallforge.load("model.gguf")
    scores = shipped.evaluate(against=run.run_dir)
    assert scores["loss"] == pytest.approx(done.loss_without_ngram_model, abs=0.01)
    assert scores["difference"] == pytest.approx(scores["loss"] - run.val_loss, abs=1e-3)
    assert len(shipped.complete("the cat " * 20, max_new_tokens=3, seed=0).token_ids) == 3


def test_a_run_without_a_gguf_export_says_so_before_it_trains(text, cli):
    said = cli("train", dataset=text, max_steps=1, **TINY).err
    [line] = [line for line in said.splitlines() if "GGUF" in line]
    assert "--model llama --tokenizer bpe" in line
    assert line.startswith("Export  ") and said.splitlines()[5] == line
    assert said.index(line) < said.index("validation loss")
    assert "--model llama" in cli("train", "--dry-run", dataset=text, **TINY).err
