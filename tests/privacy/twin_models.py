"""Random models in pairs: one architecture, the same shapes and coarse statistics, and nothing else in common."""

import random
import string

import numpy as np
from onnx import helper

from tests import support

SHAPE = "float[4,6]"
INTEGER_TYPES = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]


class Twin:
    """Everything public comes from `self.layout`, and everything private from `self.secret`."""

    def __init__(self, architecture, owner):
        self.layout, self.secret = random.Random(architecture), random.Random(f"{architecture}/{owner}")
        self.weights, self.feed, self.functions, self.inputs, self.outputs = {}, {}, [], [], []
        self.domain, self.is_first = self.word(), owner == "first"

    def word(self):
        return "q" + "".join(self.secret.choices(string.ascii_lowercase, k=9))

    def floats(self, count):
        """Other digits in another order, but so near to the twin's that every statistic rounds alike."""
        near = [self.layout.uniform(0.2, 1.4) * self.secret.uniform(1, 1.0002) for _ in range(count)]
        self.secret.shuffle(near)
        return np.float32(near)

    def integers(self, count, bits):
        """Distinct, never sorted, and between two powers of two."""
        spaced = self.layout.sample(range(2**bits + 2, 2 ** (bits + 1) - 2, max(2**bits // 32, 1)), count)
        least, *middle, most = sorted(number + self.secret.randint(0, 2**bits // 128) for number in spaced)
        self.secret.shuffle(middle)
        return [*middle[:1], most, least, *middle[1:]]

    def one_of(self, first, second):
        """For what has so few possible values that the twins would share them by chance."""
        return first if self.is_first else second

    def shuffled(self, values):
        return self.secret.sample(values, len(values))

    def listed(self, numbers):
        return ", ".join(map(str, numbers))

    def weight(self, array):
        name = self.word()
        self.weights[name] = array
        return name

    def output(self, declaration):
        name = self.word()
        self.outputs.append(f"{declaration} {name}")
        return name

    def input(self, element_type, array, hint=""):
        name = self.word() + hint
        self.feed[name] = array
        self.inputs.append(f"{element_type}{list(array.shape) or ''} {name}")
        return name

    # Each block reads `x`, defines `y`, and returns its text.

    def scaled(self, x, y):
        return f"{y} = Mul ({x}, {self.weight(self.floats(24).reshape(4, 6))})"

    def small_whole_weight(self, x, y):
        numbers = [self.secret.randint(4, 7), 3, 8, *self.secret.choices(range(3, 8), k=3)]
        wide = self.word()
        return f"{wide} = Cast <to = 1> ({self.weight(np.array(numbers))}) {y} = Sub ({x}, {wide})"

    def integer_weights(self, x, y):
        lines = []
        for name in INTEGER_TYPES:
            bits, wide, squashed, total = 8 * np.dtype(name).itemsize - 3, self.word(), self.word(), self.word()
            weight = self.weight(np.array(self.integers(6, bits), name))
            lines.append(f"{wide} = Cast <to = 1> ({weight}) {squashed} = Cos ({wide}) {total} = Add ({x}, {squashed})")
            x = total
        return "\n".join([*lines, f"{y} = Identity ({x})"])

    def account_numbers(self, x, y):
        account, found, wide = self.input("int64", np.array(self.integers(6, 42))), self.word(), self.word()
        known = self.weight(np.array(self.integers(6, 42)))
        return f"{found} = Greater ({account}, {known}) {wide} = Cast <to = 1> ({found}) {y} = Add ({x}, {wide})"

    def function(self, x, y):
        name, slope, unread, label, default = (self.word() for _ in range(5))
        self.functions.append(
            f"""<domain: "{self.domain}", opset_import: ["" : 17]>
            {name} <{slope}, {unread}, {label}, {default}: float = {self.floats(1)[0]}> (a) => (b) {{
                c = Constant <value = float[6] {{{self.listed(self.floats(6))}}}> ()
                d = Sub (a, c)
                e = LeakyRelu <alpha: float = @{slope}> (d)
                b = Elu <alpha: float = @{default}> (e)
            }}"""
        )
        given = f'{slope} = {self.floats(1)[0]}, {unread} = [{self.listed(self.floats(3))}], {label} = "{self.word()}"'
        return f"{y} = {self.domain}.{name} <{given}> ({x})"

    def body(self, x, op_type):
        constant, result = self.word(), self.word()
        value = f"float[6] {{{self.listed(self.floats(6))}}}"
        return f"{constant} = Constant <value = {value}> () {result} = {op_type} ({x}, {constant})", result

    def branches(self, x, y):
        (first, p), (second, q) = self.body(x, "PRelu"), self.body(x, "Add")
        then_branch, else_branch = f"{self.word()} () => ({SHAPE} {p})", f"{self.word()} () => ({SHAPE} {q})"
        go = self.input("bool", np.array(True))
        return (
            f"{y} = If ({go}) <then_branch = {then_branch} {{ {first} }}, else_branch = {else_branch} {{ {second} }}>"
        )

    def loop(self, x, y):
        counter, going, more, state = (self.word() for _ in range(4))
        text, result = self.body(state, "Div")
        head = f"{self.word()} (int64 {counter}, bool {going}, {SHAPE} {state}) => (bool {more}, {SHAPE} {result})"
        trips = self.weight(np.array(2))
        return f'{y} = Loop ({trips}, "", {x}) <body = {head} {{ {more} = Identity ({going}) {text} }}>'

    def scaler(self, x, y):
        return f"{y} = ai.onnx.ml.Scaler <offset = [{self.listed(self.floats(6))}], scale = [{self.listed(self.floats(6))}]> ({x})"

    def tree(self, x, y):
        """Two branches and three leaves, with the second branch on either side."""
        inner, leaf = self.secret.choice([(1, 2), (2, 1)])
        modes, trues, falses, features = ["BRANCH_LEQ", *["LEAF"] * 4], [1, 0, 0, 0, 0], [2, 0, 0, 0, 0], [0] * 5
        modes[inner], trues[inner], falses[inner] = "BRANCH_LEQ", 3, 4
        features[0], features[inner] = self.secret.choice([3, 4, 5]), self.secret.randrange(3)
        lists = {
            "nodes_treeids": [0] * 5, "nodes_nodeids": range(5), "nodes_featureids": features,
            "nodes_modes": [f'"{mode}"' for mode in modes], "nodes_values": self.floats(5), "nodes_truenodeids": trues,
            "nodes_falsenodeids": falses, "target_treeids": [0] * 3, "target_nodeids": [leaf, 3, 4],
            "target_ids": [0] * 3, "target_weights": self.floats(3),
        }  # fmt: skip
        given, score = ", ".join(f"{name} = [{self.listed(values)}]" for name, values in lists.items()), self.word()
        return f"{score} = ai.onnx.ml.TreeEnsembleRegressor <n_targets = 1, {given}> ({x}) {y} = Add ({x}, {score})"

    def vocabulary(self, x, y):
        words, coded = [self.word() for _ in range(6)], self.word()
        text = self.input("string", np.array(self.secret.sample(words, 6)))
        keys = self.listed(f'"{word}"' for word in words)
        given = f"keys_strings = [{keys}], values_floats = [{self.listed(self.floats(6))}]"
        return f"{coded} = ai.onnx.ml.LabelEncoder <{given}> ({text}) {y} = Add ({x}, {coded})"

    def dead_node(self, x, y):
        return f"{self.word()} = Mul ({x}, {self.weight(self.floats(6))}) {y} = Tanh ({x})"

    def reshaped(self, x, y):
        turned, there, back = self.word(), self.weight(np.array([2, 12])), self.weight(np.array([4, 6]))
        return f"{turned} = Reshape ({x}, {there}) {y} = Reshape ({turned}, {back})"

    def crop(self, x, y):
        start, part = self.secret.randrange(-195, -140), self.word()
        signal = self.input("float", self.floats(300))
        bounds = [self.input("int64", np.array([bound])) for bound in (start, start + 70)]
        self.outputs.append(f"float[?] {part}")
        return f"{part} = Slice ({signal}, {bounds[0]}, {bounds[1]}) {y} = Sin ({x})"

    def table_of_sizes(self, x, y):
        start, end, counted = self.word(), self.word(), self.word()
        table, row = self.weight(np.array(self.integers(6, 16))), self.input("int64", np.array(1))
        three, one = self.weight(np.array(3)), self.weight(np.array(1))
        self.outputs.append(f"int64[?] {counted}")
        return f"{start} = Gather ({table}, {row}) {end} = Add ({start}, {three}) {counted} = Range ({start}, {end}, {one}) {y} = Atan ({x})"

    # Learned values that steer a shape or a branch.

    def durations(self, x, y):
        frames = self.one_of([3, 4, 2, 7], [5, 1, 6, 4])
        learned = self.weight(np.log([count - self.secret.uniform(0.1, 0.9) for count in frames]).astype(np.float32))
        e, c, n, total, repeats, long = (self.word() for _ in range(6))
        return f"""{e} = Exp ({learned}) {c} = Ceil ({e}) {n} = Cast <to = 7> ({c}) {total} = ReduceSum ({n})
            {repeats} = Concat <axis = 0> ({total}, {self.weight(np.array([1]))}) {long} = Tile ({x}, {repeats})
            {self.output("float[?,6]")} = Softplus ({long}) {y} = Sinh ({x})"""

    def whole_durations(self, x, y):
        frames, total = self.weight(np.array(self.one_of([13, 4, 2, 17], [5, 11, 16, 4]))), self.word()
        return f"{total} = ReduceSum ({frames}) {self.output('float[?]')} = ConstantOfShape ({total}) {y} = Asinh ({x})"

    def pruning_scores(self, x, y):
        scores = [
            self.secret.uniform(0.7, 0.9)
            if at in self.one_of((0, 2, 3, 5), (1, 2, 4, 5))
            else self.secret.uniform(0.1, 0.3)
            for at in range(6)
        ]
        threshold, kept, pruned = self.weight(np.float32(self.secret.uniform(0.4, 0.6))), self.word(), self.word()
        return f"""{kept} = Greater ({self.weight(np.float32(scores))}, {threshold}) {pruned} = Compress <axis = 1> ({x}, {kept})
            {y} = MatMul ({pruned}, {self.weight(self.floats(24).reshape(4, 6))})"""

    def gate(self, x, y):
        gate, threshold = (self.weight(np.float32(self.secret.uniform(low, low + 0.05))) for low in (0.65, 0.55))
        on, p, q = self.word(), self.word(), self.word()
        return f"""{on} = Greater ({gate}, {threshold}) {y} = If ({on}) <then_branch = {self.word()} () => ({SHAPE} {p}) {{ {p} = Erf ({x}) }},
            else_branch = {self.word()} () => ({SHAPE} {q}) {{ {q} = Neg ({x}) }}>"""

    def float_trip_count(self, x, y):
        rounds, trips, counter, going, more, state, result = (
            self.weight(np.float32(self.secret.uniform(3.1, 3.9))),
            *(self.word() for _ in range(6)),
        )
        head = f"{self.word()} (int64 {counter}, bool {going}, {SHAPE} {state}) => (bool {more}, {SHAPE} {result})"
        return f"""{trips} = Cast <to = 7> ({rounds})
            {y} = Loop ({trips}, "", {x}) <body = {head} {{ {more} = Identity ({going}) {result} = Softsign ({state}) }}>"""

    def scale(self, x, y):
        scales, wide = self.weight(np.float32([1, self.secret.uniform(1.34, 1.49)])), self.word()
        return f"{wide} = Resize ({x}, , {scales}) {y} = MatMul ({wide}, {self.weight(self.floats(48).reshape(8, 6))})"

    # Numbers that give a shape only together.

    def token(self, x, y):
        """The twins' tokens differ even in their number of digits, and one of them is a power of two."""
        token, signal = self.one_of(256, 37), self.input("float", self.floats(300))
        bounds = [self.weight(np.array([bound])) for bound in (token, token + 1)]
        return f"{self.output('float[1]')} = Slice ({signal}, {bounds[0]}, {bounds[1]}) {y} = Tan ({x})"

    def crop_box(self, x, y):
        corner, photo = (
            np.array(self.one_of([11, 23], [19, -38])),
            self.input("float", self.floats(1600).reshape(40, 40)),
        )
        return f"{self.output('float[12,9]')} = Slice ({photo}, {self.weight(corner)}, {self.weight(corner + np.array([12, 9]))}) {y} = Selu ({x})"

    def neighbouring_slices(self, x, y):
        first, signal = self.one_of(151, 43), self.input("float", self.floats(300))
        a, b, c = (self.weight(np.array([first + step])) for step in (0, 13, 33))
        return f"{self.output('float[13]')} = Slice ({signal}, {a}, {b}) {self.output('float[20]')} = Slice ({signal}, {b}, {c}) {y} = Elu ({x})"

    def sliced_twice(self, x, y):
        signal, rest = self.input("float", self.floats(300)), self.word()
        start, end, zero, width = (
            self.weight(np.array([number])) for number in (self.one_of(151, 43), 2**63 - 1, 0, 17)
        )
        return f"{rest} = Slice ({signal}, {start}, {end}) {self.output('float[17]')} = Slice ({rest}, {zero}, {width}) {y} = Ceil ({x})"

    def rolled(self, x, y):
        signal, back, front, shift = (
            self.input("float", self.floats(300)),
            self.word(),
            self.word(),
            self.one_of(-151, -43),
        )
        a, b, c, d = (self.weight(np.array([number])) for number in (shift, 2**63 - 1, 0, shift))
        return f"""{back} = Slice ({signal}, {a}, {b}) {front} = Slice ({signal}, {c}, {d})
            {self.output("float[300]")} = Concat <axis = 0> ({back}, {front}) {y} = Sign ({x})"""

    def id_with_base(self, x, y):
        base, row = self.secret.randrange(10**6, 10**7), self.word()
        number = self.weight(np.array(base + self.one_of(1, 3)))
        return f"{row} = Sub ({number}, {self.weight(np.array(base))}) {self.output('float[6]')} = Gather ({x}, {row}) {y} = Celu ({x})"

    def days(self, x, y):
        start, step = self.secret.randrange(10**9, 2 * 10**9), self.one_of(86400, 3607)
        bounds = [self.weight(np.array(number)) for number in (start, start + 30 * step - self.one_of(0, 500), step)]
        return f"{self.output('int64[30]')} = Range ({', '.join(bounds)}) {y} = HardSwish ({x})"

    def placed(self, x, y):
        pads = self.weight(np.array(self.one_of([0, 37, 0, 63], [0, 81, 0, 19])))
        return f"{self.output('float[4,106]')} = Pad ({x}, {pads}) {y} = LeakyRelu ({x})"

    # What is fed.

    def fed_length(self, x, y):
        days, counted, wide = self.input("int64", np.array(self.one_of(4821, 37))), self.word(), self.word()
        return f"""{counted} = Range ({self.weight(np.array(0))}, {days}, {self.weight(np.array(1))}) {wide} = Cast <to = 1> ({counted})
            {self.output("float[?]")} = Reciprocal ({wide}) {y} = Round ({x})"""

    def fed_count(self, x, y):
        flags = self.input("bool", np.arange(60) < self.one_of(23, 5))
        found, shape = self.word(), self.word()
        return f"""{found} = NonZero ({flags}) {shape} = Shape ({found})
            {self.output("float[?,?]")} = Expand ({self.input("float", self.floats(1))}, {shape}) {y} = Floor ({x})"""

    def coded_record(self, x, y):
        record = self.input("int64", np.array(self.shuffled([0, 1, 2] * 4)))
        return f"""{self.output("float[?,?,?,?,?,?]")} = Pad ({self.input("float", self.floats(1).reshape([1] * 6))}, {record}) {y} = Cosh ({x})"""

    def plain_answers(self, x, y):
        flags = self.input("bool", np.full(6, self.one_of(True, False)))
        count, wide = self.input("int32", np.int32([self.one_of(1, 2)])), self.word()
        return f"{wide} = Cast <to = 1> ({count}) {y} = Where ({flags}, {x}, {wide})"

    def categories(self, x, y):
        ids, hot = self.integers(6, 16), self.word()
        fed = self.input("int64", np.array(self.secret.sample(ids, 4)))
        return f"{hot} = ai.onnx.ml.OneHotEncoder <cats_int64s = [{self.listed(ids)}], zeros = 0> ({fed}) {y} = Add ({x}, {hot})"

    def watch_list(self, x, y):
        ids, lists, watched, same = self.integers(6, 16), self.word(), self.word(), self.word()
        fed = self.input("int64", np.array(self.one_of([[ids[0]], [7]], [[ids[4]], [ids[5]]])))
        return f"""{lists} = SequenceConstruct ({self.weight(np.array(ids))}) {watched} = ConcatFromSequence <axis = 0> ({lists})
            {same} = Equal ({fed}, {watched}) {self.output("int64[2,?]")} = NonZero ({same}) {y} = Sigmoid ({x})"""

    def time_stamps(self, x, y):
        start = self.secret.randrange(10**12, 10**13)
        bounds = [self.input("int64", np.array(bound)) for bound in (start, start + 6)]
        return (
            f"{self.output('int64[?]')} = Range ({bounds[0]}, {bounds[1]}, {self.weight(np.array(1))}) {y} = Relu ({x})"
        )

    def hinting_names(self, x, y):
        fed = self.input("float", self.floats(24).reshape(4, 6), hint=self.one_of("_mask", "_dose"))
        return f"{y} = Max ({x}, {fed})"

    # Bit patterns.

    def pruned_by_zero(self, x, y):
        weight, fed = (np.float32(self.shuffled([0.0, -0.0] * 12)).reshape(4, 6) for _ in range(2))
        return f"{y} = Sum ({x}, {self.weight(weight)}, {self.input('float', fed)})"

    def coded_nan(self, x, y):
        values, missing = self.floats(24), self.word()
        values = np.append(values, np.uint32(0x7FC00000 + self.secret.randrange(1 << 22)).view(np.float32))
        fed = self.input("float", values)
        return f"{missing} = IsNaN ({fed}) {self.output('float[25]')} = Cast <to = 1> ({missing}) {y} = Abs ({x})"

    def build(self, blocks):
        """A model of these blocks, and its feed."""
        blocks = self.layout.sample(blocks, len(blocks))
        value, lines = self.input("float", self.floats(24).reshape(4, 6)), []
        for _ in range(self.one_of(0, 3)):  # what nothing reads must not show, not even in the values that are drawn
            self.weight(np.ones(6))
        for block in blocks:
            before, value = value, self.word()
            lines.append(getattr(self, block)(before, value))
        outputs = [f"{SHAPE} {value}", *self.outputs]
        main = f"{self.word()} ({', '.join(self.inputs)}) => ({', '.join(outputs)}) {{ {' '.join(lines)} }}"
        domains = {self.domain: 1, "ai.onnx.ml": 3}
        model = support.parse("\n".join([main, *self.functions]), ir_version=9, domains=domains, **self.weights)
        model.doc_string = self.word()
        helper.set_model_props(model, {self.word(): self.word()})
        return model, self.feed


# Each block, and the operator in it where a fault can be planted.
BLOCKS = {
    "scaled": "Mul",
    "small_whole_weight": "Sub",
    "integer_weights": "Cos",
    "account_numbers": "Greater",
    "function": "Elu",
    "branches": "PRelu",
    "loop": "Div",
    "scaler": "Scaler",
    "tree": "TreeEnsembleRegressor",
    "vocabulary": "LabelEncoder",
    "dead_node": "Tanh",
    "reshaped": "Reshape",
    "crop": "Slice",
    "table_of_sizes": "Gather",
    "durations": "Softplus",
    "whole_durations": "ConstantOfShape",
    "pruning_scores": "Compress",
    "gate": "Erf",
    "float_trip_count": "Softsign",
    "scale": "Resize",
    "token": "Slice",
    "crop_box": "Slice",
    "neighbouring_slices": "Slice",
    "sliced_twice": "Slice",
    "rolled": "Concat",
    "id_with_base": "Gather",
    "days": "Range",
    "placed": "Pad",
    "fed_length": "Reciprocal",
    "fed_count": "Expand",
    "coded_record": "Pad",
    "plain_answers": "Where",
    "categories": "OneHotEncoder",
    "watch_list": "NonZero",
    "time_stamps": "Range",
    "hinting_names": "Max",
    "pruned_by_zero": "Sum",
    "coded_nan": "IsNaN",
}
