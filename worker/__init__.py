"""Running batches: in Celery workers (`celery -A batchmill.worker`), and in the local pool."""
