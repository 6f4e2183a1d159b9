"""Of a message or a side, only the engine's own words are shared."""

from pathlib import Path

import numpy as np
import pytest

import reducer
from reducer.privacy.text import Own, is_public, public_message
from reducer.runtime.trackers import pytorch_search_link
from tests import support
from tests.support import SHARED_FILES, SOFTSIGN, standin

OWN = Own(["Reshape", "FusedConv", "MatMul", "com.microsoft"], [1537])
MESSAGE = "Node input 't0' is not a graph input, initializer, or output of a previous node."


@pytest.mark.parametrize(
    "message",
    [
        MESSAGE,
        "Non-zero status code returned while running Reshape node. Name:'n0' Input shape:{2,3}, requested shape:{4,-1}",
        "Could not find any implementation for node {ForeignNode[(Unnamed Layer* 3) [Shuffle] + n0...n3]}.",
        "CUDNN_STATUS_BAD_PARAM in com.microsoft.FusedConv(1) ; expr=cudaMemcpy(dst_data, src_data, bytes)",
        "FrontEnd API failed with OpConversionFailure: MatMul_4",
        "Status Message: stod",
        "vector::_M_range_check: __n (which is 5) >= this->size() (which is 3)",
        "CUDA failure 700: an illegal memory access was encountered ; GPU=0 ; line=123",
        "matmul_helper.h:159 Compute MatMul dimension mismatch",
        "Invalid input/output, as 1537 / 2 is not 65535, and input_shape.NumDimensions() == 4 was false.",
    ],
)
def test_an_engines_own_message_stays_whole(message):
    assert public_message(message, OWN, [], []) == message


@pytest.mark.parametrize(
    ("message", "shared"),
    [
        ("no kernel in '/srv/Client Files/model cache/kernels.bin', or not", "no kernel in <private>, or not"),
        ('no kernel in "..\\model (1)\\cache" or not', "no kernel in <private> or not"),
        ("no kernel in ../new model cache/first run\ninvalid input", "no kernel in <private>\ninvalid input"),
        ("/build/model/core/reshape_helper.h:45 failed", "reshape_helper.h:45 failed"),
        ("C:\\work\\heron_merger.cc:45 failed", "<private> failed"),
        ("cannot open model.engine on server.local for user@host", "cannot open <private> on <private> for <private>"),
        ("GPU=0 ; hostname=node ; at 0x7f3a2c0d1e00 or 10.1.2.3", "GPU=0 ; <private> ; at <private> or <private>"),
        ("denied to jvoskuijlen with aB3xQ9kZ 730418295561 kontoauszüge", "denied to <private>"),
        ("key: 4821-7712-0459, port: 4821, call: +49 30 12 34 56", "key: <private> port: <private> call: <private>"),
        ("peer: fd12:3456:7890::17 or 00:1a:2b:3c:4d:5e", "peer: <private> or <private>"),
        ("failed on bank-core-7, on gpu-node or on DataLake", "failed on <private> on <private> or on <private>"),
        ("failed: Golden Gate Bank", "failed: <private>"),
    ],
)
def test_all_else_is_a_gap(message, shared):
    assert public_message(message, OWN, [], []) == shared


@pytest.mark.parametrize("secret", ["[10, 42, 17, 93]", "14h37", "14:37"])
def test_short_numbers_that_make_an_address_or_a_time_are_a_gap(secret):
    assert not any(map(str.isdigit, public_message(f"failed at {secret}", OWN, [], [])))


def test_a_verb_of_a_new_message_stays():
    assert public_message("no kernel suits the node", OWN, [], []) == "no kernel suits the node"


def test_the_reason_after_a_path_with_spaces_stays():
    message = "Failed to open /mnt/data/Deep Search Model/graph.bin: No such file or directory"
    assert public_message(message, OWN, [], []) == "Failed to open <private> No such file or directory"


@pytest.mark.parametrize("source", ["getpass.getuser", "socket.gethostname"])
def test_this_machines_name_is_a_gap_unless_the_gap_would_give_it_away(monkeypatch, source):
    monkeypatch.setattr(source, lambda: "node")
    assert public_message(MESSAGE, OWN, [], []) == MESSAGE
    monkeypatch.setattr(source, lambda: "model_cache")
    assert public_message("denied to model_cache.", OWN, [], []) == "denied to <private>."


def test_a_forbidden_word_is_a_gap_wherever_it_stands():
    assert "previous" not in public_message(MESSAGE, OWN, [], ["previous"])


def test_a_setting_is_public_only_in_the_engines_words():
    assert all(map(is_public, [("use_tf32", "0"), ("disable", "QDQS8ToU8Transformer"), ("env.OMP_NUM_THREADS", "1")]))
    own = [
        ("config.session.heron_merger", "1"),
        ("disable", "SandpiperFusion"),
        ("precision", "model"),
        ("plover", "1"),
        ("env.ORT_LICENSE_KEY", "730418"),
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


def test_the_runtimes_own_reason_stays_when_it_is_one_odd_word():
    model = support.parse("g (string[3] s) => (float[3] y) { y = Cast <to = 1> (s) }")
    given = support.write(model, {"s": np.array(["1.5", "unknown", "2"])})
    assert reducer.reduce(**given, target="cpu", reference="none").exit_code == 0
    assert "Status Message: stod" in Path("repro.md").read_text()


def test_a_link_to_pytorchs_tracker_names_the_repros_functions():
    assert pytorch_search_link(["roll", "__floordiv__"]).endswith("+roll+floordiv")
