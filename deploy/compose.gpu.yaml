# Trains on NVIDIA GPUs: docker compose --file compose.yaml --file compose.gpu.yaml up
# The block between "devices.py" marks is written by that script: python devices.py 8 --gpus 2

# The images have names of their own, so that Compose never takes one that was built for CPUs.
x-cuda: &cuda
  build: {args: {TORCH_INDEX: ""}}

services:
  permissions: {<<: *cuda, image: fedtide-cuda-permissions}
  certs: {<<: *cuda, image: fedtide-cuda-certs}
  requirements: {<<: *cuda, image: fedtide-cuda-requirements}
  # devices.py: gpus
  server:
    <<: *cuda
    image: fedtide-cuda-server
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]
  device-1:
    <<: *cuda
    image: fedtide-cuda-device-1
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]
  device-2:
    <<: *cuda
    image: fedtide-cuda-device-2
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]
  device-3:
    <<: *cuda
    image: fedtide-cuda-device-3
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]
  device-4:
    <<: *cuda
    image: fedtide-cuda-device-4
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]
  device-5:
    <<: *cuda
    image: fedtide-cuda-device-5
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]
  # devices.py: end
