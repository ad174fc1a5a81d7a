"""Turns PTX into C: a statement for each instruction, and a function for each function.

All of a thread's state is in its array of registers, `r`. So it pauses by noting where it is and returning, and it
resumes when its functions are called again and each jumps to its note.
"""

import re
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterator

from streamgpu.devices.emulated import flow, ptx
from streamgpu.devices.emulated.arithmetic import bits_of, formula
from streamgpu.devices.emulated.ptx import Instruction, Label, PtxFunction, Registers, UnsupportedPtx, Variable, items

_SPECIAL = {f"%{name}.x": f"t->{name}" for name in ("tid", "ntid", "ctaid", "nctaid")}
_SPACES = {None: "ANY_SPACE", "global": "GLOBAL | TABLE", "const": "TABLE", "local": "LOCAL", "shared": "SHARED"}
_MEMORY = re.compile(
    r"(?:ld|st)(\.volatile|\.relaxed\.gpu)?(?:\.(global|const|local|shared|param))?(?:\.nc)?(?:\.v[24])?"
)
_ATOMIC = re.compile(r"(atom|red)(?:\.(global|shared))?\.(\w+)")
_MOST_SHARED_BYTES = 48 << 10
_UPDATES = {
    "add": "old + {0}",
    "min": "old < {0} ? old : {0}",
    "max": "old > {0} ? old : {0}",
    "and": "old & {0}",
    "or": "old | {0}",
    "xor": "old ^ {0}",
    "exch": "{0}",
    "cas": "old == {0} ? {1} : old",
}


def translate(text: str) -> str:
    """Return C that defines `program`. It needs machine.h and instructions.h before it."""
    module = ptx.parse(text)
    [entry] = (function for function in module.functions.values() if function.is_entry)
    layout = _Layout(module, entry)
    functions = [_FunctionWriter(layout, function, text).write() for function in module.functions.values()]
    tables = [
        f"static const {_c_type(table.type)} table{at}[{table.size * 8 // bits_of(table.type)}] "
        f"__attribute__((aligned(16))) = {{{', '.join(_table_value(value) for value in values) or 0}}};"
        for at, (table, values) in enumerate(module.tables.items())
    ]
    table_list = "".join(f"{{table{at}, {table.size}}}, " for at, table in enumerate(module.tables))
    local_list = "".join(f"{{{first}, {size}}}, " for first, size in layout.locals)
    shared_list = "".join(f"{{{offset}, {size}}}, " for offset, size in layout.shared)
    loop_list = "".join(f"{{{turns}, {parent}}}, " for turns, parent in layout.loops)
    line_list = "".join(f"[{line}] = {loop}, " for line, loop in layout.loop_of_line.items())
    return "\n".join([
        *tables,
        *(f"static int function{number}(Thread *t);" for number in layout.numbers.values()),
        *functions,
        f"static const Table tables[] = {{{table_list}{{0}}}};",
        f"static const Local locals[] = {{{local_list}{{0}}}};",
        f"static const SharedArray shared[] = {{{shared_list}{{0}}}};",
        f"static const Loop loops[] = {{{loop_list}}};",
        f"static const u16 loop_of_line[{len(text.splitlines()) + 1}] = {{0, {line_list}}};",
        "Costs streamgpu_costs;",
        f"const Program program = {{function{layout.numbers[entry.name]}, {len(layout.numbers)},",
        f"    {len(entry.parameters)}, {layout.registers}, locals, tables, {len(layout.locals)}, {len(tables)},",
        f"    {int(layout.cooperative)}, shared, {len(layout.shared)}, {layout.shared_bytes}, loops, loop_of_line,",
        "    &streamgpu_costs};",
    ])  # fmt: skip


def _c_type(type: str) -> str:
    return "u8" if type == "pred" else type.replace("b", "u")


def _table_value(text: str) -> str:
    if not re.fullmatch(r"-?\d+", text):
        raise UnsupportedPtx(f"the emulated device does not know the table value {text}")
    return f"{text}ull"


def _literal(text: str, type: str) -> str:
    is_float = text[:2] in ("0d", "0D", "0f", "0F")
    value = int(text[2:], 16) if is_float else int(text.removesuffix("U"), 0)
    if type[0] == "f" and is_float:
        return f"({type})f{4 * len(text[2:])}_from({value}ull)"
    return str(int(value != 0)) if type == "pred" else f"({_c_type(type)}){value % 2**64}ull"


class _Layout:
    """The assignment of a module's variables to registers, in the order that `Program` in machine.h gives."""

    def __init__(self, module: ptx.PtxModule, entry: PtxFunction) -> None:
        self.functions = module.functions
        self.numbers = {name: number for number, name in enumerate(module.functions)}
        self.registers = len(self.numbers)
        self.locals: list[tuple[int, int]] = []
        self.cooperative = False
        self.shared: list[tuple[int, int]] = []
        self.shared_bytes = 0
        self.loops = [(0, 0)]
        self.loop_of_line: dict[int, int] = {}
        self.addresses = {table.name: f"ADDRESS(TABLE, {at})" for at, table in enumerate(module.tables)}
        self.addresses |= {array.name: self.share(array.size) for array in module.shared}
        self.parameters = {
            (function.name, variable.name): self.reserve(variable.size)
            for function in sorted(module.functions.values(), key=lambda function: function is not entry)
            for variable in (*function.parameters, *function.results)
        }

    def reserve(self, nbytes: int) -> int:
        first = self.registers
        self.registers += -(-nbytes // 8)
        return first

    def share(self, nbytes: int) -> str:
        """Add an array to a block's shared memory, and return its address there."""
        self.shared.append((self.shared_bytes, nbytes))
        self.shared_bytes += nbytes + -nbytes % 16
        self.cooperative = True
        if self.shared_bytes > _MOST_SHARED_BYTES:
            raise UnsupportedPtx(f"a kernel has more than the {_MOST_SHARED_BYTES} bytes of shared memory that it may")
        return f"SHARED_ADDRESS({len(self.shared) - 1})"


class _FunctionWriter:
    """A writer of the C for one PTX function."""

    def __init__(self, layout: _Layout, function: PtxFunction, text: str) -> None:
        self._layout, self._function, self._text = layout, function, text
        self._note = f"r[{layout.numbers[function.name]}].u64"
        self._pauses = 0
        self._labels: dict[str, Label] = {}
        self._addresses = dict(layout.addresses)
        self._numbered: dict[str, int] = {}
        own = (*function.parameters, *function.results)
        self._scope = ChainMap({variable.name: layout.parameters[function.name, variable.name] for variable in own})
        self._writers: dict[str, Callable[[Instruction], str]] = {
            "ld": self._load_or_store,
            "st": self._load_or_store,
            "atom": self._atomic,
            "red": self._atomic,
            "call": self._call,
            **dict.fromkeys(("bra", "brx", "ret", "trap"), self._jump),
            **dict.fromkeys(("bar", "fence", "vote", "shfl", "match"), self._cooperate),
        }

    def write(self) -> str:
        body = list(self._body())
        resume = "".join(f"case {pause}: goto resume{pause}; " for pause in range(1, self._pauses + 1))
        return "\n".join([
            f"static int function{self._layout.numbers[self._function.name]}(Thread *t) {{",
            "register Register *r = t->registers; Register *at, whole;",
            f"whole.u64 = {self._note}; {self._note} = 0; switch (whole.u64) {{ {resume}}}",
            *filter(None, body),
            "return RETURNED; }",
        ])  # fmt: skip

    def _body(self) -> Iterator[str]:
        """Each block counts its instructions. A loop's header counts a turn, and restarts the loops within it."""
        layout, (blocks, loops) = self._layout, flow.analyse(self._function.body)
        numbers: dict[flow.Loop | None, int] = {None: 0}
        restarts: dict[flow.Loop | None, str] = defaultdict(str)
        for loop in loops:
            numbers[loop] = len(layout.loops)
            layout.loops.append((turns := layout.reserve(8), numbers[loop.parent]))
            restarts[loop.parent] += f"r[{turns}].u64 = 0; "
        yield restarts[None]
        for at, block in enumerate(blocks):
            counting = f"t->instructions += {len(block.instructions)};" if block.instructions else ""
            if block.loop is not None:
                layout.loop_of_line |= {each.line: numbers[block.loop] for each in block.instructions}
                if block.loop.header == at:
                    counting += f" r[{layout.loops[numbers[block.loop]][0]}].u64++; {restarts[block.loop]}"
            code = list(map(self._statement, block.statements))
            code.insert(bool(code) and isinstance(block.statements[0], Label), counting)
            yield from code

    def _statement(self, statement: ptx.Statement) -> str:
        if isinstance(statement, Instruction):
            return self._instruction(statement)
        if isinstance(statement, Label):
            self._labels[statement.name] = statement
            return f"{_label(statement.name)}:;"
        if isinstance(statement, Variable):
            return self._declare(statement)
        if isinstance(statement, Registers):
            self._scope.update({name: self._layout.reserve(8) for name in statement.names})
        else:
            self._scope = self._scope.new_child() if statement == "{" else self._scope.parents
        return ""

    def _declare(self, variable: Variable) -> str:
        if variable.space == "shared":
            self._addresses[variable.name] = self._layout.share(variable.size)
            return ""
        first = self._layout.reserve(variable.size)
        if variable.space == "param":
            self._scope[variable.name] = first
            return ""
        self._addresses[variable.name] = f"ADDRESS(LOCAL, {len(self._layout.locals)})"
        self._layout.locals.append((first, variable.size))
        return f"__builtin_memset(r + {first}, POISON, {variable.size});"

    def _instruction(self, instruction: Instruction) -> str:
        try:
            code = self._writers.get(instruction.name.partition(".")[0], self._compute)(instruction)
            return f"if ({self._read(instruction.guard, 'pred')}) {{ {code} }}" if instruction.guard else code
        except (LookupError, ValueError) as error:
            line = " ".join(self._text.splitlines()[instruction.line - 1].split())
            raise UnsupportedPtx(
                f"the emulated device does not know line {instruction.line} of the PTX: {line}"
            ) from error

    def _register(self, name: str) -> int:
        """Of the numbered registers, only those that are used take room."""
        if name in self._scope or name.rstrip("0123456789") + "<>" not in self._scope:
            return self._scope[name]
        if name not in self._numbered:
            self._numbered[name] = self._layout.reserve(8)
        return self._numbered[name]

    def _read(self, operand: str, type: str) -> str:
        if operand[0] == "!":
            return f"!{self._read(operand[1:], 'pred')}"
        if operand[0] in "-0123456789":
            return _literal(operand, type)
        known = _SPECIAL.get(operand) or self._addresses.get(operand)
        return f"({_c_type(type)}){known}" if known else f"r[{self._register(operand)}].{_c_type(type)}"

    def _write(self, operand: str, type: str, value: str) -> str:
        return "" if operand == "_" else f"r[{self._register(operand)}].{_c_type(type)} = {value};"

    def _compute(self, instruction: Instruction) -> str:
        target, *sources = instruction.operands
        if instruction.name == "mov" and "{" in target[0] + sources[0][0]:
            return self._pack(instruction)
        found = formula(instruction.name, instruction.types)
        if found is None:
            raise LookupError(instruction.name)
        values = [self._read(source, type) for source, type in zip(sources, found.sources, strict=True)]
        code = self._write(target, found.result, found.template.format(*values, line=instruction.line))
        return f"t->set_rounding({found.rounding}); {code} t->set_rounding(TO_NEAREST);" if found.rounding else code

    def _pack(self, instruction: Instruction) -> str:
        """`mov` between a register and a list of its parts, lowest first."""
        (type,), (target, source) = instruction.types, instruction.operands
        parts = items(target if target[0] == "{" else source)
        bits = bits_of(type) // len(parts)
        if target[0] == "{":
            writes = (self._write(part, f"u{bits}", f"whole.u64 >> {at * bits}") for at, part in enumerate(parts))
            return f"whole.u64 = {self._read(source, type)}; {' '.join(writes)}"
        shifted = (f"(u64){self._read(part, f'u{bits}')} << {at * bits}" for at, part in enumerate(parts))
        return self._write(target, type, " | ".join(shifted))

    def _access(self, instruction: Instruction, address: str, size: int, kind: str, space: str | None) -> str:
        """Point `at` to an operand such as `[%rd1+8]`."""
        base, _, offset = address.strip("[]").replace(" ", "").partition("+")
        if space == "param":
            return f"at = (Register *)((u8 *)(r + {self._scope[base]}) + {int(offset or 0)});"
        where = self._read(base, "u64") + (f" + {int(offset, 0)}ll" if offset else "")
        where = f"SHARED_WINDOW + (u32)({where})" if space == "shared" else where
        return f"at = t->access(t, {where}, {size}, {kind}, {_SPACES[space]}, {instruction.line});"

    def _load_or_store(self, instruction: Instruction) -> str:
        strength, space = _groups(_MEMORY, instruction.name)
        (type,), loads = instruction.types, instruction.name.startswith("ld")
        registers, address = instruction.operands if loads else reversed(instruction.operands)
        values = items(registers)
        # A volatile store is not an atomic, and races like any other.
        is_atomic = bool(strength) and (loads or strength != ".volatile")
        kind = "ATOMIC_" * is_atomic + ("READ" if loads else "WRITE")
        code = [self._pause()] if strength else []
        code.append(self._access(instruction, address, len(values) * bits_of(type) // 8, kind, space))
        for index, value in enumerate(values):
            element = f"(({_c_type(type)} *)at)[{index}]"
            if loads:  # Into a register that may be wider than the type.
                code.append(self._write(value, type if type[0] == "f" else "u64", element))
            else:
                code.append(f"{element} = {self._read(value, type)};")
        return " ".join(code)

    def _atomic(self, instruction: Instruction) -> str:
        opcode, space, operation = _groups(_ATOMIC, instruction.name)
        (type,) = instruction.types
        target, address, *sources = instruction.operands if opcode == "atom" else ("_", *instruction.operands)
        access = self._access(instruction, address, bits_of(type) // 8, "ATOMIC_WRITE | UPDATE", space)
        new, c_type = _UPDATES[operation].format(*(self._read(source, type) for source in sources)), _c_type(type)
        update = f"{c_type} old = at->{c_type}; at->{c_type} = {new}; {self._write(target, type, 'old')}"
        return f"{self._pause()} {access} {{ {update} }}"

    def _cooperate(self, instruction: Instruction) -> str:
        """Pause with a `Request`, and take its answer."""
        target, lanes, value, source = "_", "0", "0", "0"
        match instruction.name, instruction.operands:
            case "fence.acq_rel.gpu", ():
                kind = "FENCE"
            case "bar.sync", ("0",):
                kind = "BARRIER"
            case "bar.red.popc", (target, "0", flag):
                kind, value = "BARRIER", self._read(flag, "pred")
            case "bar.warp.sync", (lanes,):
                kind = "WARP_BARRIER"
            case "vote.sync.ballot", (target, flag, lanes):
                kind, value = "BALLOT", self._read(flag, "pred")
            case "match.any.sync", (target, given, lanes):
                kind, value = "MATCH", self._read(given, instruction.types[0])
            case "shfl.sync.idx", (target, given, lane, clamp, lanes):
                kind, value = "SHUFFLE", self._read(given, "u32")
                source = (
                    f"whole_warp_lane(t, {self._read(lane, 'u32')}, {self._read(clamp, 'u32')}, {instruction.line})"
                )
            case _:
                raise LookupError(instruction.name)
        self._layout.cooperative = True
        target, _, in_range = target.partition("|")
        request = (
            f"t->request = (Request){{{kind}, {instruction.line}, {self._read(lanes, 'u32')}, {source}, {value}}};"
        )
        answer = self._write(target, "u64", "t->request.value") + self._write(in_range or "_", "pred", "1")
        return f"{request} {self._pause()} {answer}"

    def _pause(self) -> str:
        self._pauses += 1
        return f"{self._note} = {self._pauses}; return PAUSED; resume{self._pauses}:;"

    def _call(self, instruction: Instruction) -> str:
        operands = list(instruction.operands)
        results = items(operands.pop(0)) if operands[0][0] == "(" else []
        name, arguments = operands[0], items("".join(operands[1:]))
        callee = self._layout.functions[name]
        if instruction.name not in ("call", "call.uni") or callee is self._function:
            raise LookupError(instruction.name)

        def copy(ours: list[str], theirs: list[Variable], template: str) -> str:
            return " ".join(
                template.format(ours=self._scope[mine] + word, theirs=self._layout.parameters[name, its.name] + word)
                for mine, its in zip(ours, theirs, strict=True)
                for word in range(-(-its.size // 8))
            )

        self._pauses += 1
        return (
            f"{copy(arguments, callee.parameters, 'r[{theirs}] = r[{ours}];')} resume{self._pauses}: "
            f"if (function{self._layout.numbers[name]}(t)) {{ {self._note} = {self._pauses}; return PAUSED; }} "
            f"{copy(results, callee.results, 'r[{ours}] = r[{theirs}];')}"
        )

    def _jump(self, instruction: Instruction) -> str:
        line = instruction.line
        match instruction.name.removesuffix(".uni"), instruction.operands:
            case "ret", ():
                return "return RETURNED;"
            case "trap", ():
                return f't->fail(t, "trap", {line});'
            case "bra", (target,):
                return self._goto(target, line)
            case "brx.idx", (index, table):
                targets = enumerate(self._labels[table].targets)
                cases = " ".join(f"case {at}: {self._goto(target, line)}" for at, target in targets)
                return f'switch ({self._read(index, "u32")}) {{ {cases} }} t->fail(t, "illegal jump", {line});'
        raise LookupError(instruction.name)

    def _goto(self, target: str, line: int) -> str:
        return (f"BURN({line}); " if target in self._labels else "") + f"goto {_label(target)};"


def _label(name: str) -> str:
    return "label_" + re.sub(r"\W", "_", name)


def _groups(pattern: re.Pattern[str], name: str) -> tuple[str, ...]:
    match = pattern.fullmatch(name)
    if match is None:
        raise LookupError(name)
    return match.groups()
