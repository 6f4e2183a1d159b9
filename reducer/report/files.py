"""Write the files of one --out, so that they appear whole or not at all, and never cost the user a file.

A file is replaced or removed only if a run of ours wrote it under that name, and nobody has changed it since.

A record of the files that a run has written lets a later run tell which of them nobody has changed. The record is the
last line of the run's private page. It holds a digest for each file's name, the page's own included.
"""

import contextlib
import hashlib
import itertools
import json
import os
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import UsageError
from ..folders import DRAFT_PREFIX, private_folder
from ..model import graph, names, save
from ..model.case import Case, write_marks
from ..result import Written

PRIVATE_PREFIX = "private-"
REPRO_SUFFIXES = (".onnx", ".npz", ".py", ".md", ".zip")
WEB_SUFFIXES = (*REPRO_SUFFIXES, ".html")
PAGE, PAGE_BESIDE_EARLIER_FILES = ".html", ".latest.html"
CASE_SUFFIXES = (".onnx", ".onnx.data", ".npz")  # a model and its inputs
PRIVATE_SUFFIXES = (*CASE_SUFFIXES, PAGE, PAGE_BESIDE_EARLIER_FILES)
MOST_REPROS = 8
TEXT_SUFFIXES = (".md", ".py", ".html")

LAST_LINE = re.compile(rb"<!-- files, version 1: (\{[^\n]*\}) -->\n\Z")
MARKER_REACH = 160  # the marker lies within this many bytes of a file's start, or is an archive's comment
BLOCK_BYTES = 1 << 20


@dataclass
class OutputSet:
    """An OutputSet names the shareable and private files of one --out, and puts them in place."""

    out: Path
    _written: dict[Path, str] = field(default_factory=dict)  # the files that this run wrote, with their digests
    _replaced: list[Path] = field(default_factory=list)  # files of an earlier run
    _removed: list[Path] = field(default_factory=list)
    _set_aside: dict[Path, Path] = field(default_factory=dict)  # the user's changed files, and their new names

    def public(self, suffix: str) -> Path:
        return self.out.with_name(self.out.stem + suffix)

    def private(self, suffix: str) -> Path:
        return self.out.with_name(PRIVATE_PREFIX + self.out.stem + suffix)

    def later_bugs(self) -> list["OutputSet"]:
        """Return the places for the repros of further bugs. A name under which the user keeps anything is left out."""
        numbered = (self.out.with_name(f"{self.out.stem}-{number}.onnx") for number in range(2, 2 * MOST_REPROS))
        return [one for one in map(OutputSet, numbered) if self._may_write_to(one)]

    def check(self, public: Sequence[str], private: Sequence[str], inputs: Iterable[Path]) -> None:
        """Refuse, before any work, whatever would keep the files from being written or would cost the user one."""
        if self.out.suffix != ".onnx":
            raise UsageError(f"--out {self.out} must end in .onnx, as in {self.out.name or 'repro'}.onnx")
        planned = [*map(self.public, public), *map(self.private, private)]
        replaced = [path for path in self.all_paths() if path in planned or has_marker(path)]
        for given in inputs:
            if os.path.exists(given) and any(path.exists() and path.samefile(given) for path in replaced):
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
        """Yield a Staging in a private folder beside the outputs, from where a rename is atomic."""
        with private_folder(self.out.parent, DRAFT_PREFIX) as folder:
            yield Staging(OutputSet(folder / self.out.name))

    def publish(self, staged: "Staging", is_final: bool = False) -> Written:
        """Move the staged files into place.

        A result that is final, and has shareable files, takes the place of all that an earlier run left. Any other
        leaves the earlier files that are not in its way.
        """
        drafts = staged.written()
        places = {draft: self.out.with_name(draft.name) for draft in (*drafts.shareable, *drafts.private)}
        for path in places.values():
            if _is_foreign(path):
                raise UsageError(f"{path} has appeared meanwhile, and ortreduce did not write it; choose another --out")
        digests = {path: digest(draft) for draft, path in places.items()}
        ours = self._unchanged_files()
        outdated = self._outdated(ours, places.values(), is_final) if drafts.shareable else []
        staying = {path: digest for path, digest in ours.items() if path not in outdated}
        for draft in drafts.private:
            if draft.suffix == PAGE:
                append_record(draft, {path.name: digest for path, digest in (staying | digests).items()})
            draft.chmod(0o600)
        for path in places.values():
            if path.exists() and path not in ours:
                self._set_aside[path] = path.rename(_free_name(path))
        self._replaced += [path for path in ours if path in digests and path not in self._written]
        self._removed += [path for path in outdated if path not in self._written]
        try:
            for draft, path in places.items():
                draft.replace(path)
        except BaseException:
            _remove(places.values())
            raise
        _remove(outdated)
        self._written |= digests
        return Written(tuple(places[d] for d in drafts.shareable), tuple(places[d] for d in drafts.private))

    def page_suffix(self, staged: "Staging") -> str:
        """Return the suffix for this run's private page. An earlier run's page stays while its other files do."""
        drafts = staged.written()
        new = {*self._written, *(self.out.with_name(draft.name) for draft in drafts.private)}
        earlier = [path for path in self.all_paths() if path not in new and path.suffix != PAGE and has_marker(path)]
        return PAGE_BESIDE_EARLIER_FILES if earlier and not drafts.shareable else PAGE

    def checkpoint(self, case: Case, known: names.Names) -> None:
        """Save a private case from which a later run can go on."""
        with self.staging() as staged:
            staged.write_private_case(case, known)
            self.publish(staged)

    def discard_checkpoint(self) -> None:
        _remove(path for path in map(self.private, CASE_SUFFIXES) if path in self._written)

    def notes(self) -> list[str]:
        """Say what has become of the files of an earlier run."""
        shareable = (path for path in self.all_paths() if not self._is_private(path))
        left = [path for path in shareable if path not in self._written and has_marker(path)]
        lines = {
            "Replaced, from an earlier run": self._replaced,
            "Removed, from an earlier run": self._removed,
            "Left as they were, from an earlier run; this run has not checked that they are safe to post": left,
        }
        notes = [f"{what}: {', '.join(map(str, sorted(paths)))}." for what, paths in lines.items() if paths]
        return [*notes, *(f"Your {old} may hold changes, so it is now {new}." for old, new in self._set_aside.items())]

    def all_paths(self) -> list[Path]:
        """Return every path that a run with this --out may write or remove."""
        public, private = {*WEB_SUFFIXES, *CASE_SUFFIXES}, (*PRIVATE_SUFFIXES, ".json")
        later = [one.public(suffix) for one in self.later_bugs() for suffix in WEB_SUFFIXES]
        return [*map(self.public, public), *map(self.private, private), *later]

    def _outdated(self, ours: Iterable[Path], new: Collection[Path], is_final: bool) -> list[Path]:
        """Return the files that must go when these new ones come. One repro is never made of two runs' files."""
        same_repros = {path.with_suffix(suffix) for path in new if path.suffix == ".zip" for suffix in WEB_SUFFIXES}
        others = [path for path in ours if path not in new]
        return others if is_final else [path for path in others if path in self._written or path in same_repros]

    def _may_write_to(self, later: "OutputSet") -> bool:
        """Return whether a further repro can take these names without replacing a file of the user's."""
        if any(later.private(suffix).exists() for suffix in PRIVATE_SUFFIXES):  # it is the --out of another run
            return False
        present = filter(os.path.lexists, map(later.public, WEB_SUFFIXES))
        return all(has_marker(path) and digest(path) in self._recorded(path) for path in present)

    def _unchanged_files(self) -> dict[Path, str]:
        """Return the files of this --out that we have written and nobody has changed, each with its digest."""
        digests = {path: digest(path) for path in self.all_paths() if has_marker(path)}
        return {path: digest for path, digest in digests.items() if self._is_unchanged(path, digest)}

    def _is_unchanged(self, path: Path, digest: str) -> bool:
        if recorded := self._recorded(path):
            return digest in recorded
        if self._is_private(path):  # a checkpoint has no page, and so no record
            return True
        if self.out.name in read_record(self.private(PAGE)):
            return False
        # The page is gone, or is from a release without records. Only text files, which people edit, are in doubt.
        return path.suffix not in TEXT_SUFFIXES or is_in_archive(path, self.public(".zip"))

    def _is_private(self, path: Path) -> bool:
        return path in map(self.private, (*PRIVATE_SUFFIXES, ".json"))

    def _recorded(self, path: Path) -> set[str]:
        """Return the digests with which this run, or an earlier one, has written a file of this name."""
        earlier = (read_record(self.private(page)).get(path.name) for page in (PAGE, PAGE_BESIDE_EARLIER_FILES))
        return set(filter(None, [self._written.get(path), *earlier]))


class Staging:
    """A Staging holds files that wait to be published.

    A file is shareable only if its path came from `shareable`. A file whose path came from neither that nor `private`
    is never published.
    """

    def __init__(self, drafts: OutputSet) -> None:
        self.folder = drafts.out.parent
        self._drafts = drafts
        self._shareable: set[Path] = set()
        self._private: set[Path] = set()

    def shareable(self, suffix: str, of: OutputSet | None = None) -> Path:
        """Return the path at which to write a shareable file. `of` gives the name of a further repro."""
        path = self.folder / (of or self._drafts).public(suffix).name
        self._shareable.add(path)
        return path

    def private(self, suffix: str) -> Path:
        """Return the path at which to write a private file."""
        self._private.add(self._drafts.private(suffix))
        return self._drafts.private(suffix)

    def write_private_case(self, case: Case, known: names.Names) -> None:
        """Write a case with the user's own names, so that a run which starts from it can name their nodes."""
        model = graph.copy_of(case.model)
        write_marks(model, case)
        restored = names.restore_tensor_names(model, known)
        save.write_model(model, case.folder, self.private(".onnx"), self.private(".onnx.data"))
        feeds = [{restored[name]: array for name, array in feed.items()} for feed in case.feeds]
        self.private(".npz").write_bytes(save.npz_bytes(feeds, compress=False))

    def written(self) -> Written:
        """Return the staged files that exist."""
        return Written(_existing(self._shareable), _existing(self._private))


def _existing(paths: Iterable[Path]) -> tuple[Path, ...]:
    return tuple(sorted(path for path in paths if path.exists()))


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)


def _free_name(path: Path) -> Path:
    """Return a name such as repro.kept.md that no file has."""
    numbers = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    candidates = (path.with_suffix(f".kept{number}{path.suffix}") for number in numbers)
    return next(candidate for candidate in candidates if not os.path.lexists(candidate))


def _is_foreign(path: Path) -> bool:
    """Return whether something that ortreduce did not write is at this path."""
    return os.path.lexists(path) and not has_marker(path)


def append_record(page: Path, digests: Mapping[str, str]) -> None:
    """Add the record of these files to a page that has none yet."""
    text = json.dumps({**digests, page.name: digest(page)}, sort_keys=True)
    inert = text.replace("<", "\\u003c").replace(">", "\\u003e")  # a file's name must not end the comment
    page.write_bytes(page.read_bytes() + f"<!-- files, version 1: {inert} -->\n".encode())


def read_record(page: Path) -> dict[str, str]:
    """Return the digests that a page holds, by file name. A page that is missing or has no record holds none."""
    with contextlib.suppress(OSError, ValueError):
        if found := LAST_LINE.search(page.read_bytes()):
            return json.loads(found[1])
    return {}


def digest(path: Path) -> str:
    """Return the digest of a file. That of a page leaves out its record."""
    if path.suffix == ".html":
        return hashlib.sha256(LAST_LINE.sub(b"", path.read_bytes())).hexdigest()
    found = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            found.update(block)
    return found.hexdigest()


def is_in_archive(path: Path, archive: Path) -> bool:
    """Return whether a repro's archive holds a copy of this file. It stands in for a record that is gone."""
    with contextlib.suppress(OSError, KeyError, zipfile.BadZipFile), zipfile.ZipFile(archive) as members:
        return members.read(f"repro{path.suffix}") == path.read_bytes()
    return False


def has_marker(path: Path) -> bool:
    """Return whether the file, or the one that it is a copy of, was written by ortreduce."""
    if path.suffix == ".data":
        return path.exists() and has_marker(path.with_suffix(""))
    if not path.is_file() or path.is_symlink():
        return False
    with path.open("rb") as file:
        if path.suffix in (".zip", ".npz"):
            file.seek(max(path.stat().st_size - MARKER_REACH, 0))
        return save.MARKER.rpartition(" ")[0].encode() in file.read(MARKER_REACH)
