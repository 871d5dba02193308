# Set ACDIR_API_KEY first.
# docker compose -f docker/compose.yaml up gpu    LLaDA-8B-Instruct, or $ACDIR_CKPT_PATH, on a GPU
# docker compose -f docker/compose.yaml up cpu    the demo
x-server: &server
  init: true
  restart: unless-stopped
  stop_grace_period: 75s # Longer than --drain_timeout_s.
  shm_size: 1gb # For Ray, with --replicas.
  ports:
    - "127.0.0.1:23333:23333"
  environment:
    ACDIR_API_KEY: ${ACDIR_API_KEY:?Set ACDIR_API_KEY to the key that clients must send}
    ACDIR_SERVER_STATS_JSONL: /stats/rows.jsonl
    HF_TOKEN: ${HF_TOKEN:-}
  volumes:
    - models:/models
    - stats:/stats

services:
  gpu:
    <<: *server
    image: acdir:gpu
    build:
      context: ..
      dockerfile: docker/Dockerfile
    command: ["--ckpt_path", "${ACDIR_CKPT_PATH:-GSAI-ML/LLaDA-8B-Instruct}"]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

  cpu:
    <<: *server
    profiles: [cpu]
    image: acdir:cpu
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        VARIANT: cpu

volumes:
  models:
  stats:
