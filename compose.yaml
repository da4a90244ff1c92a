# Two replicas on one PostgreSQL. Any request may go to either, so any load balancer can stand before them.
#
#   export POSTGRES_PASSWORD=$(openssl rand -hex 16) FOLDLINE_TOKEN=$(openssl rand -hex 16)  # keep both
#   docker compose up --build

x-replica: &replica
  build: .
  environment:
    FOLDLINE_UPSTREAM: ${FOLDLINE_UPSTREAM:-https://api.openai.com/v1}
    FOLDLINE_STORE: postgresql://foldline@postgres/foldline
    FOLDLINE_STORE_KEY: # passed on if it is set, to encrypt the store
    FOLDLINE_TOKEN: ${FOLDLINE_TOKEN:?set a token for the dashboard and metrics}
    PGPASSWORD: ${POSTGRES_PASSWORD:?set a password for the database}
  depends_on:
    postgres:
      condition: service_healthy
  init: true # reaps what hooks leave behind
  restart: unless-stopped
  stop_grace_period: 130s # longer than --grace, so that streams finish

services:
  foldline-1:
    <<: *replica
    ports: ["127.0.0.1:8484:8484"]
  foldline-2:
    <<: *replica
    ports: ["127.0.0.1:8486:8484"]
  postgres:
    image: postgres:15
    environment:
      POSTGRES_USER: foldline
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set a password for the database}
    volumes: ["store:/var/lib/postgresql/data"]
    healthcheck:
      test: ["CMD", "pg_isready", "--host", "127.0.0.1", "--username", "foldline"]
      interval: 5s
    restart: unless-stopped

volumes:
  store:
