"""Lets a bare `celery worker -Q gpu` run in this folder."""

from batchmill.worker.service.config import celery_settings

globals().update(celery_settings())
