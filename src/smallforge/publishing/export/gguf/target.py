"""The target for a GGUF file, which llama.cpp and Ollama load."""

import json
import shutil
import tempfile
from contextlib import closing
from pathlib import Path

import torch
from torch import Tensor

from smallforge.data.chat.format import ChatFormat
from smallforge.data.rows.messages import Conversation
from smallforge.data.tokenization.vocabulary import Vocabulary
from smallforge.inference.schemas.llama_cpp import labels_gbnf, llama_cpp_schema
from smallforge.models.served import EXACT
from smallforge.publishing.export.gguf import quantize, writer
from smallforge.publishing.export.gguf.calling import context_of, start_ids
from smallforge.publishing.export.gguf.families import FAMILIES
from smallforge.publishing.export.gguf.fitness import refuse_unfit
from smallforge.publishing.export.gguf.modelfile import modelfile
from smallforge.publishing.export.gguf.tokenizer import splittable
from smallforge.publishing.export.samples import real_prompt
from smallforge.publishing.export.target import Target, Verified
from smallforge.publishing.export.verification import (
    SAMPLE,
    compare_logits,
    failure,
    loading_back,
    sample_length,
)
from smallforge.runs.folder import RunFolder
from smallforge.runs.loading.assembly import Loaded
from smallforge.runs.loading.gguf_files import open_gguf
from smallforge.system.console import log
from smallforge.system.errors import InputError
from smallforge.system.files import release, reserve
from smallforge.system.llama_cpp import Server, find_program, run_program


class GgufFile(Target):
    name = "gguf"
    description = "GGUF file"
    dtypes = (*writer.DTYPES, *quantize.K_QUANTS)
    suffix = ".gguf"

    def refuse(self, run: RunFolder) -> None:
        refuse_unfit(run, Vocabulary.load(run.path).tokenizer)
        if self.dtype in quantize.K_QUANTS:
            quantize.refuse_without_llama_cpp(self.dtype)

    def side_files(self, run: Loaded) -> dict[str, tuple[Path, str]]:
        files = {}
        if schema := run.record.call.json_schema:
            shipped = llama_cpp_schema(run.record.call)
            text = json.dumps(shipped, indent=2, ensure_ascii=False) + "\n"
            files["schema"] = self._beside("schema.json", text)
        if labels := run.record.call.labels:
            files["grammar"] = self._beside("labels.gbnf", labels_gbnf(labels))
        text = modelfile(run, self.destination.name, files["schema"][0].name if schema else None)
        return {"modelfile": self._beside("Modelfile", text)} | files

    def _beside(self, name: str, text: str) -> tuple[Path, str]:
        """`name` in the file's folder, or `MODEL.name` if another model has taken that."""
        places = (self.destination.with_name(name), self.destination.with_suffix(f".{name}"))
        for place in places:
            if not place.exists() or (place.is_file() and place.read_bytes() == text.encode()):
                return place, text
        raise InputError(f"{places[0]} and {places[1]} exist already. Choose a new name or folder.")

    def write(self, run: Loaded, path: Path) -> None:
        if (context := context_of(run)) < run.settings.training.seq_len:
            log.warning("llama.cpp can follow this model for %d tokens, and no further.", context)
        if self.dtype not in quantize.K_QUANTS:
            self._config = writer.write_gguf(run, path, self.dtype, self.destination.stem)
            return
        scratch = reserve(path.parent)  # A temporary folder may be too small for a model.
        try:
            scratch.mkdir()
            source = scratch / "model.gguf"
            self._config = writer.write_gguf(run, source, "f32", self.destination.stem)
            importance = quantize.importance_matrix(run, source)
            quantize.quantize(source, path, self.dtype, importance, self._config.hidden_size)
        finally:
            release(scratch)

    def verify(self, run: Loaded, path: Path) -> Verified:
        tokenizer, longest = run.vocabulary.tokenizer, min(sample_length(run), context_of(run))
        sample = splittable(tokenizer, SAMPLE)
        for text in (sample[:end] for end in range(len(sample), 0, -1)):
            expected = start_ids(run) + tokenizer.encode(text)
            # llama-results runs out of its own buffer unless the ids fill whole 16 bytes.
            if len(expected) <= max(longest, 4) and len(expected) % 4 == 0:
                break
        ids = torch.tensor([expected])
        if program := shutil.which("llama-results"):
            with loading_back(reader := "llama.cpp", path):
                token_ids, logits = _run_llama_cpp(program, path, text)
            if token_ids != expected:
                raise failure("llama.cpp reads a sample text as other tokens than the run does")
        else:
            reader, logits = "transformers", self._logits_in_transformers(path, ids)
        difference = compare_logits(run, ids, logits, self.dtype)
        if shutil.which("llama-server"):
            difference = max(difference, self._verify_in_server(run, path))
        return Verified(reader, difference)

    def _logits_in_transformers(self, path: Path, ids: Tensor) -> Tensor:
        from transformers import AutoModelForCausalLM

        if not FAMILIES[self._config.model_type].read_by_transformers:
            find_program("llama-results", f"Checking a {self._config.model_type} model")
        log.info("llama.cpp's llama-results is not on the PATH, so only the weights are checked.")
        with loading_back("transformers", path):
            model = AutoModelForCausalLM.from_pretrained(
                path.parent, gguf_file=path.name, config=self._config, dtype=torch.float32
            )
            logits: Tensor = model(ids).logits[0]
        return logits

    def _verify_in_server(self, run: Loaded, path: Path) -> float:
        """Give llama-server a real prompt of the task, and compare its tokens and its logits."""
        if (prompt := real_prompt(run)) is None:
            log.info("The run's data is not at hand, so only a sample text is checked.")
            return 0.0
        with loading_back("llama.cpp", path), closing(open_gguf(path).model) as model:
            model.flags = EXACT
            expected, found = _tokens_of(prompt, run, model.server)
            ids = torch.tensor([expected[: model.context]])
            logits = model(ids).logits[0]
        if found != expected:
            pairs = enumerate(zip(found, expected, strict=False))
            at = next((n for n, (a, b) in pairs if a != b), min(len(found), len(expected)))
            spelled = run.vocabulary.tokenizer.spelled
            log.warning(
                "llama-server reads the first prompt of the data otherwise than training did, so "
                "it may answer otherwise. From token %d it has %r, where training had %r.",
                *(at + 1, spelled(found[at : at + 8]), spelled(expected[at : at + 8])),
            )
        return compare_logits(run, ids, logits, self.dtype)


def _tokens_of(
    prompt: Conversation | str, run: Loaded, server: Server
) -> tuple[list[int], list[int]]:
    """The ids that the run makes of a prompt, and those that the server does."""
    tokenizer, system = run.vocabulary.tokenizer, run.record.call.system
    if isinstance(prompt, str):
        text, expected = prompt, start_ids(run) + tokenizer.encode(prompt, markers=True)
    else:
        # The file has to supply the run's system message by itself.
        own = [{"role": "system", "content": system}] if system else []
        messages = [m for m in prompt.messages if not (system and m["role"] == "system")]
        expected = ChatFormat(tokenizer).prompt(own + messages, prompt.tools)
        text = server.ask("apply-template", messages=messages, tools=prompt.tools or [])["prompt"]
    return expected, server.ask("tokenize", content=text, add_special=True)["tokens"]


def _run_llama_cpp(program: str, file: Path, text: str) -> tuple[list[int], Tensor]:
    """The token ids and the logits that llama.cpp computes for `text`."""
    from gguf import GGUFReader

    with tempfile.TemporaryDirectory() as scratch:
        prompt, results = Path(scratch, "prompt"), Path(scratch, "results.gguf")
        prompt.write_bytes(text.encode())
        files = ["--model", file, "--binary-file", prompt, "--output", results, "--no-escape"]
        small = ["--ctx-size", 256, "--threads", torch.get_num_threads(), "--device", "none"]
        run_program(program, [*files, *EXACT, *small])
        found = {tensor.name: torch.tensor(tensor.data) for tensor in GGUFReader(results).tensors}
    return found["tokens"].flatten().tolist(), found["logits"].view(found["tokens"].numel(), -1)
