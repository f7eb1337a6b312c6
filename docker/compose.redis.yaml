# Two Penstocks that share their limits:  docker compose -f docker/compose.redis.yaml up --build
x-node: &node
  image: ${PENSTOCK_IMAGE:-penstock}
  build:
    context: ..
    dockerfile: docker/Dockerfile
  volumes:
    - ./shared-limits:/etc/penstock:ro
  networks: [default, store]
  read_only: true
  cap_drop: [ALL]
  restart: unless-stopped
  depends_on: [app, redis]

services:
  one:
    <<: *node
    ports:
      - ${PUBLISH:-0.0.0.0:8080}:8080

  two:
    <<: *node
    ports:
      - ${PUBLISH_TWO:-0.0.0.0:8081}:8080

  app:
    image: ${PHP_IMAGE:-php:8.4-cli}
    command: [php, -S, "0.0.0.0:8000", -t, /app]
    init: true
    volumes:
      - ./app:/app:ro

  # It has no password, so it is on a network that only the two nodes share.
  redis:
    image: ${REDIS_IMAGE:-redis:7}
    command: [redis-server, --protected-mode, "no", --maxmemory, 256mb, --maxmemory-policy, noeviction]
    networks: [store]

networks:
  store:
    internal: true
