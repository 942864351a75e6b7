"""Variables that several threads use at once.

A module has one set of globals. So where the batches of two calls have the same variable, the one
that came first provides the value for both. That is right only as long as nobody changes it. Where
the code shows that it may, the calls take turns. A change that a library makes shows only in the
value, so that is compared after each item.
"""

from collections.abc import Callable
from typing import Any

from daskrig._errors import ConfigError
from daskrig._snapshot.code.user_code import is_code
from daskrig._snapshot.state.digests import Digest
from daskrig._snapshot.state.variables import MISSING, Key, Variable, is_immutable, read
from daskrig._snapshot.worker.loading import AccountLoader

_seen_to_change: set[Key] = set()  # Calls that have one of these take turns from then on.


def is_possible(ours: AccountLoader, theirs: AccountLoader, are_calls: bool) -> bool:
    """Only `submit`s are checked, since that could take far longer than a map's items."""
    if not (common := _in_both(ours, theirs)):
        return True
    if ours.header.changes_state or theirs.header.changes_state:
        return False
    if mutable := {each.key for each in filter(_is_mutable, common)}:
        need_own = ours.header.needs_own_variables or theirs.header.needs_own_variables
        if need_own or not are_calls or mutable & _seen_to_change:
            return False
    return all(ours.digests()[each.key] == theirs.digests()[each.key] for each in common)


def note(ours: AccountLoader, theirs: AccountLoader) -> None:
    """These two are about to run together."""
    for one, other in [(ours, theirs), (theirs, ours)] if ours is not theirs else ():
        # A new list, since an item on another thread may be going through the old one.
        one.shared = list({*one.shared, *filter(_is_mutable, _in_both(one, other))})


def is_spoilt(account: AccountLoader) -> bool:
    """Whether a batch that went on after this call's last has changed this call's copy."""
    return any(_differs(account, each, each.value) for each in account.shared)


def run_beside_others(account: AccountLoader, fn: Callable[..., Any], *args: Any) -> Any:
    result = fn(*args)
    for each in account.shared:
        in_module = read(each.owner, each.name)
        if _differs(account, each, each.value) or _differs(account, each, in_module):
            _seen_to_change.add(each.key)
            raise ConfigError(
                f"`{each.name}`, in one of your modules, was changed while two calls shared it "
                "on a worker's threads, so this one may have seen the other's change.\n"
                "  Let the function change a copy of it, or use `threads=1`."
            )
    return result


def run_beside_script(account: AccountLoader, fn: Callable[..., Any], *args: Any) -> Any:
    """For a foreign cluster whose workers are threads of the driver."""
    result = fn(*args)
    for each in () if account.header.changes_state else account.variables:
        if is_immutable(each.value) and repr(read(each.owner, each.name)) != repr(each.value):
            raise ConfigError(
                f"The script changed `{each.name}` after this call was made, and these workers "
                "are threads of the script's own process, so the item may have seen either "
                "value. Pass it as an argument, or give the cluster processes."
            )
    return result


def _in_both(ours: AccountLoader, theirs: AccountLoader) -> list[Variable]:
    keys = {each.key for each in theirs.variables}
    return [each for each in ours.variables if each.key in keys]


def _is_mutable(variable: Variable) -> bool:
    value = variable.value
    return not (is_immutable(value) or is_code(value) or value is MISSING)


def _differs(account: AccountLoader, variable: Variable, value: Any) -> bool:
    return Digest(value).bytes != account.digests()[variable.key]
