"""Of a message or a side, only the engine's own words are shared."""

from pathlib import Path

import pytest

import reducer
from reducer.privacy.text import is_public, public_message
from tests import support
from tests.support import SHARED_FILES, SOFTSIGN, standin

MESSAGE = "Node input 't0' is not a graph input, initializer, or output of a previous node."


@pytest.mark.parametrize(
    "message",
    [
        MESSAGE,
        "Non-zero status code returned while running Reshape node. Name:'n0' Input shape:{2,3}, requested shape:{4,-1}",
        "Could not find any implementation for node {ForeignNode[(Unnamed Layer* 3) [Shuffle] + n0...n3]}.",
        "CUDNN_STATUS_BAD_PARAM in com.microsoft.FusedConv(1) ; expr=cudaMemcpy(dst_data, src_data, bytes)",
        "FrontEnd API failed with OpConversionFailure: MatMul_4",
    ],
)
def test_an_engines_own_message_stays_whole(message):
    assert public_message(message, [], []) == message


@pytest.mark.parametrize(
    ("message", "shared"),
    [
        ("no kernel in '/srv/Client Files/model cache/kernels.bin', or here", "no kernel in <private>, or here"),
        ('no kernel in "..\\model (1)\\cache" or here', "no kernel in <private> or here"),
        ("no kernel in ../new model cache/first run\nsecond line", "no kernel in <private>\nsecond line"),
        ("/build/model/core/reshape_helper.h:45 failed", "reshape_helper.h:45 failed"),
        ("C:\\work\\heron_merger.cc:45 failed", "<private> failed"),
        ("cannot open model.engine on server.local for user@host", "cannot open <private> on <private> for <private>"),
        ("GPU=0 ; hostname=node ; at 0x7f3a2c0d1e00 or 10.1.2.3", "GPU=0 ; <private> ; at <private> or <private>"),
        ("denied to jvoskuijlen with aB3xQ9kZ 730418295561 kontoauszüge", "denied to <private> with <private>"),
    ],
)
def test_all_else_is_a_gap(message, shared):
    assert public_message(message, [], []) == shared


@pytest.mark.parametrize("source", ["getpass.getuser", "socket.gethostname"])
def test_this_machines_name_is_a_gap_unless_the_gap_would_give_it_away(monkeypatch, source):
    monkeypatch.setattr(source, lambda: "node")
    assert public_message(MESSAGE, [], []) == MESSAGE
    monkeypatch.setattr(source, lambda: "gpu-node-7")
    assert public_message("denied to gpu-node-7.", [], []) == "denied to <private>."


def test_a_forbidden_word_is_a_gap_wherever_it_stands():
    assert "previous" not in public_message(MESSAGE, [], ["previous"])


def test_a_setting_is_public_only_in_the_engines_words():
    assert all(map(is_public, [("use_tf32", "0"), ("disable", "QDQS8ToU8Transformer"), ("env.OMP_NUM_THREADS", "1")]))
    own = [
        ("config.session.heron_merger", "1"),
        ("disable", "SandpiperFusion"),
        ("precision", "model"),
        ("plover", "1"),
    ]
    assert not any(map(is_public, own))


def test_only_the_variables_and_entries_that_the_failure_needs_are_shared(monkeypatch):
    monkeypatch.setenv("ORT_LICENSE_KEY", "730418295561")
    target = standin(when="os.environ.get('ORT_DISABLE_FLASH_ATTENTION') and os.environ.get('ORT_HERON')")
    target += ",config.session.client_model=1,disable=ClientFusion,env.ORT_DISABLE_FLASH_ATTENTION=1,env.ORT_HERON=1"
    assert reducer.reduce(**support.write(SOFTSIGN), target=target).exit_code == 0
    assert not any(support.holds_text(word, *SHARED_FILES) for word in ("LICENSE", "7304", "lient", "HERON"))
    issue = Path("repro.md").read_text()
    assert "`ORT_DISABLE_FLASH_ATTENTION=1`" in issue and "--target-set KEY=VALUE" in issue


def test_a_name_that_the_engine_makes_up_is_no_audit_hit():
    model = support.parse("g (float[4,6] x) => (float[4,6] y) { [MatMul_4] t = Tanh (x) [FrontEnd] y = Softsign (t) }")
    result = reducer.reduce(
        **support.write(model), target=standin(effect="error", message="FrontEnd failed at MatMul_4")
    )
    assert result.exit_code == 0 and "FrontEnd failed at MatMul_4" in Path("repro.md").read_text()
