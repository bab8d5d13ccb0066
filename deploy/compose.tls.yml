# Opens the API (8443) and Redis (6380) to other machines, over TLS:
#   docker compose -f docker-compose.yml -f deploy/compose.tls.yml up -d
# TLS_FOLDER holds cert.pem, key.pem and ca.pem. The certificate names this host, and also `api`.

x-tls-worker: &tls-worker
  environment:
    RAGTUNE_SERVER: https://api:8000
    RAGTUNE_CA_FILE: /etc/ragtune/tls/ca.pem
  volumes: ["${TLS_FOLDER:?set it in .env}/ca.pem:/etc/ragtune/tls/ca.pem:ro"]

services:
  redis:
    command: [
      redis-server, --bind, 0.0.0.0, --port, "6379", --save, "", --requirepass, "${REDIS_PASSWORD:?set it in .env}",
      --tls-port, "6380", --tls-auth-clients, "no",
      --tls-cert-file, /etc/ragtune/tls/cert.pem, --tls-key-file, /etc/ragtune/tls/key.pem,
    ]
    ports: ["6380:6380"]
    volumes: ["${TLS_FOLDER:?set it in .env}:/etc/ragtune/tls:ro"]

  api:
    environment:
      RAGTUNE_TLS_CERT: /etc/ragtune/tls/cert.pem
      RAGTUNE_TLS_KEY: /etc/ragtune/tls/key.pem
      RAGTUNE_BOARD_BROKER_URL: rediss://localhost:6380
    ports: ["8443:8000"]
    volumes: ["${TLS_FOLDER:?set it in .env}:/etc/ragtune/tls:ro"]
    healthcheck:
      test: [CMD, python, -c, "import httpx; httpx.get('https://localhost:8000/healthz', trust_env=False, verify=False).raise_for_status()"]

  worker: *tls-worker
  gpu-worker: *tls-worker
