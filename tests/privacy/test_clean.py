import pytest

from reducer.privacy.clean import clean_text

MESSAGE = "Node input 't0' is not a graph input, initializer, or output of a previous node."


@pytest.mark.parametrize("source", ["getpass.getuser", "socket.gethostname"])
def test_a_name_is_masked_unless_the_gap_would_give_it_away(monkeypatch, source):
    monkeypatch.setattr(source, lambda: "node")
    assert clean_text(MESSAGE, [], []) == MESSAGE
    monkeypatch.setattr(source, lambda: "jvoskuijlen")
    assert clean_text("denied to jvoskuijlen.", [], []) == "denied to <name>."


def test_a_forbidden_word_is_masked_wherever_it_stands():
    assert "previous" not in clean_text(MESSAGE, [], ["previous"])
