"""A model's folder, here or on the Hugging Face hub."""

import os
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub

from jax_msa.models import files
from jax_msa.models.files import CheckpointError, Source


class Folder:
    """Files on the hub are downloaded as they are asked for. A mirror need not list them.

    Attributes:
        path: The folder, or the place in the hub's cache that downloads go to.
        hub_name: Empty for a folder of this machine.
    """

    def __init__(self, source: Source, revision: str | None = None) -> None:
        name, self.path = os.fspath(source), Path(source)
        self.hub_name, self._revision = "", revision
        if name and self.path.is_dir():
            if revision is not None:
                raise CheckpointError(f"{name!r} is a folder, so it has no revision {revision!r}")
            return
        if self.path.is_file():
            raise CheckpointError(f"{name!r} is a file; give the folder that holds the model")
        if not isinstance(source, str):
            raise CheckpointError(f"{name!r} is no folder")
        self.hub_name = name
        try:
            self.path = self._download(files.CONFIG).parent
        except Exception as error:  # The client lets its HTTP library's errors through.
            raise CheckpointError(
                f"{name!r} is no folder, and the hub did not serve it: {error}"
            ) from error
        self._revision = self.path.name  # The commit: a branch could move between two files.

    def has(self, name: str) -> bool:
        """Whether the model has this file. If so, it is now in `path`."""
        if self.hub_name:
            try:
                self._download(name)
            except Exception as error:
                if not self._shows_absence(error, name):
                    raise CheckpointError(
                        f"cannot download {name} of {self.hub_name!r}: {error}. To use only the "
                        "files that are in the cache, set HF_HUB_OFFLINE=1."
                    ) from error
        return (self.path / name).exists()

    def fetch_small_files(self) -> None:
        """Put the tokenizer and the generation config in `path`."""
        for name in (*files.TOKENIZER_FILES, files.TOOL_TEMPLATE, files.GENERATION_CONFIG):
            self.has(name)

    def weight_files(self, config: Mapping[str, Any]) -> list[Path]:
        """The safetensors files that transformers would read."""
        # A single file counts for more than an index left by an earlier save.
        named = config.get("transformers_weights")
        candidates = [self._inside(named)] if named else [files.WEIGHTS, files.SHARD_INDEX]
        if (first := next(filter(self.has, candidates), None)) is None:
            raise CheckpointError(f"{self.hub_name or self.path} lacks {' or '.join(candidates)}")
        if not first.endswith(".json"):
            return [self.path / first]
        shards = files.read_json(self.path / first).get("weight_map")
        if not isinstance(shards, dict):
            raise CheckpointError(f"cannot read {self.path / first}: it has no weight_map")
        names = sorted(set(map(self._inside, shards.values())))
        if missing := [name for name in names if not self.has(name)]:
            raise CheckpointError(f"{self.hub_name or self.path} lacks {missing[0]}")
        return [self.path / name for name in names]

    def index_branch_file(self) -> Path | None:
        names = files.INDEX_BRANCH, files.INDEX_BRANCH_OF_0_2
        return next((self.path / name for name in names if self.has(name)), None)

    def _inside(self, name: Any) -> str:
        if not isinstance(name, str) or {"/", "//", ".."} & {*PurePosixPath(name).parts}:
            raise CheckpointError(f"{self.path} names weights that are not inside it: {name!r}")
        return name

    def _download(self, name: str) -> Path:
        return Path(huggingface_hub.hf_hub_download(self.hub_name, name, revision=self._revision))

    def _shows_absence(self, error: Exception, name: str) -> bool:
        """Whether a download failed for want of the file, and not of a connection."""
        # The client wraps a 404 that lacks the hub's own headers, as a mirror's does.
        responses = (getattr(each, "response", None) for each in (error, error.__cause__))
        if any(each is not None and each.status_code == 404 for each in responses):
            return True
        known = huggingface_hub.try_to_load_from_cache(self.hub_name, name, revision=self._revision)
        return known is huggingface_hub._CACHED_NO_EXIST or huggingface_hub.is_offline_mode()
