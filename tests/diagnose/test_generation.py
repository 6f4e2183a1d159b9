"""--generate, --prompt, and wildcards in --state."""

import json
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tokenizers

import reducer
from reducer.model import state
from reducer.model.decoder import Decoder
from reducer.model.inputs import ports
from reducer.model.language import Language
from tests import decoders, support
from tests.decoders import PROMPT, WEIGHTS, decoder, merged, save, true_logits, true_text
from tests.support import noise, parse, standin

SAMPLE = {"input_ids": PROMPT}
STATES = noise(1, 5, 8)
LATE_FAULT = {
    "places": WEIGHTS["places"] * np.where(np.arange(40) < 7, 1, -9)[:, None].astype(np.float32)
}  # from step 5 on


def generate(model, count=8, command=reducer.compare, **flags):
    flags = {"inputs": SAMPLE, "target": "cpu"} | flags
    if "original" in flags:
        flags["original"] = save(flags["original"], "original.onnx")
    return command(save(model), generate=count, **flags)


def parting(result):
    found = result.findings["generation"]
    return result.exit_code, found["first_difference"], found["expected"], found["actual"]


def with_tie(step, lead):
    """A bias with which the runner-up of a step is this far behind the true token. Negative leads put it ahead."""
    logits, bias = true_logits(step + 1)[step], WEIGHTS["bias"].copy()
    second, first = np.argsort(logits)[-2:]
    bias[second] = logits[first] - logits[second] - lead
    return {"bias": bias}


@pytest.mark.parametrize("layout", [{}, {"positions": False}, {"cache": "float16"}, {"cache": ""}])
def test_a_healthy_decoder_writes_the_true_text(layout):
    assert parting(generate(decoder(**layout), 6)) == (0, None, true_text(6), true_text(6))


def test_a_merged_decoder_keeps_the_encoders_cache_of_the_first_step():
    result = generate(merged(), inputs={**SAMPLE, "encoder_hidden_states": STATES})
    assert parting(result) == (0, None, true_text(8, PROMPT, STATES), true_text(8, PROMPT, STATES))


@pytest.mark.parametrize("positions", [(True, True), (True, False), (False, True)])
def test_the_step_at_which_a_conversion_leaves_the_text_is_found_with_its_node(positions):
    given = {"model": decoder(positions[0], **LATE_FAULT), "original": decoder(positions[1])}
    assert generate(**given, count=5).exit_code == 0
    assert parting(generate(**given)) == (1, 5, true_text(8), true_text(8, **LATE_FAULT))
    result = generate(**given, command=reducer.reduce, fix="fixed.onnx")
    assert parting(result) == (1, 5, true_text(8), true_text(6, **LATE_FAULT))
    assert (result.verdict, result.findings["nodes"]) == ("conversion", ["place"])
    assert parting(reducer.compare("fixed.onnx", inputs=SAMPLE, target="cpu", generate=8))[3] == true_text(8)


def test_a_broken_node_inside_a_merged_decoder_is_named_and_restored_in_both_branches():
    sample = {**SAMPLE, "encoder_hidden_states": STATES}
    broken = merged(keys=WEIGHTS["keys"][::-1])
    result = generate(broken, command=reducer.reduce, original=merged(), inputs=sample, fix="fixed.onnx")
    assert (result.verdict, result.findings["nodes"]) == ("conversion", ["key"])
    fixed = reducer.compare("fixed.onnx", inputs=sample, target="cpu", generate=20)
    assert parting(fixed)[3] == true_text(20, PROMPT, STATES)


def test_a_near_tie_is_no_failure_and_hides_no_later_one():
    original = decoder(**with_tie(2, 1e-3))
    for command in (reducer.compare, reducer.reduce):
        result = generate(decoder(**with_tie(2, -1e-3)), command=command, original=original)
        found = result.findings["generation"]
        assert (found["first_difference"], found["near_tie"]) == (2, True)
        assert result.verdict in ("within_bar", "agree") and "near tie" in result.summary
        later = generate(decoder(**with_tie(2, -1e-3), **LATE_FAULT), command=command, original=original)
        assert later.verdict in ("beyond_bar", "conversion") and parting(later)[1] == 5


def test_a_metric_judges_every_step_of_the_true_text_in_the_place_of_the_text():
    given = {"model": decoder(**LATE_FAULT), "original": decoder(), "count": 6}
    assert [generate(**given, metric=f"top1:{limit}").exit_code for limit in (0.8, 0.9)] == [0, 1]


def test_each_row_of_a_padded_batch_stops_at_its_end_token():
    short = PROMPT[:, 1:]
    Path("generation_config.json").write_text(json.dumps({"eos_token_id": [7, true_text(3)[-1]]}))
    batch = {"input_ids": [PROMPT[0], [0, *short[0]]], "attention_mask": [[1, 1, 1], [0, 1, 1]]}
    found = generate(decoder(), 6, inputs=batch).findings["generation"]["prompts"]
    assert [one["actual"] for one in found] == [true_text(3), true_text(6, short)]
    assert parting(generate(decoder(**LATE_FAULT), original=decoder()))[:3] == (0, None, true_text(3))


@pytest.mark.parametrize("command", [reducer.compare, reducer.reduce])
def test_each_prompt_starts_from_an_empty_cache(command):
    prompts = [PROMPT[:, :1], PROMPT]
    result = generate(decoder(**LATE_FAULT), 6, command, original=decoder(), inputs=[{"input_ids": p} for p in prompts])
    found = result.findings["generation"]["prompts"]
    assert [one["expected"] for one in found] == [true_text(6, prompt) for prompt in prompts]
    assert [one["first_difference"] for one in found] == [None, 5]


def test_a_bug_that_needs_a_long_cache_is_reduced_and_no_token_is_shared():
    target = standin("Concat", when="x[0].shape[2] > 4", gain=3.0)
    assert generate(decoder(), 3, target=target).exit_code == 0
    result = generate(decoder(), command=reducer.reduce, target=target)
    assert result.verdict == "bug" and "Concat" in support.operators()
    assert parting(result)[1] >= 3
    assert not {*PROMPT[0], *(token for token in true_text(8) if token > 999)} & set(support.numbers("repro"))


def test_a_target_that_fails_in_a_later_step_fails_there():
    target = standin("Concat", "error", "x[0].shape[2] > 3")
    assert parting(generate(decoder(), target=target)) == (1, 2, true_text(8), true_text(2))


def write_tokenizer(path):
    words = {f"w{number}": number for number in range(decoders.VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.enable_padding(length=9)
    tokenizer.save(path)


@pytest.mark.parametrize("folder", [".", "onnx"])
def test_a_prompt_goes_through_the_tokenizer_beside_the_model_or_above_it(folder):
    Path("onnx").mkdir()
    given = {"model": save(decoder(), "onnx/model.onnx"), "target": "cpu", "prompt": "w1217 w2903 w1650"}
    with pytest.raises(reducer.UsageError, match=r"tokenizer\.json"):
        reducer.compare(**given, generate=3)
    write_tokenizer(f"{folder}/tokenizer.json")
    assert " ".join(f"w{token}" for token in true_text(3)) in reducer.compare(**given, generate=3).summary
    assert reducer.compare(**given).exit_code == 0


@support.posix_only
def test_the_printed_command_keeps_the_prompt_as_it_is():
    write_tokenizer("tokenizer.json")
    prompt = "-w1 'w2' $(w3) w4\nw5 \\n é\n"
    result = generate(decoder(**LATE_FAULT), original=decoder(), inputs=None, prompt=prompt)
    words = result.summary.partition("Find the cause: ortreduce")[2]
    assert f"--prompt={prompt}|" in subprocess.check_output(["bash", "-c", f"printf '%s|' {words}"], text=True)


def test_the_end_token_may_lie_beside_the_original():
    Path("far/onnx").mkdir(parents=True)
    Path("far/config.json").write_text(json.dumps({"eos_token_id": true_text(2)[-1]}))
    given = {"model": save(decoder()), "inputs": SAMPLE, "target": "cpu", "generate": 5}
    assert "No end token" in reducer.compare(**given).summary
    assert parting(reducer.compare(**given, original=save(decoder(), "far/onnx/original.onnx")))[3] == true_text(2)


@pytest.mark.parametrize(
    ("model", "flags", "said"),
    [
        (support.SOFTSIGN, {"inputs": noise(4, 6)}, "input named input_ids"),
        (parse("g (int64[1,n] input_ids) => (int64[1,n] y) { y = Neg (input_ids) }"), {}, "output named logits"),
        (merged(), {}, "run the encoder"),
        (decoder(), {"inputs": {**SAMPLE, "attention_mask": [[1, 1, 0]]}}, "pad the prompts on the left"),
        (decoder(), {"count": 99}, "fails at step 38 of sample 1 .* use --generate 38"),
        (decoder(), {"count": 0}, "from 1 to"),
        (decoder(), {"inputs": None}, "give --prompt"),
        (decoder(), {"outputs": "logits"}, "does not go with --outputs"),
        (decoder(), {"target": "cpu,threads=2"}, "does not go with threads"),
    ],
)
def test_what_cannot_be_driven_is_refused(model, flags, said):
    with pytest.raises(reducer.UsageError, match=said):
        generate(model, **flags)


def test_logits_that_are_all_tied_cannot_pass():
    flat = {"head": WEIGHTS["head"] * np.float32(1e-5), "bias": WEIGHTS["bias"] + 10}
    result = generate(decoder(**flat | {"head": -flat["head"]}), original=decoder(**flat))
    assert (result.exit_code, result.verdict) == (2, "undecided")


@pytest.mark.parametrize(
    ("dims", "shape"),
    [
        ("batch_size,4,past_sequence_length,16", (2, 4, 0, 16)),
        ("batch_size,4,past_sequence_length,kv_cache_dim", (2, 4, 0, 24)),
        ("2,batch_size,4,past_seq_len,16", (2, 2, 4, 0, 16)),
        ("batch_size_x_num_heads,16,past_sequence_length", (6, 16, 0)),
        ("?,4,?,16", (2, 4, 0, 16)),
        ("batch_size,32,4", (2, 32, 4)),
    ],
)
def test_the_shape_of_an_empty_cache(dims, shape):
    Path("genai_config.json").write_text(
        json.dumps({"model": {"decoder": {"head_size": 24, "num_key_value_heads": 3}}})
    )
    main = parse(f"g (int64[b,n] input_ids, float16[{dims}] past) => (float16[{dims}] present) {{ }}").graph
    found = Decoder(ports(main.input), ports(main.output), state.likely(main), Language([Path("model.onnx")]))
    cache = found.feed(found.first_step({"input_ids": np.ones((2, 3), int)}))["past"]
    assert (cache.shape, cache.dtype) == (shape, np.float16)


def test_a_wildcard_pairs_states_by_what_it_stands_for():
    inputs, outputs = (
        ", ".join(f'float[n] "{name}"' for name in names.split()) for names in ("p.1 p.10 h", "q.10 q.1 h_out")
    )
    main = parse(f"g ({inputs}) => ({outputs}) {{ }}").graph
    pairs = {"p.1": "q.1", "p.10": "q.10"}
    assert state.parse(["q.*=p.*"], main) == state.parse(["'q.*=p.*'"], main) == pairs
    assert state.as_specs(pairs | {"h": "h_out"}, main) == ["q.*=p.*", "h_out=h"]
    for spec, said in (
        ("r.*=p.*", "matches no output"),
        ("q.*=h", "matches no output"),
        ("p.*=q.*", "wrong way round"),
    ):
        with pytest.raises(reducer.UsageError, match=said):
            state.parse([spec], main)


@pytest.mark.processes
def test_capture_prints_the_state_of_a_decoder_and_its_command_runs_each_text_anew():
    save(decoder())
    with reducer.capture() as commands:
        for _ in range(2):
            decoders.decode_plainly("model.onnx", 3)
    _, *words = shlex.split(commands[0])
    assert words[-2:] == ["--state", "present.0.key=past_key_values.0.key"]
    done = support.cli("compare", *words, *shlex.split(commands[1])[4:-2], "--json")
    assert [sample["ok"] for sample in json.loads(done.stdout)["samples"]] == [True] * 6


@support.needs_browser
@pytest.mark.processes
def test_a_browser_writes_the_same_text():
    result = generate(merged(), target="web,ort=1.30.0", inputs={**SAMPLE, "encoder_hidden_states": STATES})
    assert parting(result) == (0, None, true_text(8, PROMPT, STATES), true_text(8, PROMPT, STATES))


def test_an_end_token_that_is_no_whole_number_is_refused():
    Path("generation_config.json").write_text('{"eos_token_id": "2"}')
    with pytest.raises(reducer.UsageError, match="eos_token_id is '2'"):
        _ = Language([Path("model.onnx")]).end_tokens


def test_a_release_of_tokenizers_with_another_interface_is_named(monkeypatch):
    write_tokenizer("tokenizer.json")
    monkeypatch.setattr(tokenizers, "Tokenizer", type("Tokenizer", (), {}))
    language = Language([Path("model.onnx")])
    assert language.decode([1]) is None
    with pytest.raises(reducer.UsageError, match="tokenizers<1"):
        language.encode("w1", is_continued=True)
