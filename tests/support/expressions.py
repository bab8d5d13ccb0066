"""Users' expressions for the tests: a few by name, and any number at random."""

import random

from cpus import operator


def expression(dims, inputs, *compute, **fields):
    inputs = {name: list(each) if isinstance(each, str) else each for name, each in inputs.items()}
    return operator("expression", dims=dims, inputs=inputs, compute=compute, **fields)


def attention(*compute, e=24, **inputs):
    dims = {"i": "offsets", "j": "offsets", "h": 2, "d": 24, "e": e}
    return expression(dims, {"q": "ihd", "k": "jhd", "v": "jhe", **inputs}, *compute)


_DOT = "sum(d, q[i,h,d] * k[j,h,d])"
_MIX = "out[i,h,e] = sum(j, p[h,i,j] * v[j,h,e])"
ATTENTIONS = {
    "alibi": attention(f"p[h,i,j] = softmax(j, {_DOT} / 5 - slope[h] * abs(i - j))", _MIX, slope="h"),
    "soft cap": attention(f"s[h,i,j] = {_DOT}", "p[h,i,j] = softmax(j, 3 * tanh(s[h,i,j] / 15))", _MIX),
    "value width": attention(f"p[h,i,j] = softmax(j, {_DOT} * 0.2, j <= i)", _MIX, e=70),
    "reordered": attention(
        "w[j,h,e] = v[j,h,e] * 2",
        "r[i,h,d] = 0.2 * q[i,h,d]",
        "s[j,i,h] = sum(d, k[j,h,d] * r[i,h,d])",
        "p[i,j,h] = softmax(j, s[j,i,h])",
        "y[h,e,i] = sum(j, w[j,h,e] * p[i,j,h])",
        "out[i,h,e] = y[h,e,i] + 1",
    ),
    "one line": attention(f"out[i,h,e] = sum(j, softmax(j, 0.2 * {_DOT}, j < i) * v[j,h,e], j < i)"),
    "prefix": attention(f"p[h,i,j] = softmax(j, {_DOT} * 0.2, j <= i or j < 5)", _MIX),
    "blocks": attention(f"p[h,i,j] = softmax(j, {_DOT} * 0.2, i // 20 == j // 20)", _MIX),
    "bias": attention(f"p[h,i,j] = softmax(j, {_DOT} * 0.2 + bias[h,i,j])", _MIX, bias="hij"),
    "where": attention(f"p[h,i,j] = softmax(j, where(j < i, {_DOT} * 0.2, -inf))", _MIX),
}
_RAGGED = {"i": "offsets", "j": "doc_offsets"}
OTHERS = {
    "late interaction": expression(
        {**_RAGGED, "d": 128},
        {"q": "id", "doc": "jd"},
        "s[i,j] = sum(d, q[i,d] * doc[j,d])",
        "best[i] = max(j, s[i,j])",
        "out[b] = sum(i, best[i])",
    ),
    "neighbour sum": expression(
        {"e": "offsets", "n": {"typical": 500}, "d": 64},
        {"x": "nd", "col": {"dims": ["e"], "index_into": "n"}},
        "out[b,d] = sum(e, x[col[e],d])",
    ),
    "local gather": expression(
        {"i": "offsets", "d": 5},
        {"x": "id", "parent": {"dims": ["i"], "index_into": "i"}},
        "out[i,d] = x[i,d] - x[parent[i],d]",
    ),
    "softmax by hand": attention(
        f"s[h,i,j] = {_DOT} * 0.2",
        "m[h,i] = max(j, s[h,i,j])",
        "w[h,i,j] = exp(s[h,i,j] - m[h,i])",
        "out[i,h,e] = sum(j, w[h,i,j] * v[j,h,e]) / sum(j, w[h,i,j])",
    ),
    "gated feed-forward": expression(
        {"i": "offsets", "in": 40, "f": 72},
        {"x": ["i", "in"], "up": ["f", "in"], "gate": ["f", "in"], "down": ["in", "f"], "b": ["in"]},
        "g[i,f] = sum(in, x[i,in] * gate[f,in])",
        "u[i,f] = sum(in, x[i,in] * up[f,in]) * g[i,f] / (1 + exp(-g[i,f]))",
        "out[i,in] = sum(f, u[i,f] * down[in,f]) + b[in] + x[i,in]",
    ),
    "convolution": expression(
        {"i": "offsets", "w": 4, "d": 20}, {"x": "id", "f": "wd"}, "out[i,d] = sum(w, x[i - w,d] * f[w,d])"
    ),
    "running mean": expression(
        {"i": "offsets", "j": "offsets", "d": 7}, {"x": "jd"}, "out[i,d] = mean(j, x[j,d], j <= i)"
    ),
    "rotary": expression(
        {"i": "offsets", "d": 32, "p": 4096, "c": 16},
        {"x": "id", "cos": "pc", "sin": "pc"},
        "out[i,d] = x[i,d] * cos[i,d % 16] + where(d < 16, -x[i,d + 16], x[i,d - 16]) * sin[i,d % 16]",
    ),
    "distances": expression(
        {**_RAGGED, "d": 3},
        {"x": "id", "y": "jd", "t": "b"},
        "out[i,j] = log(1 + sqrt(sum(d, (x[i,d] - y[j,d]) * (x[i,d] - y[j,d])))) * t[b] + b / len(j)",
    ),
    "gram": expression({"i": "offsets", "d": 18, "e": 18}, {"x": "id"}, "out[b,d,e] = sum(i, x[i,d] * x[i,e])"),
}


class RandomExpression:
    """Well-conditioned by construction: nothing divides by, or compares, a computed value."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.dims = {"i": "offsets", "j": rng.choice(["offsets", "other_offsets"])}
        self.dims |= {name: rng.choice([1, 3, 8, 17, 40]) for name in "de"} | {"n": {"typical": 9}}
        self.inputs, self.made, compute = {"table": ["n", "d"]}, {}, []
        for number in range(rng.randint(1, 3)):
            scope = rng.sample("ijde", rng.randint(1, 3))
            value = self.statement(scope)
            self.made[f"t{number}"] = scope = scope if {"i", "j"} & set(scope) else ["b", *scope]
            compute.append(f"t{number}[{','.join(scope)}] = {value}")
        self.operator = expression(self.dims, self.inputs, *compute)

    def statement(self, scope):
        rng, last = self.rng, list(self.made.items())[-1:]
        others = [name for name in "ijde" if name not in scope]
        if len(scope) == 2 and rng.random() < 0.45:
            (row, column), (key, depth) = (sorted(pair, key=lambda name: name in "de") for pair in (scope, others))
            query, keys, values = (self.term(pair, 1, True) for pair in ([row, depth], [key, depth], [key, column]))
            score, condition = (
                f"tanh(sum({depth}, {query} * {keys})) + {self.leaf([row, key], False)}",
                self.condition(key, [row]),
            )
            value = f"sum({key}, softmax({key}, {score}{condition}) * {values}{condition})"
        elif len(scope) > 1 and rng.random() < 0.4:
            depth, (row, column, *outer) = rng.choice(others), rng.sample(scope, len(scope))
            left, right = (self.term(rng.sample([side, depth], 2) + outer, 1, True) for side in (row, column))
            value = f"sum({depth}, {left} * {right}{self.condition(depth, [row])})"
            value = rng.choice([value, f"tanh(0.1 * {value})"])
        else:
            value = self.term(scope, 3)
        for name, dims in last:
            read = f"{name}[{','.join(dims)}]"
            for index in (index for index in dims if index not in (*scope, "b")):
                read = f"{rng.choice(['mean', 'max'])}({index}, {read})"
            value = f"{value} + {read}"
        return value

    def term(self, scope, depth, whole=False):
        rng = self.rng
        others = [name for name in "ijde" if name not in scope]
        choice = rng.random() if depth else 0
        if choice < 0.3:
            return self.leaf(scope, whole)
        inner = self.term(scope, depth - 1, whole)
        if choice < 0.55:
            form = rng.choice(["({} + {})", "({} - {})", "({} * {})", "maximum({}, {})", "minimum({}, {})"])
            return form.format(inner, self.term(scope, depth - 1))
        if choice < 0.7 or not others:
            forms = ["tanh({})", "erf({})", "exp(-abs({}))", "sqrt(1 + abs({}))", "log(2 + abs({}))", "(-{} / 3)"]
            return rng.choice(forms).format(inner)
        index = rng.choice(scope)
        if choice < 0.76:
            return f"where({self.comparison(index, scope)}, {inner}, {self.leaf(scope, False)})"
        if choice < 0.84:
            return f"softmax({index}, tanh({inner}){self.condition(index, scope)})"
        index, op = rng.choice(others), rng.choice(["sum", "mean", "max", "min"])
        return f"{op}({index}, {self.term([*scope, index], depth - 1, True)}{self.condition(index, scope)})"

    def condition(self, index, scope):
        rng = self.rng
        tests = [self.comparison(index, scope) for _ in range(rng.choice([0, 0, 1, 1, 2]))]
        return ", " + rng.choice([" and ", " or ", " and not "]).join(tests) if tests else ""

    def comparison(self, index, scope):
        forms = ["{} <= {}", "{} > {} - 3", "abs({} - {}) < 6", "{} // 4 == {} // 4", "2 * {} >= {}", "{} != {}"]
        forms += ["({} - {}) % 3 == 1", "{} < len({}) - 2"]
        return self.rng.choice(forms).format(index, self.rng.choice(scope))

    def leaf(self, scope, whole):
        rng = self.rng
        choice = 1 if whole else rng.random()
        if choice < 0.1:
            return rng.choice(["0.5", "2", f"(0.01 * {scope[0]})", f"(len({scope[-1]}) % 5)", "(b - 1)"])
        if choice < 0.2:
            self.inputs[f"col_{scope[0]}"] = {"dims": [scope[0]], "index_into": "n"}
            return f"table[col_{scope[0]}[{scope[0]}],{'d' if 'd' in scope else 0}]"
        dims = rng.sample(scope, min(len(scope), 3) if whole else rng.randint(1, min(len(scope), 3)))
        lead = ["b"] if not {"i", "j"} & set(dims) and rng.random() < 0.3 else []
        name = "x_" + "".join(lead + dims)
        if name not in self.inputs and len(self.inputs) >= 12:
            return "1.5"
        self.inputs[name] = lead + dims
        forms = ["{}"] * 9 + ["{} + 1", "{} // 2", "len({0}) - 1 - {0}"]
        return f"{name}[{','.join(lead + [rng.choice(forms).format(index) for index in dims])}]"
