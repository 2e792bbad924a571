"""Messages for command-line parsing errors."""

from difflib import get_close_matches

from cyclopts import CycloptsError, UnknownOptionError, UnusedCliTokensError

# Other toolkits' flags and their equivalents, where fuzzy matching finds no match or a wrong one.
_THIRD_PARTY_FLAGS = {
    "amp": "precision",
    "conf": "threshold",
    "gpus": "device",
    "imgsz": "image-size",
    "learning-rate": "lr",
    "network": "model",
    "ngpus": "device",
    "num-gpus": "device",
    "output": "out",
    "output-dir": "out",
    "wd": "weight-decay",
}


def format_usage_error(error: CycloptsError) -> str:
    error.verbose = False
    if isinstance(error, UnknownOptionError):
        flags = [name.lstrip("-") for argument in error.argument_collection if argument.show for name in argument.names]
        problem = _describe_unknown_flag(error.token.keyword or error.token.value, flags)
    elif isinstance(error, UnusedCliTokensError) and error.unused_tokens:
        remedy = "Write a setting as --name VALUE, and put quotes around a path with spaces."
        problem = f"Unexpected argument '{error.unused_tokens[0]}'. {remedy}"
    else:
        problem = str(error)
    return f"{problem}\nRun `{' '.join(['tercel', *(error.command_chain or ())])} --help` for usage."


def _describe_unknown_flag(argument_text: str, flags: list[str]) -> str:
    """Suggest the closest of `flags`. Leading dashes are stripped, since they inflate the similarity of short flags."""
    flag_name = argument_text.partition("=")[0].lstrip("-").replace("_", "-")
    if flag_name in ("data", "source") and flag_name not in flags:
        return f"There is no {argument_text}: specify the path as an argument, with no flag."
    matches = get_close_matches(_THIRD_PARTY_FLAGS.get(flag_name, flag_name), flags, n=1, cutoff=0.66)
    return f"Unknown option: {argument_text}." + (f" Did you mean --{matches[0]}?" if matches else "")
