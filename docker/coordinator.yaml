# FEDEKD_FOLDER=/path/to/coordinator FEDEKD_USER=$(id -u) docker compose -f docker/coordinator.yaml up -d
name: fedekd-coordinator
services:
  coordinator:
    extends: { file: common.yaml, service: built }
    command: [coordinator, /federation]
    # Only the gateway is published. The SuperLink listens on the container's own loopback.
    ports: ["${FEDEKD_PORT:-8443}:${FEDEKD_PORT:-8443}"]
    volumes:
      - ${FEDEKD_FOLDER:?the folder that fedekd provision wrote}:/federation:ro
      - state:/state
volumes:
  state:
