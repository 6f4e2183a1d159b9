"""Tiny decoders in the common layouts. Each token depends on all earlier ones and on its position."""

import numpy as np
import onnx
import onnxruntime

from tests.support import noise, parse

WIDTH, VOCABULARY = 8, 3000
PROMPT = np.array([[1217, 2903, 1650]])
WEIGHTS = {
    "table": noise(VOCABULARY, WIDTH, seed=1),
    "places": noise(40, WIDTH, seed=2),
    "keys": noise(WIDTH, WIDTH, seed=3),
    "head": noise(WIDTH, VOCABULARY, seed=4),
    "bias": np.zeros(VOCABULARY, np.float32),
    "zero": np.array([0]),
    "one": np.array([1]),
    "two": np.array([2]),
    "last": np.array([-1]),
    "end": np.array([1000]),
    "axis": np.array(1),
}
COUNT_POSITIONS = """
    counted = CumSum <exclusive = 1> (attention_mask, axis)
    new = Shape <start = 1> (input_ids) back = Neg (new) position_ids = Slice (counted, back, end, one)
"""
EMBED = "t = Gather (table, input_ids) [place] p = Gather (places, position_ids) x = Add (t, p)"
SCORE = "[squash] h = Softsign (mixed) s = MatMul (h, head) logits = Add (s, bias)"


def decoder(positions=True, cache="float", **changed):
    """The cache holds a key for each token. `cache` is its type, or "" for a decoder that is fed its whole text."""
    ports = "int64[batch,new] input_ids, int64[batch,total] attention_mask"
    ports += ", int64[batch,new] position_ids" * positions
    outputs, keep = f"float[batch,new,{VOCABULARY}] logits", "all = Identity (k)"
    if cache:
        ports += f', {cache}[batch,1,past,{WIDTH}] "past_key_values.0.key"'
        outputs += f', {cache}[batch,1,total,{WIDTH}] "present.0.key"'
        keep = f"""narrow = Cast <to = {1 if cache == "float" else 10}> (k) fresh = Unsqueeze (narrow, one)
            "present.0.key" = Concat <axis = 2> ("past_key_values.0.key", fresh)
            wide = Cast <to = 1> ("present.0.key") all = Squeeze (wide, one)"""
    nodes = f"""{"" if positions else COUNT_POSITIONS} {EMBED} [key] k = MatMul (x, keys) {keep}
        real = Cast <to = 1> (attention_mask) weights = Unsqueeze (real, one) sum = MatMul (weights, all)
        wave = Sin (sum) mixed = Add (x, wave) {SCORE}"""
    return parse(f"g ({ports}) => ({outputs}) {{ {nodes} }}", **WEIGHTS | changed)


def merged(**changed):
    """An encoder-decoder's merged decoder. With its cache, it gives an empty constant for the encoder's keys."""
    caches = [f"0.{side}.key" for side in ("decoder", "encoder")]
    ports = "int64[batch,new] input_ids, float[batch,frames,8] encoder_hidden_states, bool[1] use_cache_branch"
    ports += "".join(f', float[batch,past_{at},8] "past_key_values.{name}"' for at, name in enumerate(caches))
    outputs = f"float[batch,new,{VOCABULARY}] logits"
    outputs += "".join(f', float[batch,total_{at},8] "present.{name}"' for at, name in enumerate(caches))

    def branch(own, cross, given):
        return f"""b () => (float[?,?,?] scores, float[?,?,?] own, float[?,?,?] given) {{
            x = Gather (table, input_ids) [key] k = MatMul (x, keys) own = {own} cross = {cross} given = {given}
            a = ReduceSum (own, one) c = ReduceSum (cross, one) both = Add (a, c) wave = Sin (both)
            mixed = Add (x, wave) h = Softsign (mixed) [score] scores = MatMul (h, head) }}"""

    first = branch("Identity (k)", "MatMul (encoder_hidden_states, crossing)", "Identity (cross)")
    later = branch(
        'Concat <axis = 1> ("past_key_values.0.decoder.key", k)',
        'Identity ("past_key_values.0.encoder.key")',
        "Identity (nothing)",
    )
    results = ", ".join(["logits", *(f'"present.{name}"' for name in caches)])
    node = f"[switch] {results} = If (use_cache_branch) <then_branch = {later}, else_branch = {first}>"
    more = {"crossing": noise(WIDTH, WIDTH, seed=5), "nothing": np.zeros((0, 1, WIDTH), np.float32)}
    return parse(f"g ({ports}) => ({outputs}) {{ {node} }}", **WEIGHTS | more | changed)


def true_logits(count, prompt=PROMPT, states=None, **changed):
    """The logits of each step of a greedy text, computed in numpy from the whole text. `states` are an encoder's."""
    weights, text, rows = WEIGHTS | changed, list(prompt[0]), []
    for _ in range(count):
        x = weights["table"][text] + (weights["places"][: len(text)] if states is None else 0)
        total = (x @ weights["keys"]).sum(axis=0)
        if states is not None:
            total += (states[0] @ noise(WIDTH, WIDTH, seed=5)).sum(axis=0)
        mixed = x[-1] + np.sin(total)
        rows.append(mixed / (1 + np.abs(mixed)) @ weights["head"] + weights["bias"])
        text.append(rows[-1].argmax())
    return np.array(rows)


def true_text(count, *given, **changed):
    return true_logits(count, *given, **changed).argmax(axis=1).tolist()


def save(model, path="model.onnx"):
    onnx.save(model, path)
    return path


def decode_plainly(path, count):
    """The text of a decoder with positions and a float cache, as a user's program would write it."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    tokens, cache, text = PROMPT, np.zeros((1, 1, 0, WIDTH), np.float32), []
    for _ in range(count):
        total = cache.shape[2] + tokens.size
        feed = {"input_ids": tokens, "attention_mask": np.ones((1, total), np.int64), "past_key_values.0.key": cache}
        logits, cache = session.run(None, feed | {"position_ids": np.arange(cache.shape[2], total)[None]})
        tokens = logits[:, -1:].argmax(axis=-1)
        text.append(tokens.item())
    return text
