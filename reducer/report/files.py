"""The files of one --out. They appear whole or not at all, and never mixed with those of an earlier run."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import UsageError
from ..model import graph, names, save
from ..model.case import FED_MARK, Case

PRIVATE_PREFIX = "private-"
REPRO_SUFFIXES = (".onnx", ".npz", ".py", ".md", ".zip")
PRIVATE_SUFFIXES = (".onnx", ".onnx.data", ".npz", ".html")
ANONYMIZED_SUFFIXES = (".onnx", ".onnx.data", ".npz")
MARKER_REACH = 160  # the marker lies within so many bytes of a file's start, or is an archive's comment


@dataclass
class OutputSet:
    out: Path
    _wrote_checkpoint: bool = False

    def public(self, suffix: str) -> Path:
        return self.out.with_name(self.out.stem + suffix)

    def private(self, suffix: str) -> Path:
        return self.out.with_name(PRIVATE_PREFIX + self.out.stem + suffix)

    def check(self, public: Sequence[str], private: Sequence[str], inputs: Iterable[Path]) -> None:
        """Refuse, before any work, whatever would keep the files from being written or would cost the user one."""
        if self.out.suffix != ".onnx":
            raise UsageError(f"--out {self.out} must end in .onnx, as in {self.out.name or 'repro'}.onnx")
        for given in (given for given in inputs if os.path.exists(given)):
            if any(path.exists() and path.samefile(given) for path in self._earlier_or_planned(public, private)):
                raise UsageError(f"--out {self.out} would replace {given}, which this run reads; choose another --out")
        for path in (*map(self.public, public), *map(self.private, private)):
            if os.path.lexists(path) and not _is_ours(path):
                raise UsageError(f"{path} exists, and ortreduce did not write it; move it or choose another --out")
        try:
            with self.staging():
                pass
        except OSError as error:
            raise UsageError(f"cannot write to {self.out.parent} ({error.strerror}); choose another --out") from None

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """A private folder beside the outputs, from where a rename is atomic."""
        with tempfile.TemporaryDirectory(prefix=PRIVATE_PREFIX, dir=self.out.parent) as folder:
            yield Path(folder)

    def publish(self, staged: Path) -> list[Path]:
        """Replace the earlier set by the files in `staged`. Our checkpoint stays until its successor is there."""
        files = sorted(staged.iterdir())
        placed = [self.out.with_name(file.name) for file in files]
        for path in (path for path in placed if os.path.lexists(path) and not _is_ours(path)):
            raise UsageError(f"{path} has appeared meanwhile, and ortreduce did not write it; choose another --out")
        for file in (file for file in files if file.name.startswith(PRIVATE_PREFIX)):
            file.chmod(0o600)
        self._remove(path for path in self._earlier() if not (self._wrote_checkpoint and path in placed))
        try:
            for file, path in zip(files, placed):
                file.replace(path)
        except BaseException:
            self._remove(placed)
            raise
        return placed

    def write_private_case(self, staged: Path, case: Case, known: names.Names) -> None:
        """With the user's own names, so that a run which starts from it can name their nodes."""
        model = graph.copy_of(case.model)
        for tensor in graph.stored_tensors(model):
            if tensor.name in case.fed:
                tensor.doc_string = FED_MARK
        restored = names.restore_tensor_names(model, known)
        save.write_model(model, case.folder, staged / self.private(".onnx").name)
        feeds = [{restored[name]: array for name, array in feed.items()} for feed in case.feeds]
        (staged / self.private(".npz").name).write_bytes(save.npz_bytes(feeds, compress=False))

    def checkpoint(self, case: Case, known: names.Names) -> None:
        with self.staging() as staged:
            self.write_private_case(staged, case, known)
            self.publish(staged)
        self._wrote_checkpoint = True

    def discard_checkpoint(self) -> None:
        self._remove(self._earlier() if self._wrote_checkpoint else ())

    def _earlier(self) -> list[Path]:
        public, private = {*REPRO_SUFFIXES, *ANONYMIZED_SUFFIXES}, (*PRIVATE_SUFFIXES, ".json")
        return list(filter(_is_ours, (*map(self.public, public), *map(self.private, private))))

    def _earlier_or_planned(self, public: Sequence[str], private: Sequence[str]) -> list[Path]:
        return [*self._earlier(), *map(self.public, public), *map(self.private, private)]

    @staticmethod
    def _remove(paths: Iterable[Path]) -> None:
        for path in list(paths):
            path.unlink(missing_ok=True)


def _is_ours(path: Path) -> bool:
    if path.suffix == ".data":
        return path.exists() and _is_ours(path.with_suffix(""))
    if not path.is_file() or path.is_symlink():
        return False
    with path.open("rb") as file:
        if path.suffix in (".zip", ".npz"):
            file.seek(max(path.stat().st_size - MARKER_REACH, 0))
        return save.MARKER.rpartition(" ")[0].encode() in file.read(MARKER_REACH)
