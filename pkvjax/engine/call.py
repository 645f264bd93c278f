"""The arguments that `generate`, `stream`, `submit` and the two coroutines have in common."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar, cast

from pkvjax.decoding.sampling import Sampling
from pkvjax.text.grammar import Grammar

AdapterName = str | Literal[False] | None
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


@dataclasses.dataclass(frozen=True)
class Call:
    """As they were given."""

    prompts: Any
    _: dataclasses.KW_ONLY
    max_new_tokens: int | Iterable[int | None] | None = None
    sampling: Sampling | Iterable[Sampling] = Sampling()  # noqa: RUF009
    n: int = 1
    eos_ids: Iterable[int] | None = None
    seed: int | Iterable[int] | None = None
    stop: str | Iterable[str] = ()
    top_logprobs: int = 0
    chat_template_kwargs: Mapping[str, Any] | None = None
    skip_special_tokens: bool = True
    adapter: AdapterName | Iterable[AdapterName] = None
    grammar: Grammar | Iterable[Grammar | None] | None = None


def takes_fields_of(
    make: Callable[_Arguments, Call],
) -> Callable[[Callable[[Any, Call], _Result]], Callable[Concatenate[Any, _Arguments], _Result]]:
    """Makes a method of a `Call` into one of its fields."""
    fields = inspect.signature(make).parameters

    def call_of(name: str, args: Any, options: Any) -> Call:
        for option in options.keys() - fields.keys():
            is_sampling = option in inspect.signature(Sampling).parameters
            fix = f"Pass sampling=Sampling({option}={options[option]!r:.40})."
            raise TypeError(
                f"{name} has no option {option!r}. "
                + (fix if is_sampling else f"It takes {', '.join(fields)}.")
            )
        return make(*args, **options)

    def decorate(method: Any) -> Any:
        def plain(self: Any, *args: Any, **options: Any) -> Any:
            return method(self, call_of(method.__name__, args, options))

        async def awaited(self: Any, *args: Any, **options: Any) -> Any:
            return await plain(self, *args, **options)

        wrapper = functools.wraps(method)(awaited if inspect.iscoroutinefunction(method) else plain)
        signature = inspect.signature(method)
        parameters = [signature.parameters["self"], *fields.values()]
        cast(Any, wrapper).__signature__ = signature.replace(parameters=parameters)
        return wrapper

    return decorate
