"""Nothing reaches a shared model but through the allowlist."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

import reducer
from reducer.errors import NotShareable
from reducer.model.case import Recipe
from reducer.privacy import rebuild
from reducer.values import slots
from tests import support
from tests.support import noise, parse, standin

MARKER = "zorblax"
UNKNOWN_FIELD = bytes([0xFA, 0xE0, 0x03, len(MARKER)]) + MARKER.encode()  # field 7695
# What these hold decides whether the model runs. The model below has the marker in them from the start.
WIRING = {
    *("NodeProto.input", "NodeProto.output", "NodeProto.op_type", "NodeProto.domain", "NodeProto.overload"),
    *("AttributeProto.name", "AttributeProto.ref_attr_name", "ValueInfoProto.name", "TensorProto.name"),
    *("FunctionProto.name", "FunctionProto.domain", "FunctionProto.overload", "FunctionProto.input"),
    *("FunctionProto.output", "FunctionProto.attribute", "OperatorSetIdProto.domain", "TensorProto.raw_data"),
}
MODEL = """zorblax_net (float[zorblax_rows,6] zorblax_x, bool zorblax_go) => (float[zorblax_rows,6] zorblax_y)
    <float[zorblax_rows,6] zorblax_sum> {
    zorblax_sum = Add (zorblax_x, zorblax_w)
    zorblax_y = If (zorblax_go) <
        then_branch = zorblax_a () => (float[?,6] zorblax_p) { zorblax_p = zorblax.ZorblaxF <zorblax_k = 0.37> (zorblax_sum) },
        else_branch = zorblax_b () => (float[?,6] zorblax_q) { zorblax_q = Neg (zorblax_sum) }>
}
<domain: "zorblax", opset_import: ["" : 17]>
ZorblaxF <zorblax_k> (zorblax_in) => (zorblax_out) {
    zorblax_c = Constant <value = float[1] {0.61803}> ()
    zorblax_t = Add (zorblax_in, zorblax_c)
    zorblax_l = LeakyRelu <alpha: float = @zorblax_k> (zorblax_t)
    zorblax_out = Softsign (zorblax_l)
}"""
# Adding one of these to a live part would change what the model computes. They are filled inside training_info.
LIVE = {"NodeProto", "AttributeProto", "ValueInfoProto", "TensorProto", "SparseTensorProto", "GraphProto", "FunctionProto", "OperatorSetIdProto", "TypeProto", "Dimension", "TensorShapeProto", "Segment"}  # fmt: skip
PAYLOADS = {"AttributeProto.s", "AttributeProto.strings", "TensorProto.string_data"}


def text_fields(descriptor, seen):
    """Every field of ONNX's schema that can hold text or bytes."""
    seen.add(descriptor.name)
    for field in descriptor.fields:
        if field.type in (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES):
            yield f"{descriptor.name}.{field.name}"
        elif field.message_type and field.message_type.name not in seen:
            yield from text_fields(field.message_type, seen)


def plant(message, planted, live=True, path=()):
    """Put the marker in every field. In the live model, that is every field which does not change the computation."""
    kind = message.DESCRIPTOR.name
    for field in message.DESCRIPTOR.fields:
        key, value = f"{kind}.{field.name}", getattr(message, field.name)
        repeated = not isinstance(value, Message | str | bytes | int | float)
        if field.message_type:
            inner = field.message_type.name
            present = list(value) if repeated else [value] * message.HasField(field.name)
            fits = not live or (inner not in LIVE and not field.containing_oneof and field.name != "external_data")
            if not present and fits and (key not in path) and (not live or repeated) and len(path) < 7:
                child = value.add() if repeated else value
                child.SetInParent()
                if live or key not in planted:
                    planted.add(key)
                    plant(child, planted, False, (*path, key))
            for child in present:
                plant(child, planted, live, path)
        elif field.type in (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES):
            if live and (
                key in WIRING | PAYLOADS or (field.containing_oneof and message.WhichOneof("value") == "dim_value")
            ):
                planted.update([key] * (MARKER in str(value).lower()))
                continue
            text = (
                MARKER.encode()
                if field.type == FieldDescriptor.TYPE_BYTES
                else f"{MARKER}_{len(planted)}_{id(message) % 9973}"
            )
            value.append(text) if repeated else setattr(message, field.name, value or text)
            planted.add(key)
    message.MergeFromString(UNKNOWN_FIELD)


def marked_model():
    weight = np.frombuffer(b"zorblax?" * 3, np.float32)
    model, planted = parse(MODEL, ir_version=10, domains={MARKER: 1, "zorblax.unused": 1}, zorblax_w=weight), set()
    model.functions[0].overload = model.graph.node[1].attribute[0].g.node[0].overload = MARKER
    plant(model, planted)
    assert set(text_fields(onnx.ModelProto.DESCRIPTOR, set())) <= planted
    return model


def assert_no_marker(*names):
    for name in names:
        assert not any(MARKER.encode() in part.lower() for part in support.unpacked(name, Path(name).read_bytes())), (
            name
        )


def test_a_marker_in_every_field_is_gone_from_an_anonymized_model():
    result = reducer.anonymize(**support.write(marked_model()), out="public.onnx")
    assert result.exit_code == 0, result.summary
    assert support.operators("public.onnx") == ["Add", "If", "f0", "Neg", "Add", "LeakyRelu", "Softsign"]
    assert_no_marker("public.onnx")


def test_a_marker_in_every_field_is_gone_from_a_repro():
    result = reducer.reduce(**support.write(marked_model()), target=standin(when="len(session.scopes) == 4"))
    assert result.exit_code == 0, result.summary
    assert {"If", "f0", "Softsign"} <= set(support.operators())
    assert_no_marker(*support.SHARED_FILES)


def test_the_rebuild_refuses_an_original_value():
    case, _ = support.as_case(support.SOFTSIGN, {"x": noise(4, 6)})
    with pytest.raises(NotShareable, match="original values"):
        rebuild.rebuild(case, allow_real_values=False, allow_custom_ops=False)


def test_the_rebuild_draws_from_the_recipe_and_never_copies():
    secret = noise(4, 6)
    case, _ = support.as_case(support.SOFTSIGN, {"x": secret})
    (slot,) = slots.slots(case)
    mislabelled = replace(case, recipes={slot.key: slot.bound(Recipe("whole", 1, 4))})
    (drawn,) = rebuild.rebuild(mislabelled, allow_real_values=False, allow_custom_ops=False).case.feeds[0].values()
    assert set(drawn.flat) == {1, 2, 3, 4}


def test_an_equation_that_spells_a_word_is_respelled():
    model = parse('g (float[2,2,2,2] x) => (float[2,2,2,2] y) { y = Einsum <equation = "kiwz->zwik"> (x) }')
    support.assert_clean_repro(reducer.reduce(**support.write(model), target=standin(op="Einsum")), ["Einsum"])
    assert onnx.load("repro.onnx").graph.node[0].attribute[0].s == b"bacd->dcab"


def test_a_custom_operator_is_shared_only_when_allowed():
    model = parse(
        'g (float[4,6] x) => (float[4,6] y) { e = Exp (x) y = zorblax.Magic <key = "hunter2", depth = 3> (e) }',
        domains={MARKER: 1},
    )
    check = f"{sys.executable} -c \"import sys; sys.exit(b'Magic' in open(sys.argv[1], 'rb').read())\" {{model}}"
    refused = reducer.reduce(**support.write(model, {"x": noise(4, 6)}), check=check)
    assert (refused.exit_code, support.files("repro*")) == (3, [])
    assert "--allow-custom-ops" in refused.summary
    allowed = reducer.reduce("model.onnx", inputs="inputs.npz", check=check, allow_custom_ops=True)
    assert (allowed.exit_code, support.operators()) == (0, ["Magic"]), allowed.summary
    assert allowed.findings["disclosure"]["custom_operators"] == ["zorblax:Magic"]
    assert b"hunter2" not in Path("repro.onnx").read_bytes()


def test_a_library_of_custom_operators_is_loaded_and_its_path_withheld():
    library = pytest.importorskip("onnxruntime_extensions", reason="needs onnxruntime-extensions").get_library_path()
    text = "g (float[4,6] x) => (float[4,6] y) { n, p = ai.onnx.contrib.NegPos (x) y = Softsign (p) }"
    given = support.write(parse(text, domains={"ai.onnx.contrib": 1}))
    support.assert_clean_repro(reducer.reduce(**given, target=f"{standin()},ops={library}"), ["Softsign"])
    assert "-set" not in Path("repro.md").read_text()

    target = f"{standin(op='NegPos', effect='crash')},ops={library}"
    support.assert_clean_repro(reducer.reduce(**given, target=target, allow_custom_ops=True), ["NegPos"])
    assert "--target-set ops=LIBRARY" in Path("repro.md").read_text()
    assert Path(library).name not in Path("repro.md").read_text() + Path("repro.py").read_text()
