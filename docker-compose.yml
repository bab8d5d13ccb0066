# A whole service on one host, reachable from that host only. docs/deployment.md has the steps, and
# deploy/compose.tls.yml opens it to boards on other machines. Passwords come from .env, and have no default.

x-service: &service
  build: {context: ., dockerfile: deploy/service.Dockerfile}
  restart: unless-stopped
  init: true
  depends_on:
    postgres: {condition: service_healthy}
    redis: {condition: service_healthy}

x-service-settings: &service-settings
  RAGTUNE_DATABASE_URL: postgresql://ragtune:${POSTGRES_PASSWORD:?set it in .env}@postgres:5432/ragtune
  RAGTUNE_BROKER_URL: redis://:${REDIS_PASSWORD:?set it in .env}@redis:6379/0
  RAGTUNE_HOME: /var/lib/ragtune
  RAGTUNE_LOG_FORMAT: json

x-worker: &worker
  restart: unless-stopped
  init: true
  depends_on:
    api: {condition: service_healthy}

x-worker-settings: &worker-settings
  RAGTUNE_SERVER: http://api:8000
  RAGTUNE_TOKEN: ${WORKER_TOKEN:-}
  RAGTUNE_BOARD_BROKER_URL: redis://redis:6379
  RAGTUNE_HEALTH_FILE: /var/lib/ragtune/healthy
  RAGTUNE_LOG_FORMAT: json

x-health: &health
  interval: 10s
  timeout: 5s
  retries: 6
  start_period: 30s

x-touched-lately: &touched-lately
  <<: *health
  test: [CMD-SHELL, "find /var/lib/ragtune/healthy -mmin -1 | grep -q ."]

services:
  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: ragtune
      POSTGRES_DB: ragtune
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes: ["database:/var/lib/postgresql/data"]
    healthcheck:
      <<: *health
      test: [CMD, pg_isready, -h, 127.0.0.1, -p, "5432", -U, ragtune]

  # It holds only wake-up messages and logins, which the service makes again, so it saves nothing.
  redis:
    image: redis:7
    restart: unless-stopped
    command: [redis-server, --bind, 0.0.0.0, --port, "6379", --save, "", --requirepass, "${REDIS_PASSWORD:?set it in .env}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in .env}
    ports: ["127.0.0.1:6379:6379"]
    healthcheck:
      <<: *health
      test: [CMD-SHELL, "redis-cli -p 6379 ping | grep -q PONG"]

  api:
    <<: *service
    command: [ragtune, serve, --host, 0.0.0.0, --port, "8000", --no-worker, --no-search]
    environment:
      <<: *service-settings
      # To a board, a loopback name here means the host that it reached the API on.
      RAGTUNE_BOARD_BROKER_URL: redis://localhost:6379
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["home:/var/lib/ragtune"]
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import httpx; httpx.get('http://localhost:8000/healthz', trust_env=False).raise_for_status()"]

  search:
    <<: *service
    command: [ragtune, search]
    environment:
      <<: *service-settings
      RAGTUNE_HEALTH_FILE: /var/lib/ragtune/healthy
    healthcheck: *touched-lately

  worker:
    <<: *worker
    build: {context: ., dockerfile: deploy/worker.Dockerfile}
    command: [ragtune, worker, --name, compose-cpu]
    environment: *worker-settings
    healthcheck: *touched-lately

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build: {context: ., dockerfile: deploy/gpu-worker.Dockerfile}
    command: [ragtune, worker, --backend, cuda, --name, compose-gpu]
    environment: *worker-settings
    healthcheck: *touched-lately
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

volumes:
  database:
  home:
