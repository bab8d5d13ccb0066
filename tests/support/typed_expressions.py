"""Random expressions with integers, ranks, scatters and several results."""

import random

import numpy as np
from expressions import expression

TYPES = ["int8", "uint8", "int32", "int64", "bool"]


def on_a_grid(arrays):
    """Floats in quarters: their sums and products are exact, so a jump falls alike everywhere, and ties are common."""
    return {
        name: values if values.dtype.kind in "biu" else (np.round(values.astype(float) * 4) / 4).astype(values.dtype)
        for name, values in arrays.items()
    }


class TypedExpression:
    """Whatever is compared, rounded or ranked is exact on a grid. Only a result's last step may be inexact."""

    def __init__(self, seed):
        self.rng = rng = random.Random(f"typed{seed}")
        self.dims = {"i": "offsets", "j": rng.choice(["offsets", "other_offsets"]), "n": {"typical": 11}}
        self.dims |= {"d": rng.choice([1, 3, 16, 21]), "k": rng.choice([1, 2, 5, 40])}
        self.inputs, self.made, self.compute, self.outputs = {"table": ["n", "d"], "scale": []}, [], [], []
        for number in range(rng.randint(1, 4)):
            rng.choice([self.plain, self.plain, self.ranked, self.scatter, self.attend])(f"t{number}")
        self.operator = expression(self.dims, self.inputs, *self.compute, outputs=self.outputs)

    def define(self, name, scope, value, whole):
        scope = scope if {"i", "j"} & set(scope) else ["b", *scope]
        self.compute.append(f"{name}[{','.join(scope)}] = {value}")
        self.made.append((f"{name}[{','.join(scope)}]", set(scope) - {"b"}, whole))
        dtype = self.rng.choice([*TYPES, "int64", "float32"] if whole else ["float32", "float32", "int32"])
        self.outputs.append({"name": name, "dtype": dtype})

    def plain(self, name):
        rng, whole = self.rng, self.rng.random() < 0.5
        scope = rng.sample("ijd", rng.randint(1, 2))
        self.define(name, scope, self.term(scope, 3, whole), whole)
        if not whole:
            form = rng.choice(["sin({})", "cos({})", "silu({})", "gelu({})", "sigmoid({})", "pow(1 + abs({}), -0.7)"])
            self.compute.append(f"{name}f[{self.made[-1][0].partition('[')[2]} = {form.format(self.made[-1][0])}")
            self.outputs.append(f"{name}f")

    def ranked(self, name):
        rng, whole, index = self.rng, self.rng.random() < 0.3, self.rng.choice("ijd")
        scope = rng.sample([each for each in "ijd" if each != index], rng.randint(0, 1))
        term = f"{self.term([*scope, index], 2, whole)}, k{self.condition(index, scope)}"
        scope = rng.sample([*scope, "k"], len(scope) + 1)
        self.define(name, scope, f"topk({index}, {term})", whole)
        self.define(f"{name}p", scope, f"argtopk({index}, {term})", True)

    def scatter(self, name):
        rng, whole, index = self.rng, self.rng.random() < 0.3, self.rng.choice("ij")
        place = rng.choice([self.column(index), f"{self.term([index], 1, True)} + {index} % 2"])
        forms = [([place, "d"], "nd"), ([place], "n"), (["b", place], "bn"), (["d", place], "dn"), ([place, "d"], "id")]
        subscripts, dims = rng.choice(forms)
        used = [index, "d"] if "d" in subscripts else [index]
        adds = rng.random() < 0.75
        value = self.term(used, 2, whole)
        self.compute.append(f"{name}[{','.join(subscripts)}] {'+=' if adds else '='} {value}")
        self.outputs.append({"name": name, "dims": list(dims), "dtype": rng.choice(["float32", "int32", "int64"])})
        if adds and dims == "nd":
            self.made.append((f"{name}[{self.column('i')},d]", {"i", "d"}, False))
            self.compute.append(f"{name}m[n] = max(d, {name}[n,d] - table[n,d])")
            self.outputs.append(f"{name}m")

    def attend(self, name):
        rng, condition = self.rng, self.condition("j", ["i"])
        score = f"tanh(sum(d, {self.leaf(['i', 'd'], False)} * {self.leaf(['j', 'd'], False)}) / 9)"
        statements = [f"{name}l[i] = logsumexp(j, {name}s[i,j]{condition})"]
        self.outputs.append(f"{name}l")
        if rng.random() < 0.8:
            values = f"(2 + tanh({self.leaf(['j', 'k'], False)}))"
            weights = f"softmax(j, {name}s[i,j]{condition})"
            statements.append(f"{name}[i,k] = sum(j, {weights} * {values}{condition})")
            self.outputs.append(name)
        self.compute += [f"{name}s[i,j] = 2 + {score}", *rng.sample(statements, len(statements))]

    def term(self, scope, depth, whole):
        rng, others = self.rng, [name for name in "ijd" if name not in scope]
        choice = rng.random() if depth else 0
        if choice < 0.25:
            return self.leaf(scope, whole)
        inner, other = (self.term(scope, depth - 1, whole) for _ in range(2))
        if choice < 0.5:
            return rng.choice(["({} + {})", "({} - {})", "maximum({}, {})", "abs({} - {})"]).format(inner, other)
        if choice < 0.6:
            left = self.term(scope, depth - 1, rng.random() < 0.5)
            return f"where({left} > {self.leaf(scope, whole)}, {inner}, {other})"
        if choice < 0.8 or not others:
            divisor, real = rng.choice(["3", "8", f"({self.integer(scope)} - 5)"]), self.term(scope, depth - 1, False)
            forms = [f"({inner} // {divisor})", f"({inner} % {divisor})", f"int({real})", f"({inner} * ({real} < 0))"]
            subscripts = f"{self.term(scope, depth - 1, True)} % 13 - 1,{'d' if 'd' in scope else 0}"
            return rng.choice(forms if whole else [f"floor({real} / 3)", f"(2 * {inner})", f"table[{subscripts}]"])
        index = rng.choice(others)
        op = rng.choice(["sum", "max", "min", *(["argmax", "argmin"] if whole else [])])
        term = f"{self.integer([index])} + {self.term([*scope, index], depth - 1, whole)}"
        return f"{op}({index}, ({term}){' % 7' if whole else ' * 1.0'}{self.condition(index, scope)})"

    def condition(self, index, scope):
        forms = ["", "", f", {index} % 3 != 1", f", {self.integer([index])} > 0"]
        return self.rng.choice(forms + [f", {index} <= {other}" for other in scope])

    def leaf(self, scope, whole):
        rng = self.rng
        earlier = [read for read, used, exact in self.made if used <= set(scope) and exact == whole]
        if earlier and rng.random() < 0.3:
            return rng.choice(earlier) if whole else f"(1.0 * {rng.choice(earlier)})"
        if whole:
            return rng.choice([self.integer(scope), self.integer(scope), scope[0]])
        if rng.random() < 0.25:
            return rng.choice(["scale", f"table[{self.column(scope[0])},{'d' if 'd' in scope else 0}]"])
        return self.declared("x", scope[:2], rng.choice(["float32", "float32", "bfloat16", "float16"]), "scale")

    def integer(self, scope):
        dims = self.rng.sample(scope, self.rng.randint(1, min(len(scope), 2)))
        return self.declared("u", dims, self.rng.choice(TYPES), self.column(scope[0]))

    def column(self, index):
        skip = self.rng.choice([{}, {"skip": -1}, {"skip": 0}])
        self.inputs.setdefault(f"col_{index}", {"dims": [index], "index_into": "n", **skip})
        return f"col_{index}[{index}]"

    def declared(self, stem, dims, dtype, instead):
        name = f"{stem}_{''.join(dims)}"
        if name not in self.inputs and len(self.inputs) >= 12:
            return instead
        self.inputs.setdefault(name, {"dims": list(dims), "dtype": dtype})
        return f"{name}[{','.join(dims)}]"
