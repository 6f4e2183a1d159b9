"""The files of one --out. They appear whole or not at all, and never mixed with those of an earlier run."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import UsageError
from ..model import graph, names
from ..model.case import FED_MARK, Case
from ..model.io import save
from ..result import Written

PRIVATE_PREFIX = "private-"
REPRO_SUFFIXES = (".onnx", ".npz", ".py", ".md", ".zip")
WEB_SUFFIXES = (*REPRO_SUFFIXES, ".html")
PAGE, PAGE_BESIDE_EARLIER_FILES = ".html", ".latest.html"
PRIVATE_SUFFIXES = (".onnx", ".onnx.data", ".npz", PAGE, PAGE_BESIDE_EARLIER_FILES)
ANONYMIZED_SUFFIXES = (".onnx", ".onnx.data", ".npz")
MOST_REPROS = 8
MARKER_REACH = 160  # the marker lies within so many bytes of a file's start, or is an archive's comment


@dataclass
class OutputSet:
    out: Path
    _wrote_checkpoint: bool = False
    _wrote_repro: bool = False

    def public(self, suffix: str) -> Path:
        return self.out.with_name(self.out.stem + suffix)

    def private(self, suffix: str) -> Path:
        return self.out.with_name(PRIVATE_PREFIX + self.out.stem + suffix)

    def later_bugs(self) -> list["OutputSet"]:
        """Where the repros of further bugs go. A name that has a private page belongs to a run of its own."""
        sets = (OutputSet(self.out.with_name(f"{self.out.stem}-{number}.onnx")) for number in range(2, 2 * MOST_REPROS))
        return [one for one in sets if not one._is_taken()]

    def check(self, public: Sequence[str], private: Sequence[str], inputs: Iterable[Path]) -> None:
        """Refuse, before any work, whatever would keep the files from being written or would cost the user one."""
        if self.out.suffix != ".onnx":
            raise UsageError(f"--out {self.out} must end in .onnx, as in {self.out.name or 'repro'}.onnx")
        planned = [*map(self.public, public), *map(self.private, private)]
        replaced = [path for path in (*self._earlier(), *planned) if path.exists()]
        for given in inputs:
            if os.path.exists(given) and any(path.samefile(given) for path in replaced):
                raise UsageError(f"--out {self.out} would replace {given}, which this run reads; choose another --out")
        for path in planned:
            if _is_foreign(path):
                raise UsageError(f"{path} exists, and ortreduce did not write it; move it or choose another --out")
        try:
            with self.staging():
                pass
        except OSError as error:
            raise UsageError(f"cannot write to {self.out.parent} ({error.strerror}); choose another --out") from None

    @contextlib.contextmanager
    def staging(self) -> Iterator["Staging"]:
        """A private folder beside the outputs, from where a rename is atomic."""
        with tempfile.TemporaryDirectory(prefix=PRIVATE_PREFIX, dir=self.out.parent) as folder:
            yield Staging(OutputSet(Path(folder, self.out.name)))

    def publish(self, staged: "Staging", keep_earlier: bool = False) -> Written:
        """Replace the earlier set by the staged files. Our checkpoint stays until its successor is there."""
        drafts = staged.written()
        places = {draft: self.out.with_name(draft.name) for draft in (*drafts.private, *drafts.shareable)}
        for path in places.values():
            if _is_foreign(path):
                raise UsageError(f"{path} has appeared meanwhile, and ortreduce did not write it; choose another --out")
        for draft in drafts.private:
            draft.chmod(0o600)
        replaced_at_once = places.values() if self._wrote_checkpoint or self._wrote_repro else ()
        if not keep_earlier:
            _remove([path for path in self._earlier() if path not in replaced_at_once])
        try:
            for draft, path in places.items():
                draft.replace(path)
        except BaseException:
            _remove(places.values())
            raise
        self._wrote_repro = self._wrote_repro or bool(drafts.shareable)
        return Written(tuple(places[d] for d in drafts.shareable), tuple(places[d] for d in drafts.private))

    def publish_page(self, content: bytes) -> Written:
        """For a run with no other files. A rerun that checks a cure must not cost the user their repro."""
        has_earlier_files = any(path.suffix != PAGE for path in self._earlier())
        suffix = PAGE_BESIDE_EARLIER_FILES if has_earlier_files else PAGE
        with self.staging() as staged:
            staged.private(suffix).write_bytes(content)
            return self.publish(staged, keep_earlier=has_earlier_files)

    def checkpoint(self, case: Case, known: names.Names) -> None:
        with self.staging() as staged:
            staged.write_private_case(case, known)
            self.publish(staged, keep_earlier=self._wrote_repro)  # that of a bug which was found before
        self._wrote_checkpoint = True

    def discard_checkpoint(self) -> None:
        if self._wrote_checkpoint:
            _remove(self._earlier())

    def withdraw(self) -> list[Path]:
        """Remove an earlier run's shareable files, which after a refusal would pass for this run's."""
        earlier = [path for path in self._earlier() if not path.name.startswith(self.private("").name)]
        _remove(earlier)
        return sorted(earlier)

    def all_paths(self) -> list[Path]:
        """All that a run with this --out may write or remove."""
        public, private = {*WEB_SUFFIXES, *ANONYMIZED_SUFFIXES}, (*PRIVATE_SUFFIXES, ".json")
        later = [one.public(suffix) for one in self.later_bugs() for suffix in WEB_SUFFIXES]
        return [*map(self.public, public), *map(self.private, private), *later]

    def _is_taken(self) -> bool:
        has_page = any(self.private(suffix).exists() for suffix in PRIVATE_SUFFIXES)
        return has_page or any(_is_foreign(self.public(suffix)) for suffix in WEB_SUFFIXES)

    def _earlier(self) -> list[Path]:
        return list(filter(_is_ours, self.all_paths()))


class Staging:
    """Files on their way out. One is shareable because it was asked for as such, and others are never published."""

    def __init__(self, drafts: OutputSet) -> None:
        self.folder = drafts.out.parent
        self._drafts = drafts
        self._shareable: set[Path] = set()
        self._private: set[Path] = set()

    def shareable(self, suffix: str, of: OutputSet | None = None) -> Path:
        path = self.folder / (of or self._drafts).public(suffix).name
        self._shareable.add(path)
        return path

    def private(self, suffix: str) -> Path:
        self._private.add(self._drafts.private(suffix))
        return self._drafts.private(suffix)

    def write_private_case(self, case: Case, known: names.Names) -> None:
        """With the user's own names, so that a run which starts from it can name their nodes."""
        model = graph.copy_of(case.model)
        for tensor in graph.stored_tensors(model):
            if tensor.name in case.fed:
                tensor.doc_string = FED_MARK
        restored = names.restore_tensor_names(model, known)
        save.write_model(model, case.folder, self.private(".onnx"), self.private(".onnx.data"))
        feeds = [{restored[name]: array for name, array in feed.items()} for feed in case.feeds]
        self.private(".npz").write_bytes(save.npz_bytes(feeds, compress=False))

    def written(self) -> Written:
        return Written(_existing(self._shareable), _existing(self._private))


def _existing(paths: Iterable[Path]) -> tuple[Path, ...]:
    return tuple(sorted(path for path in paths if path.exists()))


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)


def _is_foreign(path: Path) -> bool:
    return os.path.lexists(path) and not _is_ours(path)


def _is_ours(path: Path) -> bool:
    if path.suffix == ".data":
        return path.exists() and _is_ours(path.with_suffix(""))
    if not path.is_file() or path.is_symlink():
        return False
    with path.open("rb") as file:
        if path.suffix in (".zip", ".npz"):
            file.seek(max(path.stat().st_size - MARKER_REACH, 0))
        return save.MARKER.rpartition(" ")[0].encode() in file.read(MARKER_REACH)
