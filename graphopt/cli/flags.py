"""Turn a command's option groups into flags, and a command line into keywords for the library."""

import argparse
import os
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from graphopt.api.options import VERIFY
from graphopt.api.signature import option_groups
from graphopt.cli.command import Argument, Command, UsageError
from graphopt.files.load import LoadOptions
from graphopt.options import FLAG, SAMPLES, TENSORS, Option, Options
from graphopt.runtime.options import ImageOptions, Verify

_WIDTH = 100
_SWITCHES = FLAG, VERIFY


class Flag(NamedTuple):
    name: str
    keyword: str
    option: Option
    section: str  # of the help
    is_for_verify: bool = False  # only a setting of --verify, and not a keyword of the function


def flags_of(command: Command) -> list[Flag]:
    flags: dict[str, Flag] = {}

    def add(group: type[Options], keyword: str, is_for_verify: bool) -> None:
        option = group.DECLARED[keyword]
        name = command.flag_names.get(f"{group.__name__}.{keyword}") or option.flag or f"--{keyword.replace('_', '-')}"
        # A group may be built on others, which keep their own sections.
        home = next(base for base in reversed(group.__mro__) if keyword in getattr(base, "DECLARED", ()))
        section = Verify.TITLE if option.kind is VERIFY else vars(home)["TITLE"]
        if option.kind.from_text:
            flags.setdefault(name, Flag(name, keyword, option, section, is_for_verify))

    for group, keywords in (*command.more_groups, *option_groups(command.function)):
        for keyword in keywords:
            add(group, keyword, False)
    for keyword in Verify.DECLARED if "--verify" in flags else ():
        add(Verify, keyword, True)
    return list(flags.values())


def spellings(flags: Sequence[Flag]) -> dict[str, str]:
    """For `errors.option`."""
    found = {f"Verify.{flag.keyword}" if flag.is_for_verify else flag.keyword: flag.name for flag in flags}
    return found | {f"not {flag.keyword}": flag.option.off_flag for flag in flags if flag.option.off_flag}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def _formatter(prog: str) -> argparse.HelpFormatter:
    return argparse.RawDescriptionHelpFormatter(prog, max_help_position=30, width=_WIDTH)


def parser_of(name: str, command: Command, flags: Sequence[Flag]) -> argparse.ArgumentParser:
    words = [_usage(argument) for argument in command.arguments if argument.metavar]
    paragraphs = [textwrap.fill(" ".join(text.split()), _WIDTH) for text in command.description.split("\n\n")]
    examples = "".join(f"\n  graphopt {name} {example}" for example in command.examples)
    description = "\n\n".join([paragraphs[0], f"Examples:{examples}", *paragraphs[1:]])
    parser = _Parser(
        usage=f"graphopt {name} {' '.join(words)} [OPTIONS]",
        description=description,
        formatter_class=_formatter,
        argument_default=argparse.SUPPRESS,
        add_help=False,
        allow_abbrev=False,
    )
    section = parser.add_argument_group("Arguments")
    for argument in command.arguments:
        section.add_argument(*(argument.flags or [argument.keyword]), help=argument.help, **_how_to_read(argument))
    titles = sorted(dict.fromkeys(flag.section for flag in flags), key=lambda title: title == LoadOptions.TITLE)
    sections = {title: parser.add_argument_group(title) for title in titles}
    for flag in flags:
        _add_flag(sections[flag.section], flag)
    section = parser.add_argument_group("The report")
    section.add_argument("-v", "--verbose", action="store_true", help="Show every detail.")
    section.add_argument("--json", action="store_true", help="Print the whole report as JSON.")
    section.add_argument("-h", "--help", action="store_true", help="Show this help.")
    return parser


def _usage(argument: Argument) -> str:
    words = " ".join([*argument.flags[:1], f"{argument.metavar}{'...' * argument.takes_several}"])
    return words if argument.is_required else f"[{words}]"


def _how_to_read(argument: Argument) -> dict[str, Any]:
    if argument.metavar is None:
        return {"dest": argument.keyword, "action": "store_true"}
    if argument.flags:
        return {"dest": argument.keyword, "metavar": argument.metavar, "required": argument.is_required}
    return {
        "metavar": argument.metavar,
        "nargs": "*" if argument.takes_several else None if argument.is_required else "?",
    }


def _add_flag(section: Any, flag: Flag) -> None:
    option = flag.option
    if option.kind not in _SWITCHES:
        metavar = "{" + ",".join(option.choices) + "}" if option.choices else option.metavar or option.kind.metavar
        help = option.help + " You can repeat this." * (option.kind.repeats and option.kind is not TENSORS)
        section.add_argument(flag.name, dest=flag.name, action="append", metavar=metavar, help=help)
        return
    if not (option.off_flag or "").startswith("--no-"):
        section.add_argument(flag.name, dest=flag.name, action="store_true", help=option.help)
    if option.off_flag:
        section.add_argument(option.off_flag, dest=flag.name, action="store_false", help=option.off_help)


def suggestion(word: str, known: Iterable[str]) -> str:
    from difflib import get_close_matches

    return "".join(f"; did you mean {nearest}?" for nearest in get_close_matches(word, sorted(known), 1))


def _in_plain_order(words: Sequence[str], command: Command, flags: Sequence[Flag]) -> list[str]:
    """Join each flag to its value, and put the other words last. Then a value may start with a dash, as -1,0,1 does."""
    with_value = {flag.name: flag.name for flag in flags if flag.option.kind not in _SWITCHES}
    with_value |= {name: each.flags[-1] for each in command.arguments if each.metavar for name in each.flags}
    with_list = {flag.name for flag in flags if flag.option.kind is TENSORS}
    known = {*with_value, *(flag.name for flag in flags), *filter(None, (flag.option.off_flag for flag in flags))}
    known |= {"--verbose", "--json", *(name for each in command.arguments for name in each.flags)}
    options, positional, open_list = [], list[str](), None
    rest = iter(words)
    for word in rest:
        if word == "--":
            positional += rest
        elif word in with_value:
            if (value := next(rest, None)) is None:
                raise UsageError(f"{word} needs a value")
            options.append(f"{with_value[word]}={value}")
            open_list = word if word in with_list else None
        elif word.startswith("-") and word != "-":
            if word.startswith("--") and (name := word.partition("=")[0]) not in known:
                raise UsageError(f"there is no option {name}{suggestion(name, known)}")
            options.append(word)
            open_list = None
        elif open_list:
            options.append(f"{open_list}={word}")
        else:
            positional.append(word)
    if not positional and (lists := with_list.intersection(words)):
        raise UsageError(f"{min(lists)} takes all the words that follow it, so put MODEL before it")
    return [*options, "--", *positional] if positional else options


def parse(name: str, command: Command, flags: Sequence[Flag], words: Sequence[str]) -> dict[str, Any]:
    """The keywords for the library, and `json` and `verbose` if they were given."""
    given = vars(parser_of(name, command, flags).parse_args(_in_plain_order(words, command, flags)))
    keywords, settings = dict[str, Any](), dict[str, Any]()
    for flag in flags:
        if flag.name in given:
            (settings if flag.is_for_verify else keywords)[flag.keyword] = _value(flag, given.pop(flag.name))
    keywords |= given
    if "--verify" in (flag.name for flag in flags):
        _share_image_settings(keywords, settings)
        if settings and not keywords.get("verify"):
            names = {flag.keyword: flag.name for flag in flags}
            first = "inputs" if "inputs" in settings else min(settings)
            raise UsageError(f"{names[first]} is one of the settings of --verify; add that flag")
        if "metric" in keywords:  # one flag serves the quantizer and --verify
            settings["metric"] = keywords["metric"]
        keywords["verify"] = settings if keywords.get("verify") else None
    return keywords


def _value(flag: Flag, given: bool | list[str]) -> Any:
    if isinstance(given, bool):
        return given
    values = list(_each_value(flag, given))
    if flag.option.kind is SAMPLES and len(values) > 1:
        return values
    if not flag.option.kind.repeats:
        return values[-1]
    if isinstance(values[0], dict):
        return {key: item for value in values for key, item in value.items()}
    return [item for value in values for item in value]


def _each_value(flag: Flag, texts: list[str]) -> Iterator[Any]:
    kind = flag.option.kind
    assert kind.from_text is not None
    for text in texts:
        try:
            yield kind.from_text(text)
        except ValueError:
            wanted = f"like {kind.metavar}" if kind.repeats else kind.description
            raise UsageError(f"{flag.name} must be {wanted}, not {text!r}") from None


def _share_image_settings(keywords: dict[str, Any], settings: dict[str, Any]) -> None:
    """One set of flags serves --image-input, --calibration, made-up samples and --inputs, whichever have a use."""
    given = {name: keywords.pop(name) for name in ImageOptions.DECLARED if name in keywords}
    if not given:
        return
    from graphopt.runtime.samples import are_images

    calibration, inputs = keywords.get("calibration"), settings.get("inputs")
    own = dict(given) if calibration and (inputs is None or are_images(calibration)) else {}
    if keywords.get("image_input") or _makes_up_samples(keywords):
        own |= {name: value for name, value in given.items() if name != "fit"}
    keywords |= own
    settings |= {name: value for name, value in given.items() if name not in own or are_images(inputs)}


def _makes_up_samples(keywords: dict[str, Any]) -> bool:
    quantizes = keywords.get("bits", 16) <= 8 or not keywords.keys().isdisjoint({"max_error", "max_size", "recipe"})
    is_run = (quantizes and not keywords.get("plain")) or keywords.get("fp16_safe", False)
    return is_run and "calibration" not in keywords


def refuse_a_folder_as_output(keywords: dict[str, Any]) -> None:
    """A Path would drop the slash, and name a file. Only a folder, or a set of models, gives a folder."""
    output, model = keywords.get("output", ""), keywords.get("model")
    if model and output.endswith(("/", os.sep)) and not (os.path.isdir(model) or "shared" in keywords):
        from graphopt.frontends.huggingface.repository_name import has_form_of_name

        if has_form_of_name(model):
            return
        raise UsageError(f"{output} names a folder; name a file, such as {output}model.mnn")
