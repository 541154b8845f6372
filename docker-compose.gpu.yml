# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up -d
services:
  gpu-worker:
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
