"""Leaves out the constructors that take private fields: only the library calls those."""

from typing import Any

import griffe


class HideConstructors(griffe.Extension):
    def on_class(self, *, cls: griffe.Class, **_: Any) -> None:
        init = cls.members.get("__init__")
        if isinstance(init, griffe.Function) and any(p.name[0] == "_" for p in init.parameters):
            del cls.members["__init__"]
