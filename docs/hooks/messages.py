"""An MkDocs hook that fills errors.md with the messages in the source."""

import ast
import html
import re
from pathlib import Path

SOURCE = Path(__file__).parents[2] / "src" / "daskrig"
MARK = "<!-- the messages -->"
# A file belongs to the first topic that names the start of its path.
TOPICS = {
    "Worker setup": ("_spec/steps", "_setup", "_forwarding"),
    "Settings and profiles": ("_spec",),
    "Attaching and Gateway": ("_attach",),
    "Starting workers": ("_backend", "_dask", "_cli/doctor"),
    "Checkpoints": ("_checkpoint",),
    "Tiles": ("_tiles",),
    "Commands and reports": ("_cli", "_observe", "_runs"),
    "Compatibility layers": ("compat",),
    "Maps, streams and futures": ("",),
}
CARRIES_A_MESSAGE = re.compile(
    "(Daskrig|Config|Startup|Setup|Task|Result|Type|Runtime)Error"
    "|ClusterFailed|Failure|StepProblem|exit"
)
LEAST_WORDS = 4  # anything shorter only passes another message on


def wording(node, known):
    """The text of an expression, with an ellipsis for whatever varies."""
    match node:
        case ast.Constant(str(text)):
            return text
        case ast.JoinedStr(parts):
            return "".join(wording(part, known) for part in parts)
        case ast.FormattedValue(value):
            return wording(value, known)
        case ast.BinOp(left, ast.Add(), right):
            return wording(left, known) + wording(right, known)
        case ast.Name(name) if name in known:
            return wording(known[name], {k: v for k, v in known.items() if k != name})
    return "…"


def is_a_sentence(error, arguments):
    """Other standard errors reach users too, but most are fragments of a message of ours."""
    return error.endswith("Error") and arguments and wording(arguments[0], {})[:1].isupper()


def assigned_once(nodes):
    values = {}
    for node in nodes:
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.AugAssign(ast.Name(name), _, value):
                values.setdefault(name, []).append(value)
    return {name: found[0] for name, found in values.items() if len(found) == 1}


def messages(path):
    module = ast.parse(path.read_text(encoding="utf-8"))
    for function in ast.walk(module):
        if not isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
            continue
        known = assigned_once(module.body) | assigned_once(ast.walk(function))
        for node in ast.walk(function):
            match node:
                case ast.Call(ast.Name(name) | ast.Attribute(_, name), arguments):
                    ours = CARRIES_A_MESSAGE.fullmatch(name)
                    found = arguments if ours or is_a_sentence(name, arguments) else []
                case ast.Return(value) if path.stem == "messages":
                    found = [value]
                case _:
                    found = []
            for expression in found:
                text = re.sub("…( ?…)+", "…", " ".join(wording(expression, known).split()))
                if len(re.findall(r"[A-Za-z]{2,}", text)) >= LEAST_WORDS:
                    yield text if text[0].isupper() or text[0] in "`…" else f"… {text}"


def as_markdown(text):
    pieces = re.split("(`[^`]*`)", text)
    pieces[::2] = [re.sub(r"([*_\[\]\\])", r"\\\1", html.escape(p, False)) for p in pieces[::2]]
    return "".join(pieces)


def listing():
    found = {topic: {} for topic in TOPICS}
    for path in sorted(SOURCE.rglob("*.py")):
        place = path.relative_to(SOURCE).as_posix()
        topic = next(topic for topic, starts in TOPICS.items() if place.startswith(starts))
        found[topic] |= dict.fromkeys(messages(path))
    return "\n\n".join(
        "\n".join([f"## {topic}\n", *(f"- {as_markdown(text)}" for text in texts)])
        for topic, texts in found.items()
    )


def on_page_markdown(markdown, **_):
    return markdown.replace(MARK, listing()) if MARK in markdown else markdown
