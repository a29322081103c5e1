"""Turns the PTX that NVRTC emits into C for the host. An instruction that it lacks is an error.

A kernel `name` becomes `run_name(geometry, arguments)` and `sizes_name`, its arguments' sizes.
"""

import re
from pathlib import Path

PRELUDE = Path(__file__).with_name("prelude.h").read_text()

FLOATS = ("f16", "bf16", "f32", "f64")
FUNCTION = re.compile(r"\.(entry|func)\s*(\([^)]*\))?\s*([\w$]+)\s*(\([^)]*\))?[^{;]*([{;])")
VARIABLE = re.compile(
    r"\.(?P<space>param|local|shared|global|const)\b.*?\.[a-z]+(?P<bits>\d+)\s"
    r"(?:.*\s)?(?P<name>[\w$]+)(?:\[(?P<count>\d*)\])?\s*$",
    re.S,
)
OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|[^,\s][^,]*")

# Results by instruction, of the operands a, b and c, which have its type of n bits.
ON_FLOATS = {
    "add": "{a} + {b}",
    "sub": "{a} - {b}",
    "mul": "{a} * {b}",
    "div": "{a} / {b}",
    "fma": "_Generic({a}, float: __builtin_fmaf, double: __builtin_fma)({a}, {b}, {c})",
    "neg": "-{a}",
    "abs": "__builtin_fabs({a})",
    "min": "__builtin_fmin({a}, {b})",
    "max": "__builtin_fmax({a}, {b})",
    "copysign": "__builtin_copysign({b}, {a})",
    "rcp": "1 / {a}",
    "sqrt": "__builtin_sqrt({a})",
    "rsqrt": "1 / __builtin_sqrt({a})",
    "ex2": "__builtin_exp2({a})",
    "lg2": "__builtin_log2({a})",
}
ON_INTEGERS = {
    "add": "{a} + {b}",
    "sub": "{a} - {b}",
    "div": "{b} ? {a} / {b} : -1",
    "rem": "{b} ? {a} % {b} : -1",
    "neg": "-{a}",
    "abs": "{a} < 0 ? -{a} : {a}",
    "min": "{a} < {b} ? {a} : {b}",
    "max": "{a} > {b} ? {a} : {b}",
    "and": "{a} & {b}",
    "or": "{a} | {b}",
    "xor": "{a} ^ {b}",
    "not": "~{a}",
    "prmt": "permute({a}, {b}, {c})",
    "popc": "__builtin_popcountl({a})",
    "clz": "{a} ? __builtin_clzl({a}) + {n} - 64 : {n}",
}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
COMPARISONS |= {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}
ROUNDINGS = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
TESTS = {"finite": "isfinite", "infinite": "isinf", "notanumber": "isnan"}


def to_c(ptx):
    ptx = re.sub(r"//.*|^\s*\.(version|target|address_size|file|loc)\b.*", "", ptx, flags=re.M)
    heads, bodies, symbols, position = [PRELUDE], [], {}, 0
    while found := FUNCTION.search(ptx, position):
        for statement in ptx[position : found.start()].split(";"):
            declaration, _, values = statement.partition("=")
            if variable := VARIABLE.search(declaration.rstrip()):
                heads.append(_static(variable, symbols, values))
        kind, results, name, parameters, opening = found.groups("")
        position = found.end() if opening == ";" else _closing(ptx, found.end())
        heads.append(f"static int {_name(name)}(char**, void*, int) __attribute__((unused));")
        if opening == "{":
            listed = [*results.strip("()").split(","), *parameters.strip("()").split(",")]
            variables = [VARIABLE.search(each.strip()) for each in listed if each.strip()]
            function = Function(name, variables, symbols, ptx[found.end() : position - 1])
            bodies += [function.source(), function.entry() * (kind == "entry")]
        elif ptx.count(f"{name}(") < 2:
            failing = f'(char** a, void* f, int r) {{ fail("a kernel called {name}"); }}'
            bodies.append(f"static int {_name(name)}{failing}")
    return "\n".join(heads + bodies)


def _closing(text, start):
    depth = 1
    for brace in re.compile("[{}]").finditer(text, start):
        if not (depth := depth + (1 if brace[0] == "{" else -1)):
            return brace.end()
    raise ValueError("a function has no end")


def _name(name):
    return "_" + re.sub(r"\W", "_", name)


def _array(variable, name):
    return f"u{variable['bits']} {name}[{variable['count'] or 1}] __attribute__((aligned(16)))"


def _static(variable, symbols, values=""):
    if variable["count"] == "":
        symbols[variable["name"]] = "(u64)dynamic_shared"
        return ""
    name = _name(variable["name"])
    symbols[variable["name"]] = f"(u64){name}"
    return f"static {_array(variable, name)} = {{{values.strip().strip('{}')}}};"


def _width(kind):
    return 1 if kind == "pred" else int(kind.lstrip("bfsu"))


def _integer(kind, times=1):
    return f"{'s' if kind[0] == 's' else 'u'}{_width(kind) * times}"


def _items(operand):
    return [item.strip() for item in operand.strip("{}()").split(",") if item.strip()]


class Function:
    def __init__(self, name, parameters, symbols, body):
        self.name, self.parameters = name, parameters
        self.symbols = symbols | {v["name"]: f"(u64)given[{i}]" for i, v in enumerate(parameters)}
        # A thread that stops at barriers keeps its variables in a frame.
        self.frame = "frame->" if re.search(r"\bbar(rier)?\.sync", body) else ""
        self.variables, self.statics, self.lines, self.tables, self.barriers = {}, [], [], {}, 0
        for statement in body.split(";"):
            self._statement(statement)

    def source(self):
        variables = "".join(f"{each};\n" for each in self.variables.values())
        resumes = "".join(f"case {k + 1}: goto resume{k + 1};" for k in range(self.barriers))
        return "\n".join(
            [
                *self.statics,
                f"struct frame{_name(self.name)} {{ u64 unused; {variables * bool(self.frame)} }};",
                f"static int {_name(self.name)}(char** given, void* memory, int resume) {{",
                f"struct frame{_name(self.name)}* frame = memory;" if self.frame else variables,
                f"switch (resume) {{ {resumes} }}",
                *self.lines,
                "return 0; }",
            ]
        )

    def entry(self):
        sizes = "".join(f"{int(v['bits']) // 8 * int(v['count'] or 1)}, " for v in self.parameters)
        return (
            f"const u32 sizes_{self.name}[] = {{{sizes}0}};\n"
            f"void run_{self.name}(const u32* geometry, char** given) {{ run_grid(geometry, "
            f"{_name(self.name)}, sizeof(struct frame{_name(self.name)}), given); }}"
        )

    def _statement(self, text):
        text = text.lstrip("{} \t\n").rstrip()
        if label := re.match(r"([\w$]+):\s*(\.branchtargets)?", text):
            if label[2]:
                self.tables[label[1]] = _items(text[label.end() :])
            else:
                self.lines.append(f"{_name(label[1])}:;")
                self._statement(text[label.end() :])
        elif text.startswith(".shared"):
            self.statics.append(_static(VARIABLE.search(text), self.symbols))
        elif text.startswith((".param", ".local")):
            variable, name = VARIABLE.search(text), f"local{len(self.variables)}"
            self.variables[name] = _array(variable, name)
            self.symbols[variable["name"]] = f"(u64){self.frame}{name}"
        elif text and not text.startswith((".reg", ".pragma")):
            guard, opcode, rest = re.match(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", text, re.S).groups()
            self.op, *self.modes = opcode.split(".")
            self.kind = self.modes[-1] if self.modes else ""
            operands = [each.strip() for each in OPERAND.findall(rest)]
            code = getattr(self, f"do_{self.op}", self._arithmetic)(*operands)
            self.lines.append(f"{f'if ({self.bits(guard)}) ' if guard else ''}{{ {code}; }}")

    # Operands.

    def bits(self, operand):
        if operand in self.symbols:
            return self.symbols[operand]
        if operand.startswith("!"):
            return f"!{self.bits(operand[1:])}"
        if re.fullmatch(r"%n?(tid|ctaid)\.[xyz]", operand):
            return operand[1:]
        if re.match(r"-?\d", operand):
            return f"(u64){re.sub('^0[fFdD]', '0x', operand).rstrip('U')}ul"
        self.variables.setdefault(operand, f"u64 {_name(operand)}")
        return self.frame + _name(operand)

    def read(self, operand, kind=None):
        kind, bits = kind or self.kind, self.bits(operand)
        if kind in FLOATS:
            return f"from_{kind}({self._flushed(bits, kind)})"
        return f"(!!{bits})" if kind == "pred" else f"(({_integer(kind)}){bits})"

    def write(self, operand, value, kind=None):
        kind = kind or self.kind
        if kind in FLOATS:
            value = self._flushed(f"to_{kind}(({value}))", kind)
        else:
            value = f"({value}) & 1" if kind == "pred" else f"({_integer(kind)})({value})"
        return f"{self.bits(operand)} = {value}"

    def _flushed(self, bits, kind):
        return f"flushed({bits})" if kind == "f32" and "ftz" in self.modes else bits

    def _pointer(self, address, count=1):
        base, _, offset = address.strip("[]").partition("+")
        at = f"{self.bits(base.strip())} + {offset or 0}"
        at = f"in_shared({at})" if "shared" in self.modes else at
        alignment = 1 if "param" in self.modes else count * _width(self.kind) // 8
        return f"{_integer(self.kind)}* at = aligned({at}, {alignment}); "

    # Instructions.

    def _arithmetic(self, result, *operands):
        table = ON_FLOATS if self.kind in FLOATS else ON_INTEGERS
        if self.op not in table or {"cc", "sat", "NaN"} & set(self.modes):
            raise NotImplementedError(f"PTX: {'.'.join([self.op, *self.modes])}")
        values = dict(zip("abc", map(self.read, operands), strict=False))
        return self.write(result, table[self.op].format(**values, n=_width(self.kind)))

    def do_mul(self, result, a, b, c="0"):
        if self.kind in FLOATS:
            return self._arithmetic(result, a, b)
        kind = _integer(self.kind, 2) if "wide" in self.modes else self.kind
        product = f"({_integer(self.kind, 2)}){self.read(a)} * {self.read(b)}"
        shift = _width(self.kind) * ("hi" in self.modes)
        return self.write(result, f"({product} >> {shift}) + {self.read(c, kind)}", kind)

    do_mad = do_mul

    def do_shl(self, result, a, count):
        count = f"at_most({self.read(count, 'u32')}, {_width(self.kind)})"
        sign = "<<" if self.op == "shl" else ">>"
        return self.write(result, f"({_integer(self.kind, 2)}){self.read(a)} {sign} {count}")

    do_shr = do_shl

    def do_shf(self, result, low, high, count):
        count = self.read(count)
        count = f"{count} % 32" if "wrap" in self.modes else f"at_most({count}, 32)"
        both = f"((u64){self.read(high)} << 32 | {self.read(low)})"
        left = "l" in self.modes
        return self.write(result, f"{both} << {count} >> 32" if left else f"{both} >> {count}")

    def do_bfe(self, result, a, start, count):
        spare = f"(64 - {self.read(count, 'u8')})"
        field = f"({self.kind[0]}64)((u64)({self.read(a)} >> {self.read(start, 'u8')}) << {spare})"
        return self.write(result, f"{spare} < 64 ? {field} >> {spare} : 0")

    def do_bfi(self, result, field, a, start, count):
        start = self.read(start, "u8")
        mask = f"(low_bits({self.read(count, 'u8')}) << {start})"
        return self.write(
            result, f"{self.read(a)} & ~{mask} | (u64){self.read(field)} << {start} & {mask}"
        )

    def _comparison(self, a, b, other=None):
        how, a, b = self.modes[0], self.read(a), self.read(b)
        unordered = f"({a} != {a} || {b} != {b})" if self.kind in FLOATS else "0"
        if how in ("nan", "num"):
            value = f"{'!' * (how == 'num')}{unordered}"
        else:
            value = f"({unordered} ? {int(how.endswith('u'))} : {a} {COMPARISONS[how[:2]]} {b})"
        if other is None:
            return value
        return ON_INTEGERS[self.modes[1]].format(a=value, b=self.read(other, "pred"))

    def do_setp(self, result, *operands):
        return self.write(result, self._comparison(*operands), "pred")

    def do_set(self, result, *operands):
        kind = self.modes[-2]
        true = 1 if kind in FLOATS else -1
        return self.write(result, f"({self._comparison(*operands)}) ? {true} : 0", kind)

    def do_testp(self, result, a):
        return self.write(result, f"!!__builtin_{TESTS[self.modes[0]]}({self.read(a)})", "pred")

    def do_selp(self, result, a, b, choice):
        return f"{self.bits(result)} = {self.bits(choice)} ? {self.bits(a)} : {self.bits(b)}"

    def do_cvt(self, result, a):
        kind, value = self.modes[-2], self.read(a)
        for mode in ROUNDINGS.keys() & self.modes:
            value = f"__builtin_{ROUNDINGS[mode]}({value})"
        if self.kind in FLOATS and kind not in FLOATS:
            most = f"low_bits({_width(kind) - (kind[0] == 's')})"
            value = f"saturated({value}, {f'~(s128){most}' if kind[0] == 's' else 0}, {most})"
        elif "sat" in self.modes:
            value = f"__builtin_fmin(__builtin_fmax({value}, 0), 1)"
        return self.write(result, value, kind)

    def do_mov(self, result, a):
        results, parts = _items(result), _items(a)
        if len(results) == len(parts):
            return f"{self.bits(result)} = {self.bits(a)}"
        n = _width(self.kind) // max(len(results), len(parts))
        if len(parts) > 1:
            shifted = (f"(u64)(u{n}){self.bits(part)} << {n * i}" for i, part in enumerate(parts))
            return self.write(result, " | ".join(shifted))
        writes = (self.write(each, f"all >> {n * i}", f"u{n}") for i, each in enumerate(results))
        return f"u64 all = {self.bits(a)}; {'; '.join(writes)}"

    def do_cvta(self, result, a):
        address = f"in_shared({self.bits(a)})" if "shared" in self.modes else self.bits(a)
        return f"{self.bits(result)} = {address}"

    def do_isspacep(self, result, _):
        return f"{self.bits(result)} = 1"

    def do_ld(self, results, address):
        loads = [f"{self.bits(each)} = at[{i}]" for i, each in enumerate(_items(results))]
        return self._pointer(address, len(loads)) + "; ".join(loads)

    def do_st(self, address, values):
        stores = [f"at[{i}] = {self.bits(each)}" for i, each in enumerate(_items(values))]
        return self._pointer(address, len(stores)) + "; ".join(stores)

    def do_bra(self, label):
        return f"goto {_name(label)}"

    def do_brx(self, index, table):
        cases = (f"case {i}: goto {_name(label)};" for i, label in enumerate(self.tables[table]))
        return f"switch ({self.read(index, 'u32')}) {{ {' '.join(cases)} }}"

    def do_call(self, *operands):
        (name,) = (each for each in operands if each[0] != "(")
        given = [item for each in operands if each[0] == "(" for item in _items(each)]
        pointers = "".join(f"(char*){self.bits(item)}, " for item in given)
        return f"{_name(name)}((char*[]){{{pointers}0}}, 0, 0)"

    def do_bar(self, *_):
        if "warp" in self.modes:
            raise NotImplementedError("PTX: a barrier within a warp")
        self.barriers += 1
        return f"return {self.barriers}; resume{self.barriers}:"

    do_barrier = do_bar

    def do_ret(self):
        return "return 0"

    do_exit = do_ret

    def do_trap(self):
        return 'fail("a kernel trapped")'
