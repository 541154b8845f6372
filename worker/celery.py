"""The app that `celery -A batchmill.worker` finds."""

from celery import Celery

from .service.config import celery_settings

app = Celery("batchmill")
app.conf.update(celery_settings())
