"""The ten-line program that comes with a CTranslate2 export, and the files that it reads."""

import io
import json
import runpy
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from smallforge.data.tokenization.tokenizer import Tokenizer
from smallforge.data.translation.language_tokens import Frame
from smallforge.inference.beam import barred_tokens, length_ratio
from smallforge.inference.translation import Search
from smallforge.publishing.card import code_block
from smallforge.publishing.export.stock import frames_of_run
from smallforge.runs.loading.assembly import Loaded
from smallforge.system.files import write_json, write_text

PROGRAMS = ("translate.py", "translate_back.py")
"""There is one for each direction that the run has."""
_TOKENS_PER_BATCH = 512

_PROGRAM = """\
import json, os, pathlib, sys, ctranslate2, {libraries}

folder = pathlib.Path(__file__).parent
source, target = {tokenizers}
translator = ctranslate2.Translator(str(folder), inter_threads=min(os.cpu_count(), 8), intra_threads=1)
options = json.loads((folder / "decoding.json").read_bytes())

lines = [line.strip() for line in open(0, encoding="utf-8-sig")]
batch = [{source_tokens} if line else [] for line in lines]
for tokens, result in zip(batch, translator.translate_batch(batch, {target_prefix}**options)):
    ids = [target.token_to_id(token) for token in result.hypotheses[0][: {length_limit}]]
    sys.stdout.buffer.write(" ".join(target.decode(ids).splitlines()).strip().encode() + b"\\n")
"""  # noqa: E501


def write_example(run: Loaded, folder: Path, *, has_start_token: bool) -> None:
    """`has_start_token` says that CTranslate2 feeds the decoder its first token by itself."""
    run.vocabulary.save(folder)
    if not run.vocabulary.tokenizer.pieces:
        write_text(folder / "source.json", _text_only(run.vocabulary.tokenizer))
    write_json(folder / "decoding.json", _options(run))
    for name, frame in zip(PROGRAMS, frames_of_run(run), strict=False):
        write_text(folder / name, _program(run, frame, has_start_token))


def run_example(program: Path, lines: list[str]) -> tuple[list[str], dict[str, Any]]:
    """Run a program on `lines` in this process. Returns its translations and its variables."""
    output = io.TextIOWrapper(written := io.BytesIO())
    with redirect_stdout(output):
        variables = runpy.run_path(str(program), {"open": lambda *_, **__: lines})
    return written.getvalue().decode().splitlines(), variables


def usage(run: Loaded, folder: Path) -> str:
    """The start of the model card."""
    forward, back = PROGRAMS
    libraries = " ".join(_libraries(run))
    other_way = f"`{back}` translates the other way. " * (folder / back).exists()
    return (
        f"```sh\npip install ctranslate2 {libraries}\npython {forward} < sentences.txt\n```\n\n"
        f"Give it one sentence a line. {other_way}`decoding.json` holds the settings that the "
        f"model was scored with. `{forward}` needs no torch, and this is all of it:\n\n"
        f"{code_block((folder / forward).read_text('utf-8'), 'python')}\n"
    )


def _libraries(run: Loaded) -> list[str]:
    return ["sentencepiece", "tokenizers"] if run.vocabulary.tokenizer.pieces else ["tokenizers"]


def _text_only(tokenizer: Tokenizer) -> str:
    """The tokenizer as the run reads sources with it: it adds no special token, and takes one
    that a sentence spells out as text."""
    stored = json.loads(tokenizer.backend.to_str())
    ordinary = [token for token in stored["added_tokens"] if not token["special"]]
    return json.dumps(stored | {"added_tokens": ordinary, "post_processor": None})


def _program(run: Loaded, frame: Frame, has_start_token: bool) -> str:
    """The prefix and the tokens are written as Python literals, since they are users' text."""
    source, target = run.vocabulary.tokenizer, run.vocabulary.output
    target_file = "target/tokenizer.json" if run.vocabulary.target else "tokenizer.json"
    load, text = "tokenizers.Tokenizer.from_file", f"{frame.prefix!r} + " * bool(frame.prefix)
    if source.pieces:
        tokenizers = 'sentencepiece.SentencePieceProcessor(f"{folder}/sentencepiece.model"), '
        tokenizers += f'{load}(f"{{folder}}/{target_file}")'
        encoded = f"source.encode({text}line, out_type=str)"
    else:
        tokenizers = f'map({load}, [f"{{folder}}/source.json", f"{{folder}}/{target_file}"])'
        encoded = f"source.encode({text}line).tokens"
    before, after = (_tokens(source, ids) for ids in (frame.before, frame.after))
    forced = _tokens(target, frame.start[has_start_token:])
    return _PROGRAM.format(
        libraries=", ".join(_libraries(run)),
        tokenizers=tokenizers,
        source_tokens=" + ".join(str(part) for part in (before, encoded, after) if part),
        target_prefix=f"[{forced}] * len(batch), " * bool(forced),
        length_limit=f"{length_ratio(run.vocabulary)} * len(tokens) + {10 + len(frame.start) - 1}",
    )


def _tokens(tokenizer: Tokenizer, ids: list[int]) -> list[str | None]:
    return list(map(tokenizer.backend.id_to_token, ids))


def _options(run: Loaded) -> dict[str, Any]:
    """The arguments of CTranslate2's `translate_batch`."""
    target = run.vocabulary.output
    barred = barred_tokens(run.vocabulary, target.vocab_size)
    return {
        "beam_size": run.record.call.beam or Search.beam,
        "length_penalty": Search.length_penalty,
        "suppress_sequences": [[target.spelled([index])] for index in barred],
        "min_decoding_length": 0,
        "max_decoding_length": run.settings.training.seq_len,
        "max_input_length": 0,  # by default CTranslate2 cuts a long line in silence
        "max_batch_size": _TOKENS_PER_BATCH,
        "batch_type": "tokens",
    }
