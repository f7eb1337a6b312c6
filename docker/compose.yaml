# Penstock as the sidecar of a PHP app:  docker compose -f docker/compose.yaml up --build
services:
  penstock:
    image: ${PENSTOCK_IMAGE:-penstock}
    build:
      context: ..
      dockerfile: docker/Dockerfile
    # On IPv4 only: Docker relays IPv6 clients through a helper that hides their addresses.
    ports:
      - ${PUBLISH:-0.0.0.0:8080}:8080
    # The folder, not the file, so that an edit is seen however the editor saves.
    volumes:
      - ./sidecar:/etc/penstock:ro
      - state:/var/lib/penstock
    read_only: true
    cap_drop: [ALL]
    restart: unless-stopped
    # So that Penstock stops first, and requests in flight still have an app.
    depends_on: [app]

  app:
    image: ${PHP_IMAGE:-php:8.4-cli}
    command: [php, -S, "0.0.0.0:8000", -t, /app]
    init: true
    environment:
      PHP_CLI_SERVER_WORKERS: "4"
    volumes:
      - ./app:/app:ro

volumes:
  state:
