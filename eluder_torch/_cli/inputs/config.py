"""Read an experiment's config and its overrides with Lightning's argument parser."""

import argparse
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import get_loader
from jsonargparse.typing import Path as ConfigPath
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser

from ..._io.plain_yaml import FORMAT_VERSION, load_document
from ..._io.tables.files import read_text

SECTIONS = ("env", "agent", "design")

_TRAINER_DEFAULTS = {
    "accelerator": "cpu",
    "devices": 1,
    "logger": False,
    "log_every_n_steps": 1,
    "enable_checkpointing": False,
    "enable_model_summary": False,
}
_NOISE = (
    "`isinstance.treespec, LeafSpec.` is deprecated",
    "GPU available but not used",
    "`max_epochs` was not set",
    "The '.*' does not have many workers",
)


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Without Lightning's greetings, and its warnings about things that a user cannot change."""
    loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        for message in _NOISE:
            warnings.filterwarnings("ignore", message)
        warnings.filterwarnings("ignore", category=DeprecationWarning, module="lightning|jsonargp")
        try:
            for logger in loggers:
                logger.setLevel(logging.WARNING)
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)


def overrides_of(options: argparse.Namespace) -> list[str]:
    """Those of the command line, with --steps as one more."""
    if options.steps is None:
        return list(options.overrides)
    if any(override.startswith("--trainer.max_steps=") for override in options.overrides):
        raise ValueError("--steps is --trainer.max_steps by another name. Pass one of them.")
    return [*options.overrides, f"--trainer.max_steps={options.steps}"]


class Config:
    """`trainer` is Lightning's. The other sections are plain data, which `experiment` builds."""

    def __init__(self, path: Path, overrides: Sequence[str] = ()) -> None:
        """Each override is written as --name=value."""
        document = read_text(path)
        load_document(document, str(path), [], ["seed", *SECTIONS, "trainer"])
        native = [o for o in overrides if not o.startswith(tuple(f"--{s}." for s in SECTIONS))]
        parser = self._parser = LightningArgumentParser(exit_on_error=False)
        parser.add_argument("--format_version", type=int, default=FORMAT_VERSION)
        parser.add_argument("--seed", type=int, default=0)
        for name in SECTIONS:
            parser.add_argument(f"--{name}", type=dict[str, Any] | None)
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{key}": value for key, value in _TRAINER_DEFAULTS.items()})
        try:
            # Given a path, the parser would decode the file by the locale.
            with ConfigPath(path).relative_path_context():
                stored = parser.parse_string(document)
            self.values = parser.parse_args(native, stored)
        except argparse.ArgumentError as error:
            fault = " ".join(str(error).split())
            raise ValueError(f"In {path} or its overrides: {fault}") from None
        for override in (override for override in overrides if override not in native):
            flag, _, text = override.partition("=")
            section, *keys = flag[2:].split(".")
            try:
                value = get_loader("yaml")(text)
            except yaml.YAMLError:
                raise ValueError(f"{flag} is {text!r}, which is not valid YAML.") from None
            self.values[section] = _overridden(self.values[section], keys, value)
        env, agent, design = (self.values[name] is not None for name in SECTIONS)
        if env != agent or agent == design:
            raise ValueError(f"{path} must describe either an env and an agent, or a design.")

    def make_trainer(self, callbacks: list[Any], **options: Any) -> Trainer:
        given = dict(self._parser.instantiate(self.values)["trainer"].items())
        given.update({key: value for key, value in options.items() if given[key] is None})
        own = given.pop("callbacks") or []
        return Trainer(**given, callbacks=[*(own if isinstance(own, list) else [own]), *callbacks])

    def experiment(self) -> dict[str, Any]:
        """What decides the actions."""
        return {name: self.values[name] for name in ("seed", *SECTIONS)}

    def text(self) -> str:
        """YAML that repeats the run. It leaves out Lightning's defaults, which come and go."""
        ours, usual = (
            yaml.safe_load(self._parser.dump(config, format="yaml"))["trainer"]
            for config in (self.values, self._parser.get_defaults())
        )
        document = {name: value for name, value in self.experiment().items() if value is not None}
        document = {"format_version": FORMAT_VERSION, **document}
        document["trainer"] = {key: value for key, value in ours.items() if value != usual.get(key)}
        return yaml.safe_dump(
            document, sort_keys=False, default_flow_style=None, allow_unicode=True
        )


def _overridden(entry: Any, keys: list[str], value: Any) -> Any:
    """jsonargparse would drop the other entries of a nested mapping, such as a kernel's type."""
    if not keys:
        return value
    inner = entry if isinstance(entry, dict) else {}
    return {**inner, keys[0]: _overridden(inner.get(keys[0]), keys[1:], value)}
