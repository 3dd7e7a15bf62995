"""The grammar that holds a reply to its format and to what the request wants."""

import json
import re

from optimum_gen_hpu.text.grammars.schema import OPTIONS_KEY
from optimum_gen_hpu.text.grammars.source import GrammarSource, literal, regex

from . import harmony, marks, values
from .format import CallObject, Calls, Format, Pairs
from .marks import ANY_TEXT, BLANKS, SIGN, SLOT
from .parts import TOOL_NAME, Json, Thinking, Tool, Wanted
from .reading import needs_opener

_SPACE = regex(BLANKS)
_ANY_KEY = "[A-Za-z0-9_.$@#-]{1,64}"
# An object with other keywords than these cannot be enforced one argument at a time.
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}
_REFERENCE = re.compile(r'"\$ref": ("#(?:/(?:\\.|[^"\\])*)?")')
_ANNOTATION = re.compile(r"title|description|default|examples?|deprecated|\$(schema|id|comment)|x-.*")


def grammar_of(format: Format, wanted: Wanted) -> GrammarSource:
    source = GrammarSource("`tools`" if wanted.tools else wanted.answer_origin)
    if format.calls is None:
        source.rule("text", harmony.reply_rule(format.signs, source, wanted))
    else:
        source.rule("text", _Rules(format, format.calls, source, wanted).reply())
    return source


class _Rules:
    """Each method returns an expression."""

    def __init__(self, format: Format, calls: Calls, source: GrammarSource, wanted: Wanted) -> None:
        self._format = format
        self._calls = calls
        self._source = source
        self._wanted = wanted
        self._signs = format.signs
        self._lark = format.signs.lark

    def reply(self) -> str:
        thought, thinking = self._format.thought, self._wanted.thinking
        if thought is None or thinking is Thinking.OVER:
            return self._after_thought()
        rest = self._signs.text_through(self._source, thought.closer, after=r"\n{0,2}")
        opening = rest if thinking is Thinking.BEGUN else f"({self._lark(thought.opener, BLANKS)} {rest})?"
        return f"{opening} {self._after_thought()}"

    def _after_thought(self) -> str:
        wanted, calls, frame = self._wanted, self._calls, self._format.text
        begin = self._lark(frame.opener, BLANKS) if frame.opener else ""
        if begin and not calls.is_bare:  # or else it is all that tells a text from a call
            begin = f"({begin})?"
        end = f"({self._lark(frame.closer)})?" if SIGN.search(frame.closer) else ""
        forms = []
        if wanted.tools:
            rest = self._source.rule("calls", self._rest_of_calls())
            if calls.opener:
                empty_text = f"({self._lark(frame.opener + calls.after_text)})?" if calls.after_text else ""
                forms.append(f"{empty_text} {self._lark(calls.opener, BLANKS)} {rest}")
            if not needs_opener(calls, wanted):
                forms.append(rest)
        if wanted.answer is not None and not wanted.must_call:
            forms.append(f"{begin} {self._source.constraint(wanted.answer, wanted.answer_origin)} {end}")
        elif not wanted.must_call:
            forms.append(f"{begin} {self._prose()} {end}")
            if wanted.tools and calls.opener and not calls.is_bare:
                for opener in dict.fromkeys([calls.opener, calls.after_text + calls.opener]):
                    forms.append(f"{begin} {self._signs.text_through(self._source, opener)} calls")
        return f"({' | '.join(forms)})"

    def _prose(self) -> str:
        if not self._calls.is_bare:
            return ANY_TEXT
        # Only its first character tells text from a call.
        opener = marks.exact_head(self._calls.opener)
        unopened = f" & ~{regex(f'(?s:.*){opener}(?s:.*)')}" if opener and not SIGN.search(opener) else ""
        return self._source.rule("PROSE", r"/[^\s{](?s:.*)/" + unopened)

    def _rest_of_calls(self) -> str:
        """All that follows the opener."""
        calls = self._calls
        call = self._source.rule("call", " | ".join(map(self._call, self._wanted.tools)))
        is_parallel = self._wanted.parallel and calls.between is not None
        more = f"({self._lark(calls.between or '', BLANKS)} {call})*" if is_parallel else ""
        # The closer's last tokens may be ones that end a reply, which no grammar sees.
        closer = re.sub(rf"(\s*{SIGN.pattern})*\s*$", "", calls.closer)
        tokens = SIGN.findall(calls.closer[len(closer) :])
        # Blanks may follow each part, as they do in `between`. The lexer would otherwise follow only that.
        optional = "".join(f"({self._lark(sign, after=BLANKS)} " for sign in tokens) + ")?" * len(tokens)
        return f"{call} {more} {self._lark(closer, BLANKS, BLANKS if closer else '')} {optional}"

    def _call(self, tool: Tool) -> str:
        calls, body = self._calls, self._calls.body
        if isinstance(body, CallObject):
            return f"{_SPACE} {self._source.json(_object_schema(body, tool), tool.origin)}"
        blank = BLANKS if calls.after_name[:1].isspace() else ""
        follows_blank = any(mark[-1:].isspace() for mark in (calls.opener, calls.between or ""))
        name = f"{_SPACE if follows_blank else ''} {literal(tool.name)}"
        if body is not None:
            return f"{name} {self._lark(calls.after_name, blank)} {self._pairs(body, tool)}"
        arguments = self._source.json(tool.held_schema, tool.origin)
        return f"{name} {self._lark(calls.after_name, blank, BLANKS)} {arguments}"

    def _pairs(self, pairs: Pairs, tool: Tool) -> str:
        schema = tool.held_schema
        unknown = [key for key in schema if key not in _OBJECT_KEYWORDS and not _ANNOTATION.fullmatch(key)]
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if not (isinstance(properties, dict) and isinstance(required, list)):
            raise ValueError(f"{tool.origin} cannot be enforced: `properties` or `required` is malformed.")
        others = schema.get("additionalProperties", True)
        if unknown and tool.is_strict:
            raise ValueError(
                f"{tool.origin} cannot be enforced: this model writes each argument by itself, so "
                f"`{unknown[0][:64]}` cannot stand at the top of its parameters."
            )
        if not properties and not required and (others in (True, {}) or not tool.is_strict) and others:
            return self._any_pairs(pairs)
        properties = properties | {str(key): others for key in required if str(key) not in properties}
        keys = sorted(properties, key=str.lower) if pairs.sorts_keys else list(properties)
        # `rest` matches the pairs from one key on, and `first` does so where no separator precedes them.
        first = rest = ""
        separator = self._lark(pairs.separator, BLANKS, BLANKS) if pairs.separator.strip() else ""
        for key in reversed(keys):
            pair = self._rule(self._pair(pairs, tool, key, properties[key]))
            is_needed = key in required
            first = self._rule(f"{pair} {rest}" if is_needed else f"{pair} {rest} | {first}")
            rest = self._rule(f"({separator} {pair}){'' if is_needed else '?'} {rest}")
        return first

    def _pair(self, pairs: Pairs, tool: Tool, key: str, schema: object) -> str:
        root = tool.held_schema
        types = values.allowed_types(schema, root)
        strings = values.raw_strings(schema, root) if pairs.quote not in ("'", '"') else None
        forms = [("string", self._raw_string(pairs, key, node)) for node in strings or ()]
        closer = self._lark(pairs.after_value.replace(SLOT, key), BLANKS if pairs.after_value else "")
        if strings is None:
            alone = _alone(schema, root)
            forms = [(min(types, default="object"), f"{self._source.json(alone, tool.origin)} {closer}")]
        elif "null" in types:
            forms.append(("null", f'"null" {closer}'))
        padding = marks.escaped(pairs.padding.opener)
        alternatives = []
        for kind, value in forms:
            word = pairs.type_words.get(kind, SLOT)
            lead = self._lark(pairs.before_key, BLANKS, marks.escaped(key))
            middle = self._lark(pairs.before_value.replace(SLOT, word), _blank_before(pairs), padding)
            alternatives.append(f"{lead} {middle} {value}")
        return " | ".join(alternatives)

    def _raw_string(self, pairs: Pairs, key: str, schema: Json) -> str:
        """A string without escapes, and the mark that ends it."""
        opener = self._lark(pairs.quote)
        closer = pairs.quote + pairs.after_value.replace(SLOT, key)
        padding = "" if pairs.quote else marks.escaped(pairs.padding.closer)
        constants = [schema["const"]] if "const" in schema else schema.get("enum")
        if constants is not None:
            text = "|".join(marks.escaped(each) for each in constants if isinstance(each, str))
            return f"{opener} {self._lark(closer, f'(?:{text}){padding}')}"
        text = regex(f"(?s:.{{{schema.get('minLength', 0)},}})")
        # The text and the closer's start are one lexeme, or the text would swallow that start.
        ending = marks.exact(pairs.quote or pairs.after_value)
        start, *rest = SIGN.split(closer.strip(), maxsplit=1)
        if not rest:
            text = f"({text} & ~{regex(f'(?s:.*){ending}(?s:.*)')})"
        tail = regex(padding + marks.exact(start)) if padding or start else ""
        lexeme = self._source.rule(self._source.new_name("STRING"), f"{text} {tail}")
        return f"{opener} {lexeme} {self._lark(''.join(rest))}"

    def _any_pairs(self, pairs: Pairs) -> str:
        source = self._source
        padding = marks.escaped(pairs.padding.opener)
        lead = self._lark(pairs.before_key, BLANKS, _ANY_KEY)
        lead += " " + self._lark(pairs.before_value, _blank_before(pairs), padding)
        if pairs.quote:
            # Anything with its quotes and brackets closed.
            strings = [r'/"(\\.|[^"\\])*"/', r"/'(\\.|[^'\\])*'/"]
            if pairs.quote not in "\"'":
                strings.append(self._raw_string(pairs, "", {}))
            word = r"/ ?[A-Za-z0-9_.+-]+/"
            inside = "(any_value | /[ ,:]/)*"
            value = source.rule(
                "any_value", " | ".join([*strings, word, f'"[" {inside} "]"', f'"{{" {inside} "}}"'])
            )
        else:
            value = self._signs.text_through(source, pairs.after_value)
            value = f"({value} | any_pair+ {self._lark(pairs.after_value)})" if pairs.nests else value
        pair = source.rule("any_pair", f"{lead} {value}")
        separator = self._lark(pairs.separator, BLANKS, BLANKS) if pairs.separator.strip() else ""
        return f"({pair} ({separator} {pair})*)?"

    def _rule(self, expression: str) -> str:
        return self._source.rule(self._source.new_name("pairs"), expression)


def _blank_before(pairs: Pairs) -> str:
    return BLANKS if pairs.before_value[:1].isspace() else ""


def _alone(schema: object, root: Json) -> Json:
    """The schema of one property, with what it refers to."""
    references: list[str] = []

    def moved(node: object) -> object:
        def renamed(found: re.Match[str]) -> str:
            reference = json.loads(found[1])
            references.extend(() if reference in references else [reference])
            return f'"$ref": "#/$defs/{references.index(reference)}"'

        if node is root:
            node = {key: root[key] for key in root if key not in ("$id", "$schema", OPTIONS_KEY)}
        return json.loads(_REFERENCE.sub(renamed, json.dumps(node)))

    alone = {"allOf": [moved(schema)], OPTIONS_KEY: root.get(OPTIONS_KEY)}
    # The list grows while it is read.
    return alone | {"$defs": {str(n): moved(values.resolved(ref, root)) for n, ref in enumerate(references)}}


def _object_schema(form: CallObject, tool: Tool) -> Json:
    arguments = {key: value for key, value in tool.held_schema.items() if key != "$schema"}
    options = arguments.pop(OPTIONS_KEY, None)
    # With an id of its own, the schema's references still start from its own root.
    if not str(arguments.get("$id") or "").partition("#")[0]:
        arguments["$id"] = "urn:arguments"
    needed = {form.name_key: {"const": tool.name}, form.arguments_key: arguments}
    properties = {key: needed.get(key, {"type": "string", "pattern": f"^{TOOL_NAME}$"}) for key in form.keys}
    call = {"type": "object", "properties": properties, "required": list(needed)}
    return call | {"additionalProperties": False, OPTIONS_KEY: options}
