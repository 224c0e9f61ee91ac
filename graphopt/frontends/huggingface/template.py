"""Write a chat template again in the part of Jinja that the engine reads as jinja2 does.

The engine reports no error: it skips what it does not know. So jinja2 parses the template, which settles its white
space, escapes and precedence, and each node is written in a plain form. `agreement.py` then compares the results.
"""

import re
from collections.abc import Iterable, Mapping

from jinja2 import nodes

_OPERATORS = {"eq": "==", "ne": "!=", "lt": "<", "lteq": "<=", "gt": ">", "gteq": ">=", "in": "in", "notin": "not in"}
_FILTERS = "tojson", "string", "capitalize", "length", "items", "lower", "upper", "map"
_TESTS = "defined", "undefined", "none", "boolean", "string", "number", "sequence", "iterable", "true", "false"
_METHODS = "startswith", "endswith", "split", "strip", "lstrip", "rstrip", "replace"
_UNDEFINED = "_undefined"

# The engine strips only four of the characters that Python does. This strips the others too: two noncharacters stand
# for the ends of the text, and a space beside one is dropped. The loop runs only if there is such a space.
_RARE_SPACES = [each for each in map(chr, range(0x3001)) if each.isspace() and each not in " \n\r\t"]
_TRIM = (
    "{% macro _trim(_text) %}"
    "{% set _kept = namespace(text=_text.strip(), rounds=0) %}"
    "{% for _space in SPACES %}"
    "{% if _kept.text.startswith(_space) or _kept.text.endswith(_space) %}"
    "{% set _kept.rounds = _text | length %}"
    "{% endif %}"
    "{% endfor %}"
    "{% for _round in range(_kept.rounds) %}{% if _kept.rounds %}"
    "{% set _before = _kept.text %}"
    "{% for _space in SPACES %}"
    "{% set _ends = '\ufdee' + _kept.text + '\ufdef' %}"
    "{% set _kept.text = _ends.replace('\ufdee' + _space, '').replace(_space + '\ufdef', '')"
    ".replace('\ufdee', '').replace('\ufdef', '').strip() %}"
    "{% endfor %}"
    "{% if _kept.text == _before %}{% set _kept.rounds = 0 %}{% endif %}"
    "{% endif %}{% endfor %}"
    "{{ _kept.text }}"
    "{% endmacro %}"
).replace("SPACES", "[" + ", ".join(f"'{space}'" for space in _RARE_SPACES) + "]")
_JOIN = (
    "{% macro _join(_items, _between) %}"
    "{% for _item in _items %}{{ '' if loop.first else _between }}{{ _item | string }}{% endfor %}"
    "{% endmacro %}"
)
_HELPERS = {"_trim": _TRIM, "_join": _JOIN}


class EngineTemplate:
    """`text` is the template. `lacking` names what could not be written, which matters only if a chat reaches it."""

    def __init__(self, tree: nodes.Template, tokens: Mapping[str, str]) -> None:
        self.lacking: set[str] = set()
        self._lines: list[str] = []
        self._names, self._helpers = 0, set[str]()
        self._macros = {macro.name: macro for macro in tree.find_all(nodes.Macro)}
        used = {name.name for name in tree.find_all(nodes.Name)}
        for name in sorted(used & tokens.keys()):
            self._tag(f"set {name} = {_literal(tokens[name])}")
        for name in sorted(used & {"tools", "documents"}):
            self._tag(f"set {name} = {name} if {name} is defined else none")
        self._statements(tree.body)
        self.text = "".join([*(_HELPERS[name] for name in sorted(self._helpers)), *self._lines])

    def replace_start(self, old: str, new: str) -> None:
        """For a template whose every prompt starts with `old`."""
        self.text = (
            f"{{% macro _prompt() %}}{self.text}{{% endmacro %}}"
            f"{{% for _part in _prompt().split({_literal(old)}) %}}"
            f"{{{{ '' if loop.first else {_literal(new)} if loop.index == 2 else {_literal(old)} }}}}{{{{ _part }}}}"
            "{% endfor %}"
        )

    def _tag(self, text: str) -> None:
        self._lines.append(f"{{% {text} %}}\n")  # the line break after a tag is not printed

    def _new_name(self) -> str:
        self._names += 1
        return f"_{self._names}"

    def _lacks(self, what: str, instead: str = _UNDEFINED) -> str:
        self.lacking.add(what)
        return instead

    def _statements(self, body: Iterable[nodes.Node]) -> None:
        for node in body:
            self._statement(node)

    def _statement(self, node: nodes.Node) -> None:
        match node:
            case nodes.Output():
                for part in node.nodes:
                    value = self._value(part)
                    self._lines.append(f"{{{{ {value} }}}}")
            case nodes.If():
                for number, branch in enumerate([node, *node.elif_]):
                    if number:
                        self._tag("else")
                    self._tag(f"if {self._condition(branch.test)}")
                    self._statements(branch.body)
                if node.else_:
                    self._tag("else")
                    self._statements(node.else_)
                for _ in range(1 + len(node.elif_)):
                    self._tag("endif")
            case nodes.For():
                if node.else_ or node.recursive:
                    self._lacks("a loop with `else` or `recursive`")
                names = node.target.items if isinstance(node.target, nodes.Tuple) else [node.target]
                only = f" if {self._condition(node.test)}" if node.test else ""
                self._tag(f"for {self._values(names)} in {self._value(node.iter)}{only}")
                self._statements(node.body)
                self._tag("endfor")
            case nodes.Assign(target=nodes.Name() | nodes.NSRef()):
                self._tag(f"set {self._value(node.target)} = {self._value(node.node)}")
            case nodes.AssignBlock(filter=None):
                self._tag(f"macro {(name := self._new_name())}()")
                self._statements(node.body)
                self._tag("endmacro")
                self._tag(f"set {self._value(node.target)} = {name}()")
            case nodes.Macro():
                self._tag(f"macro {node.name}({self._values(node.args)})")
                self._statements(node.body)
                self._tag("endmacro")
            case _:
                self._lacks(f"`{type(node).__name__.lower()}`")

    def _condition(self, node: nodes.Node) -> str:
        """The engine's `and` and `or` give only true or false, which is enough here."""
        if isinstance(node, nodes.And | nodes.Or):
            return f"({self._condition(node.left)} {node.operator} {self._condition(node.right)})"
        return self._value(node)

    def _owner(self, value: str) -> str:
        """Only a name can have a dot or an index after it. Nothing fails in the engine, so it can be computed early."""
        if re.match(r"[A-Za-z_]", value) and value not in ("true", "false", "none"):
            return value
        self._tag(f"set {(name := self._new_name())} = {value}")
        return name

    def _values(self, values: Iterable[nodes.Node]) -> str:
        return ", ".join(map(self._value, values))

    def _value(self, node: nodes.Node | None) -> str:
        """A name with what follows it, a literal, or something in brackets."""
        match node:
            case None:
                return _UNDEFINED
            case nodes.TemplateData():
                return _literal(node.data)
            case nodes.Const(value=str() | int() | None):
                return _literal(node.value)
            case nodes.Name():
                return node.name
            case nodes.NSRef():
                return f"{node.name}.{node.attr}"
            case nodes.Keyword():
                return f"{node.key}={self._value(node.value)}"
            case nodes.List() | nodes.Tuple():
                return f"[{self._values(node.items)}]"
            case nodes.Dict():
                pairs = (f"{self._value(pair.key)}: {self._value(pair.value)}" for pair in node.items)
                return f"{{ {', '.join(pairs)} }}"
            case nodes.Getattr(node=nodes.Name(name="loop"), attr="revindex" | "revindex0"):
                return f"(loop.length - loop.index{'0' if node.attr == 'revindex' else ''})"
            case nodes.Getattr(node=nodes.Name(name="loop"), attr="previtem" | "nextitem"):
                return self._lacks(f"`loop.{node.attr}`")
            case nodes.Getattr():
                return f"{self._owner(self._value(node.node))}.{node.attr}"
            case nodes.Getitem():
                return self._item(node.node, node.arg)
            case nodes.Call():
                return self._call(node)
            case nodes.Filter():
                return self._filter(node)
            case nodes.Test():
                return self._test(node)
        return self._operation(node)

    def _operation(self, node: nodes.Node) -> str:
        value = self._value
        match node:
            case nodes.Add() | nodes.Sub():
                return f"({value(node.left)} {node.operator} {value(node.right)})"
            case nodes.Mod(right=nodes.Const(value=int(divisor))):  # of a count, such as a message's number
                count = value(node.left)
                return f"({count} - range(0, {count} + 1, {divisor})[-1])"
            case nodes.Neg():
                return f"(0 - {value(node.node)})"
            case nodes.Not():
                return f"(not {self._condition(node.node)})"
            case nodes.Concat():
                return f"({' ~ '.join(map(value, node.nodes))})"
            case nodes.Compare():
                sides = [value(node.expr), *(value(each.expr) for each in node.ops)]
                tests = (f"{sides[at]} {_OPERATORS[each.op]} {sides[at + 1]}" for at, each in enumerate(node.ops))
                return f"({' and '.join(tests)})"
            case nodes.CondExpr():
                return f"({value(node.expr1)} if {self._condition(node.test)} else {value(node.expr2)})"
            case nodes.And() | nodes.Or():
                left, right = self._owner(value(node.left)), value(node.right)
                if_true, if_false = (right, left) if isinstance(node, nodes.And) else (left, right)
                return f"({if_true} if {left} else {if_false})"
        return self._lacks(f"`{node.operator}`" if isinstance(node, nodes.BinExpr | nodes.UnaryExpr) else "a fraction")

    def _item(self, container: nodes.Node, key: nodes.Node) -> str:
        owner = self._owner(self._value(container))
        match key:
            case nodes.Const(value=str(name)) if name.isascii() and name.isidentifier():
                return f"{owner}.{name}"  # in brackets, a missing key would count as defined
            case nodes.Slice():
                ends = (self._value(end) if end else "" for end in (key.start, key.stop, key.step))
                return f"{owner}[{':'.join(ends)}]"
        return f"{owner}[{self._value(key)}]"

    def _call(self, node: nodes.Call) -> str:
        function = node.node
        if isinstance(function, nodes.Name):
            return f"{function.name}({self._values([*node.args, *node.kwargs, *self._left_out(function.name, node)])})"
        if not isinstance(function, nodes.Getattr):
            return self._lacks("a call of a computed function")
        match function.attr, node.args:
            case "get", [key, *default]:
                item = self._item(function.node, key)
                return f"({item} if {item} is defined else {self._values(default) or 'none'})"
            case "items", []:
                return f"({self._value(function.node)} | items)"
            case "lower" | "upper" | "capitalize", []:
                return f"({self._value(function.node)} | {function.attr})"
            case "strip", []:
                return self._helper("_trim", self._value(function.node))
            case method, arguments if method in _METHODS:
                return f"{self._owner(self._value(function.node))}.{method}({self._values(arguments)})"
        return self._lacks(f"`.{function.attr}()`")

    def _left_out(self, name: str, call: nodes.Call) -> list[nodes.Keyword]:
        """The engine knows no defaults, and would read the caller's variable in place of a missing argument."""
        if (macro := self._macros.get(name)) is None:
            return []
        defaults = [nodes.Name(_UNDEFINED, "load")] * (len(macro.args) - len(macro.defaults)) + macro.defaults
        rest = list(zip(macro.args, defaults, strict=True))[len(call.args) :]
        given = {keyword.key for keyword in call.kwargs}
        return [nodes.Keyword(argument.name, default) for argument, default in rest if argument.name not in given]

    def _helper(self, name: str, *arguments: str) -> str:
        self._helpers.add(name)
        return f"{name}({', '.join(arguments)})"

    def _filter(self, node: nodes.Filter) -> str:
        value = self._value(node.node)
        match node.name, node.args:
            case "trim", []:
                return self._helper("_trim", value)
            case "join", [] | [_] if not node.kwargs:
                return self._helper("_join", value, self._values(node.args) or "''")
            case "first" | "last", []:
                return f"{self._owner(value)}[{0 if node.name == 'first' else -1}]"
            case "replace", [_, _]:
                return f"{self._owner(value)}.replace({self._values(node.args)})"
            case "default" | "d", [default]:
                return f"({value} if {value} is defined else {self._value(default)})"
            case "default" | "d", [default, nodes.Const(value=True)]:
                return f"({value} if {value} else {self._value(default)})"
            case "list" | "safe", []:
                return value
            case name, arguments if name in _FILTERS:
                return f"({value} | {name}({self._values([*arguments, *node.kwargs])}))"
        return self._lacks(f"the filter `{node.name}`", value)

    def _test(self, node: nodes.Test) -> str:
        value = self._value(node.node)
        match node.name, node.args:
            case "mapping", []:  # the engine keeps what is undefined as one
                return f"({value} is mapping and {value} is defined)"
            case "equalto" | "eq", [other]:
                return f"({value} == {self._value(other)})"
            case name, [] if name in _TESTS:
                return f"({value} is {name})"
        return self._lacks(f"the test `{node.name}`")


def _literal(value: str | int | None) -> str:
    if not isinstance(value, str):
        return str(value).lower()
    for character, escape in (("\\", "\\\\"), ("'", "\\'"), ("\n", "\\n"), ("\r", "\\r")):
        value = value.replace(character, escape)
    return f"'{value}'"
