"""Keeps the storage options: those of `configure`, of `TENSORENV_OPTIONS`, and those that a path has brought along."""

from __future__ import annotations

import functools
import json
import math
import os
import re
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ...core.failures import reporting, require_type
from ...core.paths import hub_hierarchy, options_of, split_chain, split_scheme, tidy, with_options
from ...core.redaction import is_secret_option, remember_secrets, without_credentials
from ...errors import FailedPreconditionError, InvalidArgumentError
from ...stores.shared.spellings import merged, without_blanks
from ...stores.shared.switches import YES_OR_NO, switches_in

OPTIONS_VARIABLE = "TENSORENV_OPTIONS"
ALIASES = {"gcs": "gs", "s3a": "s3", "abfs": "az", "abfss": "az", "ssh": "sftp", "ram": "memory"}
OWN_OPTIONS = ("deadline", "attempts")
_SETTING = re.compile(r"(?:([A-Za-z][\w+-]*)\.)?(\w+)=(.*)", re.S)
_NAMES_SOMETHING = ("name", "user", "profile", "host")  # how such an option's key ends

Options = dict[str, Any]
_Layer = tuple[str, Options]  # the key of a prefix, and options for it

_configured: dict[str, dict[str, Options]] = {}  # by prefix, then by the spelling of its scheme; the newest last
_commands_protocols: frozenset[str] | None = None  # in the command, those that a setting without a scheme is for


def protocol_of(scheme: str) -> str:
    """The one name for all spellings of a scheme: "s3" for "S3" and "s3a"."""
    return ALIASES.get(scheme.lower(), scheme.lower())


def _key(scheme: str, rest: str) -> str:
    """A prefix, so spelled that it begins the key of every URL below it."""
    rest = hub_hierarchy(rest) if protocol_of(scheme) == "hf" else rest
    return f"{protocol_of(scheme)}:/{tidy('/' + rest).rstrip('/')}/"


def configure(prefix: str, /, **options: Any) -> None:
    """Sets the storage options for a scheme ("s3") or a URL prefix ("s3://bucket"). No options clears them.

    Options go to the fsspec driver, and those of a longer prefix win. Two are ours: `deadline`, the seconds that one
    request may take with its retries, and `attempts`, the most times that it is tried. A call replaces what was given
    under the same spelling of the scheme, and adds to what was given under another ("S3", "s3a").
    """
    require_type("prefix", prefix, str, "text such as 's3' or 's3://bucket'")
    scheme, rest = split_scheme(prefix if "://" in prefix else prefix + "://")
    with reporting("configure", repr(without_credentials(prefix))):
        if not scheme:
            raise InvalidArgumentError("give a scheme ('s3') or a URL prefix ('s3://bucket')")
        options = _checked(scheme, options)
    key, spelling = _key(scheme, rest), prefix.partition("://")[0]
    if options:
        others = {other: theirs for other, theirs in _configured.get(key, {}).items() if other != spelling}
        _configured[key] = others | {spelling: options}
    else:
        _configured.pop(key, None)


def configure_if_unset(scheme: str, options: Options) -> None:
    """Sets the options of a whole scheme, unless it has some already."""
    _configured.setdefault(_key(scheme, ""), {scheme: options})


def _checked(scheme: str, options: Options) -> Options:
    """The options with their switches as booleans. From here on, no message shows their secrets."""
    for name in OWN_OPTIONS:
        value = options.get(name, 1)
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise InvalidArgumentError(f"{name} must be a positive number, not {value!r}")
    remember_secrets(options)
    return options | switches_in(scheme, options)


def options_for(url: str) -> Options:
    """Gives all options that apply to a URL. Its own win over those of `configure`, and those over the variable's."""
    scheme, rest = split_scheme(url)
    key, own = _key(scheme, rest), options_of(url)
    protocol = protocol_of(scheme)
    layers = [options for prefix, options in _layers(protocol, key, own) if key.startswith(prefix)]
    found = merged(protocol, [*layers, without_blanks(protocol, own)])
    return {name: value.find() if isinstance(value, _Inherited) else value for name, value in found.items()}


def _layers(protocol: str, top: str, own: object) -> list[_Layer]:
    """The options for anything above or below the key `top`, the weakest first."""
    sent = own if isinstance(own, _SentOptions) and own.protocol == protocol and own.layers else None
    if sent is not None and os.getpid() not in sent.home:
        return sent.layers
    configured = sorted(
        item for item in _configured.copy().items() if top.startswith(item[0]) or item[0].startswith(top)
    )
    layers = [(prefix, options) for prefix, by_spelling in configured for options in by_spelling.values()]
    if inherited := _from_variable(protocol):
        layers.insert(0, (_key(protocol, ""), inherited))
    return layers or (sent.layers if sent is not None else [])


# Options on their way to a worker


class _SentLayers(list[_Layer]):
    def __reduce__(self) -> tuple[Any, ...]:
        return _SentLayers, ([(prefix, _sendable(options)) for prefix, options in self],)


class _SentOptions(dict[str, Any]):
    """A URL's own options, and beside them what its sender had configured, which stands in for the receiver's."""

    protocol = ""
    layers: list[_Layer]
    home: tuple[int, ...] = ()  # the sender and its parent, who keep to what they configure themselves

    def __bool__(self) -> bool:
        return True


class _Inherited(NamedTuple):
    """Stands for an option that could not be sent. A worker that was forked has that very object."""

    name: str
    address: int
    obstacle: str = "cannot be pickled"

    def find(self) -> Any:
        for options in [each for by_spelling in _configured.copy().values() for each in by_spelling.values()]:
            if id(options.get(self.name)) == self.address:
                return options[self.name]
        cause = f"the storage option {self.name} {self.obstacle}, and so has not reached this process"
        raise FailedPreconditionError(f"{cause}: call configure here, and send the URL as a str")


class _Parcel(NamedTuple):
    """An option that is pickled on its own, since an error in unpickling would end the worker, or hang its pool."""

    name: str
    value: Any

    def __reduce__(self) -> tuple[Any, ...]:
        import pickle

        try:
            return _unpacked, (self.name, id(self.value), pickle.dumps(self.value))
        except Exception:
            return _Inherited, (self.name, id(self.value))


def _unpacked(name: str, address: int, pickled: bytes) -> Any:
    import pickle

    try:
        return pickle.loads(pickled)
    except Exception as error:
        return _Inherited(name, address, f"cannot be unpickled ({type(error).__name__})")


def _sendable(options: Options) -> Options:
    """Once unpickled, these are the options again, with an `_Inherited` for each that did not get through."""
    return {name: _Parcel(name, value) for name, value in options.items()}


def _sent(own: Mapping[str, Any], protocol: str, layers: list[_Layer]) -> _SentOptions:
    sent = _SentOptions(own)
    sent.protocol = protocol
    sent.layers = _SentLayers(layers)
    return sent


def for_worker(root: str) -> Options:
    """Gives the options that a path takes to a worker: all for anything within `root`, and none for other stores."""
    import multiprocessing

    own = options_of(root)
    if isinstance(own, _SentOptions) and own.layers and os.getpid() not in own.home:
        return own  # still its first sender's, to whom it may be going back
    while chain := split_chain(root):
        root = chain.outer
    scheme, rest = split_scheme(root)
    protocol = protocol_of(scheme)
    sent = _sent(own, protocol, _layers(protocol, _key(scheme, rest), own) if scheme else [])
    parent = multiprocessing.parent_process()
    sent.home = (os.getpid(), parent.pid or 0) if parent else (os.getpid(),)
    return sent


def fixed_to(url: str, options: Options) -> str:
    """`url`, with `options` in place of whatever is configured, here or in a worker. No ordinary pickle has them."""
    protocol = protocol_of(split_scheme(url)[0])
    return with_options(url, _sent(options_of(url), protocol, [(_key(protocol, ""), options)]))


def received(url: str, sent: Options) -> str:
    """The worker's side of `for_worker`: the URL, carrying those options."""
    assert isinstance(sent, _SentOptions)
    for options in (sent, *(options for _, options in sent.layers)):
        remember_secrets(options)
    return with_options(url, sent)


def for_new_process(protocols: Collection[str]) -> dict[str, dict[str, Options]]:
    """All that is set for these protocols, to be pickled and given to `inherit`. A mistake shows only at its use."""
    by_prefix: dict[str, dict[str, Options]] = {}
    for protocol in protocols:
        top = _key(protocol, "")
        try:
            variable = _from_variable(protocol)
        except InvalidArgumentError:
            variable = {OPTIONS_VARIABLE: _Inherited(OPTIONS_VARIABLE, 0, "cannot be read")}
        by_prefix[top] = {OPTIONS_VARIABLE: _sendable(variable)} if variable else {}
        for prefix, by_spelling in _configured.copy().items():
            if prefix.startswith(top):
                by_prefix.setdefault(prefix, {}).update({name: _sendable(each) for name, each in by_spelling.items()})
    return by_prefix


def inherit(by_prefix: dict[str, dict[str, Options]]) -> None:
    """Configures a new process. For an option that did not get through, it keeps what its main module has set."""
    before = sorted(_configured.items())
    for prefix, _ in before:
        if prefix.startswith(tuple(by_prefix)):  # its main module may have set what the parent has since cleared
            del _configured[prefix]
    for prefix, by_spelling in by_prefix.items():
        own = [options for above, theirs in before if prefix.startswith(above) for options in theirs.values()]
        kept = {name: value for options in own for name, value in options.items()}
        for options in by_spelling.values():
            options.update({name: kept[name] for name in kept if isinstance(options.get(name), _Inherited)})
            remember_secrets(options)
        _configured[prefix] = by_spelling


# Options as text


def _value(key: str, text: str) -> Any:
    """A bool for yes, off and the like, or JSON where it parses. A password or a name such as `1234` stays text."""
    try:
        value = YES_OR_NO[text.lower()] if text.lower() in YES_OR_NO else json.loads(text)
    except ValueError:
        return text
    is_text = is_secret_option(key) or key.endswith(_NAMES_SOMETHING)
    is_switch = key.endswith("_auth") or (key == "token" and value is False)  # the Hub's way to send none
    return text if is_text and not is_switch and isinstance(value, int | float) else value


def _parse(settings: Iterable[str], protocols: Collection[str] | None) -> dict[str, Options]:
    """The options of `[SCHEME.]KEY=VALUE` words, by protocol. One without a scheme is for `protocols`."""
    parsed: dict[str, Options] = {}
    for setting in settings:
        if not (match := _SETTING.fullmatch(setting)):
            raise InvalidArgumentError("a storage option is written KEY=VALUE or SCHEME.KEY=VALUE")
        scheme, key, text = match.groups()
        if not scheme and protocols is None:
            raise InvalidArgumentError(f"{key} needs its scheme, as in s3.{key}=")
        for protocol in [protocol_of(scheme)] if scheme else protocols or ():
            parsed.setdefault(protocol, {})[key] = _value(key, text)
    return parsed


@functools.lru_cache(maxsize=1)
def _parse_variable(text: str, protocols: Collection[str] | None) -> dict[str, Options]:
    """It is split as a shell would, except that where paths have backslashes, those escape nothing."""
    words = shlex.shlex(text, posix=True)
    words.whitespace_split, words.commenters = True, ""
    words.escape = words.escape.replace(os.sep, "")
    try:
        return {protocol: _checked(protocol, options) for protocol, options in _parse(words, protocols).items()}
    except ValueError as error:
        raise InvalidArgumentError(f"${OPTIONS_VARIABLE} cannot be read: {error}") from None


def _from_variable(protocol: str) -> Options:
    if protocol == "memory":  # which takes none, and so need not suffer from a mistake there
        return {}
    return _parse_variable(os.environ.get(OPTIONS_VARIABLE, ""), _commands_protocols).get(protocol, {})


def configure_from_text(settings: Sequence[str] = (), schemes: Collection[str] | None = None) -> None:
    """Applies a command's `-o` settings. One of those, or of the variable's, that names no scheme is for `schemes`."""
    global _commands_protocols
    _commands_protocols = None if schemes is None else frozenset(map(protocol_of, schemes))
    _parse_variable(os.environ.get(OPTIONS_VARIABLE, ""), _commands_protocols)  # so that a mistake shows at once
    for protocol, options in _parse(settings, _commands_protocols).items():
        configure(protocol, **options)
