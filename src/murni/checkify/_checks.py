"""`checkify`, and the checks that go with it."""

from collections.abc import Collection
from typing import Any, Self

import numpy as np

from murni.checkify._discharge import Ledger, without_checks
from murni.checkify._errors import (
    DivisionByZeroError,
    Error,
    ErrorCategory,
    FailedCheckError,
    NaNError,
    OOBError,
    all_checks,
    user_checks,
)
from murni.core import dtypes, settings
from murni.core.array import adopt, as_array, is_array_like
from murni.core.skeleton import FlatFunction, Skeleton, split, split_leaves
from murni.core.source import at, user_source
from murni.core.staging import stage
from murni.primitives.effects import fail_where
from murni.primitives.elementwise import not_
from murni.transforms.arguments import Function, like

_SETTING_NAMES = {FailedCheckError: "user", OOBError: "index", NaNError: "nan", DivisionByZeroError: "div"}


class _Template(str):
    """A message whose flat list of values goes back into positional and keyword trees before it is formatted."""

    arguments: Skeleton

    def __new__(cls, text: str, arguments: Skeleton) -> Self:
        self = super().__new__(cls, text)
        self.arguments = arguments
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _Template, (str(self), self.arguments)

    def format(self, *values: Any) -> str:  # type: ignore[override]
        args, kwargs = self.arguments.fill(adopt(np.asarray(value)) for value in values)
        try:
            return str.format(self, *args, **kwargs)
        except (LookupError, TypeError, ValueError) as error:  # The failure matters more than its wording.
            return f"{self} Its values {args} and {kwargs} do not fit this message: {error!r}."

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Template) and (str(self), self.arguments) == (str(other), other.arguments)

    __hash__ = str.__hash__


def check(pred: Any, msg: str, *fmt_args: Any, debug: bool = False, **fmt_kwargs: Any) -> None:
    """Fail with `msg.format(*fmt_args, **fmt_kwargs)` unless the scalar `pred` is true.

    Outside `checkify` it raises FailedCheckError, also under `jit`; or with `debug`, it does nothing there.
    """
    if (
        not is_array_like(pred)
        or as_array(pred).dtype != dtypes.bool_
        or as_array(pred).ndim
        or not isinstance(msg, str)
    ):
        raise TypeError(
            f"check takes a scalar pred, which is a boolean, and then a message, not {pred!r:.80} and {msg!r:.80}. "
            f"Reduce an array with .all(), or use murni.check.{at(user_source())}"
        )
    if debug and "user" not in settings.current().checks:
        return
    values, arguments = split((fmt_args, fmt_kwargs))
    message = _Template(msg + " (`check` failed)", arguments)
    text = message if values else message.format() if fmt_args or fmt_kwargs else str(message)
    fail_where(not_(as_array(pred)), FailedCheckError, text, *values)


def debug_check(pred: Any, msg: str, *fmt_args: Any, **fmt_kwargs: Any) -> None:
    """A `check` that is made only inside `checkify`, and costs nothing elsewhere."""
    check(pred, msg, *fmt_args, debug=True, **fmt_kwargs)


def check_error(error: Error) -> None:
    """Raise the failure that `error` holds, if any. Inside `checkify` it becomes that function's failure."""
    if not isinstance(error, Error):
        raise TypeError(
            f"check_error takes the Error that a checkified function returns, not {error!r:.80}. "
            f"For a condition, use check.{at(user_source())}"
        )
    error.throw()


def checkify(f: Function, errors: Collection[ErrorCategory] = user_checks) -> Function:
    """`f`, returning (Error, result). It runs to its end, and the Error holds the first failure among `errors`.

    `errors` is a union of `user_checks` (`check` and `murni.check`), `index_checks`, `nan_checks` and `div_checks`.
    """
    if not isinstance(errors, Collection) or not all(category in all_checks for category in errors):
        raise TypeError(
            f"checkify's errors must be a set such as user_checks | nan_checks, not {errors!r:.80}.{at(user_source())}"
        )
    wanted = frozenset(errors)

    @like(f)
    def checked(*args: Any, **kwargs: Any) -> tuple[Error, Any]:
        # Arguments are not traced, so numbers can serve as sizes. NumPy's own arithmetic would go unchecked.
        leaves, arguments = split_leaves((args, kwargs))
        leaves = [as_array(leaf) if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
        flat = FlatFunction(lambda args, kwargs: f(*args, **kwargs), arguments)
        with settings.using(checks=settings.current().checks | {_SETTING_NAMES[category] for category in wanted}):
            graph, captured = stage(lambda: flat(*leaves), [], "checkify")
        if FailedCheckError not in wanted:
            graph = without_checks(graph, frozenset([(FailedCheckError, None)]))
        ledger = Ledger(wanted)
        results = ledger.run(graph, captured)
        return Error(ledger.layout, ledger.arrays), flat.out.fill(results)

    return checked
