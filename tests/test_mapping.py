from pathlib import Path

from reducer import mapping


def test_files_are_mapped_up_to_the_limit_and_read_beyond_it(monkeypatch):
    monkeypatch.setattr(mapping, "SMALL_FILE_BYTES", 4)
    monkeypatch.setattr(mapping, "_most_mappings", lambda: 2)
    monkeypatch.setattr(mapping, "_mappings", type(mapping._mappings)())
    for name in "abc":
        Path(name).write_text(f"..{name * 3}.")
    parts = [mapping.file_bytes(Path(name), 2, 3) for name in "abca"]
    assert [part.tobytes() for part in parts] == [b"aaa", b"bbb", b"ccc", b"aaa"]
    assert [part.flags.owndata for part in parts] == [False, False, True, False]
