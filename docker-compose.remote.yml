# Opens Redis and PostgreSQL, each behind its password from .env, to workers on other machines.
# SERVER is this machine's address on a private network. See docs/reference/compose.md.
services:
  redis:
    ports: ["${SERVER:?set SERVER in .env to this machine's private address}:6379:6379"]
  postgres:
    ports: ["${SERVER}:5432:5432"]
