"""Read the user's arrays from files, folders, the command line or Python objects.

A spec is one argument of --inputs or --observed, and a sample is the arrays of one run. The end of this file decides
which files in a folder are samples, and in which order they are read.
"""

import base64
import contextlib
import difflib
import io
import json
import math
import os
import re
import zipfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnx import GraphProto, TensorProto, ValueInfoProto

from ..errors import UsageError
from ..standalone.archive import run_and_name
from . import edits, tensors

Sample = dict[str, np.ndarray]
RAW_FILE = re.compile(r"(.+\.(?:bin|raw))\s*(?::([^:/\\]+))?", re.IGNORECASE)

ARRAY_SUFFIXES = (".npy", ".bin", ".raw", ".pb")
SAMPLE_SUFFIXES = (".npz", ".json")
TEST_DATA_FILE = re.compile(r"(input|output)_(\d+)\.pb", re.IGNORECASE)


@dataclass(frozen=True)
class Port:
    """A port is an input or an output, as the model declares it."""

    name: str
    element_type: int
    dims: tensors.Dims | None
    required: bool = True  # False for a weight that is also listed as an input

    def __str__(self) -> str:
        dims = "of any shape"
        if self.dims is not None:
            dims = f"[{', '.join('?' if dim is None else str(dim) for dim in self.dims)}]"
        return f"'{self.name}' is {tensors.type_name(self.element_type)} {dims}"

    def may_have_shape_of(self, other: "Port") -> bool:
        if self.dims is None or other.dims is None:
            return True
        fixed = [(a, b) for a, b in zip(self.dims, other.dims) if isinstance(a, int) and isinstance(b, int)]
        return len(self.dims) == len(other.dims) and all(a == b for a, b in fixed)

    def accepts(self, shape: Sequence[int]) -> bool:
        if self.dims is None:
            return True
        return len(shape) == len(self.dims) and all(d == n for d, n in zip(self.dims, shape) if isinstance(d, int))


Ports = Mapping[str, Port]


def ports(declared: Iterable[ValueInfoProto], weights: Collection[str] = ()) -> dict[str, Port]:
    """Return the declared values as ports, by name, with the required ones first."""
    found = {
        value.name: Port(
            value.name, value.type.tensor_type.elem_type, tensors.declared_dims(value), value.name not in weights
        )
        for value in sorted(declared, key=lambda value: value.name in weights)
    }
    for port in found.values():
        if port.element_type:
            edits.refuse_if_huge(port.name, port.element_type, [d for d in port.dims or () if isinstance(d, int)])
    return found


def find_port(name: str, known: Ports) -> Port:
    """Return the port with this name, or raise UsageError with a suggestion."""
    for spelling in (name, name.strip()):
        if spelling in known:
            return known[spelling]
    close = difflib.get_close_matches(name.lower(), known, 1)
    hint = f"did you mean '{close[0]}'?" if close else f"its names are {', '.join(list(known)[:8])}"
    raise UsageError(f"the model has no tensor '{name}' there; {hint}")


def parse_shape(text: str) -> list[int]:
    """Parse a shape such as 1x3x224x224. An open size is written as ? or -1, and is returned as -1."""
    sizes = [size.strip() for size in re.split(r"[x×,]", text.strip().strip("[]()").lower())]
    if not all(re.fullmatch(r"[0-9]{1,18}|-1|\?", size) for size in sizes):
        raise UsageError(f"'{text}' is not a shape; write it as 1x3x224x224")
    return [-1 if size == "?" else int(size) for size in sizes]


class NamedSample(NamedTuple):
    name: str  # the name of the file in which the sample begins
    arrays: Sample
    is_whole_file: bool = False  # True if the file `name` alone would give this sample


def undeclared_ports(specs: Iterable[Any], only_name: str) -> dict[str, Port]:
    """Return a port of any type and shape for each name in the specs. An array without a name gets `only_name`."""
    only, names = {only_name: Port(only_name, 0, None)}, []
    for spec, source in (found for given in specs for found in _expand_folder(given, only, "input")):
        named = _split_name_and_source(str(spec).strip(), only) if isinstance(spec, str | os.PathLike) else None
        with _naming_the_source(spec):
            names += [named[0]] if named else [str(name) for part in _read(spec, only, "input") for name in part]
        if source:  # the other samples of a folder have the same names
            break
    return {name: Port(name, 0, None) for name in names}


def read_samples(specs: Iterable[Any], known: Ports, kind: str = "input") -> list[Sample]:
    return [sample.arrays for sample in named_samples(specs, known, kind)]


class _Part(NamedTuple):
    """A part holds the arrays of one file, or of one entry in a file."""

    sample: NamedSample
    source: Path | None  # the file or subfolder, if the part was found in a folder


def named_samples(specs: Iterable[Any], known: Ports, kind: str = "input") -> Iterator[NamedSample]:
    """Yield the samples that the specs describe.

    Each spec adds to the current sample. A repeated input name starts a new sample, in which the other inputs keep
    their values. A file is read only when it is needed.
    """
    inherited: Sample = {}
    given: Counter[str] = Counter()  # for each name, how many samples from folders have it
    lacking: dict[str, str] = {}  # for each name, the first sample from a folder that lacks it
    for count, parts in enumerate(_group_by_sample(_all_parts(specs, known, kind)), 1):
        first = parts[0].sample
        own = {name: array for part in parts for name, array in part.sample.arrays.items()}
        if parts[-1].source:
            given.update(name for name in own if known[name].required)
            lacking = dict.fromkeys(given.keys() - own.keys(), first.name) | lacking
            _refuse_gaps(given, lacking)
        arrays = inherited | own
        is_whole_file = first.is_whole_file and len(arrays) == len(first.arrays)
        yield NamedSample(first.name or f"sample {count}", arrays, is_whole_file)
        overrides = {name for part in parts for name in _overrides(part.sample.arrays, known)}
        inherited = {name: array for name, array in arrays.items() if name not in overrides}


def _overrides(feed: Sample, known: Ports) -> list[str]:
    """Return the inputs whose defaults a complete feed overrides. As in a session, that holds for one run only."""
    is_whole = bool(_required(known)) and feed.keys() >= set(_required(known))
    return [name for name in feed if is_whole and not known[name].required]


def _refuse_gaps(given: Counter[str], lacking: Mapping[str, str]) -> None:
    """Raise UsageError if a sample lacks an input that several other samples have.

    An input that is given once applies to all samples. Otherwise a file is missing, and the previous sample's file must
    not take its place.
    """
    for name, sample in lacking.items():
        if given[name] > 1:
            raise UsageError(f"the sample that begins with {sample} lacks '{name}', which others have; add its file")


def _group_by_sample(parts: Iterable[_Part]) -> Iterator[list[_Part]]:
    """Group the parts into samples. A new sample starts at a repeated name, or in another folder."""
    current: list[_Part] = []
    for part in parts:
        comes_again = any(not earlier.sample.arrays.keys().isdisjoint(part.sample.arrays) for earlier in current)
        last = current[-1].source if current else None
        leaves_folder = last and part.source and not part.source.is_relative_to(last if last.is_dir() else last.parent)
        if comes_again or leaves_folder:
            yield current
            current = []
        current.append(part)
    if current:
        yield current


def _all_parts(specs: Iterable[Any], known: Ports, kind: str) -> Iterator[_Part]:
    for spec, source in (found for given in specs for found in _expand_folder(given, known, kind)):
        samples, is_file = _read_parts(spec, known, kind), isinstance(spec, str | os.PathLike)
        for number, arrays in enumerate(samples, 1):
            name = str(spec) if is_file else ""
            name = f"sample {number} of {name}" if name and len(samples) > 1 else name
            yield _Part(NamedSample(name, arrays, is_file and len(samples) == 1), source)


def _read_parts(spec: Any, known: Ports, kind: str) -> list[Sample]:
    with _naming_the_source(spec):
        parts = [_fit_to_ports(part, known, kind) for part in _read(spec, known, kind)]
    if not parts:
        raise UsageError(f"{_source_of(spec)} holds an empty list of samples; give at least one")
    return parts


def _source_of(spec: Any) -> str:
    return str(spec) if isinstance(spec, str | os.PathLike) else "the arrays"


@contextlib.contextmanager
def _naming_the_source(spec: Any) -> Iterator[None]:
    """Turn any error in the block into a UsageError that says which spec was being read."""
    try:
        yield
    except UsageError as error:
        is_one_of_many = isinstance(spec, Path) and str(spec) not in str(error)
        raise UsageError(f"{spec}: {error}") if is_one_of_many else error from None
    except Exception as error:  # numpy, zipfile, json and protobuf each have many ways to refuse a file
        cause = f"it is not valid JSON ({error})" if isinstance(error, json.JSONDecodeError) else str(error)
        if "pickle" in cause.lower():
            cause = "it holds pickled objects, which are never loaded; save plain arrays"
        raise UsageError(f"cannot read {_source_of(spec)}: {cause}") from None


def _expand_folder(spec: Any, known: Ports, kind: str) -> Iterator[tuple[Any, Path | None]]:
    """Yield a spec and a path for each source in a folder. A spec that is not such a folder is yielded unchanged."""
    folder = folder_of(spec)
    if folder is None or test_data_files(folder, kind):
        yield spec, None
        return
    sources = list(sample_sources(folder, kind))
    if not sources:
        raise UsageError(f"the folder {folder} holds no samples; they are .npz, .npy, .json, .bin or .pb files")
    for source in sources:
        is_named = source.suffix.lower() in ARRAY_SUFFIXES and source.stem in known
        source_spec = f"{source.stem}={source}" if is_named else source
        yield source_spec, source


def read_outputs(specs: Iterable[Any], main: GraphProto) -> list[Sample]:
    return read_samples(specs, ports(main.output), "output")


def _read(spec: Any, known: Ports, kind: str) -> Iterator[Mapping[str, Any]]:
    if isinstance(spec, Mapping):
        yield spec
        return
    if not isinstance(spec, str | os.PathLike):
        if len(required := _required(known)) != 1:
            raise UsageError(f"the model has {len(required)} {kind}s, so each sample must be a dict of arrays by name")
        yield {required[0]: spec}
        return
    text = str(spec).strip()
    if named := _split_name_and_source(text, known):
        port = find_port(named[0], known)
        yield {port.name: _read_array(named[1], port)}
    elif os.path.isdir(text):
        yield _read_test_data(Path(text), known, kind)
    elif text.lower().endswith(".npz"):
        yield from _read_npz(Path(text), known)
    elif text.lower().endswith(".json"):
        content = json.loads(Path(text).read_bytes(), object_hook=_polygraphy_array)
        for sample in content if isinstance(content, list) else [content]:
            if not isinstance(sample, dict):
                raise ValueError('it should be an object such as {"NAME": [1, 2]}, or a list of them')
            yield sample
    elif len(required := _required(known)) == 1:
        yield {required[0]: _read_array(text, known[required[0]])}
    else:
        names = ", ".join(list(known)[:8])
        raise UsageError(f"'{text}' names no {kind}; give each of {names} as NAME=FILE or as numbers, NAME=[1,2]")


def _split_name_and_source(text: str, known: Ports) -> tuple[str, str] | None:
    """Split NAME=SOURCE, where both halves may contain an = too. Return None if the text has another form."""
    splits = [(text[:at].strip(), text[at + 1 :].strip()) for at in range(len(text)) if text[at] == "="]
    with_known_name = [split for split in splits if split[0] in known]
    if with_known_name:
        return with_known_name[-1]
    return splits[0] if splits and not os.path.exists(text) else None


def _required(known: Ports) -> list[str]:
    return [name for name, port in known.items() if port.required]


def _read_npz(path: Path, known: Ports) -> Iterator[Sample]:
    runs: dict[int, Sample] = {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.namelist():
            name = member.removesuffix(".npy")
            run, name = (0, name) if name in known else run_and_name(name)
            with archive.open(member) as file:
                runs.setdefault(run, {})[name] = _read_npy(file)
    numpy_names = [f"arr_{index}" for index in range(len(_required(known)))]  # what savez calls unnamed arrays
    for run in sorted(runs) or [0]:
        sample = runs.get(run, {})
        if list(sample) == numpy_names and known.keys().isdisjoint(sample):
            sample = dict(zip(known, sample.values()))
        yield sample


def _read_npy(file: Any) -> np.ndarray:
    return np.lib.format.read_array(file, allow_pickle=False)


def _read_test_data(folder: Path, known: Ports, kind: str) -> Sample:
    sample = {}
    for index, file in sorted(test_data_files(folder, kind).items()):
        name, array = _read_pb(file)
        if name not in known and index < len(known):  # such files often go by position alone
            name = list(known)[index]
        sample[name] = array
    return sample


def _read_pb(path: Path) -> tuple[str, np.ndarray]:
    tensor = TensorProto.FromString(path.read_bytes())
    if tensors.is_external(tensor) or not tensor.data_type:
        raise ValueError("it is not a whole TensorProto")
    return tensor.name, tensors.to_array(tensor, path.parent)


def _polygraphy_array(entry: dict[str, Any]) -> Any:
    if "polygraphy_class" not in entry:
        return entry
    if "array" not in entry:
        raise ValueError(f"it holds a {entry['polygraphy_class']}; save numpy arrays")
    return _read_npy(io.BytesIO(base64.b64decode(entry["array"], validate=True)))


def _read_array(source: str, port: Port) -> Any:
    if port.element_type != TensorProto.STRING or source.lower().endswith((".npy", ".npz", ".pb")):
        source = os.path.expanduser(source)  # sh and zsh leave a ~ behind an = as it is
    if source.lower().endswith(".npz"):
        return _pick_array(next(_read_npz(Path(source), {port.name: port})), port)
    if source.lower().endswith(".json"):
        content = json.loads(Path(source).read_bytes(), object_hook=_polygraphy_array)
        return _pick_array(content, port) if isinstance(content, dict) else content
    if source.lower().endswith(".npy"):
        with open(source, "rb") as file:
            return _read_npy(file)
    if source.lower().endswith(".pb"):
        _, array = _read_pb(Path(source))
        return array
    if raw := RAW_FILE.fullmatch(source):
        return _read_raw(Path(raw[1]), port, parse_shape(raw[2]) if raw[2] else None)
    if port.element_type == TensorProto.STRING:
        return json.loads(source) if source.startswith(("[", '"')) else source
    try:
        spelled = re.sub(r"inf(inity)?", "Infinity", source.lower()).replace("nan", "NaN")
        return json.loads(f"[{spelled}]" if "," in spelled and not spelled.startswith("[") else spelled)
    except json.JSONDecodeError:
        raise ValueError("it is neither numbers, such as [515], nor an .npz, .npy, .pb, .json or .bin file") from None


def _pick_array(arrays: Mapping[str, Any], port: Port) -> Any:
    if port.name not in arrays and len(arrays) != 1:
        raise ValueError(f"it holds {len(arrays)} arrays, and none is called '{port.name}'; save that one alone")
    return arrays[port.name] if port.name in arrays else next(iter(arrays.values()))


def _read_raw(path: Path, port: Port, shape: list[int] | None) -> np.ndarray:
    if not shape:
        shape = [-1] if port.dims is None else [dim if isinstance(dim, int) else -1 for dim in port.dims]
    if shape.count(-1) > 1:
        raise ValueError(f"{port}, so the file's size does not give its shape; add it, as in {path.name}:1x515x80")
    dtype, size = tensors.numpy_type(port.element_type), path.stat().st_size
    unit = abs(math.prod(shape)) * dtype.itemsize
    fits = size % unit == 0 if -1 in shape and unit else size == unit
    if dtype.kind == "O" or not fits:
        raise ValueError(f"its {size} bytes do not make {dtype} of shape {shape}; check its type and shape")
    return np.fromfile(path, dtype).reshape(shape)


def _fit_to_ports(part: Mapping[str, Any], known: Ports, kind: str) -> Sample:
    """Convert the arrays to the declared types, and check the shapes of inputs."""
    fitted = {}
    for name, value in part.items():
        port = find_port(str(name), known)
        array = _convert(np.asarray(value), port)
        if array.size == 1 and port.dims is not None and port.accepts([1] * len(port.dims)):
            array = array.reshape([1] * len(port.dims))
        if kind == "input" and not port.accepts(array.shape):
            raise UsageError(f"{port}, but the array given has shape {list(array.shape)}")
        fitted[port.name] = array
    return {name: fitted[name] for name in known if name in fitted}


def _convert(array: np.ndarray, port: Port) -> np.ndarray:
    """Convert an array to the declared type. Floats are rounded, and any other loss is refused."""
    if not port.element_type:
        return array
    if array.dtype.kind == "V" and array.itemsize == tensors.numpy_type(port.element_type).itemsize:
        array = array.view(tensors.numpy_type(port.element_type))  # how numpy saves bfloat16 and its like
    if array.dtype == object and not all(isinstance(item, str | bytes) for item in array.flat):
        raise UsageError(f"{port}, but it was given something other than an array of that type")
    array = tensors.portable(array)
    if (array.dtype.kind in "SU") != (port.element_type == TensorProto.STRING) or array.dtype.kind not in "SUbiuf":
        raise UsageError(f"{port}, but the array given holds {'text' if array.dtype.kind in 'SU' else array.dtype}")
    if array.dtype == tensors.numpy_type(port.element_type):
        return array
    converted = tensors.convert(array, port.element_type)
    if not _is_lossless(array, converted, port.element_type):
        raise UsageError(f"{port}, which cannot hold the {array.dtype} values given; convert them yourself")
    return converted


def _is_lossless(given: np.ndarray, converted: np.ndarray, element_type: int) -> bool:
    if given.dtype.kind in "SU":
        return True
    if given.dtype.kind == "f" and tensors.is_float(element_type):
        return np.array_equal(np.isfinite(given), np.isfinite(converted))
    with np.errstate(all="ignore"):
        return bool(((converted == given) & (converted.astype(given.dtype) == given)).all())


def folder_of(spec: Any) -> Path | None:
    """Return the folder that the spec names, or None if it names no folder."""
    is_folder = isinstance(spec, str | os.PathLike) and os.path.isdir(str(spec).strip())
    return Path(str(spec).strip()) if is_folder else None


def test_data_files(folder: Path, kind: str) -> dict[int, Path]:
    """Return a folder's files in ONNX's test data layout, by position. `kind` is "input" or "output"."""
    matches = ((TEST_DATA_FILE.fullmatch(file.name), file) for file in folder.iterdir())
    return {int(match[2]): file for match, file in matches if match and match[1].lower() == kind}


def sample_sources(folder: Path, kind: str) -> Iterator[Path]:
    """Yield a folder's sample files and folders of test data, at any depth.

    Files come first, since they may apply to all the folders.
    """
    if test_data_files(folder, kind):
        yield folder
        return
    data_sets = list(folder.glob("test_data_set_*"))  # the files beside these folders belong to the model
    for entry in sorted(data_sets or _entries(folder), key=lambda path: (path.is_dir(), _natural_order(path.name))):
        if entry.is_dir():
            yield from sample_sources(entry, kind)
        elif entry.suffix.lower() in (*SAMPLE_SUFFIXES, *ARRAY_SUFFIXES) and not TEST_DATA_FILE.fullmatch(entry.name):
            yield entry


def skipped_files(specs: Iterable[Any], kind: str) -> Iterator[Path]:
    """Yield the files in the given folders that `sample_sources` leaves out."""
    for folder in filter(None, map(folder_of, specs)):
        read = set(sample_sources(folder, kind))
        for file in _files(folder):
            if file not in read and not TEST_DATA_FILE.fullmatch(file.name):
                yield file


def _files(folder: Path) -> Iterator[Path]:
    for entry in sorted(_entries(folder)):
        yield from _files(entry) if entry.is_dir() else [entry]


def _entries(folder: Path) -> list[Path]:
    """List a folder, without the hidden files that file managers and archivers leave behind."""
    return [entry for entry in folder.iterdir() if not entry.name.startswith((".", "__"))]


def _natural_order(name: str) -> list[str | int]:
    """Return a sort key with which step2 comes before step10."""
    return [int(part) if position % 2 else part.lower() for position, part in enumerate(re.split(r"([0-9]+)", name))]
