"""Whether two checkpoints differ, in effect, in anything but their weights.

Saving a model again rewrites its config and tokenizer files without changing their meaning. So when the
bytes differ, a child process asks the engine's own transformers what the files mean.
"""

import json
import re
from pathlib import Path

from enginefleet.api.agent import EngineConfig
from enginefleet.api.base import Json
from enginefleet.api.errors import CorruptCheckpointError
from enginefleet.weights.checkpoint import Checkpoint
from enginefleet.weights.folder import side_files
from enginefleet_engine.agent import child
from enginefleet_engine.drivers import DRIVERS

_NO_EFFECT = {"transformers_version", "_name_or_path", "_from_model_config", "use_cache", "pad_token_id"}
_READ_BY_TRANSFORMERS = re.compile(
    r"(generation_)?config\.json|(tokenizer|vocab|special_tokens_map|added_tokens|chat_template).*"
)


class Settings:
    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._known: dict[tuple[str, str], list[str]] = {}

    async def differences(self, old: Checkpoint, new: Checkpoint) -> list[str]:
        key = old.outline.files_digest, new.outline.files_digest
        if key[0] == key[1]:
            return []
        if key not in self._known:
            environment = DRIVERS[self._config.type].environment(self._config)
            arguments = str(old.path), str(new.path), self._config.dtype
            self._known[key] = (await child.ask(__name__, *arguments, environment=environment))["differences"]
        return self._known[key]


def compare(old: str, new: str, dtype: str) -> Json:
    ignored = _NO_EFFECT | (set() if dtype == "auto" else {"dtype", "torch_dtype"})
    try:
        before = _meaning(Path(old), ignored)
    except CorruptCheckpointError:
        # Only the engine understands this model's files, so any change in them may matter.
        return {"differences": ["files"]}
    after = _meaning(Path(new), ignored)
    return {"differences": sorted(k for k in before.keys() | after.keys() if before.get(k) != after.get(k))}


def _meaning(folder: Path, ignored: set[str]) -> dict[str, object]:
    from transformers import AutoConfig, AutoTokenizer, GenerationConfig

    def plain(config: Json) -> Json:
        return {k: plain(v) if isinstance(v, dict) else v for k, v in config.items() if k not in ignored}

    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        generation = (
            GenerationConfig.from_pretrained(folder)
            if (folder / "generation_config.json").exists()
            else GenerationConfig.from_model_config(config)
        )
        pipeline = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
        if not tokenizer.encode("Some text.", add_special_tokens=False):
            raise ValueError("the tokenizer has no vocabulary")  # Which transformers takes in silence.
    except Exception as error:  # transformers and tokenizers raise all kinds, the bare Exception included.
        raise CorruptCheckpointError(f"transformers cannot read its config or tokenizer: {error}") from error
    others = [
        name
        for name in side_files([path.name for path in folder.iterdir()])
        if name.endswith(".json") and not _READ_BY_TRANSFORMERS.fullmatch(name)
    ]
    return {
        **{f"config.{key}": value for key, value in plain(config.to_dict()).items()},
        "generation config": plain(generation.to_dict()),
        "tokenizer": (pipeline, tokenizer.bos_token, tokenizer.eos_token),
        "chat template": tokenizer.chat_template,
        **{name: json.loads((folder / name).read_bytes()) for name in others},
    }


if __name__ == "__main__":
    child.answer(compare)
