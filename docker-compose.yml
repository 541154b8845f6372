# `make .env` writes the passwords and your user id. docs/reference/compose.md has the rest.
name: batchmill

x-environment: &environment
  BATCHMILL_LEDGER: postgresql://batchmill:${POSTGRES_PASSWORD:?run make .env}@${SERVER:-postgres}:5432/batchmill
  BATCHMILL_BROKER: redis://:${REDIS_PASSWORD:?run make .env}@${SERVER:-redis}:6379/0
  BATCHMILL_TASKS: ${BATCHMILL_TASKS:-}
  BATCHMILL_HELPERS: ${BATCHMILL_HELPERS:-}
  BATCHMILL_PATH_MAP: ${BATCHMILL_PATH_MAP:-}
  CELERY_APP: batchmill.worker
  HF_TOKEN: ${HF_TOKEN:-}
  # Passed on only where they are set: botocore does not take an empty one for none.
  AWS_ACCESS_KEY_ID:
  AWS_SECRET_ACCESS_KEY:
  AWS_SESSION_TOKEN:
  AWS_REGION:
  AWS_DEFAULT_REGION:
  AWS_ENDPOINT_URL:
  AWS_ENDPOINT_URL_S3:
  AWS_CA_BUNDLE:

x-batchmill: &batchmill
  image: batchmill:local
  pull_policy: never
  init: true
  user: ${HOST_UID:-1000}:${HOST_GID:-1000}
  environment: *environment
  volumes:
    - ${DATA:-./data}:/data
    - models:/cache
  depends_on:
    redis: {condition: service_healthy}
    migrate: {condition: service_completed_successfully}

x-worker: &worker
  <<: *batchmill
  restart: unless-stopped
  stop_grace_period: 30s
  healthcheck:
    test: ["CMD-SHELL", "celery inspect ping --timeout 10 --destination celery@$$(hostname)"]
    interval: 60s
    timeout: 30s
    start_period: 30s

services:
  redis:
    image: redis:7-alpine
    command: [redis-server, --maxmemory-policy, noeviction, --save, "", --requirepass, "${REDIS_PASSWORD}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD}
    ports: ["127.0.0.1:6379:6379"]
    restart: unless-stopped
    healthcheck:
      test: ["CMD-SHELL", "redis-cli ping | grep -q PONG"]
      interval: 5s

  postgres:
    image: postgres:17-alpine
    environment:
      POSTGRES_USER: batchmill
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    command: [postgres, -c, max_connections=500]
    ports: ["127.0.0.1:5432:5432"]
    volumes: [ledger:/var/lib/postgresql/data]
    restart: unless-stopped
    healthcheck:
      # Over TCP: while it makes the database, the image runs a server on the socket alone.
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, batchmill]
      interval: 5s

  migrate:
    <<: *batchmill
    build: .  # For all the services: several builds of one tag would collide.
    command: [batchmill, migrate]
    depends_on:
      postgres: {condition: service_healthy}

  gpu-worker:
    <<: *worker
    command: [celery, worker, -Q, gpu, -l, info]

  cpu-worker:
    <<: *worker
    command: [celery, worker, -Q, cpu, -l, info]

  flower:
    <<: *batchmill
    command:
      - celery
      - flower
      - --address=0.0.0.0
      - --port=5555
      - --max-tasks=10000
      - --tasks-columns=name,state,kwargs,result,received,runtime,worker
    environment:
      <<: *environment
      FLOWER_BASIC_AUTH: batchmill:${FLOWER_PASSWORD:?run make .env}
    ports: ["127.0.0.1:5555:5555"]
    restart: unless-stopped
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:5555/healthcheck')"]
      interval: 30s

  metrics:
    <<: *batchmill
    command: [batchmill, metrics, --host=0.0.0.0, --port=9555]
    ports: ["127.0.0.1:9555:9555"]
    restart: unless-stopped

  # docker compose run --rm batchmill status
  batchmill:
    <<: *batchmill
    entrypoint: [batchmill]
    command: [--help]
    profiles: [commands]

volumes:
  ledger:
  models:
