# Lay this over site.yaml to give the site a GPU.
services:
  site:
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]
