"""cfbench completion, and the names that a shell completes."""

from collections.abc import Callable, Iterable

import click
from click.shell_completion import CompletionItem, get_completion_class

from cfbench.attribution.registry import find_methods
from cfbench.config.profile import TOKEN_STRATEGIES, load_profile, profile_files
from cfbench.config.task import TaskIndex
from cfbench.core.errors import UserError


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that completes commands, options and names. For ~/.bashrc: eval "$(cfbench completion bash)" """
    kind = get_completion_class(shell)
    assert kind
    click.echo(kind(context.find_root().command, {}, "cfbench", "_CFBENCH_COMPLETE").source())


def _completer(names: Callable[[click.Context], Iterable[str]]) -> Callable[..., list[CompletionItem]]:
    def complete(context: click.Context, _option: click.Parameter, typed: str) -> list[CompletionItem]:
        before, comma, last = typed.rpartition(",")
        try:
            found = [CompletionItem(before + comma + name) for name in sorted(names(context)) if name.startswith(last)]
        except UserError:
            found = []
        return found or [CompletionItem(typed, type="file")]

    return complete


def _folders(context: click.Context) -> tuple:
    return context.params.get("include_paths") or ()


def _tasks(context: click.Context) -> list[str]:
    index = TaskIndex(_folders(context))
    return [*index.files, *index.groups]


tasks = _completer(_tasks)
methods = _completer(lambda _: ["all", *find_methods()])  # not those of --include-path: a key press must run no file
profiles = _completer(lambda context: profile_files(_folders(context)))
strategies = _completer(
    lambda context: ["all", *TOKEN_STRATEGIES, *load_profile(context.params.get("profile") or "small").editors]
)
