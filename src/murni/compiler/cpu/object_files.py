"""Machine code for a program's LLVM modules, with that of each nest kept on disk for other programs.

Nests are compiled a few to a module, since starting one costs as much as a small nest. So the cache holds whole object
files, and for each nest an entry that names the file which has it.
"""

import hashlib

from murni.runtime.native import cache, loader


class ObjectFiles:
    """A sink for modules. `identity` covers all but the nest that decides its code; without one, nothing is cached."""

    def __init__(self, assembler: loader.Assembler, identity: str | None) -> None:
        self.assembler, self.identity, self.folder = assembler, identity, cache.folder() if identity else None
        self.found: dict[str, bytes] = {}  # Object files from the cache, by key.
        self.names: list[list[str]] = []  # Of the functions in each new module.

    def _key(self, name: str) -> str:
        return hashlib.sha256(f"{self.identity} {name}".encode()).hexdigest()

    def has(self, name: str) -> bool:
        if self.folder is None or not (entry := cache.read(self._key(name), self.folder)):
            return False
        if (key := entry.decode()) not in self.found and (code := cache.read(key, self.folder)):
            self.found[key] = code
        return key in self.found

    def add(self, text: str, names: list[str]) -> None:
        self.assembler.add(text)
        self.names.append(names)

    def finish(self) -> list[bytes]:
        objects = self.assembler.finish()
        for names, code in zip(self.names, objects):
            if names and self.folder:
                cache.write(key := self._key(" ".join(["file of", *names])), code, self.folder)
                for name in names:
                    cache.write(self._key(name), key.encode(), self.folder)
        return [*objects, *self.found.values()]


class Listing:
    """A sink that keeps the text of every module."""

    def __init__(self) -> None:
        self.texts: list[str] = []

    def has(self, name: str) -> bool:
        return False

    def add(self, text: str, names: list[str]) -> None:
        self.texts.append(text)
