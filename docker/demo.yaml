# A whole federation on one host, on scikit-learn's digits:
#     docker compose -f docker/demo.yaml up -d
#     docker compose -f docker/demo.yaml logs -f experiment
name: fedekd-demo

x-provisioned: &provisioned
  extends: { file: common.yaml, service: fedekd }
  depends_on: { provision: { condition: service_completed_successfully } }

services:
  provision:
    extends: { file: common.yaml, service: built }
    restart: "no"
    # These sites are all yours. A real one joins only the plans that `fedekd approve` has allowed there.
    command: [provision, "coordinator:8443", site-0, site-1, --no-require-approval, --out, /federation]
    volumes: ["federation:/federation"]
  coordinator:
    <<: *provisioned
    command: [coordinator, /federation/coordinator]
    healthcheck: { test: [CMD, test, -e, /state/gateway/nginx.pid], interval: 2s, retries: 90 }
    volumes: ["federation:/federation:ro", "coordinator:/state"]
  site-0:
    <<: *provisioned
    command: [site, /federation/sites/site-0]
    volumes: ["federation:/federation:ro", "site-0:/state"]
  site-1:
    <<: *provisioned
    command: [site, /federation/sites/site-1]
    volumes: ["federation:/federation:ro", "site-1:/state"]
  experiment:
    extends: { file: common.yaml, service: fedekd }
    restart: "no"
    depends_on: { coordinator: { condition: service_healthy } }
    # The Control API is on the coordinator's loopback alone.
    network_mode: service:coordinator
    command: [run, digits, --superlink, fedekd, --set, data.sites=2, --set, rounds=3]
    volumes: ["federation:/federation:ro", "coordinator:/state"]

volumes: { federation: {}, coordinator: {}, site-0: {}, site-1: {} }
