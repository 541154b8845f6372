"""Has all ledgers of a test process share their compiled statements.

SQLAlchemy keeps them by engine, and compiling them anew is half of what a small job costs.
"""

from sqlalchemy import Engine

_compiled = {}


class _ByDialectName:
    def get(self, key):
        return _compiled.get((key[0].name, *key[1:]))

    def __setitem__(self, key, compiled):
        _compiled[key[0].name, *key[1:]] = compiled


def share():
    create = Engine.__init__

    def create_with_shared_cache(engine, *arguments, **named):
        create(engine, *arguments, **named)
        engine._compiled_cache = _ByDialectName()

    Engine.__init__ = create_with_shared_cache
