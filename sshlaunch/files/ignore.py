"""Which paths .gitignore and .sshlaunchignore files leave out of `--sync`."""

from __future__ import annotations

import contextlib
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from ..textfile import MIB, input_error, read_text

IGNORE_FILE = ".sshlaunchignore"


@dataclass(frozen=True)
class _Rule:
    # The folder of its file, with a final slash.
    base: str
    regex: re.Pattern[str]
    ignores: bool
    folders_only: bool
    anchored: bool

    def matches(self, path: str, is_folder: bool) -> bool:
        if self.folders_only and not is_folder:
            return False
        found = self.regex.search(path[len(self.base) :] if self.anchored else path.rpartition("/")[2])
        # pathspec also matches what lies below a match, and marks that with a group. Git does not: `!src`
        # brings back that folder, but not the ignored files in it.
        return found is not None and found.lastgroup is None


@dataclass(frozen=True)
class Rules:
    """The rules that hold in one folder. All paths are absolute and free of links."""

    git: tuple[_Rule, ...] = ()
    own: tuple[_Rule, ...] = ()

    def ignore(self, path: str, is_folder: bool) -> bool:
        for rules in (self.own, self.git):
            for rule in reversed(rules):
                if rule.matches(path, is_folder):
                    return rule.ignores
        return False

    def inside(self, folder: str) -> Rules:
        git = self.git
        if os.path.exists(os.path.join(folder, ".git")):
            git = _read(_git_folder(folder) / "info" / "exclude", folder)
        return replace(
            self,
            git=git + _read(Path(folder, ".gitignore"), folder),
            own=self.own + _read(Path(folder, IGNORE_FILE), folder),
        )


def rules_above(folder: str) -> Rules:
    """The rules that a folder inherits from the repository around it."""
    path = Path(folder)
    chain = [path, *path.parents]
    top = next((index for index, outer in enumerate(chain) if os.path.exists(outer / ".git")), 0)
    rules = Rules()
    for index in range(top, 0, -1):
        rules = rules.inside(str(chain[index]))
        if rules.ignore(str(chain[index - 1]), is_folder=True):
            # It is no part of that repository, as with a project in a home folder whose dotfiles are in Git.
            rules = Rules()
    return rules


def _git_folder(top: str) -> Path:
    """In a worktree or a submodule, .git is a file that points to the folder."""
    folder = Path(top, ".git")
    with contextlib.suppress(OSError, ValueError):
        folder = Path(top, folder.read_text("utf-8").removeprefix("gitdir:").strip())
        folder /= (folder / "commondir").read_text("utf-8").strip()
    return folder


def _read(path: Path, folder: str) -> tuple[_Rule, ...]:
    if not os.path.isfile(path):
        return ()
    from pathspec import GitIgnoreSpec

    file = read_text(path, kind="ignore file", limit=4 * MIB)
    rules = []
    for number, line in enumerate(file.text.split("\n"), 1):
        # Spelled as file names are, whatever the locale.
        text = os.fsdecode(re.sub(r"(?<!\\)\s+$", "", line).encode("utf-8", "surrogateescape"))
        glob = text.removesuffix("/")
        try:
            patterns = GitIgnoreSpec.from_lines([glob]).patterns if glob.strip("!/") else ()
        except (ValueError, re.error):
            # Git passes over such a line, so a repository may well have one.
            if path.name != IGNORE_FILE:
                continue
            expected = "a pattern as in .gitignore, with / between folders"
            raise input_error(
                file.where(number), "this is no pattern", line=line, expected=expected
            ) from None
        rules += [
            _Rule(os.path.join(folder, ""), pattern.regex, pattern.include, glob != text, "/" in glob)
            for pattern in patterns
            if pattern.regex is not None and pattern.include is not None
        ]
    return tuple(rules)
