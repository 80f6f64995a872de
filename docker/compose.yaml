# MODEL=/path/to/model docker compose -f docker/compose.yaml up
services:
  model:
    build:
      context: ..
      dockerfile: docker/Dockerfile.cpu
    command: serve
    ports:
      - 127.0.0.1:8080:8080
    volumes:
      - ${MODEL:?Set MODEL to the absolute path of a model folder}:/opt/ml/model:ro
    stop_grace_period: 30s
