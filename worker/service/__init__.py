"""A worker's processes: Celery, the local pool, and their supervision."""
