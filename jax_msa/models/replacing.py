"""Replace the model in a folder, whole or not at all, and leave every other file alone."""

import contextlib
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jax_msa.models import files, orbax_folder

# Whichever program saved them, a loader would take these for part of the new model.
_WEIGHTS = re.compile(
    r"(model|model-vllm|consolidated|adapter_model)(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    r"|(pytorch_model|adapter_model)(-\d+-of-\d+)?\.bin(\.index\.json)?"
)
_OTHER_FILES = (
    files.CONFIG,
    files.MODELING,
    files.INDEX_BRANCH,
    files.INDEX_BRANCH_OF_0_2,
    files.SPARSE_INDEX,
    "adapter_config.json",
)


@contextlib.contextmanager
def replacing_model(folder: Path) -> Iterator[Path]:
    """Gives an empty folder to write a model in, which then takes the place of `folder`'s."""
    if (config := _json_or_empty(folder / files.CONFIG)) and "model_type" not in config:
        raise FileExistsError(f"{folder / files.CONFIG} is no model's config; save elsewhere")
    staging = folder / ".saving"
    shutil.rmtree(staging, ignore_errors=True)  # left by a process that was killed
    new, old = staging / "new", staging / "old"
    new.mkdir(parents=True)
    try:
        yield new
        _swap(folder, new, old)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(new)
        # A file that is still in `old` could not be put back, and must stay.
        _remove_if_empty(*old.glob("*/"), old, staging)


def _swap(folder: Path, new: Path, old: Path) -> None:
    """The config goes first and comes last, so a mixture of two models never opens."""
    coming = [path.relative_to(new) for path in new.rglob("*") if path.is_file()]
    coming.sort(key=lambda name: name == Path(files.CONFIG))
    going = sorted(_outdated(folder, new), key=lambda name: name != Path(files.CONFIG))
    moves = [(folder / name, old / name) for name in going]
    moves += [(new / name, folder / name) for name in coming]
    with contextlib.ExitStack() as undo:
        for source, target in moves:
            if target.exists():
                raise FileExistsError(f"{target} is in the way, and no part of the folder's model")
            if not target.parent.is_dir():
                target.parent.mkdir(parents=True)
                undo.callback(_remove_if_empty, target.parent)
            source.rename(target)
            undo.callback(target.rename, source)
        undo.pop_all()
    _remove_if_empty(*(folder / name.parent for name in going if name.parent.name))


def _outdated(folder: Path, new: Path) -> set[Path]:
    """The files of the model that `folder` holds, relative to it."""
    patterns = [*_OTHER_FILES]
    if is_orbax := orbax_folder.is_whole(folder):
        patterns += orbax_folder.NAMES
    # Without a model beside them, these were put there for the new one, unless it brings its own.
    has_model = is_orbax or (folder / files.CONFIG).exists()
    if has_model or any((new / name).exists() for name in files.VOCABULARIES):
        patterns += [*files.TOKENIZER_FILES, files.TEMPLATES, "tekken.json"]
    if has_model or (new / files.GENERATION_CONFIG).exists():
        patterns.append(files.GENERATION_CONFIG)
    paths = [path for pattern in patterns for path in folder.glob(pattern)]
    paths += [path for path in folder.iterdir() if _WEIGHTS.fullmatch(path.name)]

    listed = set()
    for index in (files.SHARD_INDEX, files.SPARSE_INDEX):
        if isinstance(shards := _json_or_empty(folder / index).get("weight_map"), dict):
            listed |= {folder / str(shard) for shard in shards.values()}
    paths += listed & {*folder.glob("*.safetensors"), *folder.glob("*/*.safetensors")}
    names = {path.relative_to(folder) for path in paths}
    # What a linked subfolder holds is another folder's, so only the link goes.
    links = {name.parent for name in names if name.parent.name}
    links = {name for name in links if (folder / name).is_symlink()}
    return links | {name for name in names if name.parent not in links}


def _json_or_empty(path: Path) -> dict[str, Any]:
    """A damaged model can be replaced too."""
    try:
        return files.read_json(path)
    except files.CheckpointError:
        return {}


def _remove_if_empty(*folders: Path) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.rmdir()
