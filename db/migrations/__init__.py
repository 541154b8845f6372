"""Alembic migrations, which `migrate.upgrade` runs."""
